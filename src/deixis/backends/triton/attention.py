# mypy: disable-error-code="no-untyped-def"
"""Attention whose scores never reach memory: dense, in Swin's windows, and from image to text."""

from typing import Any

import torch
import triton
import triton.language as tl
from torch import Tensor

from deixis.backends.triton import tiles
from deixis.backends.triton.norms import normalize_rows
from deixis.backends.triton_launch import (
    ceil_div,
    next_power_of_two,
    record_variant,
    register_operator,
)

MASK_VALUE = tl.constexpr(-1e30)  # finite, so that a block of masked keys alone gives no NaN
_KEYS_PER_PART = 256
_SPLIT_KEYS_THRESHOLD = 2048


@triton.jit
def _update_softmax(scores, row_max, row_sum):
    """Online softmax over one block of scores. `factor` rescales the earlier sums."""
    new_row_max = tl.maximum(row_max, tl.max(scores, 1))
    probabilities, factor = tl.exp(scores - new_row_max[:, None]), tl.exp(row_max - new_row_max)
    return probabilities, factor, new_row_max, row_sum * factor + tl.sum(probabilities, 1)


@triton.jit(do_not_specialize=["queries", "keys", "part_keys", "mask_batch", "mask_row"])
def _attend(
    q, k, v, mask, out, log_sums, queries, keys, part_keys, scale,
    q_row, k_row, v_row, mask_batch, mask_row,
    H: tl.constexpr, D: tl.constexpr, BM: tl.constexpr, BN: tl.constexpr, BD: tl.constexpr,
):  # fmt: skip
    per_head = tl.cdiv(queries, BM)
    head, image = tl.program_id(0) // per_head % H, (tl.program_id(0) // per_head // H).to(tl.int64)
    query, part = tl.program_id(0) % per_head * BM + tl.arange(0, BM), tl.program_id(1)
    query_index, channel = tl.minimum(query, queries - 1)[:, None], tl.arange(0, BD)[None, :]
    a = tl.load(q + (image * queries + query_index) * q_row + head * D + channel, channel < D, 0.0)
    k += image * keys * k_row + head * D + channel
    v += image * keys * v_row + head * D + channel
    row_max, row_sum = tl.full((BM,), MASK_VALUE, tl.float32), tl.zeros((BM,), tl.float32)
    accumulator = tl.zeros((BM, BD), tl.float32)
    for start in range(part * part_keys, tl.minimum(keys, (part + 1) * part_keys), BN):
        key = start + tl.arange(0, BN)
        valid_mask = (key[:, None] < keys) & (channel < D)
        scores = tl.dot(a, tl.trans(tl.load(k + key[:, None] * k_row, valid_mask, 0.0))) * scale
        allowed = key[None, :] < keys
        if mask is not None:
            allowed = tl.load(
                mask + image * mask_batch + query_index * mask_row + key[None, :], allowed, 0
            )
        probabilities, factor, row_max, row_sum = _update_softmax(
            tl.where(allowed, scores, MASK_VALUE), row_max, row_sum
        )
        values = tl.load(v + key[:, None] * v_row, valid_mask, 0.0)
        accumulator = tl.dot(probabilities.to(values.dtype), values, accumulator * factor[:, None])
    row = ((image * tl.num_programs(1) + part) * queries + query) * H + head
    valid_mask = (query[:, None] < queries) & (channel < D)
    tl.store(out + row[:, None] * D + channel, accumulator / row_sum[:, None], valid_mask)
    if log_sums is not None:
        tl.store(log_sums + row, row_max + tl.log(row_sum), query < queries)


