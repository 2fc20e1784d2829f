import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from deixis.core.sample import Category
from deixis.metrics.panoptic import compute_panoptic_quality
from tests.metrics.builders import create_detections, create_sample

CLASSES = [Category(1, "cat", is_thing=True), Category(2, "sky", is_thing=False)]


def create_strips(*edges, labels, **columns):
    return create_detections([[x1, 0, x2, 10] for x1, x2 in edges], labels, masks=True, **columns)


def test_panoptic_quality_matches_worked_example():
    ground_truth = create_strips((0, 10), (10, 20), (20, 60), labels=[0, 0, 1])
    predicted = create_strips((0, 8), (8, 30), (30, 60), labels=[0, 0, 1])
    scores = compute_panoptic_quality([create_sample(ground_truth)], [predicted], CLASSES)
    assert scores.rows == {
        "cat": {"count": 2, "PQ": 0.4, "SQ": 0.8, "RQ": 0.5},
        "sky": {"count": 1, "PQ": 0.75, "SQ": 0.75, "RQ": 1},
    }
    assert [scores.figures[name] for name in ("PQ", "PQ_things", "PQ_stuff")] == [0.575, 0.4, 0.75]
    assert scores.failure_cases[0].summary == "1 missed, 1 false, 2 correct"


@pytest.mark.parametrize(
    ("edges", "labels", "expected"),
    [
        ([(0, 5)], [0], 0),  # an IoU of exactly one half is no match
        ([(0, 15)], [0], 1),  # unlabelled pixels are not part of the union
        ([(0, 10), (12, 18)], [0, 0], 1),  # mostly unlabelled
        ([(0, 10), (18, 42)], [0, 0], 1),  # mostly a crowd of its class
        ([(0, 10), (20, 40)], [0, 1], 0.5),  # a crowd of another class is no excuse
    ],
)
def test_void_and_crowds(edges, labels, expected):
    ground_truth = create_strips((0, 10), (20, 40), labels=0, crowd=[False, True])
    scores = compute_panoptic_quality(
        [create_sample(ground_truth)], [create_strips(*edges, labels=labels)], CLASSES
    )
    assert scores.figures["PQ"] == expected


@given(st.integers(0, 2**32))
def test_panoptic_quality_is_symmetric_without_void_pixels(seed):
    random = np.random.default_rng(seed)
    first = random.integers(0, 6, (160, 200))
    second = np.where(random.random(first.shape) < random.random() / 2, first // 2, first)
    sides = [
        create_detections(np.zeros((6, 4)), np.arange(6) % 2, masks=[ids == i for i in range(6)])
        for ids in (first, second)
    ]
    forth, back = (
        compute_panoptic_quality([create_sample(a)], [b], CLASSES) for a, b in (sides, sides[::-1])
    )
    assert forth.figures == pytest.approx(back.figures)
    assert 0 < forth.figures["PQ"] <= 1
