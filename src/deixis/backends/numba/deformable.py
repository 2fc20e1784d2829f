"""Deformable sampling in one pass on the CPU: softmax, corner weights and the sum.

The kernels release the GIL and run on plain threads, so concurrent calls and forks are safe.
No two threads write to one address, so results do not depend on the thread count.
"""

import math
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from functools import cache
from itertools import product
from typing import Any

import numba
import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from deixis.backends.arena import allocate
from deixis.backends.numba.cache import compile_cached
from deixis.backends.numba.simd import weighted_sum, weighted_sum_backward
from deixis.core.shapes import Shape

_QUERIES_PER_TASK = 1024
_MIN_BACKWARD_TASKS = 4  # a small batch splits each image's queries to reach this
f32, i32 = np.float32, np.int32
_inline = numba.njit(inline="always")


def forward(
    values: Tensor,
    shapes: tuple[Shape, ...],
    reference_points: Tensor,
    offsets: Tensor,
    logits: Tensor,
) -> Tensor:
    batch, queries, heads, levels, points, _ = offsets.shape
    channels, dtype = values.shape[3], _get_storage_dtype(values)
    result = allocate((batch, queries, heads * channels), dtype)
    source, sizes = _to_array(values.to(dtype).flatten(1)), np.array(shapes, dtype=i32)
    rows = [*_to_row_arrays(reference_points, offsets, logits), _to_array(result)]
    kernel = _build_forward_kernel(heads, levels, points, channels)

    def run_task(image: int, part: int) -> None:
        span = np.s_[image, part * _QUERIES_PER_TASK : (part + 1) * _QUERIES_PER_TASK]
        kernel(source[image], sizes, *(x[span] for x in rows))

    _run_all(run_task, batch, math.ceil(queries / _QUERIES_PER_TASK))
    return result.to(values.dtype)


