"""The matrix products that cuBLAS lacks, in Triton.

One kernel dequantizes integer, MXFP4 and FP8 weights as it reads them. It is also the grouped GEMM of experts and LoRA
adapters, in which each block of rows has other weights.
"""

import math

import triton
import triton.language as tl
from torch import Tensor

from worker.kernels.cuda.fp8 import from_fp8
from worker.kernels.operands import Blocks
from worker.kernels.reference.packed import PackedWeight

MIN_TILE = 16  # of `tl.dot`
MAX_TILE = 64
NARROW_TILE_COLUMNS = 32
MAX_ROWS = 256  # each tile of rows dequantizes the weight anew, so for more it pays to `unpack` it once for cuBLAS


def multiply(x: Tensor, weight: PackedWeight | Tensor, bias: Tensor | None, blocks: Blocks | None, out: Tensor) -> None:
    """Write `x @ weight.T + bias` to `out`. With `blocks`, each block of rows takes its own member of both."""
    if isinstance(weight, Tensor):
        weight = PackedWeight(weight)
    x = weight.arrange(x)

    # With few rows, memory is the limit, and narrow tiles put more processors to reading it.
    max_rows = blocks.most_rows if blocks else len(x)
    has_few_rows = max_rows <= MIN_TILE
    tile_rows = MIN_TILE if has_few_rows else MAX_TILE
    tile_columns = NARROW_TILE_COLUMNS if has_few_rows else MAX_TILE
    num_blocks = len(blocks.table) if blocks else triton.cdiv(len(x), tile_rows)
    _multiply[num_blocks, triton.cdiv(out.shape[1], tile_columns)](
        x=x,
        codes=weight.codes,
        scales=weight.scales,
        zeros=weight.zeros,
        table=weight.table,
        bias=bias,
        blocks=blocks.table if blocks else None,
        out=out,
        num_rows=len(x),
        num_inputs=x.shape[1],
        num_outputs=out.shape[1],
        bits=weight.bits,
        group_size=weight.group_size,
        tile_rows=tile_rows,
        tile_columns=tile_columns,
        tile_depth=math.gcd(weight.group_size, MAX_TILE),  # a tile must lie in one group
        num_stages=2,
    )


@triton.jit(do_not_specialize=["num_rows"])
def _multiply(
    x: tl.tensor,
    codes: tl.tensor,
    scales: tl.tensor,
    zeros: tl.tensor,
    table: tl.tensor,
    bias: tl.tensor,
    blocks: tl.tensor,
    out: tl.tensor,
    num_rows: tl.tensor,
    num_inputs: tl.constexpr,
    num_outputs: tl.constexpr,
    bits: tl.constexpr,
    group_size: tl.constexpr,
    tile_rows: tl.constexpr,
    tile_columns: tl.constexpr,
    tile_depth: tl.constexpr,
) -> None:
    if blocks is None:
        member = tl.zeros([], tl.int32)
        first_row = tl.program_id(0) * tile_rows
        count = num_rows - first_row
    else:
        block = blocks + 3 * tl.program_id(0)
        member = tl.load(block)
        first_row = tl.load(block + 1)
        count = tl.load(block + 2)
    if count == 0:
        return
    row = first_row.to(tl.int64) + tl.arange(0, tile_rows)[:, None]
    row_mask = tl.arange(0, tile_rows)[:, None] < count
    column = tl.program_id(1) * tile_columns + tl.arange(0, tile_columns)
    weight_row = (member.to(tl.int64) * num_outputs + column)[:, None]
    weight_mask = column[:, None] < num_outputs

    sums = tl.zeros([tile_rows, tile_columns], tl.float32)
    for start in range(0, num_inputs, tile_depth):
        k = start + tl.arange(0, tile_depth)[None, :]
        inputs = tl.load(x + row * num_inputs + k, row_mask & (k < num_inputs), 0.0)
        weights = _read_tile(
            codes, scales, zeros, table, weight_row, weight_mask, start, num_inputs, bits, group_size, tile_depth
        ).to(inputs.dtype)
        sums = tl.dot(inputs, tl.trans(weights), sums, input_precision="ieee")
    if bias is not None:
        sums += tl.load(bias + member * num_outputs + column, column < num_outputs, 0.0).to(tl.float32)[None, :]
    tl.store(out + row * num_outputs + column[None, :], sums, row_mask & (column[None, :] < num_outputs))


def unpack(weight: PackedWeight, rows: slice, out: Tensor) -> None:
    """Dequantize some rows into `out`."""
    num_rows, num_inputs = out.shape
    tile_depth = math.gcd(weight.group_size, MAX_TILE)
    _unpack[triton.cdiv(num_rows, MAX_TILE), triton.cdiv(num_inputs, tile_depth)](
        codes=weight.codes,
        scales=weight.scales,
        zeros=weight.zeros,
        table=weight.table,
        out=out,
        first_row=rows.start,
        num_rows=num_rows,
        num_inputs=num_inputs,
        bits=weight.bits,
        group_size=weight.group_size,
        tile_rows=MAX_TILE,
        tile_depth=tile_depth,
    )


@triton.jit(do_not_specialize=["first_row", "num_rows"])
def _unpack(
    codes: tl.tensor,
    scales: tl.tensor,
    zeros: tl.tensor,
    table: tl.tensor,
    out: tl.tensor,
    first_row: tl.tensor,
    num_rows: tl.tensor,
    num_inputs: tl.constexpr,
    bits: tl.constexpr,
    group_size: tl.constexpr,
    tile_rows: tl.constexpr,
    tile_depth: tl.constexpr,
) -> None:
    row = tl.program_id(0).to(tl.int64) * tile_rows + tl.arange(0, tile_rows)[:, None]
    start = tl.program_id(1) * tile_depth
    weights = _read_tile(
        codes, scales, zeros, table, first_row + row, row < num_rows, start, num_inputs, bits, group_size, tile_depth
    )
    k = start + tl.arange(0, tile_depth)[None, :]
    tl.store(out + row * num_inputs + k, weights, (row < num_rows) & (k < num_inputs))


@triton.jit
def _read_tile(
    codes: tl.tensor,
    scales: tl.tensor,
    zeros: tl.tensor,
    table: tl.tensor,
    row: tl.tensor,
    row_mask: tl.tensor,
    start: tl.tensor,
    num_inputs: tl.constexpr,
    bits: tl.constexpr,
    group_size: tl.constexpr,
    tile_depth: tl.constexpr,
) -> tl.tensor:
    """Return some rows of a weight as floats, from the column `start` on."""
    if bits == 4:
        byte = start // 2 + tl.arange(0, tile_depth // 2)[None, :]
        pairs = tl.load(codes + row * ((num_inputs + 1) // 2) + byte, row_mask & (2 * byte < num_inputs), 0)
        weights = tl.interleave(pairs & 15, pairs >> 4)
    else:
        k = start + tl.arange(0, tile_depth)[None, :]
        weights = tl.load(codes + row * num_inputs + k, row_mask & (k < num_inputs), 0)

    if scales is not None:
        group = row
        if group_size:
            group = row * ((num_inputs + group_size - 1) // group_size) + start // group_size
        if table is not None:
            unscaled = tl.load(table + weights.to(tl.int32))
        elif zeros is None:
            unscaled = from_fp8(weights, 4)
        else:
            unscaled = weights.to(tl.float32) - tl.load(zeros + group, row_mask, 0.0).to(tl.float32)
        weights = unscaled * tl.load(scales + group, row_mask, 0.0).to(tl.float32)
    return weights
