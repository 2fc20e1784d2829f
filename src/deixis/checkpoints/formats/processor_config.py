"""The resize and normalization settings of transformers' image processors."""

from dataclasses import replace
from typing import Any

import numpy as np

from deixis.checkpoints.checkpoint import ModelMetadata, compute_max_long_side, get_side_limits
from deixis.checkpoints.sidecar_files import ModelLocation, read_json
from deixis.core.errors import CheckpointError

PROCESSOR_FILE = "preprocessor_config.json"
_NESTED_PROCESSOR_FILE = "processor_config.json"  # from transformers 5 on; takes precedence


def apply_processor_config(card: ModelMetadata, location: ModelLocation) -> ModelMetadata:
    """Return `card` with the settings of the processor file at `location`, if there is one."""
    path = location.find_file(_NESTED_PROCESSOR_FILE, PROCESSOR_FILE)
    if path is None:
        return card
    config = read_json(path)
    if path.name == _NESTED_PROCESSOR_FILE:
        config = config.get("image_processor") or location.read_json(PROCESSOR_FILE)
    config = {key: value for key, value in config.items() if value is not None}
    return _apply_normalization(_apply_size(card, config), config)


def _apply_size(card: ModelMetadata, config: dict[str, Any]) -> ModelMetadata:
    size = config.get("size", card.size)
    if isinstance(size, list):
        size = dict(zip(("height", "width"), size, strict=True))
    elif not isinstance(size, dict):  # from before transformers 4.25
        size = {"shortest_edge": size, "longest_edge": config.get("max_size")}
    sides = {name: side for name, side in size.items() if side is not None}
    if not sides or not all(isinstance(side, int) and side > 0 for side in sides.values()):
        raise CheckpointError(f"its processor's size must be positive integers, got {size!r}")
    short_side, long_side = min(sides.values()), max(sides.values())
    if sides.keys() == {"height", "width"}:
        return replace(card, size=short_side, aspect_ratio=sides["width"] / sides["height"])
    if sides.keys() == {"shortest_edge"} or long_side == compute_max_long_side(short_side):
        return replace(card, size=short_side)
    long_side = sides.get("longest_edge", long_side)
    return replace(card, size=short_side, long_side_ratio=long_side / short_side)


def _apply_normalization(card: ModelMetadata, config: dict[str, Any]) -> ModelMetadata:
    """Express the processor's rescaling and normalization for pixel values from 0 to 1."""
    mean, std = config.get("image_mean", card.mean), config.get("image_std", card.std)
    if not config.get("do_normalize", True):
        mean, std = 0, 1
    scale = 255 * (config.get("rescale_factor", 1 / 255) if config.get("do_rescale", True) else 1)
    values = np.array([np.broadcast_to(mean, 3), np.broadcast_to(std, 3)], float)
    if not (np.isfinite(values).all() and values[1].all() and scale > 0):
        raise CheckpointError(
            "its processor needs a finite image_mean, a nonzero image_std and a positive "
            f"rescale_factor, got {mean!r}, {std!r} and {scale / 255!r}"
        )
    mean, std = (values / scale).tolist()
    return replace(card, mean=tuple(mean), std=tuple(std))


def create_processor_config(card: ModelMetadata, class_prefix: str) -> dict[str, Any]:
    input_size = card.get_input_size()
    if isinstance(input_size, tuple):
        size = {"width": input_size[0], "height": input_size[1]}
    else:
        limits = get_side_limits(input_size)
        size = {"shortest_edge": limits.short_side, "longest_edge": limits.long_side}
    return {
        "image_processor_type": f"{class_prefix}ImageProcessor",
        "format": "coco_detection",
        "do_resize": True,
        "size": size,
        "do_normalize": True,
        "image_mean": card.mean,
        "image_std": card.std,
    }
