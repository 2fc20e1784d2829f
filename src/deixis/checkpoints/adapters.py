"""Adapters: a few tensors that modify a base model without changing its files.

A tensor `name` of the base is changed by `name:up` and `name:down` (LoRA: their product is added),
by `name:rows` and `name:offsets` (prompt tuning: added to those rows), or replaced by `name`.
"""

import hashlib
from collections.abc import Mapping
from dataclasses import dataclass

from torch import Tensor

from deixis.checkpoints.checkpoint import Checkpoint
from deixis.core.errors import CheckpointError

_SAMPLED_VALUE_COUNT = 64  # of each tensor
_FINGERPRINT_PREFIX = "sha256:"


@dataclass(frozen=True)
class BaseModelReference:
    source: str  # a catalogue name, a Hub id or an absolute path
    fingerprint: str
    relative: str | None = None  # the path from the adapter's directory
    architecture: str | None = None
    dropped: tuple[str, ...] = ()  # its tensors that the adapted model does not use


def _compute_sampled_fingerprint(tensors: Mapping[str, Tensor]) -> str:
    """Hash a sample of the values, as stored adapters and runs of earlier formats do."""
    digest = hashlib.sha256()
    for name in sorted(tensors):
        values = tensors[name].flatten()
        sample = values[:: max(1, len(values) // _SAMPLED_VALUE_COUNT)]
        digest.update(name.encode() + sample.float().numpy().tobytes())
    return digest.hexdigest()[:16]


def compute_fingerprint(tensors: Mapping[str, Tensor]) -> str:
    """Hash the name, the shape and every float32 value of each tensor."""
    digest = hashlib.sha256()
    for name, tensor in sorted(tensors.items()):
        digest.update(f"{name}{list(tensor.shape)}".encode())
        digest.update(tensor.detach().float().flatten().contiguous().numpy().data)
    return _FINGERPRINT_PREFIX + digest.hexdigest()


def matches_fingerprint(tensors: Mapping[str, Tensor], expected: str) -> bool:
    """Compare with a stored fingerprint. One without a prefix hashes a sample of the values."""
    is_complete = expected.startswith(_FINGERPRINT_PREFIX)
    return expected == (compute_fingerprint if is_complete else _compute_sampled_fingerprint)(
        tensors
    )


def compute_adapted_tensors(
    base: Mapping[str, Tensor], adapter: Mapping[str, Tensor]
) -> dict[str, Tensor]:
    """Compute the tensors that differ from the base's. Gradients flow back to the adapter."""
    changed = {}
    for key, tensor in adapter.items():
        name, _, part = key.partition(":")
        if part == "up":
            change = tensor @ adapter[f"{name}:down"]
            changed[name] = base[name].float() + change.view(base[name].shape)
        elif part == "offsets":
            changed[name] = base[name].float().index_add(0, adapter[f"{name}:rows"], tensor)
        elif not part:
            changed[name] = tensor
    return changed


def apply_adapter(
    adapter: Mapping[str, Tensor], expected: BaseModelReference, base: Checkpoint
) -> dict[str, Tensor]:
    if not matches_fingerprint(base.tensors, expected.fingerprint):
        raise CheckpointError(f"it was trained on other weights than {base.name} now holds")
    retained = {name: x for name, x in base.tensors.items() if name not in expected.dropped}
    return retained | compute_adapted_tensors(base.tensors, adapter)
