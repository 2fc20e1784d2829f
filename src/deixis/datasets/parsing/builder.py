"""Validation of the readers' records, and construction of a `Dataset` from them."""

import io
import math
import os
import sys
from collections import Counter
from collections.abc import Iterable, Iterator
from contextlib import suppress
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np

from deixis.core.detections import Detections
from deixis.core.errors import ImageError
from deixis.core.masks import Polygons, Region, Rle, convert_to_rle
from deixis.core.sample import Category, Sample
from deixis.datasets.dataset import Dataset, Problem, Task
from deixis.datasets.parsing.captions import create_phrase
from deixis.datasets.parsing.classes import CategoryIndex
from deixis.datasets.parsing.geometry import (
    MAX_SIDE,
    are_points_in_range,
    compute_corners,
    compute_polygon_area,
)
from deixis.datasets.parsing.image_resolution import resolve_images
from deixis.datasets.parsing.orientation import EDGE_TOLERANCE, orient_shapes
from deixis.datasets.parsing.records import (
    MAX_PIXELS,
    AnnotationSource,
    ParsedAnnotations,
    Record,
    Shape,
    Size,
)
from deixis.datasets.splits import get_split_sort_key
from deixis.media.images import ImageInfo, probe_image

_PREFETCH_BATCH_SIZE = 256
_NO_LABELS: frozenset[int] = frozenset()


def build_dataset(path: Path, parts: list[tuple[AnnotationSource, ParsedAnnotations]]) -> Dataset:
    categories = CategoryIndex(parts)
    builder = _DatasetBuilder(categories)
    problems = builder.problems
    for source, parsed in parts:
        problems += [replace(p, split=p.split or source.split) for p in parsed.problems]
    problems += resolve_images([(source, parsed.records) for source, parsed in parts])
    for _, parsed in parts:
        builder.add_records(parsed.records)
    samples = sorted(builder.samples, key=lambda sample: get_split_sort_key(sample.split))
    first = parts[0][1]
    task: Task = first.task
    if task == "detect" and 0 < builder.object_count == builder.mask_count:
        task = "panoptic" if categories.has_stuff else "segment"
    return Dataset(
        path, first.format, task, categories.all, samples, problems, categories.ids_by_split
    )


