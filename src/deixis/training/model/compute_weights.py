"""The network that training runs. Its weights are derived, for each pass, from the float32
ones that are trained: adapters are merged, batch norms folded and layers cast to 16 bits,
exactly as in inference."""

from collections import defaultdict
from collections.abc import Mapping, Sequence
from typing import Any

import torch
from torch import Tensor

from deixis.checkpoints.adapters import compute_adapted_tensors
from deixis.checkpoints.checkpoint import Checkpoint
from deixis.nn.layers import Conv, FrozenBatchNorm, Linear


class WorkingCopy:
    def __init__(
        self,
        checkpoint: Checkpoint,
        trained: Mapping[str, Tensor],
        device: torch.device,
        dtype: torch.dtype,
    ) -> None:
        self.network = checkpoint.network(copy=False)
        self._modules = dict(self.network.named_modules())
        self._norms: dict[str, FrozenBatchNorm] = {}
        self._dtypes: dict[str, torch.dtype] = {}
        for name, module in self._modules.items():
            module._parameters.clear()
            module._buffers.clear()
            if isinstance(module, Conv) and module.norm is not None:
                self._norms[name], module.norm = module.norm, None
            if isinstance(module, Linear | Conv):
                module.bias = None
                if not module.keep_float32:
                    self._dtypes |= {f"{name}.weight": dtype, f"{name}.bias": dtype}
        self._base = {name: x.to(device, torch.float32) for name, x in checkpoint.tensors.items()}
        self._derive_weights(self._base)
        needed = {key.partition(":")[0] for key in trained if ":" in key}
        self._base = {name: x for name, x in self._base.items() if name in needed}

    def refresh_weights(self, trained: Mapping[str, Tensor]) -> None:
        self._derive_weights(compute_adapted_tensors(self._base, trained))

    def _derive_weights(self, tensors: Mapping[str, Tensor]) -> None:
        tensors = dict(tensors)
        self._assign_tensors(
            {name: tensors.pop(name) for name in list(tensors) if self._is_in_norm(name)}
        )
        for name, norm in self._norms.items():
            if (weight := tensors.get(f"{name}.weight")) is not None:
                tensors[f"{name}.weight"], tensors[f"{name}.bias"] = norm.fold(weight)
        dtypes = [self._dtypes.get(name, torch.float32) for name in tensors]
        self._assign_tensors(
            dict(zip(tensors, _CastWeights.apply(dtypes, *tensors.values()), strict=True))
        )

    def _is_in_norm(self, name: str) -> bool:
        return isinstance(self._modules[name.rpartition(".")[0]], FrozenBatchNorm)

    def _assign_tensors(self, tensors: Mapping[str, Tensor]) -> None:
        for name, tensor in tensors.items():
            owner, _, leaf = name.rpartition(".")
            vars(self._modules[owner])[leaf] = tensor


class _CastWeights(torch.autograd.Function):
    """Copies all weights at once, with few kernel launches. A weight that a pass does not use
    gets a zero gradient, so that processes never wait for each other's."""

    @staticmethod
    def forward(context: Any, dtypes: list[torch.dtype], *weights: Tensor) -> tuple[Tensor, ...]:
        copies = _copy_tensors(weights, dtypes, torch.channels_last)
        frozen = (
            x for x, needs in zip(copies, context.needs_input_grad[1:], strict=True) if not needs
        )
        context.mark_non_differentiable(*frozen)
        return copies

    @staticmethod
    def backward(context: Any, *gradients: Tensor) -> tuple[Tensor | None, ...]:
        return None, *_copy_tensors(
            gradients, [torch.float32] * len(gradients), torch.contiguous_format
        )


def _copy_tensors(
    tensors: Sequence[Tensor], dtypes: Sequence[torch.dtype], layout: torch.memory_format
) -> tuple[Tensor, ...]:
    copies, groups = [], defaultdict(list)
    for tensor, dtype in zip(tensors, dtypes, strict=True):
        if tensor.ndim == 4:
            copies.append(tensor.to(dtype, memory_format=layout, copy=True))
        elif tensor.dtype == dtype:
            copies.append(tensor.detach().contiguous())
        else:
            copies.append(
                torch.empty_like(tensor, dtype=dtype, memory_format=torch.contiguous_format)
            )
            groups[tensor.dtype, dtype, tensor.is_contiguous()].append((copies[-1], tensor))
    for pairs in groups.values():
        torch._foreach_copy_([copy for copy, _ in pairs], [source for _, source in pairs])
    return tuple(copies)
