import argparse
import hashlib
import json
import os
import shutil
import subprocess
import sys
from dataclasses import replace
from pathlib import Path

import pytest
import safetensors.torch
import torch

import deixis
from deixis.backends.memory import release_pages
from deixis.checkpoints import weight_files
from deixis.checkpoints.catalogue import CATALOGUE, SUGGESTED_MODELS_BY_TASK
from deixis.checkpoints.formats.key_normalization import normalize_keys
from deixis.checkpoints.formats.key_tables import find_layout
from deixis.checkpoints.sources import open_checkpoint
from deixis.core.errors import CheckpointError
from tests import tiny
from tests.conformance import files

OFFICIAL_FILE_NAME = "detr-r50-e632da11.pth"


def read_manifest(case):
    return json.loads((files.CASES / case / "manifest.json").read_text())


def create_hollow_tensors(case):
    """The case's tensors in name and shape, each one number in memory."""
    return {key: torch.zeros(()).expand(x["shape"]) for key, x in read_manifest(case).items()}


@pytest.fixture
def save_file(tmp_path, monkeypatch):
    monkeypatch.setenv("DEIXIS_CACHE", str(tmp_path / "cache"))

    def save(content, name=OFFICIAL_FILE_NAME, **options):
        torch.save(content, tmp_path / name, **options)
        return tmp_path / name

    return save


@pytest.mark.parametrize("case", files.NAMES)
def test_key_mapping_round_trips(case):
    names = list(normalize_keys(read_manifest(case)).values())
    _, layout = find_layout(names)
    back = {layout.to_upstream(native) for name in names for native, _ in layout.to_native(name)}
    assert {name for name in back - set(names) if "_embed." not in name} == set()
    assert len(back) > 0.8 * len(names)


@pytest.mark.parametrize("case", ["detr-r50", "grounding-dino-swint", "mdetr-effb5"])
@pytest.mark.parametrize("defect", ["missing", "misshapen"])
def test_missing_or_misshapen_tensor_is_named(save_file, case, defect):
    tensors = create_hollow_tensors(case)
    unused = files.read_description(case)["checkpoint"]["unused_keys"]
    # These may stand under another name, or are what a size is read from.
    ambiguous_parts = ("bbox_embed", "position_index", "query_embed", "tgt_embed", "_embeddings")
    for key in [k for k in tensors if k not in unused and not any(x in k for x in ambiguous_parts)][
        ::37
    ]:
        broken = {**tensors, key: torch.zeros(3, 5)}
        if defect == "missing":
            del broken[key]
        with pytest.raises(CheckpointError) as error:
            open_checkpoint(save_file({"model": broken}))
        assert key.removeprefix("module.") in str(error.value)


@pytest.mark.parametrize(
    "key", ["surprise", "transformer.decoder.layers.6.linear1.weight", "backbone.0.body.conv1.bias"]
)
def test_an_extra_tensor_is_named(save_file, key):
    with pytest.raises(CheckpointError, match=f"{key} is not part"):
        deixis.load(save_file(create_hollow_tensors("detr-r50") | {key: torch.zeros(2048, 256)}))


def test_missing_layer_is_named_when_depth_is_stored(save_file):
    tensors = {
        k: v for k, v in create_hollow_tensors("detr-r50").items() if "decoder.layers.5" not in k
    }
    with pytest.raises(CheckpointError, match=r"decoder\.layers\.5\.\S+ is missing"):
        deixis.load(save_file({"model": tensors, "args": argparse.Namespace(dec_layers=6)}))


@pytest.mark.parametrize(
    "retained_prefix", ["module.bbox_embed.0.", "module.transformer.decoder.bbox_embed.4."]
)
def test_tied_tensor_loads_under_any_key(save_file, retained_prefix):
    tensors = create_hollow_tensors("grounding-dino-swint")
    tensors = {
        k: v for k, v in tensors.items() if ".bbox_embed." not in k or k.startswith(retained_prefix)
    }
    assert open_checkpoint(save_file(tensors, "g.pth")).architecture.shared_heads


def test_unequal_tied_tensors_are_rejected(save_file):
    tensors = create_hollow_tensors("dino-4scale-r50") | {
        "bbox_embed.2.layers.2.bias": torch.ones(4)
    }
    with pytest.raises(CheckpointError, match=r"bbox_embed\.2\.layers\.2\.bias.* differ"):
        open_checkpoint(save_file(tensors, "d.pth"))


