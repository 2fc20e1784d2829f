"""Grounding DINO's bidirectional attention between image and text, folded into the text side."""

from typing import Any

import torch
from torch import Tensor, nn

from deixis.backends.ops import Target
from deixis.nn.layers import LayerNorm, Linear, apply_drop_path
from deixis.nn.module import BackendModule


class Fusion(BackendModule):
    """One score matrix, softmaxed over the text to update the image, and the other way round.

    As published, some 22,000 image tokens X are projected to a wide space and back. Here those
    weights multiply the few text tokens instead, which is the same function: the scores are
    X (Wq Kᵀ), the image update is P (V Wo), and the text update is (Pᵀ X) Wv.
    """

    folded: Any = None
    drop_path = 0.0  # in training

    def __init__(self, embed_dim: int, heads: int, ffn_dim: int) -> None:
        super().__init__()
        self.heads = heads
        self.image_norm, self.text_norm = LayerNorm(embed_dim), LayerNorm(embed_dim)
        # The image side's weights are only read by `_fold_text`, so they are never packed.
        self.image_query = nn.Linear(embed_dim, ffn_dim)
        self.text_key = Linear(embed_dim, ffn_dim, keep_float32=True)
        self.image_value, self.text_value = (
            nn.Linear(embed_dim, ffn_dim),
            Linear(embed_dim, ffn_dim),
        )
        self.image_output, self.text_output = (
            nn.Linear(ffn_dim, embed_dim),
            Linear(ffn_dim, embed_dim),
        )
        self.image_scale = nn.Parameter(torch.full((embed_dim,), 1e-4))
        self.text_scale = nn.Parameter(torch.full((embed_dim,), 1e-4))

    def prepare_weights(self, target: Target) -> None:
        self.folded = target.select_backend().fold_fusion(self)  # reads the unpacked weights
        super().prepare_weights(target)

    def forward(
        self,
        image: Tensor,  # [B, N, C]
        text: Tensor,  # [B, T, C]
        image_padding: Tensor | None,
        text_padding: Tensor | None,
    ) -> tuple[Tensor, Tensor]:
        text = self.text_norm(text)
        if self.folded is not None and image_padding is None and text_padding is None:
            return self.folded.attend(image, self.image_norm, text)  # the Triton backend
        updated_image, maxima, exp_sums, sums = self.backend.bidirectional_attention(
            image, self.image_norm, self.heads, *self._fold_text(text), image_padding, text_padding
        )
        # The softmax over the image is merged from chunks, so the scores are never stored.
        weights = maxima.softmax(0)
        weights = weights / (weights * exp_sums).sum(0)
        pooled = self._split_heads((sums * weights[..., None]).sum(0), 1)  # [B, H, T, C]
        value_weight = self._split_heads(self.image_value.weight, 0)
        pooled = torch.einsum("bhtc,hdc->bthd", pooled, value_weight)
        # Each token's attention weights sum to one, so the value bias is added unchanged.
        update = self.text_output(pooled.flatten(2) + self.image_value.bias)
        if self.drop_path:
            updated_image = apply_drop_path(self.image_norm(image), updated_image, self.drop_path)
        return updated_image, apply_drop_path(text, text + self.text_scale * update, self.drop_path)

    def _fold_text(self, text: Tensor) -> tuple[tuple[Tensor, Tensor], tuple[Tensor, Tensor]]:
        """The weights and biases that map image tokens to scores, and probabilities to updates."""
        split_heads = self._split_heads
        keys, values = split_heads(self.text_key(text), 2), split_heads(self.text_value(text), 2)
        dtype = values.dtype  # scores stay in float32; the weighted sums need not
        keys = keys * keys.shape[-1] ** -0.5  # [B, T, H, D]
        score_weight = torch.einsum("bthd,hdc->bhtc", keys, split_heads(self.image_query.weight, 0))
        score_bias = torch.einsum("bthd,hd->bht", keys, split_heads(self.image_query.bias, 0))
        update_weight = torch.einsum(
            "bthd,chd->bcht", values.to(keys.dtype), split_heads(self.image_output.weight, 1)
        )
        update_weight = update_weight.flatten(2) * self.image_scale[:, None]  # [B, C, H·T]
        update_bias = (self.image_output.bias * self.image_scale).expand(text.shape[0], -1)
        return (
            (score_weight.flatten(1, 2).contiguous(), score_bias.flatten(1)),
            (update_weight.to(dtype).contiguous(), update_bias.to(dtype)),
        )

    def _split_heads(self, x: Tensor, axis: int) -> Tensor:
        return x.unflatten(axis, (self.heads, -1))
