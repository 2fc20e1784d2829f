"""One pass of training: from a batch to the terms of its loss."""

from dataclasses import dataclass, replace
from functools import cache, partial

import torch
from torch import Tensor, nn

from deixis.checkpoints.checkpoint import Checkpoint
from deixis.networks.base import DeformableNetwork, DenseNetwork, Outputs
from deixis.nn.positions import ImageFeatures
from deixis.training.data.batches import Batch
from deixis.training.data.targets import BatchCounts
from deixis.training.losses.distillation import compute_distillation_losses
from deixis.training.losses.matching import gather_matched, match_queries
from deixis.training.losses.objective import Objective, Predictions, Terms
from deixis.training.model.compute_weights import WorkingCopy
from deixis.training.model.denoising import build_noised_queries
from deixis.training.recipe import Recipe


@dataclass(frozen=True)
class ForwardOutputs:
    """All that comes before the matching."""

    image: ImageFeatures
    outputs: Outputs
    predicted: Predictions
    denoised: Predictions | None
    costs: Tensor
    teacher: Predictions | None = None


class TrainingModule(nn.Module):
    """Its parameters are the trained tensors alone."""

    def __init__(
        self,
        checkpoint: Checkpoint,
        trained: dict[str, Tensor],
        recipe: Recipe,
        device: torch.device,
        dtype: torch.dtype,
    ) -> None:
        super().__init__()
        self.device = device
        self.trained = {
            name: nn.Parameter(x.to(device)) if x.is_floating_point() else x.to(device)
            for name, x in trained.items()
        }
        self.weights = nn.ParameterList(x for x in self.trained.values() if x.requires_grad)
        self.copy = WorkingCopy(checkpoint, trained, device, dtype)
        self.copy.network.configure_training(
            dtype, recipe.dropout, recipe.drop_path, bool(recipe.recompute)
        )
        # Built on first use, as a plain attribute and not a submodule.
        self._get_teacher = cache(partial(WorkingCopy, checkpoint, {}, device, dtype))
        self._has_dense_targets = recipe.dense_targets
        card, traits = checkpoint.card, checkpoint.architecture.traits
        self.objective = Objective(traits, bool(recipe.quality_targets), list(card.answers))
        self._mean, self._std = (
            255 * torch.tensor(x, device=device) for x in (card.mean, card.std)
        )

    def forward(self, batch: Batch, counts: BatchCounts) -> Terms:
        forward_outputs = self.compute_outputs(batch)
        matches = match_queries(forward_outputs.costs, batch.targets.valid)
        return self.compute_losses(forward_outputs, batch, matches, counts)

    def compute_outputs(self, batch: Batch) -> ForwardOutputs:
        self.copy.refresh_weights(self.trained)
        network, noise = self.copy.network, batch.noise
        pixels = (batch.pixels - self._mean) / self._std
        if batch.padding is not None:
            pixels = pixels.masked_fill(batch.padding[..., None], 0)
        image = network.encode_image(pixels.permute(0, 3, 1, 2), batch.padding)
        text = None if batch.tokens is None else network.encode_text(batch.tokens)
        if noise is not None and isinstance(network, DeformableNetwork):
            embeddings = text.values.detach() if text else vars(network)["denoising_labels"]
            slots, queries = batch.targets.valid.shape[1], network.architecture.queries
            noised = build_noised_queries(noise, embeddings, slots, queries)
            outputs = network.decode(image, text, True, noised)
        else:
            outputs = network.decode(image, text, True)
        predicted, denoised = Predictions.split_outputs(
            outputs, noise.anchors.shape[1] if noise else 0
        )
        costs = self.objective.compute_costs(predicted, batch.targets)
        teacher = None
        if batch.targets.distilled is not None:
            with torch.no_grad():
                run_teacher = self._get_teacher().network
                teacher_outputs = run_teacher(
                    pixels.permute(0, 3, 1, 2), batch.tokens, batch.padding
                )
            teacher, _ = Predictions.split_outputs(teacher_outputs, 0)
        return ForwardOutputs(image, outputs, predicted, denoised, costs, teacher)

    def compute_losses(
        self, forward_outputs: ForwardOutputs, batch: Batch, matches: Tensor, counts: BatchCounts
    ) -> Terms:
        objective, targets, outputs = self.objective, batch.targets, forward_outputs.outputs
        terms = objective.compute_detection_losses(
            forward_outputs.predicted, targets, matches, counts
        )
        if forward_outputs.teacher is not None:
            terms |= compute_distillation_losses(
                forward_outputs.predicted,
                forward_outputs.teacher,
                targets,
                matches[-1],
                counts,
                objective.traits.uses_softmax,
            )
        if forward_outputs.denoised is not None:
            terms |= objective.compute_denoising_losses(forward_outputs.denoised, targets, counts)
        if self._has_dense_targets and isinstance(network := self.copy.network, DenseNetwork):
            tokens = network.predict(outputs.memory[:, : forward_outputs.image.tokens.shape[1]])
            predicted, _ = Predictions.split_outputs(replace(outputs, layers=[tokens]), 0)
            terms |= objective.compute_dense_losses(
                predicted, forward_outputs.image, targets, counts
            )
        if (mask_head := self.copy.network.mask_head) is not None:
            queries = gather_matched(outputs.last.queries[None], matches[-1:])[0]
            logits = mask_head(queries, outputs.memory, forward_outputs.image)
            terms |= objective.compute_mask_losses(logits, targets, matches[-1], counts)
        if targets.answers is not None:
            terms |= objective.compute_question_losses(outputs.answers, targets.answers, counts)
        return terms
