"""Average precision by the rules of COCO and of LVIS."""

import math
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from deixis.core.detections import Detections
from deixis.core.sample import Category, Sample
from deixis.metrics.bootstrap import RECALL_LEVELS, ApStatistic, Statistic
from deixis.metrics.matching import Matcher
from deixis.metrics.operating_point import OperatingPoint
from deixis.metrics.overlap import Flags, Floats, Indices, divide_or_zero
from deixis.metrics.results import Metrics, Scores, compute_mean, create_row_names

IOU_THRESHOLDS = np.linspace(0.5, 0.95, 10)

_ANY_SIZE = (0, math.inf)
_SIZES = {"s": (0, 32**2), "m": (32**2, 96**2), "l": (96**2, math.inf)}
_COCO_CAP = 100  # predictions of one class in one image
_LVIS_CAP = 300  # predictions in one image
_FIXED_AP_CAP = 10_000  # predictions of one class in the dataset


def compute_coco_ap(
    samples: Sequence[Sample],
    predictions: Sequence[Detections],
    categories: Sequence[Category],
    *,
    masks: bool = False,
    max_detections: int | None = None,
) -> Scores:
    """COCO's twelve metrics. Equal scores rank in the order of the samples, then of their rows."""
    matcher = Matcher.from_detections([sample.detections for sample in samples], predictions, masks)
    ground_truth, predicted = matcher.ground_truth, matcher.predicted
    class_count = len(categories)
    notes = []
    cap = max_detections
    if cap is None:
        groups = (ground_truth.image * class_count + ground_truth.label)[~ground_truth.ignored]
        max_object_count = int(np.unique(groups, return_counts=True)[1].max(initial=1))
        cap = math.ceil(max_object_count / _COCO_CAP) * _COCO_CAP
        if cap > _COCO_CAP:
            notes.append(
                f"One image has {max_object_count:,} objects of one class, so the cap on "
                f"detections for each image and class is raised from {_COCO_CAP} to {cap:,}."
            )
    ranks = matcher.compute_ranks(predicted.image * class_count + predicted.label)
    ranking = _Ranking(matcher, class_count, ranks < cap, np.zeros(len(predicted), dtype=bool))
    overall, by_size = ranking.compute_curves(_ANY_SIZE), ranking.compute_curves_by_size()
    limits = sorted({min(limit, cap) for limit in (1, 10, _COCO_CAP, cap)})
    metrics = _summarize_precision(overall, by_size)
    metrics |= {
        f"AR{limit}": compute_mean(overall.compute_recall(ranks < limit)) for limit in limits
    }
    metrics |= {
        f"AR{size}": compute_mean(curves.compute_recall()) for size, curves in by_size.items()
    }
    return _create_scores(samples, predictions, categories, ranking, overall, metrics, notes)


def compute_lvis_ap(
    samples: Sequence[Sample],
    predictions: Sequence[Detections],
    categories: Sequence[Category],
    *,
    masks: bool = False,
    max_detections: int | None = None,
) -> Scores:
    """AP where each image is labelled for some classes only, and "fixed AP" (Dave et al., 2021)."""
    matcher = Matcher.from_detections([sample.detections for sample in samples], predictions, masks)
    ground_truth, predicted = matcher.ground_truth, matcher.predicted
    class_count = len(categories)

    def create_class_table(labels_by_image: list[frozenset[int]]) -> Flags:
        table = np.zeros((len(samples), class_count), dtype=bool)
        for image, labels in enumerate(labels_by_image):
            table[image, list(labels)] = True
        return table

    is_labelled = create_class_table([sample.absent for sample in samples])
    is_labelled[ground_truth.image, ground_truth.label] = True
    is_verifiable = is_labelled[predicted.image, predicted.label]
    is_exempt = create_class_table([sample.incomplete for sample in samples])[
        predicted.image, predicted.label
    ]
    frequency = np.array([category.frequency for category in categories])

    def summarize_by_frequency(curves: _Curves, prefix: str) -> Metrics:
        return {
            prefix + group: compute_mean(curves.precision[frequency == group]) for group in "rcf"
        }

    # Predictions that cannot be verified still count towards either cap.
    cap = max_detections or _LVIS_CAP
    is_included = is_verifiable & (matcher.compute_ranks(predicted.image) < cap)
    ranking = _Ranking(matcher, class_count, is_included, is_exempt)
    overall, by_size = ranking.compute_curves(_ANY_SIZE), ranking.compute_curves_by_size()
    metrics = _summarize_precision(overall, by_size) | summarize_by_frequency(overall, "AP")
    metrics[f"AR{cap}"] = compute_mean(overall.compute_recall())
    metrics |= {
        f"AR{size}": compute_mean(curves.compute_recall()) for size, curves in by_size.items()
    }
    is_included = is_verifiable & (matcher.compute_ranks(predicted.label) < _FIXED_AP_CAP)
    fixed = _Ranking(matcher, class_count, is_included, is_exempt).compute_curves(_ANY_SIZE)
    metrics |= {"fixed_AP": compute_mean(fixed.precision)} | summarize_by_frequency(
        fixed, "fixed_AP"
    )
    return _create_scores(samples, predictions, categories, ranking, overall, metrics, [])


