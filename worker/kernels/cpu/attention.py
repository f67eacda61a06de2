"""PagedAttention, with the online softmax of FlashAttention.

A task takes one KV head and a tile of tokens. The tile has a row for each of its tokens and each query head that
shares the KV head, so all rows share each load of keys and values. Scores are kept multiplied by log2(e).
"""

from typing import NamedTuple

import numpy as np

from worker.kernels.cpu.compiler import compiled, inlined
from worker.kernels.cpu.kv_cache import (
    PAGE_SIZE,
    Paging,
    has_scales,
    page_keys,
    page_values,
    paged_panel,
    qkv_head,
    scales_of,
    values_offset,
)
from worker.kernels.cpu.llvm import LANES
from worker.kernels.cpu.maths import (
    LOG2_E,
    exp2,
    load_some,
    magnitude,
    max_of_lanes,
    maximum,
    store_some,
    sum_of_lanes,
    tanh,
)
from worker.kernels.cpu.matmul import Rows, multiply, multiply_paged
from worker.kernels.cpu.vector import (
    Pointer,
    fma,
    if_less,
    lane_numbers,
    load,
    prefetch,
    scratch,
    scratch_like,
    splat,
    store,
    transpose,
)

# The softmax is taken a block of keys at a time. Blocks start at fixed positions, and a masked
# one changes nothing, so the sums do not depend on how a prompt was cut into chunks.
BLOCK_KEYS = 8 * PAGE_SIZE
TILE_QUERIES = 48  # a tile has about this many rows


class AttendArgs(NamedTuple):
    qkv: Rows
    paging: Paging
    out: Pointer
    num_tokens: int
    value_size: int
    last_visible: Pointer
    scale: float
    window: int
    is_chunked: int
    softcap: float
    slopes: Pointer
    has_slopes: int
    sinks: Pointer
    has_sinks: int


