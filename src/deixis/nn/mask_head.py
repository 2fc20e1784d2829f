"""The mask head of DETR and MDETR."""

import math
from itertools import pairwise

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from deixis.backends.chunking import map_chunks
from deixis.nn.layers import Conv, GroupNorm, Linear
from deixis.nn.positions import ImageFeatures


class MaskHead(nn.Module):
    """Turns each query's attention maps into a mask at stride 4. Queries do not interact."""

    def __init__(self, embed_dim: int, heads: int, finer: list[int], joint_softmax: bool) -> None:
        super().__init__()
        self.heads, self.joint_softmax = heads, joint_softmax
        self.query, self.key = Linear(embed_dim, embed_dim), Linear(embed_dim, embed_dim)
        widths = [
            embed_dim + heads,
            embed_dim + heads,
            *(embed_dim // 2**step for step in range(1, 5)),
        ]
        self.convs = nn.ModuleList(Conv(*pair, 3) for pair in pairwise(widths))
        self.norms = nn.ModuleList(GroupNorm(math.gcd(8, size), size) for size in widths[1:])
        self.adapters = nn.ModuleList(map(Conv, reversed(finer), widths[2:]))
        self.output = Conv(widths[-1], 1, 3)

    def forward(self, queries: Tensor, memory: Tensor, image: ImageFeatures) -> Tensor:
        """Logits, [B, Q, H/4, W/4]. Text in `memory`, after the image, is left out."""
        batch, count, _ = image.tokens.shape
        keys = self.key(memory[:, :count]).float().unflatten(-1, (self.heads, -1))
        pairs = zip(self.adapters, reversed(image.finer_maps), strict=True)
        laterals = [adapter(level).permute(0, 2, 3, 1)[:, None] for adapter, level in pairs]

        def decode(queries: Tensor) -> Tensor:
            queries = self.query(queries).float().unflatten(-1, (self.heads, -1))
            scores = torch.einsum("bqhd,bnhd->bqhn", queries, keys) * keys.shape[-1] ** -0.5
            if image.padding is not None:
                scores = scores.masked_fill(image.padding[:, None, None], -torch.inf)
            maps = (scores.flatten(2) if self.joint_softmax else scores).softmax(-1)
            tokens = image.tokens[:, None].expand(-1, queries.shape[1], -1, -1)
            x = torch.cat([tokens, maps.view_as(scores).transpose(2, 3)], dim=-1)
            x = x.flatten(0, 1).unflatten(1, image.shapes[0]).permute(0, 3, 1, 2)  # [B·Q, C, h, w]
            for step, (conv, norm) in enumerate(zip(self.convs, self.norms, strict=True)):
                if step >= 2:
                    lateral = laterals[step - 2]  # [B, 1, h, w, C]
                    x = F.interpolate(x.to(lateral.dtype), lateral.shape[2:4])
                    x = x.permute(0, 2, 3, 1).unflatten(0, (batch, -1)) + lateral
                    x = x.flatten(0, 1).permute(0, 3, 1, 2)
                x = norm(conv(x)).relu()
            return self.output(x)[:, 0].unflatten(0, (batch, -1)).float()

        return map_chunks(decode, queries, chunk_rows=2)
