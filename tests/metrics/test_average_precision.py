import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from deixis.core.sample import Category
from deixis.metrics import average_precision, matching
from deixis.metrics.average_precision import compute_coco_ap, compute_lvis_ap
from tests.metrics.builders import (
    CLASSES,
    SIZE,
    compute_pycocotools_metrics,
    create_box_mask,
    create_detections,
    create_sample,
    run_pycocotools,
)

A, B, C = [0, 0, 40, 40], [50, 50, 90, 90], [100, 0, 140, 40]
GRID = [[x, y, x + 8, y + 8] for x in range(0, 200, 10) for y in range(0, 150, 10)]


def random_scene(seed, masks, max_count=14):
    """On a coarse grid, scores tie, and so do IoUs, with each other and with the thresholds."""
    random = np.random.default_rng(seed)

    def some(count, **fields):
        start = random.integers(0, 4, (count, 2)) * 8
        boxes = np.hstack([start, start + random.choice([24, 32, 40, 96, 120], (count, 2))])
        noisy = [create_box_mask(box) & (random.random(SIZE[::-1]) > 0.1) for box in boxes if masks]
        return create_detections(
            boxes, random.integers(0, 3, count), masks=masks and noisy, **fields
        )

    samples, predictions = [], []
    for number in range(1, random.integers(2, 6)):
        count, candidates = random.integers(0, 9), random.integers(number == 1, max_count)
        samples.append(create_sample(some(count, crowd=random.random(count) < 0.2), number))
        predictions.append(some(candidates, scores=random.integers(1, 8, candidates) / 8))
    return samples, predictions


def as_coco(samples, predictions):
    def entries(image_id, detections):
        for row, (x1, y1, x2, y2) in enumerate(detections.boxes.tolist()):
            entry = {"image_id": image_id, "category_id": CLASSES[detections.label_ids[row]].id}
            if detections.regions:
                entry["segmentation"] = detections.regions[row].to_coco()
            else:
                entry["bbox"] = [x1, y1, x2 - x1, y2 - y1]
            if detections.scores is None:
                crowd = int(detections.columns["crowd"][row])
                yield entry | {"iscrowd": crowd, "area": (x2 - x1) * (y2 - y1)}
            else:
                yield entry | {"score": float(detections.scores[row])}

    annotations = [entry for one in samples for entry in entries(one.image_id, one.detections)]
    ground_truth = {
        "images": [{"id": one.image_id, "width": SIZE[0], "height": SIZE[1]} for one in samples],
        "categories": [{"id": category.id} for category in CLASSES],
        "annotations": [entry | {"id": number} for number, entry in enumerate(annotations, 1)],
    }
    pairs = zip(samples, predictions, strict=True)
    return ground_truth, [
        entry for one, predicted in pairs for entry in entries(one.image_id, predicted)
    ]


@pytest.mark.parametrize(("kind", "max_count"), [("bbox", 14), ("bbox", 450), ("segm", 14)])
@given(seed=st.integers(0, 2**32))
def test_coco_metrics_equal_pycocotools(kind, max_count, seed):
    samples, predictions = random_scene(seed, kind == "segm", max_count)
    figures = compute_coco_ap(samples, predictions, CLASSES, masks=kind == "segm").figures
    expected = compute_pycocotools_metrics(*as_coco(samples, predictions), kind)
    assert figures == pytest.approx(expected, abs=1e-12)


@given(seed=st.integers(0, 2**32))
def test_curves_of_each_class_equal_pycocotools(seed):
    samples, predictions = random_scene(seed, masks=False)
    scores = compute_coco_ap(samples, predictions, CLASSES)
    expected = run_pycocotools(*as_coco(samples, predictions)).eval["precision"][..., 0, -1]
    for index, category in enumerate(CLASSES):
        curves = expected[..., index]
        assert (category.name in scores.rows) == (curves.min() >= 0)
        if category.name in scores.rows:
            np.testing.assert_allclose(scores.curves[category.name], curves, atol=1e-12)
            assert scores.rows[category.name]["AP75"] == pytest.approx(curves[5].mean())