def attend(arguments: Pointer, task: int) -> None:
    """Attend from the tile that starts at this task's token, if one does.

    There is a task for each KV head and token. A tile starts at each multiple of its size and at each new sequence.
    """
    op: AttendArgs = arguments[0]
    paging = op.paging
    sequences = paging.sequence_indices
    kv_head, token = divmod(task, op.num_tokens)
    tile_tokens = max(1, TILE_QUERIES * paging.num_kv_heads // paging.num_query_heads)
    if token % tile_tokens and sequences[token - 1] == sequences[token]:
        return
    end = token + 1
    while end < op.num_tokens and end % tile_tokens and sequences[end] == sequences[token]:
        end += 1
    _attend_tile(op, kv_head, token, end - token)


@compiled
def _attend_tile(op: AttendArgs, kv_head: int, token: int, num_tokens: int) -> None:
    """Attend from `num_tokens` tokens of one sequence, of which `token` is the first."""
    paging = op.paging
    group_size = paging.num_query_heads // paging.num_kv_heads
    num_rows = num_tokens * group_size
    size = paging.head_size
    padded = paging.padded_size

    queries = Rows(scratch(num_rows * padded), padded)
    sums = Rows(scratch(num_rows * padded), padded)  # of the values, by their weights
    scores = Rows(scratch(num_rows * BLOCK_KEYS), BLOCK_KEYS)
    # These hold a vector for each row.
    maxima = scratch(num_rows * LANES)  # the highest score so far
    log_decays = scratch(num_rows * LANES)  # the maximum before this block, less the one after it
    totals = scratch(num_rows * LANES)  # of the weights

    for row in range(num_rows):
        head = kv_head * group_size + row % group_size
        query = qkv_head(op.qkv, paging, token + row // group_size, head)
        for k in range(0, size, LANES):
            store(queries.first + row * padded + k, load_some(query + k, size - k) * (op.scale * LOG2_E))
            store(sums.first + row * padded + k, splat(0.0))
        # A sink is the first score, with a weight of 1. Any other start is finite: a window may hide a whole block.
        store(maxima + row * LANES, splat(op.sinks[head] * LOG2_E if op.has_sinks else -1e30))
        store(totals + row * LANES, splat(1 / LANES if op.has_sinks else 0.0))

    first_position = paging.positions[token]
    length = op.last_visible[token + num_tokens - 1] + 1
    next_tile_token = min(token + num_tokens, op.num_tokens - 1)
    window_start = max(0, first_position + 1 - _reach(op, first_position)) if op.window else 0
    for start in range(window_start // BLOCK_KEYS * BLOCK_KEYS, length, BLOCK_KEYS):
        num_keys = min(BLOCK_KEYS, length - start)

        _score_block(op, kv_head, token, start, num_keys, queries, num_rows, scores)

        # The scores become weights in two loops, so that neither waits for a row's last result.
        for row in range(num_rows):
            head = kv_head * group_size + row % group_size
            row_scores = scores.first + row * BLOCK_KEYS
            _modify_scores(op, row_scores, num_keys, first_position + row // group_size, start, head)
            num_visible = op.last_visible[token + row // group_size] + 1 - start
            _update_maximum(row_scores, num_keys, num_visible, maxima + row * LANES, log_decays + row * LANES)
        for row in range(num_rows):
            at = row * LANES
            row_sums = sums.first + row * padded
            row_scores = scores.first + row * BLOCK_KEYS
            _to_weights(row_scores, num_keys, padded, maxima + at, log_decays + at, totals + at, row_sums)

        _apply_value_scales(paging, kv_head, token, start, num_keys, scores, num_rows)

        # sums += weights @ values, while the keys of the next block, or else of the next tile, are prefetched.
        has_next_block = start + BLOCK_KEYS < length
        next_token = token if has_next_block else next_tile_token
        next_start = start + BLOCK_KEYS if has_next_block else 0
        for k in range(0, op.value_size, LANES):
            block_values = paged_panel(paging, token, start, kv_head, values_offset(paging) + k * PAGE_SIZE)
            next_keys = paged_panel(paging, next_token, next_start, kv_head, k * PAGE_SIZE)
            # Only `num_keys` deep: what lies past the end is stale, and could be NaN.
            multiply_paged(scores, num_rows, block_values, num_keys, Rows(sums.first + k, padded), True, next_keys)

    for row in range(num_rows):
        out_head = (token + row // group_size) * paging.num_query_heads + kv_head * group_size + row % group_size
        total = sum_of_lanes(load(totals + row * LANES))
        out = op.out + out_head * op.value_size
        for k in range(0, op.value_size, LANES):
            store_some(out + k, load(sums.first + row * padded + k) / total, op.value_size - k)


@inlined
def _score_block(
    op: AttendArgs, kv_head: int, token: int, start: int, num_keys: int, queries: Rows, num_rows: int, scores: Rows
) -> None:
    """Compute `queries @ keys` a page at a time, while that page's values, or the next latents, are prefetched."""
    paging = op.paging
    latent_keys = scratch_like(paging.cache, paging.padded_size * PAGE_SIZE)
    for at in range(0, num_keys, PAGE_SIZE):
        keys = page_keys(paging, token, start + at, kv_head)
        upcoming = page_values(paging, token, start + at, kv_head)
        key_scales = scales_of(paging, keys)
        if has_scales(paging):
            prefetch(key_scales)
            prefetch(scales_of(paging, upcoming))
        if paging.is_latent:
            for k in range(0, paging.padded_size * PAGE_SIZE, LANES * PAGE_SIZE):
                transpose(keys + k, latent_keys + k)
            keys = latent_keys
            upcoming = page_keys(paging, token, start + at + PAGE_SIZE, kv_head)
        multiply(queries, num_rows, keys, paging.head_size, Rows(scores.first + at, BLOCK_KEYS), False, upcoming)
        if has_scales(paging):
            _scale_columns(scores, num_rows, at, key_scales)


@inlined
def _apply_value_scales(
    paging: Paging, kv_head: int, token: int, start: int, num_keys: int, weights: Rows, num_rows: int
) -> None:
    if has_scales(paging):
        for at in range(0, num_keys, PAGE_SIZE):
            _scale_columns(weights, num_rows, at, scales_of(paging, page_values(paging, token, start + at, kv_head)))


@inlined
def _scale_columns(scores: Rows, num_rows: int, first_column: int, scales: Pointer) -> None:
    """Multiply one page's scores or weights by the scales of its keys or values."""
    factors = load(scales)
    for row in range(num_rows):
        at = scores.first + row * scores.stride + first_column
        store(at, load(at) * factors)


@inlined
def _reach(op: AttendArgs, position: int) -> int:
    """Return how many positions the window of a query holds, its own included."""
    return position % op.window + 1 if op.is_chunked else op.window


@inlined
def _modify_scores(op: AttendArgs, scores: Pointer, num_keys: int, position: int, start: int, head: int) -> None:
    """Apply softcap, ALiBi and the window to the scores of the query at `position`, for the keys from `start`."""
    if not (op.window or op.softcap or op.has_slopes):
        return
    for at in range(0, num_keys, LANES):
        score = load(scores + at)
        distance = (position - start - at) - lane_numbers()
        if op.softcap:
            score = tanh(score / (op.softcap * LOG2_E)) * (op.softcap * LOG2_E)
        if op.has_slopes:
            score = score - magnitude(distance) * (op.slopes[head] * LOG2_E)
        if op.window:
            score = if_less(distance, _reach(op, position), score, -np.inf)
        store(scores + at, score)


@inlined
def _update_maximum(scores: Pointer, num_keys: int, num_visible: int, row_max: Pointer, log_decay: Pointer) -> None:
    """Apply the causal mask to one query's scores, and raise its running maximum to the highest of them.

    `log_decay` gets the old maximum less the new.
    """
    for at in range(max(0, num_visible) // LANES * LANES, num_keys, LANES):
        store(scores + at, if_less(lane_numbers(), num_visible - at, load(scores + at), -np.inf))
    highest = load(row_max)
    for at in range(0, num_keys, LANES):
        highest = maximum(highest, load(scores + at))
    highest = max_of_lanes(highest)
    store(log_decay, load(row_max) - highest)
    store(row_max, highest)


@inlined
def _to_weights(
    scores: Pointer, num_keys: int, size: int, row_max: Pointer, log_decay: Pointer, total: Pointer, sums: Pointer
) -> None:
    """Turn one query's scores into weights relative to its new maximum, and rescale its total and sums to match."""
    highest = load(row_max)
    decay = exp2(load(log_decay))
    added = splat(0.0)
    for at in range(0, num_keys, LANES):
        weights = exp2(load(scores + at) - highest)
        store(scores + at, weights)
        added = added + weights
    store(total, fma(load(total), decay, added))
    for k in range(0, size, LANES):
        store(sums + k, load(sums + k) * decay)