def test_plain_and_dc5_are_told_apart(save_file, monkeypatch):
    def is_dilated(path, architecture=None):
        return open_checkpoint(path, architecture).architecture.backbone.dilated

    tensors = create_hollow_tensors("detr-r50")
    assert not is_dilated(save_file({"model": tensors}))
    assert is_dilated(save_file({"model": tensors}, "detr-r50-dc5-f0fb7ef5 (1).pth"))
    assert is_dilated(
        save_file({"model": tensors, "args": argparse.Namespace(dilation=True)}, "a.pth")
    )
    renamed = save_file({"model": tensors}, "mine.pth", _use_new_zipfile_serialization=False)
    with pytest.raises(CheckpointError, match="architecture="):
        deixis.load(renamed)
    assert is_dilated(renamed, "detr-r50-dc5") and not is_dilated(renamed, "detr-r50")
    with pytest.raises(CheckpointError, match="holds a detr model"):
        deixis.load(renamed, architecture="mdetr-r101")
    digest = hashlib.sha256(renamed.read_bytes()).hexdigest()[:8]
    monkeypatch.setitem(CATALOGUE, "x", replace(CATALOGUE["detr-r50-dc5"], sha256=digest))
    assert is_dilated(renamed)


def test_pickle_with_code_is_rejected(save_file, tmp_path):
    class Code:
        def __reduce__(self):
            return os.mkdir, (str(tmp_path / "ran"),)

    before = torch.serialization.get_safe_globals()
    with pytest.raises(CheckpointError, match=r"holds code.*mkdir"):
        deixis.load(save_file({"model": create_hollow_tensors("detr-r50"), "args": Code()}))
    assert not (tmp_path / "ran").exists()
    assert set(torch.serialization.get_safe_globals()) == set(before)


@pytest.mark.parametrize("name", ["a.pth", "a.safetensors"])
@pytest.mark.parametrize("content", [b"", b"<!DOCTYPE html>", b"PK\3\4 cut short", b"\x80\2"])
def test_damaged_file_is_rejected(tmp_path, name, content):
    (tmp_path / name).write_bytes(content)
    with pytest.raises(CheckpointError, match=f"{name}: it is damaged"):
        deixis.load(tmp_path / name)


def test_ema_weights_are_preferred_and_converted_once(save_file, monkeypatch):
    def content(value):
        last_weights = {"w": torch.zeros(2)}
        return {
            "model": last_weights,
            "model_ema": {"w": torch.full((2,), value)},
            "args": {"nheads": 4},
        }

    monkeypatch.setattr(weight_files, "CONVERT_ABOVE_BYTES", 0)
    path = save_file(content(1.0))
    weight_files.read_weights(path)
    with monkeypatch.context() as patch:
        patch.delattr(torch, "load")
        again = weight_files.read_weights(path)
    assert again.tensors["w"].tolist() == [1, 1] and again.settings == {"nheads": 4}
    os.utime(save_file(content(2.0)), (1, 1))
    assert weight_files.read_weights(path).tensors["w"].tolist() == [2, 2]
    assert len(list(path.parent.glob("cache/converted/*"))) == 1


def test_a_published_file_is_saved_bit_for_bit(tmp_path):
    deixis.load(files.write_checkpoint("detr-r50", tmp_path), precision="bfloat16").save(
        tmp_path / "out"
    )
    native = safetensors.torch.load_file(tmp_path / "out" / "model.safetensors")
    original = files.create_state_dict("detr-r50")
    _, layout = find_layout(list(original))
    for name, tensor in original.items():
        assert torch.equal(
            torch.cat([native.pop(key) for key, _ in layout.to_native(name)]), tensor
        )
    assert not native


def test_saved_directory_loads_offline_without_extra_imports(tmp_path):
    tiny.model("grounding-dino").save(tmp_path / "model")
    script = (
        "import sys, deixis\n"
        "sys.addaudithook(lambda event, _: event.startswith('socket.') and sys.exit(event))\n"
        f"assert len(deixis.load('model').detect({str(tiny.PHOTO)!r}, 'cat', 0)) == 12\n"
        "assert not {'transformers', 'timm', 'torchvision', 'huggingface_hub'} & set(sys.modules)"
    )
    environment = os.environ | {"HF_HOME": str(tmp_path / "empty")}
    subprocess.run([sys.executable, "-c", script], cwd=tmp_path, env=environment, check=True)


