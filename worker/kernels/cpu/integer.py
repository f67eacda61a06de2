"""Linear layers in integer arithmetic, on the weights of `packing.py` and the inputs of `rounding.py`.

The products within a group are summed exactly. The scales and the zero point are then applied to that sum, and not
to each weight. One row decodes weights straight into registers. More rows decode each group once, and share it.
"""

from typing import NamedTuple

from worker.kernels.cpu.compiler import compiled, inlined
from worker.kernels.cpu.dots import CODE_MIDDLE, dot, first_sums, to_floats
from worker.kernels.cpu.encodings import HEADER_WORDS, VECTOR_BYTES, Encoding, decode
from worker.kernels.cpu.linear import BLOCK_ROWS, LinearArgs, find_block, finish_block, sums_of_part
from worker.kernels.cpu.llvm import LANES
from worker.kernels.cpu.matmul import Rows
from worker.kernels.cpu.rounding import (
    NEGATED_SUM,
    SCALE,
    START,
    RoundedRows,
    find_group,
    num_words,
)
from worker.kernels.cpu.tiles import WIDE_PANELS, Tile, cut_into_tiles, in_tiles
from worker.kernels.cpu.vector import Pointer, Vector, fma, load, prefetch, scratch, splat, store

WIDE_ROWS = 1  # decoding takes the registers that would hold more
WIDE_PREFETCH_BYTES = 1024  # in each of the panels
PREFETCH_BYTES = 3072
PREFETCH_SCALES = 256
MAX_GROUP_VECTORS = 64


class IntegerArgs(NamedTuple):
    layer: LinearArgs  # its `panels` are the codes
    x: RoundedRows
    scales: Pointer
    num_groups: int
    table: Pointer


class Panel(NamedTuple):
    codes: Pointer
    scales: Pointer  # for each group: 16 scales, and then any 16 zeros


def linear(arguments: Pointer, task: int) -> None:
    """Compute one block of a layer."""
    op: IntegerArgs = arguments[0]
    layer = op.layer
    block = find_block(layer, task)
    sums = scratch(BLOCK_ROWS * 2 * LANES)
    if not block.num_rows:
        return
    for part in range(layer.num_parts):
        index = block.stored_panel * layer.num_parts + part
        out = sums_of_part(layer, sums, part)
        if layer.num_panels > 1:
            _multiply_wide(op, block.first_row, index, block.spacing * layer.num_parts, out.first)
        else:
            _multiply(op, block.first_row, block.num_rows, index, out)
    finish_block(layer, block, sums)


@inlined
def _find_panel(op: IntegerArgs, index: int) -> Panel:
    encoding = op.x.encoding
    num_bytes = op.x.width * LANES * encoding.weight_bits // 8
    return Panel(op.layer.panels + index * num_bytes, op.scales + index * op.num_groups * _scales_per_group(encoding))


@inlined
def _scales_per_group(encoding: Encoding) -> int:
    return 2 * LANES if encoding.has_zeros else LANES


@inlined
def _load_zeros(scales: Pointer, encoding: Encoding) -> Vector:
    if not encoding.has_zeros:
        return splat(0.0)
    return load(scales + LANES) - (CODE_MIDDLE if encoding.input_bits == 8 else 0)  # the sums have started there


@inlined
def _add_group(
    total: Pointer, sums: Vector, inputs: Pointer, scales: Vector, zeros: Vector, encoding: Encoding
) -> None:
    """total += scale * (sum of code * input - zero * sum of input)"""
    centered = to_floats(sums, encoding) * inputs[SCALE]
    if encoding.has_zeros:
        centered = fma(zeros, inputs[NEGATED_SUM], centered)
    store(total, fma(centered, scales, load(total)))


