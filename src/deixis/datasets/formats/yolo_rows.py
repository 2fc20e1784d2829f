"""The rows of YOLO label files: boxes, polygons, or boxes followed by keypoints."""

import re
from collections.abc import Iterable, Iterator
from contextlib import suppress
from enum import Enum, auto
from itertools import islice
from pathlib import Path

import numpy as np

from deixis.datasets.files import UnreadableFileError, read_lines

_KEYPOINT_MARGIN = 0.02  # of the image size, by which a keypoint may lie outside its box
_MAX_KEYPOINTS = 256
_MAX_SAMPLED_ROWS = 500
_MIN_INSIDE_FRACTION = 0.75  # of rows whose keypoints all lie in their box


class RowType(Enum):
    """The meaning of rows that have more than six columns."""

    POLYGON = auto()
    KEYPOINTS = auto()
    AMBIGUOUS = auto()


def read_rows(file: Path) -> list[tuple[int, str]]:
    return [(number, line) for number, line in read_lines(file) if line[0] != "#"]


def parse_row(line: str) -> list[float]:
    fields = line.partition("#")[0].split()
    if len(fields) < 5:
        fields = re.split(r"\s*[,;]\s*|\s+", " ".join(fields))
    # Between spaces, a comma can only be a decimal separator.
    return [float(field.rstrip(",;").replace(",", ".")) for field in fields]


def has_visibility_flags(values: list[float]) -> bool:
    """Whether a box is followed by (x, y, visibility) triples; no polygon has a coordinate of 2."""
    flags = set(values[6::3])
    return len(values) % 3 == 1 and 2 in flags and flags <= {0, 1, 2}


def infer_row_type(files: Iterable[Path]) -> RowType:
    """Infer the type from the geometry of the first long rows, if no `kpt_shape` declares it.

    Keypoint rows all have the same length, and their points usually lie in their box. If such
    rows are also valid polygons, the files alone cannot decide.
    """
    rows = list(islice(_iter_long_rows(files), _MAX_SAMPLED_ROWS))
    if len({len(row) for row in rows}) != 1 or len(rows[0]) > 4 + 3 * _MAX_KEYPOINTS:
        return RowType.POLYGON
    if any(map(has_visibility_flags, rows)):
        return RowType.KEYPOINTS
    if sum(map(_has_points_in_box, rows)) < _MIN_INSIDE_FRACTION * len(rows):
        return RowType.POLYGON
    return RowType.AMBIGUOUS if all(map(_is_simple_polygon, rows)) else RowType.KEYPOINTS


def _iter_long_rows(files: Iterable[Path]) -> Iterator[list[float]]:
    for file in files:
        with suppress(UnreadableFileError):  # the reader reports unreadable files and rows
            for _, line in read_rows(file):
                with suppress(ValueError):
                    if len(values := parse_row(line)[1:]) > 5:
                        yield values


def _has_points_in_box(values: list[float]) -> bool:
    center, half_size, rest = np.array(values[:2]), np.array(values[2:4]) / 2, np.array(values[4:])
    if (abs(center - 0.5) + half_size > 0.51).any():
        return False
    for dimension_count in (2, 3):
        if len(rest) % dimension_count == 0:
            points = rest.reshape(-1, dimension_count)[:, :2]
            points = points[points.any(axis=1)]  # (0, 0) is an unlabelled keypoint
            if (abs(points - center) <= half_size + _KEYPOINT_MARGIN).all():
                return True
    return False


def _is_simple_polygon(values: list[float]) -> bool:
    """Whether the values are x, y pairs whose edges do not cross."""
    if len(values) % 2:
        return False
    starts = np.array(values).view(np.complex128)
    ends = np.roll(starts, -1)
    directions = (ends - starts).conj()[:, None]
    sides = [(directions * (points - starts[:, None])).imag for points in (starts, ends)]
    straddles = sides[0] * sides[1] < -1e-12  # [N, N]: edge j crosses the line of edge i
    return not (straddles & straddles.T).any()
