"""Linear layers with integer weights.

Each row of inputs is first rounded to 16-bit integers, on a scale of its own. Unlike 8 bits, that has room for the
outliers that language models have. A group's sum is then exact, and no row depends on its batch.
"""

import math
from collections.abc import Callable
from dataclasses import replace
from typing import NamedTuple

import torch
from torch.nn.functional import pad

from worker.kernels.cpu.compiler import compiled, inlined
from worker.kernels.cpu.linear import BLOCK_ROWS, LinearArgs, find_block, finish_block, sums_of_part, to_panels
from worker.kernels.cpu.llvm import LANES
from worker.kernels.cpu.maths import load_some, magnitude, max_of_lanes, maximum, round_whole, sum_of_lanes
from worker.kernels.cpu.matmul import WIDE_PANELS, Rows
from worker.kernels.cpu.pairs import code_bits, dot_pairs, load_codes, store_pairs, to_floats
from worker.kernels.cpu.vector import Pointer, fma, if_less, lane, load, prefetch, scratch, splat, store
from worker.weights.quantized import Quantized

TILE_ROWS, WIDE_ROWS = 4, 1  # unpacking the codes takes the registers that would hold more
LARGEST = 2**15 - 1
MAX_GROUP = 256  # more products of 8 bits by 16 could overflow 32
LINE_BYTES = 4 * LANES
FETCH_BYTES = 1024


def pack(weight: Quantized, gated: bool) -> Quantized:
    """Codes become `[panels, parts, lines, 16, 2]` words of 16 bits, and `scales` gets the zeros beside it.

    A line's lowest bits are a panel's codes for two inputs, its next bits those for the next two, and so on.
    """
    num_inputs, per_word = weight.codes.shape[1], 16 // weight.bits
    group_size = MAX_GROUP if weight.group_size >= num_inputs else math.gcd(weight.group_size, MAX_GROUP)
    assert group_size % LANES == 0
    groups = torch.arange(0, num_inputs, group_size) // weight.group_size
    grid = to_panels(torch.stack([weight.scales, weight.zeros], dim=2)[:, groups].flatten(1), gated)

    fields = pad(weight.codes, (0, -num_inputs % LANES)).unflatten(1, (-1, per_word, 2))
    words = fields[:, :, 0].short()
    for index in range(1, per_word):
        words |= fields[:, :, index].short() << index * weight.bits
    lines = to_panels(words.view(torch.int32)[..., 0], gated).contiguous()
    codes = lines.view(torch.uint8 if weight.bits == 8 else torch.int8)
    order = None if weight.order is None else weight.order.int()
    return replace(weight, codes=codes, scales=grid, zeros=torch.empty(0), group_size=group_size, order=order)


class Rounded(NamedTuple):
    """Rows of inputs, in pairs of integers. After a row's pairs come its scale and its groups' sums, negated."""

    rows: Rows
    num_pairs: int
    group_size: int


class RoundArgs(NamedTuple):
    x: Rows
    order: Pointer
    permutes: int
    out: Rounded


