"""What the four networks have in common: their three steps and their outputs."""

from dataclasses import dataclass, field, replace

import torch
from torch import Tensor, nn

from deixis.networks.architecture import Architecture
from deixis.nn.anchors import (
    AnchorDecoder,
    DecoderLayer,
    NoisedQueries,
    QuerySelection,
    Selection,
)
from deixis.nn.backbones import build_backbone
from deixis.nn.deformable import DeformableAttention, DeformableEncoderLayer, Pyramid
from deixis.nn.fusion import Fusion
from deixis.nn.layers import Conv, Linear, Mlp, create_embedding
from deixis.nn.mask_head import MaskHead
from deixis.nn.module import CheckpointedBlock
from deixis.nn.positions import ImageFeatures
from deixis.nn.text import TextFeatures, Tokens
from deixis.nn.transformer import Attention, DenseTransformer, FeedForward


@dataclass(frozen=True)
class LayerOutputs:
    """What one decoder layer predicts."""

    queries: Tensor  # [B, Q, C]
    logits: Tensor  # [B, Q, K]: over classes, or over tokens
    boxes: Tensor  # [B, Q, 4]: cx, cy, w, h as fractions of the unpadded image
    referred: Tensor | None = None  # [B, Q]: MDETR's logit that this is the object meant
    aligned: Tensor | None = None  # [B, Q, A]: MDETR's unit vectors for alignment


@dataclass(frozen=True)
class Outputs:
    layers: list[LayerOutputs]  # the last alone, unless every layer was requested
    memory: Tensor  # [B, N, C]: the encoder's output
    selection: Selection | None = None
    aligned_tokens: Tensor | None = None  # [B, T, A]
    answers: dict[str, Tensor] = field(default_factory=dict)  # each head's logits, [B, K]

    @property
    def last(self) -> LayerOutputs:
        return self.layers[-1]


class Network(nn.Module):
    """Image and text are encoded separately, so that either encoding can be reused."""

    mask_head: MaskHead | None

    def __init__(self, architecture: Architecture, backbone_outputs: int) -> None:
        super().__init__()
        self.architecture = architecture
        self.backbone = build_backbone(architecture.backbone, backbone_outputs)

    def configure_training(
        self, dtype: torch.dtype, dropout: float, drop_path: float, use_checkpointing: bool
    ) -> None:
        """Enable regularization and memory savings. They stay on, so use a separate network."""
        blocks = self.backbone.get_checkpointed_blocks()
        for depth, block in enumerate(blocks):
            block.drop_path, block.recompute_hidden = 2 * drop_path * depth / len(blocks), True
        for module in self.modules():
            if isinstance(module, CheckpointedBlock):
                module.use_checkpointing, module.preserve_rng_state = use_checkpointing, dropout > 0
            if isinstance(module, Attention):
                module.dropout = module.output.dropout = dropout
            elif isinstance(module, FeedForward):
                module.expand.dropout = module.contract.dropout = dropout
            elif isinstance(module, Fusion):
                module.drop_path = drop_path
            elif isinstance(module, DeformableEncoderLayer):
                module.feed_forward.recompute_hidden = not dropout
            elif isinstance(module, DeformableAttention) and dtype != torch.float32:
                module.offsets.gradient_dtype = dtype

    def encode_image(self, pixels: Tensor, padding: Tensor | None = None) -> ImageFeatures:
        """`pixels` are normalized, [B, 3, H, W]; `padding`, [B, H, W], is for training."""
        raise NotImplementedError

    def encode_text(self, tokens: Tokens) -> TextFeatures:
        raise TypeError(f"{type(self).__name__} reads no text")

    def decode(
        self, image: ImageFeatures, text: TextFeatures | None, every_layer: bool = False
    ) -> Outputs:
        raise NotImplementedError

    def forward(
        self, pixels: Tensor, tokens: Tokens | None = None, padding: Tensor | None = None
    ) -> Outputs:
        text = None if tokens is None else self.encode_text(tokens)
        return self.decode(self.encode_image(pixels, padding), text, every_layer=True)


