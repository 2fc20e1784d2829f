"""COCO JSON and its variants: LVIS, COCO panoptic and MDETR captions."""

from collections.abc import Callable, Iterable, Iterator
from contextlib import suppress
from pathlib import Path
from typing import Any

import numpy as np

from deixis.core.masks import Region, Rle, convert_to_rle
from deixis.core.sample import Category, Sample, SourceId
from deixis.datasets.dataset import Problem
from deixis.datasets.files import (
    MALFORMED_DATA_ERRORS,
    UnreadableFileError,
    describe_read_error,
    parse_source_id,
    read_json,
    write_json,
)
from deixis.datasets.formats import mdetr
from deixis.datasets.formats.panoptic import SegmentLocator
from deixis.datasets.parsing.captions import parse_spans
from deixis.datasets.parsing.classes import category_from_coco, category_to_coco
from deixis.datasets.parsing.geometry import rotate_box
from deixis.datasets.parsing.polygons import get_polygon_parts
from deixis.datasets.parsing.records import (
    AnnotationSource,
    CoordinateFrame,
    ParsedAnnotations,
    PolygonParts,
    Record,
    Shape,
    compute_bounding_box,
    parse_box,
    parse_image_size,
    parse_polygon,
    xyxy_to_xywh,
)
from deixis.datasets.write_context import Row, WriteContext, iter_rows

Entry = dict[str, Any]

# Label Studio declares the stored size of an image whose boxes were drawn after EXIF rotation.
_FRAMES = {
    "label-studio": CoordinateFrame.ORIENTED,
    "cvat": CoordinateFrame.DISPLAYED,
    "deixis": CoordinateFrame.DISPLAYED,
}
_FLAG_KEYS = ("iscrowd", "difficult", "ignore")


def read_annotations(source: AnnotationSource) -> ParsedAnnotations:
    return CocoFile(source.files[0]).read()


