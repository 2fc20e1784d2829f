"""Initial weights for the parts that no checkpoint supplies, as the papers draw them."""

import math

import torch
from torch import nn

from deixis.networks.architecture import Architecture
from deixis.networks.base import DeformableNetwork, DenseNetwork, Network
from deixis.networks.families import build_network
from deixis.nn.backbones.resnet import Block
from deixis.nn.deformable import DeformableAttention
from deixis.nn.layers import Conv, Mlp
from deixis.nn.mask_head import MaskHead

_PRIOR_LOGIT = math.log(0.01 / 0.99)
_ATTENTION_GAIN = 50


def initialize_network(
    architecture: Architecture, seed: int, copies_tokens: bool = False
) -> Network:
    with torch.random.fork_rng([]), torch.no_grad():
        torch.default_generator.manual_seed(seed)
        network = build_network(architecture)
        for name, module in network.named_modules():
            _initialize_layer(name, module)
        for module in network.modules():  # after their layers, which these override
            if isinstance(module, DeformableAttention):
                _initialize_sampling_offsets(module)
            elif isinstance(
                module, Block
            ):  # with no live batch norm, each block must start near the identity
                module.convs[-1].get_buffer("norm.weight").fill_(0.25)
        if isinstance(network, DenseNetwork) and copies_tokens:
            _initialize_near_identity(network)
        if network.mask_head is not None:
            _initialize_mask_head(network.mask_head)
        if isinstance(network, DeformableNetwork):
            _initialize_deformable_heads(network)
    return network


def _initialize_layer(name: str, module: nn.Module) -> None:
    if not isinstance(module, nn.Linear | Conv) or name.startswith(("class_head", "box_head")):
        return
    if isinstance(module, Conv) and name.startswith(("backbone", "mask_head")):
        nn.init.kaiming_normal_(module.weight, a=float(name.startswith("mask_head")))
    else:
        nn.init.xavier_uniform_(module.weight)
    if module.bias is not None:
        module.bias.zero_()


def _initialize_sampling_offsets(attention: DeformableAttention) -> None:
    """Each head starts in a different direction, with its points at increasing distances."""
    angles = torch.arange(attention.heads) * (2 * math.pi / attention.heads)
    directions = torch.stack([angles.cos(), angles.sin()], dim=1)
    directions = directions / directions.abs().amax(1, keepdim=True)
    offsets = directions[:, None, None] * torch.arange(1, attention.points + 1)[:, None]
    attention.offsets.bias.copy_(offsets.expand(-1, attention.levels, -1, -1).flatten())
    attention.offsets.weight.zero_()
    attention.weights.weight.zero_()


def _initialize_near_identity(network: DenseNetwork) -> None:
    """Not from the papers: a query starts by copying what it attends to, and each block of the
    encoder starts near the identity, so that the heads read queries and tokens alike."""
    for name, module in network.transformer.named_modules():
        if name.endswith(("cross_attention.value", "cross_attention.output")):
            nn.init.eye_(module.get_parameter("weight"))
        elif name.endswith(("attention.output", "contract")):
            module.get_parameter("weight").mul_(0.3)


def _initialize_mask_head(head: MaskHead) -> None:
    """Not from the papers. A query reaches its mask only through attention maps, whose values are
    tiny beside the features. Unless they start amplified, each mask long covers every object."""
    gain = _ATTENTION_GAIN * (head.heads if head.joint_softmax else 1)
    head.get_parameter("convs.0.weight")[:, -head.heads :] *= gain
    head.get_parameter("output.bias").fill_(_PRIOR_LOGIT)


def _initialize_deformable_heads(network: DeformableNetwork) -> None:
    """Boxes start at their anchors, and scores at one in a hundred."""
    for name, module in network.named_modules():
        if isinstance(module, Mlp) and "box_head" in name:
            for parameter in module[-1].parameters():
                parameter.zero_()
        elif isinstance(module, nn.Linear) and "class_head" in name:
            module.bias.fill_(_PRIOR_LOGIT)
    if "query_selection" in network.architecture.without:
        anchors = torch.rand_like(network.learned_anchors) * 0.9 + 0.05
        anchors[:, 2:] = 0.1
        network.learned_anchors.copy_(anchors.logit())