class DenseNetwork(Network):
    """The parts of DETR and MDETR: one feature map, dense attention and learned queries."""

    def __init__(self, architecture: Architecture, joint_mask_softmax: bool) -> None:
        super().__init__(architecture, 4 if architecture.masks else 1)
        a = architecture
        *finer, coarsest = self.backbone.channels
        self.project = Conv(coarsest, a.width)
        self.transformer = DenseTransformer(
            a.width, a.heads, a.hidden, a.encoder_layers, a.decoder_layers
        )
        self.object_queries = create_embedding(a.queries, a.width)
        self.class_head = Linear(a.width, a.logits, keep_float32=True)
        self.box_head = Mlp(a.width, a.width, a.width, 4)
        self.mask_head = MaskHead(a.width, a.heads, finer, joint_mask_softmax) if a.masks else None

    def encode_image(self, pixels: Tensor, padding: Tensor | None = None) -> ImageFeatures:
        *finer, coarsest = self.backbone(pixels)
        maps, temperature = [self.project(coarsest)], self.architecture.temperature
        image = replace(ImageFeatures.flatten(maps, padding, temperature), finer_maps=finer)
        if self.architecture.adds_positions:
            return replace(image, tokens=image.tokens + image.position)
        return image

    def predict(self, queries: Tensor) -> LayerOutputs:
        return LayerOutputs(queries, self.class_head(queries), self.box_head(queries).sigmoid())


class DeformableNetwork(Network):
    """The parts of DINO and Grounding DINO: several levels, and anchor boxes as queries."""

    def __init__(self, architecture: Architecture) -> None:
        super().__init__(architecture, architecture.backbone_levels)
        a = architecture
        sizes = (a.width, a.heads, a.hidden, a.levels, a.points)
        self.head_count = 1 if a.shared_heads else a.decoder_layers
        self.pyramid = Pyramid(self.backbone.channels, a.width, a.levels, a.temperature)
        self.encoder = nn.ModuleList(
            DeformableEncoderLayer(*sizes) for _ in range(a.encoder_layers)
        )
        if "query_selection" in a.without:
            self.learned_anchors = create_embedding(a.queries, 4)  # as logits
        else:
            self.query_selection = QuerySelection(a.width, a.queries)
        reads_text = a.text is not None and "text_cross_attention" not in a.without
        self.decoder = AnchorDecoder(
            [DecoderLayer(*sizes, reads_text) for _ in range(a.decoder_layers)],
            a.width,
            a.queries,
            self.head_count,
            a.logit_clamp,
            looks_twice="look_forward_twice" not in a.without,
        )
        self.mask_head = None

    def encode_image(self, pixels: Tensor, padding: Tensor | None = None) -> ImageFeatures:
        return self.pyramid(self.backbone(pixels), padding)

    def decode(
        self,
        image: ImageFeatures,
        text: TextFeatures | None,
        every_layer: bool = False,
        noised: NoisedQueries | None = None,
    ) -> Outputs:
        memory, text = self.run_encoder(image, text)
        return self.predict(memory, image, text, every_layer, noised)

    def run_encoder(
        self, image: ImageFeatures, text: TextFeatures | None
    ) -> tuple[Tensor, TextFeatures | None]:
        """The encoder: its image tokens, [B, N, C], and the updated text features."""
        raise NotImplementedError

    def predict(
        self,
        memory: Tensor,
        image: ImageFeatures,
        text: TextFeatures | None,
        every_layer: bool,
        noised: NoisedQueries | None,
    ) -> Outputs:
        if "query_selection" in self.architecture.without:
            selection, anchors = (
                None,
                self.learned_anchors.sigmoid().expand(memory.shape[0], -1, -1),
            )
        else:
            selection = self.query_selection(memory, image, lambda x: self.classify(x, text, None))
            anchors = selection.boxes.detach()
        layer_outputs = self.decoder(anchors, memory, image, text, every_layer, noised)
        first = self.architecture.decoder_layers - len(layer_outputs)
        layers = [
            LayerOutputs(queries, self.classify(queries, text, depth % self.head_count), boxes)
            for depth, (queries, boxes) in enumerate(layer_outputs, first)
        ]
        return Outputs(layers, memory, selection)

    def classify(self, x: Tensor, text: TextFeatures | None, head: int | None) -> Tensor:
        """Logits from one of the decoder's class heads, or with None from the encoder's."""
        raise NotImplementedError
