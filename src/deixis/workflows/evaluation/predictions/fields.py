"""Boxes, scores and masks of a predictions file, checked and grouped by sample."""

from collections.abc import Sequence
from itertools import chain, pairwise
from typing import Any

import numpy as np

from deixis.core.detections import Detections
from deixis.core.masks import Polygons, Region, Rle, compute_mask_boxes
from deixis.core.sample import Sample
from deixis.metrics.overlap import Floats, Indices
from deixis.workflows.evaluation.predictions.file import (
    BOX_FIELDS,
    MASK_FIELDS,
    Entry,
    PredictionsFile,
    find_field,
)

_MAX_MAGNITUDE = 1e12


def create_detections(
    file: PredictionsFile,
    samples: Sequence[Sample],
    items: Sequence[Entry],
    entry_indices: Sequence[int],
    sample_indices: Indices,
    label_ids: Indices,
    labels: Sequence[str],
    masks: bool,
) -> list[Detections]:
    """One `Detections` a sample, best first. `entry_indices` has each item's entry."""
    sizes = np.array([sample.detections.image_size for sample in samples])[sample_indices]
    box_field = find_field(items, *BOX_FIELDS)
    mask_field = find_field(items, *MASK_FIELDS)
    if masks and not mask_field:  # every mask may be an empty list of polygons
        mask_field = next((name for name in MASK_FIELDS if items and name in items[0]), None)
    if items and not mask_field and (masks or not box_field):
        expected = " or ".join(map(repr, MASK_FIELDS if masks else BOX_FIELDS))
        raise file.create_error(
            f"in entry {entry_indices[0] + 1:,}, the field {expected} is missing"
        )
    regions: list[Rle] = []
    if masks or not box_field:
        sized_items = list(zip(items, sizes.tolist(), strict=True))
        regions = file.convert_items(
            lambda batch: _parse_masks(batch, str(mask_field)), sized_items, entry_indices
        )
    if box_field:
        xywh = file.convert_items(
            lambda batch: _parse_boxes(batch, box_field), items, entry_indices
        )
        _check_units(file, xywh, sizes, box_field)
    else:
        xywh = compute_mask_boxes(regions).astype(np.float64)
        xywh[:, 2:] -= xywh[:, :2]
    scores = np.ones(len(items))
    if any("score" in item or "confidence" in item for item in items):
        scores = file.convert_items(
            lambda batch: _parse_numbers([i["score"] for i in batch], "score"), items, entry_indices
        )

    order = np.lexsort((-scores, sample_indices))
    xywh, label_ids, ranked_scores = xywh[order], label_ids[order], scores[order].astype(np.float32)
    boxes = np.hstack([xywh[:, :2], xywh[:, :2] + xywh[:, 2:]]).astype(np.float32)
    names = np.array(labels, dtype=object)[order].tolist()
    ranked_regions: list[Region] = [regions[row] for row in order.tolist()] if masks else []
    edges = np.searchsorted(sample_indices[order], np.arange(len(samples) + 1)).tolist()
    return [
        Detections(
            boxes[start:end],
            names[start:end],
            label_ids[start:end],
            sample.detections.image_size,
            ranked_scores[start:end],
            ranked_regions[start:end] if masks else None,
            columns={"xywh": xywh[start:end]},
        )
        for sample, (start, end) in zip(samples, pairwise(edges), strict=True)
    ]


def _parse_numbers(values: Any, field: str) -> Floats:
    numbers = np.fromiter(values, dtype=np.float64)
    if not (np.abs(numbers) < _MAX_MAGNITUDE).all():
        raise ValueError(f"the {field} must consist of finite numbers below {_MAX_MAGNITUDE:g}")
    return numbers


def _parse_boxes(items: Sequence[Entry], field: str) -> Floats:
    values = [item[field] for item in items]
    if set(map(type, values)) - {list} or set(map(len, values)) - {4}:
        raise ValueError(f"{field} must be a list of four numbers, got {values[0]!r:.80}")
    xywh = _parse_numbers(chain.from_iterable(values), field).reshape(-1, 4)
    if field == "box":
        xywh[:, 2:] -= xywh[:, :2]
    if (xywh[:, 2:] < 0).any():
        convention = "x1, y1, x2, y2" if field == "box" else "x, y, width, height"
        raise ValueError(
            f"the {field} {values[0]} has a negative width or height, read as {convention}"
        )
    return xywh


def _check_units(file: PredictionsFile, xywh: Floats, sizes: Indices, field: str) -> None:
    """Either convention would otherwise pass for a bad model."""
    if xywh.max() < 1.5 and (xywh % 1).any():
        raise file.create_error("its boxes are normalised to 0-1, but must be in pixels")
    has_size = sizes.all(axis=1)
    start, side, limit = xywh[has_size, :2], xywh[has_size, 2:], 1.1 * sizes[has_size]
    fit_as_corners = (side >= start).all() and (side <= limit).all()
    if field == "bbox" and fit_as_corners and (start + side > limit).any(axis=1).sum() > 2:
        raise file.create_error(
            'its boxes look like x1, y1, x2, y2, but "bbox" means x, y, width, height. '
            'Call the field "box" to give corners'
        )


def _parse_masks(sized_items: Sequence[tuple[Entry, list[int]]], field: str) -> list[Rle]:
    values = [item[field] for item, _ in sized_items]
    decoded = iter(Rle.from_coco_batch([value for value in values if isinstance(value, dict)]))
    values = [next(decoded) if isinstance(value, dict) else value for value in values]
    return [_parse_mask(value, *size) for value, (_, size) in zip(values, sized_items, strict=True)]


def _parse_mask(value: Any, width: int, height: int) -> Rle:
    if isinstance(value, list):
        polygons = [_parse_numbers(part, "polygon") for part in value]
        if any(len(part) % 2 or np.abs(part).max() > 4 * max(width, height) for part in polygons):
            raise ValueError("a polygon is not a list of x, y pairs in or near the image")
        return Polygons(height, width, polygons).to_rle()
    mask = value if isinstance(value, Rle) else Rle.from_coco(value)
    if (mask.width, mask.height) != (width, height):
        raise ValueError(f"the mask is {mask.width}×{mask.height} in a {width}×{height} image")
    return mask
