"""Rounds the inputs of a layer that has integer weights.

Each row becomes 16-bit integers, on a scale of its own, so it does not depend on its batch. Unlike 8 bits, that has
room for the outliers that language models have.
"""

from typing import NamedTuple

from worker.kernels.cpu.compiler import inlined
from worker.kernels.cpu.llvm import LANES
from worker.kernels.cpu.maths import load_some, magnitude, max_of_lanes, maximum, round_whole, sum_of_lanes
from worker.kernels.cpu.matmul import Rows
from worker.kernels.cpu.pairs import store_pairs
from worker.kernels.cpu.vector import Pointer, fma, if_less, lane, load, scratch, splat, store

LARGEST = 2**15 - 1


class Rounded(NamedTuple):
    """Rows of inputs, in pairs of integers. After a row's pairs come its scale and its groups' sums, negated."""

    rows: Rows
    num_pairs: int
    group_size: int


@inlined
def row_scale(x: Rounded, row: int) -> Pointer:
    return x.rows.first + row * x.rows.stride + x.num_pairs


@inlined
def group_sums(x: Rounded, row: int) -> Pointer:
    return row_scale(x, row) + 1


class RoundArgs(NamedTuple):
    x: Rows
    order: Pointer
    permutes: int
    column_scales: Pointer
    width: int  # more than that of `x`, if some columns only pad
    out: Rounded


def round_inputs(arguments: Pointer, row: int) -> None:
    op: RoundArgs = arguments[0]
    width, out = op.width, op.out
    source, pairs = op.x.first + row * op.x.stride, out.rows.first + row * out.rows.stride
    x = scratch(2 * out.num_pairs)
    if op.permutes:
        for k in range(width):
            x[k] = source[op.order[k]]
        source = x

    peak, taint = splat(1e-30), splat(0.0)  # `taint` turns NaN if an input is not finite, and so spoils the row
    for k in range(0, width, LANES):
        values = load_some(source + k, width - k) * load_some(op.column_scales + k, width - k)
        store(x + k, values)
        peak, taint = maximum(peak, magnitude(values)), fma(values, 0.0, taint)
    peak = max_of_lanes(peak)
    row_scale(out, row)[0] = lane(peak / LARGEST + sum_of_lanes(taint), 0)

    for group, start in enumerate(range(0, width, out.group_size)):
        total = splat(0.0)
        for k in range(start, min(start + out.group_size, width), LANES):
            whole = round_whole(load(x + k) * (LARGEST / peak))
            store_pairs(pairs + k // 2, if_less(whole, LARGEST + 1, whole, 0.0))  # a NaN has no integer
            total = total + whole
        group_sums(out, row)[group] = -lane(sum_of_lanes(total), 0)
