"""The part of an image that the network sees for an object, and the way back to the image."""

import math
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from deixis.core.masks import Rle

_MAX_UNCROPPED_SIDE = 2048  # pixels; a mask cell then covers at most eight
_MIN_CROP_SIDE = 512
_CONTEXT_RATIO = 8  # a crop's side over its object's
_PANORAMA_RATIO = 2.5
_THIN_RATIO = 8  # a thin box's length over its thickness


class Crop(NamedTuple):
    left: int
    top: int
    right: int
    bottom: int

    @property
    def size(self) -> tuple[int, int]:
        return self.right - self.left, self.bottom - self.top


def select_crop(box: NDArray[np.floating], image_size: tuple[int, int]) -> Crop:
    """The whole image, unless a crop at least doubles the resolution of a small object's mask.

    Crops lie on a grid, so that nearby objects share one, whatever the other boxes are.
    """
    long_side, short_side = max(image_size), min(image_size)
    if long_side <= _MAX_UNCROPPED_SIDE:
        return Crop(0, 0, *image_size)
    extents = np.maximum(box[2:] - box[:2], 1)
    side = _round_side(_CONTEXT_RATIO * extents.max())
    if long_side > _PANORAMA_RATIO * short_side:  # the network stretches its input to a square
        side = min(side, _round_side(max(short_side, 2 * extents.max())))
    if 2 * side <= long_side:
        return _place_crop(box, (side, side), image_size)
    if extents.max() >= _THIN_RATIO * extents.min():
        return select_tight_crop(box, image_size)
    return Crop(0, 0, *image_size)


def select_tight_crop(box: NDArray[np.floating], image_size: tuple[int, int]) -> Crop:
    """For a long, thin object: its box and a margin, stretched by at most four to one."""
    whole = Crop(0, 0, *image_size)
    sides = (box[2:] - box[:2]) * 1.25
    width, height = np.ceil(np.maximum(sides, max(_MIN_CROP_SIDE, sides.max() / 4))).astype(int)
    crop = _place_crop(box, (int(width), int(height)), image_size)
    is_useful = 2 * math.prod(crop.size) <= math.prod(image_size)
    return crop if is_useful and max(image_size) > _MAX_UNCROPPED_SIDE else whole


def _round_side(side: float) -> int:
    return max(_MIN_CROP_SIDE, 1 << math.ceil(math.log2(side)))


def _place_crop(
    box: NDArray[np.floating], size: tuple[int, int], image_size: tuple[int, int]
) -> Crop:
    starts, ends = [], []
    for low, high, side, limit in zip(box[:2], box[2:], size, image_size, strict=True):
        centered, stride = float(low + high - side) / 2, side * 3 // 4
        start = round(centered / stride) * stride
        margin = min(low - start, start + side - high)
        start = start if margin >= side / 16 else round(centered)
        starts.append(max(0, min(start, limit - side)))
        ends.append(min(starts[-1] + side, limit))
    return Crop(*starts, *ends)


def upscale_to_rle(logits: NDArray[np.float32], crop: Crop, image_size: tuple[int, int]) -> Rle:
    """The pixels where `logits`, [h, w], resized bilinearly to `crop`, are positive.

    No full-size mask is computed. Each column of pixels is interpolated at the logits' rows, and
    its runs start and end where the line between two rows crosses zero.
    """
    (width, height), (image_width, image_height) = crop.size, image_size
    (row_count, column_count), is_positive = logits.shape, logits > 0
    rows, columns = (np.flatnonzero(is_positive.any(axis)) for axis in (1, 0))
    if not len(rows):
        return Rle.union([], image_height, image_width)
    source_x = ((np.arange(width) + 0.5) * (column_count / width) - 0.5).clip(0, column_count - 1)
    pixel_x = np.flatnonzero((source_x > columns[0] - 1) & (source_x < columns[-1] + 1))
    left = source_x[pixel_x].astype(np.intp)
    top = max(rows[0] - 1, 0)
    band = np.ascontiguousarray(logits[top : rows[-1] + 2].T)  # [w, rows near the mask]
    values, fraction = band[left], (source_x[pixel_x] - left).astype(np.float32)[:, None]
    values += (band[np.minimum(left + 1, column_count - 1)] - values) * fraction

    is_inside = values > 0
    x, y = np.divmod(
        np.flatnonzero(is_inside[:, 1:] != is_inside[:, :-1]), max(len(band[0]) - 1, 1)
    )
    above, below = values[x, y].astype(np.float64), values[x, y + 1]
    crossing = (top + y + above / (above - below) + 0.5) * (height / row_count) - 0.5
    pixel_y = np.where(above > 0, np.ceil(crossing), np.floor(crossing) + 1).clip(0, height)
    starts = (pixel_x + crop.left) * image_height + crop.top
    edges = [starts[x] + pixel_y.astype(np.int64), starts[is_inside[:, 0]]]
    edges.append(starts[is_inside[:, -1]] + height)
    return Rle.from_crossings(np.concatenate(edges), image_height, image_width)
