"""The model that a run starts from, with heads that fit its data."""

import os
import re
from collections.abc import Sequence
from dataclasses import dataclass, replace

import torch
from torch import Tensor

from deixis.checkpoints.catalogue import DEFAULT_OPEN_VOCABULARY
from deixis.checkpoints.checkpoint import Checkpoint, ModelMetadata
from deixis.checkpoints.sources import open_checkpoint
from deixis.core.errors import TaskError, TrainingError
from deixis.core.prompt import get_label_key
from deixis.networks.architecture import Architecture
from deixis.networks.families import build_network
from deixis.predict.loading import ModelLike
from deixis.predict.model import Model
from deixis.predict.onnx_model import ExportedModel
from deixis.training.data.sources import TrainingData
from deixis.training.data.splitting import WarningCallback
from deixis.training.model import answers
from deixis.training.model.initialization import initialize_network
from deixis.training.model.model_factory import NEW_NETWORKS, create_new_network
from deixis.training.recipe import Recipe

# The tensors that have one row for each class.
_CLASS_TENSORS = re.compile(
    r"(class_head|selection_class_head|class_heads\.\d+)\.\w+|denoising_labels"
)


@dataclass(frozen=True)
class InitialModel:
    checkpoint: Checkpoint
    base: Checkpoint | None  # the trained model that it derives from
    new_tensor_names: frozenset[str]  # newly initialized, fully or in part
    new_outputs: Sequence[int] = ()  # of a class head, for the classes that `base` lacks


def get_model_name(model: ModelLike) -> str:
    return model.name if isinstance(model, Model) else os.fspath(model)


def open_base_model(
    model: ModelLike, architecture: str | None, recipe: Recipe, warn: WarningCallback
) -> Checkpoint | None:
    """None if `model` names a family, which asks for a new network."""
    name = get_model_name(model)
    if isinstance(model, ExportedModel):
        raise TrainingError(f"model must be trainable, got the ONNX export {name}.")
    if not isinstance(model, Model) and name in NEW_NETWORKS:
        return None
    if recipe.backbone or recipe.text_encoder or recipe.detector:
        raise TrainingError(
            f"{name} has its own backbone and text encoder. For a new network on other ones, "
            f"use -m with one of {', '.join(NEW_NETWORKS)}."
        )
    if recipe.network:
        warn(f"The setting `network` applies to new networks only, and not to {name}.")
    return model.checkpoint if isinstance(model, Model) else open_checkpoint(name, architecture)


def create_initial_model(
    model: str, base: Checkpoint | None, recipe: Recipe, data: TrainingData, warn: WarningCallback
) -> InitialModel:
    old = base or create_new_network(model, recipe, data)
    architecture, card = _adapt_to_data(old, base is None, recipe, data, warn)
    with torch.device("meta"):
        expected = build_network(architecture).state_dict()
    class_tensors = {name for name in expected if card.classes and _CLASS_TENSORS.fullmatch(name)}
    stale = ("answer_heads", "question_queries") if card.answers != old.card.answers else ()
    tensors = {
        name: old.tensors[name]
        for name, empty in expected.items()
        if name in old.tensors
        and old.tensors[name].shape == empty.shape
        and not name.startswith(stale)
    }
    for name in expected.keys() & old.tensors.keys() - tensors.keys() if base is None else ():
        raise TrainingError(
            f"The `network` settings change the shape of the pretrained tensor {name}: expected "
            f"{list(old.tensors[name].shape)}, got {list(expected[name].shape)}."
        )
    rows = _match_class_rows(old.card, card, architecture.class_count if card.classes else 0)
    if rows != list(range(old.architecture.class_count)):
        tensors = {name: x for name, x in tensors.items() if name not in class_tensors}
    new_tensor_names = frozenset(expected.keys() - tensors.keys())
    for name in new_tensor_names & class_tensors & old.tensors.keys():
        tensors[name] = _copy_class_rows(old.tensors[name], rows, old.card, len(expected[name]))
    if tensors.keys() != expected.keys():
        network = initialize_network(architecture, recipe.seed, recipe.dense_targets is not False)
        tensors = network.state_dict() | tensors
    new_outputs = [output for output, row in enumerate(rows) if row is None]
    if old.card.classes and (count := len(card.classes) - len(new_outputs)):
        warn(f"{count} of {len(card.classes)} classes start with their weights from {old.name}.")
    checkpoint = Checkpoint(old.name, architecture, card, dict(tensors), old.tokenizer)
    return InitialModel(checkpoint, base, new_tensor_names, new_outputs)


