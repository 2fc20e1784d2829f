"""The directory of an ONNX export: its graphs, any tokenizer.json, and the manifest export.json."""

import json
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from deixis.checkpoints.checkpoint import Checkpoint
from deixis.checkpoints.formats import native_format
from deixis.checkpoints.sidecar_files import ModelLocation, read_json, read_tokenizer
from deixis.core.errors import CheckpointError

MANIFEST_FILE, SCRIPT_FILE, README_FILE = "export.json", "detect.py", "README.md"
MODEL_FILE, TEXT_FILE, MASKS_FILE = "model.onnx", "text.onnx", "masks.onnx"
EXPORT_FILES = (
    *(MANIFEST_FILE, SCRIPT_FILE, README_FILE),
    *(MODEL_FILE, TEXT_FILE, MASKS_FILE, *native_format.SIDECAR_FILES),
)
FORMAT_KEY = "deixis_export_format"
FORMAT_VERSION = 2  # format 1 lacks the script and some metadata, whose defaults are equivalent


@dataclass(frozen=True)
class ExportManifest:
    checkpoint: Checkpoint  # without tensors: they are in the graphs
    graphs: dict[str, dict[str, Any]]  # each file's inputs, outputs, bytes and SHA-256
    fixed_size: tuple[int, int] | None = None  # width, height
    labels: dict[str, list[str]] = field(default_factory=dict)  # the default, with their phrases
    prompts: list[list[str]] = field(default_factory=list)  # the phrases of each embedded prompt


def is_export(directory: Path) -> bool:
    return (directory / MANIFEST_FILE).is_file() and not (directory / "model.safetensors").exists()


def write_manifest(manifest: ExportManifest, directory: Path, usage: dict[str, Any]) -> None:
    """`usage` has the fields that a program needs to run the graphs without deixis."""
    content = {
        FORMAT_KEY: FORMAT_VERSION,
        **usage,
        "graphs": manifest.graphs,
        "fixed_size": manifest.fixed_size,
        "default_labels": manifest.labels,
        "baked_prompts": manifest.prompts,
        **native_format.serialize_config(manifest.checkpoint),
    }
    (directory / MANIFEST_FILE).write_text(json.dumps(content, indent=2) + "\n")
    native_format.write_sidecar_files(manifest.checkpoint, directory)


def read_manifest(name: str, directory: Path) -> ExportManifest:
    try:
        return _parse_manifest(name, directory)
    except CheckpointError as error:
        raise CheckpointError(f"Cannot load {name}: {error}.") from error
    except (LookupError, TypeError, ValueError, AttributeError, RecursionError) as error:
        raise CheckpointError(
            f"Cannot load {name}: its {MANIFEST_FILE} is malformed ({error!r})."
        ) from error


def _parse_manifest(name: str, directory: Path) -> ExportManifest:
    content = read_json(directory / MANIFEST_FILE)
    native_format.check_format_version(FORMAT_KEY, content[FORMAT_KEY], FORMAT_VERSION)
    architecture = native_format.parse_architecture(content["architecture"])
    card = native_format.parse_metadata(content["card"])
    tokenizer = read_tokenizer(ModelLocation(directory), architecture.text, allow_default=False)
    prompts = [list(phrases) for phrases in content["baked_prompts"]]
    is_required = {
        MODEL_FILE: True,
        TEXT_FILE: architecture.text and not prompts,
        MASKS_FILE: architecture.masks,
    }
    graphs = {file: dict(content["graphs"][file]) for file in is_required if is_required[file]}
    for file in graphs:
        if not (directory / file).is_file():
            raise CheckpointError(f"{file} is missing")
    size = content["fixed_size"]
    return ExportManifest(
        Checkpoint(name, architecture, card, {}, tokenizer),
        graphs,
        None if size is None else (int(size[0]), int(size[1])),
        {label: list(phrases) for label, phrases in content["default_labels"].items()},
        prompts,
    )
