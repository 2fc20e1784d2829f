"""The parity check, the command, and rejected inputs."""

import json
import os
import shutil
import subprocess
import sys
from dataclasses import replace
from functools import partial
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pytest
import torch

import deixis
from deixis.checkpoints.checkpoint import SideLimits
from deixis.checkpoints.formats.export_manifest import MODEL_FILE
from deixis.core.atomic_write import lock_directory
from deixis.nn import transformer
from deixis.predict.model import Model
from deixis.workflows.export import usage_files
from deixis.workflows.export.graph_functions import GraphFunctions
from deixis.workflows.export.parity_check import compare_outputs, generate_cases
from tests import tiny

pytest.importorskip("onnxruntime")

FORMAT_1_DIRECTORY = Path(__file__).parent / "format-1"


def test_traced_constant_size_fails_and_preserves_old_export(tmp_path, monkeypatch):
    shutil.copytree(FORMAT_1_DIRECTORY, tmp_path / "old")
    before = {path.name: path.read_bytes() for path in (tmp_path / "old").iterdir()}
    original_forward = transformer.DenseTransformer.forward

    def forward_with_constant_size(self, tokens, *rest):
        return original_forward(self, tokens * (int(tokens.shape[1]) / 12), *rest)

    monkeypatch.setattr(transformer.DenseTransformer, "forward", forward_with_constant_size)
    for name in ("new", "old"):
        with pytest.raises(deixis.DeixisError, match=r"disagrees with PyTorch .* Nothing was"):
            deixis.export(tiny.model("detr"), tmp_path / name, overwrite=True)
    assert not (tmp_path / "new").exists()
    assert {path.name: path.read_bytes() for path in (tmp_path / "old").iterdir()} == before


def create_dino_functions(changed):
    checkpoint = tiny.checkpoint("dino")
    tensors = checkpoint.tensors | {k: f(checkpoint.tensors[k]) for k, f in changed.items()}
    return GraphFunctions(replace(checkpoint, tensors=tensors).network().eval(), None)


def compare_first_case(reference, other):
    card = tiny.checkpoint("dino").card
    case = next(generate_cases(card, None, [None], []))
    return compare_outputs(case, card, {}, reference.by_file, other.by_file)


def test_near_ties_pass_and_a_wrong_selection_fails():
    weight, bias = "selection_class_head.weight", "selection_class_head.bias"
    up, down = (
        create_dino_functions({weight: lambda x, k=k: x * k, bias: lambda x: x * 0})
        for k in (1e-4, -1e-4)
    )
    pixels = {"pixels": torch.randn(1, 3, 96, 128, generator=torch.Generator().manual_seed(0))}
    with torch.no_grad():
        assert (
            up.detect_objects(pixels)["boxes"] - down.detect_objects(pixels)["boxes"]
        ).abs().max() > 0.1
    assert compare_first_case(up, down).is_good

    class Misranked(GraphFunctions):  # its outputs follow from its choice, but the choice is poor
        def detect_objects(self, inputs):
            with pytest.MonkeyPatch.context() as patch:
                selection = self.network.query_selection
                forward = selection.forward
                patch.setattr(selection, "queries", 40)
                patch.setattr(
                    selection,
                    "forward",
                    lambda *x: type(selected := forward(*x))(*(part[:, -12:] for part in selected)),
                )
                return super().detect_objects(inputs)

    result = compare_first_case(
        create_dino_functions({}), Misranked(create_dino_functions({}).network, None)
    )
    assert result.boxes < 1e-4 and not result.is_good


def test_box_tolerance_never_exceeds_one_percent():
    def create_functions(box_offset):
        def detect_objects(inputs):  # amplifies a perturbation of the pixels
            noise = 1e5 * inputs["pixels"].flatten()[:4].double()
            return {"boxes": noise + box_offset, "logits": torch.zeros(1)}

        return SimpleNamespace(by_file={MODEL_FILE: detect_objects})

    assert compare_first_case(create_functions(0), create_functions(0.009)).is_good
    result = compare_first_case(create_functions(0), create_functions(0.011))
    assert not result.is_good and result.box_limit == 0.01


