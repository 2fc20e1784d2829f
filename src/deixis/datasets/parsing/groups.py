"""Merging of shapes that an annotation tool groups into one object."""

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

from deixis.core.masks import Polygons, Rle, convert_to_rle
from deixis.datasets.parsing.geometry import are_points_in_range, compute_corners
from deixis.datasets.parsing.records import ParsedAnnotations, Shape, compute_bounding_box


def merge_groups(shapes: Sequence[tuple[Any, Shape]], parsed: ParsedAnnotations) -> list[Shape]:
    """Merge (group id, shape) pairs that have the same group id and label.

    Polygons and masks are the parts of one object, and a single box that overlaps them is its box.
    Other boxes, rotated or not, stay separate objects; their grouping is counted as skipped.
    """
    groups: dict[Any, list[Shape]] = defaultdict(list)
    for index, (group_id, shape) in enumerate(shapes):
        groups[index if group_id is None else (str(group_id), shape.label)].append(shape)
    objects = []
    for group in groups.values():
        boxes = [shape for shape in group if shape.mask is None or shape.is_rotated_box]
        parts = [shape for shape in group if shape.mask is not None and not shape.is_rotated_box]
        merged = [_merge_parts(parts)] if len(parts) > 1 else parts
        if merged and len(boxes) == 1 and _do_boxes_overlap(boxes[0], merged[0]):
            box = boxes.pop()
            merged = [_combine_flags(replace(merged[0], box=box.box), group)]
        if len(merged) + len(boxes) > 1:
            parsed.skipped["grouping of boxes"] += 1
        objects += merged + boxes
    return objects


def _merge_parts(parts: list[Shape]) -> Shape:
    polygons = [points for part in parts if isinstance(part.mask, list) for points in part.mask]
    masks = [part.mask for part in parts if isinstance(part.mask, Rle)]
    box = compute_bounding_box(*(compute_corners(part.box) for part in parts))
    merged = _combine_flags(replace(parts[0], box=box, mask=polygons), parts)
    if masks:
        height, width = masks[0].height, masks[0].width
        # Out-of-range polygons stay as they are, so that validation reports them.
        if not polygons or are_points_in_range(polygons, (width, height)):
            masks.append(convert_to_rle(Polygons(height, width, polygons)))
            merged.mask = Rle.union(masks, height, width)
    return merged


def _combine_flags(shape: Shape, group: list[Shape]) -> Shape:
    shape.crowd = any(member.crowd for member in group)
    shape.difficult = any(member.difficult for member in group)
    return shape


def _do_boxes_overlap(first: Shape, second: Shape) -> bool:
    (x1, y1, w1, h1), (x2, y2, w2, h2) = first.box, second.box
    return x1 < x2 + w2 and x2 < x1 + w1 and y1 < y2 + h2 and y2 < y1 + h1
