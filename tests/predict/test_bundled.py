"""The bundled models have trained weights, so here results must be right and not only steady."""

from functools import cache

import pytest

import deixis
from deixis.backends import x86
from deixis.backends.devices import PRECISIONS
from deixis.checkpoints.catalogue import BUNDLED_DIRECTORY, CATALOGUE


@cache
def model(name="grounding-dino-scenes", precision="float32"):
    return deixis.load(name, "cpu", precision)


def scenes(task, count=40):
    return deixis.open_dataset(f"scenes:{task}?count={count}&seed=31&pairs=seen")


def test_bundled_size_and_tasks_match_catalogue():
    assert sum(path.stat().st_size for path in BUNDLED_DIRECTORY.rglob("*.*")) <= 12_000_000
    names = {name for name, entry in CATALOGUE.items() if entry.bundled}
    assert names == {path.name for path in BUNDLED_DIRECTORY.iterdir()}
    assert all(model(name).tasks == set(CATALOGUE[name].tasks) for name in names)


def test_single_label_detects_only_matching_objects():
    right = asked = 0
    for sample in scenes("detect", 8):
        for label in model().labels:
            right += len(model().detect(sample.image, [label])) == sample.detections.labels.count(
                label
            )
            asked += 1
    assert right >= 0.97 * asked


def test_labels_are_returned_verbatim_in_any_order():
    sample = scenes("detect")[0]
    names = sorted(set(sample.detections.labels))
    for written in ([name.upper() for name in names], names[::-1]):
        detections = model().detect(sample.image, written)
        assert [written[index] for index in detections.label_ids] == detections.labels
        assert sorted(map(str.lower, detections.labels)) == sorted(sample.detections.labels)


def test_chunked_labels_preserve_ap(monkeypatch):
    chunked = deixis.load("grounding-dino-scenes", "cpu", "float32")
    monkeypatch.setattr(chunked._engine.tokenizing, "limit", 20)
    assert len(chunked._engine.tokenizing.encode_chunks(chunked.labels)) == 4
    assert deixis.evaluate(scenes("detect"), chunked)["AP50"] >= 0.95


@pytest.mark.parametrize(("precision", "loss"), [("bfloat16", 0.003), ("int8", 0.01)])
def test_lower_precisions_preserve_ap(precision, loss):
    if precision == "int8" and not x86.supports(PRECISIONS[precision]):
        pytest.skip("this CPU has no VNNI")
    exact, rounded = (
        deixis.evaluate(scenes("detect", 200), model(precision=own))["AP"]
        for own in ("float32", precision)
    )
    assert exact > 0.9
    assert rounded >= exact - loss


def test_mdetr_exceeds_baselines():
    referred = deixis.evaluate(scenes("refer", 100), model("mdetr-scenes"))
    assert min(referred["precision@1"], referred["mask_IoU"]) > 0.8  # guesses reach 0.29
    assert deixis.evaluate(scenes("ask", 200), model("mdetr-scenes"))["accuracy"] > 0.75  # 0.42
