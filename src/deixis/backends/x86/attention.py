"""Multi-head attention in one pass, over whole sequences or over windows of tokens."""

import math
from collections.abc import Callable
from functools import partial
from operator import add

import torch
import torch.nn.functional as F
from torch import Tensor

from deixis.backends.arena import allocate
from deixis.backends.x86.activations import LOG2_E, MASK_VALUE, exp2
from deixis.backends.x86.dsl import (
    INT,
    LANES,
    VECTOR_BYTES,
    Matrix,
    Value,
    Variable,
    broadcast,
    emit_if,
    load,
    load_raw,
    loop,
    mask_first_lanes,
    maximum,
    minimum,
    multiply_add,
    pack_dwords,
    reduce_lanes,
    shuffle,
    store,
    store_raw,
    where,
)
from deixis.backends.x86.gemm import TILE_ROWS, accumulate, create_tile
from deixis.backends.x86.jit import ROW_INDICES, Rows, kernel, run_pass

HEAD_SIZES = (16, 32, 48, 64, 80, 96)
_PANEL = 4 * LANES  # keys
_MIN_QUERIES_PER_TASK = 96  # fewer do not amortize packing the keys
# Keys and values that overflow the L2 cache are taken in blocks, with an online softmax.
_MAX_UNBLOCKED_BYTES = 768 << 10
_KEY_BLOCK_BYTES = 192 << 10


def supports_shapes(q: Tensor, k: Tensor, v: Tensor, heads: int) -> bool:
    return (
        q.ndim == k.ndim == 3
        and q.dtype == k.dtype == v.dtype
        and q.shape[::2] == k.shape[::2]
        and k.shape == v.shape
        and q.numel() > 0
        and k.numel() > 0
        and q.shape[2] / heads in HEAD_SIZES
    )


def attend(q: Tensor, k: Tensor, v: Tensor, heads: int, scale: float | None) -> Tensor:
    """[B, Q, C], [B, K, C] and [B, K, C] of one dtype -> [B, Q, C]."""
    return _launch(q, k, v, heads, scale, (len(q), q.shape[1], k.shape[1]))


def attend_in_windows(
    q: Tensor,  # [B, N, C], as are k and v
    k: Tensor,
    v: Tensor,
    heads: int,
    scale: float | None,
    *,
    tokens: Tensor,  # [W, S]: the token at each window position, each once; -1 for padding
    query_tokens: Tensor,  # [W, S or fewer]: the same for the rows of q
    padding: Tensor,  # [3, C]: the query, key and value of a padded position
    biases: Tensor | None,  # [G, H or 1, S, S]
    bias_indices: Tensor,  # [W]: the index into `biases` for each window
) -> Tensor:
    batch, (windows, size), query_count = len(q), tokens.shape, query_tokens.shape[1]
    query_tokens, tokens = (
        torch.where(x < 0, -1, x + torch.arange(batch)[:, None, None] * rows.shape[1])
        for x, rows in ((query_tokens, q), (tokens, k))
    )
    if biases is not None:
        biases = biases.float().expand(-1, heads, -1, -1) * LOG2_E
        biases = F.pad(biases, (0, -size % _PANEL)).contiguous()
    padding = padding.to(q.dtype).contiguous()
    extras = (query_tokens, tokens, padding, biases, bias_indices.repeat(batch))
    return _launch(q, k, v, heads, scale, (batch * windows, query_count, size), extras)


def _launch(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    heads: int,
    scale: float | None,
    sizes: tuple[int, int, int],  # sequences, and the queries and keys of each
    extras: tuple[Tensor | None, ...] = (None,) * 5,
) -> Tensor:
    sequences, queries, keys = sizes
    threads, head_dim = torch.get_num_threads(), q.shape[2] // heads
    assert supports_shapes(q, k, v, heads)  # the kernel checks no bounds
    # A task is one head of one sequence, or a part of its queries if threads would be idle.
    parts = min(
        math.ceil(4 * threads / (sequences * heads)), math.ceil(queries / _MIN_QUERIES_PER_TASK)
    )
    span = TILE_ROWS * math.ceil(queries / (parts * TILE_ROWS))
    tasks = sequences * heads * parts
    key_bytes = 2 * head_dim * q.dtype.itemsize  # with its value
    is_blocked = extras[0] is None and keys * key_bytes > _MAX_UNBLOCKED_BYTES
    key_block = _KEY_BLOCK_BYTES // key_bytes // _PANEL * _PANEL if is_blocked else keys
    scratch_size = (key_block + -key_block % _PANEL) * (2 * head_dim + 2 * TILE_ROWS)
    scratch_size += span * (head_dim + 2 * LANES) * is_blocked
    scratch, out = allocate((threads, scratch_size), torch.float32), allocate(q.shape, q.dtype)
    call = _attention_kernel(
        Rows.from_tensor(scratch, per_thread=1),
        ROW_INDICES,
        *(out, q.contiguous(), k.contiguous(), v.contiguous(), *extras),
        *(heads, parts, span, queries, keys, key_block),
        is_blocked=is_blocked,
        dtype=q.dtype,
        head_dim=head_dim,
        score_scale=head_dim**-0.5 if scale is None else scale,
    )
    run_pass([call], tasks, heads if tasks > 16 * threads * heads else 1, threads)
    return out