def test_metrics_are_independent_of_block_size(monkeypatch):
    scene = random_scene(3, masks=False, max_count=60)
    whole = compute_coco_ap(*scene, CLASSES).figures
    monkeypatch.setattr(matching, "_PAIRS_PER_BLOCK", 3)
    assert compute_coco_ap(*scene, CLASSES).figures == whole


def test_dense_image_raises_detection_cap_with_note():
    scene = (
        [create_sample(create_detections(GRID))],
        [create_detections(GRID, scores=np.linspace(1, 0.5, 300))],
        CLASSES,
    )
    scores = compute_coco_ap(*scene)
    assert scores.figures["AP"] == scores.figures["AR300"] == 1
    assert scores.figures["AR100"] == pytest.approx(1 / 3)
    assert "raised from 100 to 300" in scores.notes[0]
    capped = compute_coco_ap(*scene, max_detections=100)
    assert capped.figures["AP"] == pytest.approx(34 / 101)
    assert not capped.notes


def test_no_predictions_score_zero():
    scores = compute_coco_ap(
        [create_sample(create_detections([A]))], [create_detections([], scores=[])], CLASSES
    )
    assert scores.figures["AP"] == scores.figures["AR100"] == 0
    assert scores.figures["APl"] is None
    assert (scores.threshold, scores.thresholds) == (None, {})
    assert scores.confusions == {("cat", None): 1}


def test_difficult_objects_are_neither_missed_nor_false():
    ground_truth = create_sample(create_detections([A, B, C], difficult=[False, True, True]))
    scores = compute_coco_ap(
        [ground_truth], [create_detections([B, A], scores=[0.9, 0.8])], CLASSES
    )
    assert scores.figures["AP"] == 1
    assert scores.rows["cat"]["count"] == 1


def test_two_classes_with_one_name_get_a_row_each():
    twins = [Category(3, "crane"), Category(8, "crane")]
    scores = compute_coco_ap(
        [create_sample(create_detections([A, B], [0, 1]))], [create_detections([A], 0, [1])], twins
    )
    assert {name: row["AP"] for name, row in scores.rows.items()} == {
        "crane (id 3)": 1,
        "crane (id 8)": 0,
    }


LVIS = [Category(i, name, frequency=name[0]) for i, name in enumerate(["rare", "common", "freq"])]


@pytest.mark.parametrize(
    ("second_image", "expected"),
    [
        (create_sample(create_detections([C], 1)), 1),  # never checked for the class
        (create_sample(create_detections([C], 1), absent=frozenset({0})), 0.5),
        (create_sample(create_detections([B], 0)), 2 / 3),
        (create_sample(create_detections([B], 0), incomplete=frozenset({0})), 1),
    ],
)
def test_lvis_counts_a_false_box_only_where_the_class_was_checked(second_image, expected):
    phrase_boxes = second_image.detections
    stray = create_detections([A, *phrase_boxes.boxes], [0, *phrase_boxes.label_ids], [0.9, 0.7])
    scores = compute_lvis_ap(
        [create_sample(create_detections([A])), second_image],
        [create_detections([A], 0, [0.8]), stray],
        LVIS,
    )
    assert scores.figures["APr"] == pytest.approx(expected)
    assert scores.figures["APf"] is None


def test_lvis_caps_each_image_but_fixed_ap_caps_each_class(monkeypatch):
    predicted = create_detections([*GRID, A, B], [2] * 300 + [0, 0], np.linspace(1, 0.5, 302))
    scene = [create_sample(create_detections([A, B]))], [predicted], LVIS
    figures = compute_lvis_ap(*scene).figures
    assert (figures["AP"], figures["fixed_AP"], figures["fixed_APr"]) == (0, 1, 1)
    monkeypatch.setattr(average_precision, "_FIXED_AP_CAP", 1)
    assert compute_lvis_ap(*scene).figures["fixed_AP"] == pytest.approx(51 / 101)
