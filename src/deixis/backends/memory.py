"""Returns unused memory to the system."""

import ctypes
import mmap
import os
import platform
import re
import sys
from contextlib import suppress
from pathlib import Path

from torch import Tensor

_SHAPES_PER_TRIM = 3
_MAPPING = re.compile(rb"^(\w+)-(\w+) \S+ \S+ \S+ (\d+).*?^Anonymous: +(\d+)", re.M | re.S)


def release_pages(tensor: Tensor) -> None:
    """Evict the pages of the file that `tensor` is mapped from. An access reads them again.

    Memory that no file backs, or that was written to, is left alone: it would be lost.
    """
    if sys.platform != "linux":
        return
    with suppress(OSError):
        for start, end, inode, written in _MAPPING.findall(Path("/proc/self/smaps").read_bytes()):
            span = range(int(start, 16), int(end, 16))
            if tensor.data_ptr() in span and int(inode) and not int(written):
                address, length = ctypes.c_void_p(span.start), ctypes.c_size_t(len(span))
                ctypes.CDLL(None).madvise(address, length, mmap.MADV_DONTNEED)


def limit_onednn_caches() -> None:
    """Bound the memory of oneDNN's per-shape kernels, unless the user has set the capacities.

    Each of its caches defaults to 1,024 kernels of up to 0.5 MB, and has no API in torch. The
    variables are read on first use.
    """
    os.environ.setdefault("ONEDNN_PRIMITIVE_CACHE_CAPACITY", "384")
    os.environ.setdefault("LRU_CACHE_CAPACITY", "128")  # torch's cache for each operation


class HeapTrimmer:
    """Keeps memory flat over images of many shapes.

    oneDNN keeps small kernels for each new shape, which pin the gaps that activations leave in
    glibc's heap. Trimming releases the gaps; it costs the next image some page faults.
    """

    def __init__(self) -> None:
        self._shapes: set[object] = set()

    def record_shape(self, shape: object) -> None:
        self._shapes.add(shape)
        if len(self._shapes) > _SHAPES_PER_TRIM:
            self._shapes = set()
            if platform.libc_ver()[0] == "glibc":
                ctypes.CDLL(None).malloc_trim(0)
