"""Float32 references for the Triton operators, with the same arguments.

Each computes only the last item of the batch, which bounds the memory of a verification.
"""

from collections.abc import Sequence

import torch
import torch.nn.functional as F
from torch import Tensor

from deixis.backends.deformable import sample_reference
from deixis.backends.torch.ops import ACTIVATIONS, Activation
from deixis.backends.windows import WindowLayout, get_window_bias, get_window_indices


def _multiply(x: Tensor, weight: Tensor, bias: Tensor) -> Tensor:
    return F.linear(x.to(weight.dtype).float(), weight.float(), bias)


def _attend(
    q: Tensor, k: Tensor, v: Tensor, heads: int, scale: float, bias: Tensor | float
) -> Tensor:
    q, k, v = (x.float().unflatten(-1, (heads, -1)).transpose(1, 2) for x in (q, k, v))
    return ((q @ k.mT * scale + bias).softmax(-1) @ v).transpose(1, 2).flatten(2)


def layer_norm(x: Tensor, _: object, scale: Tensor, shift: Tensor, eps: float) -> Tensor:
    return F.layer_norm(x[-1:].float(), scale.shape, scale, shift, eps)


def group_norm(x: Tensor, groups: int, scale: Tensor, shift: Tensor, eps: float) -> Tensor:
    x = x[-1:].float().movedim(3, 1).contiguous()
    return torch.group_norm(x, groups, scale, shift, eps).movedim(1, 3)


def linear(
    x: Tensor, weight: Tensor, bias: Tensor, _: object, activation: Activation,
    residual: Tensor | None, position: Tensor | None, position_columns: int,
    scale: Tensor | None, shift: Tensor, eps: float,
) -> Tensor:  # fmt: skip
    y = _multiply(x[-1:], weight, bias)
    if position is not None:
        positioned = _multiply(x[-1:] + position.expand_as(x)[-1:], weight, bias)
        y[..., :position_columns] = positioned[..., :position_columns]
    y = ACTIVATIONS[activation](y if residual is None else y + residual[-1:])
    return y if scale is None else layer_norm(y, None, scale, shift, eps)


def feed_forward(
    x: Tensor, fc1: Tensor, fc1_bias: Tensor, fc2: Tensor, fc2_bias: Tensor,
    scale: Tensor, shift: Tensor, eps: float, activation: Activation, norm_first: bool,
) -> Tensor:  # fmt: skip
    y = layer_norm(x, None, scale, shift, eps) if norm_first else x[-1:]
    hidden = (ACTIVATIONS[activation](_multiply(rows, fc1, fc1_bias)) for rows in y.split(4096, 1))
    y = x[-1:] + torch.cat([_multiply(rows, fc2, fc2_bias) for rows in hidden], 1)
    return y if norm_first else layer_norm(y, None, scale, shift, eps)


def convolve(
    x: Tensor, weight: Tensor, bias: Tensor, _: object,
    stride: int, padding: int, activation: Activation, residual: Tensor | None,
) -> Tensor:  # fmt: skip
    x, weight = (y.to(weight.dtype).float().movedim(3, 1) for y in (x[-1:], weight))
    y = F.conv2d(x, weight, bias, stride, padding).movedim(1, 3)
    return ACTIVATIONS[activation](y if residual is None else y + residual[-1:])


def attend(
    q: Tensor, k: Tensor, v: Tensor, mask: Tensor | None, heads: int, scale: float
) -> Tensor:
    bias = 0 if mask is None else ~mask.expand(len(q), 1, q.shape[1], -1)[-1:] * -1e30
    return _attend(q[-1:], k[-1:], v[-1:], heads, scale, bias)


def attend_in_windows(
    qkv: Tensor, qkv_bias: Tensor, pair_bias: Tensor,
    height: int, width: int, window: int, shift: int, scale: float,
) -> Tensor:  # fmt: skip
    indices = get_window_indices(WindowLayout((height, width), window, shift), 1, qkv.device)
    rows = qkv[-1][indices.tokens[0]].where(indices.valid_mask[0], qkv_bias.to(qkv.dtype))
    bias = pair_bias[:, : window**2, : window**2].float()
    if (masks := get_window_bias(None, window, shift, qkv.device)) is not None:
        bias = bias + masks[indices.shift_mask_index[0]]
    q, k, v = rows.chunk(3, dim=-1)
    return _attend(q, k, v, len(pair_bias), scale, bias).flatten(0, 1)[
        None, indices.window_positions
    ]


def attend_image_to_text(
    image: Tensor, text: Tensor, bias: Tensor, scale: Tensor, shift: Tensor, eps: float
) -> Tensor:
    x, channels = layer_norm(image, None, scale, shift, eps)[0], image.shape[2]
    folded = text[-1].float().transpose(0, 1)  # [H, T, more than 2·C]
    scores = x.to(text.dtype).float() @ folded[..., :channels].mT + folded[:, None, :, 2 * channels]
    return (x + bias + (scores.softmax(-1) @ folded[..., channels : 2 * channels]).sum(0))[None]


def deformable_forward(values: Tensor, sizes: Sequence[int], *params: Tensor) -> Tensor:
    shapes = tuple(zip(sizes[::2], sizes[1::2], strict=True))
    return sample_reference(values[-1:].float(), shapes, *(x[-1:].float() for x in params))
