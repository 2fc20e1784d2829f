"""From gradients to new weights: clipping, the schedule, the optimisers and the moving average."""

from collections import defaultdict
from typing import Any

import torch
from torch import Tensor

from deixis.training.model.initial_model import InitialModel
from deixis.training.model.trainable_parameters import get_learning_rate
from deixis.training.optim.muon import Muon
from deixis.training.recipe import Recipe

_FINAL_FACTOR = 0.02
_MIN_MUON_SIDE = 16


def compute_learning_rate_factor(recipe: Recipe, progress: float) -> float:
    """The factor of the learning rates at this fraction of the budget."""
    warm_up_factor = min(1, 0.01 + progress / recipe.warm_up) if recipe.warm_up else 1
    if progress <= recipe.decay_from:
        return warm_up_factor
    if recipe.decay == "tenth":
        return warm_up_factor / 10
    return warm_up_factor * max(_FINAL_FACTOR, (1 - progress) / max(1e-9, 1 - recipe.decay_from))


class WeightUpdater:
    def __init__(
        self, trained: dict[str, Tensor], initial: InitialModel, recipe: Recipe, dtype: torch.dtype
    ) -> None:
        self._recipe, self._trained = recipe, trained
        self._names = [name for name, x in trained.items() if x.requires_grad]
        self._weights = [trained[name] for name in self._names]
        self._averages = [x.detach().clone() if recipe.ema else x.data for x in self._weights]
        grouped = defaultdict(list)
        for name, weight in zip(self._names, self._weights, strict=True):
            is_matrix = name.endswith(".weight") and weight.ndim > 1
            is_hidden = is_matrix and min(weight.flatten(1).shape) >= _MIN_MUON_SIDE
            uses_muon = recipe.optimizer == "muon" and is_hidden and "class_head" not in name
            decay = recipe.weight_decay if is_matrix else 0
            grouped[uses_muon, get_learning_rate(name, initial, recipe), decay].append(weight)
        groups: dict[bool, list[dict[str, Any]]] = {False: [], True: []}
        for (uses_muon, rate, decay), weights in grouped.items():
            groups[uses_muon].append({"params": weights, "rate": rate, "weight_decay": decay})
        self.optimizers: list[torch.optim.Optimizer] = [
            torch.optim.AdamW(groups[False], fused=True)
        ]
        if groups[True]:
            exact = dtype != torch.bfloat16
            self.optimizers.append(Muon(groups[True], torch.float32 if exact else dtype))

    def clip_gradients(self) -> Tensor:
        """The gradients' norm before clipping."""
        return torch.nn.utils.clip_grad_norm_(self._weights, self._recipe.clip, foreach=True)

    def update_weights(self, step: int, progress: float) -> None:
        for optimizer in self.optimizers:
            for group in optimizer.param_groups:
                group["lr"] = group["rate"] * compute_learning_rate_factor(self._recipe, progress)
            optimizer.step()
        if self._recipe.ema:  # early on, the average spans about the last tenth of the run
            decay = min(self._recipe.ema, (1 + step) / (10 + step))
            torch._foreach_lerp_(self._averages, [x.data for x in self._weights], 1 - decay)

    def copy_averaged_weights(self) -> dict[str, Tensor]:
        """A copy of the trained tensors as they are validated and saved."""
        tensors = self._trained | dict(zip(self._names, self._averages, strict=True))
        return {name: x.to("cpu", copy=True) for name, x in tensors.items()}

    def get_state(self) -> dict[str, Any]:
        return {
            "weights": dict(zip(self._names, (x.data for x in self._weights), strict=True)),
            "averages": dict(zip(self._names, self._averages, strict=True)),
            "optimizers": [optimizer.state_dict() for optimizer in self.optimizers],
        }

    def load_state(self, state: dict[str, Any]) -> None:
        for name, weight, average in zip(self._names, self._weights, self._averages, strict=True):
            weight.data.copy_(state["weights"][name])
            average.copy_(state["averages"][name])
        for optimizer, optimizer_state in zip(self.optimizers, state["optimizers"], strict=True):
            optimizer.load_state_dict(optimizer_state)
