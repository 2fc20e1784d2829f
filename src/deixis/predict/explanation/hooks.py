"""Forward hooks, and recomputation of the attention weights that fused kernels do not store."""

import copy
import inspect
from collections.abc import Iterator
from dataclasses import dataclass
from functools import partial
from typing import Any

from torch import Tensor, nn

from deixis.networks.base import Network
from deixis.nn import anchors, transformer
from deixis.nn.deformable import DeformableAttention
from deixis.nn.positions import ImageFeatures
from deixis.nn.text import TextFeatures
from deixis.predict.explanation.result import Step

DECODER_LAYERS = (anchors.DecoderLayer, transformer.DecoderLayer)

# The modules in the table of shapes. Of a stack, the first layer stands for all.
_STEPS = {
    "backbone": "Backbone",
    "project": "Projection to the model's width",
    "pyramid": "Feature pyramid",
    "fusion_layers.0": "Encoder: image and text fusion",
    "text_layers.0": "Encoder: text self-attention",
    "encoder.0": "Encoder: deformable self-attention",
    "transformer.encoder.0": "Encoder: self-attention",
    "query_selection": "Query selection",
    "decoder.position_head": "Decoder: anchors to positions",
    "decoder.layers.0.attention": "Decoder: self-attention",
    "decoder.layers.0.text_attention": "Decoder: text cross-attention",
    "decoder.layers.0.cross_attention": "Decoder: deformable cross-attention",
    "decoder.layers.0.feed_forward": "Decoder: feed-forward",
    "transformer.decoder.0.attention": "Decoder: self-attention",
    "transformer.decoder.0.cross_attention": "Decoder: cross-attention",
    "transformer.decoder.0.feed_forward": "Decoder: feed-forward",
    "decoder.box_heads.0": "Box head",
    "box_head": "Box head",
    "class_heads.0": "Class head",
    "class_head": "Class head",
}
_ATTENTIONS = ("attention", "text_attention", "cross_attention")


@dataclass(frozen=True)
class Call:
    module: nn.Module
    arguments: dict[str, Any]


class HookRecorder:
    """A hooked copy of a network. It shares the weights; other threads do not run the hooks."""

    def __init__(self, network: Network) -> None:
        self.network = _copy_module_tree(network)
        self.steps: dict[str, Step] = {}
        self.calls: dict[str, list[Call]] = {role: [] for role in _ATTENTIONS}  # by decoder layer
        for name, module in self.network.named_modules():
            if name in _STEPS:
                hook = partial(_record_shapes, self.steps, name)
                module.register_forward_hook(hook, with_kwargs=True)
            if isinstance(module, DECODER_LAYERS):
                for role, child in module.named_children():
                    if role in self.calls:
                        hook = partial(_record_call, self.calls[role])
                        child.register_forward_hook(hook, with_kwargs=True)

    def clear_calls(self) -> None:
        for calls in self.calls.values():
            calls.clear()


def compute_attention_weights(call: Call, queries: Tensor) -> Tensor:
    """[N, H, K]: how these queries of the one unpadded image distribute their attention."""
    module, given = call.module, call.arguments
    assert isinstance(module, transformer.Attention)
    placed = given["x"] + given["position"]
    keys = placed if given.get("keys") is None else given["keys"]
    q = module.query(placed[:, queries])[0].float().unflatten(-1, (module.heads, -1))  # [N, H, D]
    k = module.key(keys)[0].float().unflatten(-1, (module.heads, -1))  # [K, H, D]
    scores = q.transpose(0, 1) @ k.permute(1, 2, 0) * q.shape[-1] ** -0.5  # [H, N, K]
    return scores.softmax(-1).transpose(0, 1)


def compute_sampling_points(call: Call, queries: Tensor) -> tuple[Tensor, Tensor]:
    """Where these queries sample, [N, H, L, P, 2] as fractions, and the weights, [N, H, L, P]."""
    module, given = call.module, call.arguments
    assert isinstance(module, DeformableAttention)
    offsets, logits = module.project_sampling_params(
        given["x"][:, queries], given["position"][:, queries]
    )
    frames = given["reference_points"][0, queries, None, :, None]  # [N, 1, L, 1, 4]
    points = frames[..., :2] + offsets[0] * frames[..., 2:]
    return points, logits[0].float().softmax(-1).view(points.shape[:-1])


def _copy_module_tree[Module: nn.Module](module: Module) -> Module:
    """New modules, each with its own tables of children and hooks, around the same tensors."""
    duplicate = copy.copy(module)
    vars(duplicate).update({k: v.copy() for k, v in vars(module).items() if isinstance(v, dict)})
    for name, child in module.named_children():
        duplicate.add_module(name, _copy_module_tree(child))
    return duplicate


def _bind_arguments(module: nn.Module, args: Any, kwargs: Any) -> dict[str, Any]:
    return dict(inspect.signature(module.forward).bind(*args, **kwargs).arguments)


def _record_call(calls: list[Call], module: nn.Module, args: Any, kwargs: Any, _: Any) -> None:
    calls.append(Call(module, _bind_arguments(module, args, kwargs)))


def _record_shapes(
    steps: dict[str, Step], name: str, module: nn.Module, args: Any, kwargs: Any, output: Any
) -> None:
    # As an argument, ImageFeatures only lends its layout.
    given = _bind_arguments(module, args, kwargs).items()
    inputs = {key: list(_iterate_shapes(x)) for key, x in given if not isinstance(x, ImageFeatures)}
    inputs = {key: shapes for key, shapes in inputs.items() if shapes}
    steps[name] = Step(_STEPS[name], name, inputs, list(_iterate_shapes(output)))


def _iterate_shapes(value: object) -> Iterator[tuple[int, ...]]:
    if isinstance(value, Tensor):
        yield tuple(value.shape)
    elif isinstance(value, ImageFeatures):
        yield tuple(value.tokens.shape)
    elif isinstance(value, TextFeatures):
        yield tuple(value.values.shape)
    elif isinstance(value, list | tuple):
        for item in value:
            yield from _iterate_shapes(item)
