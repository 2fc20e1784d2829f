"""Lazy evaluation, so that one pass takes each block of rows through several layers.

Only the requested outputs are stored in full. Intermediate values stay in per-thread scratch.
"""

import math
import weakref
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace
from functools import partial
from itertools import accumulate
from operator import attrgetter
from typing import Any, Self

import torch
from torch import Tensor

from deixis.backends.arena import allocate
from deixis.backends.x86 import rowwise
from deixis.backends.x86.dsl import VECTOR_BYTES
from deixis.backends.x86.gemm import QUANTIZED_DTYPES, QUANTIZED_MAX, TILE_ROWS, X86Weight, multiply
from deixis.backends.x86.jit import ROW_INDICES, KernelCall, Rows, run_pass

BLOCK_ROWS = 96  # the maximum that a thread processes at a time
SUPPORTED_DTYPES = (torch.float32, torch.bfloat16)


@dataclass(eq=False)
class LazyTensor:
    """A tensor, [..., C], that is either materialized or can be computed row by row."""

    shape: tuple[int, ...]
    dtype: torch.dtype
    tensor: Tensor | None = None
    create_call: Callable[..., KernelCall] | None = None  # from the output's and inputs' rows
    inputs: Sequence["LazyTensor | None"] = ()
    gemm_dwords: int = 0  # the size of its GEMM's weights, if it is a GEMM
    target: Tensor | None = None  # memory that the result may overwrite
    is_stored: bool = False  # stored in full even as an intermediate: a later pass reads it
    _conversions: dict[object, "weakref.ref[LazyTensor]"] = field(default_factory=dict)

    @classmethod
    def from_tensor(cls, tensor: Tensor) -> Self:
        return cls(tuple(tensor.shape), tensor.dtype, tensor)

    @classmethod
    def wrap(cls, x: "Tensor | LazyTensor") -> "LazyTensor":
        if isinstance(x, LazyTensor):
            return x
        if x.dtype not in SUPPORTED_DTYPES or not x.is_cpu:
            raise TypeError(
                f"expected a float32 or bfloat16 CPU tensor, got {x.dtype} on {x.device}"
            )
        return cls.from_tensor(x)

    def apply(
        self,
        create_call: Callable[..., KernelCall],
        width: int,
        dtype: torch.dtype,
        *others: "LazyTensor | None",
    ) -> "LazyTensor":
        return LazyTensor((*self.shape[:-1], width), dtype, None, create_call, (self, *others))

    def to(self, dtype: torch.dtype) -> "LazyTensor":
        """Convert to `dtype`. A pending GEMM writes that dtype directly."""
        is_pending_gemm = self.gemm_dwords and self.tensor is None
        if is_pending_gemm and dtype != self.dtype and dtype in SUPPORTED_DTYPES:
            return replace(self, dtype=dtype, target=None, _conversions={})
        return self.read_as(dtype)

    def read_as(self, dtype: torch.dtype) -> "LazyTensor":
        if dtype == self.dtype:
            return self
        if dtype not in SUPPORTED_DTYPES:
            raise TypeError(f"dtype must be float32 or bfloat16, got {dtype}")
        return self._get_conversion(
            dtype, lambda: self.apply(rowwise.add_rows, self.shape[-1], dtype, None)
        )

    def __add__(self, other: "Tensor | LazyTensor") -> "LazyTensor":
        other = LazyTensor.wrap(other).expand(self.shape)
        dtype = torch.promote_types(self.dtype, other.dtype)
        return self.apply(rowwise.add_rows, self.shape[-1], dtype, other)

    def expand(self, shape: tuple[int, ...]) -> "LazyTensor":
        """Broadcast to `shape`. The kernels check no bounds, so this also rejects other shapes."""
        return (
            self
            if shape == self.shape
            else LazyTensor.from_tensor(self.materialize().expand(shape))
        )

    def get_quantization_params(self, compute_dtype: torch.dtype) -> "LazyTensor":
        """[..., 2]: each row's minimum and scale, for an integer GEMM."""
        compute = partial(
            rowwise.compute_quantization_params, max_level=QUANTIZED_MAX[compute_dtype]
        )
        return self._get_conversion(
            QUANTIZED_MAX[compute_dtype], lambda: self.apply(compute, 2, torch.float32)
        )

    def quantize(self, params: "LazyTensor", dtype: torch.dtype) -> "LazyTensor":
        width = self.shape[-1]
        return self._get_conversion(
            dtype, lambda: self.apply(rowwise.quantize, width, dtype, params)
        )

    def materialize(self) -> Tensor:
        return evaluate(self)[0] if self.tensor is None else self.tensor

    def _get_conversion(self, name: object, create: Callable[[], "LazyTensor"]) -> "LazyTensor":
        """Readers of the same rows share a conversion. A strong reference would be a cycle."""
        conversion = self._conversions[name]() if name in self._conversions else None
        if conversion is None:
            conversion = create()
            self._conversions[name] = weakref.ref(conversion)
        return conversion


