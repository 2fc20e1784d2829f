"""The network's outputs, without preprocessing or postprocessing."""

from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from deixis.core.errors import ImageError, PromptError
from deixis.predict.engine import Engine

type Array = NDArray[Any]


@dataclass(frozen=True)
class RawOutputs:
    """What a model lacks is None or empty."""

    logits: Array  # [B, Q, T]: over classes, the caption's tokens, or MDETR's token slots
    boxes: Array  # [B, Q, 4]: cx, cy, w, h as fractions
    layer_boxes: Array  # [B, layers, Q, 4]: the same after each decoder layer
    token_ids: Array | None  # [T]
    masks: Array | None  # [B, Q, H/4, W/4] logits
    selected_tokens: Array | None  # [B, Q]: the image tokens that query selection chose
    selection_logits: Array | None  # [B, Q, T]
    anchors: Array | None  # [B, Q, 4]: the boxes that enter the first decoder layer
    referred: Array | None  # [B, Q] logits
    aligned_queries: Array | None  # [B, Q, 64]
    aligned_tokens: Array | None  # [B, T, 64]
    answers: dict[str, Array]  # each question head's logits, [B, K]


def compute_raw_outputs(engine: Engine, pixels: Array | Tensor, caption: str | None) -> RawOutputs:
    if not isinstance(pixels, Tensor):
        pixels = torch.from_numpy(np.array(pixels))
    if (
        pixels.ndim != 4
        or pixels.shape[1] != 3
        or not pixels.is_floating_point()
        or not pixels.numel()
    ):
        raise ImageError(
            f"pixels must be floats of shape [B, 3, H, W], got {pixels.dtype} {list(pixels.shape)}."
        )
    network = engine.network
    if (caption is None) != (network.architecture.text is None):
        raise PromptError(f"{engine.name} {'needs a' if caption is None else 'takes no'} caption.")
    with engine.enter_inference():
        tokens = None if caption is None else engine.tokenizing.encode_caption(caption).tokens
        pixels = pixels.to(engine.device, torch.float32, memory_format=torch.channels_last)
        image = engine.steps.encode_image(pixels)
        text = engine.steps.encode_text(tokens) if tokens else None
        outputs = engine.steps.decode(image, text, every_layer=True)
        last = outputs.last
        indices, logits, anchors = outputs.selection or (None, None, None)
        masks = (
            network.mask_head(last.queries, outputs.memory, image) if network.mask_head else None
        )
        return RawOutputs(
            logits=_to_array(last.logits),
            boxes=_to_array(last.boxes),
            layer_boxes=_to_array(torch.stack([layer.boxes for layer in outputs.layers], dim=1)),
            token_ids=_to_array(tokens.ids[0] if tokens else None),
            masks=_to_array(masks),
            selected_tokens=_to_array(indices),
            selection_logits=_to_array(logits),
            anchors=_to_array(anchors),
            referred=_to_array(last.referred),
            aligned_queries=_to_array(last.aligned),
            aligned_tokens=_to_array(outputs.aligned_tokens),
            answers={name: _to_array(values) for name, values in outputs.answers.items()},
        )


def _to_array(tensor: Tensor | None) -> Any:
    return None if tensor is None else tensor.cpu().numpy()