def test_script_that_disagrees_fails_the_export(tmp_path, monkeypatch):
    monkeypatch.setattr(usage_files, "get_side_limits", lambda size: SideLimits(32, 64))
    with pytest.raises(deixis.DeixisError, match=r"detect\.py disagrees"):
        deixis.export(tiny.model("detr"), tmp_path / "onnx")
    assert not list(tmp_path.iterdir())


def test_second_writer_of_a_directory_is_rejected(tmp_path):
    with lock_directory(tmp_path):
        for write in (tiny.model("detr").save, partial(deixis.export, tiny.model("detr"))):
            with pytest.raises(deixis.DeixisError, match="Another process"):
                write(tmp_path)


def test_overwrite_keeps_the_users_script_in_a_format_1_export(tmp_path):
    path = shutil.copytree(FORMAT_1_DIRECTORY, tmp_path / "old") / "detect.py"
    path.write_text("mine")
    with pytest.raises(deixis.DeixisError, match="not part of the earlier export"):
        deixis.export(tiny.model("detr"), path.parent, overwrite=True)
    assert path.read_text() == "mine"


def test_nan_output_fails():
    broken = create_dino_functions({"decoder.box_heads.0.2.bias": lambda x: x * torch.nan})
    broken.network.decoder.layers = broken.network.decoder.layers[:1]
    reference = create_dino_functions({})
    reference.network.decoder.layers = reference.network.decoder.layers[:1]
    assert not compare_first_case(reference, broken).is_good


def test_export_and_detect_commands(cli, tmp_path):
    tiny.model("detr").save(tmp_path / "model")
    arguments = "export", "-m", tmp_path / "model", "-o", tmp_path / "onnx"
    run = cli(*arguments, "--images", tiny.PHOTO, "-l", "dog, sky")
    assert run.code == 0 and run.out.count("agrees: ") == 4 and "coffee.jpg" in run.out
    run = cli("detect", tiny.PHOTO, "-m", tmp_path / "onnx", "--json", "--threshold", 0)
    expected = tiny.model("detr").detect(tiny.PHOTO, ["dog", "sky"], 0)
    assert [x["label"] for x in json.loads(run.out)["detections"]] == expected.labels

    run = cli(*arguments)
    assert run.code == 1 and "--overwrite" in run.err
    printed = json.loads(cli(*arguments, "--overwrite", "--size", 64, "--json").out)
    assert [check["size"] for check in printed["checks"]] == [[64, 64]]
    assert printed["files"][MODEL_FILE] == (tmp_path / "onnx" / MODEL_FILE).stat().st_size


def test_float16_export_under_autocast_and_inference_mode(tmp_path):
    checkpoint = tiny.checkpoint("detr")
    halves = {name: x.half() for name, x in checkpoint.tensors.items()}
    model = Model(replace(checkpoint, tensors=halves), torch.device("cpu"), "float32")
    with torch.inference_mode(), torch.autocast("cpu"):
        result = deixis.export(
            model, tmp_path, images=[tiny.photo(), np.zeros((9, 7, 3), np.uint8)]
        )
    assert [check.image for check in result.checks[3:]] == ["image 1", "image 2"]
    tiny.assert_same(*(x.detect(tiny.PHOTO, threshold=0) for x in (deixis.load(result), model)))


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"size": "800x"}, "size must be"),
        ({"size": (8, 800)}, "size must be"),
        ({"size": True}, "size must be"),
        ({"format": "tensorrt"}, "format must be"),
        ({"images": "absent.jpg"}, "absent.jpg"),
        ({"labels": []}, "labels"),
        ({"labels": ["unicorn"]}, "no class 'unicorn'"),
    ],
)
def test_invalid_options_are_rejected(options, message, tmp_path):
    with pytest.raises(deixis.DeixisError, match=message):
        deixis.export(tiny.model("detr"), tmp_path / "onnx", **options)
    assert not list(tmp_path.iterdir())


