"""The settings that a recipe leaves open, chosen from the model, the data and the machine."""

import math
from collections import defaultdict
from dataclasses import replace
from typing import Any, Literal

import numpy as np
import torch

from deixis.checkpoints.checkpoint import Checkpoint
from deixis.core.errors import TrainingError
from deixis.training.data.sources import TrainingData
from deixis.training.data.splitting import WarningCallback
from deixis.training.model.initial_model import InitialModel
from deixis.training.recipe import Recipe

_CPU_SIZES = (384, 640)
_CHECKPOINTING_MEMORY_BYTES = 30 << 30
_OBJECT_PIXELS = 40  # that the objects of a small class should measure
# For adding a class to a text model. A weaker box term lets the old classes' boxes drift, and the
# higher rate and class weight let the new class be learned against it.
_EXTENSION_LOSS_WEIGHTS = {"class": 6.0, "distillation_class": 3.0, "distillation_box": 120.0}
_EXTENSION_RATE, _EXTENSION_STEPS = 3e-4, 300
_HEAD_EPOCHS, _MAX_HEAD_STEPS = 2, 500
_SMALL_DATA_STEPS, _MIN_EPOCHS, _MAX_EPOCHS, _MIN_STEPS = 1500, 12, 100, 200


def choose_tuning(base: Checkpoint | None, data: TrainingData) -> Literal["full", "head"]:
    """Adding rows to a frozen closed-set model preserves its classes on every image. Distillation
    preserves only those that the training images show."""
    adds_rows = base and base.card.classes and data.kept_classes and data.new_classes
    return "head" if adds_rows else "full"


def resolve_defaults(
    recipe: Recipe,
    initial: InitialModel,
    data: TrainingData,
    device: torch.device,
    world_size: int,
    warn: WarningCallback,
) -> Recipe:
    micro_batch_count = world_size * recipe.accumulation
    batch_size = recipe.batch_size or micro_batch_count * math.ceil(4 / micro_batch_count)
    if batch_size % micro_batch_count:
        raise TrainingError(
            f"batch_size must be a multiple of {micro_batch_count} ({world_size} processes × "
            f"accumulation {recipe.accumulation}), got {batch_size}."
        )
    _warn_about_query_limit(initial, data, warn)
    extends_labels = _extends_label_list(initial, data) and recipe.tuning in ("full", "frozen")
    if extends_labels:
        recipe = replace(
            recipe,
            rate=_EXTENSION_RATE if recipe.rate is None else recipe.rate,
            loss_weights=_EXTENSION_LOSS_WEIGHTS | recipe.loss_weights,
        )
    defaults: dict[str, Any] = {
        "batch_size": batch_size,
        "denoising": 0 if extends_labels else 100,
        # The old classes' boxes settle as the rate decays, which few images cannot measure.
        "validations": 1 if extends_labels else 10,
        "size": _choose_image_size(initial, data, device),
        "quality_targets": initial.checkpoint.architecture.traits.is_deformable,
        "dense_targets": "object_queries" in initial.new_tensor_names,
        "frozen_stages": 0 if "backbone.stem.weight" in initial.new_tensor_names else 1,
        "recompute": device.type == "cuda"
        and _get_total_memory(device) < _CHECKPOINTING_MEMORY_BYTES,
        **_choose_learning_rates(recipe, initial),
    }
    recipe = replace(recipe, **{k: x for k, x in defaults.items() if getattr(recipe, k) is None})
    recipe = replace(recipe, cuda_graphs=recipe.cuda_graphs and device.type == "cuda")
    if recipe.minutes or recipe.steps:
        return recipe
    steps_per_epoch = math.ceil(len(data) / batch_size)
    default_steps = max(
        _MIN_EPOCHS * steps_per_epoch,
        min(_SMALL_DATA_STEPS, _MAX_EPOCHS * steps_per_epoch),
        _MIN_STEPS,
    )
    if extends_labels:
        default_steps = min(default_steps, max(_MIN_EPOCHS * steps_per_epoch, _EXTENSION_STEPS))
    if recipe.tuning == "head":
        default_steps = min(_HEAD_EPOCHS * steps_per_epoch, _MAX_HEAD_STEPS)
    return replace(
        recipe, steps=math.ceil(recipe.epochs * steps_per_epoch) if recipe.epochs else default_steps
    )


def _extends_label_list(initial: InitialModel, data: TrainingData) -> bool:
    """Whether the run adds classes to a text model's labels, and distils some of the old ones."""
    return bool(
        initial.base and initial.base.card.labels and data.kept_classes and data.new_classes
    )


def _get_total_memory(device: torch.device) -> int:
    return torch.cuda.get_device_properties(device).total_memory


def _choose_image_size(initial: InitialModel, data: TrainingData, device: torch.device) -> int:
    """On the CPU, as small as the objects allow: more steps gain more than more pixels.

    Kept classes need the size that they were trained at.
    """
    model_size = initial.checkpoint.card.size
    card = initial.checkpoint.card
    if device.type != "cpu" or data.kept_classes & {*card.labels, *card.classes.values()}:
        return model_size
    sides = defaultdict(list)
    for detections in (sample.detections for sample in data.survey()):
        relative = np.sqrt((detections.boxes[:, 2:] - detections.boxes[:, :2]).prod(1)) / min(
            detections.image_size
        )
        for label, side in zip(detections.labels, relative.tolist(), strict=True):
            sides[label if detections.caption is None else ""].append(side)
    median_sides = [np.median(class_sides) for class_sides in sides.values()] or [1]
    small_side = max(float(np.quantile(median_sides, 0.25, method="lower")), 1e-3)
    return min(model_size, int(np.clip(round(_OBJECT_PIXELS / small_side / 32) * 32, *_CPU_SIZES)))


def _choose_learning_rates(recipe: Recipe, initial: InitialModel) -> dict[str, float]:
    rate = recipe.rate
    if rate is None:
        rate = {"lora": 5e-4, "prompt": 2e-3}.get(
            recipe.tuning or "", 1e-4 if initial.base else 4e-4
        )
    return {
        "rate": rate,
        "backbone_rate": rate if "backbone.stem.weight" in initial.new_tensor_names else 0.3 * rate,
        "text_rate": rate if "text_encoder.words" in initial.new_tensor_names else 0,
        "head_rate": max(rate, 1e-3) if initial.base else rate,
    }


def _warn_about_query_limit(
    initial: InitialModel, data: TrainingData, warn: WarningCallback
) -> None:
    queries = initial.checkpoint.architecture.queries
    object_counts = np.array([len(sample.detections) for sample in data.survey()])
    if overflow_count := int((object_counts > queries).sum()):
        warn(
            f"{overflow_count:,} images have more objects than the model's {queries} queries. "
            "Cut them into tiles, or train a model with more queries."
        )
