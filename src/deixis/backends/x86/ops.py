"""The x86 backend. Inside a fused region its operations take and return `LazyTensor`."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from functools import partial
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor

from deixis.backends.arena import allocate
from deixis.backends.chunking import CHUNK_ROWS
from deixis.backends.torch.ops import ACTIVATIONS, Activation, TorchBackend
from deixis.backends.windows import WindowLayout, get_window_bias, get_window_indices
from deixis.backends.x86 import (
    attention,
    bi_attention,
    channelwise,
    conv,
    is_preferred,
    lazy,
    rowwise,
    sampling,
    supports,
    winograd,
)
from deixis.backends.x86.gemm import pack, select_precise_dtype
from deixis.backends.x86.lazy import SUPPORTED_DTYPES, LazyTensor
from deixis.core.shapes import Shape

if TYPE_CHECKING:
    from deixis.backends.ops import Target
    from deixis.nn.layers import Conv, GroupNorm, LayerNorm, Linear
    from deixis.nn.transformer import Projections

_MAX_FUSION_SCORES = 2**25  # stored at a time


class X86Backend(TorchBackend):
    name = "x86"

    def pack_linear(self, layer: Linear, target: Target) -> tuple[Any, None]:
        dtype = compute_dtype = layer.select_dtype(target)
        if layer.keep_float32 and layer.allow_int16:
            compute_dtype = select_precise_dtype(layer.in_features, target.dtype)
        return pack(layer.weight, layer.bias, compute_dtype, _get_output_dtype(dtype)), None

    def supports_conv(self, layer: Conv) -> bool:
        size, padding = layer.kernel_size[0], layer.geometry[0][0]
        is_depthwise = layer.groups == layer.in_channels == layer.out_channels
        keeps_size = size % 2 == 1 and (layer.has_same_padding or padding == size // 2)
        return layer.groups == 1 or (is_depthwise and keeps_size and layer.dilation == (1, 1))

    def pack_conv(self, layer: Conv, target: Target) -> tuple[Any, None]:
        if not self.supports_conv(layer):
            raise ValueError(f"groups must be 1, or the convolution depthwise, got {layer}")
        weight, bias = layer.fold_norm()
        dtype = compute_dtype = layer.select_dtype(target)
        if layer.groups > 1:
            return channelwise.pack_depthwise(weight, bias, _get_output_dtype(dtype)), None
        if layer.keep_float32:
            compute_dtype = select_precise_dtype(weight[0].numel(), target.dtype)
        if winograd.supports_winograd(weight, layer.geometry, compute_dtype):
            return winograd.pack_winograd(weight, bias, compute_dtype), None
        return pack(weight, bias, compute_dtype, _get_output_dtype(dtype), layer.dilation[0]), None

    def fuse_rowwise(
        self, function: Callable[..., Any], *inputs: Any, chunk_rows: int | None = CHUNK_ROWS
    ) -> Any:
        if not all(x.dtype in SUPPORTED_DTYPES and math.prod(x.shape) for x in inputs):
            return function(*inputs)
        result = function(*map(LazyTensor.wrap, inputs))
        if any(isinstance(x, LazyTensor) for x in inputs):
            return result
        return tuple(lazy.evaluate(*result)) if isinstance(result, tuple) else result.materialize()

    def fuse_convs(self, function: Callable[[Any], Any], x: Any) -> Any:
        result = function(_wrap_map(x))
        return result if isinstance(x, LazyTensor) else result.materialize().movedim(3, 1)

    def linear(
        self,
        x: Any,
        layer: Linear,
        *,
        pre_norm: LayerNorm | None = None,
        residual: Any = None,
        post_norm: LayerNorm | None = None,
        out_dtype: torch.dtype | None = None,
    ) -> Any:
        weight, activation = layer.weight, layer.activation
        dtype = out_dtype or weight.dtype
        dtype = dtype if residual is None else torch.promote_types(dtype, residual.dtype)
        if not math.prod(x.shape):
            return torch.empty((*x.shape[:-1], weight.shape[0]), dtype=dtype)
        y = LazyTensor.wrap(x)
        y = y if pre_norm is None else self.layer_norm(y, pre_norm)
        residual = None if residual is None else LazyTensor.wrap(residual)
        if residual is not None and activation != "none":  # the kernel adds before the activation
            y = lazy.linear(y, weight, activation, None, dtype) + residual
        else:
            y = lazy.linear(y, weight, activation, residual, dtype)
        y = y if post_norm is None else self.layer_norm(y, post_norm)
        return y if isinstance(x, LazyTensor) else y.materialize()

    def project(self, x: Any, layers: Sequence[Linear], **options: Any) -> Any:
        return self.fuse_rowwise(partial(super().project, layers=layers, **options), x)

    def batched_linear(self, x: Tensor, weights: Tensor, biases: Tensor | None = None) -> Tensor:
        # oneDNN would cache a kernel of about 0.5 MB for every new image shape.
        if len(x) > 1 or not x.numel() or not is_preferred(weights.dtype):
            return super().batched_linear(x, weights, biases)
        dtype = weights.dtype
        packed = pack(weights[0], None if biases is None else biases[0], dtype, dtype)
        return lazy.linear(LazyTensor.wrap(x), packed, "none", None, dtype).materialize()

    def layer_norm(self, x: Any, norm: LayerNorm) -> Any:
        if isinstance(x, LazyTensor):
            return lazy.layer_norm(x, norm.weight, norm.bias, norm.eps)
        return super().layer_norm(x, norm)

    def attention(
        self,
        q: Tensor,
        k: Tensor,
        v: Tensor,
        heads: int,
        mask: Tensor | None = None,
        *,
        scale: float | None = None,
        dropout: float = 0,
    ) -> Tensor:
        is_supported = mask is None and not dropout and attention.supports_shapes(q, k, v, heads)
        if is_supported and is_preferred(q.dtype):
            return attention.attend(q, k, v, heads, scale)
        return super().attention(q, k, v, heads, mask, scale=scale, dropout=dropout)

    def window_attention(
        self,
        x: Any,
        projections: Projections,
        norm: LayerNorm,
        layout: WindowLayout,
        position_bias: Tensor | None = None,
        *,
        residual: Any = None,
        scale: float | None = None,
        query_stride: int = 1,
    ) -> Any:
        """Gathers nothing: the kernel reads each window's tokens in place."""
        rows, heads, device = LazyTensor.wrap(x), projections.heads, torch.device("cpu")
        has_bias = position_bias is not None or layout.shift > 0
        is_pooled = query_stride == 2 and residual is not None and not has_bias
        is_pooled = is_pooled and not any(n % 2 for n in (*layout.shape, layout.window))
        is_supported = projections.query.out_features / heads in attention.HEAD_SIZES
        if not is_supported or (query_stride > 1 and not is_pooled):
            residual = None if residual is None else LazyTensor.wrap(residual).materialize()
            y = LazyTensor.wrap(
                super().window_attention(
                    *(rows.materialize(), projections, norm, layout, position_bias),
                    residual=residual,
                    scale=scale,
                    query_stride=query_stride,
                )
            )
        else:
            layers = projections.qkv[1:] if is_pooled else projections.qkv
            *queries, k, v = lazy.evaluate(*self.project(self.layer_norm(rows, norm), layers))
            indices = query_indices = get_window_indices(layout, 1, device)
            if is_pooled:
                queries = [self.pool_linear(rows, projections.query, norm, layout.shape, k.dtype)]
                (height, width), window = layout.shape, layout.window
                pooled_layout = WindowLayout((height // 2, width // 2), window // 2)
                query_indices = get_window_indices(pooled_layout, 1, device)
            query_tokens, key_tokens = (
                torch.where(y.valid_mask[0, ..., 0], y.tokens[0], -1)
                for y in (query_indices, indices)
            )
            attended = attention.attend_in_windows(
                *(queries[0], k, v, heads, scale),
                tokens=key_tokens,
                query_tokens=query_tokens,
                padding=torch.stack([layer.weight.bias for layer in projections.qkv]),
                biases=get_window_bias(position_bias, layout.window, layout.shift, device),
                bias_indices=indices.shift_mask_index[0],
            )
            y = projections.output(
                LazyTensor.wrap(attended), rows if residual is None else residual
            )
        return y if isinstance(x, LazyTensor) else y.materialize()

    def deformable_attention(
        self,
        values: Tensor,
        shapes: tuple[Shape, ...],
        reference_points: Tensor,
        offsets: Any,
        logits: Any,
    ) -> Any:
        _, tokens, heads, head_dim = values.shape
        params = [LazyTensor.wrap(x) for x in (offsets, logits)]
        if not sampling.supports_sizes(len(shapes), head_dim, tokens, heads * head_dim):
            offsets, logits = lazy.evaluate(*params)
            return super().deformable_attention(values, shapes, reference_points, offsets, logits)
        y = sampling.sample(values, shapes, LazyTensor.wrap(reference_points.flatten(2)), *params)
        return y if isinstance(logits, LazyTensor) else y.materialize()

    def bidirectional_attention(
        self,
        image: Tensor,
        norm: LayerNorm,
        heads: int,
        score_layer: tuple[Tensor, Tensor],
        update_layer: tuple[Tensor, Tensor],
        image_padding: Tensor | None,
        text_padding: Tensor | None,
    ) -> tuple[Tensor, ...]:
        if image_padding is not None or text_padding is not None:
            return super().bidirectional_attention(
                image, norm, heads, score_layer, update_layer, image_padding, text_padding
            )
        updated, dtype = allocate(image.shape, torch.float32), update_layer[0].dtype
        score_dtype = select_precise_dtype(image.shape[2], dtype)
        chunk_rows, image_parts = max(1, _MAX_FUSION_SCORES // score_layer[0].shape[1]), []
        for item, (tokens, outputs) in enumerate(zip(image, updated, strict=True)):
            score = pack(score_layer[0][item], score_layer[1][item], score_dtype, torch.float32)
            update = pack(update_layer[0][item], update_layer[1][item], dtype, dtype)
            parts = []
            for rows, output in zip(
                tokens.split(chunk_rows), outputs.split(chunk_rows), strict=True
            ):
                x = self.layer_norm(LazyTensor.wrap(rows), norm)
                scores = lazy.linear(x, score, "none", None, torch.float32)
                probabilities = bi_attention.softmax_per_head(scores, heads, dtype)
                result = lazy.linear(probabilities, update, "none", x, torch.float32)
                result.target = output
                _, *stored = lazy.evaluate(result, scores, x.read_as(dtype))
                parts.append(bi_attention.pool_columns(*stored))
            image_parts.append([_concatenate(x, 0)[:, None] for x in zip(*parts, strict=True)])
        return updated, *(_concatenate(x, 1) for x in zip(*image_parts, strict=True))

    def activate(self, x: Any, activation: Activation) -> Any:
        create_call = partial(rowwise.activate_rows, activation=activation)
        return self.fuse_rowwise(lambda y: y.apply(create_call, y.shape[-1], y.dtype), x)

    def apply_matrix(
        self, x: Any, weights: Tensor, biases: Tensor | None = None, residual: Any = None
    ) -> Any:
        """For one item, inside a fused region."""
        (weight,), bias = weights, None if biases is None else biases[0]
        packed = pack(weight, bias, weight.dtype, torch.float32)
        return lazy.linear(x, packed, "none", residual, torch.float32)

    def softmax_per_head(self, scores: Any, heads: int) -> Any:
        return bi_attention.softmax_per_head(scores, heads, torch.float32)

    def pool_rows(self, x: Tensor, position: Tensor, weights: Tensor) -> Tensor:
        """For one item."""
        scores = self.apply_matrix(LazyTensor.wrap(x) + position, weights).materialize()
        maxima, exp_sums, sums = bi_attention.pool_columns(scores[0], x[0])
        factors = maxima.softmax(0)
        factors /= (factors * exp_sums).sum(0)
        return (sums * factors[..., None]).sum(0, keepdim=True)

    def pool_linear(
        self, x: Any, layer: Linear, norm: LayerNorm, shape: Shape, out_dtype: torch.dtype
    ) -> Tensor:
        """One pass takes the four pixels of each block, so the full map is never stored."""
        x = LazyTensor.wrap(x).materialize()
        corners = [
            self.linear(lazy.read_block_corner(x, shape[1], offset), layer, pre_norm=norm)
            for offset in (0, 1, shape[1], shape[1] + 1)
        ]
        pooled = corners[0].apply(rowwise.take_maximum, layer.out_features, out_dtype, *corners[1:])
        return pooled.materialize()

    def conv2d(
        self, x: Any, layer: Conv, residual: Any = None, *, overwrite_residual: bool = False
    ) -> Any:
        def convolve(x: LazyTensor) -> LazyTensor:
            addend = None if residual is None else _wrap_map(residual)
            if layer.groups > 1:
                return _convolve_depthwise(x, layer, addend)
            if layer.has_same_padding:
                x = _wrap_map(layer.pad_input(x.materialize().movedim(3, 1)))
            geometry = (layer.geometry[0][0], layer.stride[0], layer.dilation[0])
            weight, activation = layer.weight, layer.activation
            return conv.convolve(x, weight, geometry, activation, addend, overwrite_residual)

        return self.fuse_convs(convolve, x)

    def group_norm(self, x: Tensor, norm: GroupNorm) -> Tensor:
        x = x.movedim(1, 3)
        means, variances = (
            y.view(len(x), norm.num_groups, -1) for y in channelwise.compute_moments(x)
        )
        mean, variance = (y[..., None] for y in channelwise.merge_moments(means, variances, 2))
        factors = norm.weight.view_as(means[0]) * (variance + norm.eps).rsqrt()
        shifts = norm.bias - (mean * factors).flatten(1)
        y = channelwise.rescale(LazyTensor.wrap(x), factors.flatten(1), shifts, torch.float32)
        return y.materialize().movedim(3, 1)

    def max_pool(self, x: Tensor) -> Tensor:
        return conv.max_pool(x.movedim(1, 3)).movedim(3, 1)

    def average_pixels(self, x: Tensor) -> Tensor:
        return channelwise.compute_moments(x.movedim(1, 3))[0][..., None, None]

    def scale_channels(self, x: Any, factors: Tensor) -> Any:
        return self.fuse_convs(
            lambda y: channelwise.rescale(y, factors.flatten(1), None, y.dtype), x
        )


def _convolve_depthwise(x: LazyTensor, layer: Conv, residual: LazyTensor | None) -> LazyTensor:
    half = layer.kernel_size[0] // 2
    top, left = (half - (layer.has_same_padding and n % 2 == 0) for n in x.shape[1:3])
    activation = layer.activation if residual is None else "none"
    y = channelwise.convolve(x.materialize(), layer.weight, layer.stride[0], top, left, activation)
    if residual is not None:
        y = ACTIVATIONS[layer.activation](y + residual.materialize().to(y.dtype))
    return LazyTensor.wrap(y)


def _wrap_map(x: Tensor | LazyTensor) -> LazyTensor:
    """A lazy feature map is [B, H, W, C]."""
    return x if isinstance(x, LazyTensor) else LazyTensor.wrap(x.movedim(1, 3))


def _get_output_dtype(dtype: torch.dtype) -> torch.dtype:
    """Only GEMMs compute in int8. Their outputs have the default precision."""
    if dtype != torch.int8:
        return dtype
    return torch.bfloat16 if supports(torch.bfloat16) else torch.float32


def _concatenate(parts: Sequence[Tensor], axis: int) -> Tensor:
    return parts[0] if len(parts) == 1 else torch.cat(list(parts), axis)
