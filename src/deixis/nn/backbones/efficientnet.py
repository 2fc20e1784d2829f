"""EfficientNet as ported from TensorFlow, without its head, with frozen batch norm."""

from dataclasses import dataclass
from typing import Literal

from torch import Tensor, nn

from deixis.nn.backbones.base import StagedBackbone
from deixis.nn.layers import Conv, mark_float32

_KERNELS = (3, 3, 5, 3, 5, 5, 3)
_STRIDES = (1, 2, 2, 2, 1, 2, 1)
_OUTPUT_STAGES = (1, 2, 4, 6)  # the last at each of the strides 4 to 32


@dataclass(frozen=True)
class EfficientNetConfig:
    kind: Literal["efficientnet"] = "efficientnet"
    stem: int = 40  # the defaults are B3's
    widths: tuple[int, ...] = (24, 32, 48, 96, 136, 232, 384)
    depths: tuple[int, ...] = (2, 3, 3, 5, 5, 6, 2)


def _create_same_conv(inputs: int, outputs: int, kernel: int, stride: int, groups: int) -> Conv:
    return Conv(
        inputs, outputs, kernel, stride, "swish", norm=True, same_padding=True, groups=groups
    )


class Block(nn.Module):
    """In inference it may overwrite its input."""

    def __init__(self, inputs: int, outputs: int, kernel: int, stride: int, ratio: int) -> None:
        super().__init__()
        hidden = inputs * ratio
        self.expand = Conv(inputs, hidden, 1, 1, "swish", norm=True) if ratio > 1 else None
        self.depthwise = _create_same_conv(hidden, hidden, kernel, stride, groups=hidden)
        self.squeeze = Conv(hidden, max(1, inputs // 4), activation="swish")
        self.excite = Conv(max(1, inputs // 4), hidden)
        self.project = Conv(hidden, outputs, norm=True)
        mark_float32(self.squeeze, self.excite)
        self.has_residual = stride == 1 and inputs == outputs

    def forward(self, x: Tensor) -> Tensor:
        y = self.depthwise(x if self.expand is None else self.expand(x))
        gate = self.excite(self.squeeze(self.depthwise.backend.average_pixels(y))).sigmoid()
        backend, residual = self.project.backend, x if self.has_residual else None

        def project(y: Tensor) -> Tensor:
            return self.project(backend.scale_channels(y, gate), residual, overwrite_residual=True)

        return backend.fuse_convs(project, y)


class EfficientNet(StagedBackbone):
    def __init__(self, config: EfficientNetConfig, output_count: int) -> None:
        super().__init__()
        self.stem = _create_same_conv(3, config.stem, 3, 2, groups=1)
        self.stages = nn.ModuleList()
        inputs = config.stem
        for stage, (width, depth) in enumerate(zip(config.widths, config.depths, strict=True)):
            kernel, ratio = _KERNELS[stage], 6 if stage else 1
            blocks = [Block(inputs, width, kernel, _STRIDES[stage], ratio)]
            blocks += [Block(width, width, kernel, 1, ratio) for _ in range(depth - 1)]
            self.stages.append(nn.Sequential(*blocks))
            inputs = width
        mark_float32(
            self.stem, self.stages[0]
        )  # the source of most 16-bit error in trained weights
        self.output_stages = _OUTPUT_STAGES[-output_count:]
        self.channels = [config.widths[stage] for stage in self.output_stages]

    def forward(self, pixels: Tensor) -> list[Tensor]:
        x, maps = self.stem(pixels), []
        for index, stage in enumerate(self.stages):
            x = stage(x)
            if index in self.output_stages:
                maps.append(x)
        return maps
