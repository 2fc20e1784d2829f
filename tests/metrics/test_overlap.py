import numpy as np
import pytest
from hypothesis import given
from hypothesis.extra.numpy import arrays

from deixis.core.masks import Rle
from deixis.metrics.overlap import (
    compute_box_iou,
    compute_generalized_iou,
    compute_mask_intersections,
)


@given(arrays(bool, (3, 4, 5)), arrays(bool, (2, 4, 5)), arrays(bool, (3, 2)))
def test_mask_intersections_equal_those_of_the_pixels(first, second, requested):
    runs = [list(map(Rle.encode, masks)) for masks in (first, second)]
    expected = (first[:, None] & second).sum(axis=(2, 3)) * requested
    np.testing.assert_array_equal(compute_mask_intersections(*runs, requested), expected)


def test_zero_length_runs_are_ignored():
    odd = Rle(2, 4, np.array([1, 2, 0, 2, 1, 0, 2], dtype=np.uint32))
    assert compute_mask_intersections([odd], [odd], np.ones((1, 1), bool)).item() == 4


def test_box_iou():
    boxes = np.array([[0, 0, 2, 2], [1, 0, 3, 2], [5, 5, 5, 5]], dtype=np.float32)
    expected = [[1, 1 / 3, 0], [1 / 3, 1, 0], [0, 0, 0]]
    np.testing.assert_allclose(compute_box_iou(boxes, boxes), expected)


def test_generalized_iou():
    first, second = np.array([[0.0, 0, 2, 2], [1, 1, 3, 3]])
    assert compute_generalized_iou(first[None], second) == pytest.approx([1 / 7 - 2 / 9])
