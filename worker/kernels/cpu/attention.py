"""Paged attention.

For each KV head, a page holds its keys as one panel, `[size][16 positions]`, and then its values as panels of
`[16 positions][16 of size]`. So both of attention's products are the matrix product of the linear layers.
"""

from typing import NamedTuple

import numpy as np

from worker.kernels.cpu.compiler import compiled, inlined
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
from worker.kernels.cpu.matmul import Paged, Rows, multiply, multiply_paged
from worker.kernels.cpu.vector import Pointer, fma, if_less, lane_numbers, load, scratch, splat, store

PAGE_SIZE = LANES
# The softmax is taken online, a span of positions at a time. Spans start at fixed positions, and a masked
# one changes nothing, so the sums do not depend on how a prompt was cut into chunks.
SPAN = 8 * PAGE_SIZE
TILE_QUERIES = 48  # about this many share each load of keys and values


class Paging(NamedTuple):
    """Where each token of the batch finds its sequence's keys and values."""

    positions: Pointer
    owners: Pointer
    page_table: Pointer
    table_width: int
    cache: Pointer
    num_query_heads: int
    num_kv_heads: int
    head_size: int
    padded_size: int  # the head size, rounded up to whole vectors


@inlined
def _pages(paging: Paging, token: int, position: int, kv_head: int, offset: int) -> Paged:
    """The pages of `token`'s sequence from `position` on, `offset` numbers into a head's part of each."""
    head_stride = 2 * paging.padded_size * PAGE_SIZE
    pages = paging.page_table + paging.owners[token] * paging.table_width + position // PAGE_SIZE
    return Paged(paging.cache + kv_head * head_stride + offset, pages, paging.num_kv_heads * head_stride)


@inlined
def _keys(paging: Paging, token: int, position: int, kv_head: int) -> Pointer:
    first, pages, page_stride = _pages(paging, token, position, kv_head, 0)
    return first + pages[0] * page_stride


@inlined
def _values(paging: Paging, token: int, position: int, kv_head: int) -> Pointer:
    return _keys(paging, token, position, kv_head) + paging.padded_size * PAGE_SIZE


@inlined
def _head(qkv: Pointer, paging: Paging, token: int, head: int) -> Pointer:
    """Heads are counted through the queries, then the keys, then the values."""
    return qkv + (token * (paging.num_query_heads + 2 * paging.num_kv_heads) + head) * paging.head_size


class CacheArgs(NamedTuple):
    qkv: Pointer
    paging: Paging
    rotary: Pointer
    rotates: int


def rotate_and_cache(arguments: Pointer, token: int) -> None:
    op: CacheArgs = arguments[0]
    paging = op.paging
    position = paging.positions[token]
    if op.rotates:
        half = paging.head_size // 2
        angles = op.rotary + token * paging.head_size
        for head in range(paging.num_query_heads + paging.num_kv_heads):
            x = _head(op.qkv, paging, token, head)
            for k in range(0, half, LANES):
                cos, sin = load_some(angles + k, half - k), load_some(angles + half + k, half - k)
                low, high = load_some(x + k, half - k), load_some(x + half + k, half - k)
                store_some(x + k, low * cos - high * sin, half - k)
                store_some(x + half + k, high * cos + low * sin, half - k)

    slot = position % PAGE_SIZE
    for kv_head in range(paging.num_kv_heads):
        key = _head(op.qkv, paging, token, paging.num_query_heads + kv_head)
        value = key + paging.num_kv_heads * paging.head_size
        keys, values = _keys(paging, token, position, kv_head), _values(paging, token, position, kv_head)
        for k in range(paging.head_size):
            keys[k * PAGE_SIZE + slot] = key[k]
        for k in range(0, paging.head_size, LANES):
            store(values + k * PAGE_SIZE + slot * LANES, load_some(value + k, paging.head_size - k))


class AttendArgs(NamedTuple):
    qkv: Pointer
    paging: Paging
    out: Pointer
    num_tokens: int
    reaches: Pointer
    scale: float
    window: int
    softcap: float
    slopes: Pointer
    has_slopes: int


