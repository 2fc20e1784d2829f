"""What each network family supports. Other code reads these fields, not the family's name.

This module does not import torch.
"""

from dataclasses import dataclass
from typing import Literal

Family = Literal["detr", "dino", "mdetr", "grounding-dino"]

# class_softmax: a softmax over the classes and "no object".
# class_sigmoid: an independent sigmoid for each class.
# token_softmax: a softmax over the token positions and "no object".
# token_sigmoid: an independent sigmoid for each text token.
Scoring = Literal["class_softmax", "class_sigmoid", "token_softmax", "token_sigmoid"]


@dataclass(frozen=True)
class FamilyTraits:
    title: str
    scoring: Scoring  # also selects the classification loss and the matching cost
    tasks: frozenset[str]  # a checkpoint supports those for which it has the heads
    text_encoder: Literal["bert", "roberta"] | None = None
    is_deformable: bool = False  # multi-scale attention, anchor queries and denoising training
    has_referred_head: bool = False  # whether a head can be trained to select the referent
    giou_smoothing: float = 0  # added to the denominators of the GIoU loss
    transformers_name: str | None = None  # the class name prefix in transformers

    @property
    def reads_text(self) -> bool:
        return self.text_encoder is not None

    @property
    def uses_softmax(self) -> bool:
        return self.scoring in ("class_softmax", "token_softmax")

    @property
    def has_no_object_class(self) -> bool:
        """Whether `Architecture.logits` is the class count plus one."""
        return self.scoring == "class_softmax"


FAMILIES: dict[Family, FamilyTraits] = {
    "detr": FamilyTraits(
        "DETR",
        "class_softmax",
        frozenset({"detect", "segment", "panoptic"}),
        transformers_name="Detr",
    ),
    "dino": FamilyTraits(
        "DINO", "class_sigmoid", frozenset({"detect"}), is_deformable=True, giou_smoothing=1e-6
    ),
    "mdetr": FamilyTraits(
        "MDETR",
        "token_softmax",
        frozenset({"detect", "ground", "refer", "ask", "segment"}),
        text_encoder="roberta",
        has_referred_head=True,
    ),
    "grounding-dino": FamilyTraits(
        "Grounding DINO",
        "token_sigmoid",
        frozenset({"detect", "ground", "refer"}),
        text_encoder="bert",
        is_deformable=True,
        transformers_name="GroundingDino",
    ),
}
