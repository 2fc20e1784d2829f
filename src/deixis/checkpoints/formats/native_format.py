"""The native model directory: config.json, model.safetensors and any tokenizer.json.

An adapter has the same files, but its config names a base model and its tensors are differences.
"""

import json
from collections.abc import Callable
from dataclasses import asdict, replace
from pathlib import Path
from typing import Any

from deixis.checkpoints.adapters import BaseModelReference, apply_adapter
from deixis.checkpoints.checkpoint import Checkpoint, ModelMetadata, validate_tensors
from deixis.checkpoints.sidecar_files import ModelLocation, find_gqa_answers, read_tokenizer
from deixis.checkpoints.weight_files import Weights, read_weights, write_weights
from deixis.core.atomic_write import stage_directory
from deixis.core.errors import CheckpointError, translate_errors
from deixis.networks.architecture import Architecture
from deixis.nn.backbones import BACKBONES
from deixis.nn.text import TextConfig

SPLIT_FILE = "split.json"
SIDECAR_FILES = ("tokenizer.json", SPLIT_FILE)
FORMAT_KEY = "deixis_format"
FORMAT_VERSION = 3  # earlier formats lack some fields, whose defaults give the same model


def write_model_directory(
    checkpoint: Checkpoint, directory: Path, base: BaseModelReference | None = None
) -> None:
    """Write into a new or empty directory, or replace a model that was saved there.

    With a `base`, the checkpoint's tensors are an adapter for it.
    """
    config = {FORMAT_KEY: FORMAT_VERSION, **serialize_config(checkpoint)}
    if base is not None:
        config["base"] = asdict(base)
    with stage_directory(
        directory, CheckpointError, is_managed=is_model_directory, obsolete_names=SIDECAR_FILES
    ) as staging_directory:
        write_weights(Weights(checkpoint.tensors, {}), staging_directory / "model.safetensors")
        (staging_directory / "config.json").write_text(json.dumps(config, indent=2) + "\n")
        write_sidecar_files(checkpoint, staging_directory)


def serialize_config(checkpoint: Checkpoint) -> dict[str, Any]:
    return {"architecture": asdict(checkpoint.architecture), "card": asdict(checkpoint.card)}


def write_sidecar_files(checkpoint: Checkpoint, directory: Path) -> None:
    if checkpoint.tokenizer:
        (directory / "tokenizer.json").write_text(checkpoint.tokenizer.to_str(), "utf-8")
    if checkpoint.split_json:
        (directory / SPLIT_FILE).write_bytes(checkpoint.split_json)


def is_model_directory(directory: Path) -> bool:
    return FORMAT_KEY in ModelLocation(directory).read_json("config.json")


def read_model_directory(
    name: str,
    path: Path,
    location: ModelLocation,
    config: dict[str, Any],
    open_base: Callable[[BaseModelReference], Checkpoint],
) -> Checkpoint:
    check_format_version(FORMAT_KEY, config[FORMAT_KEY], FORMAT_VERSION)
    architecture, card = parse_architecture(config["architecture"]), parse_metadata(config["card"])
    if architecture.answer_heads and not card.answers:
        card = replace(card, answers=find_gqa_answers(location, architecture))
    tensors = read_weights(path, location.is_immutable).tensors
    if "base" in config:
        base = BaseModelReference(**config["base"])
        tensors = apply_adapter(tensors, base, open_base(base))
    validate_tensors(architecture, tensors)
    tokenizer = read_tokenizer(location, architecture.text, allow_default=False)
    split_path = path.with_name(SPLIT_FILE)  # not from `location`: a cached model makes no request
    with translate_errors(CheckpointError, f"Cannot read {split_path}"):
        split_json = split_path.read_bytes() if split_path.is_file() else None
    return Checkpoint(name, architecture, card, tensors, tokenizer, split_json)


def check_format_version(key: str, version: object, max_version: int) -> None:
    if version not in range(1, max_version + 1):
        raise CheckpointError(f"{key} must be 1 to {max_version}, got {version!r}. Upgrade deixis")


def parse_architecture(config: dict[str, Any]) -> Architecture:
    fields = _convert_lists_to_tuples(config)
    fields["backbone"] = BACKBONES[fields["backbone"]["kind"]].config_type(**fields["backbone"])
    fields["text"] = fields["text"] and TextConfig(**fields["text"])
    return Architecture(**fields)


def parse_metadata(config: dict[str, Any]) -> ModelMetadata:
    classes = {int(index): label for index, label in config["classes"].items()}
    fields = _convert_lists_to_tuples(config)
    return ModelMetadata(**fields | {"classes": classes, "answers": config["answers"]})


def _convert_lists_to_tuples(value: Any) -> Any:
    if isinstance(value, dict):
        return {key: _convert_lists_to_tuples(item) for key, item in value.items()}
    return tuple(map(_convert_lists_to_tuples, value)) if isinstance(value, list) else value
