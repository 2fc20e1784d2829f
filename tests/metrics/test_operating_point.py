import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from deixis.metrics.average_precision import compute_coco_ap
from tests.metrics.builders import CLASSES, create_detections, create_sample

BOXES = np.array([[x, y, x + 15, y + 15] for y in range(0, 160, 20) for x in range(0, 200, 20)])


@given(st.lists(st.tuples(st.booleans(), st.integers(1, 30)), min_size=1, max_size=40))
def test_no_other_threshold_has_a_higher_f1(candidates):
    hit, scores = map(np.array, zip(*candidates, strict=True))
    scores = (scores / 30).astype(np.float32)
    boxes = BOXES[np.arange(len(hit)) + 40 * ~hit]
    result = compute_coco_ap(
        [create_sample(create_detections(BOXES[:40]))],
        [create_detections(boxes, 0, scores)],
        CLASSES,
    )
    if not hit.any():
        assert result.thresholds == {}
        return

    def f1(kept):
        return 2 * hit[kept].sum() / (kept.sum() + 40)

    threshold = result.thresholds["cat"]
    assert f1(scores > threshold) == f1(scores >= threshold) == max(f1(scores >= s) for s in scores)
    assert result.rows["cat"]["precision"] == pytest.approx(hit[scores > threshold].mean())
    assert result.rows["cat"]["recall"] == pytest.approx(hit[scores > threshold].sum() / 40)


def test_per_class_threshold_requires_min_objects():
    labels = [0] * 10 + [1] * 10 + [2]
    scores = [0.9] * 10 + [0.3] * 10 + [0.95] + [0.7, 0.1]
    predicted = create_detections(BOXES[:23], [*labels, 0, 1], scores)
    result = compute_coco_ap(
        [create_sample(create_detections(BOXES[:21], labels))], [predicted], CLASSES
    )
    assert result.thresholds == {"bird": 0.2, "cat": 0.8, "dog": 0.2}
    assert result.threshold == 0.2


def test_thresholds_ignore_the_second_label_of_a_box():
    """`detect` would never report the dog, whatever its threshold."""
    ground_truth = create_sample(create_detections(BOXES[:2], [0, 1]))
    predicted = create_detections(BOXES[[0, 1, 1]], [0, 0, 1], [0.9, 0.8, 0.7])
    result = compute_coco_ap([ground_truth], [predicted], CLASSES)
    assert result.rows["dog"]["AP"] == 1
    assert result.rows["dog"]["recall"] == 0
    assert result.threshold == 0.85


def test_confusions_and_failure_cases():
    easy = create_sample(create_detections(BOXES[:4]), 1)
    hard = create_sample(
        create_detections(BOXES[:4], [0, 1, 1, 2], crowd=[False, False, False, True]), 2
    )
    predicted = [
        create_detections(BOXES[:4], 0, [0.9] * 4),
        create_detections(BOXES[[1, 9, 3, 0, 8]], [0, 2, 2, 0, 0], [0.95, 0.95, 0.95, 0.9, 0.1]),
    ]
    result = compute_coco_ap([easy, hard], predicted, CLASSES)
    assert result.confusions == {
        ("cat", "cat"): 5,
        ("dog", "cat"): 1,
        ("dog", None): 1,
        (None, "bird"): 1,
    }
    (case,) = result.failure_cases
    assert (case.sample, case.summary) == (hard, "2 missed, 2 false, 1 correct")
    assert case.is_detected.tolist() == [True, False, False]
    np.testing.assert_array_equal(case.predictions[case.is_correct].boxes, BOXES[:1])
