"""The matrix products that cuBLAS has not: those in which each block of rows has its own weights."""

import triton
import triton.language as tl
from torch import Tensor

from worker.kernels.interface import Blocks, Linear

TILE_COLUMNS, TILE_DEPTH = 64, 64
MIN_TILE = 16  # of `tl.dot`


def multiply(x: Tensor, layer: Linear, blocks: Blocks, out: Tensor) -> None:
    tile_rows = MIN_TILE if blocks.most_rows <= MIN_TILE else 64
    _multiply[len(blocks.table), triton.cdiv(out.shape[1], TILE_COLUMNS)](
        *(x, layer.weight, blocks.table, out, x.shape[1], out.shape[1], tile_rows, TILE_COLUMNS, TILE_DEPTH),
        num_stages=2,
    )


@triton.jit
def _multiply(
    x: tl.tensor,
    weight: tl.tensor,
    blocks: tl.tensor,
    out: tl.tensor,
    num_inputs: tl.constexpr,
    num_outputs: tl.constexpr,
    tile_rows: tl.constexpr,
    tile_columns: tl.constexpr,
    tile_depth: tl.constexpr,
) -> None:
    block = blocks + 3 * tl.program_id(0)
    member, first_row, count = tl.load(block).to(tl.int64), tl.load(block + 1).to(tl.int64), tl.load(block + 2)
    if count == 0:
        return
    row, is_live = first_row + tl.arange(0, tile_rows)[:, None], tl.arange(0, tile_rows)[:, None] < count
    column = tl.program_id(1) * tile_columns + tl.arange(0, tile_columns)
    stored_row, exists = (member * num_outputs + column)[:, None], column[:, None] < num_outputs

    sums = tl.zeros([tile_rows, tile_columns], tl.float32)
    for start in range(0, num_inputs, tile_depth):
        k = start + tl.arange(0, tile_depth)[None, :]
        inputs = tl.load(x + row * num_inputs + k, is_live & (k < num_inputs), 0.0)
        weights = tl.load(weight + stored_row * num_inputs + k, exists & (k < num_inputs), 0.0)
        sums = tl.dot(inputs, tl.trans(weights), sums, input_precision="ieee")
    tl.store(out + row * num_outputs + column[None, :], sums, is_live & (column[None, :] < num_outputs))
