"""Label Studio's JSON and JSON-MIN exports. Coordinates are percentages."""

from collections import Counter, defaultdict
from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path
from typing import Any
from urllib.parse import parse_qs, quote, unquote, urlsplit
from xml.etree.ElementTree import Element, SubElement, indent, tostring

import numpy as np

from deixis.core.masks import Rle, convert_to_rle
from deixis.core.sample import Category
from deixis.datasets.files import (
    find_child,
    normalize_class_name,
    parse_source_id,
    read_json,
    read_xml,
    write_json,
    write_text,
)
from deixis.datasets.formats import brush
from deixis.datasets.image_search import split_extension
from deixis.datasets.parsing.classes import read_categories, write_categories
from deixis.datasets.parsing.geometry import compute_corners, create_ellipse, rotate_polygon
from deixis.datasets.parsing.polygons import get_polygon_parts
from deixis.datasets.parsing.records import (
    AnnotationSource,
    CoordinateFrame,
    ParsedAnnotations,
    Record,
    Shape,
    create_mask_shape,
    create_polygon_shape,
    parse_box,
    parse_image_size,
    require_mask_size,
    xyxy_to_xywh,
)
from deixis.datasets.write_context import Row, WriteContext, iter_rows, sanitize_xml_text

Entry = dict[str, Any]

_TOOLS = ("RectangleLabels", "PolygonLabels", "BrushLabels")
_LABEL_KEYS = ("rectanglelabels", "polygonlabels", "brushlabels", "ellipselabels", "labels")
_GEOMETRY_KEYS = ("x", "y", "width", "height", "rotation", "radiusX", "radiusY", "points", "rle")

type _ImageKey = tuple[str, int | None]  # a field of a task's data, and an index if it is a list


def read_annotations(source: AnnotationSource) -> ParsedAnnotations:
    file = source.files[0]
    document = read_json(file)
    config_file = find_child(file.parent, "label_config.xml")
    config = read_xml(config_file) if config_file else Element("View")
    names = (
        normalize_class_name(label.get("alias") or label.get("value"))
        for label in config.iter("Label")
    )
    declared = [Category(*pair) for pair in enumerate(dict.fromkeys(names), 1)]
    parsed = ParsedAnnotations("label-studio", categories=read_categories(file.parent) or declared)
    tasks: list[tuple[int, tuple[Entry, list[Entry]]]] = []

    def select_results(item: tuple[int, Entry]) -> None:
        number, task = item
        is_full = isinstance(task.get("data"), dict)
        results = _select_results(task, file, parsed) if is_full else _parse_min_results(task)
        if results is None:
            parsed.skipped["unannotated task"] += 1
        else:
            fields.add_targets(results)
            tasks.append((number, (task, results)))

    fields = _ImageFields(config)
    numbered = enumerate(document if isinstance(document, list) else [document], 1)
    parsed.parse_each(file, "task", ((item[0], item) for item in numbered), select_results)
    parsed.parse_each(file, "task", tasks, lambda item: _add_task(*item, fields, file, parsed))
    # JSON-MIN repeats a task for each of its annotations.
    latest = {(record.image_id, record.name): record for record in parsed.records}
    if repeat_count := len(parsed.records) - len(latest):
        cause = f"of a task's annotations only the last is used (not used: {repeat_count:,})"
        parsed.report_problem(file, cause, is_error=False)
    parsed.records = list(latest.values())
    return parsed


class _ImageFields:
    """Maps results to the field of a task's data that contains their image."""

    def __init__(self, config: Element) -> None:
        self._fields = {
            tag.get("name"): (tag.get("value") or tag.get("valueList") or "").lstrip("$")
            for tag in config.iter("Image")
        }
        self._targets = {t.get("name"): t.get("toName") for t in config.iterfind(".//*[@toName]")}
        self.labelled = {self._fields.get(target) for target in self._targets.values()} - {None}

    def add_targets(self, results: list[Entry]) -> None:
        self.labelled.update(map(self.get_field, results))

    def get_field(self, result: Entry) -> str | None:
        target = result.get("to_name") or self._targets.get(result.get("from_name"))
        return self._fields.get(target, target)


