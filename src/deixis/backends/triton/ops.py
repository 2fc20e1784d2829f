"""The Triton backend, for 16-bit inference on CUDA devices.

A float32 layer takes float16 operands, which have TF32's eleven bits, and returns float32.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from deixis.backends.chunking import CHUNK_ROWS
from deixis.backends.torch.ops import TorchBackend, unflatten_sampling_params
from deixis.backends.triton import attention, deformable, matmul, norms, tiles
from deixis.backends.windows import WindowLayout, get_window_bias
from deixis.core.shapes import Shape

if TYPE_CHECKING:
    from deixis.backends.ops import Target
    from deixis.nn.fusion import Fusion
    from deixis.nn.layers import Conv, GroupNorm, LayerNorm, Linear
    from deixis.nn.transformer import Projections

_ALIGNMENT = 16  # columns


class TritonWeight:
    """A weight matrix, [K, C], and its bias, as the kernels read them."""

    def __init__(self, weight: Tensor, bias: Tensor | None, activation: str = "none") -> None:
        self.dtype, self.activation = weight.dtype, activation  # of the result
        self.operand_dtype = torch.float16 if weight.dtype == torch.float32 else weight.dtype
        self.matrix = weight.to(self.operand_dtype).contiguous()
        self.bias = (weight.new_zeros(len(weight)) if bias is None else bias).float().contiguous()

    def multiply(
        self,
        x: Tensor,
        dtype: torch.dtype,
        residual: Tensor | None = None,
        *,
        norm: LayerNorm | None = None,
        position: Tensor | None = None,
        position_columns: int | None = None,
    ) -> Tensor:
        """`norm(activation((x + position) @ matrix.T + bias + residual))`."""
        dtype = dtype if residual is None else torch.promote_types(dtype, residual.dtype)
        columns = self.matrix.shape[0]
        fuses_norm = norm is not None and _supports_full_rows(x, columns)
        y = matmul.linear(
            *(x, self.matrix, self.bias, dtype, self.activation, residual),
            *(position, position_columns or columns),
            *(_get_norm_params(norm) if fuses_norm else (None, None, 0.0)),
        )
        if norm is None or fuses_norm:
            return y
        return norms.layer_norm(y, dtype, *_get_norm_params(norm))


class FoldedFusion:
    """`Fusion` with the image side's weights multiplied into the text side's weights."""

    def __init__(self, block: Fusion) -> None:
        def split_output_heads(layer: nn.Linear) -> Tensor:
            """[H, D, C + 1], with the bias as the last column."""
            augmented = torch.cat([layer.weight, layer.bias[:, None]], dim=1)
            return augmented.double().unflatten(0, (block.heads, -1))

        def split_input_heads(layer: nn.Linear, scale: Tensor) -> Tensor:
            """[H, C, D]."""
            weight = layer.weight.double() * scale[:, None]
            return weight.unflatten(1, (block.heads, -1)).transpose(0, 1)

        keys = split_output_heads(block.text_key)
        queries = split_output_heads(block.image_query)
        keys = queries.mT @ keys * keys.shape[1] ** -0.5  # [H, C + 1, C + 1]
        image_output = split_input_heads(block.image_output, block.image_scale)
        values = image_output @ split_output_heads(block.text_value)
        folded = torch.cat([keys[:, :-1], values, keys[:, -1:]], dim=1)
        folded = F.pad(folded, (0, 0, 0, _ALIGNMENT - 1)).flatten(0, 1).float()
        self.text_input = TritonWeight(folded[:, :-1], folded[:, -1])
        self.image_bias = block.image_output.bias * block.image_scale
        text_output = split_input_heads(block.text_output, block.text_scale)
        output = text_output @ split_output_heads(block.image_value)
        bias = output[..., -1].sum(0) + block.text_output.bias * block.text_scale
        self.text_output = TritonWeight(output[..., :-1].transpose(0, 1).flatten(1).float(), bias)
        self.heads = block.heads

    def attend(self, image: Tensor, image_norm: LayerNorm, text: Tensor) -> tuple[Tensor, Tensor]:
        """`text` is already normalized."""
        channels, norm_params = image.shape[-1], _get_norm_params(image_norm)
        folded = self.text_input.multiply(text, self.text_input.operand_dtype)
        folded = folded.unflatten(-1, (self.heads, -1))
        image, x = attention.attend_image_to_text(image, folded, self.image_bias, *norm_params)
        pooled = attention.attend(folded.flatten(1, 2)[..., :channels], x, x, None, 1, 1.0)
        pooled = pooled.view(*text.shape[:2], -1)
        return image, self.text_output.multiply(pooled, self.text_output.dtype, text)


class TritonBackend(TorchBackend):
    """Packs layers that the torch backend has prepared, so their dtypes are already final."""

    name = "triton"

    def pack_linear(self, layer: Linear, target: Target) -> tuple[Any, None]:
        return TritonWeight(layer.weight, layer.bias, layer.activation), None

    def supports_conv(self, layer: Conv) -> bool:
        return layer.groups == 1 and layer.dilation == (1, 1)

    def pack_conv(self, layer: Conv, target: Target) -> tuple[Any, None]:
        weight, bias = layer.fold_norm()
        return TritonWeight(weight.permute(0, 2, 3, 1).flatten(1), bias, layer.activation), None

    def join_linears(self, *layers: Linear) -> TritonWeight:
        weights: list[TritonWeight] = [layer.weight for layer in layers]
        matrix = torch.cat([x.matrix.to(x.dtype) for x in weights])  # promotes mixed dtypes
        return TritonWeight(matrix, torch.cat([x.bias for x in weights]))

    def pack_position_bias(self, table: Tensor, window: int) -> Tensor:
        bias = get_window_bias(table, window, 0, table.device)
        assert bias is not None
        return _pad_window_bias(bias[0], window)

    def fold_fusion(self, block: Fusion) -> FoldedFusion | None:
        return FoldedFusion(block) if len(block.image_scale) <= tiles.WIDEST_ROW else None

    def fuse_rowwise(
        self, function: Callable[..., Any], *inputs: Tensor, chunk_rows: int | None = CHUNK_ROWS
    ) -> Any:
        return function(*inputs)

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
        weight: TritonWeight = layer.weight
        dtype = weight.dtype if out_dtype is None else out_dtype
        if pre_norm is not None:
            x = norms.layer_norm(x, weight.operand_dtype, *_get_norm_params(pre_norm))
        if residual is None or weight.activation == "none":
            return weight.multiply(x, dtype, residual, norm=post_norm)
        y = residual + weight.multiply(x, dtype)  # the kernel adds before the activation
        return y if post_norm is None else self.layer_norm(y, post_norm)

    def project(
        self,
        x: Tensor,
        layers: Sequence[Linear],
        *,
        position: Tensor | None = None,
        position_count: int | None = None,
        joined: Any = None,
    ) -> tuple[Tensor, ...]:
        sizes = [layer.out_features for layer in layers]
        count = len(layers) if position_count is None else position_count
        columns = sum(sizes[:count])
        if joined is not None and (count == len(layers) or columns % _ALIGNMENT == 0):
            dtype = joined.operand_dtype
            y = joined.multiply(x, dtype, position=position, position_columns=columns)
            return tuple(y.split(sizes, dim=-1))
        weights = [layer.weight for layer in layers]
        return tuple(
            weight.multiply(x, weight.operand_dtype, position=position if i < count else None)
            for i, weight in enumerate(weights)
        )

    def layer_norm(self, x: Tensor, norm: LayerNorm) -> Tensor:
        return norms.layer_norm(x, x.dtype, *_get_norm_params(norm))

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
        first, second = fc1.weight, fc2.weight
        if _supports_full_rows(x, x.shape[-1]):
            weights = (first.matrix, first.bias, second.matrix, second.bias)
            norm_params = _get_norm_params(norm)
            return matmul.feed_forward(x, *weights, *norm_params, first.activation, norm_first)
        pre_norm, post_norm = (norm, None) if norm_first else (None, norm)
        hidden = self.linear(x, fc1, pre_norm=pre_norm, out_dtype=first.operand_dtype)
        return self.linear(hidden, fc2, residual=x, post_norm=post_norm)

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
        if dropout or (mask is not None and mask.dtype != torch.bool):
            return super().attention(q, k, v, heads, mask, scale=scale, dropout=dropout)
        scale = (q.shape[-1] // heads) ** -0.5 if scale is None else scale
        return attention.attend(q, k, v, mask, heads, scale)

    def window_attention(
        self,
        x: Tensor,
        projections: Projections,
        norm: LayerNorm,
        layout: WindowLayout,
        position_bias: Tensor | None = None,
        *,
        residual: Tensor | None = None,
        scale: float | None = None,
        query_stride: int = 1,
    ) -> Tensor:
        if query_stride > 1:
            return super().window_attention(
                *(x, projections, norm, layout, position_bias),
                residual=residual,
                scale=scale,
                query_stride=query_stride,
            )
        joined, heads, window = projections.joined_qkv, projections.heads, layout.window
        if position_bias is None:
            position_bias = _pad_window_bias(x.new_zeros(heads, window**2, window**2), window)
        scale = (projections.query.out_features // heads) ** -0.5 if scale is None else scale
        y = norms.layer_norm(x, joined.operand_dtype, *_get_norm_params(norm))
        y = attention.attend_in_windows(
            joined.multiply(y, joined.operand_dtype),
            *(joined.bias, position_bias, *layout.shape, window, layout.shift, scale),
        )
        return projections.output(y, x if residual is None else residual)

    def deformable_attention(
        self,
        values: Tensor,
        shapes: tuple[Shape, ...],
        reference_points: Tensor,
        offsets: Tensor,
        logits: Tensor,
    ) -> Tensor:
        sampling_params = unflatten_sampling_params(offsets, logits, values.shape[2], len(shapes))
        return deformable.forward(values, shapes, reference_points, *sampling_params)

    def conv2d(
        self,
        x: Tensor,
        layer: Conv,
        residual: Tensor | None = None,
        *,
        overwrite_residual: bool = False,
    ) -> Tensor:
        x, weight = layer.pad_input(x).permute(0, 2, 3, 1), layer.weight
        residual = None if residual is None else residual.permute(0, 2, 3, 1)
        size, stride, padding = layer.kernel_size[0], layer.stride[0], layer.geometry[0][0]
        if (size, stride, padding) == (1, 1, 0):
            y = matmul.linear(
                *(x, weight.matrix, weight.bias, weight.dtype, weight.activation, residual),
                *(None, 0, None, None, 0.0),
            )
        else:
            filters = weight.matrix.view(layer.out_channels, size, size, -1)
            y = matmul.convolve(
                x, filters, weight.bias, weight.dtype, stride, padding, weight.activation, residual
            )
        return y.permute(0, 3, 1, 2)

    def group_norm(self, x: Tensor, norm: GroupNorm) -> Tensor:
        y = norms.group_norm(x.permute(0, 2, 3, 1), norm.num_groups, *_get_norm_params(norm))
        return y.permute(0, 3, 1, 2)


TRITON = TritonBackend()


def _get_norm_params(norm: Any) -> tuple[Tensor, Tensor, float]:
    return norm.weight, norm.bias, norm.eps


def _supports_full_rows(x: Tensor, columns: int) -> bool:
    """Whether tiles that span all `columns` fit in registers and still fill the GPU."""
    return columns <= tiles.WIDEST_ROW and x.numel() // x.shape[-1] >= tiles.MANY_ROWS


def _pad_window_bias(bias: Tensor, window: int) -> Tensor:
    """[H, S, S], to a multiple of the kernel's block size. Padded keys are masked."""
    padding = -(window**2) % attention.get_window_block_size(window)
    bias = F.pad(bias, (0, 0, 0, padding))
    return F.pad(bias, (0, padding), value=-torch.inf).half().contiguous()
