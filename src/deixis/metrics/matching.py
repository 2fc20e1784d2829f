"""Greedy matching of predictions to objects, over a whole dataset at once."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from itertools import pairwise
from typing import Any, Self

import numpy as np
from numpy.typing import DTypeLike, NDArray

from deixis.core.detections import Detections
from deixis.core.masks import Polygons, Rle
from deixis.metrics.overlap import (
    MIN_IOU,
    Flags,
    Floats,
    Indices,
    compute_box_intersections,
    compute_mask_areas,
    compute_mask_intersections,
    divide_or_zero,
    to_rle_masks,
    to_xywh,
)

_PAIRS_PER_BLOCK = 50_000  # keeps the work in cache, and dense images within memory
_ROUNDING_MARGIN = 0.01  # pixels


@dataclass(frozen=True, slots=True)
class Instances:
    """The rows of many images' `Detections`, concatenated."""

    image: Indices
    label: Indices
    boxes: Floats
    box_area: Floats
    area: Floats  # decides whether it is small, medium or large
    score: Floats
    crowd: Flags  # a group: it absorbs any number of predictions
    ignored: Flags  # crowds and objects marked difficult: neither hits nor misses

    @classmethod
    def from_detections(cls, images: Sequence[Detections], masks: bool = False) -> Self:
        def concatenate_parts(parts: list[Any], dtype: DTypeLike, *shape: int) -> NDArray[Any]:
            return np.concatenate([np.empty((0, *shape), dtype), *parts], dtype=dtype)

        counts = [len(detections) for detections in images]
        image = np.repeat(np.arange(len(images)), counts)

        def fill_values(values: NDArray[Any], parts: list[NDArray[Any] | None]) -> NDArray[Any]:
            is_present = np.array([part is not None for part in parts], dtype=bool)
            values[is_present[image]] = concatenate_parts(
                [part for part in parts if part is not None], values.dtype
            )
            return values

        def read_column(name: str, default: NDArray[Any]) -> NDArray[Any]:
            return fill_values(default, [detections.columns.get(name) for detections in images])

        boxes = concatenate_parts([to_xywh(detections) for detections in images], np.float64, 4)
        box_area = boxes[:, 2] * boxes[:, 3]
        boxes[:, 2:] += boxes[:, :2]
        crowd = read_column("crowd", np.zeros(len(image), dtype=bool))
        if masks:  # the box of an object without a mask is an ignore region, not its mask
            has_regions = np.array([x.regions is not None for x in images], dtype=bool)
            crowd |= ~read_column("has_mask", has_regions[image])
        return cls(
            image=image,
            label=concatenate_parts([detections.label_ids for detections in images], np.int64),
            boxes=boxes,
            box_area=box_area,
            area=read_column("area", box_area.copy()),
            score=fill_values(np.ones(len(image)), [detections.scores for detections in images]),
            crowd=crowd,
            ignored=crowd | read_column("difficult", np.zeros(len(image), dtype=bool)),
        )

    def __len__(self) -> int:
        return len(self.image)


@dataclass(frozen=True, slots=True)
class Matcher:
    """Objects, predictions, and the pairs of any labels that overlap enough to match."""

    ground_truth: Instances
    predicted: Instances
    by_score: Indices  # predictions, best first; ties stay in the order given
    pair_prediction: Indices
    pair_object: Indices
    pair_iou: Floats

    @classmethod
    def from_detections(
        cls,
        ground_truths: Sequence[Detections],
        predictions: Sequence[Detections],
        masks: bool = False,
    ) -> Self:
        """Compare boxes, or masks, image by image. Both sides use the same label ids."""
        ground_truth, predicted = (
            Instances.from_detections(ground_truths, masks),
            Instances.from_detections(predictions),
        )
        blocks = (
            _find_mask_pairs(ground_truths, predictions, ground_truth, predicted)
            if masks
            else _find_box_pairs(ground_truth, predicted)
        )
        parts = [(np.empty(0, np.int64), np.empty(0, np.int64), np.empty(0))]
        for rows, objects, intersection, area, object_area in blocks:
            # Against a crowd, the overlap is the fraction of the prediction that lies inside it.
            iou = divide_or_zero(
                intersection,
                np.where(ground_truth.crowd[objects], area, area + object_area - intersection),
            )
            is_close = iou >= MIN_IOU
            parts.append((rows[is_close], objects[is_close], iou[is_close]))
        by_score = np.argsort(-predicted.score, kind="stable")
        return cls(
            ground_truth, predicted, by_score, *map(np.concatenate, zip(*parts, strict=True))
        )

    @property
    def same_label(self) -> Flags:
        return (
            self.predicted.label[self.pair_prediction] == self.ground_truth.label[self.pair_object]
        )

    def compute_ranks(self, groups: Indices, selected: Flags | None = None) -> Indices:
        """Each prediction's rank by score within its group, counting from 0."""
        order = self.by_score if selected is None else self.by_score[selected[self.by_score]]
        ranks = np.full(len(self.predicted), len(self.predicted))
        ranks[order] = _rank_within_groups(groups[order])
        return ranks

    def group_by_label(self, selected: Flags, class_count: int) -> list[Indices]:
        """For each class, its `selected` predictions, best first."""
        order = self.by_score[selected[self.by_score]]
        order = order[np.argsort(self.predicted.label[order], kind="stable")]
        return np.split(
            order, np.searchsorted(self.predicted.label[order], np.arange(1, class_count))
        )

    def match_pairs(self, pairs: Flags, ignored: Flags, min_ious: Floats) -> NDArray[np.int32]:
        """[T, D]: at each IoU threshold, the object that each prediction takes, or -1.

        Best score first, a prediction takes the free object among `pairs` that it overlaps most,
        and an `ignored` one only when no other is free. All images advance one rank at a time.
        """
        rows, objects, iou = (
            self.pair_prediction[pairs],
            self.pair_object[pairs],
            self.pair_iou[pairs],
        )
        has_candidates = np.zeros(len(self.predicted), dtype=bool)
        has_candidates[rows] = True
        image_ranks = self.compute_ranks(self.predicted.image, has_candidates)[rows]
        # Each prediction's pairs end up side by side, with the one that it prefers last.
        order = np.lexsort((objects, iou, ~ignored[objects], rows, image_ranks))
        rows, objects, image_ranks = rows[order], objects[order], image_ranks[order]
        is_close = iou[order] >= min_ious[:, None]

        matches = np.full((len(min_ious), len(self.predicted)), -1, dtype=np.int32)
        is_free = np.ones((len(min_ious), len(self.ground_truth)), dtype=bool)
        for start, end in pairwise([*_find_run_starts(image_ranks).tolist(), len(image_ranks)]):
            available = is_close[:, start:end] & is_free[:, objects[start:end]]
            candidates = np.where(available, np.arange(start, end), -1)
            choices = np.maximum.reduceat(candidates, _find_run_starts(rows[start:end]), axis=1)
            level, column = np.nonzero(choices >= 0)
            selected = choices[level, column]
            matches[level, rows[selected]] = objects[selected]
            is_free[level, objects[selected]] = self.ground_truth.crowd[objects[selected]]
        return matches


