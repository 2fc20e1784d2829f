"""How much boxes and masks overlap."""

from collections.abc import Sequence

import numpy as np
from numpy.typing import NDArray

from deixis.core.detections import Detections
from deixis.core.masks import Rle, convert_to_rle

Floats = NDArray[np.float64]
Indices = NDArray[np.int64]
Flags = NDArray[np.bool_]
Boxes = NDArray[np.floating]  # [N, 4]: x1, y1, x2, y2

MIN_IOU = 0.5  # every protocol here starts to count a match at this overlap


def divide_or_zero(numerator: NDArray[np.number], denominator: NDArray[np.number]) -> Floats:
    """`numerator / denominator`, and 0 where both are 0."""
    return np.divide(numerator, np.maximum(denominator, np.finfo(np.float64).tiny))


def compute_box_areas(boxes: Boxes) -> Floats:
    sides = np.subtract(boxes[..., 2:], boxes[..., :2], dtype=np.float64)
    return sides[..., 0] * sides[..., 1]


def to_xywh(detections: Detections) -> Floats:
    """Boxes as a file gave them, if one did: rounding would move IoUs that lie on a threshold."""
    if "xywh" in detections.columns:
        return detections.columns["xywh"]
    xywh = detections.boxes.astype(np.float64)
    xywh[:, 2:] -= xywh[:, :2]
    return xywh


def compute_box_intersections(first: Boxes, second: Boxes) -> Floats:
    """The intersection areas of two arrays of boxes that broadcast together."""
    start = np.maximum(first[..., :2], second[..., :2])
    end = np.minimum(first[..., 2:], second[..., 2:])
    sides = np.maximum(np.subtract(end, start, dtype=np.float64), 0)
    return sides[..., 0] * sides[..., 1]


def compute_box_iou(first: Boxes, second: Boxes) -> Floats:
    """[N, M]: intersection over union."""
    intersection = compute_box_intersections(first[:, None], second)
    return divide_or_zero(
        intersection, compute_box_areas(first)[:, None] + compute_box_areas(second) - intersection
    )


def compute_enclosing_box(boxes: Boxes) -> Boxes:
    """[1, 4]: the smallest box around all of `boxes`."""
    return np.concatenate([boxes[:, :2].min(axis=0), boxes[:, 2:].max(axis=0)])[None]


def compute_generalized_iou(boxes: Boxes, target: Boxes) -> Floats:
    """[N]: each box's IoU with `target`, minus the uncovered fraction of their enclosing box."""
    intersection = compute_box_intersections(boxes, target)
    union = compute_box_areas(boxes) + compute_box_areas(target) - intersection
    corners = np.minimum(boxes[:, :2], target[:2]), np.maximum(boxes[:, 2:], target[2:])
    hull = compute_box_areas(np.hstack(corners))
    return divide_or_zero(intersection, union) - divide_or_zero(hull - union, hull)


def to_rle_masks(detections: Detections) -> list[Rle]:
    return [convert_to_rle(region) for region in detections.regions or []]


def compute_mask_areas(masks: Sequence[Rle]) -> Floats:
    return np.array([mask.area for mask in masks], dtype=np.float64)


def compute_mask_intersections(
    first: Sequence[Rle], second: Sequence[Rle], selected: Flags
) -> Floats:
    """[N, M]: the pixels shared by the `selected` pairs, counted without decoding the runs."""
    intersection = np.zeros(selected.shape)
    runs = {
        row: _compute_run_edges(first[row]) for row in np.flatnonzero(selected.any(axis=1)).tolist()
    }
    for column in np.flatnonzero(selected.any(axis=0)).tolist():
        edges, rows = (
            _compute_run_edges(second[column]),
            np.flatnonzero(selected[:, column]).tolist(),
        )
        if not len(edges):
            continue
        start, end = edges[0], edges[-1]
        rows = [n for n in rows if len(runs[n]) and runs[n][0] < end and runs[n][-1] > start]
        if not rows:
            continue
        # The number of the mask's pixels before a position is piecewise linear in that position.
        increments = np.diff(edges, prepend=0)
        increments[::2] = 0
        covered = np.interp(np.concatenate([runs[row] for row in rows]), edges, increments.cumsum())
        offsets = np.cumsum([0, *(len(runs[row]) // 2 for row in rows[:-1])])
        intersection[rows, column] = np.add.reduceat(covered[1::2] - covered[::2], offsets)
    return intersection


def _compute_run_edges(mask: Rle) -> Floats:
    """The start and end of each run of object pixels, interleaved."""
    return mask.counts[: len(mask.counts) // 2 * 2].cumsum(dtype=np.float64)