def test_format_1_directory_loads():
    model = deixis.load(Path(__file__).parent / "format-1", "cpu", "float32")
    expected = json.loads((Path(__file__).parent / "format-1" / "expected.json").read_text())
    detections = model.detect(tiny.PHOTO)
    assert detections.labels == [row["label"] for row in expected]
    assert detections.boxes.ravel() == pytest.approx(
        [x for row in expected for x in row["box"]], abs=0.1
    )


def test_save_rejects_unmanaged_directory(tmp_path):
    (tmp_path / "config.json").write_text("{}")
    with pytest.raises(CheckpointError, match="not empty"):
        tiny.model("detr").save(tmp_path)
    assert [path.name for path in tmp_path.iterdir()] == ["config.json"]


@pytest.mark.parametrize(
    ("damage", "message"),
    [
        (lambda f: (f / "config.json").write_text('{"deixis_format": 99}'), "Upgrade deixis"),
        (lambda f: (f / "config.json").write_text('{"deixis_format": 1}'), "malformed"),
        (lambda f: (f / "config.json").write_text("{"), "config.json is not readable"),
        (lambda f: (f / "config.json").unlink(), "config.json"),
        (lambda f: (f / "tokenizer.json").unlink(), "tokenizer.json is missing"),
        (lambda f: (f / "model.safetensors").unlink(), "contains no model.safetensors"),
        (shutil.rmtree, "no model, file or directory"),
    ],
)
def test_damaged_directory_is_rejected(tmp_path, damage, message):
    tiny.model("grounding-dino").save(tmp_path)
    damage(tmp_path)
    with pytest.raises(CheckpointError, match=message):
        deixis.load(tmp_path)


def test_unknown_names_and_options_are_rejected(save_file):
    with pytest.raises(CheckpointError, match="Did you mean detr-r50"):
        deixis.load("detr-50")
    with pytest.raises(
        CheckpointError, match=r"checkpoint0011_4scale\.pth from https://drive.*path"
    ):
        deixis.load("dino-r50-4scale-12ep")
    for option in ({"device": "tpu"}, {"device": "cuda:99"}, {"precision": "half"}):
        with pytest.raises(deixis.DeixisError, match=next(iter(option.values()))):
            deixis.load("detr-r50", **option)


def test_directory_with_catalogue_name_is_ambiguous(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    tiny.model("detr").save("detr-r50")
    with pytest.raises(CheckpointError, match=r"Write \./detr-r50"):
        deixis.load("detr-r50")
    assert deixis.load("./detr-r50").classes == tiny.CLASSES


def test_mismatched_tokenizer_is_rejected(save_file, tmp_path):
    (tmp_path / "vocab.txt").write_text("[PAD]\n[UNK]\n[CLS]\n[SEP]\ncat\n")
    with pytest.raises(CheckpointError, match=r"vocab\.txt is the tokenizer of another model"):
        deixis.load(save_file(create_hollow_tensors("grounding-dino-swint"), "g.pth"))


def test_cached_dino_file_loads_by_catalogue_name(save_file, tmp_path):
    (tmp_path / "cache").mkdir()
    save_file(
        {"model": create_hollow_tensors("dino-5scale-r50")}, "cache/checkpoint0011_5scale.pth"
    )
    assert open_checkpoint("dino-r50-5scale-12ep").architecture.levels == 5


def test_catalogue_lists_each_conformance_file():
    by_file = {entry.file: entry for entry in CATALOGUE.values()}
    hubs = {f"https://huggingface.co/{entry.hub}" for entry in CATALOGUE.values()}
    for case in files.NAMES:
        source = files.read_description(case)["checkpoint"]
        assert source["url"] in hubs or by_file[source["file"]].url in (source["url"], None)
    assert all(
        task in CATALOGUE[n].tasks
        for task, names in SUGGESTED_MODELS_BY_TASK.items()
        for n in names
    )


def test_release_pages_preserves_values(tmp_path):
    safetensors.torch.save_file({"w": torch.ones(99_999)}, tmp_path / "w")
    mapped, written = (weight_files.read_weights(tmp_path / "w").tensors["w"] for _ in range(2))
    for tensor in (mapped, written.fill_(2), torch.full((9_999_999,), 3.0)):
        total = tensor.sum()
        release_pages(tensor)
        assert tensor.sum() == total > 0
