"""Pretrained components for a new network: an ImageNet ResNet, and BERT or RoBERTa."""

import re
from collections.abc import Callable
from dataclasses import replace
from pathlib import Path

from tokenizers import Tokenizer
from torch import Tensor

from deixis.checkpoints.formats import key_tables
from deixis.checkpoints.formats.architecture_inference import (
    ShapeError,
    TensorShapes,
    infer_backbone_config,
    infer_text_config,
)
from deixis.checkpoints.formats.keys import Layout, Rule, convert_keys, prefix_rules
from deixis.checkpoints.sidecar_files import ModelLocation, read_tokenizer
from deixis.checkpoints.sources import locate_weights
from deixis.checkpoints.weight_files import read_weights
from deixis.core.errors import CheckpointError
from deixis.networks.traits import FAMILIES, Family
from deixis.nn.backbones import BackboneConfig
from deixis.nn.text import TextConfig

BACKBONES = {f"resnet{depth}": f"microsoft/resnet-{depth}" for depth in (18, 34, 50, 101)}
BACKBONES["resnet18"] = "timm/resnet18.a1_in1k"
TEXT_ENCODERS = {
    "grounding-dino": "google-bert/bert-base-uncased",
    "mdetr": "FacebookAI/roberta-base",
}
_UNUSED_PATTERN = r"^(fc|classifier|cls|lm_head|pooler)\.|num_batches_tracked|position_ids"


def read_backbone(source: str) -> tuple[BackboneConfig, dict[str, Tensor]]:
    """Read a ResNet in the layout of timm, torchvision or transformers."""
    path, location = locate_weights(BACKBONES.get(source, source))
    rules = prefix_rules("backbone", "", [*key_tables.RESNET, *key_tables.HUB_RESNET])
    return _read_component(source, path, location, rules, "a plain ResNet", infer_backbone_config)


def read_text_encoder(
    source: str, family: Family
) -> tuple[TextConfig, dict[str, Tensor], Tokenizer | None]:
    path, location = locate_weights(source)
    settings, kind = location.read_json("config.json"), FAMILIES[family].text_encoder or "bert"
    if settings.get("model_type", kind) != kind:
        raise CheckpointError(f"{family} takes a {kind} model, and {source} is not one.")
    rules = prefix_rules("text_encoder", "", key_tables.BERT)
    config, tensors = _read_component(
        source, path, location, rules, kind, lambda shapes: infer_text_config(shapes, kind)
    )
    config = replace(config, heads=settings.get("num_attention_heads", config.heads))
    return config, tensors, read_tokenizer(location, config, allow_default=True)


def _read_component[Config](
    source: str,
    path: Path,
    location: ModelLocation,
    rules: list[Rule],
    description: str,
    infer_config: Callable[[TensorShapes], Config],
) -> tuple[Config, dict[str, Tensor]]:
    def normalize_key(key: str) -> str:
        key = re.sub(r"^(module\.)?((resnet|bert|roberta)\.)?", "", key)
        return key.replace(".gamma", ".weight").replace(".beta", ".bias")

    tensors = read_weights(path, location.is_immutable).tensors
    keys = {key: normalize_key(key) for key in tensors}
    converted = convert_keys(tensors, keys, Layout(rules, _UNUSED_PATTERN))
    if converted.unknown_keys:
        raise CheckpointError(f"{source} is not {description}: it has {converted.unknown_keys[0]}.")
    try:
        return infer_config(TensorShapes(converted.tensors)), converted.tensors
    except ShapeError as error:
        raise CheckpointError(f"{source} lacks {error.key}.") from error
