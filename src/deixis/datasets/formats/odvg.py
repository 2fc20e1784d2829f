"""ODVG: one JSON object per line, with class boxes (`detection`) or a caption (`grounding`)."""

import json
import re
from dataclasses import replace
from pathlib import Path
from typing import Any

from deixis.core.detections import Span
from deixis.core.sample import Category, Sample
from deixis.datasets.files import (
    list_files,
    normalize_class_name,
    parse_source_id,
    read_head_and_tail,
    read_json,
    read_lines,
    serialize_json,
    translate_read_errors,
    write_chunks,
    write_json,
)
from deixis.datasets.parsing.captions import add_phrases, parse_spans
from deixis.datasets.parsing.classes import (
    get_numbered_categories,
    has_category_file,
    write_categories,
)
from deixis.datasets.parsing.records import (
    AnnotationSource,
    CoordinateFrame,
    ParsedAnnotations,
    Record,
    Shape,
    parse_image_size,
    xyxy_to_xywh,
)
from deixis.datasets.splits import parse_split_name
from deixis.datasets.write_context import WriteContext, iter_rows

Entry = dict[str, Any]


def read_annotations(source: AnnotationSource) -> ParsedAnnotations:
    file = source.files[0]
    parsed = ParsedAnnotations("odvg")
    used: dict[int, str] = {}
    label_map = _read_label_map(file)
    frame = CoordinateFrame.DISPLAYED if has_category_file(file.parent) else CoordinateFrame.UNKNOWN

    def add_instance(record: Record, entry: Entry) -> None:
        number = int(entry["label"]) if "label" in entry else None
        if not entry.get("category") and number not in label_map:
            raise ValueError(f"it has no `category`, and no single label map has label {number}")
        name = normalize_class_name(entry.get("category") or label_map[int(entry["label"])])
        numbered = number is not None and used.setdefault(number, name) == name
        label = Category(number or 0, name) if numbered else name
        record.shapes.append(Shape(label, xyxy_to_xywh(entry["bbox"])).apply_flags(entry.items()))

    def add(line: str | Entry) -> None:
        entry = json.loads(line) if isinstance(line, str) else line
        size = parse_image_size(entry.get("width"), entry.get("height"))
        record = Record(file, str(entry["filename"]), size, frame=frame)
        record.image_id = parse_source_id(entry["image_id"]) if "image_id" in entry else None
        item_type = f"in {record.name}, box"
        if grounding := entry.get("grounding"):
            captioned = replace(record, shapes=[], caption=str(grounding.get("caption") or ""))
            regions = enumerate(grounding["regions"], 1)
            parsed.parse_each(
                file, item_type, regions, lambda region: _add_region(captioned, region)
            )
            parsed.records.append(captioned)
        if entry.get("detection") or not grounding:
            instances = enumerate(entry["detection"]["instances"], 1)
            parsed.parse_each(
                file, item_type, instances, lambda instance: add_instance(record, instance)
            )
            parsed.records.append(record)

    if read_head_and_tail(file, 64).lstrip().startswith("["):
        parsed.parse_each(file, "entry", enumerate(read_json(file), 1), add)
    else:
        parsed.parse_each(file, "line", read_lines(file), add)
    if any(record.caption is not None for record in parsed.records):
        _finalize_captions(parsed, file)
    else:
        # A label map that contradicts the annotations belongs to another file.
        names = label_map if used.items() <= label_map.items() else used
        categories = get_numbered_categories(names, file.parent)
        parsed.categories = list(categories.values())
        for shape in (shape for record in parsed.records for shape in record.shapes):
            if isinstance(shape.label, Category):
                shape.label = categories[int(shape.label.id)]
    return parsed


