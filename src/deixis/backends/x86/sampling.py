"""Deformable sampling as a kernel between GEMMs, so that offsets never leave the cache."""

from collections.abc import Sequence
from functools import reduce
from itertools import accumulate
from operator import add

import torch
from torch import Tensor

from deixis.backends.x86.activations import LOG2_E, MASK_VALUE, exp2
from deixis.backends.x86.dsl import (
    DWORD,
    DWORDS,
    FLOAT,
    FLOATS,
    INT,
    LANES,
    VECTOR_BYTES,
    Matrix,
    Value,
    Variable,
    allocate_stack,
    broadcast,
    call_intrinsic,
    load,
    load_raw,
    loop,
    mask_first_lanes,
    maximum,
    minimum,
    multiply_add,
    prefetch,
    reduce_lanes,
    shuffle,
    store_raw,
    where,
)
from deixis.backends.x86.jit import KernelCall, Rows, kernel
from deixis.backends.x86.lazy import LazyTensor

_CORNERS = 4
_HEADS_AHEAD = 2  # scattered reads mostly miss the cache, so they are prefetched


def supports_sizes(levels: int, channels: int, tokens: int, width: int) -> bool:
    return 4 * levels <= 2 * LANES and channels in (16, 32, 48, 64) and tokens * width < 2**31


def sample(
    values: Tensor,  # [B, N, H, D]
    shapes: Sequence[tuple[int, int]],
    reference_points: LazyTensor,  # [B, Q, L·4]
    offsets: LazyTensor,  # [B, Q, H·L·P·2]
    logits: LazyTensor,  # [B, Q, H·L·P]
) -> LazyTensor:
    """As `deixis.backends.deformable.sample`."""
    batch, tokens, heads, channels = values.shape
    *first_indices, total = accumulate((h * w for h, w in shapes), initial=0)
    levels, points = len(shapes), logits.shape[2] // (heads * len(shapes))
    widths = (reference_points.shape[2], offsets.shape[2], logits.shape[2])
    count = heads * levels * points
    if (total, batch, widths) != (tokens, logits.shape[0], (4 * levels, 2 * count, count)):
        raise ValueError(f"values of shape {list(values.shape)} do not match levels {shapes}")
    assert supports_sizes(levels, channels, tokens, heads * channels)
    values = values.contiguous()
    # Each level's height, width and first token.
    table = torch.zeros(3, LANES, dtype=torch.int32)
    table[:, :levels] = torch.tensor([*zip(*shapes, strict=True), first_indices])
    images = torch.arange(batch)[:, None, None] * (values[0].numel() * values.itemsize)

    def create_call(*rows: Rows) -> KernelCall:
        sizes = {"heads": heads, "levels": levels, "points": points, "channels": channels}
        return _sample_kernel(*rows, values, table, dtype=values.dtype, **sizes)

    rows = logits.shape[:2]
    image_offsets = LazyTensor.from_tensor(images).expand((*rows, 1))
    others = (offsets, reference_points.expand((*rows, 4 * levels)), image_offsets)
    return logits.apply(create_call, heads * channels, values.dtype, *others)


