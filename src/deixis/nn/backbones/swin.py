"""The Swin transformer."""

from dataclasses import dataclass
from functools import partial
from typing import Literal

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from deixis.backends.chunking import concatenate, is_cpu_inference
from deixis.backends.ops import Target
from deixis.backends.torch.ops import get_chunk_rows
from deixis.backends.windows import WindowLayout
from deixis.core.shapes import Shape
from deixis.nn.backbones.base import ResidualBlock, StagedBackbone
from deixis.nn.layers import (
    Conv,
    LayerNorm,
    Linear,
    apply_drop_path,
    create_embedding,
    mark_float32,
)
from deixis.nn.module import BackendModule
from deixis.nn.transformer import Projections


@dataclass(frozen=True)
class SwinConfig:
    kind: Literal["swin"] = "swin"
    depths: tuple[int, ...] = (2, 2, 6, 2)
    width: int = 96
    heads: int = 3  # of the first stage; width and heads double with each
    window: int = 7


class Block(ResidualBlock):
    def __init__(self, embed_dim: int, heads: int, window: int, shift: int) -> None:
        super().__init__()
        self.window, self.shift = window, shift
        self.attention_norm = LayerNorm(embed_dim)
        self.attention = Projections(embed_dim, heads)
        self.position_bias = create_embedding((2 * window - 1) ** 2, heads, std=0.02)
        self.mlp_norm = LayerNorm(embed_dim)
        self.expand = Linear(embed_dim, 4 * embed_dim, "gelu")
        self.contract = Linear(4 * embed_dim, embed_dim)

    def prepare_weights(self, target: Target) -> None:
        super().prepare_weights(target)
        position_bias = self.backend.pack_position_bias(self.position_bias, self.window)
        self.replace_parameter("position_bias", position_bias)

    def forward(self, x: Tensor, shape: Shape) -> Tensor:  # [B, N, C]
        backend, layout = self.backend, WindowLayout(shape, self.window, self.shift)

        def apply_layers(x: Tensor) -> Tensor:
            x = backend.window_attention(
                x, self.attention, self.attention_norm, layout, self.position_bias
            )
            chunk_rows = get_chunk_rows(self.expand.in_features)
            return backend.fuse_rowwise(self._apply_mlp, x, chunk_rows=chunk_rows)

        y = self.run_checkpointed(partial(backend.fuse_rowwise, apply_layers, chunk_rows=None), x)
        return apply_drop_path(x, y, self.drop_path)

    def _apply_mlp(self, x: Tensor) -> Tensor:
        layers = (self.expand, self.contract, self.mlp_norm)
        return self.backend.feed_forward(
            x, *layers, norm_first=True, recompute=self.recompute_hidden
        )


class Stage(BackendModule):
    def __init__(self, config: SwinConfig, index: int, is_output: bool) -> None:
        super().__init__()
        width, heads = config.width * 2**index, config.heads * 2**index
        self.blocks = nn.ModuleList(
            Block(width, heads, config.window, block % 2 * (config.window // 2))
            for block in range(config.depths[index])
        )
        self.output_norm = LayerNorm(width) if is_output else None
        if index < len(config.depths) - 1:
            self.merge_norm = LayerNorm(4 * width)
            self.merge = Linear(4 * width, 2 * width, bias=False)

    def forward(self, x: Tensor) -> Tensor:  # [B, h, w, C]
        shape = (x.shape[1], x.shape[2])
        x = x.flatten(1, 2)
        for block in self.blocks:
            x = block(x, shape)
        return x.unflatten(1, shape)

    def merge_patches(self, x: Tensor) -> Tensor:
        if not is_cpu_inference(x) or x.shape[1] % 2 or x.shape[2] % 2:  # an export must not branch
            x = F.pad(x, (0, 0, 0, x.shape[2] % 2, 0, x.shape[1] % 2))
        quarters = [x[:, row::2, column::2] for column in (0, 1) for row in (0, 1)]
        x = concatenate(quarters, 3)
        # The result starts the next stage's residual stream, which stays in float32.
        merge = partial(self.merge, pre_norm=self.merge_norm, out_dtype=torch.float32)
        return self.backend.fuse_rowwise(merge, x.flatten(1, 2)).unflatten(1, x.shape[1:3])


class Swin(StagedBackbone):
    def __init__(self, config: SwinConfig, output_count: int) -> None:
        super().__init__()
        count = len(config.depths)
        self.patches = Conv(3, config.width, 4, 4, padding=0)
        mark_float32(self.patches)  # the source of most 16-bit error in trained weights
        self.patch_norm = LayerNorm(config.width)
        self.stages = nn.ModuleList(
            Stage(config, i, i >= count - output_count) for i in range(count)
        )
        self.channels = [config.width * 2**index for index in range(count)][-output_count:]

    def get_checkpointed_blocks(self) -> list[ResidualBlock]:
        return [module for module in self.modules() if isinstance(module, Block)]

    def forward(self, pixels: Tensor) -> list[Tensor]:
        pixels = F.pad(pixels, (0, -pixels.shape[3] % 4, 0, -pixels.shape[2] % 4))
        x, maps = self.patches(pixels).permute(0, 2, 3, 1), []
        x = self.patch_norm.backend.fuse_rowwise(self.patch_norm, x)
        for stage in self.stages:
            assert isinstance(stage, Stage)
            x = stage(x)
            if stage.output_norm is not None:
                maps.append(stage.output_norm(x).permute(0, 3, 1, 2))
            if stage is not self.stages[-1]:
                x = stage.merge_patches(x)
        return maps
