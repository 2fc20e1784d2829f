"""Examples as padded tensors."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any, Self

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from deixis.backends.cuda_graphs import map_tensors
from deixis.checkpoints.checkpoint import Checkpoint
from deixis.nn.text import Tokens
from deixis.training.data.examples import Example
from deixis.training.data.targets import Targets
from deixis.training.model.denoising import Noise, sample_denoising_noise
from deixis.training.recipe import Recipe

_PADDED_SIDES = 32  # a multiple, so that fewer shapes occur
_GRAPH_SLOTS, _GRAPH_TOKENS = 8, 16  # likewise, since a CUDA graph serves one shape


@dataclass(frozen=True)
class Batch:
    pixels: Tensor  # [B, H, W, 3] bytes
    padding: Tensor | None  # [B, H, W]
    tokens: Tokens | None
    targets: Targets
    noise: Noise | None

    def pin_memory(self) -> Self:
        return map_tensors(Tensor.pin_memory, self)

    def to(self, device: torch.device) -> Self:
        return map_tensors(lambda x: x.to(device, non_blocking=device.type == "cuda"), self)


def collate_examples(
    examples: Sequence[Example], checkpoint: Checkpoint, recipe: Recipe, seed: int
) -> Batch:
    a, has_static_shapes = checkpoint.architecture, recipe.cuda_graphs
    shapes = {example.image.shape[:2] for example in examples}
    multiple = _PADDED_SIDES if len(shapes) > 1 else 1
    height, width = (_round_up(max(sides), multiple) for sides in zip(*shapes, strict=True))
    pixels = _stack_padded([example.image for example in examples], (height, width, 3))
    padding = None
    if len(shapes) > 1:
        padding = ~_stack_padded(
            [np.ones(x.image.shape[:2], bool) for x in examples], (height, width)
        )

    texts = [example.prompt.tokens for example in examples if example.prompt.tokens]
    tokens = (
        _stack_tokens(texts, checkpoint, _GRAPH_TOKENS if has_static_shapes else 1)
        if texts
        else None
    )
    outputs = a.logits or (tokens.ids.shape[1] if tokens else 0)
    slots = _round_up(max(len(x.boxes) for x in examples), _GRAPH_SLOTS if has_static_shapes else 1)
    valid = _stack_padded([np.ones(len(example.boxes), bool) for example in examples], (slots,))
    targets = Targets(
        _stack_padded([example.boxes for example in examples], (slots, 4), 0.5),
        valid,
        _stack_padded([example.positive_map for example in examples], (slots, outputs)),
        _stack_padded([example.prompt.known for example in examples], (outputs,)),
        torch.tensor([example.has_boxes for example in examples]),
        _stack_padded([example.referred for example in examples], (slots,), -1),
        competing=_stack_flags([x.prompt.competing for x in examples], outputs),
        distilled=_stack_flags([x.prompt.distilled for x in examples], outputs),
        answers=torch.tensor([example.answer for example in examples]) if a.answer_heads else None,
    )
    if a.masks:
        masks, has_mask = _stack_masks(examples, slots, pixels, recipe.mask_stride)
        targets = replace(targets, masks=masks, has_mask=has_mask)
    noise = None
    if recipe.denoising and a.traits.is_deformable and valid.any():
        choices = [
            _stack_padded([x.prompt.choices], (len(x.prompt.choices), outputs))[0] for x in examples
        ]
        generator = torch.Generator().manual_seed(seed)
        noise = sample_denoising_noise(
            targets, choices, recipe.denoising, recipe.box_noise, generator
        )
    return Batch(pixels, padding, tokens, targets, noise)


def _round_up(size: int, multiple: int) -> int:
    return max(1, math.ceil(size / multiple)) * multiple


def _stack_padded(
    arrays: Sequence[NDArray[Any]], shape: tuple[int, ...], fill: float = 0
) -> Tensor:
    output = np.full((len(arrays), *shape), fill, arrays[0].dtype)
    for row, array in zip(output, arrays, strict=True):
        row[tuple(map(slice, array.shape))] = array
    return torch.from_numpy(output)


def _stack_flags(rows: Sequence[NDArray[np.bool_] | None], length: int) -> Tensor | None:
    """None if no flag is set."""
    flags = _stack_padded([np.zeros(0, bool) if x is None else x for x in rows], (length,))
    return flags if flags.any() else None


def _stack_tokens(texts: list[Tokens], checkpoint: Checkpoint, multiple: int) -> Tokens:
    length = _round_up(max(text.ids.shape[1] for text in texts), multiple)
    length = min(length, checkpoint.architecture.logits or length)

    def stack_rows(rows: Sequence[Tensor | None], fill: int) -> Tensor:
        return _stack_padded([row.numpy()[0] for row in rows if row is not None], (length,), fill)

    assert checkpoint.tokenizer
    ids = stack_rows([text.ids for text in texts], -1)
    blocks = None if texts[0].blocks is None else stack_rows([text.blocks for text in texts], -1)
    positions = stack_rows([text.positions for text in texts], 0)
    pad_id = checkpoint.tokenizer.token_to_id("<pad>") or 0
    return Tokens(ids.where(ids >= 0, pad_id), positions, blocks, ids < 0)


def _stack_masks(
    examples: Sequence[Example], slots: int, pixels: Tensor, stride: int
) -> tuple[Tensor, Tensor]:
    shape = [math.ceil(side / stride) for side in pixels.shape[1:3]]
    masks = np.zeros((len(examples), slots, *shape), np.uint8)
    has_mask = np.zeros(masks.shape[:2], bool)
    for image, example in enumerate(examples):
        for slot, mask in enumerate(example.masks):
            if mask is not None:
                masks[image, slot, : mask.shape[0], : mask.shape[1]] = mask
                has_mask[image, slot] = True
    return torch.from_numpy(masks), torch.from_numpy(has_mask)
