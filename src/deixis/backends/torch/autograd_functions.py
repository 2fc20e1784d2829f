"""Matrix products whose backward passes use less memory and bandwidth than autograd's."""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.autograd.function import once_differentiable

_CHUNK_ELEMENTS = 2**21  # of the hidden activations, on the CPU


def cast_cached(x: Tensor, dtype: torch.dtype) -> Tensor:
    """`x.to(dtype)`. In training, the layers that read one activation share one copy of it."""
    if x.dtype == dtype or not torch.is_grad_enabled() or x.grad_fn is None:
        return x.to(dtype)
    copies, key = vars(x).setdefault("_cast_cache", {}), (dtype, x._version)
    if key not in copies:
        copies[key] = x.to(dtype)
    return copies[key]


def linear_with_low_precision_grad(
    x: Tensor, weight: Tensor, bias: Tensor, dtype: torch.dtype
) -> Tensor:
    """A float32 linear layer whose gradients are computed in `dtype`.

    `x` is [B, N, C]. The weights are [K, C] and [K], or [B, K, C] and [B, K].
    """
    return _LowPrecisionGradLinear.apply(x.detach(), cast_cached(x, dtype), weight, bias)


class _LowPrecisionGradLinear(torch.autograd.Function):
    @staticmethod
    def forward(
        context: Any, x: Tensor, low_precision: Tensor, weight: Tensor, bias: Tensor
    ) -> Tensor:
        context.save_for_backward(low_precision, weight.to(low_precision.dtype))
        if weight.ndim == 2:
            return F.linear(x, weight, bias)
        return torch.baddbmm(bias[:, None], x, weight.mT)

    @staticmethod
    @once_differentiable
    def backward(context: Any, gradient: Tensor) -> tuple[Tensor | None, ...]:
        (x, weight), needs = context.saved_tensors, context.needs_input_grad
        low_precision = gradient.to(x.dtype)
        d_x = low_precision @ weight if needs[1] else None
        if not (needs[2] or needs[3]):
            return None, d_x, None, None
        if weight.ndim == 2:
            x, low_precision, gradient = (y.flatten(0, -2) for y in (x, low_precision, gradient))
        return None, d_x, low_precision.mT @ x, gradient.sum(-2)


def feed_forward_recomputed(
    x: Tensor, fc1: tuple[Tensor, Tensor], activation: str, fc2: tuple[Tensor, Tensor]
) -> Tensor:
    """Linear, ReLU or GELU, linear. The backward pass recomputes the hidden activations."""
    rows = cast_cached(x, fc1[0].dtype).flatten(0, -2)
    return _RecomputedFeedForward.apply(rows, activation, *fc1, *fc2).unflatten(0, x.shape[:-1])


def _compute_hidden(
    x: Tensor, weight: Tensor, bias: Tensor, activation: str
) -> tuple[Tensor, Tensor]:
    """The activation's result, and the tensor that its gradient needs."""
    if activation == "relu":
        result = (
            F.linear(x, weight, bias).relu_()
            if x.is_mps
            else torch._addmm_activation(bias, x, weight.T)  # one kernel on a CUDA device
        )
        return result, result
    pre_activation = F.linear(x, weight, bias)
    return F.gelu(pre_activation), pre_activation


def _split_rows(x: Tensor, ffn_dim: int) -> tuple[Tensor, ...]:
    return x.split(max(1024, _CHUNK_ELEMENTS // ffn_dim)) if x.is_cpu else (x,)


def _concatenate(parts: list[Tensor]) -> Tensor:
    return parts[0] if len(parts) == 1 else torch.cat(parts)


class _RecomputedFeedForward(torch.autograd.Function):
    @staticmethod
    def forward(context: Any, x: Tensor, activation: str, *weights: Tensor) -> Tensor:
        fc1, fc1_bias, *fc2 = weights
        context.activation = activation
        context.save_for_backward(x, *weights[:3])
        hidden_chunks = (
            _compute_hidden(y, fc1, fc1_bias, activation)[0] for y in _split_rows(x, len(fc1))
        )
        return _concatenate([F.linear(hidden, *fc2) for hidden in hidden_chunks])

    @staticmethod
    @once_differentiable
    def backward(context: Any, gradients: Tensor) -> tuple[Tensor | None, ...]:
        x, fc1, fc1_bias, fc2 = context.saved_tensors
        is_trained = any(context.needs_input_grad[2:])
        d_x: list[Tensor] = []
        totals: list[Tensor] = []
        for rows, gradient in zip(
            _split_rows(x, len(fc1)), _split_rows(gradients, len(fc1)), strict=True
        ):
            hidden, saved = _compute_hidden(rows, fc1, fc1_bias, context.activation)
            d_fc2 = [gradient.T @ hidden, gradient.sum(0)] if is_trained else []
            d_hidden = gradient @ fc2
            if context.activation == "relu":
                torch.ops.aten.threshold_backward(d_hidden, saved, 0, grad_input=d_hidden)
            else:
                torch.ops.aten.gelu_backward(d_hidden, saved, grad_input=d_hidden)
            d_x.append(d_hidden @ fc1)
            chunk_gradients = [d_hidden.T @ rows, d_hidden.sum(0), *d_fc2] if is_trained else []
            # Chunks are summed in float32.
            totals = [
                a.float().add_(b) for a, b in zip(totals, chunk_gradients, strict=False)
            ] or chunk_gradients
        return _concatenate(d_x), None, *(totals if is_trained else [None] * 4)
