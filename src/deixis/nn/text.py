"""The text encoder: BERT, or RoBERTa, which differs only in its constants."""

from dataclasses import dataclass, replace
from typing import Literal, Self

import torch.nn.functional as F
from torch import Tensor, nn

from deixis.backends.ops import Target
from deixis.nn.layers import LayerNorm, create_embedding
from deixis.nn.module import BackendModule
from deixis.nn.transformer import EncoderLayer, create_key_mask


@dataclass(frozen=True)
class TextConfig:
    kind: Literal["bert", "roberta"] = "bert"
    vocabulary: int = 30522
    width: int = 768
    layers: int = 12
    heads: int = 12
    hidden: int = 3072
    positions: int = 512
    token_types: int = 2

    @property
    def first_position(self) -> int:
        return 2 if self.kind == "roberta" else 0


@dataclass(frozen=True)
class Tokens:
    ids: Tensor  # [B, T]
    positions: Tensor  # [B, T], from 0
    blocks: Tensor | None = None  # [B, T]: a token attends to those of its own block only
    padding: Tensor | None = None  # [B, T]

    def get_attention_mask(self) -> Tensor | None:
        """Grounding DINO's sub-sentence mask, [B, 1, T, T], where there are blocks."""
        if self.blocks is None:
            return create_key_mask(self.padding)
        return self.blocks[:, None, :, None] == self.blocks[:, None, None, :]


@dataclass(frozen=True)
class TextFeatures:
    """An encoded prompt. It does not depend on the image, and one row serves a whole batch."""

    values: Tensor  # [B or 1, T, C]
    tokens: Tokens

    def expand_to_batch(self, size: int) -> Self:
        return replace(self, values=self.values.expand(size, -1, -1))


class TextEncoder(BackendModule):
    def __init__(self, config: TextConfig) -> None:
        super().__init__()
        eps = 1e-12 if config.kind == "bert" else 1e-5
        self.first_position = config.first_position
        self.words = create_embedding(config.vocabulary, config.width, std=0.02)
        self.positions = create_embedding(config.positions, config.width, std=0.02)
        self.token_types = create_embedding(config.token_types, config.width, std=0.02)
        self.norm = LayerNorm(config.width, eps)
        self.layers = nn.ModuleList(
            EncoderLayer(config.width, config.heads, config.hidden, "gelu", eps)
            for _ in range(config.layers)
        )

    def prepare_weights(self, target: Target) -> None:
        if target.use_triton:
            super().prepare_weights(target)
        else:  # it runs once per prompt, so packing would cost more load time than it saves
            self.to(target.device)

    def forward(self, tokens: Tokens) -> Tensor:
        x = F.embedding(tokens.ids, self.words) + self.token_types[0]
        x = self.norm(x + F.embedding(tokens.positions + self.first_position, self.positions))
        mask = tokens.get_attention_mask()
        for layer in self.layers:
            x = layer(x, None, mask)
        return x  # [B, T, C]
