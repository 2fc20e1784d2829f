"""ResNet with frozen batch norm, as torchvision arranges it."""

from dataclasses import dataclass
from functools import partial
from typing import Literal

import torch
from torch import Tensor, nn

from deixis.backends.arena import allocate
from deixis.backends.chunking import is_cpu_inference
from deixis.backends.ops import TORCH
from deixis.nn.backbones.base import StagedBackbone
from deixis.nn.layers import Conv, mark_float32
from deixis.nn.module import BackendModule

# In rows at stride 4. The receptive field of the stem and one block is 13 pixels per side.
_STRIP_ROWS, _STRIP_MARGIN = 100, 4


@dataclass(frozen=True)
class ResNetConfig:
    kind: Literal["resnet"] = "resnet"
    depths: tuple[int, ...] = (3, 4, 6, 3)
    width: int = 64
    bottleneck: bool = True
    dilated: bool = False  # DC5: the last stage keeps stride 16


class Block(BackendModule):
    """In inference it may overwrite its input."""

    def __init__(
        self, inputs: int, width: int, stride: int, dilation: int, bottleneck: bool
    ) -> None:
        super().__init__()
        outputs = width * 4 if bottleneck else width
        layers = [(inputs, width, 3, stride), (width, width, 3, 1)]
        if bottleneck:
            layers = [(inputs, width, 1, 1), (width, width, 3, stride), (width, outputs, 1, 1)]
        self.convs = nn.ModuleList(
            Conv(*layer, "relu", norm=True, dilation=dilation if layer[2] > 1 else 1)
            for layer in layers
        )
        reshapes = stride > 1 or inputs != outputs
        self.shortcut = Conv(inputs, outputs, 1, stride, norm=True) if reshapes else None

    def forward(self, x: Tensor) -> Tensor:
        residual = x if self.shortcut is None else self.shortcut(x)
        *inner, last = self.convs
        for conv in inner:
            x = conv(x)
        return last(x, residual, overwrite_residual=True)


def _apply_blocks(blocks: list[nn.Module], x: Tensor) -> Tensor:
    for block in blocks:
        x = block(x)
    return x


class ResNet(StagedBackbone):
    def __init__(self, config: ResNetConfig, output_count: int) -> None:
        super().__init__()
        self.stem = Conv(3, config.width, 7, 2, "relu", norm=True)
        self.stages = nn.ModuleList()
        channels = [config.width]
        for stage, depth in enumerate(config.depths):
            width = config.width * 2**stage
            dilated = config.dilated and stage == len(config.depths) - 1
            stride, dilation = 1 if stage == 0 or dilated else 2, 2 if dilated else 1
            blocks = [Block(channels[-1], width, stride, 1, config.bottleneck)]
            channels.append(width * 4 if config.bottleneck else width)
            blocks += [
                Block(channels[-1], width, 1, dilation, config.bottleneck) for _ in range(depth - 1)
            ]
            self.stages.append(nn.Sequential(*blocks))
        self.channels = channels[-output_count:]
        # Over half of the 16-bit error of a trained ResNet's features arises in these few layers.
        mark_float32(self.stem, self.stages.get_submodule("0.0"))
        self.stem.requires_grad_(False)
        self.stages[0].requires_grad_(False)

    def forward(self, pixels: Tensor) -> list[Tensor]:
        x, maps = self._run_first_block_in_strips(pixels), []
        blocks: list[nn.Module] = []  # up to the next map that is returned
        for index, stage in enumerate(self.stages):
            assert isinstance(stage, nn.Sequential)
            blocks += list(stage)[index == 0 :]
            if index >= len(self.stages) - len(self.channels):
                x, blocks = self.backend.fuse_convs(partial(_apply_blocks, blocks), x), []
                maps.append(x)
        return maps

    def _run_first_block(self, pixels: Tensor, dtype: torch.dtype | None = None) -> Tensor:
        block, x = self.stages.get_submodule("0.0"), self.stem.backend.max_pool(self.stem(pixels))
        assert isinstance(block, Block)
        if dtype is None:
            return block(x)
        return block.backend.fuse_convs(lambda x: block(x).to(dtype), x)

    def _run_first_block_in_strips(self, pixels: Tensor) -> Tensor:
        """The same, without storing the first block's large float32 maps in full."""
        if not is_cpu_inference(pixels):
            return self._run_first_block(pixels)
        batch, _, height, width = pixels.shape
        rows, following = (height + 3) // 4, self.stages.get_submodule("1.0.shortcut")
        assert isinstance(following, Conv)
        if self.stem.backend is not TORCH or rows < _STRIP_ROWS * 3 // 2:  # fusion stores none
            return self._run_first_block(pixels, following.weight.dtype)
        shape = (batch, rows, (width + 3) // 4, following.in_channels)
        output = allocate(shape, following.weight.dtype).permute(0, 3, 1, 2)
        for start in range(0, rows, _STRIP_ROWS):
            top, end = max(0, start - _STRIP_MARGIN), start + _STRIP_ROWS
            strip = self._run_first_block(
                pixels[:, :, 4 * top : 4 * (end + _STRIP_MARGIN)], output.dtype
            )
            output[:, :, start:end] = strip[:, :, start - top : end - top]
        return output
