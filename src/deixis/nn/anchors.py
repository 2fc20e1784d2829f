"""Anchor boxes as queries: how they are selected, and how the decoder refines them."""

from collections.abc import Callable
from typing import NamedTuple

import torch
from torch import Tensor, nn

from deixis.backends.chunking import map_chunks
from deixis.nn.deformable import DeformableAttention
from deixis.nn.layers import LayerNorm, Linear, Mlp, create_embedding
from deixis.nn.positions import ImageFeatures, embed_sinusoidal
from deixis.nn.text import TextFeatures
from deixis.nn.transformer import Attention, FeedForward, create_key_mask


class Selection(NamedTuple):
    indices: Tensor  # [B, Q]: the selected tokens, best first
    logits: Tensor  # [B, Q, K]
    boxes: Tensor  # [B, Q, 4]


class NoisedQueries(NamedTuple):
    """Training's extra queries for denoising. They come before the ordinary ones."""

    content: Tensor  # [B, D, C]
    anchors: Tensor  # [B, D, 4]
    allowed: Tensor  # [D + Q, D + Q]: the self-attention mask


class QuerySelection(nn.Module):
    """Every token proposes a box, and the best-scored proposals become the anchors.

    The selection is "mixed": it yields positions only, and the decoder's content is learned.
    """

    def __init__(self, embed_dim: int, queries: int) -> None:
        super().__init__()
        self.queries = queries
        self.project = Linear(embed_dim, embed_dim, keep_float32=True)
        self.norm = LayerNorm(embed_dim)
        self.box_head = Mlp(embed_dim, embed_dim, embed_dim, 4)

    def forward(
        self, memory: Tensor, image: ImageFeatures, classify: Callable[[Tensor], Tensor]
    ) -> Selection:
        sides = 0.05 * 2 ** torch.arange(len(image.shapes), device=memory.device).to(memory)
        sides = image.expand_to_tokens(sides[:, None].expand(-1, 2)).expand(memory.shape[0], -1, -1)
        proposals = torch.cat([image.get_centers(), sides], dim=-1)  # [B, N, 4]
        # A side of 50 tokens has centers exactly on the bounds, which must stay invalid.
        valid = ((proposals > 0.01 + 1e-6) & (proposals < 0.99 - 1e-6)).all(-1, keepdim=True)
        if image.padding is not None:
            valid = valid & ~image.padding[..., None]

        def embed_tokens(memory: Tensor, valid: Tensor) -> Tensor:
            return self.norm(self.project(memory * valid))

        scores = map_chunks(lambda *rows: classify(embed_tokens(*rows)).amax(-1), memory, valid)
        indices = scores.topk(torch.sym_min(self.queries, scores.shape[1]), dim=1).indices
        memory, valid, proposals = (
            x.take_along_dim(indices[..., None], dim=1) for x in (memory, valid, proposals)
        )
        selected = embed_tokens(memory, valid)
        # An invalid token can still be selected. Its box is then all ones.
        proposals = proposals.logit().masked_fill(~valid, torch.inf)
        return Selection(
            indices, classify(selected), (proposals + self.box_head(selected)).sigmoid()
        )


class DecoderLayer(nn.Module):
    def __init__(
        self, embed_dim: int, heads: int, ffn_dim: int, levels: int, points: int, reads_text: bool
    ) -> None:
        super().__init__()
        self.attention = Attention(embed_dim, heads, keep_float32=True)
        self.text_attention = Attention(embed_dim, heads, keep_float32=True) if reads_text else None
        self.cross_attention = DeformableAttention(embed_dim, heads, levels, points)
        self.feed_forward = FeedForward(embed_dim, ffn_dim)

    def forward(
        self,
        x: Tensor,
        position: Tensor,
        anchors: Tensor,  # [B, Q, L, 4], in each level's padded frame
        memory: Tensor,
        image: ImageFeatures,
        text: TextFeatures | None,
        allowed: Tensor | None = None,
    ) -> Tensor:
        x = self.attention(x, position, allowed)
        if self.text_attention is not None and text is not None:
            mask = create_key_mask(text.tokens.padding)
            x = self.text_attention(x, position, mask, keys=text.values)
        unit = anchors[..., 2:] / (2 * self.cross_attention.points)
        reference_points = torch.cat([anchors[..., :2], unit], dim=-1)
        return self.feed_forward(self.cross_attention(x, position, reference_points, memory, image))


class AnchorDecoder(nn.Module):
    """Iterative box refinement: each layer updates the anchors that the next one samples around."""

    def __init__(
        self,
        layers: list[DecoderLayer],
        embed_dim: int,
        queries: int,
        box_heads: int,
        clamp: float,
        looks_twice: bool = True,
    ) -> None:
        super().__init__()
        self.clamp, self.looks_twice = clamp, looks_twice
        self.content = create_embedding(queries, embed_dim)  # indexed by an anchor's rank
        self.position_head = Mlp(2 * embed_dim, embed_dim, embed_dim)
        self.layers = nn.ModuleList(layers)
        self.norm = LayerNorm(embed_dim)
        self.box_heads = nn.ModuleList(
            Mlp(embed_dim, embed_dim, embed_dim, 4) for _ in range(box_heads)
        )

    def forward(
        self,
        anchors: Tensor,  # [B, Q, 4]
        memory: Tensor,
        image: ImageFeatures,
        text: TextFeatures | None,
        every_layer: bool,
        noised: NoisedQueries | None = None,
    ) -> list[tuple[Tensor, Tensor]]:
        """The normalized queries and the boxes of the last layer, or of every one."""
        x = self.content[: anchors.shape[1]].repeat(anchors.shape[0], 1, 1)
        scale = image.unpadded.repeat(1, 1, 2)[:, None]  # [B, 1, L, 4]
        outputs, allowed = [], None
        if noised is not None:
            x, anchors = torch.cat([noised.content, x], 1), torch.cat([noised.anchors, anchors], 1)
            allowed = noised.allowed[: x.shape[1], : x.shape[1]]  # a small image has fewer queries
        for depth, layer in enumerate(self.layers):
            box_head = self.box_heads[depth % len(self.box_heads)]
            is_last = depth == len(self.layers) - 1
            level_anchors = anchors.detach()[:, :, None] * scale
            cx, cy, w, h = level_anchors[:, :, 0].unbind(-1)
            embeddings = embed_sinusoidal(torch.stack([cy, cx, w, h], dim=-1), x.shape[-1] // 2)
            position = self.position_head(embeddings.flatten(2))
            x = layer(x, position, level_anchors, memory, image, text, allowed)
            if every_layer or is_last:
                queries = self.norm(x)
                outputs.append((queries, self.look_forward_twice(anchors, box_head(queries))))
            if not is_last:
                anchors = self.refine_boxes(anchors.detach(), box_head(x))
        return outputs

    def look_forward_twice(self, anchors: Tensor, deltas: Tensor) -> Tensor:
        """The reported box keeps its anchor's gradient, so its loss trains the layer before too."""
        return self.refine_boxes(anchors if self.looks_twice else anchors.detach(), deltas)

    def refine_boxes(self, boxes: Tensor, deltas: Tensor) -> Tensor:
        logits = (boxes.clamp(min=self.clamp) / (1 - boxes).clamp(min=self.clamp)).log()
        return (logits + deltas).sigmoid()
