"""The smallest layers."""

from itertools import pairwise
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from deixis.backends.ops import TORCH, Activation, Target
from deixis.nn.module import BackendModule, WeightedLayer


def create_embedding(*shape: int, std: float = 1.0) -> nn.Parameter:
    """Learned vectors, initialized from a normal distribution."""
    values = torch.empty(shape)
    # Sampling on the meta device would import torch's compiler, which takes a second.
    return nn.Parameter(values if values.is_meta else values.normal_(std=std))


def apply_drop_path(inputs: Tensor, outputs: Tensor, probability: float) -> Tensor:
    """Stochastic depth: skip a block's update for some images, and scale it up for the others."""
    if not probability:
        return outputs
    keep_mask = F.dropout(outputs.new_ones(len(outputs), 1, 1), min(probability, 0.9))
    return inputs + (outputs - inputs) * keep_mask


class LayerNorm(nn.LayerNorm, BackendModule):
    def forward(self, x: Tensor) -> Tensor:
        return self.backend.layer_norm(x, self)


class GroupNorm(nn.GroupNorm, BackendModule):
    def prepare_weights(self, target: Target) -> None:
        super().prepare_weights(target)
        self.backend = target.select_backend()

    def forward(self, x: Tensor) -> Tensor:
        return self.backend.group_norm(x, self)


class Linear(nn.Linear, WeightedLayer):
    """A linear layer with its activation."""

    weight: Any  # after `prepare_weights`, in its backend's format
    allow_int16 = False  # whether int16 GEMMs are precise enough to satisfy `keep_float32`
    dropout = 0.0  # of the output, in training
    gradient_dtype: torch.dtype | None = None  # for a float32 layer in 16-bit training

    def __init__(
        self,
        in_features: int,
        out_features: int,
        activation: Activation = "none",
        *,
        bias: bool = True,
        keep_float32: bool = False,
    ) -> None:
        super().__init__(in_features, out_features, bias)
        self.activation: Activation = activation
        self.keep_float32 = keep_float32

    def prepare_weights(self, target: Target) -> None:
        self.backend = target.select_backend(self.keep_float32)
        self.replace_weights(*self.backend.pack_linear(self, target))

    def forward(
        self,
        x: Tensor,
        residual: Tensor | None = None,
        *,
        pre_norm: LayerNorm | None = None,
        post_norm: LayerNorm | None = None,
        out_dtype: torch.dtype | None = None,
    ) -> Tensor:
        return self.backend.linear(
            x, self, pre_norm=pre_norm, residual=residual, post_norm=post_norm, out_dtype=out_dtype
        )


class Mlp(nn.Sequential):
    """Float32 linear layers with ReLU between: the heads for boxes and positions."""

    def __init__(self, *sizes: int) -> None:
        *hidden, last = pairwise(sizes)
        layers = [Linear(*pair, "relu", keep_float32=True) for pair in hidden]
        super().__init__(*layers, Linear(*last, keep_float32=True))


class FrozenBatchNorm(nn.Module):
    """Batch norm with constant statistics and affine parameters."""

    weight: Tensor
    bias: Tensor
    running_mean: Tensor
    running_var: Tensor

    def __init__(self, channels: int) -> None:
        super().__init__()
        for name, value in (("weight", 1), ("bias", 0), ("running_mean", 0), ("running_var", 1)):
            self.register_buffer(name, torch.full((channels,), float(value)))

    def fold(self, weight: Tensor) -> tuple[Tensor, Tensor]:
        """The weight and bias of one convolution that equals `weight` followed by this norm."""
        scale = self.weight * (self.running_var + 1e-5).rsqrt()
        return weight * scale[:, None, None, None], self.bias - self.running_mean * scale


class Conv(nn.Conv2d, WeightedLayer):
    """A convolution with its frozen batch norm, if any, and its activation.

    `same_padding` is TensorFlow's: at stride 2, an even side gets one pixel less before it.
    """

    weight: Any  # after `prepare_weights`, in its backend's format

    def __init__(
        self,
        in_channels: int,
        out_channels: int,
        kernel_size: int = 1,
        stride: int = 1,
        activation: Activation = "none",
        *,
        norm: bool = False,
        padding: int | None = None,
        same_padding: bool = False,
        dilation: int = 1,
        groups: int = 1,
    ) -> None:
        if same_padding and stride > 2:
            raise ValueError(f"stride must be 1 or 2 with same_padding, got {stride}")
        padding = kernel_size // 2 * dilation if padding is None else padding
        padding = 0 if same_padding and stride == 2 else padding
        super().__init__(
            in_channels, out_channels, kernel_size, stride, padding, dilation, groups, not norm
        )
        self.norm = FrozenBatchNorm(out_channels) if norm else None
        self.activation: Activation = activation
        self.has_same_padding = same_padding and stride == 2
        self.geometry = ([padding] * 2, [stride] * 2, [dilation] * 2, groups)

    def fold_norm(self) -> tuple[Tensor, Tensor | None]:
        return (self.weight, self.bias) if self.norm is None else self.norm.fold(self.weight)

    def pad_input(self, x: Tensor) -> Tensor:
        """Apply the asymmetric padding that `geometry` cannot express."""
        if not self.has_same_padding:
            return x
        half, (h, w) = self.kernel_size[0] // 2 * self.dilation[0], x.shape[2:]
        return F.pad(x, (half - 1 + w % 2, half, half - 1 + h % 2, half))

    def prepare_weights(self, target: Target) -> None:
        backend = target.select_backend(self.keep_float32)
        self.backend = backend if backend.supports_conv(self) else TORCH
        if self.backend is TORCH and target.use_triton:
            return  # the torch backend has already prepared it
        self.replace_weights(*self.backend.pack_conv(self, target))
        self.norm = None

    def forward(
        self, x: Tensor, residual: Tensor | None = None, *, overwrite_residual: bool = False
    ) -> Tensor:
        return self.backend.conv2d(x, self, residual, overwrite_residual=overwrite_residual)


def mark_float32(*modules: nn.Module) -> None:
    """Keep the convolutions in `modules` from being rounded to 16 bits or int8."""
    for module in modules:
        for layer in module.modules():
            if isinstance(layer, Conv):
                layer.keep_float32 = True
