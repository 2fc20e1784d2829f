"""Which tensors a run trains: all, all but the backbone's, LoRA's factors, or a prompt's words."""

import torch
from torch import Tensor, nn

from deixis.core.errors import TrainingError
from deixis.nn.backbones import get_stage_index
from deixis.nn.layers import FrozenBatchNorm
from deixis.training.data.prompts import create_tokenizer
from deixis.training.data.sources import TrainingData
from deixis.training.model.initial_model import InitialModel
from deixis.training.recipe import Recipe

_WORDS = "text_encoder.words"


def create_trainable_tensors(
    initial: InitialModel, data: TrainingData, recipe: Recipe
) -> dict[str, Tensor]:
    """Initial values, as an adapter for the starting checkpoint (see `checkpoints.adapters`)."""
    checkpoint = initial.checkpoint
    network, tensors = checkpoint.network(copy=False), checkpoint.tensors
    names = [name for name, _ in network.named_parameters()]
    if recipe.frozen_stages == 0:
        norms = [name for name, x in network.named_modules() if isinstance(x, FrozenBatchNorm)]
        names += [f"{norm}.{leaf}" for norm in norms for leaf in ("weight", "bias")]
    names = [name for name in names if get_learning_rate(name, initial, recipe) > 0]
    if recipe.tuning in ("full", "frozen"):
        if not names:
            raise TrainingError("Every rate is zero, so there is nothing to train.")
        return {name: tensors[name].to(torch.float32, copy=True) for name in names}
    if initial.base is None:
        raise TrainingError(f"{recipe.tuning} tuning adapts a trained model, not a new network.")
    trained = {
        name: tensors[name].to(torch.float32, copy=True)
        for name in sorted(initial.new_tensor_names)
    }
    if recipe.tuning == "head":
        if not initial.new_outputs:
            raise TrainingError(
                "tuning='head' requires a closed-set model and a class that it lacks. Use 'full'."
            )
        return trained
    if recipe.tuning == "prompt":
        return trained | _create_token_offsets(initial, data)
    generator = torch.Generator().manual_seed(recipe.seed)
    for name, module in network.named_modules():
        key = f"{name}.weight"
        if isinstance(module, nn.Linear | nn.Conv2d) and key in names and key not in trained:
            outputs, inputs = module.weight.flatten(1).shape
            rank = min(recipe.lora_rank, outputs, inputs)
            trained[f"{key}:down"] = torch.randn(rank, inputs, generator=generator) / inputs**0.5
            trained[f"{key}:up"] = torch.zeros(outputs, rank)
    return trained


def _create_token_offsets(initial: InitialModel, data: TrainingData) -> dict[str, Tensor]:
    """A learned shift for the embedding of each token in the class names."""
    tokenizer, a = create_tokenizer(initial.checkpoint), initial.checkpoint.architecture
    prompts = [text for name, text in data.classes.items() if name not in data.kept_classes]
    if not (a.text and tokenizer and prompts):
        raise TrainingError(
            "Prompt tuning needs a model that reads text and a dataset with classes. Try lora."
        )
    rows = sorted({token for text in prompts for token in tokenizer.encode_label(text)})
    offsets = torch.zeros(len(rows), a.text.width)
    return {f"{_WORDS}:rows": torch.tensor(rows), f"{_WORDS}:offsets": offsets}


def get_learning_rate(name: str, initial: InitialModel, recipe: Recipe) -> float:
    """Zero for a frozen tensor."""
    rate = recipe.head_rate if name in initial.new_tensor_names and initial.base else recipe.rate
    if name.startswith("backbone."):
        stage = get_stage_index(initial.checkpoint.architecture.backbone, name)
        is_frozen = stage < (recipe.frozen_stages or 0)
        rate = 0 if is_frozen or recipe.tuning == "frozen" else recipe.backbone_rate
        rate = rate and (recipe.rate if recipe.tuning == "lora" else rate)
    elif name.startswith("text_encoder.") and not name.endswith(":offsets"):
        rate = recipe.text_rate
    return rate or 0
