"""Where a network runs, and at what precision."""

import logging
import re

import torch

from deixis.backends import x86
from deixis.backends.torch.ops import has_onednn
from deixis.core.errors import DeixisError

PRECISIONS = {
    "float32": torch.float32,
    "bfloat16": torch.bfloat16,
    "float16": torch.float16,
    "int8": torch.int8,
}


def choose_device(name: str | torch.device) -> torch.device:
    if name == "auto":
        name = _find_default_device()
    kind, _, index = str(name).partition(":")
    counts = {"cpu": lambda: 1, "cuda": torch.cuda.device_count, "mps": torch.mps.device_count}
    if kind not in counts or not (index or "0").isdecimal():
        raise DeixisError(f"Unknown device {name!r}. Use auto, cpu, cuda, cuda:N or mps.")
    if int(index or 0) >= counts[kind]():
        raise DeixisError(f"The device {name!r} is not available to torch on this machine.")
    if kind == "cuda" and not _has_cuda_kernels(int(index) if index else None):
        raise DeixisError(_describe_missing_kernels(int(index) if index else None))
    return torch.device(name)


def _find_default_device() -> str:
    if not torch.cuda.is_available():
        return "cpu"
    if _has_cuda_kernels(None):
        return "cuda"
    for index in range(torch.cuda.device_count()):
        if _has_cuda_kernels(index):
            return f"cuda:{index}"
    logging.getLogger("deixis").warning("%s Using the CPU.", _describe_missing_kernels(None))
    return "cpu"


def _has_cuda_kernels(index: int | None) -> bool:
    """Whether torch was built for this GPU. None is the current device."""
    targets = re.findall(r"(sm|compute)_(\d+)(\d)(a?)", " ".join(torch.cuda.get_arch_list()))
    capability = torch.cuda.get_device_capability(index)
    for kind, major, minor, is_exact in targets:
        built_for = int(major), int(minor)
        # Machine code runs on later minor versions, and PTX on all later versions.
        is_compatible = built_for <= capability and (
            kind == "compute" or built_for[0] == capability[0]
        )
        if built_for == capability or (is_compatible and not is_exact):
            return True
    return not targets  # ROCm builds list other names


def _describe_missing_kernels(index: int | None) -> str:
    major, minor = torch.cuda.get_device_capability(index)
    return (
        f"torch {torch.__version__} has no kernels for {torch.cuda.get_device_name(index)} "
        f"(sm_{major}{minor}); it supports {', '.join(torch.cuda.get_arch_list())}."
    )


def choose_precision(name: str, device: torch.device) -> str:
    """For "auto": 16-bit GEMMs only where the hardware has them."""
    if name == "auto":
        return "bfloat16" if _has_native_bfloat16(device) else "float32"
    if name not in PRECISIONS:
        raise DeixisError(f"Unsupported precision {name!r}. Use auto, {', '.join(PRECISIONS)}.")
    if name == "int8" and not (device.type == "cpu" and x86.supports(torch.int8)):
        remedy = "Use precision auto" + ("" if device.type == "cpu" else ", or device cpu")
        raise DeixisError(
            "int8 runs only on Linux, on a CPU with AVX-512 VNNI (AMD Zen 4, Intel Cascade Lake "
            f"and later). {remedy}."
        )
    return name


def _has_native_bfloat16(device: torch.device) -> bool:
    if device.type == "cuda":
        return torch.cuda.get_device_capability(device) >= (8, 0)
    if device.type == "cpu" and has_onednn(torch.bfloat16):  # which may only mean emulation
        return x86.has_cpu_feature("avx512bf16") or x86.has_cpu_feature("amx-tile")
    return False