class _DatasetBuilder:
    def __init__(self, categories: CategoryIndex) -> None:
        self.categories = categories
        self.samples: list[Sample] = []
        self.problems: list[Problem] = list(categories.problems)
        self.object_count = self.mask_count = 0
        self._headers: dict[str | bytes, ImageInfo | None] = {}
        self._generated_ids: dict[Path | bytes | str, int] = {}
        self._invalid_area_counts: Counter[tuple[Path, str | None]] = Counter()

    def add_records(self, records: list[Record]) -> None:
        sizeless_count = 0
        for record in _prefetch_headers(records):
            header = self._probe_image(record)
            size = header.size if header else record.size
            if size is None and record.shapes and record.is_normalized:
                sizeless_count += 1  # the missing or unreadable image is already reported
            elif size and (size[0] * size[1] > MAX_PIXELS or max(size) > MAX_SIDE):
                limits = f"{MAX_PIXELS:,} pixels or {MAX_SIDE:,} on a side"
                self._report_problem(record, f"{record.name} has over {limits}; left out")
            else:
                self._add_sample(record, orient_shapes(record, header, self.problems), size)
        if records and sizeless_count == len(records):
            cause = "normalized boxes cannot be converted to pixels without their images"
            self._report_problem(records[0], cause)
        for (file, split), count in self._invalid_area_counts.items():
            cause = (
                f"`area` contradicts the box of {count:,} objects; "
                "the area of the mask or box is used instead"
            )
            self.problems.append(Problem(file, cause, False, split))
        self._invalid_area_counts.clear()

    def _report_problem(self, record: Record, cause: str, is_error: bool = True) -> None:
        self.problems.append(record.create_problem(cause, is_error))

    def _probe_image(self, record: Record) -> ImageInfo | None:
        if record.image is None:
            return None
        key = os.fspath(record.image)  # faster to hash than a Path
        if key not in self._headers:
            try:
                self._headers[key] = probe_image(record.image)
            except ImageError as error:
                self._headers[key] = None
                self._report_problem(record, str(error))
        return self._headers[key]

    def _add_sample(self, record: Record, shapes: list[Shape], size: Size | None) -> None:
        had_targets = any(shape.referred for shape in shapes)
        shapes = [shape for shape in shapes if self._validate_box(record, shape, size)]
        if record.phrases and had_targets and not any(shape.referred for shape in shapes):
            return  # an empty sample would mean that nothing matches the caption
        image_id = record.image_id
        if image_id is None:
            key = record.image or record.name
            image_id = self._generated_ids.setdefault(key, len(self._generated_ids) + 1)
        detections, mentions = self._build_detections(record, shapes, size), None
        if record.has_mentions:
            detections, mentions = _split_targets_and_mentions(detections, shapes)
        sample = Sample(
            image=record.image,
            detections=detections,
            name=record.name,
            image_id=image_id,
            split=record.split,
            phrases=record.phrases,
            answer=record.answer,
            question_id=record.question_id,
            question_type=str(record.question_type) if record.question_type else None,
            absent=self._get_label_ids(record.absent),
            incomplete=self._get_label_ids(record.incomplete),
            mentions=mentions,
            is_balanced=record.is_balanced,
        )
        self.samples.append(sample)

    def _get_label_ids(self, categories: Iterable[Category]) -> frozenset[int]:
        return frozenset(map(self.categories.get_index, categories)) or _NO_LABELS

    def _validate_box(self, record: Record, shape: Shape, size: Size | None) -> bool:
        """Report any problem with the box, and return whether the shape is usable."""
        (x, y, w, h), (width, height) = shape.box, size or (math.inf, math.inf)
        is_error, is_usable = True, False
        if not abs(x) + abs(y) + abs(w) + abs(h) < MAX_PIXELS:
            cause = "has non-finite or out-of-range coordinates"
        elif w < 0 or h < 0:
            cause = "has a negative width or height"
        elif w == 0 or h == 0:
            cause, is_error = "has no size", False
        elif max(x, y, w, h) <= 1 and min(w, h) < 1 and not record.is_normalized:
            cause = "looks normalized to 0-1, but pixels are expected"
        elif x >= width or y >= height or x + w <= 0 or y + h <= 0:
            cause = "lies outside the image"
        elif max(-x, -y, x + w - width, y + h - height) > EDGE_TOLERANCE:
            cause, is_error, is_usable = "extends past the edge of the image", False, True
        else:
            return True
        box = f"({x:g}, {y:g}) to ({x + w:g}, {y + h:g})"
        outcome = "" if is_usable else "; left out"
        message = f"{_describe_shape(record, shape)} at {box} {cause}{outcome}"
        self._report_problem(record, message, is_error)
        return is_usable

    def _build_masks(
        self, record: Record, shapes: list[Shape], size: Size | None
    ) -> list[Region | None]:
        if size is None:
            if any(shape.mask for shape in shapes):
                cause = f"the size of {record.name} is unknown; masks are not used"
                self._report_problem(record, cause)
            return [None] * len(shapes)
        parts = [part for shape in shapes if isinstance(shape.mask, list) for part in shape.mask]
        all_in_range = not parts or are_points_in_range(parts, size)  # usually the only check
        return [self._build_mask(record, shape, size, all_in_range) for shape in shapes]

    def _build_mask(
        self, record: Record, shape: Shape, size: Size, is_in_range: bool
    ) -> Region | None:
        mask, (width, height) = shape.mask, size
        if isinstance(mask, list):
            if is_in_range or are_points_in_range(mask, size):
                return record.polygon_type(height, width, mask)
            cause = "has points far outside the image, or is too long"
        elif isinstance(mask, Rle) and (mask.width, mask.height) != size:
            cause = f"is {mask.width}×{mask.height} in a {width}×{height} image"
        elif mask and not isinstance(mask, Rle) and record.size not in (None, size):
            cause = "has the recorded size, not the image's"
        else:
            return mask
        message = f"the mask of {_describe_shape(record, shape)} {cause}; only its box is used"
        self._report_problem(record, message)
        return None

    def _compute_area(self, record: Record, shape: Shape, mask: Region | None) -> float:
        """Return the declared area, unless it would put the object in the wrong size range."""
        _, _, w, h = shape.box
        if shape.area is not None:
            is_too_large = shape.area > 1.25 * (w + EDGE_TOLERANCE) * (h + EDGE_TOLERANCE)
            is_placeholder = mask is None and shape.area <= 1 and w * h > 100
            if not (is_too_large or is_placeholder):
                return shape.area
            self._invalid_area_counts[record.file, record.split] += 1
        if isinstance(mask, Polygons):
            return sum(map(compute_polygon_area, mask.parts))  # as in COCO's own files
        return convert_to_rle(mask).area if mask else w * h

    def _build_detections(
        self, record: Record, shapes: list[Shape], size: Size | None
    ) -> Detections:
        xywh = np.array([shape.box for shape in shapes], np.float64).reshape(-1, 4)
        boxes = xywh.astype(np.float32)
        boxes[:, 2:] = xywh[:, :2] + xywh[:, 2:]
        masks = self._build_masks(record, shapes, size)
        areas = [self._compute_area(record, *pair) for pair in zip(shapes, masks, strict=True)]
        columns: dict[str, Any] = {
            "crowd": np.array([shape.crowd for shape in shapes], bool),
            "area": np.array(areas, np.float64),
            "xywh": xywh,
        }
        width, height = size or (0, 0)
        regions = None
        if any(masks):
            columns["has_mask"] = np.array([mask is not None for mask in masks])
            limit = max(width, height)
            regions = [
                mask or Polygons(height, width, [compute_corners(shape.box).clip(0, limit)])
                for shape, mask in zip(shapes, masks, strict=True)
            ]
        if any(shape.difficult for shape in shapes):
            columns["difficult"] = np.array([shape.difficult for shape in shapes])
        self.object_count += len(shapes)
        self.mask_count += len(masks) - masks.count(None)
        spans = None
        if record.caption is None:
            ids = [self.categories.get_index(shape.label) for shape in shapes]
            labels = [self.categories.all[index].name for index in ids]
            if self.categories.has_stuff:
                things = [self.categories.all[index].is_thing is not False for index in ids]
                columns["is_thing"] = np.array(things, bool)
        else:
            spans = [list(shape.spans) for shape in shapes]
            ids = [_find_phrase_index(record, shape) for shape in shapes]
            labels = [record.phrases[index].text for index in ids]
        label_ids = np.array(ids, np.int64)
        return Detections(
            boxes, labels, label_ids, (width, height), None, regions, spans, record.caption, columns
        )


