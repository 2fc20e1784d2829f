"""Resizing and normalizing images for a network."""

import os
from dataclasses import astuple, dataclass

import numpy as np
import torch
from PIL import Image
from torch import Tensor

from deixis.backends.arena import allocate
from deixis.backends.shape_cache import cache_by_shape
from deixis.checkpoints.checkpoint import InputSize, ModelMetadata, SideLimits, get_side_limits
from deixis.media.images import ImageLike, read_image
from deixis.nn.positions import ImageFeatures

type Size = InputSize


@dataclass(frozen=True)
class PreprocessedImage:
    resized: Image.Image
    size: tuple[int, int]  # of the EXIF-oriented original
    source: str | None  # its path
    features: ImageFeatures | None = None  # if they are already computed


def compute_resized_size(width: int, height: int, limits: int | SideLimits) -> tuple[int, int]:
    """Scale until the short side or the long side reaches its limit."""
    size, cap = astuple(get_side_limits(limits))
    short, long = min(width, height), max(width, height)
    target = cap * short / long if long / short * size > cap else size
    if round(target) == short:
        return width, height
    sides = max(1, round(target)), max(1, int(target * long / short))
    return sides if width < height else sides[::-1]


def preprocess_image(image: ImageLike, size: Size) -> PreprocessedImage:
    original = read_image(image)
    target = size if isinstance(size, tuple) else compute_resized_size(*original.size, size)
    resized = original.resize(target, Image.Resampling.BILINEAR)
    source = os.fspath(image) if isinstance(image, str | os.PathLike) else None
    return PreprocessedImage(resized, original.size, source)


def normalize_pixels(
    images: list[PreprocessedImage], card: ModelMetadata, device: torch.device | str = "cpu"
) -> Tensor:
    """[B, 3, H, W], channels last in memory. The images have one size."""
    width, height = images[0].resized.size
    device, shape = torch.device(device), (len(images), height, width * 3)
    if device.type == "cpu":
        pixels = allocate(shape, torch.float32)
    else:  # a quarter of the bytes to send, and from pinned memory nobody waits for them
        pixels = torch.empty(shape, dtype=torch.uint8, pin_memory=device.type == "cuda")
    for rows, image in zip(pixels.numpy(), images, strict=True):
        rows[:] = np.asarray(image.resized).reshape(height, -1)
    pixels = pixels.to(device, non_blocking=device.type == "cuda").float()
    # Repeated along a row, the three constants make one long vector operation.
    mean, std = _create_normalization_constants(tuple(card.mean), tuple(card.std), device).repeat(
        1, width
    )
    return pixels.sub_(mean).div_(std).view(-1, height, width, 3).permute(0, 3, 1, 2)


@cache_by_shape(8)
def _create_normalization_constants(
    mean: tuple[float, ...], std: tuple[float, ...], device: torch.device
) -> Tensor:
    return torch.tensor([mean, std], dtype=torch.float32, device=device) * 255
