"""Grounding DINO (Liu et al., 2023), with the heads of MM Grounding DINO and LLMDet."""

from dataclasses import replace

import torch
from torch import Tensor, nn

from deixis.networks.architecture import Architecture
from deixis.networks.base import DeformableNetwork
from deixis.nn.deformable import compute_reference_points
from deixis.nn.fusion import Fusion
from deixis.nn.layers import Linear
from deixis.nn.module import BackendModule
from deixis.nn.positions import ImageFeatures, embed_sinusoidal
from deixis.nn.text import TextEncoder, TextFeatures, Tokens
from deixis.nn.transformer import EncoderLayer


class ContrastiveHead(BackendModule):
    """A logit is the dot product of a query with a text token; MM's is scaled and shifted."""

    def __init__(self, scaled: bool) -> None:
        super().__init__()
        self.bias = nn.Parameter(torch.full((), -4.595)) if scaled else None  # p = 0.01

    def forward(self, x: Tensor, text: TextFeatures) -> Tensor:
        logits = self.backend.batched_linear(x, text.values)  # [B, Q, T]
        if self.bias is not None:
            logits = logits * x.shape[-1] ** -0.5 + self.bias
        padding = text.tokens.padding
        return logits if padding is None else logits.masked_fill(padding[:, None], -torch.inf)


class GroundingDino(DeformableNetwork):
    """DINO, with text in its encoder, its query selection, its decoder and its class head."""

    def __init__(self, architecture: Architecture) -> None:
        super().__init__(architecture)
        a = architecture
        assert a.text is not None
        self.text_encoder = TextEncoder(a.text)
        self.text_project = Linear(a.text.width, a.width, keep_float32=True)
        sizes = (a.width, max(1, a.heads // 2), a.hidden // 2)
        self.fusion_layers = nn.ModuleList(Fusion(*sizes) for _ in self.encoder)
        self.text_layers = nn.ModuleList(EncoderLayer(*sizes) for _ in self.encoder)
        self.selection_class_head = ContrastiveHead(a.scaled_logits)
        self.class_heads = nn.ModuleList(
            ContrastiveHead(a.scaled_logits) for _ in range(self.head_count)
        )

    def encode_text(self, tokens: Tokens) -> TextFeatures:
        return TextFeatures(self.text_project(self.text_encoder(tokens)), tokens)

    def run_encoder(
        self, image: ImageFeatures, text: TextFeatures | None
    ) -> tuple[Tensor, TextFeatures]:
        assert text is not None
        return self.enhance_features(image, text.expand_to_batch(image.tokens.shape[0]))

    def enhance_features(
        self, image: ImageFeatures, text: TextFeatures
    ) -> tuple[Tensor, TextFeatures]:
        memory, reference_points = image.tokens, compute_reference_points(image)
        text_features, mask = text.values, text.tokens.get_attention_mask()
        position = embed_sinusoidal(text.tokens.positions.float(), text_features.shape[-1])
        for fusion, text_layer, image_layer in zip(
            self.fusion_layers, self.text_layers, self.encoder, strict=True
        ):
            memory, text_features = fusion(
                memory, text_features, image.padding, text.tokens.padding
            )
            text_features = text_layer(text_features, position, mask)
            memory = image_layer(memory, reference_points, image)
        return memory, replace(text, values=text_features)

    def classify(self, x: Tensor, text: TextFeatures | None, head: int | None) -> Tensor:
        return (self.selection_class_head if head is None else self.class_heads[head])(x, text)
