"""Selects the backend that implements a layer's operations. `Backend` defines the operations."""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass

import torch

from deixis.backends import x86
from deixis.backends.torch.ops import Activation, TorchBackend
from deixis.backends.x86.ops import X86Backend

__all__ = ["TORCH", "X86", "Activation", "Backend", "Target", "enter_inference_mode"]

Backend = TorchBackend  # the reference implementation, which the other backends override
TORCH, X86 = TorchBackend(), X86Backend()


@dataclass(frozen=True)
class Target:
    """The device and precision that weights are prepared for."""

    device: torch.device
    dtype: torch.dtype
    use_triton: bool = False

    def select_backend(self, keep_float32: bool = False) -> Backend:
        """The choice is per layer: with AMX, oneDNN runs bfloat16 and the x86 kernels float32."""
        if self.use_triton:
            from deixis.backends.triton.ops import TRITON

            return TRITON
        is_supported = self.device.type == "cpu" and x86.supports(self.dtype)
        layer_dtype = torch.float32 if keep_float32 else self.dtype
        return X86 if is_supported and x86.is_preferred(layer_dtype) else TORCH


@contextmanager
def enter_inference_mode(device: torch.device) -> Iterator[None]:
    """Disable gradients and the caller's autocast, in this thread only."""
    with torch.inference_mode(), torch.autocast(device.type, enabled=False):
        yield
