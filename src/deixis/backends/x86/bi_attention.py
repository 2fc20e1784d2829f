"""The two softmaxes of Grounding DINO's fusion: along each row of scores, and down each column."""

import math
from functools import partial
from operator import add

import torch
from torch import Tensor

from deixis.backends.arena import allocate
from deixis.backends.x86.activations import LOG2_E, MASK_VALUE, exp2
from deixis.backends.x86.dsl import (
    LANES,
    Matrix,
    Value,
    Variable,
    broadcast,
    emit_if,
    load,
    loop,
    mask_first_lanes,
    maximum,
    minimum,
    pack_dwords,
    prefetch,
    reduce_lanes,
    store_raw,
    where,
)
from deixis.backends.x86.gemm import TILE_ROWS, accumulate, create_tile
from deixis.backends.x86.jit import ROW_INDICES, Rows, kernel, run_pass
from deixis.backends.x86.lazy import LazyTensor

_SEGMENT = 2048  # rows; fixed, so that rounding does not depend on the number of threads
_PANEL = 4 * LANES
_ROWS_AHEAD = 24  # the hardware prefetcher misses column-wise reads


def softmax_per_head(scores: LazyTensor, heads: int, dtype: torch.dtype) -> LazyTensor:
    """Rows are [H·T]. The result is a softmax over each head's T."""
    probabilities = scores.apply(
        partial(_softmax_kernel, heads=heads), scores.shape[-1], torch.float32
    )
    return probabilities.to(dtype)


@kernel
def _softmax_kernel(count: Value, out: Matrix, scores: Matrix, *, heads: int) -> None:
    size = scores.width // heads
    for row in loop(count):
        sources, targets = (
            [x.get_address(row, size * n) for n in range(heads)] for x in (scores, out)
        )
        lane_maxima, exp_sums = ([Variable(broadcast(x)) for _ in sources] for x in (MASK_VALUE, 0))
        for offset in loop(size, LANES):
            mask = mask_first_lanes(size - offset)
            for source, lane_max in zip(sources, lane_maxima, strict=True):
                lane_max.set(
                    where(mask, maximum(load(source + offset * 4, mask=mask), lane_max), lane_max)
                )
        maxima = [reduce_lanes(maximum, lane_max) for lane_max in lane_maxima]
        for offset in loop(size, LANES):
            mask = mask_first_lanes(size - offset)
            for source, target, row_max, exp_sum in zip(
                sources, targets, maxima, exp_sums, strict=True
            ):
                probability = exp2((load(source + offset * 4, mask=mask) - row_max) * LOG2_E)
                exp_sum.set(where(mask, exp_sum + probability, exp_sum))
                store_raw(target + offset * 4, probability, mask)
        scales = [broadcast(1) / reduce_lanes(add, exp_sum) for exp_sum in exp_sums]
        for offset in loop(size, LANES):
            mask = mask_first_lanes(size - offset)
            for target, scale in zip(targets, scales, strict=True):
                store_raw(target + offset * 4, load(target + offset * 4, mask=mask) * scale, mask)


def pool_columns(scores: Tensor, x: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    """The parts of `scores.softmax(0).T @ x`, for float32 [N, J] and [N, C], in K segments of N.

    Each segment's highest scores, [K, J]; its sums of `exp(score - highest)`, [K, J]; and its sums
    of `x` with those weights, [K, J, C].
    """
    (rows, columns), width = scores.shape, x.shape[1]
    assert len(x) == rows and scores.dtype == torch.float32
    segments, groups = math.ceil(rows / _SEGMENT), math.ceil(columns / _PANEL)
    maxima, exp_sums = torch.empty(2, segments, columns)
    sums, threads = allocate((segments, columns, width), torch.float32), torch.get_num_threads()
    scratch = allocate((threads, 2 * _SEGMENT * _PANEL + LANES), torch.float32)
    call = _pool_kernel(
        *(Rows.from_tensor(scratch, per_thread=1), ROW_INDICES),
        *(maxima, exp_sums, sums, scores.contiguous(), x.contiguous(), rows, columns, width),
        dtype=x.dtype,
    )
    run_pass([call], segments * groups, 1, threads)
    return maxima, exp_sums, sums


@kernel
def _pool_kernel(
    _: Value,
    scratch: Matrix,
    task: Matrix,
    maxima: Value,
    exp_sums: Value,
    sums: Value,
    scores: Value,
    x: Value,
    rows: Value,
    columns: Value,
    width: Value,
    *,
    dtype: torch.dtype,
) -> None:
    """One segment and 64 columns. Probabilities are packed like weights, and read transposed."""
    index, groups = task.address, (columns + (_PANEL - 1)) // _PANEL
    segment, left = index // groups, index % groups * _PANEL
    top = segment * _SEGMENT
    count, per_dword = minimum(rows - top, _SEGMENT), 4 // dtype.itemsize
    probabilities, panel = scratch.address, scratch.address + (_SEGMENT * _PANEL + LANES) * 4
    score_block = Matrix(
        scores + (top * columns + left) * 4, columns * 4, columns - left, torch.float32, True
    )
    x_bytes = width * dtype.itemsize
    source = Matrix(x + top * x_bytes, x_bytes, width, dtype, True)
    parts, first = range(0, _PANEL, LANES), segment * columns + left

    lane_maxima, column_sums = (
        [Variable(broadcast(start)) for _ in parts] for start in (MASK_VALUE, 0)
    )
    for row in loop(count):
        for part, lane_max in zip(parts, lane_maxima, strict=True):
            prefetch(score_block.get_address(row + _ROWS_AHEAD, part))
            lane_max.set(maximum(score_block.load(row, part), lane_max))
    for row in loop(count, per_dword):
        for part, lane_max, exp_sum in zip(parts, lane_maxima, column_sums, strict=True):
            pair = []
            for n in range(per_dword):
                probability = exp2(
                    (score_block.load(minimum(row + n, count - 1), part) - lane_max) * LOG2_E
                )
                pair.append(where(row + n < count, probability, broadcast(0)))
                exp_sum.set(exp_sum + pair[-1])
            store_raw(probabilities + row * (_PANEL * dtype.itemsize) + part * 4, pack_dwords(pair))
    for part, lane_max, exp_sum in zip(parts, lane_maxima, column_sums, strict=True):
        store_raw(maxima + (first + part) * 4, lane_max, score_block.get_mask(part))
        store_raw(exp_sums + (first + part) * 4, exp_sum, score_block.get_mask(part))

    target = Matrix(sums + first * width * 4, width * 4, width, torch.float32, True)
    for channel in loop(width, _PANEL):
        for row in loop(count, per_dword):
            for part in parts:
                prefetch(
                    source.get_address(
                        row + _ROWS_AHEAD + part // LANES % per_dword, channel + part
                    )
                )
                pair = [
                    source.load(minimum(row + n, count - 1), channel + part)
                    for n in range(per_dword)
                ]
                store_raw(panel + row * (_PANEL * dtype.itemsize) + part * 4, pack_dwords(pair))
        last = minimum(score_block.width, _PANEL)
        for column in loop(last, TILE_ROWS):
            tile, dwords = create_tile(len(parts)), (count + (per_dword - 1)) // per_dword
            starts = [probabilities + (column + n) * 4 for n in range(TILE_ROWS)]
            accumulate(tile, starts, panel, dwords, dtype, spacing=_PANEL)
            for n, results in enumerate(tile):
                with emit_if(column + n < last):
                    for part, result in zip(parts, results, strict=True):
                        target.store(column + n, channel + part, result)