def _add_task(
    task: Entry, results: list[Entry], fields: _ImageFields, file: Path, parsed: ParsedAnnotations
) -> None:
    """Add one record for each image of the task that can be labelled."""
    names = _get_image_names(task["data"] if isinstance(task.get("data"), dict) else task)
    data_fields = dict.fromkeys(field for field, _ in names)
    if len(data_fields) > 1:
        names = {key: name for key, name in names.items() if key[0] in fields.labelled}
    results_by_image: dict[_ImageKey, list[Entry]] = {key: [] for key in names}
    for result in results:
        field = fields.get_field(result) if len(data_fields) > 1 else next(iter(data_fields))
        key = field, result.get("item_index")
        if key not in names and len(data_fields) == len(names) == 1:
            [key] = names
        if key in names:
            results_by_image[key].append(result)
        elif not (result.get("value") or {}).keys().isdisjoint(_GEOMETRY_KEYS):
            names = {}
            break
        else:
            parsed.skipped[str(result.get("type", "other result"))] += 1
    if not names:
        raise ValueError(
            f"it has several images ({', '.join(data_fields)}), and its regions do not say which "
            "they belong to. Save the labelling config as label_config.xml beside the export"
        )
    task_id = None if task.get("id") is None else parse_source_id(task["id"])
    for number, (image_key, name) in enumerate(names.items(), 1):
        record = Record(file, name, is_uploaded=True, is_normalized=True)
        record.frame = CoordinateFrame.DISPLAYED
        record.image_id = task_id if task_id is None or len(names) == 1 else f"{task_id}-{number}"
        _add_results(record, results_by_image[image_key], parsed)


def _add_results(record: Record, results: list[Entry], parsed: ParsedAnnotations) -> None:
    # A shape, its labels and its attributes may be separate results with one id.
    regions: dict[Any, Entry] = defaultdict(dict)
    for number, result in enumerate(results, 1):
        region, value = regions[result.get("id") or number], result.get("value") or {}
        labels = [label for key in _LABEL_KEYS for label in value.get(key) or []]
        region |= value | {"all_labels": region.get("all_labels", []) + labels}
        size = parse_image_size(result.get("original_width"), result.get("original_height"))
        record.size = record.size or size
    parsed.parse_each(
        record.file,
        f"in {record.name}, region",
        regions.items(),
        lambda region: _add_region(region, record, parsed),
    )
    parsed.records.append(record)


def _select_results(task: Entry, file: Path, parsed: ParsedAnnotations) -> list[Entry] | None:
    """Return the results of the ground-truth annotation, or else of the newest one."""
    annotations = task.get("annotations") or task.get("completions") or []
    completed = [annotation for annotation in annotations if not annotation.get("was_cancelled")]
    if not completed:
        return None
    completed.sort(
        key=lambda annotation: (
            bool(annotation.get("ground_truth")),
            str(annotation.get("updated_at") or ""),
        )
    )
    if len(completed) > 1 and not completed[-1].get("ground_truth"):
        cause = f"task {task.get('id')} has {len(completed)} annotations; the newest is used"
        parsed.report_problem(file, cause, is_error=False)
    return list(completed[-1]["result"])


def _parse_min_results(task: Entry) -> list[Entry] | None:
    """JSON-MIN has no region ids, so equal geometry in different fields identifies a region."""
    results = []
    region_numbers: dict[tuple[str, int], int] = {}
    for field, values in task.items():
        occurrences: Counter[str] = Counter()
        for value in values if isinstance(values, list) else []:
            if isinstance(value, dict):
                geometry = repr([value.get(key) for key in (*_GEOMETRY_KEYS, "item_index")])
                occurrences[geometry] += 1
                key = geometry, occurrences[geometry]
                number = region_numbers.setdefault(key, len(region_numbers) + 1)
                results.append(value | {"id": number, "from_name": field, "value": value})
    return results if results or task.get("annotation_id") else None


def _get_image_names(data: Entry) -> dict[_ImageKey, str]:
    names: dict[_ImageKey, str] = {}
    for field, value in data.items():
        for index, url in enumerate(value) if isinstance(value, list) else [(None, value)]:
            if url and isinstance(url, str):
                names[field, index] = _parse_image_path(url)
    images = {k: name for k, name in names.items() if split_extension(name)[1] or k[0] == "image"}
    if not names:
        raise ValueError("it names no image")
    return images or names


def _parse_image_path(url: str) -> str:
    if not url.startswith("/data/") and "://" not in url:
        return url
    parts = urlsplit(url)
    return parse_qs(parts.query).get("d", [unquote(parts.path).lstrip("/")])[0]


