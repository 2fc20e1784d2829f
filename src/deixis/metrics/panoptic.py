"""Panoptic quality (Kirillov et al., 2019)."""

from collections import defaultdict
from collections.abc import Sequence

import numpy as np

from deixis.core.detections import Detections
from deixis.core.sample import Category, Sample
from deixis.metrics.bootstrap import RatioStatistic, Statistic
from deixis.metrics.overlap import (
    MIN_IOU,
    compute_mask_areas,
    compute_mask_intersections,
    divide_or_zero,
    to_rle_masks,
)
from deixis.metrics.results import (
    FailureCase,
    Metrics,
    Scores,
    compute_mean,
    create_row_names,
    select_worst_cases,
)


def compute_panoptic_quality(
    samples: Sequence[Sample], predictions: Sequence[Detections], categories: Sequence[Category]
) -> Scores:
    """PQ, and its factors SQ and RQ. Segments of one image must not overlap."""
    totals = np.zeros((4, len(categories)))  # IoU, hits, false positives and misses
    terms = defaultdict(list)  # by class: (sample index, IoU sum, weight)
    cases: list[FailureCase] = []
    for index, (sample, predicted) in enumerate(zip(samples, predictions, strict=True)):
        ground_truth = sample.detections
        masks, true_masks = to_rle_masks(predicted), to_rle_masks(ground_truth)
        area, true_area = compute_mask_areas(masks), compute_mask_areas(true_masks)
        intersection = compute_mask_intersections(
            masks, true_masks, np.ones((len(predicted), len(ground_truth)), bool)
        )
        unlabelled = area - intersection.sum(axis=1)
        iou = divide_or_zero(intersection, (area - unlabelled)[:, None] + true_area - intersection)
        crowd = ground_truth.columns.get("crowd", np.zeros(len(ground_truth), dtype=bool))
        same_label = predicted.label_ids[:, None] == ground_truth.label_ids
        # Above one half, a segment has at most one partner.
        matches = same_label & ~crowd & (iou > MIN_IOU)
        is_correct, is_detected = matches.any(axis=1), matches.any(axis=0)
        ignored_area = unlabelled + (intersection * (same_label & crowd)).sum(axis=1)
        is_false = ~is_correct & (ignored_area <= area / 2) & (area > 0)
        is_missed = ~is_detected & ~crowd
        sums = np.zeros((4, len(categories)))
        np.add.at(sums[0], predicted.label_ids, (iou * matches).sum(axis=1))
        np.add.at(sums[1], predicted.label_ids, is_correct)
        np.add.at(sums[2], predicted.label_ids, is_false)
        np.add.at(sums[3], ground_truth.label_ids, is_missed)
        totals += sums
        for label in np.flatnonzero(sums.any(axis=0)).tolist():
            terms[label].append((index, sums[0, label], sums[1:, label] @ [1, 0.5, 0.5]))
        is_reported = is_correct | is_false
        case = FailureCase(
            sample,
            is_missed.sum() + is_false.sum(),
            f"{is_missed.sum()} missed, {is_false.sum()} false, {is_correct.sum()} correct",
            ground_truth[~crowd],
            is_detected[~crowd],
            predicted[is_reported],
            is_correct[is_reported],
        )
        cases = select_worst_cases([*cases, case])

    iou_sum, hits, false, missed = totals
    weight = hits + (false + missed) / 2
    is_used = weight > 0
    quality = {
        "PQ": divide_or_zero(iou_sum, weight),
        "SQ": divide_or_zero(iou_sum, hits),
        "RQ": divide_or_zero(hits, weight),
    }
    is_thing = np.array([category.is_thing is not False for category in categories], dtype=bool)
    groups = {"": is_used, "_things": is_used & is_thing, "_stuff": is_used & ~is_thing}
    metrics = {
        name + suffix: compute_mean(values[group])
        for suffix, group in groups.items()
        for name, values in quality.items()
    }
    names = create_row_names(categories, is_used)
    rows: dict[str, Metrics] = {}
    statistics: dict[str | None, Statistic] = {}
    for label in np.flatnonzero(is_used).tolist():
        statistics[names[label]] = RatioStatistic(*map(np.array, zip(*terms[label], strict=True)))
        rows[names[label]] = {"count": int(hits[label] + missed[label])}
        rows[names[label]] |= {name: float(values[label]) for name, values in quality.items()}
    return Scores(metrics, rows, cases, statistics)
