"""Checkpoints as training scripts, wrappers and transformers save them."""

import argparse
import json
import os
from dataclasses import replace
from pathlib import PosixPath

import numpy as np
import pytest
import safetensors.torch
import torch
import transformers
from hypothesis import given
from hypothesis import strategies as st

import deixis
from deixis.checkpoints.formats.hub_export import write_hub_directory
from deixis.checkpoints.sources import open_checkpoint
from deixis.checkpoints.weight_files import read_weights
from deixis.core.errors import CheckpointError
from deixis.networks.families import build_network
from tests import tiny


def assert_equal_tensors(actual, expected):
    assert actual.keys() == expected.keys()
    assert [name for name, tensor in expected.items() if not actual[name].equal(tensor)] == []


def write_random_model(architecture, directory):
    """No two tensors are equal, so that swapped keys are detected."""
    generator = torch.Generator().manual_seed(0)
    with torch.device("meta"):
        shapes = build_network(architecture).state_dict()
    tensors = {name: torch.rand(x.shape, generator=generator) for name, x in shapes.items()}
    template = tiny.checkpoint("grounding-dino" if architecture.text else "detr")
    write_hub_directory(replace(template, architecture=architecture, tensors=tensors), directory)
    return tensors


def load_in_transformers(directory):
    (class_name,) = json.loads((directory / "config.json").read_text())["architectures"]
    return getattr(transformers, class_name).from_pretrained(directory)


def save_legacy(content, path):
    torch.save(content, path, _use_new_zipfile_serialization=False)
    return path


def test_legacy_format_preserves_values_views_and_arguments(tmp_path):
    base = torch.arange(24.0).view(4, 6)
    tensors = {
        "base": base,
        "view": base[1:, ::2].T,
        "half": base.half(),
        "bfloat": base.bfloat16(),
        "scalar": torch.tensor(7),
        "empty": torch.zeros(0, 3),
        "parameter": torch.nn.Parameter(base + 1),
    }
    arguments = argparse.Namespace(nheads=4, output_dir=PosixPath("runs"))
    content = {"model": tensors, "args": arguments, "best_ap": np.float64(0.4)}
    weights = read_weights(save_legacy(content, tmp_path / "old.pth"))
    assert_equal_tensors(weights.tensors, tensors)
    assert weights.settings == {"nheads": 4}


def test_legacy_format_runs_no_code(tmp_path):
    class Payload:
        def __reduce__(self):
            return os.mkdir, (str(tmp_path / "executed"),)

    path = save_legacy({"model": {"w": torch.ones(1)}, "args": Payload()}, tmp_path / "old.pth")
    with pytest.raises(CheckpointError, match=r"holds code.*mkdir"):
        read_weights(path)
    assert not (tmp_path / "executed").exists()


@given(fraction=st.floats(0, 1, exclude_max=True))
def test_truncated_legacy_file_is_rejected(tmp_path_factory, fraction):
    path = save_legacy({"w": torch.ones(99)}, tmp_path_factory.mktemp("legacy") / "old.pth")
    os.truncate(path, int(path.stat().st_size * fraction))
    with pytest.raises(CheckpointError, match="damaged"):
        read_weights(path)


def test_git_lfs_pointer_is_named(tmp_path):
    (tmp_path / "model.safetensors").write_text("version https://git-lfs.github.com/spec/v1\n")
    with pytest.raises(CheckpointError, match="git lfs pull"):
        deixis.load(tmp_path)


def add_prefix(prefix, state):
    return {prefix + key: tensor for key, tensor in state.items()}


@pytest.mark.parametrize(
    "architecture",
    [
        tiny.ARCHITECTURES["detr"],
        replace(tiny.ARCHITECTURES["detr"], masks=True, heads=8),
        tiny.ARCHITECTURES["grounding-dino"],
        tiny.ARCHITECTURES["mm-grounding-dino"],
    ],
    ids=["detr", "masks", "grounding-dino", "mm"],
)
def test_transformers_state_dicts_and_shards_load(architecture, tmp_path):
    expected = write_random_model(architecture, tmp_path)
    network = load_in_transformers(tmp_path)
    state = network.state_dict()
    zeros = {key: torch.zeros_like(tensor) for key, tensor in state.items()}
    criterion = {"criterion.empty_weight": torch.ones(5)}
    for content in (
        state,
        {"state_dict": add_prefix("model.", state) | criterion, "epoch": 1},
        {"model_state_dict": add_prefix("module._orig_mod.", state), "ap": np.float32(0.5)},
        {"net": add_prefix("student.", zeros) | add_prefix("ema.module.", state)},
    ):
        torch.save(content, tmp_path / "last.ckpt")
        assert_equal_tensors(open_checkpoint(tmp_path / "last.ckpt").tensors, expected)

    (tmp_path / "model.safetensors").unlink()
    network.save_pretrained(tmp_path, max_shard_size="500KB")
    assert_equal_tensors(open_checkpoint(tmp_path).tensors, expected)
    shard = min(tmp_path.glob("model-*.safetensors"))
    shard.unlink()
    with pytest.raises(CheckpointError, match=f"lacks the shard {shard.name}"):
        open_checkpoint(tmp_path)


