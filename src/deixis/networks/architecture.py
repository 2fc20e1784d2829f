"""The hyperparameters that define a network."""

from dataclasses import dataclass, field
from typing import Literal

from deixis.networks.traits import FAMILIES, FamilyTraits
from deixis.networks.traits import Family as Family
from deixis.nn.backbones import BackboneConfig as BackboneConfig
from deixis.nn.backbones.resnet import ResNetConfig
from deixis.nn.text import TextConfig

Ablation = Literal["query_selection", "look_forward_twice", "text_cross_attention"]


@dataclass(frozen=True)
class Architecture:
    family: Family
    backbone: BackboneConfig = field(default_factory=ResNetConfig)
    text: TextConfig | None = None
    width: int = 256
    heads: int = 8
    hidden: int = 2048
    encoder_layers: int = 6
    decoder_layers: int = 6
    queries: int = 100
    temperature: float = 10000  # of the image positions
    logits: int = 0  # outputs of the class head, with any "no object"; token slots in MDETR
    masks: bool = False

    # DETR and MDETR. No published model adds positions to its tokens, but one that is trained
    # from scratch learns to localize much sooner if it does.
    adds_positions: bool = False

    # DINO and Grounding DINO
    backbone_levels: int = 1
    levels: int = 1
    points: int = 4
    shared_heads: bool = True  # one box and class head for all decoder layers
    logit_clamp: float = 1e-3  # of the inverse sigmoid
    denoising_labels: int = 0
    scaled_logits: bool = False  # MM Grounding DINO and LLMDet
    without: tuple[Ablation, ...] = ()

    # MDETR
    alignment_width: int = 0
    referred_head: bool = False
    # For each question query, its head's name and layer sizes. The first picks among the others.
    answer_heads: tuple[tuple[str, tuple[int, ...]], ...] = ()
    answer_layer: int = 0  # the decoder layer that they read; in published models, the first

    @property
    def traits(self) -> FamilyTraits:
        return FAMILIES[self.family]

    @property
    def class_count(self) -> int:
        """The number of classes of a closed-set model, without "no object"."""
        return self.logits - self.traits.has_no_object_class
