"""Linear layers with 4-bit or 8-bit integer weights, whose inputs `rounding.py` has made 16-bit integers.

The products within a quantization group are summed exactly, in 32 bits. The group's zero point and scale are then
applied to that sum, and not to each weight. Codes with uneven steps (NF4, FP4, MXFP4) are looked up in a table of
16-bit integers, and have no zero points.
"""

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
from worker.kernels.cpu.pairs import code_bits, dot_pairs, has_table, load_codes, look_up_codes, to_floats
from worker.kernels.cpu.rounding import RoundedRows, negated_group_sums, row_scale
from worker.kernels.cpu.tiles import WIDE_PANELS, Tile, in_tiles
from worker.kernels.cpu.vector import Pointer, fma, load, prefetch, scratch, splat, store
from worker.kernels.operands import Linear
from worker.weights.quantized import Quantized

WIDE_ROWS = 1  # unpacking the codes takes the registers that would hold more
MAX_GROUP_SIZE = 256  # more products of 8 bits by 16 could overflow 32
TABLE_GROUP_SIZE = 32
TABLE_MAX = 2040  # this many products by 16 bits fit in 32, and MXFP4's values, in twelfths of the largest, stay exact
WORD_BITS = 16
LINE_BYTES = 4 * LANES
PREFETCH_BYTES = 1024


@dataclass(frozen=True)
class PackedWeight:
    """An integer weight, in panels of 16 outputs.

    A line is one vector of codes. The lowest bits of its words are a panel's codes for two inputs, their next bits
    those for the next two, and so on.
    """

    codes: Tensor  # [members, panels, parts, lines, 16, 2] words of 16 bits, as bytes whose type tells a code's bits
    scales_and_zeros: Tensor  # [members, panels, parts, groups × (scale, zero), 16]. With a table, only scales
    group_size: int
    num_groups: int
    table: Tensor | None  # the low bytes of what 4-bit codes stand for, and then the high bytes
    order: Tensor | None  # the input that each column takes, if they are permuted
    column_scales: Tensor

    @property
    def nbytes(self) -> int:
        return self.codes.nbytes + self.scales_and_zeros.nbytes


def pack(weight: Quantized, layer: Linear, copy: Callable[[Tensor], Tensor]) -> PackedWeight:
    """Lay a weight out for `linear`. `copy` puts each large tensor into the memory where it will stay."""
    num_inputs = weight.codes.shape[1]
    max_group_size = MAX_GROUP_SIZE if weight.table is None else TABLE_GROUP_SIZE
    has_one_group = weight.group_size >= num_inputs
    group_size = max_group_size if has_one_group else math.gcd(weight.group_size, max_group_size)
    assert group_size % LANES == 0
    column_scales = torch.ones(num_inputs) if weight.column_scales is None else weight.column_scales
    table = None
    if weight.table is not None:
        step = weight.table.abs().max() / TABLE_MAX
        table = (weight.table / step).round().short().view(torch.uint8).view(-1, 2).T.contiguous()
        column_scales = column_scales * step
    return PackedWeight(
        codes=copy(_pack_codes(weight, layer)),
        scales_and_zeros=copy(_pack_scales_and_zeros(weight, layer, group_size)),
        group_size=group_size,
        num_groups=math.ceil(num_inputs / group_size),
        table=table,
        order=None if weight.order is None else weight.order.int(),
        column_scales=column_scales,
    )


def _pack_codes(weight: Quantized, layer: Linear) -> Tensor:
    codes_per_word = WORD_BITS // weight.bits
    padded = pad(weight.codes, (0, -weight.codes.shape[1] % LANES))
    fields = padded.unflatten(1, (-1, codes_per_word, 2))
    words = fields[:, :, 0].short()
    for index in range(1, codes_per_word):
        words |= fields[:, :, index].short() << (index * weight.bits)
    word_pairs = words.contiguous().view(torch.int32)[..., 0]
    lines = to_panels(word_pairs, layer).contiguous()
    return lines.view(torch.uint8 if weight.bits == 8 else torch.int8)


def _pack_scales_and_zeros(weight: Quantized, layer: Linear, group_size: int) -> Tensor:
    """Give each group of `group_size` inputs the scale and zero of the weight's group that it lies in."""
    source_groups = torch.arange(0, weight.codes.shape[1], group_size) // weight.group_size
    if weight.table is not None:
        return to_panels(weight.scales[:, source_groups], layer)
    both = torch.stack([weight.scales, weight.zeros.to(weight.scales.dtype)], dim=2)
    return to_panels(both[:, source_groups].flatten(1), layer)


class IntegerArgs(NamedTuple):
    layer: LinearArgs  # its `x` is the rounded rows, and `num_inputs` their stride
    scales_and_zeros: Pointer
    num_pairs: int
    group_size: int
    num_groups: int
    table: Pointer


class Panel(NamedTuple):
    codes: Pointer
    scales_and_zeros: Pointer  # for each group: 16 scales, then 16 zeros
    num_bytes: int  # of its codes
    num_groups: int
    table: Pointer


