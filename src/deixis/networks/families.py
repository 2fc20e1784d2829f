"""Builds the network for an architecture."""

from collections.abc import Callable

from deixis.networks.architecture import Architecture, Family
from deixis.networks.base import Network
from deixis.networks.detr import Detr
from deixis.networks.dino import Dino
from deixis.networks.grounding_dino import GroundingDino
from deixis.networks.mdetr import Mdetr

_NETWORKS: dict[Family, Callable[[Architecture], Network]] = {
    "detr": Detr,
    "dino": Dino,
    "mdetr": Mdetr,
    "grounding-dino": GroundingDino,
}


def build_network(architecture: Architecture) -> Network:
    """Weights are newly initialized. Under `torch.device("meta")` none are allocated."""
    return _NETWORKS[architecture.family](architecture)
