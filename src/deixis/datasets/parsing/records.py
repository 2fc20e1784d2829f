"""The unvalidated output of format readers, and the parsers of values that they share."""

import reprlib
from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field, replace
from enum import Enum, auto
from pathlib import Path
from typing import Any, Self

import numpy as np
from numpy.typing import NDArray

from deixis.core.detections import Span
from deixis.core.masks import Polygons, Region, Rle
from deixis.core.sample import Category, Phrase, SourceId
from deixis.datasets.dataset import Problem, Task
from deixis.datasets.files import (
    MALFORMED_DATA_ERRORS,
    UnreadableFileError,
    describe_read_error,
    parse_flag,
    translate_read_errors,
)

type Size = tuple[int, int]  # width, height
type Xywh = tuple[float, float, float, float]
type PolygonParts = list[NDArray[np.float64]]  # each x1, y1, x2, y2, ...

MAX_PIXELS = 2**30  # per image, by its declared size
MAX_MASK_PIXELS = 2**28  # per mask that a reader decodes
_CROWD_FLAGS = {"iscrowd", "is_crowd", "crowd", "isgroupof", "group_of"}
_DIFFICULT_FLAGS = {"difficult", "ignore", "ignored"}


class CoordinateFrame(Enum):
    """What a format says about its coordinates on an image that has an EXIF orientation."""

    UNKNOWN = auto()
    DISPLAYED = auto()  # the tool applies EXIF, unless it declares the stored size
    ORIENTED = auto()  # the tool applies EXIF, whichever size it declares


@dataclass(slots=True)
class Shape:
    """One object."""

    label: Category | str  # a declared category, or only a name
    box: Xywh
    mask: PolygonParts | Region | None = None
    area: float | None = None
    crowd: bool = False
    difficult: bool = False
    spans: Sequence[Span] = ()
    mention: Sequence[Span] = ()  # in a referring expression, the object's own noun phrase
    referred: bool = True  # False if it is mentioned but is not a target
    is_rotated_box: bool = False  # `mask` is only the corners of a box
    scales_with_size: bool = False  # the tool multiplied fractions by the declared image size

    def apply_flags(self, attributes: Iterable[tuple[Any, Any]]) -> Self:
        """Set `crowd` and `difficult` from a tool's (name, value) attributes."""
        names = {str(name).lower() for name, value in attributes if parse_flag(value)}
        self.crowd |= not names.isdisjoint(_CROWD_FLAGS)
        self.difficult |= not names.isdisjoint(_DIFFICULT_FLAGS)
        return self


@dataclass(slots=True)
class Record:
    """The annotations from which one `Sample` is built."""

    file: Path  # the annotation file
    name: str  # the image name; it may lack its extension
    size: Size | None = None  # as declared
    shapes: list[Shape] = field(default_factory=list)
    image: Path | bytes | None = None
    declared_name: str | None = None  # the image name inside a per-image file; tried after `name`
    is_uploaded: bool = False  # Label Studio may have prefixed and sanitized `name`
    is_image_borrowed: bool = False  # `image` is in the directory of another split
    missing_cause: str | None = None  # why a candidate for `image` was rejected
    polygon_type: type[Polygons] = Polygons  # determines the rasterization rule
    is_normalized: bool = False  # coordinates are fractions of the image size
    frame: CoordinateFrame = CoordinateFrame.UNKNOWN
    image_id: SourceId | None = None
    split: str | None = None
    caption: str | None = None
    phrases: tuple[Phrase, ...] = ()
    answer: str | None = None
    question_id: SourceId | None = None
    question_type: str | None = None
    is_balanced: bool | None = None
    has_mentions: bool = False
    absent: Sequence[Category] = ()
    incomplete: Sequence[Category] = ()

    def set_expression(self, expression: object, shapes: Iterable[Shape]) -> Self:
        """Make this a referring expression: one phrase that covers the caption."""
        expression = parse_text(expression, "the expression")
        spans = ((0, len(expression)),)
        self.caption, self.phrases = expression, (Phrase(expression, spans),)
        self.shapes = [replace(shape, label=expression, spans=spans) for shape in shapes]
        return self

    def create_problem(self, cause: str, is_error: bool = True) -> Problem:
        return Problem(self.file, cause, is_error, self.split)


@dataclass(frozen=True, slots=True)
class AnnotationSource:
    """Annotation files of one format that are read together."""

    format: str
    files: list[Path]
    root: Path  # the dataset directory
    split: str | None = None
    images: Path | None = None  # the caller's `images` argument
    is_directory: bool = True  # False if the caller passed one file
    # Of all sources of the dataset, including those that are not read.
    sibling_splits: frozenset[str | None] = frozenset()
    sibling_directories: frozenset[Path] = frozenset()


