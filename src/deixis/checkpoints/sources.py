"""Resolving a catalogue name, a Hub id, a directory or a file to a checkpoint."""

import difflib
import os
import re
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from functools import partial
from pathlib import Path

from deixis.checkpoints.adapters import BaseModelReference
from deixis.checkpoints.catalogue import (
    BUNDLED_DIRECTORY,
    CATALOGUE,
    DINO_DOWNLOAD_PAGE,
    SEGMENTER_FAMILY,
    CatalogueEntry,
)
from deixis.checkpoints.checkpoint import Checkpoint
from deixis.checkpoints.formats.native_format import FORMAT_KEY, read_model_directory
from deixis.checkpoints.formats.sam import (
    SamCheckpoint,
    convert_sam,
    create_not_detector_error,
    is_sam,
)
from deixis.checkpoints.formats.upstream_formats import read_upstream_checkpoint
from deixis.checkpoints.sidecar_files import ModelLocation
from deixis.checkpoints.weight_files import (
    SHARD_INDEX_SUFFIX,
    fetch_weights,
    list_shards,
    read_weights,
)
from deixis.core.cache import get_cache_directory
from deixis.core.errors import CheckpointError

_WEIGHT_SUFFIXES = (".safetensors", ".pth", ".pt", ".bin", ".ckpt")
_WEIGHT_FILE_NAMES = [
    name + suffix
    for name in ("model.safetensors", "pytorch_model.bin")
    for suffix in ("", SHARD_INDEX_SUFFIX)
]


def open_checkpoint(source: str | os.PathLike[str], architecture: str | None = None) -> Checkpoint:
    name = os.fspath(source)
    entry = CATALOGUE.get(name) if isinstance(source, str) else None
    if entry and Path(name, "config.json").exists():
        raise CheckpointError(
            f"{name} is both a published model and a directory here. Write ./{name} for the "
            "directory, or rename it to use the published model."
        )
    if architecture is not None and architecture not in CATALOGUE:
        raise CheckpointError(
            f"architecture must be a catalogue name, got {architecture!r}. "
            + _suggest_names(str(architecture))
        )
    if entry and entry.family == SEGMENTER_FAMILY:
        raise create_not_detector_error(name)
    path, location = _fetch_entry(entry) if entry else locate_weights(source)
    with _translate_load_errors(name):
        config = {}
        with suppress(CheckpointError):  # an unrelated config.json may be beside an official file
            config = location.read_json("config.json")
        if FORMAT_KEY in config and path.name == "model.safetensors":
            open_base = partial(_open_base_model, path.parent)
            return read_model_directory(name, path, location, config, open_base)
        entry = CATALOGUE[architecture] if architecture else entry
        return read_upstream_checkpoint(name, path, location, entry)


def open_segmenter_checkpoint(source: str | os.PathLike[str]) -> SamCheckpoint:
    name = os.fspath(source)
    entry = CATALOGUE.get(name) if isinstance(source, str) else None
    if entry and entry.family != SEGMENTER_FAMILY:
        raise CheckpointError(f"segmenter must be a SAM 2.1 model, got the detector {name}.")
    path, location = _fetch_entry(entry) if entry else locate_weights(source)
    with _translate_load_errors(name):
        tensors = read_weights(path, location.is_immutable).tensors
        if not is_sam(tensors):
            raise CheckpointError("its tensors are not those of SAM 2.1, which a segmenter needs")
        is_hub_layout = any(key.startswith("vision_encoder.") for key in tensors)
        settings = location.read_json("config.json") if is_hub_layout else {}
        return convert_sam(name, tensors, settings)


@contextmanager
def _translate_load_errors(name: str) -> Iterator[None]:
    try:
        yield
    except CheckpointError as error:
        if str(error).startswith("Cannot "):
            raise
        raise CheckpointError(f"Cannot load {name}: {error}.") from error
    except (LookupError, TypeError, ValueError, AttributeError, ArithmeticError) as error:
        raise CheckpointError(
            f"Cannot load {name}: its settings are malformed ({error!r})."
        ) from error


def _open_base_model(adapter_directory: Path, base: BaseModelReference) -> Checkpoint:
    """Try the path relative to the adapter first, so that the two can be moved together."""
    relative_source = adapter_directory / (base.relative or "")
    source = relative_source if base.relative and relative_source.exists() else base.source
    try:
        return open_checkpoint(source, base.architecture)
    except CheckpointError as error:
        raise CheckpointError(
            f"Cannot open the base model of the adapter {adapter_directory}, which its "
            f"config.json names. {error}"
        ) from error


def _fetch_entry(entry: CatalogueEntry) -> tuple[Path, ModelLocation]:
    if entry.bundled:
        return _find_weights(ModelLocation(BUNDLED_DIRECTORY / entry.name))
    if entry.hub:
        return _find_weights(ModelLocation(entry.hub))
    assert entry.file
    cache = ModelLocation(get_cache_directory())
    if path := cache.find_file(entry.file):
        return path, cache
    if entry.url:
        path = fetch_weights(entry.url, entry.file, entry.sha256)
        return path, ModelLocation(cache.root, is_cache=True)
    raise CheckpointError(
        f"{entry.name} has no direct link. Get {entry.file} from {DINO_DOWNLOAD_PAGE}, then pass "
        f"its path as the model, or put it in {cache.root} to use this name."
    )


def locate_weights(source: str | os.PathLike[str]) -> tuple[Path, ModelLocation]:
    """Return the weights of a Hub id, directory or file, and the location of its sidecar files."""
    name, path = os.fspath(source), Path(source).expanduser()
    if name and (path / "run.json").is_file() and not (path / "config.json").exists():
        if not (path / "model").is_dir():
            raise CheckpointError(f"{path} is a training run that has not saved a model yet.")
        path /= "model"
    if name and path.is_dir():
        return _find_weights(ModelLocation(path))
    if path.is_file():
        return path, ModelLocation(path.parent)
    is_hub_id = isinstance(source, str) and re.fullmatch(r"\w[\w.-]*/\w[\w.-]*(@[\w./-]+)?", name)
    # A mistyped local path is not sent to the Hub.
    if is_hub_id and path.suffix not in _WEIGHT_SUFFIXES and not Path(path.parts[0]).is_dir():
        return _find_weights(ModelLocation(name))
    raise CheckpointError(
        f"There is no model, file or directory named {name!r}. {_suggest_names(name)}"
    )


def _find_weights(location: ModelLocation) -> tuple[Path, ModelLocation]:
    location.find_file("config.json")  # small, so an inaccessible repository fails quickly
    path, root = location.find_file(*_WEIGHT_FILE_NAMES), location.root
    if path is None and isinstance(root, Path):
        paths = sorted(path for path in root.iterdir() if path.suffix in _WEIGHT_SUFFIXES)
        if len(paths) > 1:
            names = ", ".join(path.name for path in paths[:5])
            raise CheckpointError(f"{root} contains several checkpoints ({names}). Name one.")
        path = paths[0] if paths else None
    if path is None:
        raise CheckpointError(f"{root} contains no model.safetensors or other checkpoint.")
    for shard_name in list_shards(path) if path.name.endswith(SHARD_INDEX_SUFFIX) else ():
        if location.find_file(shard_name) is None:
            raise CheckpointError(f"{root} lacks the shard {shard_name}, which {path.name} lists.")
    return path, location


def _suggest_names(name: str) -> str:
    matches = difflib.get_close_matches(name.lower(), CATALOGUE, 3, 0.5)
    suggestion = f"Did you mean {', '.join(matches)}? " if matches else ""
    return suggestion + "`deixis models` lists all."
