"""A network's inputs and outputs as flat, named tensors: the form that an exported graph has."""

from collections.abc import Mapping

import torch
from torch import Tensor

from deixis.networks.base import LayerOutputs, Outputs
from deixis.nn.anchors import Selection
from deixis.nn.positions import ImageFeatures
from deixis.nn.text import Tokens

ANSWER = "answer_"  # before a head's name
FINER_MAPS = ("fine_map", "middle_map", "coarse_map")
_SELECTION = ("selected_tokens", "selection_logits", "anchors")


def flatten_tokens(tokens: Tokens) -> dict[str, Tensor]:
    named = {"token_ids": tokens.ids, "token_positions": tokens.positions}
    return named if tokens.blocks is None else named | {"token_blocks": tokens.blocks}


def flatten_outputs(outputs: Outputs) -> dict[str, Tensor]:
    """`outputs` contains every layer."""
    last = outputs.last
    named = {
        "logits": last.logits,
        "boxes": last.boxes,
        "referred": last.referred,
        **{ANSWER + head: logits for head, logits in outputs.answers.items()},
        "aligned_queries": last.aligned,
        "aligned_tokens": outputs.aligned_tokens,
        "layer_boxes": torch.stack([layer.boxes for layer in outputs.layers], dim=1),
        **dict(zip(_SELECTION, outputs.selection or (), strict=False)),
    }
    return {name: tensor for name, tensor in named.items() if tensor is not None}


def unflatten_outputs(named: Mapping[str, Tensor]) -> Outputs:
    """The inverse of the flattening. Earlier layers share all but their boxes with the last."""
    placeholder = torch.empty(
        len(named["boxes"]), 0, 0
    )  # only a mask head reads queries and memory
    queries, logits = named.get("queries", placeholder), named["logits"]
    layers = [
        LayerOutputs(queries, logits, boxes, named.get("referred"), named.get("aligned_queries"))
        for boxes in named["layer_boxes"].unbind(1)
    ]
    return Outputs(
        layers,
        named.get("memory", placeholder),
        Selection(*(named[name] for name in _SELECTION)) if _SELECTION[0] in named else None,
        named.get("aligned_tokens"),
        {name.removeprefix(ANSWER): x for name, x in named.items() if name.startswith(ANSWER)},
    )


def flatten_feature_maps(image: ImageFeatures) -> dict[str, Tensor]:
    """What a mask head reads of the image, each [B, C, h, w]."""
    projected = image.tokens.transpose(1, 2).unflatten(2, image.shapes[0])
    return {"projected_map": projected, **dict(zip(FINER_MAPS, image.finer_maps, strict=True))}


def unflatten_feature_maps(named: Mapping[str, Tensor]) -> ImageFeatures:
    """The inverse of the flattening, without the positions, which a mask head does not read."""
    projected = named["projected_map"]
    tokens, shape = projected.flatten(2).transpose(1, 2), (projected.shape[2], projected.shape[3])
    finer_maps = [named[name] for name in FINER_MAPS]
    return ImageFeatures(tokens, tokens, (shape,), None, tokens[:, :1, :2], finer_maps)