def _split_targets_and_mentions(
    detections: Detections, shapes: list[Shape]
) -> tuple[Detections, Detections]:
    referred = np.array([shape.referred for shape in shapes], bool)
    all_spans = [tuple(shape.mention) for shape in shapes]
    indices = {spans: index for index, spans in enumerate(dict.fromkeys(all_spans))}
    mentions = replace(
        detections,
        labels=[create_phrase(detections.caption or "", spans).text for spans in all_spans],
        label_ids=np.array([indices[spans] for spans in all_spans], np.int64),
        spans=[list(spans) for spans in all_spans],
        columns=detections.columns | {"referred": referred},
    )
    return detections if referred.all() else detections[referred], mentions


def _prefetch_headers(records: list[Record]) -> Iterator[Record]:
    """Request image headers in batches: sequential reads take twice as long on a cold disk."""
    for start in range(0, len(records), _PREFETCH_BATCH_SIZE):
        batch = records[start : start + _PREFETCH_BATCH_SIZE]
        for path in {os.fspath(r.image) for r in batch if isinstance(r.image, Path)}:
            if sys.platform == "linux":
                with suppress(OSError), io.FileIO(path) as file:
                    os.posix_fadvise(file.fileno(), 0, 2**14, os.POSIX_FADV_WILLNEED)
        yield from batch


def _find_phrase_index(record: Record, shape: Shape) -> int:
    spans = set(shape.spans)
    return next(index for index, phrase in enumerate(record.phrases) if spans >= set(phrase.spans))


def _describe_shape(record: Record, shape: Shape) -> str:
    label = shape.label if isinstance(shape.label, str) else shape.label.name
    return f"{label!r} in {record.name}"
