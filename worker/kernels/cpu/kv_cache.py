"""The layout of the paged KV cache, and the kernel that applies rotary embeddings and writes to it.

For each KV head, a page holds its keys as one panel, `[size][16 positions]`, and then its values as panels of
`[16 positions][16 of size]`. So both of attention's products are the matrix product of the linear layers.
Latent attention stores its keys as if they were values, and nothing else.

In a cache of integers, each key and each value has a float32 scale, and these follow their part of the page. At 16 bits
that is several times as precise as float16.
"""

from typing import NamedTuple

import torch

from worker.kernels.cpu.compiler import inlined
from worker.kernels.cpu.llvm import LANES
from worker.kernels.cpu.maths import (
    SMALLEST_RANGE,
    load_some,
    magnitude,
    max_of_lanes,
    maximum,
    store_some,
    sum_of_lanes,
)
from worker.kernels.cpu.matmul import PagedPanel, Rows
from worker.kernels.cpu.vector import Pointer, Vector, as_floats, lane, largest_integer, splat, store, store_column

PAGE_SIZE = LANES


class Paging(NamedTuple):
    """Where each token of a forward pass finds its sequence's keys and values."""

    positions: Pointer
    sequence_indices: Pointer
    page_table: Pointer
    table_stride: int
    cache: Pointer
    num_query_heads: int
    num_kv_heads: int
    head_size: int
    padded_size: int  # the head size, rounded up to whole vectors
    part_size: int  # of a head's keys or values in a page, with any scales
    is_latent: int


def part_size(padded_size: int, dtype: torch.dtype) -> int:
    scale_size = 0 if dtype.is_floating_point else torch.float32.itemsize // dtype.itemsize
    return (padded_size + scale_size) * PAGE_SIZE


@inlined
def has_scales(paging: Paging) -> bool:
    return bool(largest_integer(paging.cache))


@inlined
def scales_of(paging: Paging, part: Pointer) -> Pointer:
    """Locate the scales of a page's keys or values."""
    return as_floats(part + paging.padded_size * PAGE_SIZE)


@inlined
def values_offset(paging: Paging) -> int:
    """Return where the values start in a head's part of a page."""
    return 0 if paging.is_latent else paging.part_size


@inlined
def paged_panel(paging: Paging, token: int, position: int, kv_head: int, offset: int) -> PagedPanel:
    """Locate the pages of `token`'s sequence from `position` on, `offset` numbers into a head's part of each."""
    head_stride = values_offset(paging) + paging.part_size
    pages = paging.page_table + paging.sequence_indices[token] * paging.table_stride + position // PAGE_SIZE
    return PagedPanel(paging.cache + kv_head * head_stride + offset, pages, paging.num_kv_heads * head_stride)


@inlined
def page_keys(paging: Paging, token: int, position: int, kv_head: int) -> Pointer:
    """Locate a head's keys in the page that holds `position` of `token`'s sequence."""
    first, pages, page_stride = paged_panel(paging, token, position, kv_head, 0)
    return first + pages[0] * page_stride


@inlined
def page_values(paging: Paging, token: int, position: int, kv_head: int) -> Pointer:
    return page_keys(paging, token, position, kv_head) + values_offset(paging)


@inlined
def qkv_head(qkv: Rows, paging: Paging, token: int, head: int) -> Pointer:
    """Locate one of a token's heads, which are counted through the queries, then the keys, then the values."""
    return qkv.first + token * qkv.stride + head * paging.head_size


class CacheArgs(NamedTuple):
    qkv: Rows
    paging: Paging
    num_key_heads: int  # in `qkv`: 0 if it has only queries
    rotary: Pointer
    num_pairs: int


def rotate_and_cache(arguments: Pointer, token: int) -> None:
    """Rotate one token's queries and keys in place, and write its keys and values to their page."""
    op: CacheArgs = arguments[0]
    paging = op.paging
    position = paging.positions[token]
    pairs = op.num_pairs
    angles = op.rotary + token * 2 * pairs
    for head in range(paging.num_query_heads + op.num_key_heads):
        x = qkv_head(op.qkv, paging, token, head) + (paging.head_size - 2 * pairs)
        for k in range(0, pairs, LANES):
            cos = load_some(angles + k, pairs - k)
            sin = load_some(angles + pairs + k, pairs - k)
            low = load_some(x + k, pairs - k)
            high = load_some(x + pairs + k, pairs - k)
            store_some(x + k, low * cos - high * sin, pairs - k)
            store_some(x + pairs + k, high * cos + low * sin, pairs - k)

    slot = position % PAGE_SIZE
    for kv_head in range(op.num_key_heads):
        key = qkv_head(op.qkv, paging, token, paging.num_query_heads + kv_head)
        value = key if paging.is_latent else key + paging.num_kv_heads * paging.head_size
        keys = page_keys(paging, token, position, kv_head)
        values = page_values(paging, token, position, kv_head)
        if not paging.is_latent:
            factor = _write_scale(paging, key, keys, slot)
            for k in range(0, paging.head_size, LANES):
                store_column(keys + k * PAGE_SIZE + slot, load_some(key + k, paging.head_size - k) * factor)
        factor = _write_scale(paging, value, values, slot)
        for k in range(0, paging.head_size, LANES):
            store(values + k * PAGE_SIZE + slot * LANES, load_some(value + k, paging.head_size - k) * factor)


@inlined
def _write_scale(paging: Paging, head: Pointer, part: Pointer, slot: int) -> Vector:
    """Write the scale of a key or a value, if the cache has scales, and return its inverse."""
    if not has_scales(paging):
        return splat(1.0)
    largest = splat(SMALLEST_RANGE)
    zero_or_nan = splat(0.0)  # an integer cannot be NaN, so the scale must be, or the fault would go unseen
    for k in range(0, paging.head_size, LANES):
        numbers = load_some(head + k, paging.head_size - k)
        largest = maximum(largest, magnitude(numbers))
        zero_or_nan = zero_or_nan + numbers * 0.0
    scale = max_of_lanes(largest) / largest_integer(part) + sum_of_lanes(zero_or_nan)
    scales_of(paging, part)[slot] = lane(scale, 0)
    return 1.0 / scale
