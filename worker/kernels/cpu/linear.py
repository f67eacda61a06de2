"""Linear layers, with bias, activation, gate and residual folded in."""

from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn.functional import pad

from worker.kernels.cpu.compiler import inlined
from worker.kernels.cpu.llvm import LANES
from worker.kernels.cpu.maths import activate, load_some, store_some
from worker.kernels.cpu.matmul import TILE_ROWS, Rows, multiply
from worker.kernels.cpu.vector import Pointer, load, scratch

BLOCK_ROWS = 8 * TILE_ROWS  # their inputs stay in the cache while the weights stream past
FETCH_AHEAD = 1024  # weights, for a single tile: it reads a panel once, and a whole one would crowd the first cache


def to_panels(weight: Tensor, gated: bool) -> Tensor:
    """`[outputs, inputs]` as `[panels, parts, inputs, 16]`. The parts of a gated layer are gate and up."""
    parts = weight.unflatten(0, (2 if gated else 1, -1))
    if missing := -parts.shape[1] % LANES:
        parts = pad(parts, (0, 0, 0, missing))
    panels: Tensor = parts.unflatten(1, (-1, LANES))
    if weight.dtype == torch.bfloat16:
        panels = panels.unflatten(2, (2, -1)).transpose(2, 3).flatten(2, 3)
    return panels.permute(1, 0, 3, 2)


class LinearArgs(NamedTuple):
    x: Pointer
    panels: Pointer
    bias: Pointer  # in panels too
    out: Pointer
    num_rows: int
    num_inputs: int
    num_outputs: int
    num_parts: int
    activation: int
    add: int

    @property
    def num_tasks(self) -> int:
        return -(-self.num_rows // BLOCK_ROWS) * -(-self.num_outputs // LANES)


class Block(NamedTuple):
    """A task: some rows by one panel."""

    x: Rows
    first_row: int
    num_rows: int
    panel: int


def linear(arguments: Pointer, task: int) -> None:
    op: LinearArgs = arguments[0]
    block, panel_size = find_block(op, task), op.num_inputs * LANES
    distance = panel_size if block.num_rows > TILE_ROWS else FETCH_AHEAD
    sums = scratch(BLOCK_ROWS * 2 * LANES)
    for part in range(op.num_parts):
        weights = op.panels + (block.panel * op.num_parts + part) * panel_size
        part_sums = Rows(sums + part * LANES, 2 * LANES)
        multiply(block.x, block.num_rows, weights, op.num_inputs, part_sums, False, weights + distance)
    finish_block(op, block, sums)


@inlined
def find_block(op: LinearArgs, task: int) -> Block:
    index, panel = divmod(task, (op.num_outputs + LANES - 1) // LANES)
    first_row = index * BLOCK_ROWS
    x = Rows(op.x + first_row * op.num_inputs, op.num_inputs)
    return Block(x, first_row, min(BLOCK_ROWS, op.num_rows - first_row), panel)


@inlined
def finish_block(op: LinearArgs, block: Block, sums: Pointer) -> None:
    """`sums` has two vectors for each row: a gated layer's gate and up."""
    bias = op.bias + block.panel * op.num_parts * LANES
    num_columns = op.num_outputs - block.panel * LANES
    for row in range(block.num_rows):
        row_sums = sums + row * 2 * LANES
        y = activate(load(row_sums) + load(bias), op.activation)
        if op.num_parts == 2:
            y = y * (load(row_sums + LANES) + load(bias + LANES))
        out = op.out + (block.first_row + row) * op.num_outputs + block.panel * LANES
        if op.add:
            y = y + load_some(out, num_columns)
        store_some(out, y, num_columns)