class CocoFile:
    def __init__(self, file: Path) -> None:
        self.file = file
        self.parsed = ParsedAnnotations("coco")
        self.records: dict[SourceId, Record] = {}
        self._categories: dict[SourceId, Category] = {}
        document = read_json(file, _pack_polygons)
        if not isinstance(document, dict) or not isinstance(document.get("images"), list):
            raise ValueError('a COCO file is an object with a list of "images"')
        self.annotations: list[Entry] = document.get("annotations") or []
        self._is_language = mdetr.has_captions(document["images"], self.annotations)
        self._tool = _detect_tool(document)
        self._captioned: list[tuple[Record, Entry]] = []
        self._parse_entries("category", document.get("categories") or [], self._add_category)
        self._parse_entries("image", document["images"], self._add_image)
        self.parsed.records = list(self.records.values())

    def read(self) -> ParsedAnnotations:
        first = self.annotations[0] if self.annotations else {}
        if "caption" in first and "bbox" not in first:
            raise ValueError("it contains COCO's image captions, which have no boxes")
        if not self._categories and not self._is_language and self.annotations:
            raise ValueError('its list of "categories" is missing or empty')
        if "segments_info" in first:
            self.parsed.format = self.parsed.task = "panoptic"
            segments = SegmentLocator(self.file, self.parsed)
            self._parse_entries(
                "annotation", self.annotations, lambda e: self._add_segments(e, segments)
            )
        else:
            self._parse_entries("annotation", self.annotations, self._add_object)
        if self._is_language:
            mdetr.finalize_records(self.parsed, self._captioned, marks_targets="isfinal" in first)
        else:
            self.parsed.categories = list(self._categories.values())
        self._report_crowds()
        return self.parsed

    def _report_crowds(self) -> None:
        crowds = [shape.crowd for record in self.parsed.records for shape in record.shapes]
        count = sum(crowds)
        if count > max(len(crowds) / 2, 1) or (count and self._tool == "cvat"):
            cause = (
                f"{count:,} of {len(crowds):,} objects are crowds (`iscrowd` is 1), which are "
                "neither trained on nor scored. CVAT exports every brush mask as a crowd: "
                "set `iscrowd` to 0 for single objects, or export as CVAT XML"
            )
            self.parsed.problems.insert(0, Problem(self.file, cause, is_error=False))

    def _parse_entries(
        self, item_type: str, entries: list[Entry], add: Callable[[Entry], None]
    ) -> None:
        numbered = (
            (
                entry["id"] if isinstance(entry, dict) and "id" in entry else f"number {number}",
                entry,
            )
            for number, entry in enumerate(entries, 1)
        )
        self.parsed.parse_each(self.file, item_type, numbered, add)

    def _add_category(self, entry: Entry) -> None:
        category = category_from_coco(entry)
        if self._categories.setdefault(category.id, category).name != category.name:
            raise UnreadableFileError(self.file, f"two categories have the id {category.id}")

    def _add_image(self, entry: Entry) -> None:
        # LVIS has no file names; its images are in COCO's directories.
        name = entry.get("file_name") or "/".join(entry.get("coco_url", "").split("/")[-2:])
        size = parse_image_size(entry.get("width"), entry.get("height"))
        record = Record(self.file, str(name or entry["file_name"]), size)
        record.image_id = parse_source_id(entry["id"])
        record.frame = _FRAMES.get(self._tool, CoordinateFrame.UNKNOWN)
        record.is_uploaded = self._tool == "label-studio"
        if self._is_language:
            record.caption = str(entry["caption"] or "")
            self._captioned.append((record, entry))
        if "neg_category_ids" in entry:
            self.parsed.format = "lvis"
            record.absent = self._get_categories(entry["neg_category_ids"])
            record.incomplete = self._get_categories(entry.get("not_exhaustive_category_ids"))
        if self.records.setdefault(record.image_id, record) != record:
            raise UnreadableFileError(self.file, f"two images have the id {record.image_id}")

    def _get_categories(self, ids: list[Any] | None) -> list[Category]:
        return [
            self._categories[key]
            for key in map(parse_source_id, ids or ())
            if key in self._categories
        ]

    def _add_object(self, entry: Entry) -> None:
        record = self.get_record(entry)
        span_key = "tokens" if "tokens" in entry else "tokens_positive"
        is_referred = bool(entry.get("isfinal", True))  # CLEVR-Ref+ marks non-targets
        if not is_referred and not (record.caption and entry.get(span_key)):
            return
        if record.caption is None:
            shape = self.parse_shape(entry, self._get_category(entry))
        else:
            shape = self.parse_shape(entry, record.caption)
            shape.spans, shape.referred = parse_spans(record.caption, entry[span_key]), is_referred
        if entry.get("keypoints"):
            self.parsed.skipped["keypoints"] += 1
        record.shapes.append(shape)

    def _add_segments(self, entry: Entry, segments: SegmentLocator) -> None:
        record = self.get_record(entry)

        def add(segment: Entry) -> None:
            shape = self.parse_shape(segment, self._get_category(segment))
            shape.mask = segments.get_region(entry["file_name"], int(segment["id"]), record.size)
            record.shapes.append(shape)

        self._parse_entries("segment", entry["segments_info"], add)

    def get_record(self, entry: Entry) -> Record:
        record = self.records.get(parse_source_id(entry["image_id"]))
        if record is None:
            raise ValueError(f"there is no image with the id {entry['image_id']!r}")
        return record

    def _get_category(self, entry: Entry) -> Category:
        category = self._categories.get(parse_source_id(entry["category_id"]))
        if category is None:
            raise ValueError(f"there is no category with the id {entry['category_id']!r}")
        return category

    def parse_shape(self, entry: Entry, label: Category | str) -> Shape:
        try:
            mask = _parse_mask(entry.get("segmentation"))
        except MALFORMED_DATA_ERRORS as error:
            mask = None
            reason = describe_read_error(error)
            cause = f"the mask of annotation {entry.get('id')} is not used: {reason}"
            self.parsed.report_problem(self.file, cause)
        if entry.get("bbox") or mask is None:
            is_xyxy = entry.get("bbox_mode") == 0  # Detectron2's BoxMode.XYXY_ABS
            box = xyxy_to_xywh(entry["bbox"]) if is_xyxy else parse_box(entry["bbox"])
        else:
            box = xyxy_to_xywh(mask.box) if isinstance(mask, Rle) else compute_bounding_box(*mask)
        area = float(entry.get("area") or 0)
        shape = Shape(label, box, mask, area if area > 0 else None)
        if flags := [(key, entry[key]) for key in _FLAG_KEYS if entry.get(key)]:
            shape.apply_flags(flags)
        if isinstance(attributes := entry.get("attributes"), dict):
            shape.box = box if mask else rotate_box(box, attributes.get("rotation"))
            shape.apply_flags(attributes.items())
        # Its converter scales polygons, but not rectangles or brush masks, by the declared size.
        is_label_studio_polygon = self._tool == "label-studio" and "ignore" in entry
        shape.scales_with_size = is_label_studio_polygon and isinstance(mask, list)
        return shape


