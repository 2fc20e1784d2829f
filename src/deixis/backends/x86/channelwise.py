"""Per-channel operations on [B, H, W, C]: depthwise convolution, moments and scaling."""

import math
from dataclasses import replace

import torch
from torch import Tensor

from deixis.backends.arena import allocate
from deixis.backends.x86 import has_avx512
from deixis.backends.x86.activations import ACTIVATIONS
from deixis.backends.x86.dsl import (
    LANES,
    Matrix,
    Value,
    broadcast,
    load,
    loop,
    minimum,
    multiply_add,
    store,
    where,
)
from deixis.backends.x86.gemm import X86Weight
from deixis.backends.x86.jit import ROW_INDICES, KernelCall, Rows, kernel
from deixis.backends.x86.lazy import LazyTensor, run_balanced

_UNROLLED_PIXELS = 4


def pack_depthwise(weight: Tensor, bias: Tensor | None, dtype: torch.dtype) -> X86Weight:
    """A depthwise convolution's weights, [C, 1, k, k]. Its sums are float32 at any precision."""
    biases = torch.zeros(len(weight)) if bias is None else bias.float()
    taps = weight.float().flatten(1).T.contiguous()
    return X86Weight(taps[None], biases[None], weight.shape, torch.float32, dtype, len(weight))


def convolve(
    x: Tensor, weights: X86Weight, stride: int, top: int, left: int, activation: str
) -> Tensor:
    """A depthwise convolution. The bottom and right are padded to `ceil(size / stride)` outputs."""
    x, (batch, height, width, channels), kernel_size = x.contiguous(), x.shape, weights.shape[2]
    if channels != weights.groups:
        raise ValueError(
            f"input shape {list(x.shape)} does not match weights {list(weights.shape)}"
        )
    output_height, columns = (math.ceil(n / stride) for n in (height, width))
    out = allocate((batch, output_height, columns, channels), weights.dtype)
    call = _depthwise_kernel(
        *(Rows.from_tensor(out.flatten(2)), ROW_INDICES, x, x.new_zeros(channels)),
        *(weights.panels, weights.columns, height, width, channels, top, left),
        dtype=x.dtype,
        kernel_size=kernel_size,
        stride=stride,
        has_tail=channels % LANES > 0,
        activation=activation,
    )
    run_balanced([call], batch * output_height, torch.get_num_threads())
    return out


