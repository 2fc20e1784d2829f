"""MDETR: Modulated Detection for End-to-End Multi-Modal Understanding (Kamath et al., 2021)."""

from dataclasses import replace

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from deixis.networks.architecture import Architecture
from deixis.networks.base import DenseNetwork, LayerOutputs, Outputs
from deixis.nn.layers import LayerNorm, Linear, Mlp, create_embedding
from deixis.nn.positions import ImageFeatures
from deixis.nn.text import TextEncoder, TextFeatures, Tokens


class Mdetr(DenseNetwork):
    """DETR over image and text as one sequence. Its classes are the caption's token positions."""

    def __init__(self, architecture: Architecture) -> None:
        super().__init__(architecture, joint_mask_softmax=False)
        a = architecture
        assert a.text is not None
        self.text_encoder = TextEncoder(a.text)
        self.text_project = Linear(a.text.width, a.width, keep_float32=True)
        self.text_norm = LayerNorm(a.width, 1e-12)
        if a.alignment_width:
            self.align_queries = Linear(a.width, a.alignment_width, keep_float32=True)
            self.align_tokens = Linear(a.width, a.alignment_width, keep_float32=True)
        if a.referred_head:
            self.referred_head = Linear(a.width, 1, keep_float32=True)
        if a.answer_heads:
            self.question_queries = create_embedding(len(a.answer_heads), a.width)
        self.answer_heads = nn.ModuleList(Mlp(a.width, *sizes) for _, sizes in a.answer_heads)

    def encode_text(self, tokens: Tokens) -> TextFeatures:
        return TextFeatures(self.text_norm(self.text_project(self.text_encoder(tokens))), tokens)

    def decode(
        self, image: ImageFeatures, text: TextFeatures | None, every_layer: bool = False
    ) -> Outputs:
        assert text is not None
        a, text = self.architecture, text.expand_to_batch(image.tokens.shape[0])
        queries: Tensor = self.object_queries
        if a.answer_heads:
            queries = torch.cat([queries, self.question_queries])
        memory, layers = self.transformer(*_concatenate_image_and_text(image, text), queries)
        answers = {
            name: self.answer_heads[index](layers[a.answer_layer][:, a.queries + index])
            for index, (name, _) in enumerate(a.answer_heads)
        }
        text_features = memory[:, image.tokens.shape[1] :]
        return Outputs(
            [self.predict(x[:, : a.queries]) for x in layers[0 if every_layer else -1 :]],
            memory,
            aligned_tokens=_normalize(self.align_tokens(text_features))
            if a.alignment_width
            else None,
            answers=answers,
        )

    def predict(self, queries: Tensor) -> LayerOutputs:
        a = self.architecture
        return replace(
            super().predict(queries),
            referred=self.referred_head(queries)[..., 0] if a.referred_head else None,
            aligned=_normalize(self.align_queries(queries)) if a.alignment_width else None,
        )


def expand_answer_logits(logits: Tensor) -> Tensor:
    """A head's logits, one for each answer. One for yes is the same as two, with zero for no."""
    return F.pad(logits, (1, 0)) if logits.shape[-1] == 1 else logits


def _normalize(x: Tensor) -> Tensor:
    return F.normalize(x, dim=-1)


def _concatenate_image_and_text(
    image: ImageFeatures, text: TextFeatures
) -> tuple[Tensor, Tensor, Tensor | None]:
    """Tokens, positions and padding, with the text after the image at position zero."""
    batch, token_count, _ = text.values.shape
    tokens = torch.cat([image.tokens, text.values], dim=1)
    position = F.pad(image.position, (0, 0, 0, token_count))
    if image.padding is None and text.tokens.padding is None:
        return tokens, position, None
    padding = tokens.new_zeros(batch, tokens.shape[1], dtype=torch.bool)
    if image.padding is not None:
        padding[:, :-token_count] = image.padding
    if text.tokens.padding is not None:
        padding[:, -token_count:] = text.tokens.padding
    return tokens, position, padding
