"""SAM's two-way transformer, between a few prompt tokens and 4,096 image tokens.

As published, each prompt projects all image tokens to queries, keys and values. Here those weights
multiply the prompt's tokens instead, as in `Fusion`. The image's tokens are a list of groups of
prompts, each [G, N, C]. On the CPU a group is one prompt, which stays in the cache.
"""

from collections.abc import Iterator
from functools import partial

import torch
from torch import Tensor, nn

from deixis.backends.chunking import is_cpu_inference
from deixis.backends.ops import TORCH, Backend, Target
from deixis.nn.layers import LayerNorm, Linear
from deixis.nn.module import BackendModule
from deixis.nn.transformer import Attention


class ImageSideModule(BackendModule):
    """A block whose few tokens stay in float32, while the image's have the model's precision."""

    image_backend: Backend = TORCH
    image_dtype = torch.float32

    def prepare_weights(self, target: Target) -> None:
        super().prepare_weights(target)
        self.image_backend, self.image_dtype = target.select_backend(), target.dtype


def split_prompts(*tensors: Tensor) -> Iterator[tuple[Tensor, ...]]:
    """Split axis 0 into the groups of prompts that are computed together."""
    group_size = 1 if is_cpu_inference(tensors[0]) else len(tensors[0])
    return zip(*(x.split(group_size) for x in tensors), strict=True)


class TokenToImage(ImageSideModule):
    """Tokens attend to the image. The scores are (Q Wk) Xᵀ, and the values (P X) Wv."""

    def __init__(self, embed_dim: int, heads: int) -> None:
        super().__init__()
        self.heads, attention_dim = heads, embed_dim // 2
        self.query = Linear(embed_dim, attention_dim, keep_float32=True)
        self.key, self.value = (nn.Linear(embed_dim, attention_dim) for _ in range(2))
        self.output = Linear(attention_dim, embed_dim, keep_float32=True)
        self.norm = LayerNorm(embed_dim)

    def forward(
        self, tokens: Tensor, token_position: Tensor, groups: list[Tensor], image_position: Tensor
    ) -> Tensor:
        # The key's bias adds a constant to each row of scores, which the softmax ignores.
        queries = self.query(tokens + token_position).unflatten(2, (self.heads, -1))
        key_weight = self.key.weight.unflatten(0, (self.heads, -1))  # [H, D, C]
        weights = torch.einsum("bthd,hdc->bhtc", queries * queries.shape[3] ** -0.5, key_weight)
        weight_groups = split_prompts(weights.flatten(1, 2).to(self.image_dtype))
        pooled = torch.cat(
            [
                self.image_backend.pool_rows(image, image_position, weight)
                for image, (weight,) in zip(groups, weight_groups, strict=True)
            ]
        )
        pooled = pooled.float().unflatten(1, (self.heads, -1))  # [B, H, T, C]
        value_weight = self.value.weight.unflatten(0, (self.heads, -1))
        attended = torch.einsum("bhtc,hdc->bthd", pooled, value_weight).flatten(2)
        return self.output(attended + self.value.bias, tokens, post_norm=self.norm)


