"""The matrix products that cuBLAS lacks, in one Triton kernel.

It dequantizes integer, MXFP4 and FP8 weights as it reads them. It is also the grouped GEMM of experts and LoRA
adapters, in which each block of rows has other weights.
"""

import math
from dataclasses import dataclass

import torch
import triton
import triton.language as tl
from torch import Tensor

from worker.kernels.cuda.fp8 import from_fp8
from worker.kernels.operands import Blocks
from worker.weights.fp8 import Fp8
from worker.weights.quantized import Quantized

MIN_TILE = 16  # of `tl.dot`
MAX_TILE = 64
NARROW_TILE_COLUMNS = 32


@dataclass(frozen=True)
class PackedWeight:
    """A weight on the device, in the form that `multiply` reads."""

    codes: Tensor  # [outputs, bytes]. Of two 4-bit codes, the first is in the low half
    scales: Tensor | None = None  # without them, the codes are plain floats
    zeros: Tensor | None = None  # without them or a table, the codes are FP8
    table: Tensor | None = None  # what each code stands for
    bits: int = 8
    group_size: int = MAX_TILE
    order: Tensor | None = None  # the input that each column takes, if they are permuted
    column_scales: Tensor | None = None

    @property
    def nbytes(self) -> int:
        return sum(part.nbytes for part in (self.codes, self.scales, self.zeros) if part is not None)


def pack(weight: Quantized | Fp8, device: torch.device, dtype: torch.dtype) -> PackedWeight:
    """Move a quantized weight to the device, with two 4-bit codes in each byte."""

    def to_device(tensor: Tensor) -> Tensor:
        return tensor.to(device, copy=True).contiguous()

    group_size = weight.group_size
    if weight.scales.shape[1] == 1:  # one group for a whole row may have any size, and a tile must lie in one group
        group_size = triton.next_power_of_2(max(MAX_TILE, weight.codes.shape[1]))
    if isinstance(weight, Fp8):
        return PackedWeight(to_device(weight.codes), to_device(weight.scales), group_size=group_size)

    codes = weight.codes
    if weight.bits == 4:
        codes = torch.nn.functional.pad(codes, (0, codes.shape[1] % 2))
        codes = codes[:, ::2] | (codes[:, 1::2] << 4)
    return PackedWeight(
        codes=to_device(codes),
        scales=to_device(weight.scales),
        zeros=to_device(weight.zeros) if weight.table is None else None,
        table=None if weight.table is None else to_device(weight.table),
        bits=weight.bits,
        group_size=group_size,
        order=None if weight.order is None else to_device(weight.order),
        column_scales=None if weight.column_scales is None else weight.column_scales.to(device, dtype),
    )


def multiply(x: Tensor, weight: PackedWeight | Tensor, bias: Tensor | None, blocks: Blocks | None, out: Tensor) -> None:
    """Write `x @ weight.T + bias` to `out`. With `blocks`, each block of rows takes its own member of both."""
    if isinstance(weight, Tensor):
        weight = PackedWeight(weight)
    if weight.order is not None:
        x = x.index_select(1, weight.order)
    if weight.column_scales is not None:
        x = x * weight.column_scales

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
        tile_depth=math.gcd(weight.group_size, MAX_TILE),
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

    bytes_per_row: tl.constexpr = (num_inputs + 1) // 2  # of 4-bit codes
    num_groups: tl.constexpr = (num_inputs + group_size - 1) // group_size
    sums = tl.zeros([tile_rows, tile_columns], tl.float32)
    for start in range(0, num_inputs, tile_depth):
        k = start + tl.arange(0, tile_depth)[None, :]
        inputs = tl.load(x + row * num_inputs + k, row_mask & (k < num_inputs), 0.0)
        if bits == 4:
            byte = start // 2 + tl.arange(0, tile_depth // 2)[None, :]
            pairs = tl.load(codes + weight_row * bytes_per_row + byte, weight_mask & (2 * byte < num_inputs), 0)
            weights = tl.interleave(pairs & 15, pairs >> 4)
        else:
            weights = tl.load(codes + weight_row * num_inputs + k, weight_mask & (k < num_inputs), 0)

        if scales is not None:
            group = weight_row * num_groups + start // group_size
            if table is not None:
                unscaled = tl.load(table + weights.to(tl.int32))
            elif zeros is None:
                unscaled = from_fp8(weights, 4)
            else:
                unscaled = weights.to(tl.float32) - tl.load(zeros + group, weight_mask, 0.0).to(tl.float32)
            scale = tl.load(scales + group, weight_mask, 0.0).to(tl.float32)
            weights = (unscaled * scale).to(inputs.dtype)
        sums = tl.dot(inputs, tl.trans(weights), sums, input_precision="ieee")
    if bias is not None:
        sums += tl.load(bias + member * num_outputs + column, column < num_outputs, 0.0).to(tl.float32)[None, :]
    tl.store(out + row * num_outputs + column[None, :], sums, row_mask & (column[None, :] < num_outputs))
