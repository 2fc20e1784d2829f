# mypy: disable-error-code="no-untyped-def"
"""The smallest Triton kernel, which shows whether any can be built and launched."""

import torch
import triton
import triton.language as tl


@triton.jit
def _store_one(target):
    tl.store(target, 1.0)


def launch_probe(device: torch.device) -> None:
    if torch.version.hip or torch.cuda.get_device_capability(device) < (8, 0):
        raise RuntimeError(
            "the kernels are written for NVIDIA GPUs of compute capability 8.0 or later"
        )
    with torch.cuda.device(device):
        _store_one[(1,)](torch.empty(1, device=device, dtype=torch.float32))
