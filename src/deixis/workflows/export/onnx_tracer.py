"""Tracing a function of tensors into an ONNX graph with dynamic sizes.

This uses torch's tracing exporter. The one built on `torch.export` reasons about sizes
symbolically, which for Swin's nested roundings takes minutes even for a tiny network.
"""

import threading
import warnings
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

type GraphFunction = Callable[[Mapping[str, Tensor]], dict[str, Tensor]]

OPSET = 17
_EXPORTER_LOCK = threading.Lock()  # the exporter keeps its state in globals


def _unflatten_axis(x: Tensor, axis: int, sizes: Sequence[Any]) -> Tensor:
    axis %= x.ndim
    return x.reshape(*x.shape[:axis], *sizes, *x.shape[axis + 1 :])


def _cast_tensor(x: Tensor, *arguments: Any, **options: Any) -> Tensor:
    """Omit the many casts that are no-ops in float32."""
    cast = x.to(*arguments, **options)
    return x if cast.dtype == x.dtype else cast


def _compute_minimum(*sizes: Any) -> Tensor:
    return torch.minimum(*(x if isinstance(x, Tensor) else torch.tensor(x) for x in sizes))


def _take_along_dim(x: Tensor, indices: Tensor, dim: int) -> Tensor:
    sizes = [indices.shape[axis] if axis == dim else x.shape[axis] for axis in range(x.ndim)]
    return x.gather(dim, indices.expand(sizes))


def _compute_attention(
    q: Tensor, k: Tensor, v: Tensor, mask: Tensor | None = None, dropout: float = 0
) -> Tensor:
    # Scaling the keys keeps their two transposes apart, and ONNX Runtime folds the second away.
    scores = q @ (k * int(q.shape[-1]) ** -0.5).transpose(-2, -1)
    if mask is not None:
        scores = scores + (torch.where(mask, 0.0, -1e30) if mask.dtype == torch.bool else mask)
    return scores.softmax(-1) @ v


# While tracing, a size is a tensor. The exporter lacks these functions, or would freeze a size.
_TRACEABLE_FUNCTIONS: dict[Callable[..., Any], Callable[..., Tensor]] = {
    Tensor.unflatten: _unflatten_axis,
    Tensor.to: _cast_tensor,
    Tensor.float: lambda x: _cast_tensor(x, torch.float32),
    Tensor.take_along_dim: _take_along_dim,
    Tensor.mT.__get__: lambda x: x.transpose(-2, -1),  # type: ignore[attr-defined]
    Tensor.logit: lambda x: (x / (1 - x)).log(),
    torch.sym_min: _compute_minimum,
    torch.nn.functional.scaled_dot_product_attention: _compute_attention,
}


class _TraceableFunctionMode(TorchFunctionMode):
    def __torch_function__(
        self, function: Any, types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        return _TRACEABLE_FUNCTIONS.get(function, function)(*args, **kwargs or {})


class _TracedModule(nn.Module):
    def __init__(self, function: GraphFunction, weights: nn.Module, names: list[str]) -> None:
        super().__init__()
        self.function, self.weights, self.names = function, weights, names

    def forward(self, *inputs: Tensor) -> tuple[Tensor, ...]:
        with _TraceableFunctionMode():
            return tuple(self.function(dict(zip(self.names, inputs, strict=True))).values())


def trace_graph(
    function: GraphFunction,
    weights: nn.Module,
    inputs: Mapping[str, Tensor],
    axes: Mapping[str, Sequence[str | None]],
    path: Path,
) -> dict[str, Tensor]:
    """Write the graph, with those of `weights` that it reads, and return its outputs.

    `axes` names the leading dynamic axes, for any input or output.
    """
    with _EXPORTER_LOCK, warnings.catch_warnings():
        warnings.simplefilter("ignore")
        outputs = function(inputs)
        dynamic_axes = {
            name: {index: axis for index, axis in enumerate(axes.get(name, ())) if axis}
            for name in (*inputs, *outputs)
        }
        torch.onnx.export(
            _TracedModule(function, weights, list(inputs)).eval(),
            tuple(inputs.values()),
            str(path),
            input_names=list(inputs),
            output_names=list(outputs),
            dynamic_axes=dynamic_axes,
            opset_version=OPSET,
            dynamo=False,
        )
    return outputs