def test_state_dict_with_timm_backbone_loads(tmp_path):
    pytest.importorskip("timm")
    detr = tiny.ARCHITECTURES["detr"]
    backbone = replace(detr.backbone, depths=(2,) * 4, width=64, bottleneck=False, dilated=True)
    expected = write_random_model(replace(detr, backbone=backbone), tmp_path)
    torch.save(load_in_transformers(tmp_path).state_dict(), tmp_path / "weights.pth")
    checkpoint = open_checkpoint(tmp_path / "weights.pth")
    assert checkpoint.architecture.backbone == backbone
    assert_equal_tensors(checkpoint.tensors, expected)


def test_two_models_in_one_state_dict_are_ambiguous(tmp_path):
    write_random_model(tiny.ARCHITECTURES["detr"], tmp_path)
    state = safetensors.torch.load_file(tmp_path / "model.safetensors")
    torch.save(add_prefix("student.", state) | add_prefix("teacher.", state), tmp_path / "a.pth")
    with pytest.raises(CheckpointError, match=r"several models.*student.*teacher"):
        open_checkpoint(tmp_path / "a.pth")


def test_llmdet_authors_layout_shares_one_class_bias(tmp_path):
    expected = write_random_model(tiny.ARCHITECTURES["mm-grounding-dino"], tmp_path)
    expected["class_heads.1.bias"] = expected["class_heads.0.bias"]
    state = safetensors.torch.load((tmp_path / "model.safetensors").read_bytes())
    del state["class_embed.1.bias"]
    state |= {key: x.reshape(1) for key, x in state.items() if "class_embed" in key}
    safetensors.torch.save_file(state, tmp_path / "model.safetensors")
    with pytest.raises(CheckpointError, match=r"class_embed\.1\.bias is missing"):
        open_checkpoint(tmp_path)  # its config says that each layer has its own
    config = json.loads((tmp_path / "config.json").read_text())
    del config["decoder_cls_embed_share"]
    (tmp_path / "config.json").write_text(json.dumps(config | {"model_type": "grounding-dino"}))
    assert_equal_tensors(open_checkpoint(tmp_path).tensors, expected)


@pytest.mark.parametrize("is_nested", [False, True])
@pytest.mark.parametrize(
    "settings",
    [
        {"size": {"shortest_edge": 96, "longest_edge": 160}, "image_mean": [0.1, 0.2, 0.3]},
        {"size": {"shortest_edge": 96, "longest_edge": 108}, "image_mean": 0.5, "image_std": 0.2},
        {"size": {"shortest_edge": 64, "longest_edge": 1333}, "do_normalize": False},
        {"size": {"max_height": 90, "max_width": 90}, "do_rescale": False},
        {"size": {"height": 100, "width": 70}, "rescale_factor": 1 / 127.5},
    ],
    ids=["default-ratio", "tight-limit", "loose-limit", "max-sides", "stretched"],
)
def test_preprocessing_matches_the_processor(settings, is_nested, tmp_path):
    deixis.export(tiny.model("detr"), tmp_path / "hub", format="hub")
    processor = transformers.DetrImageProcessorPil(**settings)
    if is_nested:  # it takes precedence over the exported preprocessor_config.json
        content = json.dumps({"image_processor": processor.to_dict()})
        (tmp_path / "hub" / "processor_config.json").write_text(content)
    else:
        processor.save_pretrained(tmp_path / "hub")
    deixis.load(tmp_path / "hub").save(tmp_path / "saved")
    deixis.export(tmp_path / "saved", tmp_path / "exported", format="hub")
    model, image = deixis.load(tmp_path / "exported", "cpu", "float32"), tiny.photo(300, 150)
    logits = model.raw(processor(image, return_tensors="pt")["pixel_values"]).logits[0]
    expected = torch.from_numpy(logits).softmax(1)[:, :-1].amax(1).sort(descending=True).values
    np.testing.assert_allclose(model.detect(image, threshold=0).scores, expected, atol=1e-4)


@pytest.mark.parametrize(
    ("settings", "message"),
    [({"size": {"shortest_edge": -1}}, "size must be"), ({"image_std": 0}, "nonzero image_std")],
)
def test_invalid_processor_settings_are_rejected(settings, message, tmp_path):
    deixis.export(tiny.model("detr"), tmp_path, format="hub")
    (tmp_path / "preprocessor_config.json").write_text(json.dumps(settings))
    with pytest.raises(CheckpointError, match=message):
        deixis.load(tmp_path)


def test_padding_saved_with_the_tokenizer_is_ignored(tmp_path):
    tiny.model("grounding-dino").save(tmp_path)
    tokenizer = open_checkpoint(tmp_path).tokenizer
    expected_ids = tokenizer.encode("a big red car").ids
    tokenizer.enable_padding(length=32)
    tokenizer.enable_truncation(3)
    tokenizer.save(str(tmp_path / "tokenizer.json"))
    assert open_checkpoint(tmp_path).tokenizer.encode("a big red car").ids == expected_ids