def _read_label_map(file: Path) -> dict[int, str]:
    maps = [path for path in list_files(file.parent, ".json") if "label_map" in path.name.lower()]
    if len(maps) > 1:  # coco_label_map.json goes with coco_train.jsonl; val_... with val.jsonl
        parts = set(re.findall("[a-z]+", file.stem.lower())) | {"label", "map"}
        maps = [path for path in maps if set(re.findall("[a-z]+", path.stem.lower())) <= parts]
        maps = [path for path in maps if parse_split_name(path.stem)] or maps
        maps = [path for path in maps if path.stem.lower() != "label_map"] or maps
    if len(maps) != 1:
        return {}
    with translate_read_errors(maps[0]):
        return {
            int(number): normalize_class_name(name) for number, name in read_json(maps[0]).items()
        }


def _add_region(record: Record, region: Entry) -> None:
    boxes = region["bbox"] if isinstance(region["bbox"][0], list) else [region["bbox"]]
    phrase = region["phrase"]
    parts = [str(part) for part in phrase] if isinstance(phrase, list) else [str(phrase)]
    spans = parse_spans(record.caption or "", region.get("tokens_positive") or [])
    spans = spans or tuple(sorted({_find_phrase_span(part, record) for part in parts}))
    if not spans:
        raise ValueError("its phrase is empty")
    record.shapes += [Shape(" ".join(parts), xyxy_to_xywh(box), spans=spans) for box in boxes]


def _find_phrase_span(phrase: str, record: Record) -> Span:
    """Return the span of `phrase` in the caption, after appending it if it is absent."""
    caption, phrase = record.caption or "", phrase.strip()
    if not phrase:
        raise ValueError("its phrase is empty")
    if match := re.search(rf"(?<!\w){re.escape(phrase)}(?!\w)", caption, re.IGNORECASE):
        return match.span()
    separator = "" if not caption else " " if caption.rstrip().endswith(".") else ". "
    record.caption = caption + separator + phrase
    return len(caption + separator), len(record.caption)


def _finalize_captions(parsed: ParsedAnnotations, file: Path) -> None:
    class_records = [record for record in parsed.records if record.caption is None]
    if class_records:
        cause = "it mixes class boxes with captions; the class names are read as captions"
        parsed.report_problem(file, cause, is_error=False)
    for record in class_records:
        record.caption, spans = "", dict[str, Span]()
        for shape in record.shapes:
            name = shape.label = shape.label if isinstance(shape.label, str) else shape.label.name
            if name not in spans:
                spans[name] = len(record.caption), len(record.caption + name)
                record.caption += f"{name}. "
            shape.spans = [spans[name]]
        record.caption = record.caption.rstrip()
    for record in parsed.records:
        add_phrases(record)
    covers_caption = (phrase.text == r.caption for r in parsed.records for phrase in r.phrases)
    parsed.task = (
        "refer" if all(covers_caption) and any(r.phrases for r in parsed.records) else "ground"
    )
    if parsed.task == "refer":
        for record in (record for record in parsed.records if record.caption):
            record.set_expression(record.caption or "", record.shapes)


def write_annotations(export: WriteContext) -> None:
    lines = (serialize_json(_build_entry(sample, export)) + "\n" for sample in export.samples)
    write_chunks(export.folder / "annotations.jsonl", lines)
    if export.categories:
        names = {number: category.name for number, category in enumerate(export.categories)}
        write_json(export.folder / "label_map.json", names)
        write_categories(export.folder, export.categories)


def _build_entry(sample: Sample, export: WriteContext) -> Entry:
    width, height = sample.detections.image_size
    entry = {"filename": sample.name, "height": height, "width": width, "image_id": sample.image_id}
    rows = iter_rows(export.remove_crowds(sample.detections))
    if sample.caption is None:
        instances = [{"bbox": r.box, "label": r.label_id, "category": r.label} for r in rows]
        return entry | {"detection": {"instances": instances}}
    # A box that two phrases share is written for each.
    regions = [
        {"bbox": row.box, "phrase": phrase.text, "tokens_positive": phrase.spans}
        for row in rows
        for phrase in sample.phrases
        if set(phrase.spans) <= set(row.spans)
    ]
    return entry | {"grounding": {"caption": sample.caption, "regions": regions}}