class SharedTokenToImage(BackendModule):
    """The first layer's `TokenToImage`, whose keys and values are the same for all prompts."""

    def __init__(self, embed_dim: int, heads: int) -> None:
        super().__init__()
        self.heads = heads
        self.query, self.key, self.value = (
            Linear(embed_dim, embed_dim // 2, keep_float32=True) for _ in range(3)
        )
        self.output = Linear(embed_dim // 2, embed_dim, keep_float32=True)
        self.norm = LayerNorm(embed_dim)

    def project_image(self, image: Tensor, position: Tensor) -> tuple[Tensor, ...]:
        layers = [self.key, self.value]
        return self.backend.project(image, layers, position=position, position_count=1)

    def forward(self, tokens: Tensor, position: Tensor, keys: Tensor, values: Tensor) -> Tensor:
        (queries,) = self.backend.project(tokens, [self.query], position=position)
        attended = self.backend.attention(queries.flatten(0, 1)[None], keys, values, self.heads)
        return self.output(attended.reshape(queries.shape), tokens, post_norm=self.norm)


class ImageToToken(ImageSideModule):
    """The image attends to tokens. The scores are X (Wq Kᵀ), and the update P (V Wo)."""

    def __init__(self, embed_dim: int, heads: int) -> None:
        super().__init__()
        self.heads, attention_dim = heads, embed_dim // 2
        self.query = nn.Linear(embed_dim, attention_dim)
        self.key, self.value = (
            Linear(embed_dim, attention_dim, keep_float32=True) for _ in range(2)
        )
        self.output = nn.Linear(attention_dim, embed_dim)
        self.norm = LayerNorm(embed_dim)

    def forward(
        self, tokens: Tensor, token_position: Tensor, groups: list[Tensor], image_position: Tensor
    ) -> list[Tensor]:
        heads, dtype = (self.heads, -1), self.image_dtype
        keys = self.key(tokens + token_position).unflatten(2, heads)  # [B, T, H, D]
        keys, values = keys * keys.shape[3] ** -0.5, self.value(tokens).unflatten(2, heads)
        score_weight = torch.einsum("bthd,hdc->bhtc", keys, self.query.weight.unflatten(0, heads))
        score_bias = torch.einsum("bthd,hd->bht", keys, self.query.bias.unflatten(0, heads))
        update_weight = torch.einsum(
            "bthd,chd->bcht", values, self.output.weight.unflatten(1, heads)
        )
        layers = split_prompts(
            score_weight.flatten(1, 2).to(dtype),
            score_bias.flatten(1),
            update_weight.flatten(2).to(dtype),
        )
        return [
            self.image_backend.fuse_rowwise(partial(self._update, *layer), image, image_position)
            for image, layer in zip(groups, layers, strict=True)
        ]

    def _update(
        self,
        score_weight: Tensor,  # [G, H·T, C]
        score_bias: Tensor,  # [G, H·T]
        update_weight: Tensor,  # [G, C, H·T]
        image: Tensor,
        position: Tensor,
    ) -> Tensor:
        backend = self.image_backend
        scores = backend.apply_matrix(image + position, score_weight, score_bias)
        probabilities = backend.softmax_per_head(scores, self.heads)
        updated = backend.apply_matrix(probabilities, update_weight, self.output.bias[None], image)
        return backend.layer_norm(updated, self.norm).to(self.image_dtype)


class TwoWayLayer(BackendModule):
    def __init__(self, embed_dim: int, heads: int, ffn_dim: int, is_first: bool) -> None:
        super().__init__()
        self.attention = Attention(embed_dim, heads, keep_float32=True)
        self.token_to_image = (SharedTokenToImage if is_first else TokenToImage)(embed_dim, heads)
        self.fc1 = Linear(embed_dim, ffn_dim, "relu", keep_float32=True)
        self.fc2 = Linear(ffn_dim, embed_dim, keep_float32=True)
        self.mlp_norm = LayerNorm(embed_dim)
        self.image_to_token = ImageToToken(embed_dim, heads)

    def apply_mlp(self, tokens: Tensor) -> Tensor:
        return self.backend.feed_forward(tokens, self.fc1, self.fc2, self.mlp_norm)


class TwoWayTransformer(nn.Module):
    def __init__(self, embed_dim: int, heads: int, ffn_dim: int) -> None:
        super().__init__()
        self.layers = nn.ModuleList(
            TwoWayLayer(embed_dim, heads, ffn_dim, is_first) for is_first in (True, False)
        )
        self.token_to_image = TokenToImage(embed_dim, heads)

    def project_image(self, image: Tensor, position: Tensor) -> tuple[Tensor, ...]:
        """The first layer's keys and values."""
        first: TwoWayLayer = self.layers[0]  # type: ignore[assignment]
        assert isinstance(first.token_to_image, SharedTokenToImage)
        return first.token_to_image.project_image(image, position)

    def forward(
        self, prompt: Tensor, image: Tensor, position: Tensor, keys: Tensor, values: Tensor
    ) -> tuple[Tensor, list[Tensor]]:
        """`prompt` is [B, T, C]; the others are [1, N, C or C / 2]. Returns tokens and groups."""
        first: TwoWayLayer
        second: TwoWayLayer
        first, second = self.layers  # type: ignore[assignment]
        attention = first.attention  # the first has no residual and no position
        q, k, v = attention.project_qkv(prompt, None, None, None)
        attended = attention.backend.attention(q, k, v, attention.heads)
        tokens = attention.output(attended, post_norm=attention.norm)
        tokens = first.apply_mlp(first.token_to_image(tokens, prompt, keys, values))
        groups = [image for _ in split_prompts(prompt)]
        groups = first.image_to_token(tokens, prompt, groups, position)

        tokens = second.attention(tokens, prompt)
        tokens = second.apply_mlp(second.token_to_image(tokens, prompt, groups, position))
        groups = second.image_to_token(tokens, prompt, groups, position)
        return self.token_to_image(tokens, prompt, groups, position), groups