@kernel
def _attention_kernel(
    count: Value,
    scratch: Matrix,
    tasks: Matrix,
    out: Value,
    q: Value,
    k: Value,
    v: Value,
    query_table: Value | None,
    key_table: Value | None,
    padding: Value | None,
    biases: Value | None,
    bias_indices: Value | None,
    heads: Value,
    parts: Value,
    span: Value,
    queries: Value,
    all_keys: Value,
    key_block: Value,
    *,
    is_blocked: bool,
    dtype: torch.dtype,
    head_dim: int,
    score_scale: float,
) -> None:
    head_bytes = head_dim * dtype.itemsize
    row_bytes, padded_keys = heads * head_bytes, (key_block + (_PANEL - 1)) // _PANEL * _PANEL
    key_panels = scratch.address
    value_panel = key_panels + padded_keys * head_bytes
    scores = [value_panel + padded_keys * (head_bytes + 4 * row) for row in range(TILE_ROWS)]
    probabilities = [address + padded_keys * (4 * TILE_ROWS) for address in scores]
    # For each query, between blocks: its maximum score, sum of exponentials and weighted values.
    states, state_bytes = probabilities[-1] + padded_keys * 4, (head_dim + 2 * LANES) * 4
    block_count = (all_keys + key_block - 1) // key_block

    for step in loop(count * block_count):
        task, first_key = tasks.get_address(step // block_count), step % block_count * key_block
        keys = minimum(all_keys - first_key, key_block)
        part, head, sequence = task % parts, task // parts % heads, task // parts // heads

        def get_token(
            table: Value | None, position: Value, length: Value, sequence: Value = sequence
        ) -> Value:
            position = sequence * length + minimum(position, length - 1)
            return position if table is None else load_raw(table + position * 8, INT)

        def get_row_address(operand: int, token: Value, head: Value = head) -> Value:
            address = (q, k, v)[operand] + token * row_bytes
            if padding is not None:
                address = where(token < 0, padding + operand * row_bytes, address)
            return address + head * head_bytes

        def get_key_address(operand: int, position: Value, start: Value = first_key) -> Value:
            return get_row_address(operand, get_token(key_table, start + position, all_keys))

        _pack_keys(
            key_panels,
            partial(get_key_address, 1),
            padded_keys,
            head_bytes,
        )
        _pack_values(
            value_panel,
            partial(get_key_address, 2),
            keys,
            head_dim,
            dtype,
        )
        for top in loop(minimum((part + 1) * span, queries), TILE_ROWS, part * span):
            query_tokens = [get_token(query_table, top + row, queries) for row in range(TILE_ROWS)]
            rows, bias_rows = [get_row_address(0, x) for x in query_tokens], None
            if biases is not None and bias_indices is not None:
                first = (load_raw(bias_indices + sequence * 8, INT) * heads + head) * queries
                bias_positions = (minimum(top + row, queries - 1) for row in range(TILE_ROWS))
                bias_rows = [
                    biases + (first + position) * padded_keys * 4 for position in bias_positions
                ]
            _compute_scores(scores, rows, key_panels, bias_rows, keys, head_dim, dtype, score_scale)
            tile = create_tile(head_dim // LANES)
            if is_blocked:
                addresses = [
                    states + (top - part * span + n) * state_bytes for n in range(TILE_ROWS)
                ]
                row_sums = _resume_softmax(
                    addresses, first_key, tile, probabilities, scores, keys, dtype
                )
            else:
                row_sums = _exponentiate(
                    probabilities, scores, _find_maxima(scores, keys), keys, dtype
                )
            accumulate(tile, probabilities, value_panel, (keys * dtype.itemsize + 3) // 4, dtype)
            if is_blocked:
                for state, sums in zip(addresses, tile, strict=True):
                    for n, weighted in enumerate(sums, 2):
                        store_raw(state + n * VECTOR_BYTES, weighted)
            for target, sums, total in zip(query_tokens, tile, row_sums, strict=True):
                with emit_if(where(first_key + keys < all_keys, -1, target) > -1):
                    address, scale = (
                        out + target * row_bytes + head * head_bytes,
                        broadcast(1) / total,
                    )
                    for n, weighted in enumerate(sums):
                        store(address + n * LANES * dtype.itemsize, weighted * scale, dtype)


def _pack_keys(
    panels: Value, get_row_address: Callable[[Value], Value], padded_keys: Value, head_bytes: int
) -> None:
    """Transpose, sixteen keys and sixteen dwords at a time."""
    halves = [[n // 2 + half + n % 2 * LANES for n in range(LANES)] for half in (0, LANES // 2)]
    for first in loop(padded_keys, LANES):
        target = panels + first // _PANEL * (_PANEL * head_bytes) + first % _PANEL * 4
        addresses = [get_row_address(first + n) for n in range(LANES)]
        for offset in range(0, head_bytes, VECTOR_BYTES):
            dwords = min(LANES, (head_bytes - offset) // 4)
            rows = [load(address + offset, mask=mask_first_lanes(dwords)) for address in addresses]
            for _ in range(4):  # each perfect shuffle rotates the bits of an index by one
                pairs = zip(rows[: LANES // 2], rows[LANES // 2 :], strict=True)
                rows = [shuffle(a, b, lanes) for a, b in pairs for lanes in halves]
            for dword, row in enumerate(rows[:dwords]):
                store_raw(target + (offset + 4 * dword) * _PANEL, row)


def _pack_values(
    panel: Value,
    get_row_address: Callable[[Value], Value],
    keys: Value,
    head_dim: int,
    dtype: torch.dtype,
) -> None:
    """In bfloat16, a dword contains one channel of two keys."""
    per_dword = 4 // dtype.itemsize
    for key in loop(keys, per_dword):
        for channel in range(0, head_dim, LANES):
            pair = [
                load(get_row_address(key + n) + channel * dtype.itemsize, dtype)
                for n in range(per_dword)
            ]
            store_raw(panel + key * (head_dim * dtype.itemsize) + channel * 4, pack_dwords(pair))


def _compute_scores(
    scores: list[Value],
    rows: list[Value],
    panels: Value,
    biases: list[Value] | None,
    keys: Value,
    head_dim: int,
    dtype: torch.dtype,
    scale: float,
) -> None:
    """Scores are multiplied by log2(e), for `exp2`."""
    for first in loop(keys, _PANEL):
        tile, head_bytes = create_tile(_PANEL // LANES), head_dim * dtype.itemsize
        accumulate(tile, rows, panels + first * head_bytes, head_bytes // 4, dtype)
        for row, sums in enumerate(tile):
            for n, total in enumerate(sums):
                offset = (first + n * LANES) * 4
                bias = 0 if biases is None else load(biases[row] + offset)
                store_raw(scores[row] + offset, multiply_add(total, LOG2_E * scale, bias))
    last = (keys - 1) // LANES * LANES
    for address in scores:
        store_raw(
            address + last * 4,
            where(mask_first_lanes(keys - last), load(address + last * 4), MASK_VALUE),
        )


def _find_maxima(scores: list[Value], keys: Value) -> list[Value]:
    lane_maxima = [Variable(broadcast(MASK_VALUE)) for _ in scores]
    for first in loop(keys, LANES):
        for address, lane_max in zip(scores, lane_maxima, strict=True):
            lane_max.set(maximum(load(address + first * 4), lane_max))
    return [reduce_lanes(maximum, lane_max) for lane_max in lane_maxima]


def _resume_softmax(
    states: list[Value],
    first_key: Value,
    tile: list[list[Variable]],
    probabilities: list[Value],
    scores: list[Value],
    keys: Value,
    dtype: torch.dtype,
) -> list[Value]:
    """`_exponentiate` for a block. `tile` receives the earlier blocks' sums, rescaled to match."""

    def load_state(state: Value, index: int, initial: float) -> Value:
        return where(first_key > 0, load(state + index * VECTOR_BYTES), broadcast(initial))

    old_maxima = [load_state(state, 0, MASK_VALUE) for state in states]
    maxima = list(map(maximum, _find_maxima(scores, keys), old_maxima))
    row_sums = _exponentiate(probabilities, scores, maxima, keys, dtype)
    for row, state in enumerate(states):
        factor = exp2(old_maxima[row] - maxima[row])
        row_sums[row] = multiply_add(load_state(state, 1, 0), factor, row_sums[row])
        store_raw(state, maxima[row])
        store_raw(state + VECTOR_BYTES, row_sums[row])
        for n, weighted in enumerate(tile[row], 2):
            weighted.set(load_state(state, n, 0) * factor)
    return row_sums


def _exponentiate(
    probabilities: list[Value],
    scores: list[Value],
    row_maxima: list[Value],
    keys: Value,
    dtype: torch.dtype,
) -> list[Value]:
    """Softmax without its division. Returns the divisors."""
    row_sums = [Variable(broadcast(0)) for _ in scores]
    for first in loop(keys, LANES):
        for source, target, row_max, total in zip(
            scores, probabilities, row_maxima, row_sums, strict=True
        ):
            probability = exp2(
                load(source + first * 4) - row_max, low_precision=dtype != torch.float32
            )
            total.set(total + probability)
            store(target + first * dtype.itemsize, probability, dtype)
    return [reduce_lanes(add, total) for total in row_sums]
