"""Linear layers, with bias, activation, gate and residual fused in."""

import math
from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn.functional import pad

from worker.kernels.cpu.compiler import inlined
from worker.kernels.cpu.llvm import LANES
from worker.kernels.cpu.maths import activate, clamped_swiglu, load_some, store_some
from worker.kernels.cpu.matmul import PREFETCH_DISTANCE, Rows, multiply, multiply_wide
from worker.kernels.cpu.tiles import TILE_ROWS, WIDE_PANELS
from worker.kernels.cpu.vector import Pointer, load, scratch
from worker.kernels.operands import Activation, Linear

BLOCK_ROWS = 8 * TILE_ROWS  # their inputs stay in the cache while the weights stream past


def to_panels(weight: Tensor, layer: Linear) -> Tensor:
    """Rearrange `[outputs, inputs]` as `[members, panels, parts, inputs, 16]`. Gate and up are two parts."""
    parts = weight.unflatten(0, (layer.num_members, layer.num_parts, -1))
    missing = -parts.shape[2] % (WIDE_PANELS * LANES)
    if missing:
        parts = pad(parts, (0, 0, 0, missing))
    panels: Tensor = parts.unflatten(2, (-1, LANES))
    if weight.dtype == torch.bfloat16:  # `load` wants lane i beside lane i + 8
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
    limit: float
    add: int
    num_panels: int  # in a task
    blocks: Pointer  # the table of `Blocks`
    num_blocks: int  # 0 if the rows are simply cut into blocks
    panels_per_member: int
    row_bias: Pointer
    has_row_bias: int

    @property
    def num_tasks(self) -> int:
        num_blocks = self.num_blocks or math.ceil(self.num_rows / BLOCK_ROWS)
        tasks_per_block = math.ceil(self.num_outputs / (self.num_panels * LANES))
        return num_blocks * tasks_per_block


class Block(NamedTuple):
    """The work of one task: some rows by one panel, or by several that are `spacing` panels apart."""

    x: Rows
    first_row: int
    num_rows: int
    panel: int
    stored_panel: int  # its number among those of all members
    spacing: int


def linear(arguments: Pointer, task: int) -> None:
    """Compute one block of a layer that has float weights."""
    op: LinearArgs = arguments[0]
    block = find_block(op, task)
    panel_size = op.num_inputs * LANES
    sums = scratch(BLOCK_ROWS * 2 * LANES)
    if not block.num_rows:
        return
    for part in range(op.num_parts):
        weights = op.panels + (block.stored_panel * op.num_parts + part) * panel_size
        out = sums_of_part(op, sums, part)
        if op.num_panels > 1:
            spacing = block.spacing * op.num_parts * panel_size
            multiply_wide(block.x, block.num_rows, weights, spacing, op.num_inputs, out)
        else:
            has_several_tiles = block.num_rows > TILE_ROWS
            upcoming = weights + (panel_size if has_several_tiles else 2 * PREFETCH_DISTANCE)
            multiply(block.x, block.num_rows, weights, op.num_inputs, out, False, upcoming)
    finish_block(op, block, sums)


@inlined
def find_block(op: LinearArgs, task: int) -> Block:
    """Work out which rows and panels a task stands for."""
    spacing = (op.num_outputs - 1) // (op.num_panels * LANES) + 1
    index, panel = divmod(task, spacing)
    member = 0
    first_row = index * BLOCK_ROWS
    num_rows = min(BLOCK_ROWS, op.num_rows - first_row)
    if op.num_blocks:
        member = op.blocks[3 * index]
        first_row = op.blocks[3 * index + 1]
        num_rows = op.blocks[3 * index + 2]
    x = Rows(op.x + first_row * op.num_inputs, op.num_inputs)
    return Block(x, first_row, num_rows, panel, member * op.panels_per_member + panel, spacing)


@inlined
def sums_of_part(op: LinearArgs, sums: Pointer, part: int) -> Rows:
    """Locate one part's results in a block's scratch memory, where gate and up lie side by side."""
    return Rows(sums + part * op.num_panels * LANES, 2 * op.num_panels * LANES)


@inlined
def finish_block(op: LinearArgs, block: Block, sums: Pointer) -> None:
    """Apply the biases, activation, gate and residual to a block's sums, and write them out: the GEMM's epilogue."""
    gate_sums = sums_of_part(op, sums, 0)
    up_sums = sums_of_part(op, sums, 1)
    for column in range(op.num_panels):
        panel = block.panel + column * block.spacing
        bias = op.bias + (block.stored_panel + column * block.spacing) * op.num_parts * LANES
        num_columns = op.num_outputs - panel * LANES
        for row in range(block.num_rows):
            at = row * gate_sums.stride + column * LANES
            row_bias = op.row_bias + (block.first_row + row) * op.num_parts * op.num_outputs + panel * LANES
            y = load(gate_sums.first + at) + load(bias)
            if op.has_row_bias:
                y = y + load_some(row_bias, num_columns)
            y = activate(y, op.activation)

            if op.num_parts == 2:
                up = load(up_sums.first + at) + load(bias + LANES)
                if op.has_row_bias:
                    up = up + load_some(row_bias + op.num_outputs, num_columns)
                is_clamped = op.activation == Activation.CLAMPED_SWIGLU  # which `activate` has left alone
                y = clamped_swiglu(y, up, op.limit) if is_clamped else y * up

            out = op.out + (block.first_row + row) * op.num_outputs + panel * LANES
            if op.add:
                y = y + load_some(out, num_columns)
            store_some(out, y, num_columns)


class ByHeadArgs(NamedTuple):
    x: Rows
    panels: Pointer
    out: Rows
    num_rows: int
    num_inputs: int  # of one head, as `num_outputs` is
    num_outputs: int
    panels_per_member: int


def linear_by_head(arguments: Pointer, task: int) -> None:
    """Multiply one head of all rows by one panel of that head's weight."""
    op: ByHeadArgs = arguments[0]
    head, panel = divmod(task, op.panels_per_member)
    num_columns = op.num_outputs - panel * LANES
    panel_size = op.num_inputs * LANES
    weights = op.panels + task * panel_size
    sums = scratch(BLOCK_ROWS * LANES)
    if num_columns <= 0:  # the panel only pads
        return
    for first_row in range(0, op.num_rows, BLOCK_ROWS):
        num_rows = min(BLOCK_ROWS, op.num_rows - first_row)
        x = Rows(op.x.first + first_row * op.x.stride + head * op.num_inputs, op.x.stride)
        multiply(x, num_rows, weights, op.num_inputs, Rows(sums, LANES), False, weights + panel_size)
        for row in range(num_rows):
            out = op.out.first + (first_row + row) * op.out.stride + head * op.num_outputs + panel * LANES
            store_some(out, load(sums + row * LANES), num_columns)
