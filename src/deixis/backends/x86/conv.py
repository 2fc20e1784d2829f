"""Convolution and pooling of feature maps, [B, H, W, C]. Each output pixel is one GEMM row."""

import math
from dataclasses import replace
from functools import lru_cache, reduce

import numpy as np
import torch
from torch import Tensor

from deixis.backends.arena import allocate
from deixis.backends.x86 import winograd
from deixis.backends.x86.dsl import (
    FLOAT,
    LANES,
    Matrix,
    Value,
    Variable,
    broadcast,
    emit_if,
    load_raw,
    loop,
    maximum,
    minimum,
    multiply_add,
    where,
)
from deixis.backends.x86.gemm import QUANTIZED_DTYPES, QUANTIZED_MAX, X86Weight
from deixis.backends.x86.jit import ROW_INDICES, KernelCall, Rows, kernel, run_pass
from deixis.backends.x86.lazy import LazyTensor, linear, multiply_lazily, run_balanced
from deixis.backends.x86.rowwise import create_quantizer, store_quantization_params


def convolve(
    x: LazyTensor,
    weights: X86Weight,
    geometry: tuple[int, int, int],  # padding, stride, dilation
    activation: str,
    residual: LazyTensor | None,
    overwrite_residual: bool = False,
) -> LazyTensor:
    """`activation(convolution(x) + residual)`, for a convolution with one group."""
    (padding, stride, dilation), size = geometry, weights.shape[2]
    if size == 1 and not padding:
        x = _subsample(x.materialize(), stride) if stride > 1 else x
        result = linear(x, weights, activation, residual, weights.dtype)
        result.is_stored = residual is not None  # as the next block's residual
        # A lazy x is computed into scratch, so the GEMM does not read the buffer that it writes.
        buffer = residual.tensor if overwrite_residual and residual and x.tensor is None else None
        if buffer is not None and buffer.is_contiguous():
            is_compatible = (buffer.shape, buffer.dtype) == (result.shape, result.dtype)
            result.target = buffer if is_compatible else None
        return result

    if weights.groups > 1:
        addend = None if residual is None else residual.materialize()
        return LazyTensor.from_tensor(
            winograd.convolve(x.materialize(), weights, activation, addend)
        )

    extent = (size - 1) * dilation
    if x.shape[3] != weights.shape[1] or min(x.shape[1:3]) + 2 * padding <= extent:
        raise ValueError(
            f"input shape {list(x.shape)} does not match weights {list(weights.shape)}"
        )
    source, params = _pad_and_convert(x.materialize(), padding, weights.compute_dtype)
    starts, taps = _get_window_offsets(source.shape, source.itemsize, size, stride, dilation)
    image_params = None if params is None else LazyTensor.from_tensor(params[:, None, None])
    image_params = image_params and image_params.expand((*starts.shape[:3], 2))
    rows = LazyTensor.from_tensor(starts)
    return multiply_lazily(
        rows, image_params, weights, (source, taps), activation, residual, weights.dtype
    )


@lru_cache(32)
def _get_window_offsets(
    shape: torch.Size, itemsize: int, size: int, stride: int, dilation: int
) -> tuple[Tensor, Tensor]:
    """In bytes: where each window begins, [B, h, w, 1], and each run of values within one."""
    (batch, height, width, channels), extent = shape, (size - 1) * dilation
    pixel = channels * itemsize
    output_height = np.arange(batch)[:, None] * height + np.arange(0, height - extent, stride)
    starts = (
        output_height[..., None] * (width * pixel) + np.arange(0, width - extent, stride) * pixel
    )
    x_offsets = range(size if dilation > 1 else 1)  # without dilation, a row's pixels are adjacent
    taps = [(y * width + x) * pixel * dilation for y in range(size) for x in x_offsets]
    return torch.from_numpy(starts[..., None]), torch.from_numpy(np.array(taps))


def _subsample(x: Tensor, stride: int) -> LazyTensor:
    """`x[:, ::stride, ::stride]`."""
    x, (batch, height, width, channels) = x.contiguous(), x.shape

    def create_call(out: Rows) -> KernelCall:
        return _subsample_kernel(out, ROW_INDICES, x, height, width, stride)

    shape = (batch, math.ceil(height / stride), math.ceil(width / stride), channels)
    return LazyTensor(shape, x.dtype, create_call=create_call)


