"""Linear layers, with bias, activation, gate and residual folded in."""

from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn.functional import pad

from worker.kernels.cpu.compiler import inlined
from worker.kernels.cpu.llvm import LANES
from worker.kernels.cpu.maths import activate, load_some, store_some
from worker.kernels.cpu.matmul import FETCH_AHEAD, Rows, multiply, multiply_wide
from worker.kernels.cpu.tiles import TILE_ROWS, WIDE_PANELS
from worker.kernels.cpu.vector import Pointer, load, scratch
from worker.kernels.interface import Linear

BLOCK_ROWS = 8 * TILE_ROWS  # their inputs stay in the cache while the weights stream past


def to_panels(weight: Tensor, layer: Linear) -> Tensor:
    """`[outputs, inputs]` as `[members, panels, parts, inputs, 16]`. The parts of a gated layer are gate and up."""
    parts = weight.unflatten(0, (layer.num_members, 1 + layer.gated, -1))
    if missing := -parts.shape[2] % (WIDE_PANELS * LANES):
        parts = pad(parts, (0, 0, 0, missing))
    panels: Tensor = parts.unflatten(2, (-1, LANES))
    if weight.dtype == torch.bfloat16:
        panels = panels.unflatten(3, (2, -1)).transpose(3, 4).flatten(3, 4)
    return panels.permute(0, 2, 1, 4, 3)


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
    num_panels: int  # in a task
    blocks: Pointer
    num_blocks: int  # 0 if the rows are simply cut into blocks
    member_panels: int
    row_bias: Pointer
    has_row_bias: int

    @property
    def num_tasks(self) -> int:
        return (self.num_blocks or -(-self.num_rows // BLOCK_ROWS)) * -(-self.num_outputs // (self.num_panels * LANES))


class Block(NamedTuple):
    """A task: some rows by one panel, or by several that are `spacing` panels apart."""

    x: Rows
    first_row: int
    num_rows: int
    panel: int
    stored_panel: int  # its number among those of all members
    spacing: int


def linear(arguments: Pointer, task: int) -> None:
    op: LinearArgs = arguments[0]
    block, panel_size = find_block(op, task), op.num_inputs * LANES
    sums = scratch(BLOCK_ROWS * 2 * LANES)
    if not block.num_rows:
        return
    for part in range(op.num_parts):
        weights, out = op.panels + (block.stored_panel * op.num_parts + part) * panel_size, sums_of_part(op, sums, part)
        if op.num_panels > 1:
            spacing = block.spacing * op.num_parts * panel_size
            multiply_wide(block.x, block.num_rows, weights, spacing, op.num_inputs, out)
        else:
            upcoming = weights + (panel_size if block.num_rows > TILE_ROWS else 2 * FETCH_AHEAD)
            multiply(block.x, block.num_rows, weights, op.num_inputs, out, False, upcoming)
    finish_block(op, block, sums)


@inlined
def find_block(op: LinearArgs, task: int) -> Block:
    spacing = (op.num_outputs - 1) // (op.num_panels * LANES) + 1
    index, panel = divmod(task, spacing)
    member, first_row, num_rows = 0, index * BLOCK_ROWS, min(BLOCK_ROWS, op.num_rows - index * BLOCK_ROWS)
    if op.num_blocks:
        member, first_row, num_rows = op.blocks[3 * index], op.blocks[3 * index + 1], op.blocks[3 * index + 2]
    x = Rows(op.x + first_row * op.num_inputs, op.num_inputs)
    return Block(x, first_row, num_rows, panel, member * op.member_panels + panel, spacing)


@inlined
def sums_of_part(op: LinearArgs, sums: Pointer, part: int) -> Rows:
    return Rows(sums + part * op.num_panels * LANES, 2 * op.num_panels * LANES)


@inlined
def finish_block(op: LinearArgs, block: Block, sums: Pointer) -> None:
    gate, up = sums_of_part(op, sums, 0), sums_of_part(op, sums, 1)
    for column in range(op.num_panels):
        panel = block.panel + column * block.spacing
        bias, num_columns = op.bias + panel * op.num_parts * LANES, op.num_outputs - panel * LANES
        for row in range(block.num_rows):
            at = row * gate.stride + column * LANES
            own = op.row_bias + (block.first_row + row) * op.num_parts * op.num_outputs + panel * LANES
            y = load(gate.first + at) + load(bias)
            y = activate(y + load_some(own, num_columns) if op.has_row_bias else y, op.activation)
            if op.num_parts == 2:
                factor = load(up.first + at) + load(bias + LANES)
                y = y * (factor + load_some(own + op.num_outputs, num_columns) if op.has_row_bias else factor)
            out = op.out + (block.first_row + row) * op.num_outputs + panel * LANES
            if op.add:
                y = y + load_some(out, num_columns)
            store_some(out, y, num_columns)