@kernel
def _sample_kernel(
    count: Value,
    out: Matrix,
    logits: Matrix,
    offsets: Matrix,
    reference_points: Matrix,
    images: Matrix,  # where the values of a row's image begin
    values: Value,
    table: Value,
    *,
    dtype: torch.dtype,
    heads: int,
    levels: int,
    points: int,
    channels: int,
) -> None:
    samples = levels * points  # of one head
    first_indices = range(0, samples, LANES)
    lane_levels = [[min(k + n, samples - 1) // points for n in range(LANES)] for k in first_indices]
    by_level = [load_raw(table + n * VECTOR_BYTES, DWORDS) for n in range(3)]
    plane = len(first_indices) * VECTOR_BYTES  # one corner of one head
    starts, weights = (allocate_stack(heads * _CORNERS * plane) for _ in range(2))

    def load_partial(x: Matrix, row: Value, column: Value | int, lanes: int) -> Value:
        return load(
            x.get_address(row, column), x.dtype, None if lanes >= LANES else mask_first_lanes(lanes)
        )

    def get_pixel_address(image: Value, offset_bytes: Value) -> Value:
        return image + load_raw(starts + offset_bytes, DWORD).cast("zext", INT) * dtype.itemsize

    for row in loop(count):
        reference = [load_partial(reference_points, row, n, 4 * levels - n) for n in (0, LANES)]
        for head in loop(heads):
            scores = [
                load_partial(logits, row, head * samples + k, samples - k) for k in first_indices
            ]
            probabilities = _softmax(scores, samples)
            for first, probability, level_indices in zip(
                first_indices, probabilities, lane_levels, strict=True
            ):
                column, rest = (head * samples + first) * 2, (samples - first) * 2
                pairs = [load_partial(offsets, row, column + n, rest - n) for n in (0, LANES)]
                height, width, origin = (shuffle(x, x, level_indices) for x in by_level)
                sides = []
                for axis, size in enumerate((width, height)):
                    offset = shuffle(pairs[0], pairs[1], range(axis, 2 * LANES, 2))
                    centre, unit = (
                        shuffle(
                            reference[0],
                            reference[1],
                            [4 * level + axis + n for level in level_indices],
                        )
                        for n in (0, 2)
                    )
                    sides.append(_find_neighbors(multiply_add(offset, unit, centre), size))
                corners = [(x, y) for y in sides[1] for x in sides[0]]
                for corner, ((x, x_weight), (y, y_weight)) in enumerate(corners):
                    offset_bytes = (head * _CORNERS + corner) * plane + first * 4
                    token = origin + y * width + x
                    store_raw(
                        starts + offset_bytes,
                        (token * heads + head.cast("trunc", DWORD)) * channels,
                    )
                    store_raw(weights + offset_bytes, probability * y_weight * x_weight)

        image, parts = values + load_raw(images.get_address(row), INT), range(0, channels, LANES)
        for head in loop(heads):
            sums = [[Variable(broadcast(0)) for _ in parts] for _ in range(2)]  # two accumulators
            prefetch_head = minimum(head + _HEADS_AHEAD, heads - 1)
            for index in loop(samples):
                for corner, totals in enumerate(sums * 2):
                    offset_bytes, next_offset_bytes = (
                        (x * _CORNERS + corner) * plane + index * 4 for x in (head, prefetch_head)
                    )
                    for cache_line in range(0, channels * dtype.itemsize, VECTOR_BYTES):
                        prefetch(get_pixel_address(image, next_offset_bytes) + cache_line)
                    pixel, weight = (
                        get_pixel_address(image, offset_bytes),
                        load_raw(weights + offset_bytes, FLOAT),
                    )
                    for part, total in zip(parts, totals, strict=True):
                        value = load(pixel + part * dtype.itemsize, dtype)
                        total.set(multiply_add(value, weight, total))
            for part, a, b in zip(parts, *sums, strict=True):
                out.store(row, head * channels + part, a + b)


def _softmax(scores: list[Value], count: int) -> list[Value]:
    scores[-1] = where(mask_first_lanes((count - 1) % LANES + 1), scores[-1], MASK_VALUE)
    row_max = reduce_lanes(maximum, reduce(maximum, scores))
    probabilities = [exp2((x - row_max) * LOG2_E) for x in scores]
    total = reduce_lanes(add, reduce(add, probabilities))
    return [x / total for x in probabilities]


def _find_neighbors(position: Value, size: Value) -> list[tuple[Value, Value]]:
    """The two pixels around `position` along one axis, and their weights: zero outside."""
    size = size.cast("sitofp", FLOATS)
    position = multiply_add(position, size, -0.5)
    position = minimum(where(position > -1, position, -1), size)  # NaN goes to -1
    low = call_intrinsic("llvm.floor.v16f32", FLOATS, position.raw)
    neighbors = []
    for pixel, weight in ((low, low + 1 - position), (low + 1, position - low)):
        inside = where(pixel > -1, where(pixel < size, weight, 0), 0)
        neighbors.append((minimum(maximum(pixel, 0), size - 1).cast("fptosi", DWORDS), inside))
    return neighbors
