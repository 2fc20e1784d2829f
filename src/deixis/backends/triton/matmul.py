# mypy: disable-error-code="no-untyped-def"
"""Linear layers and convolutions, with fused prologues and epilogues."""

import math
from typing import Any

import torch
import triton
import triton.language as tl
from torch import Tensor

from deixis.backends.triton import tiles
from deixis.backends.triton.norms import normalize_rows
from deixis.backends.triton_launch import ceil_div, record_variant, register_operator


@triton.jit
def _apply_activation(x, ACTIVATION: tl.constexpr):
    if ACTIVATION == "relu":
        x = tl.maximum(x, 0.0, tl.PropagateNan.ALL)
    elif ACTIVATION == "gelu":
        x = 0.5 * x * (1 + tl.erf(x * 0.7071067811865476))
    elif ACTIVATION == "swish":
        x = x * tl.sigmoid(x)
    return x


@triton.jit
def _locate_tile(rows, columns, BM: tl.constexpr, BN: tl.constexpr):
    """This program's first row and column, and the offsets of its tile from that row.

    Neighboring programs read the same rows, which therefore stay in cache.
    """
    column_tiles = tl.cdiv(columns, BN)
    top, left = tl.program_id(0) // column_tiles * BM, tl.program_id(0) % column_tiles * BN
    row, column = tl.arange(0, BM)[:, None], left + tl.arange(0, BN)[None, :]
    return top, left, row * columns + column, (row < rows - top) & (column < columns)


@triton.jit
def _load_bias_and_residual(bias, residual, column, columns, start, offset, valid_mask):
    """Initializes the accumulator, so that the bias and residual need no extra registers."""
    y = tl.zeros(offset.shape, tl.float32) + tl.load(bias + column, column < columns, 0.0)
    if residual is not None:
        y += tl.load(residual + start + offset, valid_mask, 0.0)
    return y


@triton.jit(do_not_specialize=["rows", "position_rows"])
def _linear(
    x, position, weight, bias, residual, scale, shift, out,
    rows, columns, depth, position_rows, position_columns, eps,
    ACTIVATION: tl.constexpr, BM: tl.constexpr, BN: tl.constexpr, BK: tl.constexpr,
):  # fmt: skip
    top, left, offset, valid_mask = _locate_tile(rows, columns, BM, BN)
    row = tl.minimum(tl.arange(0, BM), rows - 1 - top)[:, None]  # extra lanes repeat the last row
    column, k = left + tl.arange(0, BN)[None, :], tl.arange(0, BK)
    x += top.to(tl.int64) * depth + (row * depth + k[None, :])
    weight += tl.minimum(column, columns - 1) * depth + k[:, None]
    position_depth = (left < position_columns).to(tl.int32) * depth
    if position is not None:
        position += ((top + row) % position_rows).to(tl.int64) * depth + k[None, :]
    origin = top.to(tl.int64) * columns
    y = _load_bias_and_residual(bias, residual, column, columns, origin, offset, valid_mask)
    for start in range(0, depth, BK):
        inside = k < depth - start
        a = tl.load(x + start, inside[None, :], 0.0)
        if position is not None:
            a += tl.load(position + start, k[None, :] < position_depth - start, 0.0)
        b = tl.load(weight + start, inside[:, None], 0.0)
        y = tl.dot(a.to(b.dtype), b, y)
    y = _apply_activation(y, ACTIVATION)
    if scale is not None:
        y = normalize_rows(y, scale, shift, column, columns, eps)
    tl.store(out + origin + offset, y, valid_mask)


def _allocate_linear_output(
    x: Tensor, weight: Tensor, bias: Tensor, dtype: torch.dtype, *_: Any
) -> Tensor:
    return x.new_empty(*x.shape[:-1], weight.shape[0], dtype=dtype)


@register_operator(_allocate_linear_output)
def linear(
    x: Tensor,
    weight: Tensor,
    bias: Tensor,
    dtype: torch.dtype,  # of the result
    activation: str,
    residual: Tensor | None,
    position: Tensor | None,  # added to x, for the first `position_columns` outputs alone
    position_columns: int,
    scale: Tensor | None,  # of a layer norm
    shift: Tensor | None,
    eps: float,
) -> Tensor:
    """`norm(activation((x + position) @ weight.T + bias + residual))`."""
    out, (columns, depth) = _allocate_linear_output(x, weight, bias, dtype), weight.shape
    rows, position_rows = x.numel() // depth, 1
    input_bytes = x.element_size() + (0 if position is None else position.element_size())
    tile = tiles.select_linear_tile(rows, columns, depth, input_bytes, scale is not None)
    if position is not None:
        position, position_rows = position.contiguous(), position.numel() // depth
        if position_columns < columns:  # no tile may cross `position_columns`
            tile = tile._replace(columns=math.gcd(tile.columns, position_columns))
    variant = _linear[(ceil_div(rows, tile.rows) * ceil_div(columns, tile.columns),)](
        *(x.contiguous(), position, weight, bias, _make_contiguous(residual), scale, shift, out),
        *(rows, columns, depth, position_rows, position_columns, eps, activation, *tile[:3]),
        **tile.options,
    )
    record_variant(variant)
    return out


