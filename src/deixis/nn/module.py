"""The base class of blocks, and the preparation of their weights for inference."""

import copy
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils.checkpoint import checkpoint

from deixis.backends.ops import TORCH, Backend, Target


class BackendModule(nn.Module):
    """A module whose `forward` calls the operations of `self.backend`."""

    backend: Backend = TORCH

    def prepare_weights(self, target: Target) -> None:
        """Prepare the submodules. If their layers all have one backend, this block uses it too."""
        _prepare_children(self, target)
        backends = [x.backend for x in self.modules() if isinstance(x, WeightedLayer)]
        backends = backends or [target.select_backend(keep_float32=True)]
        self.backend = backends[0] if len({x.name for x in backends}) == 1 else TORCH

    def replace_parameter(self, name: str, value: Any) -> None:
        """Store a derived weight as a plain attribute, which may have any type."""
        delattr(self, name)
        vars(self)[name] = value


class WeightedLayer(BackendModule):
    """A linear layer or convolution, whose backend packs its weight."""

    keep_float32 = False  # at every precision of the model

    def select_dtype(self, target: Target) -> torch.dtype:
        return torch.float32 if self.keep_float32 else target.dtype

    def replace_weights(self, weight: Any, bias: Tensor | None) -> None:
        self.replace_parameter("weight", weight)
        self.replace_parameter("bias", bias)


class CheckpointedBlock(BackendModule):
    """A large residual block, with the attributes that `Network.configure_training` sets."""

    use_checkpointing = False
    preserve_rng_state = False  # dropout needs it; CUDA graphs cannot capture it

    def run_checkpointed(self, function: Callable[..., Tensor], *arguments: Any) -> Tensor:
        if not self.use_checkpointing:
            return function(*arguments)
        return checkpoint(
            function, *arguments, use_reentrant=False, preserve_rng_state=self.preserve_rng_state
        )


def prepare_for_inference[Module: nn.Module](module: Module, target: Target) -> Module:
    """Replace the module's weights with derived ones. The original tensors are not modified."""
    with torch.no_grad():
        _prepare_module(module.eval().requires_grad_(False), target)
    return module


def copy_modules[Module: nn.Module](module: Module) -> Module:
    """A copy of the module tree, with separate attributes and hooks, that shares all tensors."""
    clone = copy.copy(module)
    vars(clone).update({k: v.copy() for k, v in vars(module).items() if isinstance(v, dict)})
    for name, child in module.named_children():
        clone.add_module(name, copy_modules(child))
    return clone


def _prepare_module(module: nn.Module, target: Target) -> None:
    if isinstance(module, BackendModule):
        module.prepare_weights(target)
    else:
        _prepare_children(module, target)


def _prepare_children(module: nn.Module, target: Target) -> None:
    for name, parameter in list(module.named_parameters(recurse=False)):
        setattr(module, name, nn.Parameter(parameter.to(target.device), requires_grad=False))
    for child in module.children():
        _prepare_module(child, target)
