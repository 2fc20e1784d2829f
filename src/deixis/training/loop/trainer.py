"""One update, over all accumulation steps and processes."""

import math
from contextlib import nullcontext
from typing import Any

import torch
from torch import Tensor

from deixis.training.data.batches import Batch
from deixis.training.data.targets import BatchCounts, count_targets
from deixis.training.loop.cuda_graphs import GraphedPasses
from deixis.training.loop.distributed import DistributedContext
from deixis.training.losses.objective import Terms, compute_total_loss
from deixis.training.model.training_module import TrainingModule
from deixis.training.optim.optimizer import WeightUpdater
from deixis.training.recipe import Recipe

# Every process reports all of these, whatever its batch contains.
TERMS = (
    *("class", "l1", "giou", "denoising_class", "denoising_l1", "denoising_giou"),
    *("alignment", "referred", "mask_focal", "mask_dice", "answer", "dense_class", "dense_giou"),
    *("distillation_class", "distillation_box"),
)


class Trainer:
    def __init__(
        self,
        module: TrainingModule,
        updater: WeightUpdater,
        distributed: DistributedContext,
        recipe: Recipe,
        dtype: torch.dtype,
    ) -> None:
        self.module, self.updater = module, updater
        self._distributed, self._recipe = distributed, recipe
        self._parallel = distributed.wrap_module(module)
        self.scaler = torch.amp.GradScaler(
            distributed.device.type, 2.0**10, enabled=dtype == torch.float16
        )
        can_capture = (
            distributed.world_size == recipe.accumulation == 1 and not self.scaler.is_enabled()
        )
        self._graphed = None
        if recipe.cuda_graphs and can_capture:
            self._graphed = GraphedPasses(module, recipe.loss_weights)

    def compute_gradients(self, batches: list[Batch]) -> Tensor:
        """Sets the gradients of the global batch's loss, and returns that loss and its `TERMS`."""
        distributed, queries = self._distributed, self.module.copy.network.architecture.queries
        local_counts = sum(torch.stack(count_targets(batch.targets, queries)) for batch in batches)
        counts = BatchCounts(
            *distributed.reduce_sum(torch.as_tensor(local_counts).to(distributed.device).float())
        )
        self.module.zero_grad()
        if self._graphed and batches[0].targets.distilled is None:  # it matches on the CPU
            return self._summarize_terms(
                self._graphed.run_pass(batches[0].to(distributed.device), counts)
            )
        summaries = []
        for batch in batches:
            is_last = batch is batches[-1]
            with nullcontext() if is_last else getattr(self._parallel, "no_sync", nullcontext)():
                terms = self._parallel(batch.to(distributed.device), counts)
                # Processes average their gradients, where these losses add up.
                loss = compute_total_loss(terms, self._recipe.loss_weights) * distributed.world_size
                self.scaler.scale(loss).backward()
            summaries.append(self._summarize_terms(terms))
        return distributed.reduce_sum(torch.stack(summaries).sum(0))

    def run_step(self, batches: list[Batch], step: int, progress: float) -> dict[str, float] | None:
        """The losses; or None, with the weights untouched, if they are not finite."""
        seed = (
            (self._recipe.seed << 32) + step * self._distributed.world_size + self._distributed.rank
        )
        self._get_generator().manual_seed(hash((seed,)) % 2**31)  # for dropout
        summary = self.compute_gradients(batches)
        for optimizer in self.updater.optimizers:
            self.scaler.unscale_(optimizer)
        norm, *values = torch.cat([self.updater.clip_gradients()[None], summary]).tolist()
        self.scaler.update()
        if math.isfinite(norm + values[0]):
            self.updater.update_weights(step, progress)
        elif not (math.isfinite(values[0]) and self.scaler.get_scale() > 1):
            return None  # else float16 overflowed, and the next step has a smaller scale
        return {name: x for name, x in zip(("loss", *TERMS), values, strict=True) if x}

    def get_state(self) -> dict[str, Any]:
        return {**self.updater.get_state(), "scaler": self.scaler.state_dict()}

    def load_state(self, state: dict[str, Any]) -> None:
        self.updater.load_state(state)
        if state["scaler"]:
            self.scaler.load_state_dict(state["scaler"])

    def _get_generator(self) -> torch.Generator:
        if self._distributed.device.type != "cuda":
            return torch.default_generator
        return torch.cuda.default_generators[torch.cuda.current_device()]

    @torch.no_grad()
    def _summarize_terms(self, terms: Terms) -> Tensor:
        """The total loss, and each term of the last layer."""
        total = compute_total_loss(terms, self._recipe.loss_weights)
        zero = torch.zeros_like(total)
        return torch.stack([total, *(terms[name][-1] if name in terms else zero for name in TERMS)])