@triton.jit(do_not_specialize=["rows"])
def _feed_forward(
    x, fc1, fc1_bias, fc2, fc2_bias, scale, shift, out, rows, eps,
    C: tl.constexpr, HIDDEN: tl.constexpr, ACTIVATION: tl.constexpr, NORM_FIRST: tl.constexpr,
    BM: tl.constexpr, BN: tl.constexpr, BK: tl.constexpr,
):  # fmt: skip
    """With the widths compiled in, most masks vanish, and the loop fits in its registers."""
    top, _, offset, valid_mask = _locate_tile(rows, C, BM, BN)
    x, out = x + top.to(tl.int64) * C, out + top.to(tl.int64) * C
    channel, k = tl.arange(0, BN), tl.arange(0, BK)
    column = channel[None, :]
    a = tl.load(x + offset, valid_mask, 0.0).to(tl.float32)
    y = a + tl.load(fc2_bias + column, column < C, 0.0)
    if NORM_FIRST:
        a = normalize_rows(a, scale, shift, column, C, eps)
    a = a.to(fc1.dtype.element_ty)
    fc1 += k[None, :] * C + channel[:, None]
    fc2 += column * HIDDEN + k[:, None]
    for start in range(0, HIDDEN, BK):
        inside = k < (HIDDEN - start if HIDDEN % BK else BK)
        b = tl.load(fc1 + start * C, inside[None, :] & (channel[:, None] < C), 0.0)
        hidden_activations = tl.dot(a, b) + tl.load(fc1_bias + start + k, inside, 0.0)[None, :]
        b = tl.load(fc2 + start, inside[:, None] & (column < C), 0.0)
        y = tl.dot(_apply_activation(hidden_activations, ACTIVATION).to(b.dtype), b, y)
    if not NORM_FIRST:
        y = normalize_rows(y, scale, shift, column, C, eps)
    tl.store(out + offset, y, valid_mask)


@register_operator(lambda x, *_: x.new_empty(x.shape))
def feed_forward(
    x: Tensor,
    fc1: Tensor,
    fc1_bias: Tensor,
    fc2: Tensor,
    fc2_bias: Tensor,
    scale: Tensor,
    shift: Tensor,
    eps: float,
    activation: str,
    norm_first: bool,
) -> Tensor:
    """Two layers with their residual and layer norm. The hidden activations stay in registers."""
    out, (hidden, width) = x.new_empty(x.shape), fc1.shape
    rows = x.numel() // width
    tile = tiles.select_feed_forward_tile(width)
    variant = _feed_forward[(ceil_div(rows, tile.rows),)](
        *(x.contiguous(), fc1, fc1_bias, fc2, fc2_bias, scale, shift, out),
        *(rows, eps, width, hidden, activation, norm_first, *tile[:3]),
        **tile.options,
    )
    record_variant(variant)
    return out


@triton.jit(do_not_specialize=["rows", "height", "out_height", "out_width", "stride", "padding"])
def _convolve(
    x, weight, bias, residual, out, rows, columns, channels, row_stride, span,
    height, out_height, out_width, stride, padding,
    SIDE: tl.constexpr, ACTIVATION: tl.constexpr,
    BM: tl.constexpr, BN: tl.constexpr, BK: tl.constexpr,
):  # fmt: skip
    """In a channels-last map, each row of a kernel's window is `span` contiguous elements."""
    first_row, first_column, offset, valid_mask = _locate_tile(rows, columns, BM, BN)
    column, k = first_column + tl.arange(0, BN)[None, :], tl.arange(0, BK)
    pixel = tl.minimum(first_row + tl.arange(0, BM), rows - 1)[:, None]
    image = (pixel // (out_height * out_width)).to(tl.int64)
    top = pixel // out_width % out_height * stride - padding
    left = (pixel % out_width * stride - padding) * channels
    x += (image * height + top) * row_stride + left + k[None, :]
    weight += tl.minimum(column, columns - 1) * SIDE * span + k[:, None]
    steps, origin = tl.cdiv(span, BK), first_row.to(tl.int64) * columns
    y = _load_bias_and_residual(bias, residual, column, columns, origin, offset, valid_mask)
    for step in range(SIDE * steps):
        dy, start = step // steps, step % steps * BK
        inside, x_offset = k < span - start, left + start + k[None, :]
        in_bounds = (
            (top + dy >= 0) & (top + dy < height) & (x_offset >= 0) & (x_offset < row_stride)
        )
        a = tl.load(x + dy * row_stride + start, in_bounds & inside[None, :], 0.0)
        b = tl.load(weight + dy * span + start, inside[:, None], 0.0)
        y = tl.dot(a.to(b.dtype), b, y)
    tl.store(out + origin + offset, _apply_activation(y, ACTIVATION), valid_mask)


def _allocate_conv_output(
    x: Tensor, weight: Tensor, bias: Tensor, dtype: torch.dtype, stride: int, padding: int, *_: Any
) -> Tensor:
    sides = ((side + 2 * padding - weight.shape[1]) // stride + 1 for side in x.shape[1:3])
    return x.new_empty(x.shape[0], *sides, weight.shape[0], dtype=dtype)


@register_operator(_allocate_conv_output)
def convolve(
    x: Tensor,  # [B, h, w, C]
    weight: Tensor,  # [K, side, side, C]
    bias: Tensor,
    dtype: torch.dtype,
    stride: int,
    padding: int,
    activation: str,
    residual: Tensor | None,
) -> Tensor:
    """`activation(convolution(x) + residual)`. Unlike cuDNN, it plans nothing for a new shape."""
    out = _allocate_conv_output(x, weight, bias, dtype, stride, padding)
    columns, side, _, channels = weight.shape
    rows, span = out.numel() // columns, side * channels
    tile = tiles.select_conv_tile(rows, columns, span, x.element_size())
    variant = _convolve[(ceil_div(rows, tile.rows) * ceil_div(columns, tile.columns),)](
        *(x.contiguous(), weight, bias, _make_contiguous(residual), out),
        *(rows, columns, channels, x.shape[2] * channels, span),
        *(x.shape[1], *out.shape[1:3], stride, padding, side, activation, *tile[:3]),
        **tile.options,
    )
    record_variant(variant)
    return out


def _make_contiguous(x: Tensor | None) -> Tensor | None:
    return None if x is None else x.contiguous()
