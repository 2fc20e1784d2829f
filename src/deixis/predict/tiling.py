"""A large image as overlapping tiles, and their detections as one result.

Two views show the same object if their boxes agree where both can see. A box that touches an
interior tile edge is truncated.
"""

import math
from collections.abc import Iterator, Sequence
from dataclasses import replace

import numpy as np

from deixis.core.detections import Detections
from deixis.core.masks import Region, Rle, convert_to_rle
from deixis.metrics.overlap import (
    MIN_IOU,
    Boxes,
    Flags,
    Indices,
    compute_box_intersections,
    compute_box_iou,
    compute_enclosing_box,
)
from deixis.predict.postprocessing.suppression import SAME_OBJECT

_EDGE_MARGIN = 0.01  # of a tile's side


def compute_tile_starts(length: int, side: int, overlap: float) -> list[int]:
    """Along one axis: the fewest tiles, evenly spread, that overlap by at least this fraction."""
    distance = max(0, length - side)
    count = math.ceil(distance / max(1, math.floor(side * (1 - overlap)))) + 1
    return np.linspace(0, distance, count).round().astype(int).tolist()


def compute_tiles(size: tuple[int, int], side: int, overlap: float) -> Indices:
    """[T, 4]: x1, y1, x2, y2. There are none if one would contain the full image."""
    xs, ys = (compute_tile_starts(length, side, overlap) for length in size)
    starts = np.stack(np.meshgrid(xs, ys), axis=-1).reshape(-1, 2)
    tiles = np.concatenate([starts, np.minimum(starts + side, size)], axis=1)
    return tiles if len(tiles) > 1 else tiles[:0]


def merge_views(results: Sequence[Detections], tiles: Indices) -> Detections:
    """`results` has a result for each tile, in tile coordinates, and last the full view's."""
    return _ViewMerger(results, tiles).merge_detections() if len(tiles) else results[-1]


