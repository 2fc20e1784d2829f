"""The cache directory, and checksums for cache entries."""

import hashlib
import os
from pathlib import Path

_DIGEST_BYTES = 32


def get_cache_directory() -> Path:
    default = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache") / "deixis"
    return Path(os.environ.get("DEIXIS_CACHE") or default)


def add_checksum(key: str, payload: bytes) -> bytes:
    return hashlib.sha256(key.encode() + payload).digest() + payload


def verify_checksum(key: str, entry: bytes) -> bytes | None:
    """The payload of `entry`, or None if it is damaged, incomplete or stored for another key."""
    payload = entry[_DIGEST_BYTES:]
    return payload if add_checksum(key, payload) == entry else None