def _adapt_to_data(
    old: Checkpoint, is_new: bool, recipe: Recipe, data: TrainingData, warn: WarningCallback
) -> tuple[Architecture, ModelMetadata]:
    a, card = old.architecture, old.card
    for dataset in (*(source.dataset for source in data.sources), *data.validation):
        if dataset.task == "ask" and "ask" not in a.traits.tasks:
            raise TaskError(f"{dataset.path} has questions. Train an MDETR, such as -m mdetr.")
        if dataset.task in ("ground", "refer") and not a.text:
            raise TaskError(
                f"{dataset.path} has captions, and {old.name} reads no text. "
                f"Train a model such as {DEFAULT_OPEN_VOCABULARY} or mdetr-r101."
            )
    a = replace(a, masks=_should_train_masks(old, recipe, data, warn))
    thresholds = {name: x for name, x in card.thresholds.items() if name in data.kept_classes}
    card = replace(card, thresholds=thresholds)
    if not a.text:
        # With kept classes, the base model's come first and retain their ids.
        outputs = list(card.classes) if data.kept_classes else []
        first_free = a.class_count if outputs else 0
        outputs += range(first_free, first_free + len(data.classes) - len(outputs))
        classes = dict(zip(outputs, data.classes, strict=True))
        count = max(first_free, max(outputs) + 1)
        a = replace(a, logits=count + a.traits.has_no_object_class)
        a = replace(a, denoising_labels=count) if a.traits.is_deformable else a
        stuff = tuple(output for output, name in classes.items() if name in data.stuff)
        return a, replace(card, classes=classes, stuff=stuff)
    # Common classes that are kept only for distillation stay out of the default prompt.
    excluded = frozenset() if card.labels else data.kept_classes
    card = replace(card, labels={k: x for k, x in data.classes.items() if k not in excluded})
    if any(source.dataset.task == "ask" for source in data.sources):
        vocabulary = answers.select_vocabulary(data.survey(), card.answers)
        if vocabulary != card.answers:
            a = replace(a, answer_heads=answers.derive_head_sizes(vocabulary))
            a = a if "answer_layer" in recipe.network and is_new else replace(a, answer_layer=-1)
            card = replace(card, answers=vocabulary)
    mentions = (sample.mentions for sample in data.survey() if sample.mentions is not None)
    if a.traits.has_referred_head and not all(x.columns["referred"].all() for x in mentions):
        a = replace(a, referred_head=True)
    return a, card


def _should_train_masks(
    old: Checkpoint, recipe: Recipe, data: TrainingData, warn: WarningCallback
) -> bool:
    a, has_masks = old.architecture, any(sample.detections.regions for sample in data.survey())
    supports_masks = "segment" in a.traits.tasks
    if recipe.masks and not supports_masks:
        raise TaskError(f"{old.name} has no mask head. DETR and MDETR can learn masks.")
    if recipe.masks and not has_masks:
        raise TaskError("The training data has no masks.")
    if recipe.masks is not None:
        return recipe.masks
    if recipe.tuning == "head":  # the mask head's inputs do not change
        return a.masks
    if a.masks and not has_masks:
        warn("The data has no masks to keep the mask head accurate, so the head is dropped.")
    elif has_masks and supports_masks and not a.masks:
        warn("The data has masks, which --masks would train too.")
    return a.masks and has_masks


def _match_class_rows(
    old: ModelMetadata, new: ModelMetadata, output_count: int
) -> list[int | None]:
    """For each output, the row of the class with its name. An unused output keeps its row."""
    exact = {name: row for row, name in old.classes.items()}
    by_key = {get_label_key(name): row for name, row in exact.items()}
    rows = {output: exact.get(x, by_key.get(get_label_key(x))) for output, x in new.classes.items()}
    return [rows.get(output, output) for output in range(output_count)]


def _copy_class_rows(
    old: Tensor, rows: list[int | None], card: ModelMetadata, count: int
) -> Tensor:
    """A new class starts as the mean of the old ones, which preserves objectness."""
    mean = old[list(card.classes)].float().mean(0)
    copied = [mean if row is None else old[row].float() for row in rows]
    return torch.stack([*copied, old[-1].float()][:count])  # DETR's last row is "no object"