class _ViewMerger:
    def __init__(self, results: Sequence[Detections], tiles: Indices) -> None:
        self.full_view, self.last = results[-1], len(tiles)
        self.view_boxes = np.concatenate([tiles, [[0, 0, *self.full_view.image_size]]])  # [V, 4]
        self.margin = _EDGE_MARGIN * (tiles[0, 2:] - tiles[0, :2]).max()
        self.view = np.repeat(np.arange(len(results)), [len(x) for x in results])  # [N]
        offsets = np.tile(self.view_boxes[self.view, :2], 2)
        self.boxes = np.concatenate([x.boxes for x in results]) + offsets
        self.scores = np.concatenate([x.scores for x in results if x.scores is not None])
        self.label_ids = np.concatenate([x.label_ids for x in results])
        self.labels = [label for x in results for label in x.labels]
        self.regions = [region for x in results for region in x.regions or []]
        self.is_truncated = self._find_truncated_sides(
            self.boxes, self.view_boxes[self.view]
        )  # [N, 4]
        self.rows = np.split(np.arange(len(self.view)), np.cumsum([len(x) for x in results])[:-1])

    def merge_detections(self) -> Detections:
        for view in range(self.last):
            self.rows[view] = self._drop_redundant_rows(view)
        best, parts = [], []
        for rows in self._group_rows():
            if shape := self._select_shape_rows(rows):
                best.append(rows[self.scores[rows].argmax()])
                parts.append(shape)
        boxes = [compute_enclosing_box(self.boxes[rows]) for rows in parts]
        merged = replace(
            self.full_view,
            boxes=np.array(boxes, np.float32).reshape(-1, 4),
            labels=[self.labels[row] for row in best],
            label_ids=self.label_ids[best],
            scores=self.scores[best],
            regions=None
            if self.full_view.regions is None
            else [self._merge_masks(rows) for rows in parts],
        )
        return merged[np.argsort(-self.scores[best], kind="stable")]

    def _find_truncated_sides(self, boxes: Boxes, view_boxes: Indices) -> Flags:
        """[N, 4]: the sides at which a box reaches an interior edge of its view, or passes it."""
        distance = (boxes - view_boxes) * [1, 1, -1, -1]
        return (distance < self.margin) & (view_boxes != self.view_boxes[-1])

    def _find_overlapping_views(self, view: int) -> list[int]:
        overlaps = compute_box_intersections(self.view_boxes[view], self.view_boxes) > 0
        return [other for other in np.flatnonzero(overlaps).tolist() if other != view]

    def _drop_redundant_rows(self, view: int) -> Indices:
        """A tile's rows, except boxes that another tile contains with less truncation."""
        rows = self.rows[view]
        for other in self._find_overlapping_views(view)[:-1]:
            truncated_here, truncated_there = (
                self.is_truncated[rows],
                self._find_truncated_sides(self.boxes[rows], self.view_boxes[other]),
            )
            rows = rows[
                ~(
                    (truncated_there <= truncated_here).all(1)
                    & (truncated_there < truncated_here).any(1)
                    & self._is_inside_view(rows, other)
                )
            ]
        return rows

    def _is_inside_view(self, rows: Indices, view: int) -> Flags:
        return ((self.boxes[rows] - self.view_boxes[view]) * [1, 1, -1, -1] >= 0).all(1)

    def _iterate_matches(self) -> Iterator[tuple[float, int, int]]:
        """Pairs of rows that may be one object, each with a strength."""
        for view in range(self.last):
            for other in (x for x in self._find_overlapping_views(view) if x > view):
                rows, other_rows = self.rows[view], self.rows[other]
                pair = self.view_boxes[[view, other]]
                low, high = np.tile(pair[:, :2].max(0), 2), np.tile(pair[:, 2:].min(0), 2)
                iou = compute_box_iou(
                    self.boxes[rows].clip(low, high), self.boxes[other_rows].clip(low, high)
                )
                is_same_label = self.label_ids[rows, None] == self.label_ids[other_rows]
                a, b = np.nonzero(iou >= np.where(is_same_label, MIN_IOU, SAME_OBJECT))
                yield from zip(
                    (iou + is_same_label)[a, b].tolist(), rows[a], other_rows[b], strict=True
                )

    def _group_rows(self) -> list[Indices]:
        """Join the strongest pairs first. Two boxes of one view are never joined."""
        groups = {row: {self.view[row]: row} for rows in self.rows for row in rows.tolist()}
        for _, a, b in sorted(self._iterate_matches(), reverse=True):
            if groups[a].keys().isdisjoint(groups[b]):
                groups[a].update(groups[b])
                groups.update(dict.fromkeys(groups[b].values(), groups[a]))
        distinct = {id(group): group for group in groups.values()}
        return [np.array(sorted(group.values())) for group in distinct.values()]

    def _select_shape_rows(self, rows: Indices) -> list[int]:
        """The rows that together give an object's outline. Tiles see the finer detail."""
        tiled, full_view = rows[self.view[rows] < self.last], rows[self.view[rows] == self.last]
        if len(complete_rows := tiled[~self.is_truncated[tiled].any(1)]):
            return [complete_rows[self.scores[complete_rows].argmax()]]
        return full_view.tolist() or tiled.tolist()

    def _merge_masks(self, rows: list[int]) -> Rle:
        width, height = self.full_view.image_size
        translated = [self._translate_mask(self.regions[row], self.view[row]) for row in rows]
        return translated[0] if len(translated) == 1 else Rle.union(translated, height, width)

    def _translate_mask(self, region: Region, view: int) -> Rle:
        """A tile's mask in the whole image, without an array of that size."""
        if view == self.last:
            return convert_to_rle(region)
        (width, height), (left, top) = self.full_view.image_size, self.view_boxes[view, :2]
        x, y = np.nonzero(np.diff(region.decode().T, prepend=False, append=False))
        edges, edge_counts = np.unique((x + left) * height + y + top, return_counts=True)
        edges = edges[
            (edge_counts == 1) & (edges < width * height)
        ]  # a run may continue in the next column
        counts = np.diff(edges, prepend=0, append=width * height)
        return Rle(height, width, counts.astype(np.uint32))
