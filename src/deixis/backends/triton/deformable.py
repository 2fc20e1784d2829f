# mypy: disable-error-code="no-untyped-def"
"""Deformable sampling in Triton, forward and backward.

A program takes one head of a few neighbouring queries, which read much the same pixels. Its
tiles are [queries, points, channels]. The levels' sizes arrive as floats, on which Triton does
not specialise, so one compiled kernel serves every image and nothing is copied to the device.
"""

from collections.abc import Sequence
from typing import Any

import torch
import triton
import triton.language as tl
from torch import Tensor

from deixis.backends.triton_launch import (
    ceil_div,
    next_power_of_two,
    record_variant,
    register_operator,
)
from deixis.core.shapes import Shape

_FORWARD_TILE, _BACKWARD_TILE = 2048, 512  # elements
_WARPS = 4


@triton.jit
def _locate_tile(queries, H: tl.constexpr, P: tl.constexpr, BQ: tl.constexpr, BP: tl.constexpr):
    """This program's image and head, its rows among all queries, and its points."""
    per_image = tl.cdiv(queries, BQ)
    head, block = tl.program_id(0) % H, tl.program_id(0) // H
    image = (block // per_image).to(tl.int64)
    query = block % per_image * BQ + tl.arange(0, BQ)[:, None, None]
    point = tl.arange(0, BP)[None, :, None]
    # Extra lanes repeat the last query or point, so that loads need no mask.
    row = image * queries + tl.minimum(query, queries - 1)
    return image, head, row, query < queries, point if P == BP else point % P, point < P


@triton.jit
def _compute_softmax_terms(logits, is_point, L: tl.constexpr, P: tl.constexpr):
    """The largest of each query's logits, and the reciprocal of its softmax denominator."""
    row_max = tl.load(logits).to(tl.float32)
    for level in tl.static_range(1, L):
        row_max = tl.maximum(row_max, tl.load(logits + level * P).to(tl.float32))
    row_max = tl.max(row_max, 1, keep_dims=True)
    total = tl.exp(tl.load(logits).to(tl.float32) - row_max)
    for level in tl.static_range(1, L):
        total += tl.exp(tl.load(logits + level * P).to(tl.float32) - row_max)
    return row_max, 1 / tl.sum(tl.where(is_point, total, 0.0), 1, keep_dims=True)


@triton.jit
def _locate_on_axis(reference, offset, size):
    """The pixel before a point, how far past it the point is, and whether it and the next exist."""
    position = tl.load(reference) + tl.load(offset).to(tl.float32) * tl.load(reference + 2)
    position = position * size - 0.5
    position = tl.where((position >= -1) & (position < size), position, -2.0)  # NaN too
    low = tl.floor(position)
    return low.to(tl.int32), position - low, low >= 0, (low >= -1) & (low < size - 1)


@triton.jit(do_not_specialize=["queries", "tokens"])
def _forward(
    values, reference_points, offsets, logits, out, heights, widths,
    queries, tokens, offsets_row, logits_row,
    H: tl.constexpr, L: tl.constexpr, P: tl.constexpr, D: tl.constexpr,
    BQ: tl.constexpr, BP: tl.constexpr, BD: tl.constexpr,
):  # fmt: skip
    image, head, row, is_query, point, is_point = _locate_tile(queries, H, P, BQ, BP)
    channel = tl.arange(0, BD)[None, None, :]
    is_channel = channel < D
    offsets, logits = offsets + row * offsets_row, logits + row * logits_row
    first = head * (L * P) + point
    row_max, scale = _compute_softmax_terms(logits + first, is_point, L, P)
    values += (image * tokens * H + head) * D
    total = tl.zeros((BQ, BP, BD), tl.float32)
    for level in tl.static_range(L):
        reference, k = reference_points + (row * L + level) * 4, first + level * P
        x, right, has_left, has_right = _locate_on_axis(reference, offsets + 2 * k, widths[level])
        y, lower, has_upper, has_lower = _locate_on_axis(
            reference + 1, offsets + 2 * k + 1, heights[level]
        )
        probability = tl.where(is_point, tl.exp(tl.load(logits + k).to(tl.float32) - row_max), 0.0)
        width = tl.cast(widths[level], tl.int32)
        corner = values + ((y * width + x) * (H * D) + channel)
        for dy in tl.static_range(2):
            for dx in tl.static_range(2):
                valid_mask = (has_lower if dy else has_upper) & (has_right if dx else has_left)
                weight = probability * (lower if dy else 1 - lower) * (right if dx else 1 - right)
                pixel = corner + (dy * width + dx) * (H * D)
                total += weight * tl.load(pixel, valid_mask & is_channel, 0.0).to(tl.float32)
        values += tl.cast(heights[level], tl.int32) * width * (H * D)
    total = tl.sum(total, 1, keep_dims=True) * scale
    tl.store(out + (row * H + head) * D + channel, total, is_query & is_channel)


@triton.jit(do_not_specialize=["queries", "tokens"])
def _backward(
    gradient, values, reference_points, offsets, logits, d_values,
    d_references, d_offsets, d_logits, heights, widths, queries, tokens,
    NEEDS_REFERENCE_GRAD: tl.constexpr,
    H: tl.constexpr, L: tl.constexpr, P: tl.constexpr, D: tl.constexpr,
    BQ: tl.constexpr, BP: tl.constexpr, BD: tl.constexpr,
):  # fmt: skip
    image, head, row, is_query, point, is_point = _locate_tile(queries, H, P, BQ, BP)
    channel = tl.arange(0, BD)[None, None, :]
    is_real = is_query & is_point
    first = (row * H + head) * (L * P) + point
    row_max, scale = _compute_softmax_terms(logits + first, is_point, L, P)
    output_gradient = tl.load(gradient + (row * H + head) * D + channel, channel < D, 0.0).to(
        tl.float32
    )
    origin = (image * tokens * H + head) * D
    mean = tl.zeros((BQ, BP, 1), tl.float32)
    for level in tl.static_range(L):
        reference, k = reference_points + (row * L + level) * 4, first + level * P
        x, right, has_left, has_right = _locate_on_axis(reference, offsets + 2 * k, widths[level])
        y, lower, has_upper, has_lower = _locate_on_axis(
            reference + 1, offsets + 2 * k + 1, heights[level]
        )
        probability = tl.exp(tl.load(logits + k).to(tl.float32) - row_max) * scale
        width = tl.cast(widths[level], tl.int32)
        corner = origin + ((y * width + x) * (H * D) + channel)
        sampled = tl.zeros((BQ, BP, BD), tl.float32)
        by_x, by_y = sampled, sampled
        for dy in tl.static_range(2):
            for dx in tl.static_range(2):
                valid_mask = (has_lower if dy else has_upper) & (has_right if dx else has_left)
                valid_mask = valid_mask & is_real & (channel < D)
                x_weight, y_weight = right if dx else 1 - right, lower if dy else 1 - lower
                pixel = corner + (dy * width + dx) * (H * D)
                value = tl.load(values + pixel, valid_mask, 0.0).to(tl.float32)
                sampled += x_weight * y_weight * value
                by_x += (2 * dx - 1) * y_weight * value
                by_y += (2 * dy - 1) * x_weight * value
                part = probability * x_weight * y_weight * output_gradient
                tl.atomic_add(d_values + pixel, part, valid_mask, sem="relaxed")
        d_probability = tl.sum(sampled * output_gradient, 2, keep_dims=True)
        mean += probability * d_probability
        tl.store(d_logits + k, d_probability, is_real)
        for axis in tl.static_range(2):
            slope = tl.sum((by_y if axis else by_x) * output_gradient, 2, keep_dims=True)
            slope *= probability * (heights[level] if axis else widths[level])
            tl.store(d_offsets + 2 * k + axis, slope * tl.load(reference + 2 + axis), is_real)
            if NEEDS_REFERENCE_GRAD:
                target = d_references + ((row * H + head) * L + level) * 4 + axis
                by_unit = slope * tl.load(offsets + 2 * k + axis).to(tl.float32)
                tl.store(target, tl.sum(slope, 1, keep_dims=True), is_query)
                tl.store(target + 2, tl.sum(by_unit, 1, keep_dims=True), is_query)
        origin += tl.cast(heights[level], tl.int32) * width * (H * D)

    # The softmax's gradient needs the mean over all levels, so it is finished in a second pass.
    mean = tl.sum(mean, 1, keep_dims=True)
    tl.debug_barrier()
    for level in tl.static_range(L):
        k = first + level * P
        probability = tl.exp(tl.load(logits + k).to(tl.float32) - row_max) * scale
        d_logit = probability * (tl.load(d_logits + k, is_real, 0.0) - mean)
        tl.debug_barrier()  # several threads hold each value, and all must have read it
        tl.store(d_logits + k, d_logit, is_real)


def forward(
    values: Tensor,
    shapes: tuple[Shape, ...],
    reference_points: Tensor,
    offsets: Tensor,
    logits: Tensor,
) -> Tensor:
    sizes = [side for shape in shapes for side in shape]
    return deformable_forward(values, sizes, reference_points, offsets, logits)


def backward(
    gradient: Tensor,
    values: Tensor,
    shapes: tuple[Shape, ...],
    reference_points: Tensor,
    offsets: Tensor,
    logits: Tensor,
    needs_reference_grad: bool,
) -> tuple[Tensor, Tensor | None, Tensor, Tensor]:
    """The gradients of the four inputs. Those of `values` are summed in no fixed order."""
    sizes = [side for shape in shapes for side in shape]
    d_values, d_references, d_offsets, d_logits = deformable_backward(
        values, sizes, reference_points, offsets, logits, gradient, needs_reference_grad
    )
    return d_values, d_references.sum(2) if needs_reference_grad else None, d_offsets, d_logits


def _allocate_output(values: Tensor, sizes: Any, reference_points: Tensor, *_: Any) -> Tensor:
    return values.new_empty(*reference_points.shape[:2], values.shape[2] * values.shape[3])


def _allocate_gradients(
    values: Tensor, sizes: Any, reference_points: Tensor, offsets: Tensor, logits: Tensor, *_: Any
) -> tuple[Tensor, Tensor, Tensor, Tensor]:
    return (
        values.new_zeros(values.shape, dtype=torch.float32),
        reference_points.new_empty(*offsets.shape[:4], 4, dtype=torch.float32),  # for each head
        offsets.new_empty(offsets.shape),
        logits.new_empty(logits.shape, dtype=torch.float32),
    )


@register_operator(_allocate_output)
def deformable_forward(
    values: Tensor, sizes: Sequence[int], reference_points: Tensor, offsets: Tensor, logits: Tensor
) -> Tensor:
    result = _allocate_output(values, sizes, reference_points)
    rows = [x.flatten(2).flatten(0, 1) for x in (offsets, logits)]  # perhaps of a joint projection
    rows = [x if x.stride(1) == 1 else x.contiguous() for x in rows]
    tensors = (values.contiguous(), reference_points.float().contiguous(), *rows, result)
    _launch(_forward, _FORWARD_TILE, tensors, values, sizes, offsets, *(x.stride(0) for x in rows))
    return result


@register_operator(_allocate_gradients)
def deformable_backward(
    values: Tensor,
    sizes: Sequence[int],
    reference_points: Tensor,
    offsets: Tensor,
    logits: Tensor,
    gradient: Tensor,
    needs_reference_grad: bool,
) -> tuple[Tensor, Tensor, Tensor, Tensor]:
    results = _allocate_gradients(values, sizes, reference_points, offsets, logits)
    inputs = (x.contiguous() for x in (gradient, values, reference_points.float(), offsets, logits))
    tensors = (*inputs, *results)
    _launch(_backward, _BACKWARD_TILE, tensors, values, sizes, offsets, needs_reference_grad)
    return results


def _launch(
    kernel: Any,
    tile: int,
    tensors: tuple[Tensor, ...],
    values: Tensor,
    sizes: Sequence[int],
    offsets: Tensor,
    *options: int,
) -> None:
    batch, queries, heads, levels, points, _ = offsets.shape
    _, tokens, _, channels = values.shape
    point_block, channel_block = next_power_of_two(points), next_power_of_two(channels)
    query_block = max(1, tile // (point_block * channel_block))
    with torch.cuda.device_of(values):
        variant = kernel[(batch * ceil_div(queries, query_block) * heads,)](
            *tensors,
            *(tuple(map(float, sizes[axis::2])) for axis in (0, 1)),
            *(queries, tokens, *options, heads, levels, points, channels),
            *(query_block, point_block, channel_block),
            num_warps=_WARPS,
        )
        record_variant(variant)
