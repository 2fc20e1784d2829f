"""The image path of SAM 2.1: Hiera, a neck, a prompt encoder and a mask decoder."""

import math
from dataclasses import replace
from typing import NamedTuple

import torch
from torch import Tensor, nn

from deixis.backends.ops import Target
from deixis.nn.backbones.hiera import Hiera, HieraConfig
from deixis.nn.layers import LayerNorm, Linear, Mlp, create_embedding
from deixis.nn.module import BackendModule
from deixis.nn.two_way import ImageSideModule, TwoWayTransformer, split_prompts

# The types of a prompt's points.
NEGATIVE, POSITIVE, TOP_LEFT, BOTTOM_RIGHT = range(4)
MASK_COUNT = 4  # one for an unambiguous prompt, then three candidates
_EMBED_DIM = 256


class SamFeatures(NamedTuple):
    """One image. Finer maps are ordered by the embedding's tokens, then by 2×2 blocks."""

    embedding: Tensor  # [1, N, 256], at stride 16
    stride8: Tensor  # [1, N, 4·64]
    stride4: Tensor  # [1, 4·N, 4·32]
    keys: Tensor  # [1, N, 128], of the decoder's first layer
    values: Tensor


class LinearPair(BackendModule):
    """Two linear layers with no activation between them. Inference multiplies their weights."""

    def __init__(self, in_features: int, hidden_features: int, out_features: int) -> None:
        super().__init__()
        self.first: Linear | None = Linear(in_features, hidden_features)
        self.second = Linear(hidden_features, out_features)

    def prepare_weights(self, target: Target) -> None:
        if (first := self.first) is not None:
            weight, bias = self.second.weight, self.second.bias
            self.second.replace_weights(weight @ first.weight, weight @ first.bias + bias)
            self.second.in_features, self.first = first.in_features, None
        super().prepare_weights(target)

    def forward(self, x: Tensor) -> Tensor:
        return self.second(x if self.first is None else self.first(x))


