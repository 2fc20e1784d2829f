"""From a model's name and the data to the initial model and a complete recipe."""

from dataclasses import dataclass, replace

import torch

from deixis.backends.devices import choose_precision
from deixis.core.errors import TrainingError
from deixis.predict.loading import ModelLike
from deixis.predict.model import Model
from deixis.training.data import kept_classes
from deixis.training.data.sources import TrainingData
from deixis.training.data.splitting import WarningCallback
from deixis.training.model.initial_model import (
    InitialModel,
    create_initial_model,
    get_model_name,
    open_base_model,
)
from deixis.training.recipe import RUN_FORMAT, Recipe
from deixis.training.recipe_defaults import choose_tuning, resolve_defaults


@dataclass(frozen=True)
class TrainingSetup:
    initial: InitialModel
    data: TrainingData
    recipe: Recipe  # with every default resolved

    def probe_base_model(
        self, device: torch.device, precision: str, warn: WarningCallback
    ) -> "TrainingSetup":
        """Decide which classes are distilled. This runs the base model on some images."""
        base, data = self.initial.base, self.data
        is_mixed = len(data.sources) > 1 and base and (base.card.labels or base.card.classes)
        if not (base and self.recipe.keep_classes and (data.kept_classes or is_mixed)):
            return self
        model = Model(base, device, precision)
        return replace(self, data=kept_classes.probe_base_model(data, model, self.recipe, warn))

    def with_recipe(self, recipe: Recipe) -> "TrainingSetup":
        """The model will expect images as they are trained on: at this size, and not stretched."""
        checkpoint = self.initial.checkpoint
        card = replace(checkpoint.card, size=recipe.size or checkpoint.card.size)
        card = card if recipe.tuning == "head" else replace(card, aspect_ratio=None)
        initial = replace(self.initial, checkpoint=replace(checkpoint, card=card))
        return TrainingSetup(initial, self.data, recipe)


def choose_training_precision(name: str, device: torch.device) -> str:
    precision = choose_precision(name, device)
    if precision not in ("float32", "bfloat16", "float16"):
        raise TrainingError(f"precision must be auto, float32, bfloat16 or float16, got {name}.")
    return precision


def prepare_training(
    model: ModelLike,
    architecture: str | None,
    data: TrainingData,
    recipe: Recipe,
    device: torch.device,
    world_size: int,
    warn: WarningCallback,
    run_format: int = RUN_FORMAT,
) -> TrainingSetup:
    base = open_base_model(model, architecture, recipe, warn)
    if recipe.keep_classes is None:
        reads_text = base is not None and base.architecture.traits.reads_text
        recipe = replace(recipe, keep_classes=reads_text and run_format > 1)
    if run_format > 1:
        data = kept_classes.inherit_classes(data, base, recipe)
    recipe = replace(recipe, tuning=recipe.tuning or choose_tuning(base, data))
    initial = create_initial_model(get_model_name(model), base, recipe, data, warn)
    return TrainingSetup(initial, data, recipe).with_recipe(
        resolve_defaults(recipe, initial, data, device, world_size, warn)
    )
