"""Hiera, the image encoder of SAM 2: window attention, with queries pooled between stages."""

from dataclasses import dataclass
from functools import partial
from itertools import accumulate

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from deixis.backends.ops import X86, Target
from deixis.backends.torch.ops import get_chunk_rows
from deixis.backends.windows import WindowLayout
from deixis.nn.layers import Conv, LayerNorm, Linear, create_embedding, mark_float32
from deixis.nn.module import BackendModule
from deixis.nn.transformer import Projections

_NORM_EPS = 1e-6
_HEAD_ALIGNMENT = 16  # the x86 attention kernel takes whole vectors


@dataclass(frozen=True)
class HieraConfig:
    embed_dim: int = 96
    heads: int = 1  # of the first stage; embed_dim and heads double with each stage
    depths: tuple[int, ...] = (1, 2, 7, 2)
    windows: tuple[int, ...] = (8, 4, 14, 7)
    global_blocks: tuple[int, ...] = (5, 7, 9)  # indices of the blocks without windows
    position_side: int = 7  # of the learned position embedding
    image_size: int = 1024


class HieraAttention(Projections):
    """Projections whose input may have fewer channels than their output."""

    def __init__(self, input_dim: int, embed_dim: int, heads: int) -> None:
        super().__init__(embed_dim, heads)
        self.query, self.key, self.value = (Linear(input_dim, embed_dim) for _ in range(3))
        self.scale = (embed_dim // heads) ** -0.5

    def prepare_weights(self, target: Target) -> None:
        padding = -(self.query.out_features // self.heads) % _HEAD_ALIGNMENT
        if padding and target.select_backend() is X86:
            self._pad_heads(padding)
        super().prepare_weights(target)

    def _pad_heads(self, padding: int) -> None:
        """Channels of zeros change neither the scores nor the output."""

        def pad_axis(x: Tensor, axis: int) -> Tensor:
            x = x.movedim(axis, -1).unflatten(-1, (self.heads, -1))
            return F.pad(x, (0, padding)).flatten(-2).movedim(-1, axis)

        for layer in self.qkv:
            layer.replace_weights(pad_axis(layer.weight, 0), pad_axis(layer.bias, 0))
            layer.out_features = len(layer.weight)
        self.output.replace_parameter("weight", pad_axis(self.output.weight, 1))
        self.output.in_features = self.query.out_features


class HieraBlock(BackendModule):
    """`window` 0 selects global attention. A block that adds channels halves the map's sides."""

    def __init__(self, input_dim: int, embed_dim: int, heads: int, window: int) -> None:
        super().__init__()
        self.window = window
        self.attention_norm = LayerNorm(input_dim, _NORM_EPS)
        self.attention = HieraAttention(input_dim, embed_dim, heads)
        self.shortcut = Linear(input_dim, embed_dim) if input_dim != embed_dim else None
        self.mlp_norm = LayerNorm(embed_dim, _NORM_EPS)
        self.fc1 = Linear(embed_dim, 4 * embed_dim, "gelu")
        self.fc2 = Linear(4 * embed_dim, embed_dim)

    def forward(self, x: Tensor, side: int) -> Tensor:  # [B, side², C]
        backend, attention, norm = self.backend, self.attention, self.attention_norm
        if not self.window:
            q, k, v = backend.fuse_rowwise(self._project_qkv, x, chunk_rows=None)
            attended = backend.attention(q, k, v, attention.heads, scale=attention.scale)
            return backend.fuse_rowwise(
                lambda attended, x: self._apply_mlp(attention.output(attended, x)), attended, x
            )
        layout = WindowLayout((side, side), self.window)
        attend = partial(backend.window_attention, scale=attention.scale)
        if self.shortcut is not None:
            residual = backend.pool_linear(x, self.shortcut, norm, layout.shape, torch.float32)
            attend = partial(attend, residual=residual, query_stride=2)

        def apply_layers(x: Tensor) -> Tensor:
            x = attend(x, attention, norm, layout)
            chunk_rows = get_chunk_rows(self.fc1.in_features)
            return backend.fuse_rowwise(self._apply_mlp, x, chunk_rows=chunk_rows)

        return backend.fuse_rowwise(apply_layers, x, chunk_rows=None)

    def _project_qkv(self, x: Tensor) -> tuple[Tensor, ...]:
        layers, joined = self.attention.qkv, self.attention.joined_qkv
        return self.backend.project(self.attention_norm(x), layers, joined=joined)

    def _apply_mlp(self, x: Tensor) -> Tensor:
        return self.backend.feed_forward(x, self.fc1, self.fc2, self.mlp_norm, norm_first=True)


class Hiera(BackendModule):
    position: Tensor | None = None  # cached by `prepare_weights`

    def __init__(self, config: HieraConfig) -> None:
        super().__init__()
        self.side = config.image_size // 4
        self.channels = [config.embed_dim * 2**stage for stage in range(len(config.depths))]
        self.stage_ends = list(accumulate(config.depths))
        self.patches = Conv(3, config.embed_dim, 7, 4)
        mark_float32(self.patches)
        self.global_position, self.window_position = (
            create_embedding(1, config.embed_dim, side, side, std=0.02)
            for side in (config.position_side, config.windows[0])
        )
        self.blocks = nn.ModuleList()
        for stage, depth in enumerate(config.depths):
            for index in range(depth):
                # A stage's first block attends within the previous stage's windows.
                input_stage = stage - 1 if stage and not index else stage
                is_global = len(self.blocks) in config.global_blocks
                window = 0 if is_global else config.windows[input_stage]
                dims = (self.channels[input_stage], self.channels[stage])
                self.blocks.append(HieraBlock(*dims, config.heads * 2**stage, window))

    def prepare_weights(self, target: Target) -> None:
        super().prepare_weights(target)
        self.position = self._get_position()

    def forward(self, pixels: Tensor) -> list[Tensor]:
        """[B, 3, S, S] to the tokens of each stage, [B, side², C], from fine to coarse."""
        position = self._get_position()
        x = self.patches(pixels, position.expand(len(pixels), -1, -1, -1))
        x, side, outputs = x.permute(0, 2, 3, 1).flatten(1, 2), self.side, []
        for block_count, block in enumerate(self.blocks, 1):
            x = block(x, side)
            side = side if block.shortcut is None else side // 2
            if block_count in self.stage_ends:
                outputs.append(x)
        return outputs

    def _get_position(self) -> Tensor:
        if self.position is not None:
            return self.position
        position = F.interpolate(self.global_position, (self.side, self.side), mode="bicubic")
        repeats = self.side // self.window_position.shape[2]
        position = position + self.window_position.tile(repeats, repeats)
        return position.contiguous(memory_format=torch.channels_last)