@kernel
def _depthwise_kernel(
    count: Value,
    out: Matrix,  # one row per row of pixels
    row_indices: Matrix,
    x: Value,
    zeros: Value,  # a pixel outside the map
    taps: Value,
    biases: Value,
    height: Value,
    width: Value,
    channels: Value,
    top: Value,
    left: Value,
    *,
    dtype: torch.dtype,
    kernel_size: int,
    stride: int,
    has_tail: bool,
    activation: str,
) -> None:
    """A few neighbouring outputs at a time, which share most of their reads."""
    pixel_count = 8 if has_avx512() else 3
    output_height, columns = ((n + (stride - 1)) // stride for n in (height, width))
    pixels = Matrix(x, channels * dtype.itemsize, channels, dtype, has_tail)
    weights = Matrix(taps, channels * 4, channels, torch.float32, has_tail)

    def get_pixel_address(image: Value, y_index: Value, column: Value) -> Value:
        is_outside = (y_index < 0) | (column < 0) | (y_index > height - 1) | (column > width - 1)
        return where(
            is_outside, zeros, pixels.get_address((image * height + y_index) * width + column)
        )

    for row in loop(count):
        image, y_index = (
            row_indices.get_address(row) // output_height,
            row_indices.get_address(row) % output_height * stride - top,
        )
        for first in loop(columns, pixel_count):
            window_columns = range((pixel_count - 1) * stride + kernel_size)
            window = [
                [
                    get_pixel_address(image, y_index + dy, first * stride - left + n)
                    for n in window_columns
                ]
                for dy in range(kernel_size)
            ]
            output_columns = (minimum(first + n, columns - 1) for n in range(pixel_count))
            targets = [out.get_address(row, index * channels) for index in output_columns]
            for channel in loop(channels, LANES):
                mask = pixels.get_mask(channel)
                sums = [load(biases + channel * 4, mask=mask)] * pixel_count
                for dy, addresses in enumerate(window):
                    row_values = [
                        weights.load(dy * kernel_size + n, channel) for n in range(kernel_size)
                    ]
                    for index, address in enumerate(addresses):
                        value = load(address + channel * dtype.itemsize, dtype, mask)
                        for n in range(pixel_count):
                            if 0 <= index - n * stride < kernel_size:
                                sums[n] = multiply_add(
                                    value, row_values[index - n * stride], sums[n]
                                )
                # Outputs past the row's end go to its last pixel, which is written last.
                for target, total in reversed(list(zip(targets, sums, strict=True))):
                    y = ACTIVATIONS[activation](total)
                    store(target + channel * out.dtype.itemsize, y, out.dtype, mask)


def compute_moments(x: Tensor) -> tuple[Tensor, Tensor]:
    """Each channel's mean and variance, [B, C]."""
    x, (batch, height, width, channels) = x.contiguous(), x.shape
    row_moments = torch.zeros(2, batch, height, channels)
    call = _sum_rows(*map(Rows.from_tensor, (*row_moments, x.flatten(2))), width)
    run_balanced([call], batch * height, torch.get_num_threads())
    offsets, squares = row_moments.div_(width)
    return merge_moments(offsets + x[:, :, 0], squares.addcmul_(offsets, offsets, value=-1), 1)


def merge_moments(means: Tensor, variances: Tensor, axis: int) -> tuple[Tensor, Tensor]:
    """The mean and variance of a union of equally sized parts along `axis`."""
    mean = means.mean(axis, keepdim=True)
    return mean.squeeze(axis), (means - mean).square_().add_(variances).mean(axis)


@kernel
def _sum_rows(count: Value, sums: Matrix, squares: Matrix, rows: Matrix, width: Value) -> None:
    """Sums are relative to each row's first pixel, so that a large mean loses no precision."""
    for row in loop(count):
        stride = sums.width * rows.dtype.itemsize
        pixels = replace(sums, address=rows.get_address(row), stride=stride, dtype=rows.dtype)
        for first in loop(width, _UNROLLED_PIXELS):
            for channel in loop(sums.width, LANES):
                total, square = sums.load(row, channel), squares.load(row, channel)
                origin = pixels.load(0, channel)
                for n in range(_UNROLLED_PIXELS):
                    y = pixels.load(where(first + n < width, first + n, 0), channel) - origin
                    total, square = total + y, multiply_add(y, y, square)
                sums.store(row, channel, total)
                squares.store(row, channel, square)


def rescale(
    x: LazyTensor, factors: Tensor, shifts: Tensor | None, dtype: torch.dtype
) -> LazyTensor:
    """`x * factors + shifts`, which are both [B, C]."""
    shape = (x.shape[0], x.shape[3])
    terms = [y if y is None else y.float().expand(shape).contiguous() for y in (factors, shifts)]

    def create_call(out: Rows, rows: Rows) -> KernelCall:
        return _rescale(out, rows, ROW_INDICES, *terms, x.shape[1] * x.shape[2])

    return x.apply(create_call, x.shape[3], dtype)


@kernel
def _rescale(
    count: Value,
    out: Matrix,
    x: Matrix,
    row_indices: Matrix,
    factors: Value,
    shifts: Value | None,
    pixels: Value,  # of one image
) -> None:
    for row in loop(count):
        row_values = row_indices.get_address(row) // pixels * x.width
        for channel in loop(x.width, LANES):
            offset, mask = (row_values + channel) * 4, x.get_mask(channel)
            shift = broadcast(0) if shifts is None else load(shifts + offset, mask=mask)
            y = multiply_add(x.load(row, channel), load(factors + offset, mask=mask), shift)
            out.store(row, channel, y)