def evaluate(*outputs: LazyTensor) -> list[Tensor]:
    """Materialize `outputs`, which have the same number of rows, in one pass."""
    count, threads = math.prod(outputs[0].shape[:-1]), torch.get_num_threads()
    order: dict[LazyTensor, None] = {}  # each after its inputs
    for x in outputs:
        _sort_topologically(x, count, order)
    results = {
        x: allocate(x.shape, x.dtype) if x.target is None else x.target
        for x in order
        if x.tensor is None and (x.is_stored or x in outputs)
    }
    stored = {x: x.tensor for x in order if x.tensor is not None} | results
    rows = {x: Rows.from_tensor(tensor) for x, tensor in stored.items()}
    prefetch_ranges = sorted(
        {x.address: x for x in rows.values()}.values(), key=lambda x: -x.stride
    )
    rows |= _allocate_scratch([x for x in order if x not in rows], threads)
    # The largest GEMM prefetches for all the kernels of the pass.
    largest_gemm = max(order, key=attrgetter("gemm_dwords"))
    calls = []
    for x in order:
        if x.create_call is not None:
            arguments: list[object] = [y and rows[y] for y in x.inputs]
            if x.gemm_dwords:
                arguments.append(prefetch_ranges if x is largest_gemm else [])
            calls.append(x.create_call(rows[x], *arguments))
    if calls:
        run_balanced(calls, count, threads)
    for x, tensor in results.items():
        x.tensor, x.create_call, x.inputs = tensor, None, ()
    return [stored[x] for x in outputs]


def _sort_topologically(x: LazyTensor, count: int, order: dict[LazyTensor, None]) -> None:
    if math.prod(x.shape[:-1]) != count:
        raise ValueError(f"expected {count} rows, got shape {list(x.shape)}")
    for y in x.inputs:
        if y is not None and y not in order:
            _sort_topologically(y, count, order)
    order[x] = None


def _allocate_scratch(intermediates: list[LazyTensor], threads: int) -> dict[LazyTensor, Rows]:
    """A block of rows for each thread, for each value that is not stored in full."""
    strides = [x.shape[-1] * x.dtype.itemsize for x in intermediates]
    # Rows a large power of two apart would compete for the same sets of the cache.
    strides = [n if n % 2048 else n + VECTOR_BYTES for n in strides]
    sizes = [n * threads * BLOCK_ROWS for n in strides]
    *starts, total = accumulate((n + -n % VECTOR_BYTES for n in sizes), initial=0)
    memory = allocate((total,), torch.uint8)
    return {
        x: Rows(memory.data_ptr() + start, stride, x.shape[-1], BLOCK_ROWS, x.dtype, memory)
        for x, start, stride in zip(intermediates, starts, strides, strict=True)
    }


def run_balanced(calls: Sequence[KernelCall], count: int, threads: int) -> None:
    """Run a pass in blocks of whole tiles, with an equal number of blocks per thread."""
    blocks = threads * math.ceil(count / (threads * BLOCK_ROWS))
    run_pass(calls, count, TILE_ROWS * math.ceil(count / (blocks * TILE_ROWS)), threads)


def layer_norm(x: LazyTensor, weight: Tensor, bias: Tensor, eps: float) -> LazyTensor:
    if weight.dtype != torch.float32 or not weight.shape == bias.shape == x.shape[-1:]:
        raise ValueError(f"expected float32 weights of shape {x.shape[-1:]}, got {weight.shape}")

    def create_call(out: Rows, rows: Rows) -> KernelCall:
        return rowwise.normalize_rows(out, rows, weight.contiguous(), bias.contiguous(), eps=eps)

    return x.apply(create_call, x.shape[-1], x.dtype)


def read_block_corner(x: Tensor, map_width: int, offset: int) -> LazyTensor:
    """One pixel of each 2×2 block of a map, [B, h·w, C] -> [B, h·w / 4, C]. h and w are even."""
    if map_width % 2 or x.shape[1] % (2 * map_width):
        raise ValueError(f"expected a map with even sides and width {map_width}, got {x.shape}")

    def create_call(out: Rows) -> KernelCall:
        return rowwise.copy_block_corner(out, ROW_INDICES, x.contiguous(), map_width, offset)

    return LazyTensor((len(x), x.shape[1] // 4, x.shape[2]), x.dtype, None, create_call)


def linear(
    x: LazyTensor,
    weights: X86Weight,
    activation: str,
    residual: LazyTensor | None,
    dtype: torch.dtype,
) -> LazyTensor:
    """`activation(x @ weights.T + bias + residual)`. Integer GEMMs quantize per row."""
    if x.shape[-1] != weights.shape[1] * weights.groups:
        raise ValueError(
            f"input shape {list(x.shape)} does not match weights {list(weights.shape)}"
        )
    params = (
        x.get_quantization_params(weights.compute_dtype)
        if weights.compute_dtype in QUANTIZED_MAX
        else None
    )
    x = (
        x.quantize(params, QUANTIZED_DTYPES[weights.compute_dtype])
        if params
        else x.read_as(weights.compute_dtype)
    )
    return multiply_lazily(x, params, weights, None, activation, residual, dtype)


def multiply_lazily(
    x: LazyTensor,
    params: LazyTensor | None,
    weights: X86Weight,
    windows: tuple[Tensor, Tensor] | None,  # a map and taps, as `multiply` reads them
    activation: str,
    residual: LazyTensor | None,
    dtype: torch.dtype,
) -> LazyTensor:
    source, taps = windows or (None, None)
    outputs, runs = weights.shape[0] * weights.groups, 1 if taps is None else len(taps)
    panels, dwords, width = weights.panels.shape

    def create_call(*arguments: Any) -> KernelCall:
        *rows, prefetch_ranges = arguments
        return multiply(
            *rows,
            *(weights.panels, weights.columns, source, taps, runs, dwords // runs),
            *(weights.shape[0], prefetch_ranges),
            compute_dtype=weights.compute_dtype,
            vectors=weights.vectors,
            padded=panels * width > outputs,
            activation=activation,
        )

    residual = residual and residual.expand((*x.shape[:-1], outputs))
    result = x.apply(create_call, outputs, dtype, params, residual)
    result.gemm_dwords = weights.panels.numel()
    return result
