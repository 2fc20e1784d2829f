"""Numba's on-disk cache, changed so that a damaged or unwritable entry is a cache miss."""

import pickle
from collections.abc import Callable
from contextlib import suppress
from typing import Any

import numba
from numba.core.caching import FunctionCache, IndexDataCacheFile
from numba.core.serialize import dumps

from deixis.core.cache import add_checksum, verify_checksum


class _VerifiedCacheFile(IndexDataCacheFile):
    """Stores each entry with its key and a checksum: LLVM crashes on damaged machine code."""

    def load(self, key: Any) -> Any:
        try:
            stored = super().load(key)
            payload = stored and verify_checksum(repr(key), stored)
        except Exception:  # unpickling a damaged file can raise any exception
            with suppress(OSError):
                self.flush()
            return None
        return payload and pickle.loads(payload)

    def save(self, key: Any, data: Any) -> None:
        super().save(key, add_checksum(repr(key), dumps(data)))


class _VerifiedCache(FunctionCache):
    def __init__(self, function: Callable[..., None]) -> None:
        super().__init__(function)
        source_stamp = self._impl.locator.get_source_stamp()
        self._cache_file = _VerifiedCacheFile(
            self.cache_path, self._impl.filename_base, source_stamp
        )

    def save_overload(self, sig: Any, data: Any) -> None:
        with suppress(Exception):  # a full disk, or a damaged index that cannot be replaced
            super().save_overload(sig, data)


def compile_cached(function: Callable[..., None]) -> Callable[..., None]:
    kernel = numba.njit(nogil=True, fastmath={"contract"}, error_model="numpy")(function)
    with suppress(RuntimeError):  # without a writable directory, each process compiles
        kernel._cache = _VerifiedCache(function)  # type: ignore[attr-defined]
    return kernel