def _add_region(value: Entry, record: Record, parsed: ParsedAnnotations) -> None:
    labels = dict.fromkeys(map(normalize_class_name, value.pop("all_labels")))
    if "keypointlabels" in value or not {"rle", "points", "radiusX", "height"} & value.keys():
        parsed.skipped[next(reversed(value), "relation")] += 1
        return
    if not labels:
        raise ValueError("it has no label")
    flags = [(choice, True) for choice in value.get("choices") or []]
    shape = _parse_shape(value, "", record.size).apply_flags(flags)
    record.shapes += [replace(shape, label=label) for label in labels]


def _parse_shape(value: Entry, label: str, size: tuple[int, int] | None) -> Shape:
    scale = np.array(size or (1, 1), np.float64)
    if "rle" in value:
        shape = create_mask_shape(
            label, Rle.encode(brush.decode_mask(value["rle"], *require_mask_size(size)))
        )
        shape.box = parse_box((shape.box / np.tile(scale, 2)).tolist())
        return shape
    if "points" in value:
        return create_polygon_shape(label, np.array(value["points"], np.float64) / 100)
    is_ellipse, degrees = "radiusX" in value, float(value.get("rotation") or 0) % 360
    keys = ("x", "y", "radiusX", "radiusY") if is_ellipse else ("x", "y", "width", "height")
    box = np.array(parse_box([value[key] for key in keys])) / 100
    if not is_ellipse and not degrees:
        return Shape(label, parse_box(box.tolist()))
    # Rotation is about (x, y), in pixels rather than percentages.
    x, y, w, h = box * np.tile(scale, 2)
    polygon = create_ellipse(x, y, w, h) if is_ellipse else compute_corners((x, y, w, h))
    return create_polygon_shape(
        label, rotate_polygon(polygon, degrees, x, y).reshape(-1, 2) / scale
    )


def write_annotations(export: WriteContext) -> None:
    tools = {"rectanglelabels"}
    write_json(export.folder / "tasks.json", _iter_tasks(export, tools))
    write_text(export.folder / "label_config.xml", _build_config(export.categories, tools))
    write_categories(export.folder, export.categories)


def _iter_tasks(export: WriteContext, tools: set[str]) -> Iterator[Entry]:
    """Yield one task per sample, and add the tool types that it uses to `tools`."""
    for sample in export.samples:
        width, height = size = sample.detections.image_size
        results = []
        for number, row in enumerate(iter_rows(export.remove_crowds(sample.detections)), 1):
            tool, value = _build_value(row, size, export)
            tools.add(tool)
            result = {"id": f"r{number}", "type": tool, "from_name": tool, "to_name": "image"}
            result_size = {"original_width": width, "original_height": height, "image_rotation": 0}
            score = {} if row.score is None else {"score": row.score}
            results.append({**result, **result_size, **score, "value": value | {tool: [row.label]}})
        path = "/".join(filter(None, [export.split, "images", sample.name]))
        task = {"id": sample.image_id} if isinstance(sample.image_id, int) else {}
        data = {"image": f"/data/local-files/?d={quote(path)}"}
        yield {**task, "data": data, "annotations": [{"result": results}]}


def _build_value(row: Row, size: tuple[int, int], export: WriteContext) -> tuple[str, Entry]:
    if row.mask and (parts := get_polygon_parts(row.mask)) and len(parts) == 1:
        points = parts[0].reshape(-1, 2)
        export.record_changed_box(row.box, points)
        return "polygonlabels", {"points": (points / size * 100).tolist(), "closed": True}
    if row.mask and (mask := convert_to_rle(row.mask)).area:
        export.record_changed_box(row.box, np.reshape(mask.box, (2, 2)))
        return "brushlabels", {"format": "rle", "rle": brush.encode_mask(mask.decode())}
    x, y, width, height = (xyxy_to_xywh(row.box) / np.tile(size, 2) * 100).tolist()
    return "rectanglelabels", {"x": x, "y": y, "width": width, "height": height, "rotation": 0}


def _build_config(categories: list[Category], used: set[str]) -> str:
    view = Element("View")
    SubElement(view, "Image", name="image", value="$image")
    for tag in _TOOLS:
        if tag.lower() in used:
            tool = SubElement(view, tag, name=tag.lower(), toName="image")
            for name in dict.fromkeys(category.name for category in categories):
                SubElement(tool, "Label", value=sanitize_xml_text(name))
    indent(view)
    return tostring(view, encoding="unicode") + "\n"