def _detect_tool(document: Entry) -> str:
    """Return the name of the tool that wrote a COCO file, or "" if it left no signature."""
    info = str(document.get("info")).lower()
    first = next(iter(document.get("annotations") or []), None)
    attributes = first.get("attributes") if isinstance(first, dict) else None
    if isinstance(attributes, dict) and "occluded" in attributes:
        return "cvat"
    return "label-studio" if "label studio" in info else "deixis" if "deixis" in info else ""


def _pack_polygons(entry: Entry) -> Entry:
    """JSON object hook that stores polygons as arrays; Python floats would take gigabytes."""
    parts = entry.get("segmentation")
    if parts and isinstance(parts, list):
        with suppress(*MALFORMED_DATA_ERRORS):  # reported later, with the annotation's id
            nested = parts if isinstance(parts[0], list) else [parts]
            entry["segmentation"] = [np.array(part, np.float64) for part in nested]
    return entry


def _parse_mask(value: Any) -> PolygonParts | Rle | None:
    if not value:
        return None
    if isinstance(value, dict):
        return Rle.from_coco(value)
    if not isinstance(value[0], np.ndarray):
        raise ValueError("expected a list of polygons or an RLE object")
    if len(value) > 2 and all(len(part) == 2 for part in value):  # one polygon, as x, y pairs
        return [parse_polygon(value)]
    # A part with fewer than three points has no area; COCO's own files have a few.
    return [parse_polygon(part) for part in value if part.size > 4] or None


def write_annotations(export: WriteContext) -> None:
    has_captions = any(sample.caption is not None for sample in export.samples)
    renumber = _has_repeated_ids(export.samples)
    if renumber and not has_captions:
        export.losses["repeated image ids were renumbered"] += sum(1 for _ in export.samples)
    categories = [Category(1, "object")] if has_captions else export.categories

    def iter_samples_with_ids() -> Iterator[tuple[SourceId, Sample]]:
        return ((n if renumber else x.image_id, x) for n, x in enumerate(export.samples, 1))

    def iter_annotations() -> Iterator[Entry]:
        rows = ((key, row) for key, sample in iter_samples_with_ids() for row in _iter_rows(sample))
        # Ids start at 1, since pycocotools treats a match with annotation 0 as no match.
        for number, (image_id, row) in enumerate(rows, 1):
            category = categories[0 if has_captions else row.label_id]
            ids = {"id": number, "image_id": image_id, "category_id": category.id}
            yield ids | _build_object_entry(row)

    document = {
        "info": {"description": export.description or "Written by deixis"},
        "licenses": [],
        "images": (
            {"id": key, **_build_image_entry(sample, export)}
            for key, sample in iter_samples_with_ids()
        ),
        "annotations": iter_annotations(),
        "categories": [category_to_coco(category) for category in categories],
    }
    write_json(export.folder / "annotations.json", document)


def _iter_rows(sample: Sample) -> Iterator[Row]:
    return iter_rows(sample.detections if sample.mentions is None else sample.mentions)


def _has_repeated_ids(samples: Iterable[Sample]) -> bool:
    if all(sample.image_id == number for number, sample in enumerate(samples, 1)):
        return False  # the common case needs no list of ids
    ids = [sample.image_id for sample in samples]
    return len(set(ids)) < len(ids)


def _build_image_entry(sample: Sample, export: WriteContext) -> Entry:
    width, height = sample.detections.image_size
    entry: Entry = {"file_name": sample.name, "width": width, "height": height}
    if export.is_federated:
        for key, ids in ("neg", sample.absent), ("not_exhaustive", sample.incomplete):
            entry[f"{key}_category_ids"] = [export.categories[index].id for index in sorted(ids)]
    return (
        entry if sample.caption is None else entry | mdetr.build_image_fields(sample, export.task)
    )


def _build_object_entry(row: Row) -> Entry:
    x1, y1, x2, y2 = row.box
    width, height = round(x2 - x1, 3), round(y2 - y1, 3)
    area = row.area
    if area is None:
        area = convert_to_rle(row.mask).area if row.mask else width * height
    entry: Entry = {"bbox": [x1, y1, width, height], "area": area, "iscrowd": int(row.crowd)}
    entry["segmentation"] = _encode_segmentation(row.mask, row.crowd) if row.mask else []
    extras = {
        "score": row.score,
        "difficult": int(row.difficult) or None,
        "tokens_positive": row.spans or None,
        "isfinal": row.referred,
        "track_id": row.track_id,
    }
    return entry | {key: value for key, value in extras.items() if value is not None}


def _encode_segmentation(mask: Region, crowd: bool) -> Any:
    if parts := get_polygon_parts(mask):
        return [part.tolist() for part in parts]
    return convert_to_rle(mask).to_coco(compressed=not crowd)
