"""Deformable attention, and the image side of DINO's and Grounding DINO's encoder."""

import math
from dataclasses import replace
from operator import add
from typing import Any

import torch
from torch import Tensor, nn

from deixis.backends.ops import Target
from deixis.backends.shape_cache import cache_by_shape
from deixis.backends.torch.ops import unflatten_sampling_params
from deixis.nn.layers import Conv, GroupNorm, LayerNorm, Linear, create_embedding
from deixis.nn.module import BackendModule, CheckpointedBlock
from deixis.nn.positions import ImageFeatures, Shape
from deixis.nn.transformer import FeedForward


class Pyramid(BackendModule):
    """Projects the backbone's maps to `embed_dim`, and adds coarser levels after the last."""

    def __init__(
        self, channels: list[int], embed_dim: int, levels: int, temperature: float
    ) -> None:
        super().__init__()
        self.temperature = temperature
        self.convs = nn.ModuleList(Conv(inputs, embed_dim) for inputs in channels)
        for extra in range(levels - len(channels)):
            self.convs.append(Conv(embed_dim if extra else channels[-1], embed_dim, 3, 2))
        self.norms = nn.ModuleList(
            GroupNorm(math.gcd(32, embed_dim), embed_dim) for _ in range(levels)
        )
        self.level_embedding = create_embedding(levels, embed_dim)

    def forward(self, maps: list[Tensor], padding: Tensor | None) -> ImageFeatures:
        levels: list[Tensor] = []
        for level, (conv, norm) in enumerate(zip(self.convs, self.norms, strict=True)):
            source = maps[min(level, len(maps) - 1)] if level <= len(maps) else levels[-1]
            levels.append(norm(conv(source)))
        image = ImageFeatures.flatten(levels, padding, self.temperature)
        embedding = image.expand_to_tokens(self.level_embedding)[None]
        return replace(image, position=self.backend.fuse_rowwise(add, image.position, embedding))


class DeformableAttention(BackendModule):
    """Each query samples a few points per level around its reference point. Residual, norm."""

    joined_sampling_params: Any = None

    def __init__(self, embed_dim: int, heads: int, levels: int, points: int) -> None:
        super().__init__()
        self.heads, self.levels, self.points = heads, levels, points
        self.offsets = Linear(embed_dim, heads * levels * points * 2, keep_float32=True)
        self.offsets.allow_int16 = True
        self.weights = Linear(embed_dim, heads * levels * points)
        self.value = Linear(embed_dim, embed_dim)
        self.output = Linear(embed_dim, embed_dim)
        self.norm = LayerNorm(embed_dim)

    def prepare_weights(self, target: Target) -> None:
        super().prepare_weights(target)
        self.joined_sampling_params = self.backend.join_linears(self.offsets, self.weights)

    def forward(
        self,
        x: Tensor,  # [B, Q, C]
        position: Tensor,  # [B or 1, Q, C]
        reference_points: Tensor,  # [B, Q, L, 4]: a center, and the length of a unit offset
        memory: Tensor,  # [B, N, C]
        image: ImageFeatures,
    ) -> Tensor:
        backend = self.backend
        values = backend.fuse_rowwise(self.value, memory)
        if image.padding is not None:
            values = values.masked_fill(image.padding[..., None], 0)
        values = values.unflatten(-1, (self.heads, -1))

        def attend(x: Tensor) -> Tensor:
            params = backend.fuse_rowwise(self._project_queries, x, position)
            sampled = backend.deformable_attention(values, image.shapes, reference_points, *params)
            return backend.fuse_rowwise(self._project_output, sampled, x)

        return backend.fuse_rowwise(attend, x, chunk_rows=None)

    def project_sampling_params(self, x: Tensor, position: Tensor) -> tuple[Tensor, Tensor]:
        """The offsets, [B, Q, H, L, P, 2], and logits, [B, Q, H, L·P], that `forward` uses."""
        offsets, logits = self._project_queries(x, position)
        return unflatten_sampling_params(offsets, logits, self.heads, self.levels)

    def _project_queries(self, x: Tensor, position: Tensor) -> tuple[Tensor, ...]:
        layers, joined = (self.offsets, self.weights), self.joined_sampling_params
        return self.backend.project(x, layers, position=position, joined=joined)

    def _project_output(self, sampled: Tensor, x: Tensor) -> Tensor:
        return self.output(sampled, x, post_norm=self.norm)


def compute_reference_points(image: ImageFeatures) -> Tensor:
    """[B, N, L, 4]: each token's center, and the size of a pixel of the sampled level."""
    centers = image.get_centers()[:, :, None] * image.unpadded[:, None]
    pixels = _get_pixel_sizes(image.shapes, centers.device)
    return torch.cat([centers, pixels.expand_as(centers)], dim=-1)


@cache_by_shape(2)
def _get_pixel_sizes(shapes: tuple[Shape, ...], device: torch.device) -> Tensor:
    """[L, 2], filled in on the device: a CUDA graph cannot capture a copy from the host."""
    one = torch.ones((), device=device)
    return torch.stack([one / side for h, w in shapes for side in (w, h)]).view(-1, 2)


class DeformableEncoderLayer(CheckpointedBlock):
    def __init__(self, embed_dim: int, heads: int, ffn_dim: int, levels: int, points: int) -> None:
        super().__init__()
        self.attention = DeformableAttention(embed_dim, heads, levels, points)
        self.feed_forward = FeedForward(embed_dim, ffn_dim)

    def forward(self, tokens: Tensor, reference_points: Tensor, image: ImageFeatures) -> Tensor:
        def apply_layers(x: Tensor) -> Tensor:
            return self.feed_forward(self.attention(x, image.position, reference_points, x, image))

        return self.run_checkpointed(apply_layers, tokens)
