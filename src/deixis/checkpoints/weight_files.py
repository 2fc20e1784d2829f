"""Reading and writing files of tensors."""

import argparse
import hashlib
import json
import os
import re
import shutil
import sys
import tempfile
from collections.abc import Mapping
from contextlib import AbstractContextManager, ExitStack, suppress
from dataclasses import dataclass
from pathlib import Path
from pickle import UnpicklingError
from typing import IO, Any

import safetensors.torch
from torch import Tensor

from deixis.checkpoints.download import download_file
from deixis.checkpoints.torch_files import load_torch_file
from deixis.core.atomic_write import write_atomically
from deixis.core.cache import get_cache_directory
from deixis.core.errors import CheckpointError, describe_error, translate_errors

# Above this size a pickle is a training checkpoint, mostly optimizer state.
CONVERT_ABOVE_BYTES = 1_500_000_000
SHARD_INDEX_SUFFIX = ".index.json"
_STATE_DICT_KEYS = ("model_ema", "ema_model", "model", "state_dict", "model_state_dict")  # by rank


@dataclass(frozen=True)
class Weights:
    tensors: dict[str, Tensor]  # under the file's keys
    settings: dict[str, Any]  # the training script's arguments, where stored


def read_weights(path: Path, is_immutable: bool = False) -> Weights:
    """Read a weights file, or all shards of an index. Later writes to it change no tensor.

    `is_immutable` says that the file is never modified in place, so it can be mapped directly.
    """
    with _translate_read_errors(path):
        if path.name.endswith(SHARD_INDEX_SUFFIX):
            shards = [read_weights(path.parent / x, is_immutable) for x in list_shards(path)]
            return Weights({key: x for shard in shards for key, x in shard.tensors.items()}, {})
        with path.open("rb") as file:
            header = file.read(64)
        if header.startswith(b"version https://git-lfs"):
            raise CheckpointError(f"Cannot read {path}: it is a Git LFS pointer. Run git lfs pull.")
        is_safetensors = header[8:9] == b"{" or path.suffix == ".safetensors"
        if not is_safetensors and path.stat().st_size > CONVERT_ABOVE_BYTES:
            with suppress(OSError):  # the cache only saves time
                return _read_safetensors(_convert_training_checkpoint(path), mmap=True)
        read_file = _read_safetensors if is_safetensors else _read_pickle
        if is_immutable:
            return read_file(path, mmap=True)
        # Mapped pages can be released after packing, so they add little to peak memory.
        if sys.platform != "win32":
            with suppress(OSError), create_snapshot(path) as snapshot:
                return read_file(Path(f"/dev/fd/{snapshot.fileno()}"), mmap=True)
        return read_file(path, mmap=False)


def create_snapshot(path: Path) -> IO[bytes]:
    """Copy `path` to a temporary file with no name, which lasts until it is closed and unmapped."""
    with ExitStack() as stack, path.open("rb") as source:
        snapshot = stack.enter_context(tempfile.TemporaryFile())
        if sys.platform == "linux":  # one copy inside the kernel, where copyfileobj makes two
            while os.sendfile(snapshot.fileno(), source.fileno(), None, 1 << 30):
                pass
        else:
            shutil.copyfileobj(source, snapshot)
        snapshot.seek(0)
        stack.pop_all()
    return snapshot


def list_shards(index_path: Path) -> list[str]:
    """List the file names in one of transformers' shard indexes."""
    with _translate_read_errors(index_path):
        names = sorted(set(json.loads(index_path.read_bytes())["weight_map"].values()))
        for name in names:
            if Path(name).name != name or name.endswith(SHARD_INDEX_SUFFIX):
                raise ValueError(f"{name!r} is not the name of a shard beside it")
    return names


def fetch_weights(url: str, file_name: str, sha256: str | None) -> Path:
    """Download an official checkpoint, and cache only its weights."""
    cached_path = get_cache_directory() / Path(file_name).with_suffix(".safetensors")
    if not cached_path.exists():
        with (
            translate_errors(CheckpointError, f"Cannot write {cached_path}"),
            write_atomically(cached_path) as temporary_path,
        ):
            download_path = temporary_path.with_name(file_name)
            download_file(url, download_path, sha256)
            with _translate_read_errors(url):
                weights = _read_pickle(download_path, mmap=True)
            write_weights(weights, temporary_path)
    return cached_path


