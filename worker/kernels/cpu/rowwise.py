"""Kernels whose task is one token's row."""

from typing import NamedTuple

import numpy as np

from worker.kernels.cpu.compiler import inlined
from worker.kernels.cpu.llvm import LANES
from worker.kernels.cpu.maths import activate, load_some, store_some, sum_of_lanes
from worker.kernels.cpu.matmul import Rows
from worker.kernels.cpu.vector import Pointer, fma, if_less, lane, lane_numbers, load, splat


class EmbedArgs(NamedTuple):
    ids: Pointer
    panels: Pointer
    out: Pointer
    width: int
    add: int


def embed(arguments: Pointer, row: int) -> None:
    """Look up one token's embedding. The table is in a linear layer's panels, so a tied LM head is stored once."""
    op: EmbedArgs = arguments[0]
    panel, column = divmod(op.ids[row], LANES)
    out = op.out + row * op.width
    for k in range(op.width):
        value = lane(load(op.panels + (panel * op.width + k) * LANES), column)
        out[k] = out[k] + value if op.add else value


class SelectArgs(NamedTuple):
    x: Pointer
    rows: Pointer
    out: Pointer
    width: int


def select(arguments: Pointer, row: int) -> None:
    op: SelectArgs = arguments[0]
    source = op.x + op.rows[row] * op.width
    out = op.out + row * op.width
    for k in range(op.width):
        out[k] = source[k]


class ScaleArgs(NamedTuple):
    x: Rows
    out: Rows
    width: int
    factor: float
    add: int


def scale(arguments: Pointer, row: int) -> None:
    op: ScaleArgs = arguments[0]
    x = op.x.first + row * op.x.stride
    out = op.out.first + row * op.out.stride
    for k in range(0, op.width, LANES):
        y = load_some(x + k, op.width - k) * op.factor
        store_some(out + k, y + load_some(out + k, op.width - k) if op.add else y, op.width - k)


class GateArgs(NamedTuple):
    x: Rows
    gate: Rows
    out: Rows
    width: int
    has_one_gate: int
    activation: int


def gate(arguments: Pointer, row: int) -> None:
    op: GateArgs = arguments[0]
    x = op.x.first + row * op.x.stride
    gates = op.gate.first + row * op.gate.stride
    out = op.out.first + row * op.out.stride
    for k in range(0, op.width, LANES):
        factors = activate(splat(gates[0]) if op.has_one_gate else load_some(gates + k, op.width - k), op.activation)
        store_some(out + k, load_some(x + k, op.width - k) * factors, op.width - k)


class NormArgs(NamedTuple):
    x: Rows
    weight: Pointer
    bias: Pointer
    out: Rows
    num_groups: int
    width: int  # of a group
    eps: float
    centered: int
    has_bias: int
    add: int


def norm(arguments: Pointer, row: int) -> None:
    op: NormArgs = arguments[0]
    x = op.x.first + row * op.x.stride
    out = op.out.first + row * op.out.stride
    for at in range(0, op.num_groups * op.width, op.width):
        _norm_group(op, x + at, op.weight + at, op.bias + at, out + at)


@inlined
def _norm_group(op: NormArgs, x: Pointer, weight: Pointer, bias: Pointer, out: Pointer) -> None:
    """Apply LayerNorm or RMSNorm to one group of a row."""
    mean = splat(0.0)
    if op.centered:
        for k in range(0, op.width, LANES):
            mean = mean + load_some(x + k, op.width - k)
        mean = sum_of_lanes(mean) / op.width

    squares = splat(0.0)
    for k in range(0, op.width, LANES):
        deviation = if_less(lane_numbers(), op.width - k, load_some(x + k, op.width - k) - mean, 0.0)
        squares = fma(deviation, deviation, squares)
    factor = 1 / np.sqrt(lane(sum_of_lanes(squares), 0) / op.width + op.eps)

    for k in range(0, op.width, LANES):
        remaining = op.width - k
        y = (load_some(x + k, remaining) - mean) * factor * load_some(weight + k, remaining)
        if op.has_bias:
            y = y + load_some(bias + k, remaining)
        if op.add:
            y = y + load_some(out + k, remaining)
        store_some(out + k, y, remaining)