# Predictions, objects, each pair's intersection area, and the areas of the two.
_Block = tuple[Indices, Indices, Floats, Floats, Floats]


def _find_box_pairs(ground_truth: Instances, predicted: Instances) -> Iterator[_Block]:
    """A prediction that lies half inside an object has its centre there, so try only those."""
    # Complex numbers sort by their real part first: here by image, then from left to right.
    centres = predicted.image + 0.5j * (predicted.boxes[:, 0] + predicted.boxes[:, 2])
    order = np.argsort(centres, kind="stable")
    sides = ground_truth.image[:, None] + 1j * (
        ground_truth.boxes[:, ::2] + [-_ROUNDING_MARGIN, _ROUNDING_MARGIN]
    )
    first, last = np.searchsorted(centres[order], sides).T
    counts = last - first
    starts = _find_run_starts(counts.cumsum() // _PAIRS_PER_BLOCK).tolist()
    for start, end in pairwise([*starts, len(ground_truth)]):
        count = counts[start:end]
        objects = np.repeat(np.arange(start, end), count)
        offsets = np.repeat(first[start:end] - count.cumsum() + count, count)
        rows = order[np.arange(len(objects)) + offsets]
        intersection = compute_box_intersections(
            predicted.boxes.take(rows, 0), ground_truth.boxes.take(objects, 0)
        )
        yield rows, objects, intersection, predicted.box_area[rows], ground_truth.box_area[objects]


def _find_mask_pairs(
    ground_truths: Sequence[Detections],
    predictions: Sequence[Detections],
    ground_truth: Instances,
    predicted: Instances,
) -> Iterator[_Block]:
    """Also sets the predictions' areas to those of their masks."""
    first_row = first_object = 0
    for objects_in_image, predictions_in_image in zip(ground_truths, predictions, strict=True):
        masks, object_masks = to_rle_masks(predictions_in_image), to_rle_masks(objects_in_image)
        if objects_in_image.regions is None:
            object_masks = _rasterize_boxes(objects_in_image)
        area, object_area = compute_mask_areas(masks), compute_mask_areas(object_masks)
        predicted.area[first_row : first_row + len(area)] = area
        crowd = ground_truth.crowd[first_object : first_object + len(object_area)]
        # Masks of very different sizes cannot reach the lowest threshold.
        is_possible = (object_area >= MIN_IOU * area[:, None]) & (
            crowd | (area[:, None] >= MIN_IOU * object_area)
        )
        intersection = compute_mask_intersections(masks, object_masks, is_possible)
        rows, objects = np.nonzero(intersection)
        areas = intersection[rows, objects], area[rows], object_area[objects]
        yield rows + first_row, objects + first_object, *areas
        first_row, first_object = first_row + len(masks), first_object + len(object_masks)


def _rasterize_boxes(objects: Detections) -> list[Rle]:
    width, height = objects.image_size
    corners = objects.boxes.clip(0, max(width, height))[:, [0, 1, 2, 1, 2, 3, 0, 3]]
    return [Polygons(height, width, [row]).to_rle() for row in corners.astype(np.float64)]


def _find_run_starts(values: Indices) -> Indices:
    """Where each run of equal values begins."""
    return np.flatnonzero(np.diff(values, prepend=values[:1] - 1))


def _rank_within_groups(groups: Indices) -> Indices:
    """For each entry, the number of earlier entries in its group."""
    order = np.argsort(groups, kind="stable")
    starts = _find_run_starts(groups[order])
    ranks = np.empty_like(order)
    ranks[order] = np.arange(len(order)) - np.repeat(starts, np.diff(starts, append=len(order)))
    return ranks