@dataclass(frozen=True, slots=True)
class _Curves:
    precision: Floats  # [class, IoU threshold, recall level]; NaN for a class without objects
    object_counts: Indices  # [class]
    label: Indices  # [prediction]
    is_hit: Flags  # [IoU threshold, prediction]
    is_counted: Flags  # [IoU threshold, prediction]: a hit or a false positive

    def compute_recall(self, selected: Flags | bool = True) -> Floats:
        """[class], averaged over the IoU thresholds."""
        weights = self.is_hit.mean(axis=0) * selected
        hits = np.bincount(self.label, weights, minlength=len(self.object_counts))
        return np.where(self.object_counts > 0, divide_or_zero(hits, self.object_counts), np.nan)


class _Ranking:
    """The included predictions of each class, best first. Exempt ones are never false."""

    def __init__(self, matcher: Matcher, class_count: int, is_included: Flags, is_exempt: Flags):
        self.matcher, self.is_included, self.is_exempt = matcher, is_included, is_exempt
        self._class_count = class_count
        self._pairs = matcher.same_label & is_included[matcher.pair_prediction]
        self.class_rows = matcher.group_by_label(is_included, class_count)

    def compute_curves_by_size(self) -> dict[str, _Curves]:
        return {size: self.compute_curves(areas) for size, areas in _SIZES.items()}

    def compute_curves(self, areas: tuple[float, float]) -> _Curves:
        ground_truth, predicted = self.matcher.ground_truth, self.matcher.predicted
        ignored = (
            ground_truth.ignored | (ground_truth.area < areas[0]) | (ground_truth.area > areas[1])
        )
        is_exempt = self.is_exempt | (predicted.area < areas[0]) | (predicted.area > areas[1])
        matches = self.matcher.match_pairs(self._pairs, ignored, IOU_THRESHOLDS)
        is_hit = np.append(~ignored, False)[matches]
        is_counted = is_hit | ((matches < 0) & ~is_exempt)
        object_counts = np.bincount(ground_truth.label[~ignored], minlength=self._class_count)
        precision = np.full((self._class_count, len(IOU_THRESHOLDS), len(RECALL_LEVELS)), np.nan)
        for label in np.flatnonzero(object_counts).tolist():
            rows = self.class_rows[label]
            precision[label] = _interpolate_precision(
                is_hit.take(rows, 1), is_counted.take(rows, 1), object_counts[label]
            )
        return _Curves(precision, object_counts, predicted.label, is_hit, is_counted)


def _interpolate_precision(is_hit: Flags, is_counted: Flags, object_count: int) -> Floats:
    """[IoU threshold, recall level]: the best precision at that recall or a higher one."""
    level, rank = np.nonzero(is_hit)
    hits = is_hit.cumsum(axis=1)[level, rank]
    at_nth_hit = np.zeros((len(is_hit), object_count + 1))
    at_nth_hit[level, hits] = hits / is_counted.cumsum(axis=1)[level, rank]
    envelope = np.maximum.accumulate(at_nth_hit[:, ::-1], axis=1)[:, ::-1]
    return envelope[:, np.searchsorted(np.arange(object_count + 1) / object_count, RECALL_LEVELS)]


def _summarize_ap(precision: Floats) -> Metrics:
    at_50, at_75 = precision[..., 0, :], precision[..., 5, :]
    return {"AP": compute_mean(precision), "AP50": compute_mean(at_50), "AP75": compute_mean(at_75)}


def _summarize_precision(overall: _Curves, by_size: dict[str, _Curves]) -> Metrics:
    sizes = {f"AP{size}": compute_mean(curves.precision) for size, curves in by_size.items()}
    return _summarize_ap(overall.precision) | sizes


def _create_scores(
    samples: Sequence[Sample],
    predictions: Sequence[Detections],
    categories: Sequence[Category],
    ranking: _Ranking,
    overall: _Curves,
    metrics: Metrics,
    notes: list[str],
) -> Scores:
    names = create_row_names(categories, overall.object_counts > 0)
    point = OperatingPoint(ranking.matcher, len(categories), ranking.is_included, ranking.is_exempt)
    rows: dict[str, Metrics] = {}
    curves = {}
    statistics: dict[str | None, Statistic] = {}
    ground_truth, predicted = ranking.matcher.ground_truth, ranking.matcher.predicted
    for label in np.flatnonzero(overall.object_counts).tolist():
        curves[names[label]] = overall.precision[label]
        class_rows = ranking.class_rows[label]
        statistics[names[label]] = ApStatistic(
            ground_truth.image[(ground_truth.label == label) & ~ground_truth.ignored],
            predicted.image[class_rows],
            overall.is_hit.take(class_rows, 1),
            overall.is_counted.take(class_rows, 1),
        )
        rows[names[label]] = {
            "count": int(overall.object_counts[label]),
            **_summarize_ap(overall.precision[label]),
            **point.get_metrics(label),
        }
    # Where two classes share a name, the one with more objects sets the threshold.
    by_count = (
        np.argsort(overall.object_counts, kind="stable").tolist() if point.thresholds.size else []
    )
    thresholds = {categories[label].name: float(point.thresholds[label]) for label in by_count}
    return Scores(
        metrics,
        rows,
        point.find_failure_cases(samples, predictions),
        statistics,
        point.count_confusions(names),
        curves,
        dict(sorted(thresholds.items())),
        point.common_threshold,
        notes,
        point.collect_errors(names),
    )