@kernel
def _subsample_kernel(
    count: Value,
    out: Matrix,
    row_indices: Matrix,
    x: Value,
    height: Value,
    width: Value,
    stride: Value,
) -> None:
    output_height, columns = ((side + stride - 1) // stride for side in (height, width))
    pixels = replace(out, address=x, stride=out.width * out.dtype.itemsize)
    for row in loop(count):
        y_index, column = (
            row_indices.get_address(row) // columns,
            row_indices.get_address(row) % columns,
        )
        pixel = (
            y_index // output_height * height + y_index % output_height * stride
        ) * width + column * stride
        for channel in loop(out.width, LANES):
            out.store(row, channel, pixels.load(pixel, channel))


def _pad_and_convert(
    x: Tensor, padding: int, compute_dtype: torch.dtype
) -> tuple[Tensor, Tensor | None]:
    """The GEMM's input and, for integers, each image's quantization parameters, [B, 2]."""
    x, (batch, height, width, channels) = x.contiguous(), x.shape
    if not padding and x.dtype == compute_dtype:
        return x, None
    quantization_params, threads = None, torch.get_num_threads()
    if compute_dtype in QUANTIZED_MAX:
        row_params, quantization_params = (
            LazyTensor.wrap(x.flatten(2)).get_quantization_params(compute_dtype).materialize(),
            torch.empty(batch, 2),
        )
        call = _merge_quantization_params(
            Rows.from_tensor(quantization_params),
            Rows.from_tensor(row_params.flatten(1)),
            max_level=QUANTIZED_MAX[compute_dtype],
        )
        run_pass([call], batch, batch, threads)
    shape = (batch, height + 2 * padding, width + 2 * padding, channels)
    # A run of integers that ends inside a dword is read to the end of that dword.
    padded = allocate((math.prod(shape) + 4,), QUANTIZED_DTYPES.get(compute_dtype, compute_dtype))[
        :-4
    ].view(shape)
    sizes = (height, padding, channels)
    call = _pad_kernel(
        Rows.from_tensor(padded.flatten(2)),
        ROW_INDICES,
        x,
        quantization_params,
        *sizes,
        dtype=x.dtype,
    )
    run_balanced([call], batch * shape[1], threads)
    return padded, quantization_params


@kernel
def _merge_quantization_params(
    count: Value, out: Matrix, row_params: Matrix, *, max_level: int
) -> None:
    """The quantization range that covers those of all pixel rows of an image."""
    for row in loop(count):
        image_min, running_max = Variable(broadcast(0)), Variable(broadcast(0))
        for y_index in loop(row_params.width, 2):
            low, step = (
                broadcast(load_raw(row_params.get_address(row, y_index + n), FLOAT)) for n in (0, 1)
            )
            image_min.set(minimum(low, image_min))
            running_max.set(maximum(multiply_add(step, max_level, low), running_max))
        store_quantization_params(out.get_address(row), image_min, running_max, max_level)


@kernel
def _pad_kernel(
    count: Value,
    out: Matrix,  # one row per row of pixels
    row_indices: Matrix,
    x: Value,
    quantization_params: Value | None,
    height: Value,
    padding: Value,
    channels: Value,
    *,
    dtype: torch.dtype,
) -> None:
    margin, output_height = padding * channels, height + padding * 2
    length = out.width - margin * 2
    source = Matrix(x, length * dtype.itemsize, length, dtype, True)
    border = replace(out, has_tail=True)
    inside = replace(border, address=out.get_address(0, margin), width=length)
    for row in loop(count):
        image, y_index = (
            row_indices.get_address(row) // output_height,
            row_indices.get_address(row) % output_height - padding,
        )
        convert = (
            (lambda y: y)
            if quantization_params is None
            else create_quantizer(quantization_params + image * 8)
        )
        is_inside = where(y_index < height, y_index, -1) > -1
        filled = where(is_inside, margin, out.width)
        for start, end in ((0, filled), (margin + length, out.width)):
            for column in loop(end, LANES, start):
                border.store(row, column, convert(broadcast(0)))
        with emit_if(is_inside):
            for column in loop(length, LANES):
                inside.store(row, column, convert(source.load(image * height + y_index, column)))


def max_pool(x: Tensor) -> Tensor:
    """3×3, at stride 2, with a padding of one."""
    x, (batch, height, width, channels) = x.contiguous(), x.shape
    out = allocate((batch, (height + 1) // 2, (width + 1) // 2, channels), x.dtype)
    call = _max_pool_kernel(
        Rows.from_tensor(out.flatten(2)), ROW_INDICES, x, height, width, channels
    )
    run_balanced([call], batch * out.shape[1], torch.get_num_threads())
    return out


@kernel
def _max_pool_kernel(
    count: Value,
    out: Matrix,
    row_indices: Matrix,
    x: Value,
    height: Value,
    width: Value,
    channels: Value,
) -> None:
    """`out` has one row per row of pixels."""

    def get_neighbors(centre: Value, size: Value) -> tuple[Value, ...]:
        return maximum(centre - 1, 0), centre, minimum(centre + 1, size - 1)

    pixels, output_height = (
        Matrix(x, channels * out.dtype.itemsize, channels, out.dtype, True),
        (height + 1) // 2,
    )
    for row in loop(count):
        image, y_index = (
            row_indices.get_address(row) // output_height,
            row_indices.get_address(row) % output_height,
        )
        starts = [(image * height + y) * width for y in get_neighbors(y_index * 2, height)]
        targets = replace(pixels, address=out.get_address(row))
        for column in loop(width, 2):
            window = [
                start + x_index for start in starts for x_index in get_neighbors(column, width)
            ]
            for channel in loop(channels, LANES):
                running_max = reduce(maximum, (pixels.load(pixel, channel) for pixel in window))
                targets.store(column // 2, channel, running_max)
