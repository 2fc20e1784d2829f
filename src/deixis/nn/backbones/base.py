"""The interface of a backbone."""

import re

from torch import Tensor

from deixis.nn.module import BackendModule, CheckpointedBlock


class ResidualBlock(CheckpointedBlock):
    """A backbone's transformer block. Its `forward` applies these training attributes."""

    drop_path = 0.0
    recompute_hidden = False  # of its feed-forward layers, in the backward pass


class Backbone(BackendModule):
    """Constructed as `Backbone(config, output_count)`; returns that many feature maps."""

    channels: list[int]  # of each feature map, from fine to coarse

    def forward(self, pixels: Tensor) -> list[Tensor]:
        """`pixels`, [B, 3, H, W], to feature maps, each [B, C, h, w]."""
        raise NotImplementedError

    @classmethod
    def get_stage_index(cls, parameter_name: str) -> int:
        """The parameter group that `frozen_stages` counts. Each backbone declares its own."""
        raise NotImplementedError

    def get_checkpointed_blocks(self) -> list[ResidualBlock]:
        """The blocks, in order of depth, that take activation checkpointing and drop-path."""
        return []


class StagedBackbone(Backbone):
    """A backbone with a stem, which counts as stage 0, and a module list named `stages`."""

    @classmethod
    def get_stage_index(cls, parameter_name: str) -> int:
        match = re.match(r"stages\.(\d+)", parameter_name)
        return int(match[1]) if match else 0
