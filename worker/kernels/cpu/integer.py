"""Linear layers with integer weights and rounded inputs. A group's sum is exact."""

import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn.functional import pad

from worker.kernels.cpu.compiler import compiled, inlined
from worker.kernels.cpu.linear import BLOCK_ROWS, LinearArgs, find_block, finish_block, sums_of_part, to_panels
from worker.kernels.cpu.llvm import LANES
from worker.kernels.cpu.matmul import Rows
from worker.kernels.cpu.pairs import code_bits, dot_pairs, load_codes, to_floats
from worker.kernels.cpu.rounding import Rounded, group_sums, row_scale
from worker.kernels.cpu.tiles import WIDE_PANELS, Tile, in_tiles
from worker.kernels.cpu.vector import Pointer, fma, load, prefetch, scratch, splat, store
from worker.kernels.interface import Linear
from worker.weights.quantized import Quantized

WIDE_ROWS = 1  # unpacking the codes takes the registers that would hold more
MAX_GROUP = 256  # more products of 8 bits by 16 could overflow 32
LINE_BYTES = 4 * LANES
FETCH_BYTES = 1024


@dataclass(frozen=True)
class Packed:
    """A line's lowest bits are a panel's codes for two inputs, its next bits those for the next two, and so on."""

    codes: Tensor  # [members, panels, parts, lines, 16, 2] words of 16 bits, as bytes whose type tells a code's bits
    grid: Tensor  # [members, panels, parts, groups × (scale, zero), 16]
    group_size: int
    order: Tensor | None
    column_scales: Tensor

    @property
    def num_groups(self) -> int:
        return self.grid.shape[3] // 2

    @property
    def nbytes(self) -> int:
        return self.codes.nbytes + self.grid.nbytes


def pack(weight: Quantized, layer: Linear, place: Callable[[Tensor], Tensor]) -> Packed:
    num_inputs, per_word = weight.codes.shape[1], 16 // weight.bits
    group_size = MAX_GROUP if weight.group_size >= num_inputs else math.gcd(weight.group_size, MAX_GROUP)
    assert group_size % LANES == 0
    groups = torch.arange(0, num_inputs, group_size) // weight.group_size
    grid = to_panels(
        torch.stack([weight.scales, weight.zeros.to(weight.scales.dtype)], dim=2)[:, groups].flatten(1), layer
    )

    fields = pad(weight.codes, (0, -num_inputs % LANES)).unflatten(1, (-1, per_word, 2))
    words = fields[:, :, 0].short()
    for index in range(1, per_word):
        words |= fields[:, :, index].short() << index * weight.bits
    lines = to_panels(words.contiguous().view(torch.int32)[..., 0], layer).contiguous()
    codes = lines.view(torch.uint8 if weight.bits == 8 else torch.int8)
    order = None if weight.order is None else weight.order.int()
    column_scales = torch.ones(num_inputs) if weight.column_scales is None else weight.column_scales
    return Packed(place(codes), place(grid), group_size, order, column_scales)


class IntegerArgs(NamedTuple):
    layer: LinearArgs  # its `x` is the rounded rows, and `num_inputs` their stride
    grid: Pointer
    num_pairs: int
    group_size: int
    num_groups: int


class Panel(NamedTuple):
    codes: Pointer
    grid: Pointer  # for each group: scales, then zeros
    num_bytes: int
    num_groups: int


class Product(NamedTuple):
    x: Rounded
    panel: Panel
    spacing: int  # in panels, to the next that a wide tile reads
    out: Rows


def linear(arguments: Pointer, task: int) -> None:
    op: IntegerArgs = arguments[0]
    layer, num_groups = op.layer, op.num_groups
    block, num_bytes = find_block(layer, task), op.num_pairs * LANES * code_bits(layer.panels) // 4
    x, sums = Rounded(block.x, op.num_pairs, op.group_size), scratch(BLOCK_ROWS * 2 * LANES)
    if not block.num_rows:
        return
    for part in range(layer.num_parts):
        index, out = block.stored_panel * layer.num_parts + part, sums_of_part(layer, sums, part)
        panel = Panel(layer.panels + index * num_bytes, op.grid + index * num_groups * 2 * LANES, num_bytes, num_groups)
        _multiply(Product(x, panel, block.spacing * layer.num_parts, out), block.num_rows, layer.num_panels)
    finish_block(layer, block, sums)


def _line(num_rows: int, num_panels: int) -> Callable[[Rows, Pointer, Pointer], None]:
    @inlined
    def add_line(pairs: Rows, line: Pointer, sums: Pointer) -> None:
        for field in range(16 // code_bits(line)):
            weights = load_codes(line, field * code_bits(line))
            for row in range(num_rows):
                total = sums + row * num_panels * LANES
                store(total, dot_pairs(pairs.first + row * pairs.stride + field, weights, load(total)))

    return add_line


def _tile(num_rows: int, num_panels: int) -> Tile:
    size, add_line = num_rows * num_panels, _line(num_rows, num_panels)

    @inlined
    def multiply_tile(product: Product, first_row: int, share: int, pace: int) -> None:
        x, panel, spacing, out = product
        bits, stride, sums, totals = code_bits(panel.codes), x.rows.stride, scratch(size * LANES), scratch(size * LANES)
        codes, pairs = panel.codes, x.rows.first + first_row * stride
        per_line, group_pairs = 16 // bits, x.group_size // 2
        is_only_tile = pace == LANES
        ahead = codes + (FETCH_BYTES if is_only_tile else panel.num_bytes + share * pace * panel.num_bytes // LANES)
        for index in range(size):
            store(totals + index * LANES, splat(0.0))
        for group in range(panel.num_groups):
            for index in range(size):
                store(sums + index * LANES, splat(0.0))
            for k in range(group * group_pairs, min((group + 1) * group_pairs, x.num_pairs), per_line):
                for column in range(num_panels):
                    offset = column * spacing * panel.num_bytes
                    prefetch(ahead + offset)
                    add_line(Rows(pairs + k, stride), codes + offset, sums + column * LANES)
                codes, ahead = codes + LINE_BYTES, ahead + pace * LINE_BYTES // LANES
            for index in range(size):
                grid = panel.grid + (index % num_panels * spacing * panel.num_groups + group) * 2 * LANES
                prefetch(grid + FETCH_BYTES // 4)
                minus_sum = group_sums(x, first_row + index // num_panels)[group]
                centered = fma(load(grid + LANES), minus_sum, to_floats(load(sums + index * LANES)))
                store(totals + index * LANES, fma(centered, load(grid), load(totals + index * LANES)))
        for index in range(size):
            row, column = divmod(index, num_panels)
            result = load(totals + index * LANES) * row_scale(x, first_row + row)[0]
            store(out.first + (first_row + row) * out.stride + column * LANES, result)

    return multiply_tile


_narrow, _wide = in_tiles(lambda height: _tile(height, 1)), _tile(WIDE_ROWS, WIDE_PANELS)


@compiled
def _multiply(product: Product, num_rows: int, num_panels: int) -> None:
    if num_panels > 1:
        _wide(product, 0, 0, LANES)
    else:
        _narrow(num_rows, product)
