"""A stored model: its tensors, architecture, metadata and tokenizer."""

from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass, field
from typing import Any

import safetensors.torch
import torch
from tokenizers import Tokenizer
from torch import Tensor

from deixis.checkpoints.weight_files import untie_tensors
from deixis.core.errors import CheckpointError
from deixis.networks.architecture import Architecture
from deixis.networks.base import Network
from deixis.networks.families import build_network

_MAX_REPORTED_ERRORS = 6
_DEFAULT_LONG_SIDE_RATIO = 1333 / 800


def compute_max_long_side(size: int) -> int:
    """Return the default limit on the long side for a short side of `size`."""
    return round(size * _DEFAULT_LONG_SIDE_RATIO)


@dataclass(frozen=True)
class SideLimits:
    """An image is scaled until its short side or its long side reaches the limit."""

    short_side: int
    long_side: int


# A short side with the default limit on the long side, both limits, or an exact (width, height).
type InputSize = int | SideLimits | tuple[int, int]


def get_side_limits(size: int | SideLimits) -> SideLimits:
    return size if isinstance(size, SideLimits) else SideLimits(size, compute_max_long_side(size))


@dataclass(frozen=True)
class ModelMetadata:
    """How to preprocess a model's inputs and interpret its outputs."""

    threshold: float
    size: int = 800  # the short side
    mean: tuple[float, ...] = (0.485, 0.456, 0.406)
    std: tuple[float, ...] = (0.229, 0.224, 0.225)
    classes: dict[int, str] = field(default_factory=dict)  # by output; unused outputs are absent
    stuff: tuple[int, ...] = ()  # classes without instances
    # Each answer head's vocabulary, in the order of the outputs that select among the heads.
    answers: dict[str, list[str]] = field(default_factory=dict)
    # For an open-vocabulary model, the names that it was trained on, each with its prompt.
    labels: dict[str, str] = field(default_factory=dict)
    thresholds: dict[str, float] = field(default_factory=dict)  # by name; override `threshold`
    long_side_ratio: float | None = None  # the long side's limit over `size`; None is 1333/800
    aspect_ratio: float | None = None  # width / height, if images are stretched to one shape

    def get_input_size(self, size: int | None = None) -> InputSize:
        """Return the resize rule for a short side of `size`, by default the model's."""
        size = size or self.size
        if ratio := self.aspect_ratio:
            return (round(size * ratio), size) if ratio > 1 else (size, round(size / ratio))
        if self.long_side_ratio:
            return SideLimits(size, round(size * self.long_side_ratio))
        return size


@dataclass(frozen=True)
class Checkpoint:
    name: str
    architecture: Architecture
    card: ModelMetadata
    tensors: dict[str, Tensor]  # as stored: never folded, packed, cast or modified in place
    tokenizer: Tokenizer | None = None
    split_json: bytes | None = None  # identifies its training images, which evaluation excludes

    def network(self, *, copy: bool = True) -> Network:
        """Build a float32 PyTorch network with its own copy of the tensors.

        With `copy=False` it shares their memory, and the caller must not modify them in place.
        """
        network = _build_meta_network(self.architecture)
        tensors = {name: x.to(torch.float32, copy=copy) for name, x in self.tensors.items()}
        network.load_state_dict(tensors, assign=True)
        return network

    def __reduce__(self) -> tuple[Any, ...]:
        # Not as tensors: multiprocessing would move their storage while kernels are reading it.
        data = safetensors.torch.save(untie_tensors(self.tensors))
        return _restore_checkpoint, (vars(self) | {"tensors": list(self.tensors)}, data)


def _restore_checkpoint(fields: dict[str, Any], data: bytes) -> Checkpoint:
    tensors = safetensors.torch.load(data)
    fields["tensors"] = {name: tensors[name] for name in fields["tensors"]}  # in their order
    return Checkpoint(**fields)


def _build_meta_network(architecture: Architecture) -> Network:
    with torch.device("meta"):
        return build_network(architecture)


def validate_tensors(
    architecture: Architecture,
    tensors: Mapping[str, Tensor],
    get_stored_key: Callable[[str], str] = str,
    unknown_keys: Iterable[str] = (),
) -> None:
    """Raise unless `tensors` has exactly the names and shapes that the architecture needs."""
    expected_tensors = _build_meta_network(architecture).state_dict()
    compare_tensors(expected_tensors, tensors, get_stored_key, unknown_keys)


def compare_tensors(
    expected_tensors: Mapping[str, Tensor],
    tensors: Mapping[str, Tensor],
    get_stored_key: Callable[[str], str],
    unknown_keys: Iterable[str],
) -> None:
    unexpected_keys = [get_stored_key(name) for name in tensors if name not in expected_tensors]
    errors = [f"{key} is not part of this model" for key in (*unknown_keys, *unexpected_keys)]
    for name, expected in expected_tensors.items():
        tensor = tensors.get(name)
        if tensor is None:
            errors.append(f"{get_stored_key(name)} is missing")
        elif tensor.shape != expected.shape:
            # The expected size may have been inferred from the module's other tensor.
            module, _, leaf = name.rpartition(".")
            sibling = f"{module}.{'bias' if leaf == 'weight' else 'weight'}"
            errors.append(
                f"{get_stored_key(name)} has shape {list(tensor.shape)}, "
                f"expected {list(expected.shape)}"
                + (f" to match {get_stored_key(sibling)}" if sibling in tensors else "")
            )
        elif not tensor.is_floating_point():
            errors.append(f"{get_stored_key(name)} has dtype {tensor.dtype}, expected a float type")
    if errors := list(dict.fromkeys(errors)):
        omitted_count = len(errors) - _MAX_REPORTED_ERRORS
        suffix = f"; and {omitted_count} more" if omitted_count > 0 else ""
        raise CheckpointError("; ".join(errors[:_MAX_REPORTED_ERRORS]) + suffix)
