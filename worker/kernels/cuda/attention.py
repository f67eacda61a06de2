"""PagedAttention in Triton, with the online softmax of FlashAttention.

A program takes one KV head of one sequence, so that the query heads of a group share each load. In a prefill it
takes a tile of tokens. A decode has one token, so a program takes a split of the keys instead, and a second kernel
merges the splits, as in Flash-Decoding. Latent attention has one long head, so a program takes only some of its
query heads.
"""

import math

import torch
import triton
import triton.language as tl
from torch import Tensor

from worker.kernels.batch import ForwardBatch
from worker.kernels.cuda.fp8 import as_bytes, from_fp8
from worker.kernels.operands import AttentionConfig

PAGE_SIZE = 32
MAX_SPLITS = 32
WANTED_PROGRAMS = 512  # a few for each of a large GPU's processors
MIN_TILE = 16  # of `tl.dot`
MAX_TILE = 64
KEY_TILE_BYTES = 2**14  # to fit in any GPU's shared memory
LOG2_E = tl.constexpr(1 / math.log(2))


def attend(qkv: Tensor, heads: AttentionConfig, batch: ForwardBatch, cache: Tensor, out: Tensor) -> None:
    padded_size = _tile(heads.value_size)
    tile_keys = max(MIN_TILE, min(MAX_TILE, KEY_TILE_BYTES // (padded_size * qkv.itemsize)))
    tile_heads = heads.group_size
    if heads.latent_size:
        tile_heads = max(count for count in range(1, MIN_TILE + 1) if heads.group_size % count == 0)
    num_head_tiles = heads.num_query_heads // tile_heads
    min_tile_rows = _tile(tile_heads)
    cache, exponent_bits = as_bytes(cache)

    def launch(sequences: range, num_parts: int, tile_rows: int, out: Tensor, log_totals: Tensor | None) -> None:
        _attend[num_parts, len(sequences), num_head_tiles](
            qkv=qkv,
            cache=cache,
            page_table=batch.page_table,
            query_starts=batch.query_starts,
            lengths=batch.lengths,
            last_visible=batch.last_visible,
            slopes=heads.slopes,
            sinks=heads.sinks,
            out=out,
            log_totals=log_totals,
            first_sequence=sequences.start,
            table_stride=batch.page_table.stride(0),
            qkv_stride=qkv.stride(0),
            scale=heads.scale,
            window=heads.window,
            is_chunked=heads.is_chunked,
            softcap=heads.softcap,
            num_kv_heads=heads.num_kv_heads,
            group_size=heads.group_size,
            size=heads.size,
            latent_size=heads.latent_size,
            page_size=cache.shape[1],
            exponent_bits=exponent_bits,
            tile_heads=tile_heads,
            tile_rows=tile_rows,
            tile_keys=tile_keys,
            padded_size=padded_size,
            padded_tail=_tile(heads.size - heads.value_size),
            num_stages=2,
        )

    decodes = range(batch.num_decodes)
    if decodes:
        # The splits do not depend on the lengths, which a CUDA graph would fix.
        num_splits = min(MAX_SPLITS, triton.cdiv(WANTED_PROGRAMS, len(decodes) * num_head_tiles))
        num_queries = len(decodes) * heads.num_query_heads
        partials = qkv.new_empty(num_queries, num_splits, heads.value_size, dtype=torch.float32)
        log_totals = partials.new_empty(num_queries, num_splits)
        launch(decodes, num_splits, min_tile_rows, partials, log_totals)
        _merge[(num_queries,)](partials, log_totals, out, num_splits, heads.value_size, padded_size, MAX_SPLITS)

    prefills = range(batch.num_decodes, len(batch.chunks))
    if prefills:
        tile_rows = max(min_tile_rows, min(MAX_TILE, 2 * tile_keys))
        num_tiles = triton.cdiv(batch.max_query_length, tile_rows // tile_heads)
        launch(prefills, num_tiles, tile_rows, out, None)


def _tile(size: int) -> int:
    return int(max(MIN_TILE, triton.next_power_of_2(size)))


# Triton would compile anew for some values of an integer, in the middle of serving.
@triton.jit(do_not_specialize=["first_sequence", "table_stride"])
def _attend(
    qkv: tl.tensor,
    cache: tl.tensor,
    page_table: tl.tensor,
    query_starts: tl.tensor,
    lengths: tl.tensor,
    last_visible: tl.tensor,
    slopes: tl.tensor,
    sinks: tl.tensor,
    out: tl.tensor,
    log_totals: tl.tensor,  # gets the log2 of each split's total weight; None in a prefill
    first_sequence: tl.tensor,
    table_stride: tl.tensor,
    qkv_stride: tl.constexpr,
    scale: tl.constexpr,
    window: tl.constexpr,
    is_chunked: tl.constexpr,
    softcap: tl.constexpr,
    num_kv_heads: tl.constexpr,
    group_size: tl.constexpr,
    size: tl.constexpr,
    latent_size: tl.constexpr,
    page_size: tl.constexpr,
    exponent_bits: tl.constexpr,
    tile_heads: tl.constexpr,
    tile_rows: tl.constexpr,
    tile_keys: tl.constexpr,
    padded_size: tl.constexpr,
    padded_tail: tl.constexpr,  # of the part of a latent key that is not in its value
) -> None:
    """Compute one part of a sequence's attention: a tile of a prefill's tokens, or a split of a decode's keys."""
    part = tl.program_id(0)
    num_parts = tl.num_programs(0)
    sequence = first_sequence + tl.program_id(1)
    first_head = tl.program_id(2) * tile_heads
    kv_head = first_head // group_size
    first_token = tl.load(query_starts + sequence)
    num_tokens = tl.load(query_starts + sequence + 1) - first_token
    tile_start = part * (tile_rows // tile_heads if log_totals is None else 0)
    if tile_start >= num_tokens:
        return
    first_position = tl.load(lengths + sequence) - num_tokens + tile_start

    value_size: tl.constexpr = latent_size if latent_size > 0 else size
    position_stride: tl.constexpr = (1 if latent_size > 0 else 2) * num_kv_heads * size

    # The tile has a row for each of its tokens and each of its query heads.
    row = tl.arange(0, tile_rows)
    dim = tl.arange(0, padded_size)[None, :]
    tail = value_size + tl.arange(0, padded_tail)[None, :]
    token = (first_token + tile_start + row // tile_heads).to(tl.int64)
    head = first_head + row % tile_heads
    row_mask = (row < tile_rows // tile_heads * tile_heads) & (tile_start + row // tile_heads < num_tokens)
    query_mask = row_mask[:, None] & (dim < value_size)
    query_rows = qkv + (token * qkv_stride + head * size)[:, None]
    queries = tl.load(query_rows + dim, query_mask, 0.0)
    if latent_size > 0:
        query_tails = tl.load(query_rows + tail, row_mask[:, None] & (tail < size), 0.0)
    query_position = (first_position + row // tile_heads)[:, None]
    last_key = tl.load(last_visible + token, row_mask, 0)

    # The positions whose keys this program reads.
    if is_chunked:
        begin = first_position // window * window
    else:
        begin = tl.maximum(0, first_position - window + 1) if window > 0 else 0
    end = tl.max(last_key) + 1
    if log_totals is not None:
        split_keys = tl.cdiv(end - begin, num_parts * tile_keys) * tile_keys
        begin += part * split_keys
        end = tl.minimum(end, begin + split_keys)

    row_max = tl.full([tile_rows], -1e30, tl.float32)
    total = tl.zeros([tile_rows], tl.float32)
    if sinks is not None:  # a sink is the first score, with a weight of 1, in just one of a decode's splits
        has_sink = tl.full([tile_rows], part if log_totals is not None else 0, tl.int32) == 0
        row_max = tl.where(has_sink, tl.load(sinks + head) * LOG2_E, row_max)
        total = tl.where(has_sink, 1.0, total)
    sums = tl.zeros([tile_rows, padded_size], tl.float32)
    for start in range(begin, end, tile_keys):
        position = start + tl.arange(0, tile_keys)
        page = tl.load(page_table + sequence * table_stride + position // page_size, position < end, 0).to(tl.int64)
        slot = cache + ((page * page_size + position % page_size) * position_stride + kv_head * size)[:, None]
        is_cached = (position < end)[:, None]  # the rest is stale, and could be NaN
        keys = _load_cached(slot + dim, is_cached & (dim < value_size), exponent_bits, queries.dtype)
        scores = tl.dot(queries, tl.trans(keys), input_precision="ieee")
        if latent_size > 0:
            key_tails = _load_cached(slot + tail, is_cached & (tail < size), exponent_bits, queries.dtype)
            scores = tl.dot(query_tails, tl.trans(key_tails), scores, input_precision="ieee")
            values = keys
        else:
            value_slot = slot + num_kv_heads * size
            values = _load_cached(value_slot + dim, is_cached & (dim < size), exponent_bits, queries.dtype)

        scores = _modify_scores(
            scores * scale, query_position, position[None, :], slopes, head, window, is_chunked, softcap
        )
        scores = tl.where((position[None, :] <= last_key[:, None]) & (position < end)[None, :], scores, -float("inf"))

        new_max = tl.maximum(row_max, tl.max(scores, 1))
        weights = tl.exp2(scores - new_max[:, None])
        decay = tl.exp2(row_max - new_max)
        sums = tl.dot(weights.to(values.dtype), values, sums * decay[:, None], input_precision="ieee")
        total = total * decay + tl.sum(weights, 1)
        row_max = new_max

    total = tl.where(total == 0, 1.0, total)  # a split with no keys, whose maximum then gives it no weight
    out_row = token * num_kv_heads * group_size + head
    if log_totals is not None:
        out_row = out_row * num_parts + part
        tl.store(log_totals + out_row, row_max + tl.log2(total), row_mask)
    tl.store(out + out_row[:, None] * value_size + dim, sums / total[:, None], query_mask)


@triton.jit
def _modify_scores(
    scores: tl.tensor,
    query_position: tl.tensor,
    key_position: tl.tensor,
    slopes: tl.tensor,
    head: tl.tensor,
    window: tl.constexpr,
    is_chunked: tl.constexpr,
    softcap: tl.constexpr,
) -> tl.tensor:
    """Apply softcap, ALiBi and the window. The result is multiplied by log2(e)."""
    distance = query_position - key_position
    if softcap > 0:  # tanh u is 2 sigmoid(2u) - 1
        scores = softcap * (2 * tl.sigmoid(scores * (2 / softcap)) - 1)
    if slopes is not None:
        scores -= tl.load(slopes + head)[:, None] * tl.abs(distance)
    if is_chunked:
        scores = tl.where(distance <= query_position % window, scores, -float("inf"))
    elif window > 0:
        scores = tl.where(distance < window, scores, -float("inf"))
    return scores * LOG2_E


@triton.jit
def _load_cached(pointers: tl.tensor, mask: tl.tensor, exponent_bits: tl.constexpr, dtype: tl.constexpr) -> tl.tensor:
    numbers = tl.load(pointers, mask, 0)
    if exponent_bits:
        numbers = from_fp8(numbers, exponent_bits).to(dtype)
    return numbers


@triton.jit(do_not_specialize=["num_splits"])
def _merge(
    partials: tl.tensor,
    log_totals: tl.tensor,
    out: tl.tensor,
    num_splits: tl.tensor,
    size: tl.constexpr,
    padded_size: tl.constexpr,
    max_splits: tl.constexpr,
) -> None:
    """Average the splits' results for one query, each by its total weight."""
    query = tl.program_id(0)
    split = tl.arange(0, max_splits)
    dim = tl.arange(0, padded_size)
    index = query * num_splits + split
    split_mask = split < num_splits
    log_total = tl.load(log_totals + index, split_mask, -float("inf"))
    weights = tl.exp2(log_total - tl.max(log_total))
    values = tl.load(partials + index[:, None] * size + dim[None, :], split_mask[:, None] & (dim < size)[None, :], 0.0)
    tl.store(out + query * size + dim, tl.sum(values * weights[:, None], 0) / tl.sum(weights), dim < size)
