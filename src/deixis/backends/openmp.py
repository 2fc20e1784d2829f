"""Access to torch's OpenMP thread pool, and its handling across `fork`."""

import ctypes
import os
from functools import cache
from pathlib import Path

import torch

_OMP_PAUSE_HARD = 2


@cache
def load_openmp() -> ctypes.CDLL | None:
    """The GNU OpenMP runtime that torch links to. A second thread pool would compete with it."""
    try:
        library = ctypes.CDLL(str(Path(torch.__file__).parent / "lib" / "libtorch_cpu.so"))
        library.GOMP_parallel.argtypes = [ctypes.c_void_p] * 2 + [ctypes.c_uint] * 2
        library.GOMP_parallel.restype = None
    except (OSError, AttributeError):
        return None
    return library


@cache
def register_fork_handler() -> None:
    """Prevent a deadlock in forked children, which inherit OpenMP's pool but not its threads."""
    if (library := load_openmp()) is None:
        return
    if hasattr(library, "omp_pause_resource_all"):
        # This joins the forking thread's pool. Both processes create a new one on first use.
        os.register_at_fork(before=lambda: library.omp_pause_resource_all(_OMP_PAUSE_HARD))
    else:
        os.register_at_fork(after_in_child=lambda: torch.set_num_threads(1))
