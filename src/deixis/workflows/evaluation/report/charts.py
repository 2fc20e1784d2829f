"""The geometry of the report's charts."""

from collections import Counter
from collections.abc import Sequence
from typing import NamedTuple

from deixis.metrics.average_precision import IOU_THRESHOLDS
from deixis.metrics.overlap import Floats
from deixis.metrics.results import Confusions

_MAX_MATRIX_LABELS = 16
_CURVE_LEVELS = (0, 5, 8)  # IoU 0.5, 0.75 and 0.9


class ConfusionMatrix(NamedTuple):
    labels: list[str]  # index len(labels) stands for "other", and the next for "nothing"
    rows: list[int]
    columns: list[int]
    cells: Counter[tuple[int, int]]
    row_totals: Counter[int]


def create_polylines(precision: Floats, width: int, height: int) -> dict[str, str]:
    """SVG points by curve name, from `precision`: [IoU threshold, recall level]."""
    polylines, last = {}, precision.shape[1] - 1
    for level in _CURVE_LEVELS:
        curve = precision[level].tolist()
        polylines[f"IoU {IOU_THRESHOLDS[level]:g}"] = " ".join(
            f"{index * width / last:g},{(1 - value) * height:.1f}"
            for index, value in enumerate(curve)
            if index in (0, last) or curve[index - 1] != curve[index + 1]  # skip flat segments
        )
    return polylines


def create_confusion_matrix(counts: Confusions, required: Sequence[str] = ()) -> ConfusionMatrix:
    """The `required` labels and those most often confused; the rest are summed as "other"."""
    swaps: Counter[str] = Counter()
    errors: Counter[str] = Counter()
    for (actual, predicted), count in counts.items():
        for label in {actual, predicted} - {None}:
            errors[str(label)] += count * (actual != predicted)
            swaps[str(label)] += count * (actual != predicted and None not in (actual, predicted))
    ranked = sorted(errors, key=lambda x: (x not in required, -swaps[x], -errors[x], x))
    labels = sorted(ranked[:_MAX_MATRIX_LABELS], key=str.casefold)
    other = len(labels)
    indices: dict[str | None, int] = {None: other + 1, **{x: i for i, x in enumerate(labels)}}
    cells: Counter[tuple[int, int]] = Counter()
    row_totals: Counter[int] = Counter()
    for (actual, predicted), count in counts.items():
        cell = indices.get(actual, other), indices.get(predicted, other)
        if cell != (other, other):  # it would mix correct with wrong
            cells[cell] += count
            row_totals[cell[0]] += count
    rows, columns = (sorted({*range(other), *(cell[axis] for cell in cells)}) for axis in (0, 1))
    return ConfusionMatrix(labels, rows, columns, cells, row_totals)
