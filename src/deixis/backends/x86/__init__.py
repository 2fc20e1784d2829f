"""Inference kernels for AVX2 and AVX-512, which run several layers on each block of rows.

Importing this module compiles nothing; it only reports what the CPU supports.
"""

import logging
import os
import sys
from functools import cache

import llvmlite.binding as llvm
import torch

from deixis.backends.openmp import load_openmp


@cache
def has_cpu_feature(name: str) -> bool:
    """`name` is LLVM's name for an x86 feature, such as "avx512bf16"."""
    return bool(llvm.get_host_cpu_features().get(name))


def has_avx512() -> bool:
    """With AVX-512, a vector of 16 floats is one of 32 registers. With AVX2 it is two of 16."""
    return torch.backends.cpu.get_cpu_capability() == "AVX512"


@cache
def supports(dtype: torch.dtype) -> bool:
    """Whether the kernels run on this machine with `dtype` as the compute dtype."""
    if sys.platform != "linux" or os.environ.get("DEIXIS_AVX512") == "0":
        return False
    if torch.backends.cpu.get_cpu_capability() not in ("AVX2", "AVX512"):
        return False
    if dtype != torch.float32:
        feature = {torch.bfloat16: "avx512bf16", torch.int8: "avx512vnni"}.get(dtype)
        return bool(
            feature and has_avx512() and has_cpu_feature(feature) and supports(torch.float32)
        )
    if load_openmp() is None:
        logging.getLogger("deixis").warning(
            "This build of torch does not export GOMP_parallel, so the x86 kernels are disabled "
            "and inference is slower."
        )
    return load_openmp() is not None


def is_preferred(dtype: torch.dtype) -> bool:
    """Whether they are also the fastest option. oneDNN uses the AMX units of recent Xeons."""
    return supports(dtype) and not (dtype == torch.bfloat16 and has_cpu_feature("amx-tile"))