def backward(
    gradient: Tensor,  # of the result, [B, Q, H·D]
    values: Tensor,
    shapes: tuple[Shape, ...],
    reference_points: Tensor,
    offsets: Tensor,
    logits: Tensor,
    needs_reference_grad: bool,
) -> tuple[Tensor, Tensor | None, Tensor, Tensor]:
    """The gradients of values, reference points, offsets and logits."""
    batch, queries, heads, levels, points, _ = offsets.shape
    dtype = _get_storage_dtype(values)
    parts = max(1, min(_MIN_BACKWARD_TASKS // batch, queries // _QUERIES_PER_TASK))
    length = math.ceil(queries / parts)
    d_values = allocate((parts, *values.shape), torch.float32)
    d_references, d_offsets, d_logits = (
        allocate(x.shape, torch.float32) for x in (reference_points, offsets, logits)
    )
    source, sizes = _to_array(values.to(dtype).flatten(1)), np.array(shapes, dtype=i32)
    targets = _to_array(d_values.flatten(2))
    rows = _to_row_arrays(reference_points, offsets, logits, d_references, d_offsets, d_logits)
    rows.append(_to_array(gradient.to(dtype)))
    kernel = _build_backward_kernel(heads, levels, points, values.shape[3])

    def run_task(image: int, part: int) -> None:
        span = np.s_[image, part * length : (part + 1) * length]
        kernel(
            source[image],
            targets[part, image],
            sizes,
            needs_reference_grad,
            *(x[span] for x in rows),
        )

    _run_all(run_task, batch, parts)
    for rest in d_values[1:]:
        d_values[0] += rest
    return d_values[0], d_references if needs_reference_grad else None, d_offsets, d_logits


def _run_all(run_task: Callable[[int, int], None], images: int, parts: int) -> None:
    tasks = list(product(range(images), range(parts)))
    threads, pending = min(torch.get_num_threads(), len(tasks)), iter(tasks)

    def run_worker(_: int) -> None:
        for task in pending:
            run_task(*task)

    if threads <= 1:
        return run_worker(0)
    with ThreadPoolExecutor(threads - 1) as pool:
        others = pool.map(run_worker, range(1, threads))
        run_worker(0)
        list(others)


def _get_storage_dtype(values: Tensor) -> torch.dtype:
    return torch.bfloat16 if values.dtype == torch.bfloat16 else torch.float32


def _to_row_arrays(*tensors: Tensor) -> list[NDArray[Any]]:
    return [_to_array(x.float().flatten(2)) for x in tensors]


def _to_array(x: Tensor) -> NDArray[Any]:
    x = x.detach().contiguous()
    return (x.view(torch.uint16) if x.dtype == torch.bfloat16 else x).numpy()


@_inline
def _exp(x: Any) -> Any:
    """exp(x) for x <= 0, to float32 precision. Unlike the C library's, it vectorizes."""
    x = (x if x > f32(-80) else f32(-80)) * f32(1.4426950408889634)
    exponent = np.floor(x + f32(0.5))
    r = (x - exponent) * f32(0.6931471805599453)
    series = f32(1 / 24) + r * (f32(1 / 120) + r * f32(1 / 720))
    series = f32(1) + r * (f32(1) + r * (f32(1 / 2) + r * (f32(1 / 6) + r * series)))
    return series * i32((i32(exponent) + 127) << 23).view(f32)


@_inline
def _find_neighbors(position: Any, size: Any) -> Any:
    """The two pixels around `position` along one axis, and their weights: zero outside."""
    position = position * size - f32(0.5)
    position = position if position > f32(-1) else f32(-1)  # NaN goes here too
    position = position if position < size else size
    low = np.floor(position)
    fraction, last = position - low, size - f32(1)
    low_weight = f32(1) - fraction if (low >= f32(0)) & (low <= last) else f32(0)
    high_weight = fraction if low < last else f32(0)
    low, high = min(max(low, f32(0)), last), min(low + f32(1), last)
    return i32(low), i32(high), low_weight, high_weight


@_inline
def _compute_slopes(position: Any, size: Any) -> Any:
    """The derivatives of the two weights of `_find_neighbors` with respect to `position`."""
    position = position * size - f32(0.5)
    low = -size if (position >= f32(0)) & (position < size) else f32(0)
    high = size if (position >= f32(-1)) & (position < size - f32(1)) else f32(0)
    return low, high


@_inline
def _describe_levels(sizes: Any, heads: int, levels: int, points: int, channels: int) -> Any:
    """For each of a query's points: its map's height and width, and where that map starts."""
    count = heads * levels * points
    heights, widths, origins = np.empty(count, f32), np.empty(count, f32), np.empty(count, i32)
    for head in range(heads):
        origin = head * channels
        for level in range(levels):
            for point in range(points):
                k = (head * levels + level) * points + point
                heights[k], widths[k], origins[k] = sizes[level, 0], sizes[level, 1], origin
            origin += sizes[level, 0] * sizes[level, 1] * heads * channels
    return heights, widths, origins


@_inline
def _softmax(logits: Any, query: int, heads: int, per_head: int, probabilities: Any) -> None:
    for head in range(heads):
        first = head * per_head
        row_max = logits[query, first]
        for k in range(first, first + per_head):
            row_max = max(row_max, logits[query, k])
        for k in range(first, first + per_head):
            probabilities[k] = logits[query, k] - row_max
    for k in range(heads * per_head):
        probabilities[k] = _exp(probabilities[k])
    for head in range(heads):
        first = head * per_head
        row_sum = f32(0)
        for k in range(first, first + per_head):
            row_sum += probabilities[k]
        scale = f32(1) / row_sum
        for k in range(first, first + per_head):
            probabilities[k] *= scale


@_inline
def _compute_sampling_points(
    reference_points: Any,
    offsets: Any,
    query: int,
    heads: int,
    levels: int,
    points: int,
    xs: Any,
    ys: Any,
) -> None:
    for level in range(levels):
        x, y = reference_points[query, 4 * level], reference_points[query, 4 * level + 1]
        unit_x, unit_y = (
            reference_points[query, 4 * level + 2],
            reference_points[query, 4 * level + 3],
        )
        for head in range(heads):
            for point in range(points):
                k = (head * levels + level) * points + point
                xs[k] = x + offsets[query, 2 * k] * unit_x
                ys[k] = y + offsets[query, 2 * k + 1] * unit_y


@_inline
def _compute_corners(
    xs: Any,
    ys: Any,
    probabilities: Any,
    maps: Any,
    count: int,
    stride: int,
    starts: Any,
    weights: Any,
) -> None:
    """Where the four pixels around each point start, and their weights in the sum."""
    heights, widths, origins = maps
    for k in range(count):
        left, right, left_weight, right_weight = _find_neighbors(xs[k], widths[k])
        top, bottom, top_weight, bottom_weight = _find_neighbors(ys[k], heights[k])
        top, bottom = top * i32(widths[k]), bottom * i32(widths[k])
        top_weight, bottom_weight = top_weight * probabilities[k], bottom_weight * probabilities[k]
        starts[4 * k] = origins[k] + (top + left) * stride
        starts[4 * k + 1] = origins[k] + (top + right) * stride
        starts[4 * k + 2] = origins[k] + (bottom + left) * stride
        starts[4 * k + 3] = origins[k] + (bottom + right) * stride
        weights[4 * k] = top_weight * left_weight
        weights[4 * k + 1] = top_weight * right_weight
        weights[4 * k + 2] = bottom_weight * left_weight
        weights[4 * k + 3] = bottom_weight * right_weight


@cache
def _build_forward_kernel(
    heads: int, levels: int, points: int, channels: int
) -> Callable[..., None]:
    """Compile for these sizes, so that every loop has a constant length."""
    per_head, stride = levels * points, heads * channels
    count = heads * per_head

    @compile_cached
    def kernel(
        values: Any, sizes: Any, reference_points: Any, offsets: Any, logits: Any, out: Any
    ) -> None:
        maps = _describe_levels(sizes, heads, levels, points, channels)
        xs, ys, probabilities = np.empty(count, f32), np.empty(count, f32), np.empty(count, f32)
        starts, weights = np.empty(4 * count, i32), np.empty(4 * count, f32)
        for query in range(len(out)):
            _softmax(logits, query, heads, per_head, probabilities)
            _compute_sampling_points(
                reference_points, offsets, query, heads, levels, points, xs, ys
            )
            _compute_corners(xs, ys, probabilities, maps, count, stride, starts, weights)
            for head in range(heads):
                offset = query * stride + head * channels
                weighted_sum(  # type: ignore[call-arg]  # Numba supplies the context
                    values,
                    starts,
                    weights,
                    4 * per_head * head,
                    4 * per_head,
                    out,
                    offset,
                    channels,
                )

    return kernel


@cache
def _build_backward_kernel(
    heads: int, levels: int, points: int, channels: int
) -> Callable[..., None]:
    per_head, stride = levels * points, heads * channels
    count = heads * per_head

    @compile_cached
    def kernel(
        values: Any,
        d_values: Any,
        sizes: Any,
        needs_reference_grad: bool,
        reference_points: Any,
        offsets: Any,
        logits: Any,
        d_references: Any,
        d_offsets: Any,
        d_logits: Any,
        gradient: Any,
    ) -> None:
        maps = _describe_levels(sizes, heads, levels, points, channels)
        heights, widths, _ = maps
        xs, ys, probabilities = np.empty(count, f32), np.empty(count, f32), np.empty(count, f32)
        d_xs, d_ys, d_probabilities = (
            np.empty(count, f32),
            np.empty(count, f32),
            np.empty(count, f32),
        )
        starts, weights = np.empty(4 * count, i32), np.empty(4 * count, f32)
        dots = np.empty(4 * count, f32)  # of each corner's values with the gradient
        d_values[:] = 0
        for query in range(len(gradient)):
            _softmax(logits, query, heads, per_head, probabilities)
            _compute_sampling_points(
                reference_points, offsets, query, heads, levels, points, xs, ys
            )
            _compute_corners(xs, ys, probabilities, maps, count, stride, starts, weights)
            for head in range(heads):
                first, length = 4 * per_head * head, 4 * per_head
                offset = query * stride + head * channels
                weighted_sum_backward(  # type: ignore[call-arg]
                    values,
                    starts,
                    weights,
                    first,
                    length,
                    gradient,
                    offset,
                    channels,
                    d_values,
                    dots,
                )

            for k in range(count):
                _, _, left, right = _find_neighbors(xs[k], widths[k])
                _, _, top, bottom = _find_neighbors(ys[k], heights[k])
                d_left, d_right = _compute_slopes(xs[k], widths[k])
                d_top, d_bottom = _compute_slopes(ys[k], heights[k])
                a, b, c, d = dots[4 * k], dots[4 * k + 1], dots[4 * k + 2], dots[4 * k + 3]
                upper, lower = left * a + right * b, left * c + right * d
                d_horizontal = top * (d_left * a + d_right * b) + bottom * (
                    d_left * c + d_right * d
                )
                d_probabilities[k] = top * upper + bottom * lower
                d_xs[k] = probabilities[k] * d_horizontal
                d_ys[k] = probabilities[k] * (d_top * upper + d_bottom * lower)

            for head in range(heads):
                mean = f32(0)
                for k in range(head * per_head, (head + 1) * per_head):
                    mean += probabilities[k] * d_probabilities[k]
                for k in range(head * per_head, (head + 1) * per_head):
                    d_logits[query, k] = probabilities[k] * (d_probabilities[k] - mean)

            for level in range(levels):
                unit_x, unit_y = (
                    reference_points[query, 4 * level + 2],
                    reference_points[query, 4 * level + 3],
                )
                d_x = d_y = d_unit_x = d_unit_y = f32(0)
                for head in range(heads):
                    for point in range(points):
                        k = (head * levels + level) * points + point
                        d_offsets[query, 2 * k] = d_xs[k] * unit_x
                        d_offsets[query, 2 * k + 1] = d_ys[k] * unit_y
                        if needs_reference_grad:
                            d_x, d_y = d_x + d_xs[k], d_y + d_ys[k]
                            d_unit_x += d_xs[k] * offsets[query, 2 * k]
                            d_unit_y += d_ys[k] * offsets[query, 2 * k + 1]
                d_references[query, 4 * level], d_references[query, 4 * level + 1] = d_x, d_y
                d_references[query, 4 * level + 2], d_references[query, 4 * level + 3] = (
                    d_unit_x,
                    d_unit_y,
                )

    return kernel
