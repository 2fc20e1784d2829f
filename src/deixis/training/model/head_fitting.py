"""Fitting a class head to the cached query features of a frozen network.

A detector that was trained on other classes often has boxes on the new objects already, so a
linear fit to those queries' features takes seconds.
"""

import time
from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace

import torch
from torch import Tensor

from deixis.training.data.batch_sampler import BatchSampler
from deixis.training.data.targets import Targets
from deixis.training.loop.run_directory import Progress
from deixis.training.losses.matching import match_queries, scatter_to_queries
from deixis.training.losses.objective import Predictions
from deixis.training.model.initial_model import InitialModel
from deixis.training.model.training_module import TrainingModule
from deixis.training.recipe import Recipe

_WARM_START_IMAGES, _WARM_START_ITERATIONS, _WARM_START_PENALTY = 32, 40, 0.02
_MATCHING_ROUNDS, _ITERATIONS, _PENALTY = 3, 60, 0.01
_MAX_CACHED_STEPS = 1000
_FEATURE_BUDGET_FRACTION = 0.6  # of `minutes`; the fit and the validation take the rest


@dataclass(frozen=True)
class _CachedBatch:
    features: Tensor  # [B, Q, C]
    boxes: Tensor  # [B, Q, 4]
    targets: Targets


def warm_start_class_head(module: TrainingModule, sampler: BatchSampler, image_count: int) -> None:
    """Fit all of DETR's head, so that the first updates do not follow a random head's gradients."""
    if "class_head.bias" not in module.trained:
        return
    batches: list[_CachedBatch] = []
    for step in range(sampler.steps_per_epoch):
        batches += _compute_features(module, sampler, step)
        if sum(len(x.boxes) for x in batches) >= min(image_count, _WARM_START_IMAGES):
            break
    weight, bias = (module.trained[f"class_head.{leaf}"] for leaf in ("weight", "bias"))
    anchor = weight.detach().clone()
    compute_loss = _match_objects(module, batches, weight, bias)
    _minimize(
        lambda: compute_loss(weight, bias) + _WARM_START_PENALTY * (weight - anchor).square().sum(),
        [weight, bias],
        _WARM_START_ITERATIONS,
    )


def fit_new_class_rows(
    module: TrainingModule,
    sampler: BatchSampler,
    initial: InitialModel,
    recipe: Recipe,
    progress: Progress,
    start_time: float,
) -> Iterator[None]:
    """Fit the last head's rows of the new classes, and yield after each change of `progress`.

    Every other weight is unchanged, so the boxes and the old classes' logits are too.
    """
    batches: list[_CachedBatch] = []
    while progress.done < 1:
        batches += _compute_features(module, sampler, progress.step)
        progress.step, progress.seconds = progress.step + 1, time.monotonic() - start_time
        progress.done = progress.step / min(recipe.steps or _MAX_CACHED_STEPS, _MAX_CACHED_STEPS)
        if recipe.minutes:
            elapsed = progress.seconds / (60 * recipe.minutes * _FEATURE_BUDGET_FRACTION)
            progress.done = min(1, max(progress.done, elapsed))
        yield
    head = max(name for name in module.trained if name.startswith("class_head")).rpartition(".")[0]
    weight, bias = (module.trained[f"{head}.{leaf}"].data for leaf in ("weight", "bias"))
    rows = torch.tensor(initial.new_outputs, device=weight.device)
    new_weight, new_bias = weight[rows].requires_grad_(), bias[rows].requires_grad_()
    anchor = weight[rows]

    def compute_objective() -> Tensor:
        loss = compute_loss(
            weight.index_copy(0, rows, new_weight), bias.index_copy(0, rows, new_bias)
        )
        return loss + _PENALTY * (new_weight - anchor).square().sum()

    for _ in range(_MATCHING_ROUNDS):  # a better head changes which query matches each object
        compute_loss = _match_objects(module, batches, weight, bias)
        loss = _minimize(compute_objective, [new_weight, new_bias], _ITERATIONS)
        weight[rows], bias[rows] = new_weight.detach(), new_bias.detach()
    progress.losses.append({"step": progress.step, "loss": loss})
    progress.seconds = time.monotonic() - start_time


@torch.no_grad()
def _compute_features(
    module: TrainingModule, sampler: BatchSampler, step: int
) -> Iterator[_CachedBatch]:
    for batch in (batch.to(module.device) for batch in sampler[step].batches):
        last = module.compute_outputs(replace(batch, noise=None)).outputs.last
        yield _CachedBatch(last.queries.float(), last.boxes, batch.targets)


@torch.no_grad()
def _match_objects(
    module: TrainingModule, batches: list[_CachedBatch], weight: Tensor, bias: Tensor
) -> Callable[[Tensor, Tensor], Tensor]:
    """Match with this head, and return the mean class loss as a function of any head."""
    objective, maps, known = module.objective, [], []
    for batch in batches:
        predicted = Predictions((batch.features @ weight.T + bias)[None], batch.boxes[None])
        matches = match_queries(
            objective.compute_costs(predicted, batch.targets), batch.targets.valid
        )
        positive_map = scatter_to_queries(
            batch.targets.positive_map[None], matches, batch.boxes.shape[1]
        )
        maps.append(positive_map[0])
        known.append(batch.targets.get_supervised_outputs(positive_map[0]))
    features, positive_map = torch.cat([x.features for x in batches]), torch.cat(maps)
    is_supervised = torch.cat([x.expand_as(y) for x, y in zip(known, maps, strict=True)])
    object_count = positive_map.any(-1).sum().clamp(min=1)

    def compute_loss(weight: Tensor, bias: Tensor) -> Tensor:
        logits = features @ weight.T + bias
        return (
            objective.compute_class_loss(logits, positive_map, None, is_supervised).sum()
            / object_count
        )

    return compute_loss


def _minimize(compute_loss: Callable[[], Tensor], weights: list[Tensor], iterations: int) -> float:
    optimizer = torch.optim.LBFGS(weights, max_iter=iterations, line_search_fn="strong_wolfe")

    def compute_gradients() -> Tensor:
        optimizer.zero_grad()
        loss = compute_loss()
        loss.backward()
        return loss

    optimizer.step(compute_gradients)
    optimizer.zero_grad()
    return compute_loss().item()