class Operands(NamedTuple):
    x: RoundedRows
    panel: Panel
    spacing: int  # in panels, to the next that a wide tile reads
    out: Rows


def linear(arguments: Pointer, task: int) -> None:
    """Compute one block of a layer that has integer weights."""
    op: IntegerArgs = arguments[0]
    layer = op.layer
    num_groups = op.num_groups
    block = find_block(layer, task)
    panel_bytes = op.num_pairs * LANES * code_bits(layer.panels) // 4  # two codes a pair, eight bits a byte
    x = RoundedRows(block.x, op.num_pairs, op.group_size)
    sums = scratch(BLOCK_ROWS * 2 * LANES)
    if not block.num_rows:
        return
    for part in range(layer.num_parts):
        index = block.stored_panel * layer.num_parts + part
        out = sums_of_part(layer, sums, part)
        codes = layer.panels + index * panel_bytes
        scales_and_zeros = op.scales_and_zeros + index * num_groups * _group_stride(op.table)
        panel = Panel(codes, scales_and_zeros, panel_bytes, num_groups, op.table)
        _multiply(Operands(x, panel, block.spacing * layer.num_parts, out), block.num_rows, layer.num_panels)
    finish_block(layer, block, sums)


@inlined
def _group_stride(table: Pointer) -> int:
    """Return how many numbers a panel's group has in `scales_and_zeros`."""
    return LANES if has_table(table) else 2 * LANES


def _make_add_line(num_rows: int, num_panels: int) -> Callable[[Rows, Pointer, Pointer, Pointer], None]:
    """Build the function that adds each row's products with one line of codes to that row's integer sums."""

    @inlined
    def add_line(pairs: Rows, line: Pointer, table: Pointer, sums: Pointer) -> None:
        for field in range(WORD_BITS // code_bits(line)):
            shift = field * code_bits(line)
            weights = look_up_codes(line, shift, table) if has_table(table) else load_codes(line, shift)
            for row in range(num_rows):
                total = sums + row * num_panels * LANES
                store(total, dot_pairs(pairs.first + row * pairs.stride + field, weights, load(total)))

    return add_line


def _make_tile(num_rows: int, num_panels: int) -> Tile:
    """Build the micro-kernel for a tile of this size."""
    num_vectors = num_rows * num_panels
    add_line = _make_add_line(num_rows, num_panels)

    @inlined
    def multiply_tile(operands: Operands, first_row: int, tile_index: int, prefetch_step: int) -> None:
        x, panel, spacing, out = operands
        bits = code_bits(panel.codes)
        stride = x.rows.stride
        sums = scratch(num_vectors * LANES)  # integers, over one group
        totals = scratch(num_vectors * LANES)  # floats, over all groups
        codes = panel.codes
        pairs = x.rows.first + first_row * stride
        pairs_per_line = WORD_BITS // bits
        pairs_per_group = x.group_size // 2

        # A lone tile prefetches a little way ahead. Several tiles each prefetch a share of the next panel.
        is_only_tile = prefetch_step == LANES
        if is_only_tile:
            distance = PREFETCH_BYTES
        else:
            distance = panel.num_bytes + tile_index * prefetch_step * panel.num_bytes // LANES
        ahead = codes + distance

        for index in range(num_vectors):
            store(totals + index * LANES, splat(0.0))
        for group in range(panel.num_groups):
            for index in range(num_vectors):
                store(sums + index * LANES, splat(0.0))
            for k in range(group * pairs_per_group, min((group + 1) * pairs_per_group, x.num_pairs), pairs_per_line):
                for column in range(num_panels):
                    offset = column * spacing * panel.num_bytes
                    prefetch(ahead + offset)
                    add_line(Rows(pairs + k, stride), codes + offset, panel.table, sums + column * LANES)
                codes = codes + LINE_BYTES
                ahead = ahead + prefetch_step * LINE_BYTES // LANES

            # total += scale * (sum of code * input - zero * sum of input)
            for index in range(num_vectors):
                stored_group = index % num_panels * spacing * panel.num_groups + group
                scales = panel.scales_and_zeros + stored_group * _group_stride(panel.table)
                prefetch(scales + PREFETCH_BYTES // 4)
                minus_sum = negated_group_sums(x, first_row + index // num_panels)[group]
                centered = to_floats(load(sums + index * LANES))
                centered = centered if has_table(panel.table) else fma(load(scales + LANES), minus_sum, centered)
                store(totals + index * LANES, fma(centered, load(scales), load(totals + index * LANES)))

        for index in range(num_vectors):
            row, column = divmod(index, num_panels)
            result = load(totals + index * LANES) * row_scale(x, first_row + row)[0]
            store(out.first + (first_row + row) * out.stride + column * LANES, result)

    return multiply_tile


_multiply_narrow = in_tiles(lambda height: _make_tile(height, 1))
_multiply_wide = _make_tile(WIDE_ROWS, WIDE_PANELS)


@compiled
def _multiply(operands: Operands, num_rows: int, num_panels: int) -> None:
    if num_panels > 1:
        _multiply_wide(operands, 0, 0, LANES)
    else:
        _multiply_narrow(num_rows, operands)