def attend(arguments: Pointer, task: int) -> None:
    """A task is one KV head by one tile of tokens. It is numbered by the tile's first token."""
    op: AttendArgs = arguments[0]
    paging = op.paging
    kv_head, token = divmod(task, op.num_tokens)
    tile_tokens = max(1, TILE_QUERIES * paging.num_kv_heads // paging.num_query_heads)
    if token % tile_tokens and paging.owners[token - 1] == paging.owners[token]:
        return
    end = token + 1
    while end < op.num_tokens and end % tile_tokens and paging.owners[end] == paging.owners[token]:
        end += 1
    _attend_tile(op, kv_head, token, end - token)


@compiled
def _attend_tile(op: AttendArgs, kv_head: int, token: int, num_tokens: int) -> None:
    paging = op.paging
    group = paging.num_query_heads // paging.num_kv_heads
    num_rows, size, padded = num_tokens * group, paging.head_size, paging.padded_size
    queries, sums = Rows(scratch(num_rows * padded), padded), Rows(scratch(num_rows * padded), padded)
    scores = Rows(scratch(num_rows * SPAN), SPAN)
    peaks, falls, totals = scratch(num_rows * LANES), scratch(num_rows * LANES), scratch(num_rows * LANES)

    for row in range(num_rows):
        query = _head(op.qkv, paging, token + row // group, kv_head * group + row % group)
        for k in range(0, size, LANES):
            store(queries.first + row * padded + k, load_some(query + k, size - k) * (op.scale * LOG2_E))
            store(sums.first + row * padded + k, splat(0.0))
        store(peaks + row * LANES, splat(-1e30))  # finite, since a window may hide a whole span
        store(totals + row * LANES, splat(0.0))

    first_position = paging.positions[token]
    length, following = op.reaches[token + num_tokens - 1] + 1, min(token + num_tokens, op.num_tokens - 1)
    hidden = max(0, first_position + 1 - op.window) if op.window else 0
    for start in range(hidden // SPAN * SPAN, length, SPAN):
        width = min(SPAN, length - start)
        for at in range(0, width, PAGE_SIZE):
            keys = _keys(paging, token, start + at, kv_head)
            values = _values(paging, token, start + at, kv_head)
            multiply(queries, num_rows, keys, size, Rows(scores.first + at, SPAN), False, values)
        for row in range(num_rows):
            own_place, head = first_position + row // group - start, kv_head * group + row % group
            _bend(op, scores.first + row * SPAN, width, own_place, head)
            num_visible = op.reaches[token + row // group] + 1 - start
            _find_peak(scores.first + row * SPAN, width, num_visible, peaks + row * LANES, falls + row * LANES)
        for row in range(num_rows):  # a loop of its own, so that neither waits for a row's last result
            state = peaks + row * LANES, falls + row * LANES, totals + row * LANES, sums.first + row * padded
            _soften(scores.first + row * SPAN, width, padded, *state)
        # Next come the keys of the following span, or those that the following task starts with.
        next_token, next_start = (token, start + SPAN) if start + SPAN < length else (following, 0)
        for k in range(0, size, LANES):
            values_at = _pages(paging, token, start, kv_head, (padded + k) * PAGE_SIZE)
            next_keys = _pages(paging, next_token, next_start, kv_head, k * PAGE_SIZE)
            # Only `width` deep: what lies past the end is stale, and could be NaN.
            multiply_paged(scores, num_rows, values_at, width, Rows(sums.first + k, padded), True, next_keys)

    for row in range(num_rows):
        head = (token + row // group) * paging.num_query_heads + kv_head * group + row % group
        total = sum_of_lanes(load(totals + row * LANES))
        for k in range(0, size, LANES):
            store_some(op.out + head * size + k, load(sums.first + row * padded + k) / total, size - k)


@inlined
def _bend(op: AttendArgs, scores: Pointer, width: int, own_place: int, head: int) -> None:
    """Softcap, ALiBi and window, on one query's scores. Those are already multiplied by log2(e)."""
    if not (op.window or op.softcap or op.has_slopes):
        return
    for at in range(0, width, LANES):
        score, distance = load(scores + at), (own_place - at) - lane_numbers()
        if op.softcap:
            score = tanh(score / (op.softcap * LOG2_E)) * (op.softcap * LOG2_E)
        if op.has_slopes:
            score = score - magnitude(distance) * (op.slopes[head] * LOG2_E)
        store(scores + at, if_less(distance, op.window, score, -np.inf) if op.window else score)


@inlined
def _find_peak(scores: Pointer, width: int, num_visible: int, peak: Pointer, fall: Pointer) -> None:
    """Mask one query's scores and raise its peak to them. `fall` gets the old peak less the new."""
    for at in range(max(0, num_visible) // LANES * LANES, width, LANES):
        store(scores + at, if_less(lane_numbers(), num_visible - at, load(scores + at), -np.inf))
    highest = load(peak)
    for at in range(0, width, LANES):
        highest = maximum(highest, load(scores + at))
    highest = max_of_lanes(highest)
    store(fall, load(peak) - highest)
    store(peak, highest)


@inlined
def _soften(
    scores: Pointer, width: int, size: int, peak: Pointer, fall: Pointer, total: Pointer, sums: Pointer
) -> None:
    """Turn one query's scores into weights below its peak, and scale its sums to that peak."""
    highest, decay, added = load(peak), exp2(load(fall)), splat(0.0)
    for at in range(0, width, LANES):
        weights = exp2(load(scores + at) - highest)
        store(scores + at, weights)
        added = added + weights
    store(total, fma(load(total), decay, added))
    for k in range(0, size, LANES):
        store(sums + k, load(sums + k) * decay)
