"""CVAT's XML 1.1, for images and for video frames."""

from collections import defaultdict
from dataclasses import replace
from pathlib import Path
from xml.etree.ElementTree import Element

import numpy as np

from deixis.core.masks import Rle
from deixis.core.sample import Category
from deixis.datasets.files import normalize_class_name, parse_flag, read_xml
from deixis.datasets.parsing.geometry import compute_corners, create_ellipse, rotate_polygon
from deixis.datasets.parsing.groups import merge_groups
from deixis.datasets.parsing.records import (
    AnnotationSource,
    CoordinateFrame,
    ParsedAnnotations,
    Record,
    Shape,
    create_patch_shape,
    create_polygon_shape,
    parse_image_size,
    require_mask_size,
    xyxy_to_xywh,
)
from deixis.datasets.splits import parse_exact_split_name


def read_annotations(source: AnnotationSource) -> ParsedAnnotations:
    file = source.files[0]
    root = read_xml(file)
    names = dict.fromkeys(
        normalize_class_name(name.text) for name in root.iterfind("meta//labels/label/name")
    )
    parsed = ParsedAnnotations("cvat", categories=[Category(*pair) for pair in enumerate(names, 1)])

    def add_image(image: Element) -> None:
        size = parse_image_size(image.get("width"), image.get("height"))
        record = Record(file, image.attrib["name"], size, split=_parse_split(image))
        _add_record(record, list(image), parsed)

    parsed.parse_each(file, "image", enumerate(root.findall("image"), 1), add_image)
    _add_tracks(root, file, parsed)
    return parsed


def _parse_split(entry: Element) -> str | None:
    subset = entry.get("subset", "default")
    return parse_exact_split_name(subset) or (None if subset == "default" else subset or None)


def _add_tracks(root: Element, file: Path, parsed: ParsedAnnotations) -> None:
    frames = defaultdict(list)
    for track in root.findall("track"):
        for entry in track:
            if "frame" in entry.attrib and not parse_flag(entry.get("outside")):
                entry.set("label", track.attrib["label"])
                entry.set("group_id", track.get("group_id", "0"))
                entry.set("task_id", track.get("task_id", ""))
                frames[int(entry.attrib["frame"]), _parse_split(track)].append(entry)
    size = parse_image_size(
        *(root.findtext(f"meta//original_size/{side}") for side in ("width", "height"))
    )
    for frame, split in sorted(frames, key=lambda key: key[0]):
        record = Record(file, f"frame_{frame:06}", size, image_id=frame, split=split)
        if len({entry.get("task_id") for entry in frames[frame, split]}) > 1:
            cause = f"several tasks have a frame {frame}; export each task separately; left out"
            parsed.report_problem(file, cause)
        else:
            _add_record(record, frames[frame, split], parsed)


def _add_record(record: Record, entries: list[Element], parsed: ParsedAnnotations) -> None:
    shapes = []

    def add(entry: Element) -> None:
        if shape := _parse_shape(entry, record.size):
            shape.apply_flags((tag.get("name"), tag.text) for tag in entry.iterfind("attribute"))
            group = entry.get("group_id", "0")
            shapes.append((None if group == "0" else group, shape))
        else:
            parsed.skipped[entry.tag] += 1

    parsed.parse_each(record.file, f"in {record.name}, shape", enumerate(entries, 1), add)
    record.shapes = merge_groups(shapes, parsed)
    record.frame = CoordinateFrame.DISPLAYED
    parsed.records.append(record)


def _parse_shape(entry: Element, size: tuple[int, int] | None) -> Shape | None:
    def parse_numbers(*names: str) -> list[float]:
        return [float(entry.attrib[name]) for name in names]

    label, degrees = normalize_class_name(entry.attrib["label"]), float(entry.get("rotation", 0))
    match entry.tag:
        case "box":
            x, y, w, h = box = xyxy_to_xywh(parse_numbers("xtl", "ytl", "xbr", "ybr"))
            if degrees % 360:
                corners = rotate_polygon(compute_corners(box), degrees, x + w / 2, y + h / 2)
                return replace(create_polygon_shape(label, corners), is_rotated_box=True)
            return Shape(label, box)
        case "polygon":
            return create_polygon_shape(label, entry.attrib["points"].replace(";", ",").split(","))
        case "ellipse":
            x, y, radius_x, radius_y = parse_numbers("cx", "cy", "rx", "ry")
            return create_polygon_shape(
                label, rotate_polygon(create_ellipse(x, y, radius_x, radius_y), degrees, x, y)
            )
        case "mask":
            left, top, width, height = map(int, parse_numbers("left", "top", "width", "height"))
            counts = np.array(entry.attrib["rle"].split(","), np.int64)
            # The runs are row-major, so they are the COCO RLE of the transposed patch.
            patch = Rle.from_coco({"size": require_mask_size((width, height)), "counts": counts})
            return create_patch_shape(label, patch.decode().T, left, top, size)
    return None
