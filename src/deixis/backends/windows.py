"""Index tensors for window attention. Padding, shifting and partitioning are one gather."""

from typing import NamedTuple

import torch
from torch import Tensor

from deixis.backends.shape_cache import cache_by_shape
from deixis.core.shapes import Shape


class WindowLayout(NamedTuple):
    shape: Shape  # of the feature map
    window: int
    shift: int = 0


class WindowIndices(NamedTuple):
    tokens: Tensor  # [1, W, S]: the token at each position of each window
    valid_mask: Tensor  # [1, W, S, 1]: false for padding
    shift_mask_index: Tensor  # [1, W]: 2 if the shift wraps rows into the window, plus 1 if columns
    window_positions: Tensor  # [N]: each token's index in [W·S], after any query pooling


@cache_by_shape(32)
def get_window_indices(layout: WindowLayout, stride: int, device: torch.device) -> WindowIndices:
    (h, w), window, shift = layout
    rows, columns = (h + window - 1) // window, (w + window - 1) // window
    y, x = (
        (torch.arange(n * window, device=device) + shift) % (n * window) for n in (rows, columns)
    )
    y, x = y.view(rows, 1, window, 1), x.view(1, columns, 1, window)
    tokens = (y.clamp(max=h - 1) * w + x.clamp(max=w - 1)).view(1, rows * columns, -1)
    valid_mask = ((y < h) & (x < w)).view(1, rows * columns, -1, 1)
    mask_index = 2 * (y[..., -1, 0] < y[..., 0, 0]) + (x[..., 0, -1] < x[..., 0, 0])
    if stride > 1:
        h, w, window = h // stride, w // stride, window // stride
    y = (torch.arange(h, device=device)[:, None] - shift) % (rows * window)
    x = (torch.arange(w, device=device) - shift) % (columns * window)
    positions = (y // window * columns + x // window) * window**2 + y % window * window + x % window
    return WindowIndices(tokens, valid_mask, mask_index.view(1, -1), positions.flatten())


@cache_by_shape(8)
def _get_pair_indices(window: int, shift: int, device: torch.device) -> tuple[Tensor, Tensor]:
    """For two window positions: their bias table row, [S, S], and shift masks, [4, 1, S, S]."""
    position = torch.arange(window**2, device=device)
    y, x = position // window, position % window
    offsets = (y[:, None] - y + window - 1) * (2 * window - 1) + x[:, None] - x + window - 1
    rows, columns = ((a[:, None] >= window - shift) != (a >= window - shift) for a in (y, x))
    is_masked = torch.stack([torch.zeros_like(rows), columns, rows, rows | columns])
    return offsets, is_masked[:, None] * -100


def get_window_bias(
    table: Tensor | None, window: int, shift: int, device: torch.device
) -> Tensor | None:
    """The attention bias for each shift mask index, [4 or 1, H or 1, S, S]."""
    if table is None and not shift:
        return None
    offsets, masks = _get_pair_indices(window, shift, device)
    if table is None:
        return masks
    bias = table[offsets].permute(2, 0, 1)[None]
    return bias + masks if shift else bias


def gather_tokens(x: Tensor, indices: Tensor) -> Tensor:
    """`x[:, indices]`, computed on the first axis, where torch copies whole rows in parallel."""
    starts = torch.arange(x.shape[0], device=x.device)[:, None] * x.shape[1]
    rows = x.flatten(0, 1).index_select(0, (starts + indices).flatten())
    return rows.unflatten(0, (x.shape[0], -1))
