"""What every metric returns."""

import heapq
from collections import Counter, defaultdict
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from statistics import fmean

import numpy as np

from deixis.core.detections import Detections
from deixis.core.sample import Category, Sample
from deixis.metrics.bootstrap import RatioStatistic, Statistic
from deixis.metrics.overlap import Flags, Floats

# Scores are fractions and counts are integers. None: undefined on this data.
Metrics = dict[str, float | None]
# (label, predicted label) -> count. None stands for no object, or no prediction.
Confusions = Counter[tuple[str | None, str | None]]

MAX_FAILURE_CASES = 12


@dataclass(frozen=True, slots=True)
class FailureCase:
    """A sample with errors, and which of its objects and predictions are matched."""

    sample: Sample
    severity: float
    summary: str
    ground_truth: Detections
    is_detected: Flags
    predictions: Detections
    is_correct: Flags


@dataclass(frozen=True, slots=True)
class BoxError:
    """A missed object, a false positive or a loose box, with the box that overlaps it most."""

    sample_index: int
    object_box: Floats | None  # [4]
    predicted_box: Floats | None  # [4]
    summary: str


@dataclass(frozen=True, slots=True)
class ErrorGroup:
    count: int
    examples: list[BoxError]


@dataclass(frozen=True, slots=True)
class Scores:
    figures: Metrics  # the first is the primary metric
    rows: dict[str, Metrics]  # by class, or by type of phrase or question
    failure_cases: list[FailureCase]
    # The primary metric by row. The key None is the overall one; without it, the mean of the rows.
    statistics: Mapping[str | None, Statistic]
    confusions: Confusions = field(default_factory=Counter)
    curves: dict[str, Floats] = field(default_factory=dict)  # by class: [IoU threshold, recall]
    thresholds: dict[str, float] = field(default_factory=dict)
    threshold: float | None = None  # the best one for all classes together
    notes: list[str] = field(default_factory=list)
    # By class, then by "missed", "false" and "loose".
    errors: dict[str, dict[str, ErrorGroup]] = field(default_factory=dict)


def select_worst_cases(cases: Iterable[FailureCase]) -> list[FailureCase]:
    failures = (case for case in cases if case.severity > 0)
    return heapq.nlargest(MAX_FAILURE_CASES, failures, key=lambda case: case.severity)


def compute_mean(values: Floats) -> float | None:
    """The mean of the values that are not NaN."""
    defined = values[~np.isnan(values)]
    return float(defined.mean()) if defined.size else None


def create_row_names(categories: Sequence[Category], is_used: Flags) -> list[str]:
    """Class names, with the id added where two classes in use share a name."""
    counts = Counter(c.name for c, used in zip(categories, is_used, strict=True) if used)
    return [f"{c.name} (id {c.id})" if counts[c.name] > 1 else c.name for c in categories]


class MeanAccumulator:
    """Means of named values, over all items and over the items of each type."""

    def __init__(self, *leading_names: str) -> None:
        """`leading_names` come first among the metrics, in that order, if any item has them."""
        self._leading_names = leading_names
        self._items: defaultdict[str | None, list[tuple[int, Mapping[str, float]]]]
        self._items = defaultdict(list, {None: []})  # by type; None has all

    def add_item(self, sample_index: int, values: Mapping[str, float], *types: str | None) -> None:
        for type_name in (None, *filter(None, types)):
            self._items[type_name].append((sample_index, values))

    def create_scores(self, failure_cases: list[FailureCase]) -> Scores:
        present = dict.fromkeys(name for _, values in self._items[None] for name in values)
        names = list(dict.fromkeys([*filter(present.__contains__, self._leading_names), *present]))
        means: dict[str | None, Metrics] = {}
        statistics: dict[str | None, Statistic] = {}
        for type_name, items in self._items.items():
            columns = {name: [item[name] for _, item in items if name in item] for name in names}
            means[type_name] = {name: fmean(x) if x else None for name, x in columns.items()}
            if names:
                indices = np.array([i for i, item in items if names[0] in item], dtype=np.int64)
                numerators = np.array(columns[names[0]], dtype=np.float64)
                statistics[type_name] = RatioStatistic(indices, numerators, np.ones(len(indices)))
        rows: dict[str, Metrics] = {
            name: {"count": len(self._items[name]), **means[name]}
            for name in sorted(filter(None, means))
        }
        return Scores(means[None], rows, failure_cases, statistics)
