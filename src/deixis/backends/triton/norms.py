# mypy: disable-error-code="no-untyped-def"
"""Layer norm over several short rows at a time, and group norm on channels-last maps."""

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

_TILE = 2048  # elements
_PARTS = 128  # of a map, whose moments are computed in parallel


@triton.jit
def normalize_rows(x, scale, shift, column, width, eps):
    """Layer norm of a float32 tile of whole rows. Columns past `width` come out as zero."""
    valid_mask = column < width
    x = tl.where(valid_mask, x, 0.0)
    x = tl.where(valid_mask, x - tl.sum(x, 1, keep_dims=True) / width, 0.0)
    x *= tl.rsqrt(tl.sum(x * x, 1, keep_dims=True) / width + eps)
    return x * tl.load(scale + column, valid_mask, 0.0) + tl.load(shift + column, valid_mask, 0.0)


@triton.jit(do_not_specialize=["rows"])
def _layer_norm(x, scale, shift, out, rows, width, eps, BM: tl.constexpr, BN: tl.constexpr):
    row = tl.program_id(0).to(tl.int64) * BM + tl.arange(0, BM)[:, None]
    column = tl.arange(0, BN)[None, :]
    offset, valid_mask = row * width + column, (row < rows) & (column < width)
    tile = tl.load(x + offset, valid_mask, 0.0).to(tl.float32)
    tl.store(out + offset, normalize_rows(tile, scale, shift, column, width, eps), valid_mask)


def _allocate_like(x: Tensor, dtype: torch.dtype, *_: Any) -> Tensor:
    return x.new_empty(x.shape, dtype=dtype)


@register_operator(_allocate_like)
def layer_norm(x: Tensor, dtype: torch.dtype, scale: Tensor, shift: Tensor, eps: float) -> Tensor:
    out, width = _allocate_like(x, dtype), x.shape[-1]
    rows, columns = x.numel() // width, next_power_of_two(width)
    block = max(1, _TILE // columns)
    variant = _layer_norm[(ceil_div(rows, block),)](
        x.contiguous(), scale, shift, out, rows, width, eps, block, columns
    )
    record_variant(variant)
    return out


@triton.jit(do_not_specialize=["rows", "step"])
def _compute_moments(
    x, moments, rows, step, width,
    GROUPS: tl.constexpr, SIZE: tl.constexpr, BM: tl.constexpr, BG: tl.constexpr, BS: tl.constexpr,
):  # fmt: skip
    """Of one part of one map: each group's sum and sum of squares, relative to its first value."""
    image, part = tl.program_id(0).to(tl.int64), tl.program_id(1)
    group, member = tl.arange(0, BG)[None, :, None], tl.arange(0, BS)[None, None, :]
    x += image * rows * width + group * SIZE
    first = tl.load(x, group < GROUPS, 0.0).to(tl.float32)
    sums = tl.zeros((BM, BG, BS), tl.float32)
    squares = sums
    for start in range(0, step, BM):
        row = part * step + start + tl.arange(0, BM)[:, None, None]
        valid_mask = (row < rows) & (group < GROUPS) & (member < SIZE)
        tile = tl.where(valid_mask, tl.load(x + row * width + member, valid_mask, 0.0) - first, 0.0)
        sums, squares = sums + tile, squares + tile * tile
    target = moments + (image * tl.num_programs(1) + part) * 2 * BG + tl.arange(0, BG)
    tl.store(target, tl.sum(tl.sum(sums, 2), 0))
    tl.store(target + BG, tl.sum(tl.sum(squares, 2), 0))


@triton.jit(do_not_specialize=["rows"])
def _group_norm(
    x, moments, scale, shift, out, rows, width, eps,
    SIZE: tl.constexpr, BM: tl.constexpr, BG: tl.constexpr, BN: tl.constexpr,
):  # fmt: skip
    per_image = tl.cdiv(rows, BM)
    image = (tl.program_id(0) // per_image).to(tl.int64)
    row = tl.program_id(0) % per_image * BM + tl.arange(0, BM)[:, None]
    column = tl.arange(0, BN)[None, :]
    channel = tl.minimum(column, width - 1)
    source, count = moments + image * 2 * BG + channel // SIZE, rows * SIZE
    mean = tl.load(source) / count
    variance = tl.maximum(tl.load(source + BG) / count - mean * mean, 0.0)
    mean += tl.load(x + image * rows * width + channel // SIZE * SIZE).to(tl.float32)
    offset, valid_mask = (image * rows + row) * width + column, (row < rows) & (column < width)
    factor = tl.rsqrt(variance + eps) * tl.load(scale + channel)
    tile = (tl.load(x + offset, valid_mask, 0.0) - mean) * factor + tl.load(shift + channel)
    tl.store(out + offset, tile, valid_mask)


@register_operator(lambda x, *_: _allocate_like(x, torch.float32))
def group_norm(x: Tensor, groups: int, scale: Tensor, shift: Tensor, eps: float) -> Tensor:
    """[B, h, w, C], to float32."""
    x, out, (batch, h, w, width) = x.contiguous(), _allocate_like(x, torch.float32), x.shape
    size, rows = width // groups, h * w
    group_block, member_block, columns = map(next_power_of_two, (groups, size, width))
    block = max(1, 2 * _TILE // (group_block * member_block))
    step = ceil_div(rows, _PARTS * block) * block
    moments = out.new_empty(batch, ceil_div(rows, step), 2, group_block)
    variant = _compute_moments[moments.shape[:2]](
        x, moments, rows, step, width, groups, size, block, group_block, member_block
    )
    record_variant(variant)
    variant = _group_norm[(batch * ceil_div(rows, block),)](
        x, moments.sum(1), scale, shift, out, rows, width, eps, size, block, group_block, columns
    )
    record_variant(variant)
    return out
