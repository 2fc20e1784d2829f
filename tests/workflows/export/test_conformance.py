"""A full-size Grounding DINO export against what the reference code computed."""

import shutil
from dataclasses import replace
from types import SimpleNamespace

import numpy as np
import pytest
import torch

import deixis
from deixis.checkpoints.sources import open_checkpoint
from tests.conformance import files, test_cases

pytest.importorskip("onnxruntime")


def check_case(name, directory, runtimes):
    checkpoint = open_checkpoint(files.write_checkpoint(name, directory / "weights"))
    checkpoint = test_cases.add_verbatim_labels(checkpoint, files.read_description(name))
    card = replace(checkpoint.card, size=128)  # which keeps the export's own check short
    model = deixis.Model(replace(checkpoint, card=card), torch.device("cpu"), "float32")
    result = deixis.export(model, directory / "onnx")
    description, expected = (
        files.read_description(name),
        dict(np.load(files.CASES / name / "expected.npz")),
    )

    def assert_close(key, actual):
        limit = description["tolerance"][key]
        np.testing.assert_allclose(actual, expected[key], 0, limit, err_msg=key)
        assert actual.shape == expected[key].shape

    for runtime in runtimes:
        case = SimpleNamespace(
            name=name, description=description, expected=expected, assert_close=assert_close
        )
        case.image, case.size = files.CASES / name / "input.png", description["input"]["height"]
        case.model = deixis.load(result, runtime=runtime)
        test_cases.test_raw_outputs(case)
        test_cases.test_scores_from_image_file(case)
    shutil.rmtree(directory)
    return result


@pytest.mark.slow
def test_grounding_dino_matches_at_untraced_size_and_caption(tmp_path):
    result = check_case("grounding-dino-swint", tmp_path, ["onnxruntime"])
    assert result.files["model.onnx"] < 300e6
