"""Referring expressions: precision@k and mask IoU, as on RefCOCO and PhraseCut."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from deixis.core.detections import Detections
from deixis.core.masks import Rle
from deixis.core.sample import Sample
from deixis.metrics.overlap import MIN_IOU, compute_box_iou, compute_generalized_iou, to_rle_masks
from deixis.metrics.results import FailureCase, MeanAccumulator, Scores, select_worst_cases

PRECISION_AT = (1, 5, 10)
_MASK_THRESHOLDS = (0.5, 0.7, 0.9)


@dataclass(frozen=True, slots=True)
class ReferringPrediction:
    """A model's prediction for one expression."""

    ranked: Detections  # its candidates, best first, whatever their scores
    reported: Detections  # all that pass its threshold


def has_several_targets(samples: Sequence[Sample]) -> bool:
    return any(len(sample.detections) > 1 for sample in samples)


def compute_referring_accuracy(
    samples: Sequence[Sample],
    predictions: Sequence[ReferringPrediction | None],
    *,
    masks: bool = False,
) -> Scores:
    """Each expression counts towards the metrics that suit its number of targets.

    One target: precision@k of the ranked candidates. None: whether nothing is reported. In a set
    where some have several, masks and "box_F1" compare all that is reported with all the targets;
    elsewhere the mask is the best candidate's. A missing prediction is wrong.
    """
    is_multi_target = has_several_targets(samples)
    has_ranking = any(prediction and len(prediction.ranked) > 1 for prediction in predictions)
    ranks = PRECISION_AT if has_ranking else PRECISION_AT[:1]
    names = [f"{prefix}precision@{k}" for prefix in ("", "giou_") for k in ranks]
    accumulator = MeanAccumulator(*names, "box_F1", "no_target_accuracy")
    cases: list[FailureCase] = []
    total_intersection = total_union = 0
    for index, (sample, prediction) in enumerate(zip(samples, predictions, strict=True)):
        targets = sample.detections
        ranked = prediction.ranked if prediction else targets[:0]
        reported = prediction.reported if prediction else targets[:0]
        scored = ranked[:1] if len(targets) == 1 and not is_multi_target else reported
        iou = compute_box_iou(scored.boxes, targets.boxes)
        values: dict[str, float] = {}
        if len(targets) == 1:
            ious = compute_box_iou(ranked.boxes, targets.boxes)[:, 0]
            gious = compute_generalized_iou(ranked.boxes, targets.boxes[0])
            hits = [bool((x[:k] >= MIN_IOU).any()) for x in (ious, gious) for k in ranks]
            values |= zip(names, hits, strict=True)
            quality = float(ious[:1].sum())
            summary = f"IoU {quality:.2f}"
        if not len(targets):
            values["no_target_accuracy"] = prediction is not None and not len(reported)
            quality, summary = values["no_target_accuracy"], "Nothing matches this expression"
        elif is_multi_target:
            quality = values["box_F1"] = 2 * _count_matches(iou) / (len(scored) + len(targets))
            summary = f"Box F1 {quality:.2f}"
        if masks and targets.regions and np.all(targets.columns.get("has_mask", True)):
            intersection, union = _count_pixels(targets, scored)
            total_intersection, total_union = total_intersection + intersection, total_union + union
            quality = values["mask_IoU"] = intersection / max(union, 1)
            values |= {f"mask_precision@{level}": quality > level for level in _MASK_THRESHOLDS}
            summary += f", mask IoU {quality:.2f}"
        accumulator.add_item(index, values, sample.question_type)
        if quality < MIN_IOU:
            is_match = iou >= MIN_IOU
            sides = targets, is_match.sum(axis=0) > 0, scored, is_match.sum(axis=1) > 0
            cases = select_worst_cases([*cases, FailureCase(sample, 1 - quality, summary, *sides)])
    scores = accumulator.create_scores(cases)
    if masks:
        scores.figures["overall_mask_IoU"] = total_intersection / max(total_union, 1)
    return scores


def _count_matches(iou: np.ndarray) -> int:
    """The number of pairs when each prediction, best first, takes the closest free target."""
    is_free = np.ones(iou.shape[1], dtype=bool)
    for overlaps in iou:
        target = (overlaps * is_free).argmax()
        is_free[target] &= overlaps[target] < MIN_IOU
    return int((~is_free).sum())


def _count_pixels(targets: Detections, predicted: Detections) -> tuple[int, int]:
    """The areas of the intersection and the union of both sides' masks."""
    width, height = targets.image_size
    sides = [Rle.union(to_rle_masks(side), height, width) for side in (targets, predicted)]
    union = Rle.union(sides, height, width).area
    return sides[0].area + sides[1].area - union, union
