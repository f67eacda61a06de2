"""Fused kernels for the small operations that torch would do in several passes. Each computes in float32."""

import math

import triton
import triton.language as tl
from torch import Tensor

from worker.kernels.batch import ForwardBatch
from worker.kernels.cuda.fp8 import as_bytes, to_fp8
from worker.kernels.operands import SWIGLU_ALPHA, Activation, AttentionConfig, Linear, Norm

TILE_COLUMNS = 1024
TILE_HEADS = 8
RELU = tl.constexpr(Activation.RELU.value)
SILU = tl.constexpr(Activation.SILU.value)
GELU = tl.constexpr(Activation.GELU.value)
GELU_TANH = tl.constexpr(Activation.GELU_TANH.value)
RELU_SQUARED = tl.constexpr(Activation.RELU_SQUARED.value)
SIGMOID = tl.constexpr(Activation.SIGMOID.value)
CLAMPED_SWIGLU = tl.constexpr(Activation.CLAMPED_SWIGLU.value)
ALPHA = tl.constexpr(SWIGLU_ALPHA)
TANH_FACTOR = tl.constexpr(2 * math.sqrt(2 / math.pi))


def add_and_norm(x: Tensor, branch: Tensor | None, norm: Norm, out: Tensor, add: bool = False) -> None:
    """Add `branch` to `x` in place, and write or `add` the norm of that to `out`, which may be `branch`."""
    size = x.shape[1] // norm.num_groups
    padded_size = triton.next_power_of_2(size)
    _add_and_norm[len(x), norm.num_groups](
        x=x,
        branch=branch,
        weight=norm.weight,
        bias=norm.bias,
        out=out,
        eps=norm.eps,
        centered=norm.centered,
        add=add,
        stride=x.stride(0),
        out_stride=out.stride(0),
        size=size,
        padded_size=padded_size,
        num_warps=min(16, max(1, padded_size // 512)),
    )


@triton.jit
def _add_and_norm(
    x: tl.tensor,
    branch: tl.tensor,
    weight: tl.tensor,
    bias: tl.tensor,
    out: tl.tensor,
    eps: tl.constexpr,
    centered: tl.constexpr,
    add: tl.constexpr,
    stride: tl.constexpr,
    out_stride: tl.constexpr,
    size: tl.constexpr,
    padded_size: tl.constexpr,
) -> None:
    column = tl.program_id(1) * size + tl.arange(0, padded_size)
    mask = tl.arange(0, padded_size) < size
    offsets = tl.program_id(0).to(tl.int64) * stride + column
    y = tl.load(x + offsets, mask, 0.0).to(tl.float32)
    if branch is not None:
        y += tl.load(branch + offsets, mask, 0.0).to(tl.float32)
        tl.debug_barrier()  # several threads may hold one number, and all must have read it
        tl.store(x + offsets, y, mask)
    if centered:
        y = tl.where(mask, y - tl.sum(y) / size, 0.0)
    y *= tl.rsqrt(tl.sum(y * y) / size + eps) * tl.load(weight + column, mask, 0.0)
    if bias is not None:
        y += tl.load(bias + column, mask, 0.0)
    result = out + tl.program_id(0).to(tl.int64) * out_stride + column
    if add:
        y += tl.load(result, mask, 0.0).to(tl.float32)
        tl.debug_barrier()
    tl.store(result, y, mask)


def activate(x: Tensor, layer: Linear, out: Tensor) -> None:
    """Write the layer's activation of `x` to `out`. A gated row of `x` has its gates, and then what they multiply."""
    num_rows, size = out.shape
    grid = num_rows, triton.cdiv(size, TILE_COLUMNS)
    _activate[grid](x, out, layer.activation.value, layer.gated, layer.limit, size, TILE_COLUMNS)


@triton.jit
def _activate(
    x: tl.tensor,
    out: tl.tensor,
    activation: tl.constexpr,
    gated: tl.constexpr,
    limit: tl.constexpr,
    size: tl.constexpr,
    tile: tl.constexpr,
) -> None:
    row = tl.program_id(0).to(tl.int64)
    column = tl.program_id(1) * tile + tl.arange(0, tile)
    source = x + row * (2 * size if gated else size) + column
    mask = column < size
    y = activation_of(tl.load(source, mask, 0.0).to(tl.float32), activation)
    if gated:
        up = tl.load(source + size, mask, 0.0).to(tl.float32)
        if activation == CLAMPED_SWIGLU:  # which `activation_of` has left alone
            y = tl.where(y > limit, limit, y)
            y *= tl.sigmoid(y * ALPHA)
            up = tl.where(up > limit, limit, tl.where(up < -limit, -limit, up)) + 1
        y *= up
    tl.store(out + row * size + column, y, mask)


@triton.jit
def activation_of(y: tl.tensor, activation: tl.constexpr) -> tl.tensor:
    if activation == RELU:
        y = tl.where(y < 0, 0.0, y)
    elif activation == RELU_SQUARED:
        y = tl.where(y < 0, 0.0, y * y)
    elif activation == SIGMOID:
        y = tl.sigmoid(y)
    elif activation == SILU:
        y *= tl.sigmoid(y)
    elif activation == GELU:
        y *= 0.5 + 0.5 * tl.erf(y * 0.5**0.5)
    elif activation == GELU_TANH:  # (1 + tanh u) / 2 is the sigmoid of 2u
        y *= tl.sigmoid(y * (1 + 0.044715 * y * y) * TANH_FACTOR)
    return y


def rotate_and_cache(
    qkv: Tensor, heads: AttentionConfig, rotary: Tensor | None, batch: ForwardBatch, cache: Tensor
) -> None:
    cache, exponent_bits = as_bytes(cache)
    num_heads = qkv.shape[1] // heads.size
    _rotate_and_cache[len(qkv), triton.cdiv(num_heads, TILE_HEADS)](
        qkv=qkv,
        rotary=rotary,
        cache=cache,
        positions=batch.positions,
        sequence_indices=batch.sequence_indices,
        page_table=batch.page_table,
        table_stride=batch.page_table.stride(0),
        qkv_stride=qkv.stride(0),
        num_heads=num_heads,
        num_query_heads=heads.num_query_heads,
        num_kv_heads=heads.num_kv_heads,
        size=heads.size,
        num_pairs=0 if rotary is None else rotary.shape[2],
        page_size=cache.shape[1],
        exponent_bits=exponent_bits,
        tile_heads=TILE_HEADS,
        padded_size=triton.next_power_of_2(heads.size),
    )


@triton.jit(do_not_specialize=["table_stride"])
def _rotate_and_cache(
    qkv: tl.tensor,
    rotary: tl.tensor,
    cache: tl.tensor,
    positions: tl.tensor,
    sequence_indices: tl.tensor,
    page_table: tl.tensor,
    table_stride: tl.tensor,
    qkv_stride: tl.constexpr,
    num_heads: tl.constexpr,
    num_query_heads: tl.constexpr,
    num_kv_heads: tl.constexpr,
    size: tl.constexpr,
    num_pairs: tl.constexpr,
    page_size: tl.constexpr,
    exponent_bits: tl.constexpr,
    tile_heads: tl.constexpr,
    padded_size: tl.constexpr,
) -> None:
    """Rotate and cache a tile of one token's heads, which are counted through the queries, the keys and the values."""
    token = tl.program_id(0).to(tl.int64)
    dim = tl.arange(0, padded_size)[None, :]
    head = tl.program_id(1) * tile_heads + tl.arange(0, tile_heads)[:, None]
    mask = (head < num_heads) & (dim < size)
    source = qkv + token * qkv_stride + head * size + dim
    x = tl.load(source, mask, 0.0).to(tl.float32)

    if rotary is not None:
        is_turned = (dim >= size - 2 * num_pairs) & (dim < size)
        is_first = dim < size - num_pairs  # of its pair
        angles = rotary + token * 2 * num_pairs + dim - tl.where(is_first, size - 2 * num_pairs, size - num_pairs)
        cos = tl.load(angles, is_turned, 0.0)
        sin = tl.load(angles + num_pairs, is_turned, 0.0)
        rotates = mask & is_turned & (head < num_query_heads + num_kv_heads)
        partner = tl.load(source + tl.where(is_first, num_pairs, -num_pairs), rotates, 0.0).to(tl.float32)
        x = tl.where(rotates, x * cos + partner * tl.where(is_first, -sin, sin), x)
        tl.debug_barrier()
        tl.store(source, x, rotates)

    num_cached_heads: tl.constexpr = num_heads - num_query_heads
    position = tl.load(positions + token)
    sequence = tl.load(sequence_indices + token)
    page = tl.load(page_table + sequence * table_stride + position // page_size).to(tl.int64)
    slot = cache + ((page * page_size + position % page_size) * num_cached_heads + head - num_query_heads) * size + dim
    if exponent_bits:
        x = to_fp8(x, exponent_bits)
    tl.store(slot, x, mask & (head >= num_query_heads))
