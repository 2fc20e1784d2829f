"""The kernels that run between GEMMs. Each treats every row on its own."""

from collections.abc import Callable
from functools import reduce
from operator import add

from deixis.backends.x86.activations import ACTIVATIONS
from deixis.backends.x86.dsl import (
    FLOAT,
    FLOATS,
    LANES,
    Matrix,
    Value,
    Variable,
    broadcast,
    call_intrinsic,
    load,
    load_raw,
    loop,
    mask_first_lanes,
    maximum,
    minimum,
    multiply_add,
    reduce_lanes,
    shuffle,
    store_raw,
)
from deixis.backends.x86.jit import kernel


@kernel
def add_rows(count: Value, out: Matrix, x: Matrix, other: Matrix | None) -> None:
    """`x + other`, or `x` converted to the dtype of `out`."""
    for row in loop(count):
        for column in loop(x.width, LANES):
            y = x.load(row, column)
            out.store(row, column, y if other is None else y + other.load(row, column))


@kernel
def activate_rows(count: Value, out: Matrix, x: Matrix, *, activation: str) -> None:
    for row in loop(count):
        for column in loop(x.width, LANES):
            out.store(row, column, ACTIVATIONS[activation](x.load(row, column)))


@kernel
def take_maximum(count: Value, out: Matrix, a: Matrix, b: Matrix, c: Matrix, d: Matrix) -> None:
    for row in loop(count):
        for column in loop(a.width, LANES):
            out.store(row, column, reduce(maximum, (x.load(row, column) for x in (a, b, c, d))))


@kernel
def copy_block_corner(
    count: Value, out: Matrix, row_indices: Matrix, pixels: Value, map_width: Value, offset: Value
) -> None:
    """Row i is the pixel `offset` after the top left one of the map's i-th 2×2 block."""
    source = Matrix(pixels, out.width * out.dtype.itemsize, out.width, out.dtype, True)
    for row in loop(count):
        left = row_indices.get_address(row) * 2
        pixel = left + left // map_width * map_width + offset
        for column in loop(out.width, LANES):
            out.store(row, column, source.load(pixel, column))


@kernel
def normalize_rows(
    count: Value, out: Matrix, x: Matrix, weight: Value, bias: Value, *, eps: float
) -> None:
    inverse_width = broadcast(1) / x.width.cast("sitofp", FLOAT)
    for row in loop(count):
        sums, squares = Variable(broadcast(0)), Variable(broadcast(0))
        for column in loop(x.width, LANES):
            sums.set(sums + x.load(row, column))
        mean = reduce_lanes(add, sums) * inverse_width
        for column in loop(x.width, LANES):
            deviation = x.load(row, column, fill=mean) - mean
            squares.set(multiply_add(deviation, deviation, squares))
        variance = multiply_add(reduce_lanes(add, squares), inverse_width, eps)
        scale = broadcast(1) / call_intrinsic("llvm.sqrt.v16f32", FLOATS, variance.raw)
        for column in loop(x.width, LANES):
            gain, shift = (
                load(address + column * 4, mask=x.get_mask(column)) for address in (weight, bias)
            )
            out.store(row, column, multiply_add((x.load(row, column) - mean) * scale, gain, shift))


@kernel
def compute_quantization_params(count: Value, params: Matrix, x: Matrix, *, max_level: int) -> None:
    """The minimum and scale of a quantization range that covers the row and zero."""
    for row in loop(count):
        lane_min, lane_max = Variable(broadcast(0)), Variable(broadcast(0))
        for column in loop(x.width, LANES):
            y = x.load(row, column)
            lane_min.set(minimum(y, lane_min))
            lane_max.set(maximum(y, lane_max))
        store_quantization_params(
            params.get_address(row),
            reduce_lanes(minimum, lane_min),
            reduce_lanes(maximum, lane_max),
            max_level,
        )


def store_quantization_params(address: Value, low: Value, high: Value, max_level: int) -> None:
    step = maximum((high - low) * (1 / max_level), 1e-20)
    store_raw(address, shuffle(low, step, [0, LANES] * (LANES // 2)), mask_first_lanes(2))


def create_quantizer(params: Value) -> Callable[[Value], Value]:
    """A function that quantizes with the parameters at address `params`. A store rounds."""
    low, step = (broadcast(load_raw(params + 4 * n, FLOAT)) for n in (0, 1))
    scale = broadcast(1) / step
    return lambda x: (x - low) * scale


@kernel
def quantize(count: Value, out: Matrix, x: Matrix, params: Matrix) -> None:
    for row in loop(count):
        quantize_vector = create_quantizer(params.get_address(row))
        for column in loop(x.width, LANES):
            out.store(row, column, quantize_vector(x.load(row, column)))
