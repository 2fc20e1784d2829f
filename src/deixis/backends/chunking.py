"""Cache blocking for inference on the CPU."""

import math
from collections.abc import Callable, Sequence
from typing import cast

import torch
from torch import Tensor

from deixis.backends.arena import allocate

CHUNK_ROWS = 1024


def is_cpu_inference(x: Tensor) -> bool:
    """Whether `x` may take the paths that have no gradient and cannot be exported."""
    return x.is_cpu and torch.is_inference_mode_enabled()


def concatenate(parts: Sequence[Tensor], axis: int) -> Tensor:
    """`torch.cat` of one dtype, into the arena: page faults would dominate a large result."""
    if not is_cpu_inference(parts[0]):
        return torch.cat(list(parts), axis)
    shape = list(parts[0].shape)
    shape[axis] = sum(x.shape[axis] for x in parts)
    return torch.cat(list(parts), axis, out=allocate(tuple(shape), parts[0].dtype))


def split_rows(x: Tensor, chunk_rows: int = CHUNK_ROWS) -> list[slice]:
    """Ranges of axis 1 that fit the CPU's cache. Outside CPU inference, one full range."""
    if not is_cpu_inference(x) or x.shape[1] <= chunk_rows * 3 // 2:
        return [slice(None)]
    return [slice(start, start + chunk_rows) for start in range(0, x.shape[1], chunk_rows)]


def map_chunks[Result: Tensor | tuple[Tensor, ...]](
    function: Callable[..., Result], *inputs: Tensor, chunk_rows: int = CHUNK_ROWS
) -> Result:
    """Apply a row-wise `function` to one chunk of axis 1 at a time."""
    chunks = split_rows(inputs[0], chunk_rows)
    if len(chunks) == 1:
        return function(*inputs)
    # oneDNN compiles a kernel per length, so the last chunk overlaps to a multiple of `step`.
    rows, step = inputs[0].shape[1], max(1, chunk_rows // 8)
    chunks[-1] = slice(rows - math.ceil((rows - chunks[-1].start) / step) * step, rows)
    outputs: list[Tensor] = []
    for chunk in chunks:
        result = function(*(x[:, chunk] for x in inputs))
        parts: tuple[Tensor, ...] = result if isinstance(result, tuple) else (cast(Tensor, result),)
        outputs = outputs or [allocate((len(x), rows, *x.shape[2:]), x.dtype) for x in parts]
        for output, part in zip(outputs, parts, strict=True):
            output[:, chunk] = part
    return cast(Result, tuple(outputs) if isinstance(result, tuple) else outputs[0])
