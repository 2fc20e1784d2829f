"""The post-norm transformer of DETR and MDETR. BERT and the text layers use its parts too."""

from typing import Any

import torch
from torch import Tensor, nn

from deixis.backends.ops import Activation, Target
from deixis.nn.layers import LayerNorm, Linear
from deixis.nn.module import BackendModule


def create_key_mask(padding: Tensor | None) -> Tensor | None:
    """An attention mask, [B, 1, 1, K], from a padding mask, [B, K]."""
    return None if padding is None else ~padding[:, None, None]


class Projections(BackendModule):
    """The four linear layers of multi-head attention."""

    joined_qkv: Any = None

    def __init__(self, embed_dim: int, heads: int, keep_float32: bool = False) -> None:
        super().__init__()
        self.heads = heads
        self.query, self.key, self.value, self.output = (
            Linear(embed_dim, embed_dim, keep_float32=keep_float32) for _ in range(4)
        )
        for layer in (*self.qkv, self.output):
            layer.allow_int16 = True

    @property
    def qkv(self) -> tuple[Linear, Linear, Linear]:
        return self.query, self.key, self.value

    def prepare_weights(self, target: Target) -> None:
        super().prepare_weights(target)
        self.joined_qkv = self.backend.join_linears(*self.qkv)


class Attention(Projections):
    """Attention, a residual and a norm. Positions are added to queries and keys, not values."""

    joined_kv: Any = None
    dropout = 0.0  # of the attention weights, in training

    def __init__(
        self, embed_dim: int, heads: int, eps: float = 1e-5, keep_float32: bool = False
    ) -> None:
        super().__init__(embed_dim, heads, keep_float32)
        self.norm = LayerNorm(embed_dim, eps)

    def prepare_weights(self, target: Target) -> None:
        super().prepare_weights(target)
        self.joined_kv = self.backend.join_linears(self.key, self.value)

    def forward(
        self,
        x: Tensor,  # [B, N, C]
        position: Tensor | None = None,
        mask: Tensor | None = None,  # true where attention is allowed
        *,
        keys: Tensor | None = None,  # [B, K, C]; without them, self-attention
        values: Tensor | None = None,
    ) -> Tensor:
        q, k, v = self.project_qkv(x, position, keys, values)
        attended = self.backend.attention(q, k, v, self.heads, mask, dropout=self.dropout)
        return self.output(attended, x, post_norm=self.norm)

    def project_qkv(
        self, x: Tensor, position: Tensor | None, keys: Tensor | None, values: Tensor | None
    ) -> tuple[Tensor, ...]:
        project = self.backend.project
        if keys is None:
            return project(x, self.qkv, position=position, position_count=2, joined=self.joined_qkv)
        (q,) = project(x, [self.query], position=position)
        if values is None:
            return q, *project(keys, [self.key, self.value], joined=self.joined_kv)

        def project_kv(keys: Tensor, values: Tensor) -> tuple[Tensor, ...]:
            return *project(keys, [self.key]), *project(values, [self.value])

        return q, *self.backend.fuse_rowwise(project_kv, keys, values, chunk_rows=None)


class FeedForward(BackendModule):
    recompute_hidden = False  # in the backward pass, which saves memory; it excludes dropout

    def __init__(
        self, embed_dim: int, ffn_dim: int, activation: Activation = "relu", eps: float = 1e-5
    ) -> None:
        super().__init__()
        self.expand = Linear(embed_dim, ffn_dim, activation)
        self.contract = Linear(ffn_dim, embed_dim)
        self.norm = LayerNorm(embed_dim, eps)

    def forward(self, x: Tensor) -> Tensor:
        return self.backend.fuse_rowwise(self._apply_layers, x)

    def _apply_layers(self, x: Tensor) -> Tensor:
        return self.backend.feed_forward(
            x, self.expand, self.contract, self.norm, recompute=self.recompute_hidden
        )


class EncoderLayer(nn.Module):
    def __init__(
        self,
        embed_dim: int,
        heads: int,
        ffn_dim: int,
        activation: Activation = "relu",
        eps: float = 1e-5,
    ) -> None:
        super().__init__()
        self.attention = Attention(embed_dim, heads, eps)
        self.feed_forward = FeedForward(embed_dim, ffn_dim, activation, eps)

    def forward(self, x: Tensor, position: Tensor | None, mask: Tensor | None) -> Tensor:
        return self.feed_forward(self.attention(x, position, mask))


class DecoderLayer(nn.Module):
    def __init__(self, embed_dim: int, heads: int, ffn_dim: int) -> None:
        super().__init__()
        # There are few queries and their attention is sharp, so float32 is cheap and needed.
        self.attention = Attention(embed_dim, heads, keep_float32=True)
        self.cross_attention = Attention(embed_dim, heads, keep_float32=True)
        self.feed_forward = FeedForward(embed_dim, ffn_dim)

    def forward(
        self, x: Tensor, position: Tensor, keys: Tensor, values: Tensor, mask: Tensor | None
    ) -> Tensor:
        x = self.attention(x, position)
        x = self.cross_attention(x, position, mask, keys=keys, values=values)
        return self.feed_forward(x)


class DenseTransformer(nn.Module):
    def __init__(
        self, embed_dim: int, heads: int, ffn_dim: int, encoder_layers: int, decoder_layers: int
    ) -> None:
        super().__init__()
        sizes = (embed_dim, heads, ffn_dim)
        self.encoder = nn.ModuleList(EncoderLayer(*sizes) for _ in range(encoder_layers))
        self.decoder = nn.ModuleList(DecoderLayer(*sizes) for _ in range(decoder_layers))
        self.norm = LayerNorm(embed_dim)

    def forward(
        self, tokens: Tensor, position: Tensor, padding: Tensor | None, object_queries: Tensor
    ) -> tuple[Tensor, list[Tensor]]:
        """The encoded tokens, [B, N, C], and each decoder layer's queries, [B, Q, C]."""
        mask = create_key_mask(padding)
        for layer in self.encoder:
            tokens = layer(tokens, position, mask)
        keys = tokens + position
        queries = torch.zeros_like(object_queries).repeat(tokens.shape[0], 1, 1)
        layers = []
        for layer in self.decoder:
            queries = layer(queries, object_queries, keys, tokens, mask)
            layers.append(self.norm(queries))
        return tokens, layers