class PromptEncoder(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.frequencies = create_embedding(2, _EMBED_DIM // 2)
        self.point_types = create_embedding(4, _EMBED_DIM)
        self.padding = create_embedding(1, _EMBED_DIM)
        self.no_mask = create_embedding(1, _EMBED_DIM)

    def encode_positions(self, points: Tensor) -> Tensor:
        """[..., 2], x and y from 0 to 1, to [..., C]."""
        angles = ((2 * points[..., None] - 1) * self.frequencies).sum(-2) * (2 * math.pi)
        return torch.cat([angles.sin(), angles.cos()], dim=-1)

    def forward(self, points: Tensor, types: Tensor) -> Tensor:
        """[B, P, 2] and [B, P] to [B, P + 1, C]."""
        tokens = self.encode_positions(points) + self.point_types[types]
        return torch.cat([tokens, self.padding.expand(len(tokens), 1, -1)], dim=1)


class MaskUpscaler(ImageSideModule):
    """Two 2×2 transposed convolutions, as linear layers that give each row four pixels."""

    def __init__(self) -> None:
        super().__init__()
        self.first = Linear(_EMBED_DIM, _EMBED_DIM)
        self.norm = LayerNorm(_EMBED_DIM // 4, 1e-6)
        self.second = Linear(_EMBED_DIM // 4, _EMBED_DIM // 2)

    def forward(self, image: Tensor, features: SamFeatures, filters: Tensor) -> Tensor:
        """[G, N, C] and [G, 4·M, 4·32] to logits, [G, 4·N, 4·M]."""
        backend = self.image_backend

        def compute_logits(x: Tensor, stride4: Tensor) -> Tensor:
            x = backend.activate(backend.layer_norm(x, self.norm), "gelu")
            x = backend.activate(self.second(x, stride4), "gelu")
            return backend.apply_matrix(x, filters)

        x = self.first(image, features.stride8.expand(len(image), -1, -1))
        x = x.reshape(len(x), -1, self.second.in_features)
        return backend.fuse_rowwise(compute_logits, x, features.stride4.expand(len(x), -1, -1))


class MaskDecoder(BackendModule):
    def __init__(self) -> None:
        super().__init__()
        self.object_token, self.quality_token = (create_embedding(1, _EMBED_DIM) for _ in range(2))
        self.mask_tokens = create_embedding(MASK_COUNT, _EMBED_DIM)
        self.transformer = TwoWayTransformer(_EMBED_DIM, heads=8, ffn_dim=2048)
        self.upscaler = MaskUpscaler()
        sizes = [_EMBED_DIM] * 3
        self.filter_heads = nn.ModuleList(Mlp(*sizes, _EMBED_DIM // 8) for _ in range(MASK_COUNT))
        self.quality_head = Mlp(*sizes, MASK_COUNT)

    def prepare_weights(self, target: Target) -> None:
        is_quantized = not target.dtype.is_floating_point  # int8 is for the encoder only
        super().prepare_weights(replace(target, dtype=torch.float32) if is_quantized else target)

    def forward(
        self, features: SamFeatures, position: Tensor, prompt: Tensor
    ) -> tuple[Tensor, Tensor]:
        tokens = torch.cat([self.object_token, self.quality_token, self.mask_tokens])
        tokens = torch.cat([tokens.expand(len(prompt), -1, -1), prompt], dim=1)
        tokens, groups = self.transformer(
            tokens, features.embedding, position, features.keys, features.values
        )
        filters = torch.cat(
            [head(tokens[:, 2 + i, None].contiguous()) for i, head in enumerate(self.filter_heads)],
            dim=1,
        )
        # Block-diagonal, so that one product gives all masks at the four pixels of a row.
        identity = torch.eye(4, device=filters.device)[:, :, None]
        filters = (filters[:, :, None, None] * identity).flatten(3).flatten(1, 2)
        side = math.isqrt(position.shape[1])
        logits = filters.new_empty(len(prompt), MASK_COUNT, side, 2, 2, side, 2, 2)
        outputs = split_prompts(filters.to(self.upscaler.image_dtype), logits)
        for image, (group_filters, output) in zip(groups, outputs, strict=True):
            rows = self.upscaler(image, features, group_filters)
            rows = rows.view(-1, side, side, 2, 2, MASK_COUNT, 2, 2)
            output.copy_(rows.permute(0, 5, 1, 3, 6, 2, 4, 7))
        quality = self.quality_head(tokens[:, 1, None].contiguous())[:, 0].sigmoid()
        return logits.view(-1, MASK_COUNT, 4 * side, 4 * side), quality


class Sam(BackendModule):
    image_position: Tensor | None = None  # cached by `prepare_weights`

    def __init__(self, config: HieraConfig) -> None:
        super().__init__()
        self.config, self.side = config, config.image_size // 16
        self.backbone = Hiera(config)
        channels = self.backbone.channels
        self.stride4 = LinearPair(channels[0], _EMBED_DIM, _EMBED_DIM // 8)
        self.stride8 = LinearPair(channels[1], _EMBED_DIM, _EMBED_DIM // 4)
        self.stride16, self.stride32 = (Linear(count, _EMBED_DIM) for count in channels[2:])
        self.no_memory = create_embedding(1, 1, _EMBED_DIM)
        self.prompt_encoder = PromptEncoder()
        self.decoder = MaskDecoder()

    def prepare_weights(self, target: Target) -> None:
        super().prepare_weights(target)
        self.image_position = self._get_image_position()

    def encode_image(self, pixels: Tensor) -> SamFeatures:
        """`pixels` is one normalized image, [1, 3, S, S]."""
        (x4, x8, x16, x32), side = self.backbone(pixels), self.side
        top_down = self.stride32(x32, out_dtype=torch.float32)
        top_down = top_down + (self.no_memory + self.prompt_encoder.no_mask)
        top_down = top_down.view(side // 2, 1, side // 2, 1, -1).expand(-1, 2, -1, 2, -1)
        embedding = self.stride16(x16, top_down.reshape(1, side**2, -1))
        stride8 = self.stride8(x8).view(side, 2, side, -1).transpose(1, 2)
        stride4 = self.stride4(x4).view(side, 2, 2, side, 2, -1).permute(0, 3, 1, 4, 2, 5)
        return SamFeatures(
            embedding.clone(),  # copied out of the arena, since callers keep them
            stride8.reshape(1, side**2, -1),
            stride4.reshape(1, 4 * side**2, -1),
            *(
                x.clone()
                for x in self.decoder.transformer.project_image(
                    embedding, self._get_image_position()
                )
            ),
        )

    def decode_masks(
        self, features: SamFeatures, points: Tensor, types: Tensor
    ) -> tuple[Tensor, Tensor]:
        """Mask logits, [B, 4, S / 4, S / 4], and their predicted IoU, [B, 4].

        `points`, [B, P, 2], are in pixels of the network's input. `types` is [B, P].
        """
        prompt = self.prompt_encoder((points + 0.5) / self.config.image_size, types)
        return self.decoder(features, self._get_image_position(), prompt)

    def _get_image_position(self) -> Tensor:
        if self.image_position is not None:
            return self.image_position
        centers = (torch.arange(self.side, device=self.no_memory.device) + 0.5) / self.side
        return self.prompt_encoder.encode_positions(
            torch.cartesian_prod(centers, centers).flip(1)[None]
        )
