"""Masks, stored compactly."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from itertools import pairwise
from typing import Any, Protocol, Self

import numpy as np
from numpy.typing import NDArray

_SUBPIXELS = 5  # COCO rasterizes polygons on a grid this much finer than the image
_BATCH_SIZE = 128  # masks; amortizes NumPy's call overhead and fits in the CPU cache
_MAX_COUNT_LENGTH = 13  # characters


class Region(Protocol):
    """The pixels of one object, in any compact form."""

    def decode(self) -> NDArray[np.bool_]:
        """The mask, [H, W]."""
        ...


@dataclass(frozen=True, eq=False, slots=True)
class Rle:
    """COCO's run lengths: column by column, starting with a run of background."""

    height: int
    width: int
    counts: NDArray[np.uint32]

    @classmethod
    def encode(cls, mask: NDArray[np.bool_]) -> Self:
        pixels = mask.ravel(order="F")
        changes = np.flatnonzero(np.diff(pixels, prepend=False))
        counts = np.diff(changes, prepend=0, append=pixels.size)
        return cls(mask.shape[0], mask.shape[1], counts.astype(np.uint32))

    def decode(self) -> NDArray[np.bool_]:
        inside = np.arange(len(self.counts)) % 2 == 1
        return np.repeat(inside, self.counts).reshape(self.width, self.height).T

    @property
    def area(self) -> int:
        return int(self.counts[1::2].sum())

    @property
    def box(self) -> tuple[int, int, int, int]:
        """The tight x1, y1, x2, y2; zeros for an empty mask."""
        x1, y1, x2, y2 = compute_mask_boxes([self])[0].tolist()
        return x1, y1, x2, y2

    @classmethod
    def from_coco(cls, value: Mapping[str, Any]) -> Self:
        """Read `{"size": [H, W], "counts": ...}`, compressed or not. Raises ValueError."""
        return cls.from_coco_batch([value])[0]

    @classmethod
    def from_coco_batch(cls, values: Sequence[Mapping[str, Any]]) -> list[Self]:
        masks = []
        for batch in _split_batches(values):
            raw_counts = [value["counts"] for value in batch]
            decompressed = iter(
                _decompress_counts([x for x in raw_counts if isinstance(x, str | bytes)])
            )
            for value, x in zip(batch, raw_counts, strict=True):
                height, width = (int(side) for side in value["size"])
                counts = next(decompressed) if isinstance(x, str | bytes) else np.array(x, np.int64)
                is_valid_size = (
                    min(height, width) > 0 and height * width < 2**32 and counts.ndim == 1
                )
                if not is_valid_size or counts.sum() != height * width or counts.min() < 0:
                    raise ValueError(f"its run lengths do not add up to a {width}×{height} mask")
                masks.append(cls(height, width, counts.astype(np.uint32)))
        return masks

    def to_coco(self, compressed: bool = True) -> dict[str, Any]:
        counts = _compress_counts(self.counts) if compressed else self.counts.tolist()
        return {"size": [self.height, self.width], "counts": counts}

    @classmethod
    def union(cls, masks: Sequence["Rle"], height: int, width: int) -> Self:
        runs = np.concatenate([np.empty((2, 0), np.int64), *(m._get_runs() for m in masks)], axis=1)
        starts, ends = np.sort(runs, axis=1)
        gap = starts[1:] > ends[:-1]
        edges = np.concatenate([starts[:1], starts[1:][gap], ends[:-1][gap], ends[-1:]])
        return cls._from_edges(np.sort(edges), height, width)

    @classmethod
    def from_crossings(cls, offsets: NDArray[np.int64], height: int, width: int) -> Self:
        """Create a mask that toggles at each column-major pixel offset in `offsets`."""
        edges, crossing_counts = np.unique(offsets, return_counts=True)
        return cls._from_edges(edges[crossing_counts % 2 == 1], height, width)

    @classmethod
    def _from_edges(cls, edges: NDArray[np.int64], height: int, width: int) -> Self:
        counts = np.diff(np.concatenate([[0], edges[edges < height * width], [height * width]]))
        return cls(height, width, counts.astype(np.uint32))

    def _get_runs(self) -> NDArray[np.int64]:
        """[2, R]: where each run of the object starts and ends."""
        runs = np.cumsum(self.counts[: len(self.counts) // 2 * 2], dtype=np.int64).reshape(-1, 2)
        return runs[runs[:, 0] < runs[:, 1]].T


@dataclass(frozen=True, eq=False, slots=True)
class Polygons:
    """The union of closed polygons, rasterized to the same pixels as in pycocotools."""

    height: int
    width: int
    parts: Sequence[NDArray[np.float64]]  # each x1, y1, x2, y2, ...

    def decode(self) -> NDArray[np.bool_]:
        return self.to_rle().decode()

    def to_rle(self) -> Rle:
        filled = [_rasterize_polygon(part, self.height, self.width) for part in self.parts]
        return filled[0] if len(filled) == 1 else Rle.union(filled, self.height, self.width)


def convert_to_rle(region: Region) -> Rle:
    """Convert any region to RLE, without decoding it where possible."""
    if isinstance(region, Rle):
        return region
    return region.to_rle() if isinstance(region, Polygons) else Rle.encode(region.decode())


def compute_mask_boxes(masks: Sequence[Rle]) -> NDArray[np.int64]:
    """[N, 4]: each mask's x1, y1, x2, y2; zeros for an empty one."""
    boxes = np.zeros((len(masks), 4), np.int64)
    for batch, out in zip(_split_batches(masks), _split_batches(boxes), strict=True):
        pairs = [mask.counts[: len(mask.counts) // 2 * 2] for mask in batch]
        edges = [np.add.accumulate(counts, dtype=np.uint32) for counts in pairs]
        starts, ends = np.concatenate(edges).reshape(-1, 2).T
        mask_indices = np.repeat(np.arange(len(batch)), [len(counts) // 2 for counts in pairs])
        if not (is_non_empty := starts < ends).all():
            starts, ends, mask_indices = (
                starts[is_non_empty],
                ends[is_non_empty],
                mask_indices[is_non_empty],
            )
        heights = np.array([mask.height for mask in batch], np.uint32)[mask_indices]
        left, top = np.divmod(starts, heights)
        bottom = top + (ends - starts)
        top[bottom > heights] = 0  # a run that passes into the next column touches both edges
        first = np.flatnonzero(np.diff(mask_indices, prepend=-1))
        x2 = (np.maximum.reduceat(ends, first) - 1) // heights[first] + 1
        y2 = np.minimum(np.maximum.reduceat(bottom, first), heights[first])
        out[mask_indices[first]] = np.stack(
            [left[first], np.minimum.reduceat(top, first), x2, y2], 1
        )
    return boxes


def _split_batches(items: Any) -> list[Any]:
    return [items[start : start + _BATCH_SIZE] for start in range(0, len(items), _BATCH_SIZE)]


def _rasterize_polygon(polygon: NDArray[np.float64], height: int, width: int) -> Rle:
    """Each crossing of the polygon with a pixel column's center starts or ends a run."""
    x, y = _trace_edges((polygon.reshape(-1, 2) * _SUBPIXELS + 0.5).astype(np.int64))
    moved = np.flatnonzero(x[1:] != x[:-1])
    column, offset = np.divmod(x[moved + 1] - (x[moved + 1] > x[moved]), _SUBPIXELS)
    row = np.ceil(((np.minimum(y[moved], y[moved + 1]) + 0.5) / _SUBPIXELS - 0.5).clip(0, height))
    crosses = (offset == _SUBPIXELS // 2) & (column >= 0) & (column < width)
    return Rle.from_crossings((column * height + row.astype(np.int64))[crosses], height, width)


def _trace_edges(start: NDArray[np.int64]) -> tuple[NDArray[np.int64], NDArray[np.int64]]:
    """Return every grid point on the edges of a polygon, in order."""
    end = np.concatenate([start[1:], start[:1]])
    extent = np.abs(end - start)
    steep = extent[:, 0] < extent[:, 1]
    # Each edge is stepped along its major axis, starting from its lower end on that axis.
    start, end = (np.where(steep[:, None], points[:, ::-1], points) for points in (start, end))
    backwards = start[:, 0] > end[:, 0]
    low, high = np.where(backwards[:, None], end, start), np.where(backwards[:, None], start, end)
    length = high[:, 0] - low[:, 0]
    slope = (high[:, 1] - low[:, 1]) / np.maximum(length, 1)
    edge = np.repeat(np.arange(len(start)), length + 1)
    step = np.arange(len(edge)) - (np.cumsum(length + 1) - length - 1)[edge]
    step = np.where(backwards[edge], length[edge] - step, step)
    major = low[edge, 0] + step
    minor = (low[edge, 1] + slope[edge] * step + 0.5).astype(np.int64)
    return np.where(steep[edge], minor, major), np.where(steep[edge], major, minor)


# In COCO's strings, each count after the third is the difference from the one two before it,
# written five bits a character, lowest first, with a sixth bit that says more follow.


def _decompress_counts(texts: Sequence[str | bytes]) -> list[NDArray[np.int64]]:
    raws = [text.encode() if isinstance(text, str) else text for text in texts]
    if not raws:
        return []
    codes = np.frombuffer(b"".join(raws), np.uint8) - np.uint8(48)
    ends = np.cumsum([len(raw) for raw in raws])
    if not all(raws) or codes.max() > 63 or codes[ends - 1].max() > 31:
        raise ValueError("its counts are not a COCO run-length string")
    last = np.flatnonzero(codes < 32)
    counts = (codes[last] ^ 16).astype(np.int64) - 16  # the top bit is the sign
    longer = np.flatnonzero(codes[last - 1] > 31)
    for back in range(1, _MAX_COUNT_LENGTH):
        counts[longer] = counts[longer] << 5 | codes[last[longer] - back] & 31
        longer = longer[codes[last[longer] - back - 1] > 31]
        if not len(longer):
            break
    edges = [0, *np.searchsorted(last, ends).tolist()]
    counts_by_mask = [counts[start:end] for start, end in pairwise(edges)]
    for mask_counts in counts_by_mask:
        for chain in (mask_counts[1::2], mask_counts[2::2]):
            np.add.accumulate(chain, out=chain)
    return counts_by_mask


def _compress_counts(counts: NDArray[np.uint32]) -> str:
    values = counts.astype(np.int64)
    values[3:] -= counts[1:-2]
    shifted = values[:, None] >> np.arange(0, 35, 5)  # [N, 7]
    more = (shifted < -16) | (shifted > 15)
    used = np.concatenate([np.ones_like(more[:, :1]), more[:, :-1]], axis=1)
    return ((shifted & 31) + 32 * more + 48)[used].astype(np.uint8).tobytes().decode()
