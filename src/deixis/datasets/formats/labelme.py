"""LabelMe and AnyLabeling: one JSON file per image."""

import math
from base64 import b64decode
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np

from deixis.core.errors import ImageError
from deixis.datasets.files import normalize_class_name, read_json
from deixis.datasets.parsing.geometry import create_ellipse
from deixis.datasets.parsing.groups import merge_groups
from deixis.datasets.parsing.records import (
    AnnotationSource,
    CoordinateFrame,
    ParsedAnnotations,
    Record,
    Shape,
    compute_bounding_box,
    create_patch_shape,
    create_polygon_shape,
    parse_image_size,
)
from deixis.datasets.splits import find_directory_split
from deixis.media.images import read_image


def read_annotations(source: AnnotationSource) -> ParsedAnnotations:
    parsed = ParsedAnnotations("labelme")
    for file in source.files:
        with parsed.report_unreadable(file):
            record = _read_file(file, parsed)
            record.split = find_directory_split(file.parent, source.root)
            parsed.records.append(record)
    return parsed


def _read_file(file: Path, parsed: ParsedAnnotations) -> Record:
    document = read_json(file)
    size = parse_image_size(document.get("imageWidth"), document.get("imageHeight"))
    declared_name = str(document.get("imagePath") or "").replace("\\", "/")
    record = Record(
        file, file.stem, size, declared_name=declared_name or None, frame=CoordinateFrame.DISPLAYED
    )
    if document.get("imageData") and not (file.parent / declared_name).is_file():
        record.image = b64decode(document["imageData"])
    shapes = []

    def add(entry: dict[str, Any]) -> None:
        shape_type = entry.get("shape_type") or "polygon"
        if entry["label"] == "__ignore__":  # LabelMe's void region, which has no class
            parsed.skipped["__ignore__ region"] += 1
        elif shape := _parse_shape(entry, shape_type, size):
            shape.apply_flags([*(entry.get("flags") or {}).items(), *entry.items()])
            shapes.append((entry.get("group_id"), shape))
        else:
            parsed.skipped[shape_type] += 1

    parsed.parse_each(file, "shape", enumerate(document["shapes"], 1), add)
    record.shapes = merge_groups(shapes, parsed)
    return record


def _parse_shape(
    entry: dict[str, Any], shape_type: str, size: tuple[int, int] | None
) -> Shape | None:
    label, points = normalize_class_name(entry["label"]), np.array(entry["points"], np.float64)
    match shape_type:
        case "rectangle":  # the corners are in drag order
            return Shape(label, compute_bounding_box(points))
        case "polygon":
            return create_polygon_shape(label, points)
        case "rotation" | "oriented_rectangle":
            return replace(create_polygon_shape(label, points), is_rotated_box=True)
        case "circle":
            center, edge_point = points
            radius = math.dist(center, edge_point)
            return create_polygon_shape(label, create_ellipse(center[0], center[1], radius, radius))
        case "mask":
            try:
                patch = np.asarray(read_image(b64decode(entry["mask"])))[..., 0] > 0
            except ImageError as error:
                raise ValueError("its mask is not an image") from error
            return create_patch_shape(label, patch, int(points[0, 0]), int(points[0, 1]), size)
    return None
