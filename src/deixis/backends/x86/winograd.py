"""3×3 convolution with 16 products for each 2×2 outputs, not 36 (Lavin and Gray, 2016)."""

import math
from collections.abc import Callable, Sequence
from dataclasses import replace

import torch
from torch import Tensor

from deixis.backends.arena import allocate
from deixis.backends.x86.activations import ACTIVATIONS
from deixis.backends.x86.dsl import LANES, Matrix, Value, load, loop, store, where
from deixis.backends.x86.gemm import X86Weight, pack
from deixis.backends.x86.jit import ROW_INDICES, KernelCall, Rows, kernel
from deixis.backends.x86.lazy import LazyTensor, linear

_TILE_ELEMENTS = 16
_FILTER_TRANSFORM = ((1, 0, 0), (0.5, 0.5, 0.5), (0.5, -0.5, 0.5), (0, 0, 1))
_BIAS_ELEMENT = 5  # the element that all four outputs add once


def supports_winograd(weight: Tensor, geometry: object, compute_dtype: torch.dtype) -> bool:
    outputs, inputs, *sides = weight.shape
    is_dense_3x3 = sides == [3, 3] and geometry == ([1, 1], [1, 1], [1, 1], 1)
    return is_dense_3x3 and compute_dtype.is_floating_point and not (outputs % 64 or inputs % 64)


def pack_winograd(weight: Tensor, bias: Tensor | None, compute_dtype: torch.dtype) -> X86Weight:
    outputs, inputs, _, _ = weight.shape
    transform = weight.new_tensor(_FILTER_TRANSFORM)
    transformed = torch.kron(transform, transform) @ weight.reshape(-1, 9).T  # [16, N·C]
    biases = torch.zeros(_TILE_ELEMENTS, outputs)
    biases[_BIAS_ELEMENT] = 0 if bias is None else bias
    packed = pack(transformed.view(-1, inputs), biases.flatten(), compute_dtype, compute_dtype)
    return replace(packed, shape=weight.shape, groups=_TILE_ELEMENTS)


def convolve(x: Tensor, weights: X86Weight, activation: str, residual: Tensor | None) -> Tensor:
    """[B, H, W, C] -> [B, H, W, N]. A GEMM row is one tile of 2×2 outputs."""
    x, (batch, height, width, inputs) = x.contiguous(), x.shape
    if inputs != weights.shape[1]:
        raise ValueError(f"expected {weights.shape[1]} input channels, got {inputs}")
    out = allocate((batch, height, width, weights.shape[0]), weights.dtype)
    if residual is not None:
        residual = residual.to(out.dtype).expand_as(out).contiguous()
    count = batch * math.ceil(height / 2) * math.ceil(width / 2)
    zeros, discarded = (
        x.new_zeros(inputs),
        out.new_zeros(weights.shape[0]),
    )  # pixels outside the map

    def transform_input(*rows: Rows) -> KernelCall:
        return _transform_input(*rows, ROW_INDICES, x, zeros, height, width, dtype=x.dtype)

    def transform_output(_: Rows, *rows: Rows) -> KernelCall:
        sizes = (out, residual, discarded, height, width)
        return _transform_output(*rows, ROW_INDICES, *sizes, dtype=out.dtype, activation=activation)

    transformed = LazyTensor(
        (count, _TILE_ELEMENTS * inputs), weights.compute_dtype, create_call=transform_input
    )
    linear(transformed, weights, "none", None, torch.float32).apply(
        transform_output, 1, out.dtype
    ).materialize()
    return out


def _create_address_function(
    tile: Value, height: Value, width: Value, offsets: Sequence[int]
) -> Callable[[Value, Value, Value], list[Value]]:
    """Maps a base address, pixel size and padding address to a tile's addresses."""
    columns, tile_rows = (width + 1) // 2, (height + 1) // 2
    image, top, left = (
        tile // columns // tile_rows,
        tile // columns % tile_rows * 2,
        tile % columns * 2,
    )

    def get_addresses(start: Value, size: Value, outside: Value) -> list[Value]:
        addresses = []
        for y, x in ((top + dy, left + dx) for dy in offsets for dx in offsets):
            address = start + ((image * height + y) * width + x) * size
            is_outside = (y < 0) | (x < 0) | (y > height - 1) | (x > width - 1)
            addresses.append(where(is_outside, outside, address))
        return addresses

    return get_addresses


def _transform_2d(transform: Callable[..., list[Value]], tile_values: list[Value]) -> list[Value]:
    """Apply `transform` to the columns of 4×4 values, and then to the rows."""
    columns = [transform(*tile_values[x::4]) for x in range(4)]
    return [value for row in zip(*columns, strict=True) for value in transform(*row)]


@kernel
def _transform_input(
    count: Value,
    out: Matrix,
    tiles: Matrix,
    x: Value,
    zeros: Value,
    height: Value,
    width: Value,
    *,
    dtype: torch.dtype,
) -> None:
    channels = out.width // _TILE_ELEMENTS
    for row in loop(count):
        get_inputs = _create_address_function(tiles.get_address(row), height, width, range(-1, 3))
        pixels = get_inputs(x, channels * dtype.itemsize, zeros)
        for channel in loop(channels, LANES):
            tile_values = [load(address + channel * dtype.itemsize, dtype) for address in pixels]
            transformed = _transform_2d(
                lambda a, b, c, d: [a - c, b + c, c - b, b - d], tile_values
            )
            for element, value in enumerate(transformed):
                out.store(row, channels * element + channel, value)


@kernel
def _transform_output(
    count: Value,
    products: Matrix,
    tiles: Matrix,
    out: Value,
    residual: Value | None,
    discarded: Value,
    height: Value,
    width: Value,
    *,
    dtype: torch.dtype,
    activation: str,
) -> None:
    channels = products.width // _TILE_ELEMENTS
    for row in loop(count):
        get_outputs = _create_address_function(tiles.get_address(row), height, width, range(2))
        targets, others = (
            get_outputs(x, channels * dtype.itemsize, discarded)
            for x in (out, out if residual is None else residual)
        )
        for channel in loop(channels, LANES):
            tile_values = [
                products.load(row, channels * element + channel)
                for element in range(_TILE_ELEMENTS)
            ]
            sums = _transform_2d(lambda a, b, c, d: [a + b + c, b - c - d], tile_values)
            offset = channel * dtype.itemsize
            for y, target, other in zip(sums, targets, others, strict=True):
                y = y if residual is None else y + load(other + offset, dtype)
                store(target + offset, ACTIVATIONS[activation](y), dtype)