def round_inputs(arguments: Pointer, row: int) -> None:
    op: RoundArgs = arguments[0]
    width, out = op.x.stride, op.out
    x, pairs = op.x.first + row * width, out.rows.first + row * out.rows.stride
    if op.permutes:
        source, x = x, scratch(width)
        for k in range(width):
            x[k] = source[op.order[k]]

    peak, taint = splat(1e-30), splat(0.0)  # `taint` turns NaN if an input is not finite, and so spoils the row
    for k in range(0, width, LANES):
        values = load_some(x + k, width - k)
        peak, taint = maximum(peak, magnitude(values)), fma(values, 0.0, taint)
    peak = max_of_lanes(peak)
    pairs[out.num_pairs] = lane(peak / LARGEST + sum_of_lanes(taint), 0)

    for group, start in enumerate(range(0, width, out.group_size)):
        total = splat(0.0)
        for k in range(start, min(start + out.group_size, width), LANES):
            whole = round_whole(load_some(x + k, width - k) * (LARGEST / peak))
            store_pairs(pairs + k // 2, if_less(whole, LARGEST + 1, whole, 0.0))  # a NaN has no integer
            total = total + whole
        pairs[out.num_pairs + 1 + group] = -lane(sum_of_lanes(total), 0)


class IntegerArgs(NamedTuple):
    layer: LinearArgs  # its `x` is the rounded rows, and `num_inputs` their stride
    grid: Pointer
    num_pairs: int
    group_size: int


class Panel(NamedTuple):
    codes: Pointer
    grid: Pointer  # for each group: scales, then zeros
    num_bytes: int
    num_groups: int


def linear(arguments: Pointer, task: int) -> None:
    op: IntegerArgs = arguments[0]
    layer, num_groups = op.layer, (2 * op.num_pairs + op.group_size - 1) // op.group_size
    block, num_bytes = find_block(layer, task), op.num_pairs * LANES * code_bits(layer.panels) // 4
    x, sums = Rounded(block.x, op.num_pairs, op.group_size), scratch(BLOCK_ROWS * 2 * LANES)
    for part in range(layer.num_parts):
        index, out = block.panel * layer.num_parts + part, sums_of_part(layer, sums, part)
        panel = Panel(layer.panels + index * num_bytes, op.grid + index * num_groups * 2 * LANES, num_bytes, num_groups)
        _multiply(x, block.num_rows, panel, block.spacing * layer.num_parts if layer.num_panels > 1 else 0, out)
    finish_block(layer, block, sums)


def _tile(num_rows: int, num_panels: int) -> Callable[[Rounded, int, Panel, int, Rows], None]:
    size = num_rows * num_panels

    @inlined
    def multiply_tile(x: Rounded, first_row: int, panel: Panel, spacing: int, out: Rows) -> None:
        bits, stride, sums, totals = code_bits(panel.codes), x.rows.stride, scratch(size * LANES), scratch(size * LANES)
        codes, pairs = panel.codes, x.rows.first + first_row * stride
        per_line, group_pairs, ahead = 16 // bits, x.group_size // 2, panel.num_bytes if num_rows > 2 else FETCH_BYTES
        for index in range(size):
            store(totals + index * LANES, splat(0.0))
        for group in range(panel.num_groups):
            for index in range(size):
                store(sums + index * LANES, splat(0.0))
            for k in range(group * group_pairs, min((group + 1) * group_pairs, x.num_pairs), per_line):
                for column in range(num_panels):
                    line = codes + column * spacing * panel.num_bytes
                    prefetch(line + ahead)
                    for field in range(per_line):
                        weights = load_codes(line, field * bits)
                        for row in range(num_rows):
                            total = sums + (row * num_panels + column) * LANES
                            store(total, dot_pairs(pairs + row * stride + k + field, weights, load(total)))
                codes = codes + LINE_BYTES
            for index in range(size):
                grid = panel.grid + (index % num_panels * spacing * panel.num_groups + group) * 2 * LANES
                prefetch(grid + FETCH_BYTES // 4)
                minus_sum = pairs[index // num_panels * stride + x.num_pairs + 1 + group]
                centered = fma(load(grid + LANES), minus_sum, to_floats(load(sums + index * LANES)))
                store(totals + index * LANES, fma(centered, load(grid), load(totals + index * LANES)))
        for index in range(size):
            row, column = divmod(index, num_panels)
            result = load(totals + index * LANES) * pairs[row * stride + x.num_pairs]
            store(out.first + (first_row + row) * out.stride + column * LANES, result)

    return multiply_tile


_tile_1, _tile_2, _tile_3, _tile_4 = (_tile(rows + 1, 1) for rows in range(TILE_ROWS))
_wide = _tile(1, WIDE_PANELS)


@compiled
def _multiply(x: Rounded, num_rows: int, panel: Panel, spacing: int, out: Rows) -> None:
    for row in range(0, num_rows, TILE_ROWS):
        arguments, height = (x, row, panel, spacing, out), num_rows - row
        if spacing:
            _wide(*arguments)
        elif height >= 4:
            _tile_4(*arguments)
        elif height == 3:
            _tile_3(*arguments)
        elif height == 2:
            _tile_2(*arguments)
        else:
            _tile_1(*arguments)