@register_operator(lambda q, *_: q.new_empty(q.shape))
def attend(
    q: Tensor,  # [B, Q, H·D]
    k: Tensor,  # [B, K, H·D]
    v: Tensor,
    mask: Tensor | None,  # broadcasts to [B, 1, Q, K]; true where attention is allowed
    heads: int,
    scale: float,
) -> Tensor:
    (batch, queries, width), keys = q.shape, k.shape[1]
    tile = tiles.select_attention_tile(queries, keys, width // heads)
    programs = heads * ceil_div(queries, tile.rows)
    out, log_sums, part_keys = q.new_empty(q.shape), None, keys
    if keys > _SPLIT_KEYS_THRESHOLD and programs < 32:  # split the keys to fill the GPU
        part_keys = _KEYS_PER_PART * programs
        log_sums = q.new_empty(
            batch, ceil_div(keys, part_keys), queries, heads, dtype=torch.float32
        )
        out = log_sums.new_empty(*log_sums.shape, width // heads)
    mask_strides = (0, 0)
    if mask is not None:
        mask = mask.contiguous().expand(batch, 1, queries, keys)
        mask_strides = (mask.stride(0), mask.stride(2))
    rows = [x.reshape(-1, width) for x in (q, k, v)]  # views, of a joint projection's columns
    variant = _attend[(batch * programs, ceil_div(keys, part_keys))](
        *(*rows, mask, out, log_sums, queries, keys, part_keys, scale),
        *(*(x.stride(0) for x in rows), *mask_strides, heads, width // heads, *tile[:3]),
        **tile.options,
    )
    record_variant(variant)
    if log_sums is None:
        return out
    return (out * log_sums.softmax(1)[..., None]).sum(1).flatten(2).to(q.dtype)


@triton.jit
def _locate_window_tokens(position, window, height, width, shift, SIDE: tl.constexpr):
    """For each window position: its token, whether it is valid, and its shift mask region."""
    rows, columns = tl.cdiv(height, SIDE) * SIDE, tl.cdiv(width, SIDE) * SIDE
    y = window // (columns // SIDE) * SIDE + position // SIDE + shift
    x = window % (columns // SIDE) * SIDE + position % SIDE + shift
    region = 2 * (y >= rows).to(tl.int32) + (x >= columns).to(tl.int32)
    y, x = tl.where(y >= rows, y - rows, y), tl.where(x >= columns, x - columns, x)
    return y * width + x, (y < height) & (x < width) & (position < SIDE * SIDE), region


@triton.jit(do_not_specialize=["height", "width", "shift", "heads"])
def _attend_in_windows(
    qkv, qkv_bias, pair_bias, out, height, width, shift, heads, scale,
    SIDE: tl.constexpr, D: tl.constexpr, BS: tl.constexpr, BD: tl.constexpr, BLOCKS: tl.constexpr,
):  # fmt: skip
    windows = tl.cdiv(height, SIDE) * tl.cdiv(width, SIDE)
    head, window = tl.program_id(0) % heads, tl.program_id(0) // heads % windows
    first = (tl.program_id(0) // heads // windows).to(tl.int64) * height * width
    position, channel = tl.program_id(1) * BS + tl.arange(0, BS), tl.arange(0, BD)[None, :]
    column, section = head * D + channel, heads * D
    token, is_query, region = _locate_window_tokens(position, window, height, width, shift, SIDE)
    valid_mask = is_query[:, None] & (channel < D)
    q = tl.load(qkv + (first + token[:, None]) * 3 * section + column, valid_mask, 0.0)
    # Padding is zero before the projection, so its keys and values are the biases.
    padding_key = tl.load(qkv_bias + section + column, channel < D, 0.0).to(q.dtype)
    padding_value = tl.load(qkv_bias + 2 * section + column, channel < D, 0.0).to(q.dtype)
    pair_bias += (head * BLOCKS * BS + position[:, None]) * BLOCKS * BS
    row_max, row_sum = tl.full((BS,), MASK_VALUE, tl.float32), tl.zeros((BS,), tl.float32)
    accumulator = tl.zeros((BS, BD), tl.float32)
    for block in tl.static_range(BLOCKS):
        other = block * BS + tl.arange(0, BS)
        source, is_token, other_region = _locate_window_tokens(
            other, window, height, width, shift, SIDE
        )
        row = qkv + (first + source[:, None]) * 3 * section + column
        present = is_token[:, None] & (channel < D)
        k = tl.where(present, tl.load(row + section, present, 0.0), padding_key)
        v = tl.where(present, tl.load(row + 2 * section, present, 0.0), padding_value)
        scores = tl.dot(q, tl.trans(k)) * scale + tl.load(pair_bias + other[None, :])
        scores = tl.where(region[:, None] == other_region[None, :], scores, scores - 100)
        probabilities, factor, row_max, row_sum = _update_softmax(scores, row_max, row_sum)
        accumulator = tl.dot(probabilities.to(v.dtype), v, accumulator * factor[:, None])
    tl.store(
        out + (first + token[:, None]) * section + column,
        accumulator / row_sum[:, None],
        valid_mask,
    )


def get_window_block_size(window: int) -> int:
    return min(64, next_power_of_two(window**2, 16))


def _allocate_window_output(qkv: Tensor, *_: Any) -> Tensor:
    return qkv.new_empty(*qkv.shape[:2], qkv.shape[2] // 3)


@register_operator(_allocate_window_output)
def attend_in_windows(
    qkv: Tensor,  # [B, h·w, 3·C], in row-major order: not padded, shifted or partitioned
    qkv_bias: Tensor,
    pair_bias: Tensor,  # [H, S, S], padded with -inf to a multiple of the block size
    height: int,
    width: int,
    window: int,
    shift: int,
    scale: float,
) -> Tensor:
    out, heads, block = (
        _allocate_window_output(qkv),
        pair_bias.shape[0],
        get_window_block_size(window),
    )
    channels, count = out.shape[2] // heads, pair_bias.shape[1] // block
    windows = qkv.shape[0] * ceil_div(height, window) * ceil_div(width, window)
    variant = _attend_in_windows[(windows * heads, count)](
        *(qkv.contiguous(), qkv_bias, pair_bias, out, height, width, shift, heads),
        *(scale, window, channels, block, next_power_of_two(channels, 16), count),
        num_warps=tiles.WINDOW_WARPS,
    )
    record_variant(variant)
    return out


@triton.jit
def _score_text(x, text, start, count, column, C: tl.constexpr, step, BT: tl.constexpr):
    text_token = start + tl.arange(0, BT)
    keys = tl.load(
        text + text_token[:, None] * step + column, (text_token[:, None] < count) & (column < C), 0
    )
    bias = tl.load(text + text_token * step + 2 * C, text_token < count, float("-inf")).to(
        tl.float32
    )
    return tl.dot(x, tl.trans(keys)) + bias[None, :]


@triton.jit(do_not_specialize=["tokens", "count"])
def _attend_to_text(
    image, scale, shift, text, bias, out, normalized_image, tokens, count, eps,
    H: tl.constexpr, C: tl.constexpr, ROW: tl.constexpr, SINGLE_BLOCK: tl.constexpr,
    BM: tl.constexpr, BT: tl.constexpr, BC: tl.constexpr,
):  # fmt: skip
    item = tl.program_id(1).to(tl.int64)
    token, column = tl.program_id(0) * BM + tl.arange(0, BM)[:, None], tl.arange(0, BC)[None, :]
    offset, valid_mask = (item * tokens + token) * C + column, (token < tokens) & (column < C)
    y = normalize_rows(tl.load(image + offset, valid_mask, 0.0), scale, shift, column, C, eps)
    x = y.to(text.dtype.element_ty)
    tl.store(normalized_image + offset, x, valid_mask)
    y += tl.load(bias + column, column < C, 0.0)
    for head in range(H):
        head_text = text + (item * count * H + head) * ROW
        row_max, row_sum = tl.full((BM,), MASK_VALUE, tl.float32), tl.zeros((BM,), tl.float32)
        if SINGLE_BLOCK:
            scores = _score_text(x, head_text, 0, count, column, C, H * ROW, BT)
            probabilities, _, _, row_sum = _update_softmax(scores, row_max, row_sum)
            y = _add_text_values(
                y, probabilities / row_sum[:, None], head_text, 0, count, column, C, H * ROW, BT
            )
        else:  # all heads share one accumulator, which cannot be rescaled: two passes
            for start in range(0, count, BT):
                scores = _score_text(x, head_text, start, count, column, C, H * ROW, BT)
                _, _, row_max, row_sum = _update_softmax(scores, row_max, row_sum)
            for start in range(0, count, BT):
                scores = _score_text(x, head_text, start, count, column, C, H * ROW, BT)
                probabilities = tl.exp(scores - row_max[:, None]) / row_sum[:, None]
                y = _add_text_values(
                    y, probabilities, head_text, start, count, column, C, H * ROW, BT
                )
    tl.store(out + offset, y, valid_mask)


@triton.jit
def _add_text_values(
    y, probabilities, text, start, count, column, C: tl.constexpr, step, BT: tl.constexpr
):
    text_token = start + tl.arange(0, BT)[:, None]
    values = tl.load(
        text + text_token * step + C + column, (text_token < count) & (column < C), 0.0
    )
    return tl.dot(probabilities.to(values.dtype), values, y)


def _allocate_fusion_outputs(image: Tensor, text: Tensor, *_: Any) -> tuple[Tensor, Tensor]:
    return image.new_empty(image.shape), text.new_empty(image.shape)


@register_operator(_allocate_fusion_outputs)
def attend_image_to_text(
    image: Tensor,  # [B, N, C]
    text: Tensor,  # [B, T, H, more than 2·C]: a folded key, a folded value, a score's bias
    bias: Tensor,
    scale: Tensor,
    shift: Tensor,
    eps: float,
) -> tuple[Tensor, Tensor]:
    """The normalized image plus its attention output, and a 16-bit copy without that output."""
    results, (batch, tokens, width) = _allocate_fusion_outputs(image, text), image.shape
    _, count, heads, row = text.shape
    tile = tiles.select_fusion_tile(width)
    variant = _attend_to_text[(ceil_div(tokens, tile.rows), batch)](
        *(image.contiguous(), scale, shift, text.contiguous(), bias, *results, tokens, count, eps),
        *(heads, width, row, count <= tile.columns, *tile[:3]),
        **tile.options,
    )
    record_variant(variant)
    return results
