"""The backbone registry. A backbone is one module here and one entry in `BACKBONES`."""

from typing import Any, NamedTuple

from deixis.nn.backbones.base import Backbone
from deixis.nn.backbones.efficientnet import EfficientNet, EfficientNetConfig
from deixis.nn.backbones.resnet import ResNet, ResNetConfig
from deixis.nn.backbones.swin import Swin, SwinConfig

BackboneConfig = ResNetConfig | SwinConfig | EfficientNetConfig


class BackboneEntry(NamedTuple):
    config_type: type[Any]
    module_type: type[Backbone]


# The key is the config's `kind`, which config.json stores.
BACKBONES = {
    "resnet": BackboneEntry(ResNetConfig, ResNet),
    "swin": BackboneEntry(SwinConfig, Swin),
    "efficientnet": BackboneEntry(EfficientNetConfig, EfficientNet),
}


def build_backbone(config: BackboneConfig, output_count: int) -> Backbone:
    return BACKBONES[config.kind].module_type(config, output_count)


def get_stage_index(config: BackboneConfig, tensor_name: str) -> int:
    """The stage of a network's tensor whose name starts with `backbone.`."""
    name = tensor_name.removeprefix("backbone.")
    return BACKBONES[config.kind].module_type.get_stage_index(name)
