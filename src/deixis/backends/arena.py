"""An arena that reuses memory for large activations on the CPU.

malloc returns large blocks to the system, and the page faults of a new block cost
more than most layers do. Only the part of the arena that was ever needed at once is resident.
"""

import math
import threading
import weakref
from functools import cache

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

_ARENA_BYTES = 384 << 20
_SMALL_BYTES = 128 << 10
_CACHE_LINE = 64

_lock = threading.Lock()
_allocations: list[tuple[int, int, weakref.ref[NDArray[np.uint8]]]] = []  # start, end; by start


def allocate(shape: tuple[int, ...], dtype: torch.dtype) -> Tensor:
    """`torch.empty`, in pages that have been written before if the arena has capacity."""
    size = math.prod(shape) * dtype.itemsize
    if size < _SMALL_BYTES:
        return torch.empty(shape, dtype=dtype, device="cpu")
    memory = None
    if _lock.acquire(timeout=0.01):  # a forked process may have inherited it locked
        try:
            memory = _allocate_block(size)
        finally:
            _lock.release()
    return (
        torch.from_numpy(_allocate_aligned(size) if memory is None else memory)
        .view(dtype)
        .view(shape)
    )


def _allocate_block(size: int) -> NDArray[np.uint8] | None:
    """First-fit allocation. A block is free once no tensor refers to it."""
    _allocations[:] = [allocation for allocation in _allocations if allocation[2]() is not None]
    index = start = 0
    while index < len(_allocations) and _allocations[index][0] - start < size:
        start, index = _allocations[index][1], index + 1
    if start + size > _ARENA_BYTES:
        return None
    memory = _get_arena()[start : start + size]
    _allocations.insert(index, (start, start + size + -size % _CACHE_LINE, weakref.ref(memory)))
    return memory


@cache
def _get_arena() -> NDArray[np.uint8]:
    return _allocate_aligned(_ARENA_BYTES)


def _allocate_aligned(size: int) -> NDArray[np.uint8]:
    memory = np.empty(size + _CACHE_LINE, np.uint8)  # NumPy asks for huge pages
    start = -memory.ctypes.data % _CACHE_LINE
    return memory[start : start + size]
