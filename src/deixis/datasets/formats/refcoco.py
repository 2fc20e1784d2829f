"""RefCOCO, RefCOCO+ and RefCOCOg: the original `refs(unc).p`, and flat lists of expressions."""

import io
import pickle
import pickletools
from pathlib import Path
from typing import Any, NoReturn

from deixis.datasets.files import find_child, parse_source_id, read_json, translate_read_errors
from deixis.datasets.formats.coco import CocoFile
from deixis.datasets.parsing.records import (
    AnnotationSource,
    ParsedAnnotations,
    Record,
    Shape,
    parse_box,
    parse_image_size,
    xyxy_to_xywh,
)

Entry = dict[str, Any]


class _RestrictedUnpickler(pickle.Unpickler):
    """Loads only built-in containers, strings and numbers, so that no code can run."""

    def find_class(self, module: str, name: str) -> NoReturn:
        raise ValueError(f"it references code ({module}.{name}), which is never run")


def read_annotations(source: AnnotationSource) -> ParsedAnnotations:
    file = source.files[0]
    entries = read_json(file) if file.suffix.lower() == ".json" else _read_pickle(file)
    parsed = ParsedAnnotations("refcoco", "refer")
    if not isinstance(entries, list):
        raise ValueError(f"expected a list of expressions, got {type(entries).__name__}")
    is_original = any("sentences" in entry for entry in entries[:1])
    (_read_refs if is_original else _read_flat)(file, entries, parsed)
    return parsed


def _read_pickle(file: Path) -> Any:
    data = file.read_bytes()
    try:
        # The unpickler would allocate a memo as large as any index that the file states.
        for opcode, argument, _ in pickletools.genops(data):
            if opcode.name.endswith("PUT") and int(argument or 0) > len(data):
                raise pickle.UnpicklingError(f"memo index {argument} exceeds the file size")
        return _RestrictedUnpickler(io.BytesIO(data), encoding="utf-8").load()
    except (pickle.UnpicklingError, EOFError, MemoryError) as error:
        raise ValueError(f"it is not a valid pickle ({error})") from error


def _read_instances(file: Path) -> CocoFile | None:
    path = find_child(file.parent, "instances.json") or find_child(
        file.parent.parent, "instances.json"
    )
    if path is None:
        return None
    with translate_read_errors(path):
        return CocoFile(path)


def _read_refs(file: Path, refs: list[Entry], parsed: ParsedAnnotations) -> None:
    coco = _read_instances(file)
    if coco is None:
        raise ValueError("its boxes are in instances.json, which is not beside it")
    annotations = {parse_source_id(entry["id"]): entry for entry in coco.annotations}

    def add(ref: Entry) -> None:
        image = coco.get_record(ref)
        # gRefCOCO has any number of targets, and -1 for none.
        ids = ref["ann_id"] if isinstance(ref["ann_id"], list) else [ref["ann_id"]]
        if unknown := [
            key for key in map(parse_source_id, ids) if key != -1 and key not in annotations
        ]:
            raise ValueError(f"instances.json has no annotation {unknown[0]}")
        shapes = [
            coco.parse_shape(annotations[parse_source_id(key)], "") for key in ids if key != -1
        ]
        if not isinstance(ref["split"], str):
            raise ValueError(f"`split` must be a string, got {type(ref['split']).__name__}")
        for sentence in ref["sentences"]:
            record = Record(file, image.name, image.size, image_id=image.image_id)
            record.split = ref["split"]
            parsed.records.append(record.set_expression(sentence["sent"], shapes))

    parsed.parse_each(file, "ref", enumerate(refs, 1), add)
    parsed.problems += coco.parsed.problems


def _read_flat(file: Path, entries: list[Entry], parsed: ParsedAnnotations) -> None:
    """Read MiniGPT-4's records, and take each mask from the instance with the same box."""
    coco = _read_instances(file) if any("img_id" in entry for entry in entries[:1]) else None
    instances = {
        (parse_source_id(entry["image_id"]), parse_box(entry["bbox"])): entry
        for entry in (coco.annotations if coco else [])
    }

    def add(entry: Entry) -> None:
        size = parse_image_size(entry.get("width"), entry.get("height"))
        if "normal_caption" in entry:  # RefCOCOS
            record, expression = Record(file, str(entry["image"]), size), entry["normal_caption"]
            shapes = [Shape("", xyxy_to_xywh(entry["solution"]))] if entry["solution"] else []
        else:
            stem = "_".join(entry["img_id"].split("_")[:3])  # COCO_train2014_<image>_<object>
            image_id, box = parse_source_id(stem.rpartition("_")[2]), parse_box(entry["bbox"])
            record, expression = (
                Record(file, f"{stem}.jpg", size, image_id=image_id),
                entry["sents"],
            )
            instance = instances.get((image_id, box))
            shapes = [coco.parse_shape(instance, "") if coco and instance else Shape("", box)]
        parsed.records.append(record.set_expression(expression, shapes))

    parsed.parse_each(file, "expression", enumerate(entries, 1), add)