@compiled
def _multiply_wide(op: IntegerArgs, row: int, first_panel: int, spacing: int, out: Pointer) -> None:
    """Multiply one row by several panels that are `spacing` apart, and write the results side by side."""
    encoding = op.x.encoding
    sums = scratch(WIDE_PANELS * LANES)
    for column in range(WIDE_PANELS):
        store(out + column * LANES, splat(0.0))
    offset = 0  # in each panel's codes
    for group in range(op.num_groups):
        inputs = find_group(op.x, group, row)
        for column in range(WIDE_PANELS):
            store(sums + column * LANES, first_sums(inputs + START, encoding))

        for word in range(0, num_words(op.x, group), encoding.line_vectors):
            for column in range(WIDE_PANELS):
                line = _find_panel(op, first_panel + column * spacing).codes + offset
                _add_line(sums + column * LANES, inputs + HEADER_WORDS + word, line, op.table, encoding)
            offset += encoding.line_bytes

        for column in range(WIDE_PANELS):
            scales = _find_panel(op, first_panel + column * spacing).scales + group * _scales_per_group(encoding)
            prefetch(scales + PREFETCH_SCALES)
            zeros = _load_zeros(scales, encoding)
            _add_group(out + column * LANES, load(sums + column * LANES), inputs, load(scales), zeros, encoding)


@inlined
def _add_line(sums: Pointer, words: Pointer, line: Pointer, table: Pointer, encoding: Encoding) -> None:
    for at in range(0, encoding.line_bytes, VECTOR_BYTES):
        prefetch(line + at + WIDE_PREFETCH_BYTES)
    for index in range(encoding.line_vectors):
        store(sums, dot(words + index, decode(line, index, table, encoding), load(sums), encoding))


class Operands(NamedTuple):
    """What a tile needs to add one group's products to `out`."""

    inputs: Pointer  # of the first row
    weights: Pointer  # decoded
    num_words: int
    scales_and_zeros: Pointer  # in float32
    out: Rows
    upcoming: Pointer  # the codes to prefetch meanwhile
    encoding: Encoding


def _make_tile(num_rows: int) -> Tile:
    """Build the micro-kernel for a tile of this height."""

    @inlined
    def multiply_tile(operands: Operands, first_row: int, tile_index: int, prefetch_step: int) -> None:
        inputs, weights, count, scales_and_zeros, out, upcoming, encoding = operands
        stride = encoding.row_words
        inputs = inputs + first_row * stride
        step_bytes = (prefetch_step * encoding.line_bytes // encoding.line_vectors + LANES - 1) // LANES
        ahead = upcoming + tile_index * count * step_bytes
        sums = scratch(num_rows * LANES)
        for row in range(num_rows):
            store(sums + row * LANES, first_sums(inputs + row * stride + START, encoding))

        for word in range(count):
            prefetch(ahead + word * step_bytes)
            vector = load(weights + word * LANES)
            for row in range(num_rows):
                total = sums + row * LANES
                store(total, dot(inputs + row * stride + HEADER_WORDS + word, vector, load(total), encoding))

        for row in range(num_rows):
            total = out.first + (first_row + row) * out.stride
            scales, zeros = load(scales_and_zeros), load(scales_and_zeros + LANES)
            _add_group(total, load(sums + row * LANES), inputs + row * stride, scales, zeros, encoding)

    return multiply_tile


_run_tiles = in_tiles(_make_tile)


@compiled
def _multiply(op: IntegerArgs, first_row: int, num_rows: int, panel: int, out: Rows) -> None:
    """Multiply any number of rows by one panel."""
    encoding = op.x.encoding
    line, scales = _find_panel(op, panel)
    tiling = cut_into_tiles(num_rows)
    weights = scratch(MAX_GROUP_VECTORS * LANES)
    scales_and_zeros = scratch(2 * LANES)
    for row in range(num_rows):
        store(out.first + row * out.stride, splat(0.0))
    for group in range(op.num_groups):
        count = num_words(op.x, group)
        upcoming = line + PREFETCH_BYTES
        for word in range(0, count, encoding.line_vectors):
            for index in range(encoding.line_vectors):
                store(weights + (word + index) * LANES, decode(line, index, op.table, encoding))
            line = line + encoding.line_bytes

        prefetch(scales + PREFETCH_SCALES)
        store(scales_and_zeros, load(scales))
        store(scales_and_zeros + LANES, _load_zeros(scales, encoding))
        scales = scales + _scales_per_group(encoding)
        inputs = find_group(op.x, group, first_row)
        _run_tiles(tiling, Operands(inputs, weights, count, scales_and_zeros, out, upcoming, encoding))
