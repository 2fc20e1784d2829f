"""CLEVR's questions and CLEVR-Ref+'s referring expressions."""

from dataclasses import dataclass
from functools import cache
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from deixis.core.masks import Rle
from deixis.datasets.files import find_child, parse_source_id, read_json, translate_read_errors
from deixis.datasets.parsing.records import (
    AnnotationSource,
    ParsedAnnotations,
    Record,
    Shape,
    parse_text,
    xyxy_to_xywh,
)

Entry = dict[str, Any]

_SIZE = 480, 320  # of every image in CLEVR-Ref+, whose masks do not record it


def read_questions(source: AnnotationSource) -> ParsedAnnotations:
    file = source.files[0]
    parsed = ParsedAnnotations("clevr", "ask")

    def add(entry: Entry) -> None:
        record = _create_record(file, entry)
        record.caption, answer = parse_text(entry["question"], "`question`"), entry.get("answer")
        if answer is not None:  # the generator writes true and 2, the release "yes" and "2"
            record.answer = ("no", "yes")[answer] if isinstance(answer, bool) else str(answer)
        record.question_id = parse_source_id(entry.get("question_index", len(parsed.records)))
        if steps := entry.get("program"):
            record.question_type = _get_question_type(
                steps[-1].get("function") or steps[-1]["type"]
            )
        parsed.records.append(record)

    questions = read_json(file, _keep_last_step)["questions"]
    parsed.parse_each(file, "question", enumerate(questions, 1), add)
    return parsed


def _get_question_type(function: str) -> str:
    """Map the last function of a program to one of the papers' five question types."""
    if function in ("equal_integer", "less_than", "greater_than"):
        return "compare_number"
    types_by_prefix = {"query": "query_attribute", "equal": "compare_attribute"}
    return types_by_prefix.get(function.partition("_")[0], function)  # or count, exist


def read_expressions(source: AnnotationSource) -> ParsedAnnotations:
    file = source.files[0]
    parsed = ParsedAnnotations("clevr-ref", "refer")
    name = file.name.replace("refexps", "scenes")
    scene_file = find_child(find_child(file.parent.parent, "scenes") or file.parent, name)
    if scene_file is None or scene_file == file:
        raise ValueError(f"its masks are in scenes/{name}, which was not found")
    with translate_read_errors(scene_file):
        masks = {s["image_index"]: s["obj_mask"] for s in read_json(scene_file)["scenes"]}

    @cache
    def parse_shape(image: int, index: int) -> Shape:
        counts = masks[image][str(index + 1)].split(",")
        runs = Rle.from_coco({"size": _SIZE, "counts": counts})
        y1, x1, y2, x2 = runs.box
        return Shape("", xyxy_to_xywh([x1, y1, x2, y2]), _RowMajorRle(runs), runs.area)

    def add(entry: Entry) -> None:
        record = _create_record(file, entry)
        record.size = _SIZE
        record.question_type = entry.get("template_filename", "").removesuffix(".json") or None
        targets = np.atleast_1d(entry["program"][-1]["_output"]).tolist()
        shapes = [parse_shape(entry["image_index"], int(index)) for index in targets]
        parsed.records.append(record.set_expression(entry["refexp"], shapes))

    expressions = read_json(file, _keep_last_step)["refexps"]
    parsed.parse_each(file, "expression", enumerate(expressions, 1), add)
    return parsed


@dataclass(frozen=True, slots=True)
class _RowMajorRle:
    transposed: Rle

    def decode(self) -> NDArray[np.bool_]:
        return self.transposed.decode().T


def _create_record(file: Path, entry: Entry) -> Record:
    return Record(
        file, str(entry["image_filename"]), image_id=parse_source_id(entry["image_index"])
    )


def _keep_last_step(entry: Entry) -> Entry:
    """JSON object hook that truncates programs, which would take gigabytes of memory."""
    if isinstance(entry.get("program"), list):
        entry["program"] = entry["program"][-1:]
    return entry
