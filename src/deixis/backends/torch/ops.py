"""The operations that blocks are written over, implemented with PyTorch and oneDNN.

This backend trains, exports and runs on every device. The others override its methods, and call
them for shapes that their kernels do not support. A layer computes in the dtype of its weights.
A residual keeps its own dtype, so a float32 stream stays float32 while 16-bit layers add to it.
"""

from __future__ import annotations

import platform
from collections.abc import Callable, Sequence
from functools import cache
from typing import TYPE_CHECKING, Any, Literal

import torch
import torch.nn.functional as F
from torch import Tensor

from deixis.backends.chunking import CHUNK_ROWS, is_cpu_inference, map_chunks, split_rows
from deixis.backends.deformable import sample
from deixis.backends.torch.autograd_functions import (
    cast_cached,
    feed_forward_recomputed,
    linear_with_low_precision_grad,
)
from deixis.backends.windows import WindowLayout, gather_tokens, get_window_bias, get_window_indices
from deixis.core.shapes import Shape

if TYPE_CHECKING:
    from deixis.backends.ops import Target
    from deixis.nn.fusion import Fusion
    from deixis.nn.layers import Conv, GroupNorm, LayerNorm, Linear
    from deixis.nn.transformer import Projections

Activation = Literal["none", "relu", "gelu", "swish"]

ACTIVATIONS: dict[Activation, Callable[[Tensor], Tensor]] = {
    "none": lambda x: x,
    "relu": F.relu,
    "gelu": F.gelu,
    "swish": F.silu,
}
_MASK_VALUE = -1e30  # finite, so that a chunk that contains only padding gives no NaN
_MAX_STORED_SCORES = 2**21  # per head
_MIN_RECOMPUTED_ELEMENTS = 2**22  # fewer hidden activations are faster to store


@cache
def has_onednn(dtype: torch.dtype) -> bool:
    if platform.machine() not in ("x86_64", "AMD64") or not torch.backends.mkldnn.is_available():
        return False
    if dtype == torch.bfloat16:
        return bool(torch.ops.mkldnn._is_mkldnn_bf16_supported())
    return dtype == torch.float32


