"""The matrix product, which serves linear layers and convolutions at every precision.

The hardware multiplies 32-bit dwords: one float32, two 16-bit numbers or four int8. A tile of
six rows and one to four vectors of columns stays in registers while those dwords stream past.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace

import torch
import torch.nn.functional as F
from torch import Tensor

from deixis.backends.x86 import has_avx512, supports
from deixis.backends.x86.activations import ACTIVATIONS
from deixis.backends.x86.dsl import (
    FLOAT,
    FLOATS,
    INT,
    LANES,
    VECTOR_BYTES,
    Matrix,
    Operand,
    PrefetchRanges,
    Value,
    Variable,
    broadcast,
    emit_if,
    emit_instruction,
    load,
    load_raw,
    loop,
    minimum,
    multiply_add,
)
from deixis.backends.x86.jit import kernel

TILE_ROWS = 6
# Integer GEMMs quantize their inputs to the range from zero to this value.
QUANTIZED_MAX = {torch.int8: 255, torch.int16: 8191}
QUANTIZED_DTYPES = {torch.int8: torch.uint8, torch.int16: torch.int16}
_MAX_INT16_TERMS = 1024
_DOT = {torch.bfloat16: "vdpbf16ps", torch.int8: "vpdpbusd", torch.int16: "vpdpwssd"}


@dataclass(frozen=True)
class X86Weight:
    """A layer's weights in the order that `multiply` reads them."""

    panels: Tensor  # [P, K dwords, columns]
    columns: Tensor  # [1 or 3, P·columns]: biases; for integers, also scales and sums of weights
    shape: torch.Size  # before packing: [N, C] or [N, C, kh, kw]
    compute_dtype: torch.dtype
    dtype: torch.dtype  # of the results
    groups: int = 1  # independent GEMMs, each on its own part of a row

    @property
    def bias(self) -> Tensor:
        return self.columns[0, : self.shape[0]]

    @property
    def vectors(self) -> int:
        return self.panels.shape[2] // LANES


def select_precise_dtype(terms: int, precision: torch.dtype) -> torch.dtype:
    """The compute dtype for sums of `terms` products that need more than `precision`.

    16-bit integers are as fast as bfloat16, and far more precise over short sums.
    """
    is_supported = precision != torch.float32 and terms <= _MAX_INT16_TERMS and supports(torch.int8)
    return torch.int16 if is_supported else torch.float32