def write_weights(weights: Weights, path: Path) -> None:
    """Write a safetensors file with repeatable bytes. The caller stages `path`."""
    # One key only: the library writes several in a random order.
    metadata = {"settings": json.dumps(weights.settings)} if weights.settings else {"format": "pt"}
    path.touch()
    mode = path.stat().st_mode  # the library would make the file readable by its owner only
    try:
        safetensors.torch.save_file(untie_tensors(weights.tensors), path, metadata)
    except safetensors.SafetensorError as error:
        raise OSError(str(error)) from error
    path.chmod(mode)


def untie_tensors(tensors: Mapping[str, Tensor]) -> dict[str, Tensor]:
    """Copy tensors that alias another or are not contiguous, as safetensors requires."""
    addresses: set[int] = set()
    untied = {}
    for name, tensor in tensors.items():
        untied[name] = (tensor.clone() if tensor.data_ptr() in addresses else tensor).contiguous()
        addresses.add(tensor.data_ptr())
    return untied


def _convert_training_checkpoint(path: Path) -> Path:
    status, key = path.stat(), hashlib.sha256(bytes(path.resolve())).hexdigest()[:16]
    name = f"{key}-{status.st_size}-{status.st_mtime_ns}.safetensors"
    converted_path = get_cache_directory() / "converted" / name
    if not converted_path.exists():
        for outdated_path in converted_path.parent.glob(f"{key}-*"):
            outdated_path.unlink()
        with write_atomically(converted_path) as temporary_path:
            write_weights(_read_pickle(path, mmap=True), temporary_path)
    return converted_path


def _read_safetensors(path: Path, mmap: bool) -> Weights:
    with safetensors.safe_open(path, "pt", backend="mmap" if mmap else "pread") as file:
        settings = json.loads((file.metadata() or {}).get("settings", "{}"))
        return Weights({name: file.get_tensor(name) for name in file.keys()}, settings)  # noqa: SIM118


def _read_pickle(path: Path, mmap: bool) -> Weights:
    content = load_torch_file(path, mmap)
    if not isinstance(content, Mapping):
        raise ValueError("it contains no state dict")
    nested = {key: value for key, value in content.items() if _is_state_dict(value)}
    candidates = [nested[key] for key in _STATE_DICT_KEYS if key in nested]
    candidates += [content] if _is_state_dict(content) else []
    candidates += nested.values() if len(nested) == 1 else []
    if not candidates:
        raise ValueError(f"it has no state dict at the top or under {', '.join(_STATE_DICT_KEYS)}")
    arguments = content.get("args")
    arguments = vars(arguments) if isinstance(arguments, argparse.Namespace) else arguments
    settings = arguments.items() if isinstance(arguments, Mapping) else ()
    return Weights(
        {str(name): tensor.detach() for name, tensor in candidates[0].items()},
        {name: value for name, value in settings if isinstance(value, int | float | str)},
    )


def _is_state_dict(value: object) -> bool:
    values = list(value.values()) if isinstance(value, Mapping) else []
    return bool(values) and all(isinstance(item, Tensor) for item in values)


def _translate_read_errors(source: Path | str) -> AbstractContextManager[None]:
    # A damaged pickle can raise nearly any exception.
    context = f"Cannot read {source}"
    return translate_errors(CheckpointError, context, Exception, describe=_describe_read_error)


def _describe_read_error(error: Exception) -> str:
    if isinstance(error, UnpicklingError):
        if match := re.search(r"(?:GLOBAL|function|class) (\w+\.[\w.]*\w)", str(error)):
            return f"it holds code or an object ({match[1]}), which is rejected for safety"
        return "it is damaged or not a checkpoint"
    if isinstance(error, OSError):
        return describe_error(error)
    return f"it is damaged or not a checkpoint ({describe_error(error)})"
