"""Muon (Jordan et al., 2024): momentum, made orthogonal. Networks that start from nothing learn
in fewer steps with it. Unlike torch's, this one takes convolutions, and matrices of one shape
together."""

from collections import defaultdict
from typing import Any

import torch
from torch import Tensor

_NEWTON_SCHULZ = (3.4445, -4.7750, 2.0315)
_MOMENTUM = 0.95


class Muon(torch.optim.Optimizer):
    """Updates are scaled to the size of AdamW's, so the same rates serve."""

    def __init__(self, groups: list[dict[str, Any]], dtype: torch.dtype) -> None:
        super().__init__(groups, {})
        self._dtype = dtype

    @torch.no_grad()
    def step(self, closure: None = None) -> None:  # type: ignore[override]
        for group in self.param_groups:
            weights_by_shape = defaultdict(list)
            for weight in group["params"]:
                weights_by_shape[len(weight), weight[0].numel()].append(weight)
            for shape, weights in weights_by_shape.items():
                gradients = torch.stack([weight.grad.view(shape) for weight in weights])
                state = self.state[weights[0]]
                if not state:
                    state["momentum"] = torch.zeros_like(gradients)
                momentum = state["momentum"].lerp_(gradients, 1 - _MOMENTUM)
                updates = _orthogonalize_matrices(gradients.lerp_(momentum, _MOMENTUM), self._dtype)
                torch._foreach_mul_(weights, 1 - group["lr"] * group["weight_decay"])
                steps = [x.view_as(weight) for x, weight in zip(updates, weights, strict=True)]
                torch._foreach_add_(weights, steps, alpha=-0.2 * max(shape) ** 0.5 * group["lr"])


def _orthogonalize_matrices(matrices: Tensor, dtype: torch.dtype) -> Tensor:
    """[N, R, C], with every singular value brought near one."""
    is_tall = matrices.shape[1] > matrices.shape[2]
    x = (matrices / (matrices.norm(dim=(1, 2), keepdim=True) + 1e-12)).to(dtype)
    x, (a, b, c) = x.mT if is_tall else x, _NEWTON_SCHULZ
    for _ in range(5):
        gram = x @ x.mT
        x = torch.baddbmm(x, torch.baddbmm(gram, gram, gram, beta=b, alpha=c), x, beta=a)
    return (x.mT if is_tall else x).to(torch.float32, memory_format=torch.contiguous_format)
