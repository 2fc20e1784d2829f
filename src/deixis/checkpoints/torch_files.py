"""Reading the output of `torch.save`, in both of its formats, without running any code in it."""

import argparse
import threading
from pathlib import Path, PurePosixPath, PureWindowsPath
from pickle import UnpicklingError
from typing import Any, BinaryIO

import numpy as np
import torch
from torch._weights_only_unpickler import Unpickler

_SAFE_GLOBALS_LOCK = threading.Lock()
_restore_numpy_scalar = np.float64().__reduce__()[0]
# Data that training scripts store beside the weights: arguments, paths and metrics.
_SAFE_GLOBALS: list[Any] = [
    argparse.Namespace,
    *((PurePosixPath, f"{module}.PosixPath") for module in ("pathlib", "pathlib._local")),
    *((PureWindowsPath, f"{module}.WindowsPath") for module in ("pathlib", "pathlib._local")),
    *((_restore_numpy_scalar, f"numpy.{x}.multiarray.scalar") for x in ("core", "_core")),
    np.dtype,
    *(type(np.dtype(name)) for name in ("float32", "float64", "int32", "int64", "bool")),
]


def load_torch_file(path: Path, mmap: bool) -> Any:
    with _SAFE_GLOBALS_LOCK:  # torch's allowlist is global, and is restored afterwards
        allowed = torch.serialization.get_safe_globals()
        with torch.serialization.safe_globals([x for x in _SAFE_GLOBALS if x not in allowed]):
            with path.open("rb") as file:
                if file.read(2) != b"PK":
                    return _load_legacy_format(file)
            return torch.load(path, "cpu", weights_only=True, mmap=mmap)


class _LegacyUnpickler(Unpickler):
    """torch's restricted unpickler. It allocates each storage, for the caller to fill."""

    def __init__(self, file: BinaryIO, remaining_bytes: int) -> None:
        super().__init__(file, encoding="utf-8")
        self.buffers: dict[str, torch.Tensor] = {}
        self._remaining_bytes = remaining_bytes

    def persistent_load(self, pid: Any) -> torch.TypedStorage:
        _, storage_type, key, _, element_count, view = pid
        if view is not None:
            raise ValueError("storage views from before torch 0.4 are not supported")
        if key not in self.buffers:
            self._remaining_bytes -= element_count * storage_type.dtype.itemsize
            if self._remaining_bytes < 0:
                raise ValueError("the file is truncated")
            self.buffers[key] = torch.empty(element_count, dtype=storage_type.dtype)
        buffer = self.buffers[key]
        storage = buffer.untyped_storage()
        return torch.TypedStorage(wrap_storage=storage, dtype=buffer.dtype, _internal=True)


def _load_legacy_format(file: BinaryIO) -> Any:
    """Read the format from before torch 1.6, which torch.load rejects with `weights_only`.

    It is five pickles: a magic number, a version, system information, the content and the storage
    keys. Each storage follows as an 8-byte element count and its data.
    """
    unpickler = _LegacyUnpickler(file, remaining_bytes=file.seek(0, 2))
    file.seek(0)
    if Unpickler(file).load() != torch.serialization.MAGIC_NUMBER:
        raise ValueError("it has no torch header")
    _version, _system_information = Unpickler(file).load(), Unpickler(file).load()
    try:
        content = unpickler.load()
    except UnpicklingError:
        if not file.read(1):  # a cut-off class name is not a forbidden class
            raise ValueError("the file is truncated") from None
        raise
    for key in Unpickler(file).load():
        buffer = unpickler.buffers.pop(key)
        element_count = int.from_bytes(file.read(8), "little")
        byte_count = file.readinto(buffer.view(torch.uint8).numpy())  # type: ignore[attr-defined]
        if (element_count, byte_count) != (buffer.numel(), buffer.nbytes):
            raise ValueError("the file is truncated")
    if unpickler.buffers:
        raise ValueError("a storage has no data")
    return content
