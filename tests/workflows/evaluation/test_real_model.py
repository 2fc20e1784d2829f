"""The two runs of real weights over the whole COCO sample."""

import json

import pytest

import deixis
from tests.metrics.builders import COCO_METRIC_NAMES, compute_pycocotools_metrics

REFERENCE_AP = 0.4599


@pytest.fixture(autouse=True)
def ignore_color_profiles(monkeypatch):
    """The reference, transformers, reads the 16 wide-gamut photos as if they were sRGB."""
    monkeypatch.setattr("deixis.media.pixels._build_transform", lambda *_: None)


@pytest.mark.network
@pytest.mark.slow
def test_detr_in_float32_gives_the_reference_ap(shared_data, cli, tmp_path):
    dataset = shared_data / "coco_val2017"
    options = "--precision", "float32", "--json", "-o", tmp_path
    printed = json.loads(cli("evaluate", dataset, "-m", "detr-r50", *options).out)
    assert printed["AP"] == pytest.approx(REFERENCE_AP, abs=0.001)
    files = dataset / "annotations/instances_val2017.json", tmp_path / "predictions.json"
    expected = compute_pycocotools_metrics(*(json.loads(file.read_bytes()) for file in files))
    assert {name: printed[name] for name in COCO_METRIC_NAMES} == pytest.approx(expected, abs=1e-12)


@pytest.mark.network
@pytest.mark.slow
def test_the_default_precision_keeps_that_ap(shared_data, cli):
    if deixis.load("detr-r50").precision == "float32":
        pytest.skip("the default precision is float32 here, which the previous test covers")
    run = cli("evaluate", shared_data / "coco_val2017", "-m", "detr-r50", "--json")
    assert json.loads(run.out)["AP"] == pytest.approx(REFERENCE_AP, abs=0.003)
