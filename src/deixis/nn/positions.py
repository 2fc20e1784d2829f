"""Sinusoidal position embeddings, and the layout of flattened feature maps."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Self

import torch
import torch.nn.functional as F
from torch import Tensor

from deixis.backends.chunking import concatenate
from deixis.backends.shape_cache import cache_by_shape
from deixis.core.shapes import Shape as Shape


@cache_by_shape(8)
def _get_wavelengths(channels: int, temperature: float, device: torch.device) -> Tensor:
    return temperature ** (torch.arange(0, channels, 2, device=device).float() / channels)


def embed_sinusoidal(values: Tensor, channels: int, temperature: float = 10000) -> Tensor:
    """[...] -> [..., channels]: interleaved sines and cosines at decreasing frequencies."""
    angles = (
        values[..., None] * (2 * math.pi) / _get_wavelengths(channels, temperature, values.device)
    )
    return torch.stack([angles.sin(), angles.cos()], dim=-1).flatten(-2)


def _embed_grid(rows: Tensor, columns: Tensor, embed_dim: int, temperature: float) -> Tensor:
    """[B, h, w, C] from masks of the unpadded pixels, [B, h, w or 1] and [B, h or 1, w]."""
    y, x = rows.float().cumsum(1), columns.float().cumsum(2)
    axes = (y / (y[:, -1:] + 1e-6), x / (x[:, :, -1:] + 1e-6))
    embeddings = [embed_sinusoidal(axis, embed_dim // 2, temperature) for axis in axes]
    return concatenate(torch.broadcast_tensors(*embeddings), 3)


@cache_by_shape(2)
def _embed_unpadded_levels(
    shapes: tuple[Shape, ...], embed_dim: int, temperature: float, device: torch.device
) -> Tensor:
    def embed_level(h: int, w: int) -> Tensor:
        rows, columns = torch.ones(1, h, 1, device=device), torch.ones(1, 1, w, device=device)
        return _embed_grid(rows, columns, embed_dim, temperature).flatten(1, 2)

    return concatenate([embed_level(*shape) for shape in shapes], 1)


@cache_by_shape(2)
def _get_centers(shapes: tuple[Shape, ...], device: torch.device) -> Tensor:
    levels = []
    for h, w in shapes:
        x, y = ((torch.arange(n, device=device).float() + 0.5) / n for n in (w, h))
        levels.append(torch.stack(torch.meshgrid(x, y, indexing="xy"), dim=-1).flatten(0, 1))
    return torch.cat(levels)  # [N, 2]


@dataclass(frozen=True)
class ImageFeatures:
    """Feature maps as one sequence, fine to coarse. They do not depend on the prompt."""

    tokens: Tensor  # [B, N, C]
    position: Tensor  # [B or 1, N, C]
    shapes: tuple[Shape, ...]
    padding: Tensor | None  # [B, N], true outside the image
    unpadded: Tensor  # [B, L, 2]: the fraction of each level's width and height that is image
    finer_maps: Sequence[Tensor] = ()  # the backbone's, for a mask head

    @classmethod
    def flatten(
        cls,
        maps: Sequence[Tensor],  # each [B, C, h, w]
        padding: Tensor | None,  # [B, H, W], at the size of the input
        temperature: float,
    ) -> Self:
        tokens = concatenate([level.flatten(2).transpose(1, 2) for level in maps], 1).float()
        shapes, embed_dim = (
            tuple((level.shape[2], level.shape[3]) for level in maps),
            tokens.shape[2],
        )
        if padding is None:
            position = _embed_unpadded_levels(shapes, embed_dim, temperature, tokens.device)
            unpadded = tokens.new_ones(tokens.shape[0], len(maps), 2)
        else:
            inside = [F.interpolate(padding[None].float(), shape)[0] == 0 for shape in shapes]
            embeddings = [
                _embed_grid(mask, mask, embed_dim, temperature).flatten(1, 2) for mask in inside
            ]
            edges = [edge.float().mean(1) for mask in inside for edge in (mask[:, 0], mask[..., 0])]
            position, unpadded = (
                torch.cat(embeddings, 1),
                torch.stack(edges, 1).unflatten(1, (-1, 2)),
            )
            padding = ~torch.cat([mask.flatten(1) for mask in inside], dim=1)
        return cls(tokens, position, shapes, padding, unpadded)

    def select(self, index: int) -> Self:
        """One image of the batch."""
        row = slice(index, index + 1)
        return replace(
            self,
            tokens=self.tokens[row],
            position=self.position.expand_as(self.tokens)[row],
            padding=None if self.padding is None else self.padding[row],
            unpadded=self.unpadded[row],
            finer_maps=[level[row] for level in self.finer_maps],
        )

    def get_centers(self) -> Tensor:
        """[B, N, 2]: each token's x and y, as fractions of the unpadded image."""
        centers = _get_centers(self.shapes, self.tokens.device).to(self.unpadded.dtype)
        if self.padding is None:
            return centers.expand(self.tokens.shape[0], -1, -1)
        return centers / self.expand_to_tokens(self.unpadded)

    def expand_to_tokens(self, per_level: Tensor) -> Tensor:
        """[..., L, C] -> [..., N, C]."""
        pairs = zip(per_level.split(1, dim=-2), self.shapes, strict=True)
        return concatenate([x.expand(*x.shape[:-2], h * w, -1) for x, (h, w) in pairs], -2)
