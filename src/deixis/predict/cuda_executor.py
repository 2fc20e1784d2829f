"""Runs a prepared network on a CUDA device: with Triton, optionally compiled, as CUDA graphs."""

import logging
from contextlib import nullcontext
from functools import partial
from typing import Any

import torch
from torch import Tensor

from deixis.backends.cuda_graphs import GraphCache
from deixis.backends.ops import Target
from deixis.backends.triton_launch import KernelMismatchError, has_triton, verify_new_kernels
from deixis.core.errors import DeixisError
from deixis.networks.base import Network, Outputs
from deixis.nn.module import copy_modules, prepare_for_inference
from deixis.nn.positions import ImageFeatures
from deixis.nn.text import TextFeatures, Tokens


class CudaExecutor:
    """Has the methods of `Network`. Call them in inference mode, with the device current.

    If a Triton kernel fails to compile or to match its reference, the torch backend takes over.
    """

    def __init__(
        self, network: Network, device: torch.device, dtype: torch.dtype, compile: bool
    ) -> None:
        if compile and not has_triton(device):
            raise DeixisError(
                "compile=True requires Triton, a C compiler, and an Ampere or later GPU."
            )
        self.network = self._fallback = network
        self.graphs = GraphCache(device)
        # It is never captured, since the number of masks varies, but it takes the same lock.
        mask_head: Any = getattr(network, "mask_head", None)
        self.mask_head = mask_head and partial(self.graphs.run_eagerly, mask_head)
        self._kernel_errors: tuple[type[Exception], ...] = (KernelMismatchError,)
        if dtype != torch.float32 and has_triton(device):
            from triton.errors import TritonError

            target = Target(device, dtype, use_triton=True)
            self.network = prepare_for_inference(copy_modules(network), target)
            self._kernel_errors += (TritonError,)
        # The compiler would run float32 convolutions in TF32, so they are not compiled.
        names = ["decode"] if self.network is network else ["decode", "encode_image"]
        methods = [getattr(self.network, name) for name in names] if compile else []
        self._compiled = {method: torch.compile(method, dynamic=False) for method in methods}

    def encode_image(self, pixels: Tensor) -> ImageFeatures:
        return self._run_method("encode_image", pixels)

    def encode_text(self, tokens: Tokens) -> TextFeatures:
        return self._run_method("encode_text", tokens)

    def decode(
        self, image: ImageFeatures, text: TextFeatures | None, every_layer: bool = False
    ) -> Outputs:
        return self._run_method("decode", image, text, every_layer)

    def decode_masks(self, *arguments: Any) -> tuple[Tensor, Tensor]:
        """See `Sam.decode_masks`."""
        return self._run_method("decode_masks", *arguments)

    def _run_method(self, name: str, *arguments: Any) -> Any:
        network = self.network
        method = getattr(network, name)
        try:
            with nullcontext() if network is self._fallback else verify_new_kernels():
                return self.graphs.run(method, *arguments, compiled=self._compiled.get(method))
        except self._kernel_errors as error:  # such as a tile that is too large for this GPU
            if network is self._fallback:
                raise
            logging.getLogger("deixis").warning(
                "A Triton kernel failed in %s, so the slower torch kernels run: %s", name, error
            )
        self.network = self._fallback
        return self._run_method(name, *arguments)
