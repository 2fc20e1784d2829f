"""DINO: DETR with Improved DeNoising Anchor Boxes (Zhang et al., 2022)."""

from torch import Tensor, nn

from deixis.networks.architecture import Architecture
from deixis.networks.base import DeformableNetwork
from deixis.nn.deformable import compute_reference_points
from deixis.nn.layers import Linear, create_embedding
from deixis.nn.positions import ImageFeatures
from deixis.nn.text import TextFeatures


class Dino(DeformableNetwork):
    def __init__(self, architecture: Architecture) -> None:
        super().__init__(architecture)
        a = architecture
        self.selection_class_head = Linear(a.width, a.logits, keep_float32=True)
        self.class_heads = nn.ModuleList(
            Linear(a.width, a.logits, keep_float32=True) for _ in range(self.head_count)
        )
        if a.denoising_labels:  # embeds the noised labels of training; detection never reads it
            self.denoising_labels = create_embedding(a.denoising_labels, a.width).requires_grad_(
                False
            )

    def run_encoder(self, image: ImageFeatures, text: TextFeatures | None) -> tuple[Tensor, None]:
        memory, reference_points = image.tokens, compute_reference_points(image)
        for layer in self.encoder:
            memory = layer(memory, reference_points, image)
        return memory, None

    def classify(self, x: Tensor, text: TextFeatures | None, head: int | None) -> Tensor:
        return (self.selection_class_head if head is None else self.class_heads[head])(x)
