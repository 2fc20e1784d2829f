"""A loaded model does not depend on its files or on networks built from its checkpoint."""

import copy
import pickle
import tempfile
from dataclasses import replace
from multiprocessing.reduction import ForkingPickler

import pytest
import safetensors.torch
import torch

import deixis
from deixis.checkpoints.adapters import BaseModelReference, compute_fingerprint
from deixis.checkpoints.formats.native_format import write_model_directory
from deixis.core.errors import CheckpointError
from tests import tiny

IMAGE = tiny.photo()


def detect_all(model):
    return model.detect(IMAGE, tiny.labels_for(model), 0)


@pytest.mark.parametrize("has_temporary_directory", [True, False])
@pytest.mark.parametrize("file_name", ["model.safetensors", "pytorch_model.bin"])
def test_overwriting_the_file_changes_nothing(
    file_name, has_temporary_directory, tmp_path, monkeypatch
):
    directory = tmp_path / "model"
    deixis.export(tiny.model("grounding-dino"), directory, format="hub")
    state = safetensors.torch.load((directory / "model.safetensors").read_bytes())
    if file_name == "pytorch_model.bin":
        (directory / "model.safetensors").unlink()
        torch.save(state, directory / file_name)
    if not has_temporary_directory:
        monkeypatch.setattr(tempfile, "tempdir", str(tmp_path / "missing"))
    model = deixis.load(directory, "cpu", "float32")
    with (directory / file_name).open("r+b") as file:
        file.write(bytes((directory / file_name).stat().st_size))
    expected = detect_all(tiny.model("grounding-dino"))
    tiny.assert_same(detect_all(model), expected)
    model.save(tmp_path / "saved")
    tiny.assert_same(detect_all(deixis.load(tmp_path / "saved", "cpu", "float32")), expected)


@pytest.mark.parametrize("name", ["detr", "grounding-dino"])
def test_modifying_the_network_changes_nothing(name, tmp_path):
    tiny.model(name).save(tmp_path)
    model = deixis.load(tmp_path, "cpu", "float32")
    for tensor in model.checkpoint.network().state_dict().values():
        tensor.zero_()
    tiny.assert_same(detect_all(model), detect_all(tiny.model(name)))
    expected = compute_fingerprint(tiny.checkpoint(name).tensors)
    assert compute_fingerprint(model.checkpoint.tensors) == expected


@pytest.mark.parametrize("precision", ["float32", "bfloat16"])
@pytest.mark.parametrize("name", ["detr", "grounding-dino"])
def test_pickled_model_needs_no_files(name, precision, tmp_path):
    tiny.model(name).save(tmp_path)
    model = deixis.load(tmp_path, "cpu", precision)
    expected, path = detect_all(model), tmp_path / "model.safetensors"
    data = ForkingPickler.dumps(model)
    assert len(data) < 1.3 * path.stat().st_size
    path.unlink()
    for restored in (pickle.loads(data), copy.deepcopy(model)):
        assert restored.precision == precision
        tiny.assert_same(detect_all(restored), expected)


def test_adapter_rejects_a_base_with_one_changed_value(tmp_path):
    checkpoint, key = tiny.checkpoint("grounding-dino"), "text_encoder.words"
    write_model_directory(checkpoint, tmp_path / "base")
    base = BaseModelReference(str(tmp_path / "base"), compute_fingerprint(checkpoint.tensors))
    adapter = {"decoder.norm.bias": checkpoint.tensors["decoder.norm.bias"] + 1}
    write_model_directory(replace(checkpoint, tensors=adapter), tmp_path / "adapter", base)
    tensors = deixis.load(tmp_path / "adapter").checkpoint.tensors
    assert tensors["decoder.norm.bias"].equal(adapter["decoder.norm.bias"])
    tensors[key][1234, 5] += 1e-3
    write_model_directory(
        replace(checkpoint, tensors=checkpoint.tensors | {key: tensors[key]}), tmp_path / "base"
    )
    with pytest.raises(CheckpointError, match="trained on other weights"):
        deixis.load(tmp_path / "adapter")


def test_training_split_follows_the_model(tmp_path):
    tiny.model("detr").save(tmp_path / "trained")
    (tmp_path / "trained" / "split.json").write_text("{}")
    deixis.load(tmp_path / "trained").save(tmp_path / "saved")
    deixis.export(tmp_path / "saved", tmp_path / "hub", format="hub")
    assert (tmp_path / "hub" / "split.json").read_text() == "{}"
    tiny.model("dino").save(tmp_path / "saved")
    assert not (tmp_path / "saved" / "split.json").exists()


def test_saved_files_have_repeatable_bytes(tmp_path):
    contents = set()
    for _ in range(8):
        tiny.model("detr").save(tmp_path)
        contents.add(tuple(path.read_bytes() for path in sorted(tmp_path.iterdir())))
    assert len(contents) == 1