@dataclass(slots=True)
class ParsedAnnotations:
    """The content of one `AnnotationSource`."""

    format: str
    task: Task = "detect"
    categories: list[Category] = field(default_factory=list)
    records: list[Record] = field(default_factory=list)
    problems: list[Problem] = field(default_factory=list)
    other_split_names: set[str] = field(default_factory=set)  # class names; see `keep_split`
    skipped: Counter[str] = field(default_factory=Counter)  # unsupported annotations, by type

    def report_problem(self, file: Path, cause: str, is_error: bool = True) -> None:
        self.problems.append(Problem(file, cause, is_error))

    def report_unlisted(self, records: Sequence[Record]) -> None:
        if files := list(dict.fromkeys(record.file for record in records)):
            others = f" or {len(files) - 1:,} others" if files[1:] else ""
            cause = f"no split lists this file{others}; read without a split"
            self.report_problem(files[0], cause, is_error=False)

    def keep_split(self, split: str) -> None:
        """Drop the records and problems of other splits, but keep their class names."""
        retained = [record for record in self.records if record.split == split]
        others = {record.file for record in self.records} - {record.file for record in retained}
        self.problems = [
            problem
            for problem in self.problems
            if problem.file not in others and problem.split in (None, split)
        ]
        self.other_split_names, self.records = self.get_class_names(), retained

    def get_class_names(self) -> set[str]:
        """Return the class names that objects use without a declared category."""
        labels = (s.label for r in self.records if r.caption is None for s in r.shapes)
        return self.other_split_names | {label for label in labels if isinstance(label, str)}

    def parse_each[Item](
        self,
        file: Path,
        item_type: str,
        items: Iterable[tuple[Any, Item]],
        parse: Callable[[Item], Any],
    ) -> None:
        """Call `parse` on each (key, item) pair's item. Report and skip malformed items."""
        for key, item in items:
            try:
                parse(item)
            except MALFORMED_DATA_ERRORS as error:
                self.report_problem(
                    file, f"{item_type} {key}: {describe_read_error(error)}; left out"
                )

    @contextmanager
    def report_unreadable(self, file: Path) -> Iterator[None]:
        """Report and skip one of several files if it is unreadable."""
        try:
            with translate_read_errors(file):
                yield
        except UnreadableFileError as error:
            self.report_problem(error.path, f"{error.cause}; left out")


def parse_text(value: object, field_name: str) -> str:
    if not isinstance(value, str) or not value.strip():
        raise ValueError(f"{field_name} must be a non-empty string, got {reprlib.repr(value)}")
    return value


def parse_box(values: Any) -> Xywh:
    if not isinstance(values, list | tuple) or len(values) != 4:
        raise ValueError(f"expected a box of four numbers, got {reprlib.repr(values)}")
    return float(values[0]), float(values[1]), float(values[2]), float(values[3])


def xyxy_to_xywh(corners: Any) -> Xywh:
    x1, y1, x2, y2 = parse_box(corners)
    return x1, y1, x2 - x1, y2 - y1


def compute_bounding_box(*polygons: Any) -> Xywh:
    points = np.concatenate([np.asarray(part, np.float64).reshape(-1, 2) for part in polygons])
    return xyxy_to_xywh([*points.min(axis=0), *points.max(axis=0)])


def parse_polygon(points: Any) -> NDArray[np.float64]:
    polygon = np.asarray(points, np.float64).ravel()
    if len(polygon) < 6 or len(polygon) % 2:
        raise ValueError(f"a polygon needs three or more x, y pairs, got {len(polygon)} numbers")
    return polygon


def create_polygon_shape(label: Category | str, points: Any) -> Shape:
    polygon = parse_polygon(points)
    return Shape(label, compute_bounding_box(polygon), [polygon])


def create_mask_shape(label: Category | str, mask: Rle) -> Shape:
    return Shape(label, xyxy_to_xywh(mask.box), mask)


def create_patch_shape(
    label: str, patch: NDArray[np.bool_], left: int, top: int, size: Size | None
) -> Shape:
    """Create an object from a mask that covers only its box. The full mask is never decoded."""
    width, height = require_mask_size(size)
    patch = patch[max(-top, 0) : max(height - top, 0), max(-left, 0) : max(width - left, 0)]
    x, y = np.nonzero(np.diff(patch.T, axis=1, prepend=False, append=False))
    offsets = (x + max(left, 0)) * height + y + max(top, 0)
    return create_mask_shape(label, Rle.from_crossings(offsets, height, width))


def require_mask_size(size: Size | None) -> Size:
    if size is None or not 0 < size[0] * size[1] <= MAX_MASK_PIXELS:
        raise ValueError(f"a mask needs a size of 1 to {MAX_MASK_PIXELS:,} pixels, got {size}")
    return size


def parse_image_size(width: Any, height: Any) -> Size | None:
    """Parse a declared size. Tools write 0, NaN or nothing if they do not know it."""
    width, height = float(width or 0), float(height or 0)
    return (round(width), round(height)) if width >= 1 and height >= 1 else None
