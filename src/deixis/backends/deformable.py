"""Multi-scale deformable sampling: the reference implementation, and kernel selection."""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.autograd.function import once_differentiable

from deixis.backends.triton_launch import is_exported, should_use_triton
from deixis.core.shapes import Shape


def sample(
    values: Tensor,  # [B, N, H, D], the levels one after another
    shapes: tuple[Shape, ...],
    reference_points: Tensor,  # [B, Q, L, 4]: a center and a unit offset, as fractions
    offsets: Tensor,  # [B, Q, H, L, P, 2]
    logits: Tensor,  # [B, Q, H, L·P]
) -> Tensor:
    """[B, Q, H·D]: for each query and head, a softmax-weighted sum of bilinear samples."""
    kernel = _select_kernel(values, offsets)
    if kernel is None:
        return sample_reference(values, shapes, reference_points, offsets, logits)
    # The kernels check no bounds.
    batch, queries, heads, levels, points, _ = offsets.shape
    tokens = sum(h * w for h, w in shapes)
    if (
        values.shape[:3] != (batch, tokens, heads)
        or logits.shape != (batch, queries, heads, levels * points)
        or len(shapes) != levels
        or tokens * heads * values.shape[3] >= 2**31
    ):
        raise ValueError(f"values of shape {list(values.shape)} do not match levels {shapes}")
    reference_points = reference_points.expand(batch, queries, levels, 4)
    if not torch.is_grad_enabled():
        return kernel.forward(values, shapes, reference_points, offsets, logits)
    return _Sample.apply(kernel, shapes, values, reference_points, offsets, logits)


def _select_kernel(values: Tensor, offsets: Tensor) -> Any:
    """A module with `forward` and `backward`. Numba and Triton are imported on first use."""
    if torch.float64 in (values.dtype, offsets.dtype) or not offsets.numel():
        return None
    if should_use_triton(values):
        from deixis.backends.triton import deformable as triton_kernel

        return triton_kernel
    if values.is_cpu and not is_exported(values) and not torch.compiler.is_compiling():
        from deixis.backends.numba import deformable as numba_kernel

        return numba_kernel
    return None


class _Sample(torch.autograd.Function):
    """Saves only its inputs for the backward pass; the reference saves every sample."""

    @staticmethod
    def forward(context: Any, kernel: Any, shapes: tuple[Shape, ...], *inputs: Tensor) -> Tensor:
        context.kernel, context.shapes = kernel, shapes
        context.needs_reference_grad = inputs[1].requires_grad
        context.save_for_backward(*inputs)
        return kernel.forward(inputs[0], shapes, *inputs[1:])

    @staticmethod
    @once_differentiable
    def backward(context: Any, gradient: Tensor) -> tuple[Tensor | None, ...]:
        values, *sampling_params = context.saved_tensors
        results = context.kernel.backward(
            gradient, values, context.shapes, *sampling_params, context.needs_reference_grad
        )
        return None, None, *results


def sample_reference(
    values: Tensor,
    shapes: tuple[Shape, ...],
    reference_points: Tensor,
    offsets: Tensor,
    logits: Tensor,
) -> Tensor:
    """Queries are the inner axis: ONNX runtimes are slow to broadcast or sum along a short one."""
    batch, queries, heads, _, points, _ = offsets.shape
    reference_points = reference_points.permute(2, 0, 1, 3)[:, :, None, None]  # [L, B, 1, 1, Q, 4]
    centers, units = 2 * reference_points[..., :2] - 1, 2 * reference_points[..., 2:]
    dtype = torch.promote_types(offsets.dtype, reference_points.dtype)
    weights = logits.to(dtype).softmax(-1).permute(0, 2, 3, 1).flatten(0, 1)  # [B·H, L·P, Q]
    maps = values.to(dtype).flatten(2).transpose(1, 2)  # [B, H·D, N]
    levels = zip(
        maps.split([h * w for h, w in shapes], dim=2),
        offsets.flatten(2, 4).transpose(1, 2).unflatten(1, (heads, -1)).split(int(points), dim=2),
        weights[:, None].split(int(points), dim=2),
        strict=True,
    )
    sums = []
    for level, (pixels, level_offsets, probabilities) in enumerate(
        levels
    ):  # steps: [B, H, P, Q, 2]
        pixels = pixels.reshape(batch * heads, values.shape[3], *shapes[level])
        grid = (level_offsets * units[level] + centers[level]).flatten(0, 1)
        sums.append((F.grid_sample(pixels, grid, align_corners=False) * probabilities).sum(2))
    total = sum(sums[1:], sums[0])  # [B·H, D, Q]
    return total.reshape(batch, maps.shape[1], queries).transpose(1, 2).to(values.dtype)
