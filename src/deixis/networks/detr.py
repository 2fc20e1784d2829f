"""DETR: End-to-End Object Detection with Transformers (Carion et al., 2020)."""

from deixis.networks.architecture import Architecture
from deixis.networks.base import DenseNetwork, Outputs
from deixis.nn.positions import ImageFeatures
from deixis.nn.text import TextFeatures


class Detr(DenseNetwork):
    def __init__(self, architecture: Architecture) -> None:
        super().__init__(architecture, joint_mask_softmax=True)

    def decode(
        self, image: ImageFeatures, text: TextFeatures | None, every_layer: bool = False
    ) -> Outputs:
        memory, layers = self.transformer(
            image.tokens, image.position, image.padding, self.object_queries
        )
        return Outputs([self.predict(x) for x in layers[0 if every_layer else -1 :]], memory)