class TorchBackend:
    name = "torch"

    # Weight preparation. A `pack_` method returns the layer's new weight and bias.

    def pack_linear(self, layer: Linear, target: Target) -> tuple[Any, Tensor | None]:
        dtype = layer.select_dtype(target)
        weight = layer.weight.to(target.device, dtype)
        if weight.is_cpu and has_onednn(dtype):
            weight = torch.ops.mkldnn._reorder_linear_weight(weight, CHUNK_ROWS)
        return weight, None if layer.bias is None else layer.bias.to(target.device, dtype)

    def supports_conv(self, layer: Conv) -> bool:
        return True

    def pack_conv(self, layer: Conv, target: Target) -> tuple[Any, Tensor | None]:
        dtype = layer.select_dtype(target)
        dtype = dtype if dtype.is_floating_point else torch.float32
        weight, bias = layer.fold_norm()
        weight = weight.to(target.device, dtype, memory_format=torch.channels_last)
        # The layout of a 1×1 kernel depends on the image size, and converting between two packed
        # layouts is ten times slower than packing from scratch.
        if weight.is_cpu and has_onednn(dtype) and layer.kernel_size != (1, 1):
            typical_shape = [1, layer.in_channels, 64, 64]
            reorder = torch.ops.mkldnn._reorder_convolution_weight
            weight = reorder(weight, *layer.geometry, typical_shape)
        return weight, None if bias is None else bias.to(target.device, dtype)

    def join_linears(self, *layers: Linear) -> Any:
        """The `joined` argument of `project` for these prepared layers."""
        return None

    def pack_position_bias(self, table: Tensor, window: int) -> Tensor:
        """The `position_bias` argument of `window_attention`."""
        return table

    def fold_fusion(self, block: Fusion) -> Any:
        """A replacement for the block's computation, if the backend has one."""
        return None

    # Fused regions. They can be nested, and the outermost one determines the passes.

    def fuse_rowwise[Result: Tensor | tuple[Tensor, ...]](
        self, function: Callable[..., Result], *inputs: Tensor, chunk_rows: int | None = CHUNK_ROWS
    ) -> Result:
        """`function(*inputs)`, where `function` only adds tensors and calls layers or operations.

        It may receive lazy tensors, or chunks of axis 1 unless `chunk_rows` is None.
        """
        if chunk_rows is None:
            return function(*inputs)
        return map_chunks(function, *inputs, chunk_rows=chunk_rows)

    def fuse_convs(self, function: Callable[[Tensor], Tensor], x: Tensor) -> Tensor:
        """`function(x)`, where `function` only calls convolutions, `scale_channels` and `to`."""
        return function(x)

    # Operations on tokens, [B, N, C].

    def linear(
        self,
        x: Tensor,
        layer: Linear,
        *,
        pre_norm: LayerNorm | None = None,
        residual: Tensor | None = None,
        post_norm: LayerNorm | None = None,
        out_dtype: torch.dtype | None = None,
    ) -> Tensor:
        """`post_norm(residual + activation(pre_norm(x) @ weight.T + bias))`."""
        x = x if pre_norm is None else pre_norm(x)
        if layer.gradient_dtype is not None:
            y = linear_with_low_precision_grad(x, layer.weight, layer.bias, layer.gradient_dtype)
            y = ACTIVATIONS[layer.activation](y)
        elif layer.dropout:
            y = _apply_linear(x, layer.weight, layer.bias, layer.activation)
        else:
            y, residual = (
                _apply_linear(x, layer.weight, layer.bias, layer.activation, residual),
                None,
            )
        y = F.dropout(y, layer.dropout) if layer.dropout else y
        y = y if residual is None else residual + y
        y = y if out_dtype is None else y.to(out_dtype)
        return y if post_norm is None else post_norm(y)

    def project(
        self,
        x: Tensor,
        layers: Sequence[Linear],
        *,
        position: Tensor | None = None,
        position_count: int | None = None,
        joined: Any = None,
    ) -> tuple[Tensor, ...]:
        """Apply each layer to `x`. The first `position_count`, by default all, add `position`.

        The results are for attention operations only: their dtype depends on the backend.
        """
        positioned = x if position is None else x + position
        count = len(layers) if position_count is None else position_count
        return tuple(layer(positioned if i < count else x) for i, layer in enumerate(layers))

    def batched_linear(self, x: Tensor, weights: Tensor, biases: Tensor | None = None) -> Tensor:
        """A linear layer with per-item weights: [B, N, C], [B, K, C], [B, K] -> [B, N, K]."""
        if is_cpu_inference(x) and len(x) == 1:
            return _apply_linear(x, weights[0].contiguous(), None if biases is None else biases[0])
        y = x.to(weights.dtype) @ weights.transpose(1, 2)
        return y if biases is None else y + biases[:, None]

    def layer_norm(self, x: Tensor, norm: LayerNorm) -> Tensor:
        """The result has the dtype of `x`."""
        dtype = norm.weight.dtype if x.is_cpu else x.dtype  # only the CPU kernel mixes dtypes
        weight, bias = norm.weight.to(dtype), norm.bias.to(dtype)
        return F.layer_norm(x, norm.normalized_shape, weight, bias, norm.eps)

    def feed_forward(
        self,
        x: Tensor,
        fc1: Linear,
        fc2: Linear,
        norm: LayerNorm,
        *,
        norm_first: bool = False,
        recompute: bool = False,
    ) -> Tensor:
        """Two layers, a residual and a norm. `recompute` saves memory in training."""
        pre_norm, post_norm = (norm, None) if norm_first else (None, norm)
        recompute = recompute and torch.is_grad_enabled()
        if recompute and x.shape[:-1].numel() * fc1.out_features >= _MIN_RECOMPUTED_ELEMENTS:
            first, second = ((layer.weight, layer.bias) for layer in (fc1, fc2))
            inputs = norm(x) if norm_first else x
            y = x + feed_forward_recomputed(inputs, first, fc1.activation, second)
            return y if norm_first else norm(y)
        return fc2(fc1(x, pre_norm=pre_norm), x, post_norm=post_norm)

    def attention(
        self,
        q: Tensor,
        k: Tensor,
        v: Tensor,
        heads: int,
        mask: Tensor | None = None,  # true where attention is allowed, or an additive bias
        *,
        scale: float | None = None,  # of the scores; by default 1 / sqrt(D)
        dropout: float = 0,
    ) -> Tensor:
        """[B, Q, H·D], [B, K, H·D] and [B, K, H·D] -> [B, Q, H·D]."""
        q, k, v = (x.unflatten(-1, (heads, -1)).transpose(1, 2) for x in (q, k, v))  # [B, H, N, D]
        if scale is not None:
            q = q * (scale * q.shape[3] ** 0.5)
        is_cpu_training = q.is_cpu and q.requires_grad and q.dtype == torch.bfloat16
        if is_cpu_training and q.shape[2] * k.shape[2] <= _MAX_STORED_SCORES:
            # On the CPU, the fused 16-bit backward pass is two to six times slower than this.
            scores = (q * q.shape[3] ** -0.5) @ k.mT
            if mask is not None:
                is_boolean = mask.dtype == torch.bool
                scores = scores.where(mask, -torch.inf) if is_boolean else scores + mask
            attended = F.dropout(scores.softmax(-1), dropout) @ v
        else:
            attended = F.scaled_dot_product_attention(q, k, v, mask, dropout)
        return attended.transpose(1, 2).flatten(2)

    def window_attention(
        self,
        x: Tensor,
        projections: Projections,
        norm: LayerNorm,
        layout: WindowLayout,
        position_bias: Tensor | None = None,
        *,
        residual: Tensor | None = None,  # by default, x
        scale: float | None = None,
        query_stride: int = 1,
    ) -> Tensor:
        """`residual + output(attention(norm(x)))` within each window.

        Padding follows the norm, so a padded position's key and value are the projection biases.
        `query_stride` max-pools each window's queries, and so divides the map's height and width.
        """
        (batch, _, channels), (_, window, shift) = x.shape, layout
        has_bias = shift or position_bias is not None
        if query_stride > 1 and (window % query_stride or has_bias or residual is None):
            raise ValueError(
                f"query_stride={query_stride} must divide window={window}, and requires a "
                "residual, shift=0 and position_bias=None"
            )
        indices = get_window_indices(layout, query_stride, x.device)
        biases = get_window_bias(position_bias, window, shift, x.device)
        if biases is not None:
            biases = biases.to(projections.query.weight.dtype).contiguous()

        def attend_windows(tokens: Tensor, valid_mask: Tensor, mask_index: Tensor) -> Tensor:
            rows = gather_tokens(x, tokens.flatten()).view(-1, window**2, channels)  # [B·W, S, C]
            y = norm(rows) * valid_mask[0].repeat(batch, 1, 1).to(x.dtype)
            q, k, v = self.project(y, projections.qkv, joined=projections.joined_qkv)
            if query_stride > 1:
                sides = (window // query_stride, query_stride)
                q = q.unflatten(1, sides * 2).amax((2, 4)).flatten(1, 2)
            bias = biases
            if biases is not None and shift:
                bias = biases.index_select(0, mask_index[0].repeat(batch))
            y = self.attention(q, k, v, projections.heads, bias, scale=scale)
            y = projections.output(y, rows if residual is None else None)
            return y.view(batch, -1, (window // query_stride) ** 2, projections.output.out_features)

        chunk_windows = get_chunk_rows(channels) // window**2
        y = map_chunks(attend_windows, *indices[:3], chunk_rows=max(1, chunk_windows))
        y = gather_tokens(y.flatten(1, 2), indices.window_positions)
        return y if residual is None else residual + y

    def deformable_attention(
        self,
        values: Tensor,  # [B, N, H, D]
        shapes: tuple[Shape, ...],
        reference_points: Tensor,  # [B, Q, L, 4]
        offsets: Tensor,  # [B, Q, H·L·P·2]
        logits: Tensor,  # [B, Q, H·L·P]
    ) -> Tensor:
        """[B, Q, H·D]: see `deixis.backends.deformable.sample`."""
        sampling_params = unflatten_sampling_params(offsets, logits, values.shape[2], len(shapes))
        return sample(values, shapes, reference_points, *sampling_params)

    def bidirectional_attention(
        self,
        image: Tensor,  # [B, N, C]
        norm: LayerNorm,
        heads: int,
        score_layer: tuple[Tensor, Tensor],  # [B, H·T, C] and [B, H·T]
        update_layer: tuple[Tensor, Tensor],  # [B, C, H·T] and [B, C]
        image_padding: Tensor | None,
        text_padding: Tensor | None,
    ) -> tuple[Tensor, ...]:
        """The updated image, and the parts of a softmax over the image for each of K chunks.

        The parts are the maximum score and the sum of exponentials, both [K, B, H·T], and the
        image tokens summed with those exponentials as weights, [K, B, H·T, C].
        """
        dtype = update_layer[0].dtype
        # The unnormalized sum over all image tokens would overflow float16.
        sum_dtype = torch.float32 if dtype == torch.float16 else dtype

        def attend_chunk(rows: slice) -> tuple[Tensor, ...]:
            x = norm(image[:, rows])
            if dtype != x.dtype and torch.is_grad_enabled():
                scores = linear_with_low_precision_grad(x, *score_layer, dtype)
            else:
                scores = self.batched_linear(x, *score_layer)  # [B, N, H·T]
            text_scores = scores.unflatten(2, (heads, -1))
            if text_padding is not None:
                text_scores = text_scores.masked_fill(text_padding[:, None, None], _MASK_VALUE)
            update = self.batched_linear(text_scores.softmax(-1).flatten(2), *update_layer)
            if image_padding is not None:
                scores = scores.masked_fill(image_padding[:, rows, None], _MASK_VALUE)
            maxima = scores.detach().amax(1)
            weights = (scores - maxima[:, None]).exp_()
            sums = weights.to(sum_dtype).mT @ cast_cached(x, sum_dtype)
            return x + update, maxima, weights.sum(1), sums

        updated, *parts = zip(*map(attend_chunk, split_rows(image)), strict=True)
        return torch.cat(updated, dim=1) if updated[1:] else updated[0], *map(torch.stack, parts)

    def activate(self, x: Tensor, activation: Activation) -> Tensor:
        return ACTIVATIONS[activation](x)

    def apply_matrix(
        self,
        x: Tensor,  # [B or 1, N, C]
        weights: Tensor,  # [B, K, C], in the compute dtype
        biases: Tensor | None = None,  # [B or 1, K]
        residual: Tensor | None = None,
    ) -> Tensor:
        """`batched_linear` with a float32 result, for use in a fused region."""
        y = (x.to(weights.dtype) @ weights.mT).float()
        y = y if biases is None else y + biases[:, None]
        return y if residual is None else y + residual

    def softmax_per_head(self, scores: Tensor, heads: int) -> Tensor:
        """Rows are [H·T]. The result is a softmax over each head's T."""
        return scores.unflatten(-1, (heads, -1)).softmax(-1).flatten(-2)

    def pool_rows(self, x: Tensor, position: Tensor, weights: Tensor) -> Tensor:
        """`softmax(weights @ (x + position).T) @ x`: [B, N, C] and [B, J, C] -> [B, J, C]."""
        return self.attention(weights, (x + position).to(x.dtype), x, 1, scale=1.0)

    def pool_linear(
        self, x: Tensor, layer: Linear, norm: LayerNorm, shape: Shape, out_dtype: torch.dtype
    ) -> Tensor:
        """`layer(norm(x))`, max-pooled 2×2 over a map of `shape`, whose sides are even."""
        y = layer(x, pre_norm=norm).unflatten(1, (shape[0] // 2, 2, shape[1] // 2, 2))
        return y.amax((2, 4)).flatten(1, 2).to(out_dtype)

    # Operations on feature maps, [B, C, H, W].

    def conv2d(
        self,
        x: Tensor,
        layer: Conv,
        residual: Tensor | None = None,
        *,
        overwrite_residual: bool = False,
    ) -> Tensor:
        """`activation(convolution(x) + residual)`. The caller may give up the residual's memory."""
        (weight, bias), geometry, activation = layer.fold_norm(), layer.geometry, layer.activation
        x = layer.pad_input(x).to(weight.dtype)
        residual = None if residual is None else residual.to(weight.dtype)
        if not (is_cpu_inference(x) and has_onednn(weight.dtype)):
            y = _convolve(x, weight, bias, *geometry)
            return ACTIVATIONS[activation](y if residual is None else y + residual)
        onednn = torch.ops.mkldnn
        convolve = onednn._convolution_pointwise.default
        if residual is None:
            return convolve(x, weight, bias, *geometry, activation, [], "none")
        if activation not in ("none", "relu"):  # oneDNN fuses no other activation with a sum
            y = convolve(x, weight, bias, *geometry, "none", [], "")
            return ACTIVATIONS[activation](y + residual)
        residual = residual if overwrite_residual else residual.clone()
        epilogue = ("add", None, None if activation == "none" else activation, list[float](), None)
        return onednn._convolution_pointwise_.binary(
            residual, x, weight, bias, *geometry, *epilogue
        )

    def group_norm(self, x: Tensor, norm: GroupNorm) -> Tensor:
        """The result is float32. Unlike `F.group_norm`, it accepts maps of one pixel."""
        return torch.group_norm(x.float(), norm.num_groups, norm.weight, norm.bias, norm.eps)

    def max_pool(self, x: Tensor) -> Tensor:
        """3×3, at stride 2, with a padding of one."""
        return F.max_pool2d(x, 3, stride=2, padding=1)

    def average_pixels(self, x: Tensor) -> Tensor:
        """[B, C, H, W] -> [B, C, 1, 1]."""
        return x.mean((2, 3), keepdim=True)

    def scale_channels(self, x: Tensor, factors: Tensor) -> Tensor:
        """`x * factors`, which are [B, C, 1, 1], in the dtype of `x`."""
        return x * factors.to(x.dtype)


def get_chunk_rows(channels: int) -> int:
    """The number of tokens that stay in the CPU's cache through a transformer block."""
    return max(CHUNK_ROWS, 2**19 // channels)


def unflatten_sampling_params(
    offsets: Tensor, logits: Tensor, heads: int, levels: int
) -> tuple[Tensor, Tensor]:
    """To [B, Q, H, L, P, 2] and [B, Q, H, L·P]."""
    heads, points = int(heads), int(logits.shape[-1]) // (int(heads) * levels)  # export constants
    return offsets.unflatten(-1, (heads, levels, points, 2)), logits.unflatten(-1, (heads, -1))


def _apply_linear(
    x: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    activation: Activation = "none",
    residual: Tensor | None = None,
) -> Tensor:
    x = cast_cached(x, weight.dtype)
    if is_cpu_inference(x) and has_onednn(weight.dtype):
        call = torch.ops.mkldnn._linear_pointwise
        if residual is not None and residual.dtype == x.dtype and activation == "none":
            return call.binary(x, residual, weight, bias, "add")
        y = call.default(x, weight, bias, activation, [], "none")
    else:
        y = ACTIVATIONS[activation](F.linear(x, weight, bias))
    return y if residual is None else residual + y


def _convolve(
    x: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    padding: list[int],
    stride: list[int],
    dilation: list[int],
    groups: int,
) -> Tensor:
    if x.is_cpu and weight.requires_grad and weight.shape[2:] == (1, 1) and max(stride) > 1:
        # With few channels and several threads, oneDNN's strided backward pass corrupts memory.
        x = x[:, :, :: stride[0], :: stride[1]].contiguous(memory_format=torch.channels_last)
        stride = [1, 1]
    if x.is_cuda and groups > 1:
        # From 9.10, cuDNN compiles depthwise kernels for each new shape and thread. With channels
        # first, torch uses its native kernel, in the backward pass too.
        x, weight = x.contiguous(), weight.flatten().view(weight.shape)
    if x.is_cuda and not torch.compiler.is_compiling() and torch.is_inference_mode_enabled():
        # cuDNN rounds float32 to TF32 by default. Only this call disables it without a global flag.
        uses_cudnn = torch.backends.cudnn.enabled and groups == 1
        flags = (False, [0, 0], groups, False, False, uses_cudnn, False)
        return torch._convolution(x, weight, bias, stride, padding, dilation, *flags)
    return F.conv2d(x, weight, bias, stride, padding, dilation, groups)