def test_unmanaged_directory_is_rejected(tmp_path):
    tiny.model("detr").save(tmp_path)
    with pytest.raises(deixis.DeixisError, match="not empty"):
        deixis.export(tmp_path, tmp_path, overwrite=True)
    with pytest.raises(deixis.DeixisError, match="Cannot write into"):
        deixis.export(tmp_path, tmp_path / "config.json")
    with pytest.raises(deixis.DeixisError, match="export already"):
        deixis.export(FORMAT_1_DIRECTORY, tmp_path / "again")
    with pytest.raises(deixis.DeixisError, match="not empty"):
        deixis.load(FORMAT_1_DIRECTORY).save(tmp_path)
    with pytest.raises(deixis.DeixisError, match="takes no runtime"):
        deixis.load(tmp_path, runtime="openvino")


def test_format_1_opens_and_can_be_copied(tmp_path):
    deixis.load(FORMAT_1_DIRECTORY).save(tmp_path)
    result = deixis.load(tmp_path).detect(tiny.photo(), threshold=0)
    expected = json.loads((FORMAT_1_DIRECTORY / "expected.json").read_text())
    assert result.labels == expected["labels"]
    np.testing.assert_allclose(result.scores, expected["scores"], atol=1e-4)
    np.testing.assert_allclose(result.boxes, expected["boxes"], atol=0.05)


@pytest.mark.parametrize(
    ("file", "change", "message"),
    [
        ("export.json", lambda x: x.replace(b'format": 1', b'format": 9'), "Upgrade deixis"),
        ("export.json", lambda x: x[:100], "not readable JSON"),
        ("export.json", lambda x: x.replace(b'"card"', b'"cord"'), "malformed"),
        ("export.json", lambda x: x.replace(b'"scores": {', b'"other": {'), "another export"),
        (MODEL_FILE, lambda x: x[:1000], "Cannot open .*model.onnx"),
        (MODEL_FILE, None, "model.onnx is missing"),
    ],
)
def test_damaged_export_is_rejected(file, change, message, tmp_path):
    path = shutil.copytree(FORMAT_1_DIRECTORY, tmp_path / "onnx") / file
    path.write_bytes(change(path.read_bytes())) if change else path.unlink()
    with pytest.raises(deixis.DeixisError, match=message):
        deixis.load(path.parent)


@pytest.mark.parametrize("options", [{"device": "cuda"}, {"precision": "int8"}, {"runtime": "x"}])
def test_unsupported_load_options_are_rejected(options):
    with pytest.raises(deixis.DeixisError, match=r"CPU in float32|runtime must be"):
        deixis.load(FORMAT_1_DIRECTORY, **options)


def test_telemetry_is_disabled_before_runtime_import():
    code = """
import os, sys, deixis
switches = {"onnxruntime": "ORT_DISABLE_TELEMETRY", "openvino": "OPENVINO_TELEMETRY_OPTOUT"}
class Guard:  # stops each import, so that a fault here cannot send a report
    def find_spec(self, name, *rest):
        if name in switches:
            print(os.environ.get(switches[name]))
            raise ImportError(name)
sys.meta_path.insert(0, Guard())
for runtime in switches:
    try:
        deixis.load(sys.argv[1], runtime=runtime)
    except deixis.DeixisError as error:
        print(str(error).split()[-1])
"""
    environment = {k: v for k, v in os.environ.items() if "TELEMETRY" not in k}
    command = [sys.executable, "-c", code, FORMAT_1_DIRECTORY]
    printed = subprocess.run(command, env=environment, capture_output=True, text=True, check=True)
    assert printed.stdout.split() == ["1", "'deixis[onnx]'", "1", "'deixis[openvino]'"]