def pack(
    weight: Tensor,
    bias: Tensor | None,
    compute_dtype: torch.dtype,
    dtype: torch.dtype,
    dilation: int = 1,
) -> X86Weight:
    """Integer weights are symmetric, with one scale for each output."""
    shape, outputs = weight.shape, len(weight)
    run_length = shape[1] * (
        shape[3] if weight.ndim == 4 and dilation == 1 else 1
    )  # adjacent inputs
    padding = -run_length % (4 // compute_dtype.itemsize)
    if padding and (compute_dtype not in QUANTIZED_MAX or run_length == shape[1]):
        compute_dtype, padding = torch.float32, 0
    columns = [torch.zeros(outputs) if bias is None else bias.float()]
    if compute_dtype in QUANTIZED_MAX:
        weight = weight.float()
        magnitudes = weight.flatten(1).abs()
        # The second bound keeps every sum within 32 bits, with a margin for rounding.
        largest, total = (
            torch.iinfo(compute_dtype).max,
            2**31 // QUANTIZED_MAX[compute_dtype] - magnitudes.shape[1],
        )
        scales = torch.maximum(magnitudes.amax(1) / largest, magnitudes.sum(1) / total).clamp(
            min=1e-30
        )
        weight = (weight / scales.view(-1, *[1] * (weight.ndim - 1))).round_()
        columns += [scales, weight.flatten(1).sum(1) * scales]
    runs = (
        weight.movedim(1, -1)
        .to(compute_dtype, memory_format=torch.contiguous_format)
        .reshape(-1, run_length)
    )
    runs = F.pad(runs, (0, padding)) if padding else runs
    dwords = runs.reshape(-1).view(torch.int32).view(outputs, -1)
    # Narrow panels load more for each product, so they must save some padding to be chosen.
    widths = range(_get_max_tile_vectors() * LANES, 0, -LANES)
    width = min(widths, key=lambda n: math.ceil(outputs / n) * (n + 4))
    if column_padding := -outputs % width:
        dwords = F.pad(dwords, (0, 0, 0, column_padding))
    panels = dwords.unflatten(0, (-1, width)).mT.contiguous()
    return X86Weight(
        panels, F.pad(torch.stack(columns), (0, column_padding)), shape, compute_dtype, dtype
    )


def _get_max_tile_vectors() -> int:
    """The widest tile that fits in the registers."""
    return 4 if has_avx512() else 1


def create_tile(vectors: int) -> list[list[Variable]]:
    return [[Variable(broadcast(0)) for _ in range(vectors)] for _ in range(TILE_ROWS)]


def accumulate(
    tile: list[list[Variable]],
    rows: Sequence[Value],
    panel: Value,
    dwords: Operand,
    compute_dtype: torch.dtype,
    spacing: int = 1,  # in dwords, along a row
) -> None:
    """Add the product of `rows` and `panel` to `tile`. Integer sums are bitcast to floats."""
    vectors = range(len(tile[0]))
    for first in vectors[:: _get_max_tile_vectors()]:
        for offset in loop(dwords * 4, 4):
            start = panel + offset * (len(vectors) * LANES)
            active_vectors = vectors[first : first + _get_max_tile_vectors()]
            weights = {index: load(start + index * VECTOR_BYTES) for index in active_vectors}
            for row, sums in zip(rows, tile, strict=True):
                x = broadcast(load_raw(row + offset * spacing, FLOAT))
                for index, weight in weights.items():
                    sums[index].set(_dot(x, weight, sums[index], compute_dtype))


def _dot(x: Value, weight: Value, total: Value, compute_dtype: torch.dtype) -> Value:
    if compute_dtype == torch.float32:
        return multiply_add(x, weight, total)
    return emit_instruction(
        f"{_DOT[compute_dtype]} $3, $2, $0", FLOATS, total, x, weight, accumulates=True
    )


@kernel
def multiply(
    count: Value,
    out: Matrix,
    x: Matrix,  # for a convolution, where each row's window begins in `source`
    quantization_params: Matrix | None,  # for integers: the minimum and scale of each row
    residual: Matrix | None,
    panels: Value,
    columns: Value,
    source: Value | None,
    taps: Value | None,  # where each run of a window's values begins, in bytes
    tap_count: Value,
    dwords: Value,  # in one run
    group_width: Value,  # columns that read the same part of x
    prefetch_ranges: PrefetchRanges,
    *,
    compute_dtype: torch.dtype,
    vectors: int,
    padded: bool,
    activation: str,
) -> None:
    """`out = activation(x @ weights.T + bias + residual)`."""
    out, residual = replace(out, has_tail=padded), residual and replace(residual, has_tail=padded)
    panel_width = vectors * LANES
    padded_columns = (out.width + (panel_width - 1)) // panel_width * panel_width
    prefetch_next = prefetch_ranges.split(
        padded_columns // panel_width * ((count - 1) // TILE_ROWS + 1)
    )
    for column in loop(out.width, panel_width):
        panel = panels + column * tap_count * dwords * 4
        group = column // group_width * dwords * 4
        for top in loop(count, TILE_ROWS):
            rows = [minimum(top + index, count - 1) for index in range(TILE_ROWS)]
            prefetch_next()
            tile = create_tile(vectors)
            if source is None or taps is None:
                accumulate(
                    tile, [x.get_address(row) + group for row in rows], panel, dwords, compute_dtype
                )
            else:
                windows = [source + load_raw(x.get_address(row), INT) for row in rows]
                for tap in loop(tap_count):
                    shift, part = load_raw(taps + tap * 8, INT), tap * dwords * (4 * panel_width)
                    accumulate(
                        tile,
                        [offset + shift for offset in windows],
                        panel + part,
                        dwords,
                        compute_dtype,
                    )

            for index, sums in enumerate(tile):
                row = top + index
                with emit_if(row < count):
                    row_params = (
                        [load_raw(quantization_params.get_address(row, n), FLOAT) for n in (0, 1)]
                        if quantization_params
                        else []
                    )
                    for offset, total in zip(range(0, panel_width, LANES), sums, strict=True):
                        y = _dequantize_and_add_bias(
                            total, row_params, columns + (column + offset) * 4, padded_columns * 4
                        )
                        if residual is not None:
                            y = y + residual.load(row, column + offset)
                        out.store(row, column + offset, ACTIVATIONS[activation](y))


def _dequantize_and_add_bias(
    total: Value, quantization_params: list[Value], columns: Value, stride: Value
) -> Value:
    if not quantization_params:
        return load(columns) + total
    (low, step), (bias, scale, weights) = (
        quantization_params,
        (load(columns + stride * n) for n in range(3)),
    )
    integer_sum = emit_instruction("vcvtdq2ps $1, $0", FLOATS, total)
    return multiply_add(integer_sum * scale, step, multiply_add(low, weights, bias))
