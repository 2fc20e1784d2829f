"""Flickr30k Entities: marked-up captions in Sentences/, boxes in Annotations/."""

import re
from collections import defaultdict
from pathlib import Path

from deixis.core.detections import Span
from deixis.datasets.files import (
    find_child,
    list_files,
    parse_source_id,
    read_lines,
    read_xml,
    translate_read_errors,
)
from deixis.datasets.formats.voc import assign_splits, parse_xml_box, parse_xml_size
from deixis.datasets.parsing.captions import create_phrase
from deixis.datasets.parsing.records import AnnotationSource, ParsedAnnotations, Record, Shape, Xywh
from deixis.datasets.splits import find_split_lists

_MENTION = re.compile(r"\[/EN#(\d+)/(\S+) ([^\[\]]+)\]")

Box = tuple[Xywh, set[str]]  # a box and its entity ids


def read_annotations(source: AnnotationSource) -> ParsedAnnotations:
    parsed = ParsedAnnotations("flickr30k", "ground")
    base_directory = source.files[0].parent.parent
    directory = find_child(base_directory, "Annotations")
    box_files = {file.stem: file for file in list_files(directory, ".xml")} if directory else {}
    for file in source.files:
        with parsed.report_unreadable(file):
            size, boxes = None, None
            if file.stem in box_files:
                size, boxes = _read_boxes(box_files[file.stem])
            else:
                parsed.report_problem(
                    file, f"its boxes, Annotations/{file.stem}.xml, were not found"
                )
            for _, line in read_lines(file):
                record = Record(file, file.stem, size, image_id=parse_source_id(file.stem))
                _add_sentence(record, " ".join(line.split()), boxes)
                parsed.records.append(record)
    lists = find_split_lists(base_directory) or find_split_lists(base_directory.parent)
    parsed.records = assign_splits(parsed.records, lists, parsed, source.is_directory)
    return parsed


def _read_boxes(file: Path) -> tuple[tuple[int, int] | None, list[Box]]:
    root = read_xml(file)
    with translate_read_errors(file):
        return parse_xml_size(root), [
            (parse_xml_box(entry), {(name.text or "").strip() for name in entry.findall("name")})
            for entry in root.findall("object[bndbox]")
        ]


def _add_sentence(record: Record, line: str, boxes: list[Box] | None) -> None:
    """Phrases without a box, such as "life", are dropped, as in the published protocol."""
    caption, end, phrases = "", 0, []
    spans: dict[str, list[Span]] = defaultdict(list)
    for mention in _MENTION.finditer(line):
        entity, types, text = mention.groups()
        caption += line[end : mention.start()] + text
        end, span = mention.end(), (len(caption) - len(text), len(caption))
        if boxes is None or any(entity in entities for _, entities in boxes):
            spans[entity].append(span)
            phrases.append(create_phrase(caption, [span], types.split("/")))
    record.caption, record.phrases = caption + line[end:], tuple(phrases)
    for box, entities in boxes or []:
        if box_spans := sorted(span for entity in entities for span in spans[entity]):
            record.shapes.append(Shape(record.caption[slice(*box_spans[0])], box, spans=box_spans))
