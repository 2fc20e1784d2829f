"""Dropping boxes that repeat an object, show a look-alike, or surround a whole group.

Everything here takes and gives detections in descending order of score.
"""

from dataclasses import replace

import numpy as np

from deixis.core.detections import Detections
from deixis.core.prompt import DISTRACTOR
from deixis.metrics.overlap import (
    Indices,
    compute_box_areas,
    compute_box_intersections,
    compute_box_iou,
    compute_enclosing_box,
)

SAME_OBJECT = 0.7  # the IoU from which two boxes show one object, whatever they call it
_MIN_INSIDE_FRACTION = 0.85  # the fraction of a member that lies in its group's box


def suppress_duplicates(detections: Detections, iou: float, per_label: bool) -> Detections:
    """Non-maximum suppression: a box goes if a stronger one that stays overlaps it by `iou`."""
    keep_mask = np.ones(len(detections), bool)
    for row in range(len(detections)):
        if keep_mask[row]:
            same = _compute_iou_with_weaker(detections, row) >= iou
            if per_label:
                same &= detections.label_ids[row + 1 :] == detections.label_ids[row]
            keep_mask[row + 1 :] &= ~same
    return detections[keep_mask]


def map_phrases_to_labels(
    detections: Detections,
    owners: Indices,
    chunk_ids: Indices | None = None,
    repeat_iou: float = np.inf,
) -> Detections:
    """Map phrase ids to label ids, `owners`, and report each object once.

    Two queries can detect one object through different phrases. The stronger box suppresses the
    weaker if the phrases have one label, if its own phrase is a distractor, or if the phrases
    have different `chunk_ids`, so that they could not compete within one prompt. Any other
    pair is one object from `repeat_iou`.
    """
    phrases, labels = detections.label_ids, owners[detections.label_ids]
    chunks = np.zeros_like(phrases) if chunk_ids is None else chunk_ids[phrases]
    keep_mask = labels != DISTRACTOR
    for row, label in enumerate(labels):
        weaker = slice(row + 1, None)
        if label == DISTRACTOR:
            keep_mask[weaker] &= _compute_iou_with_weaker(detections, row) < SAME_OBJECT
        elif keep_mask[row]:
            competes = (labels[weaker] == label) & (phrases[weaker] != phrases[row])
            competes |= chunks[weaker] != chunks[row]
            min_iou = np.where(competes, SAME_OBJECT, repeat_iou)
            keep_mask[weaker] &= _compute_iou_with_weaker(detections, row) < min_iou
    return replace(detections, label_ids=labels)[keep_mask]


def suppress_groups(detections: Detections) -> Detections:
    """Drop each box that two or more smaller boxes of its label fill from edge to edge."""
    boxes, areas = detections.boxes, compute_box_areas(detections.boxes)
    keep_mask = np.ones(len(detections), bool)
    for row, box in enumerate(boxes):
        inside = compute_box_intersections(box, boxes) > _MIN_INSIDE_FRACTION * areas
        smaller = areas < SAME_OBJECT * areas[row]
        members = boxes[inside & smaller & (detections.label_ids == detections.label_ids[row])]
        if len(members) > 1:
            keep_mask[row] = (
                compute_box_iou(box[None], compute_enclosing_box(members)).item() < SAME_OBJECT
            )
    return detections[keep_mask]


def _compute_iou_with_weaker(detections: Detections, row: int) -> np.ndarray:
    return compute_box_iou(detections.boxes[row : row + 1], detections.boxes[row + 1 :])[0]
