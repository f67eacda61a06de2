"""Attention over a paged KV cache, whose pages are `[positions, key and value, KV heads, size]`."""

import math
from collections.abc import Iterator

import torch
from torch import Tensor
from torch.nn import functional

from worker.kernels.batch import ForwardBatch
from worker.kernels.operands import AttentionConfig


def rotate_and_cache(
    qkv: Tensor, heads: AttentionConfig, rotary: Tensor | None, batch: ForwardBatch, cache: Tensor
) -> None:
    by_head = qkv.unflatten(1, (-1, heads.size))
    if rotary is not None:
        rotary_dim = 2 * rotary.shape[2]
        rotated = by_head[:, : heads.num_query_heads + heads.num_kv_heads, heads.size - rotary_dim :]
        cos, sin = rotary.chunk(2, dim=1)
        low, high = rotated.chunk(2, dim=2)
        rotated.copy_(torch.cat([low * cos - high * sin, high * cos + low * sin], dim=2))

    keys_and_values = by_head[:, heads.num_query_heads :]
    if keys_and_values.numel():
        page_size = cache.shape[1]
        pages = batch.page_table[batch.sequence_indices, batch.positions // page_size]
        cache[pages, batch.positions % page_size] = keys_and_values.unflatten(1, (-1, heads.num_kv_heads))


def attend(qkv: Tensor, heads: AttentionConfig, batch: ForwardBatch, cache: Tensor, out: Tensor) -> None:
    queries = qkv.unflatten(1, (-1, heads.size))[:, : heads.num_query_heads]
    first_row = 0
    for sequences in _attention_groups(batch):
        chunks = batch.chunks[sequences]
        rows = slice(first_row, first_row + len(chunks) * len(chunks[0].tokens))
        key_positions = torch.arange(max(chunk.end for chunk in chunks), device=qkv.device)
        cached = _read_cache(cache, batch, sequences, key_positions)
        keys = cached[0]
        values = cached[-1, ..., : heads.value_size]

        query_positions = batch.positions[rows].view(len(chunks), 1, -1, 1)
        distance = query_positions - key_positions
        visible = key_positions <= batch.last_visible[rows].view(len(chunks), 1, -1, 1)
        if heads.window:
            visible &= distance < (query_positions % heads.window + 1 if heads.is_chunked else heads.window)

        group_queries = queries[rows].unflatten(0, (len(chunks), -1)).transpose(1, 2)
        attended = _attention(group_queries, keys, values, heads, distance, visible)
        out[rows] = attended.transpose(1, 2).flatten(2).flatten(0, 1)
        first_row = rows.stop


def _attention_groups(batch: ForwardBatch) -> Iterator[slice]:
    """Yield the sequences that are computed together: all decodes, padded to the longest, then each prefill alone."""
    if batch.num_decodes:
        yield slice(0, batch.num_decodes)
    for index in range(batch.num_decodes, len(batch.chunks)):
        yield slice(index, index + 1)


def _read_cache(cache: Tensor, batch: ForwardBatch, sequences: slice, key_positions: Tensor) -> Tensor:
    """Copy keys and values from their pages, as `[key and value, sequences, KV heads, positions, size]`."""
    length = len(key_positions)
    pages = batch.page_table[sequences, : math.ceil(length / cache.shape[1])]
    context = cache[pages].flatten(1, 2)[:, :length]
    is_stale = key_positions >= batch.lengths[sequences, None]  # and so perhaps NaN
    context.masked_fill_(is_stale[..., None, None, None], 0)
    return context.permute(2, 0, 3, 1, 4)


def _attention(
    queries: Tensor, keys: Tensor, values: Tensor, heads: AttentionConfig, distance: Tensor, visible: Tensor
) -> Tensor:
    """Compute masked attention.

    Queries, keys and values are `[sequences, heads, tokens, size]`. `distance`, from a key's position to a query's,
    and `visible` are `[sequences, 1, queries, keys]`.
    """
    bias = queries.new_zeros(()) if heads.slopes is None else -heads.slopes[:, None, None] * distance.abs()
    mask = torch.where(visible, bias, -torch.inf).to(queries.dtype)
    # torch's fused attention takes no mask together with grouped queries.
    keys = keys.repeat_interleave(heads.group_size, dim=1)
    values = values.repeat_interleave(heads.group_size, dim=1)
    if not heads.softcap and heads.sinks is None:
        return functional.scaled_dot_product_attention(queries, keys, values, mask, scale=heads.scale)

    scores = (queries @ keys.mT).float() * heads.scale
    if heads.softcap:
        scores = heads.softcap * torch.tanh(scores / heads.softcap)
    scores = scores + mask
    log_total = scores.logsumexp(dim=3, keepdim=True)
    if heads.sinks is not None:
        log_total = log_total.logaddexp(heads.sinks[:, None, None])
    return (scores - log_total).exp().to(values.dtype) @ values
