"""Dynamic quantization of a linear layer's inputs, to integers of 16 or 8 bits.

Each group of a row has a scale of its own. So a row does not depend on its batch, and the outliers that language
models have coarsen only their neighbours.
"""

from typing import NamedTuple

import numpy as np

from worker.kernels.cpu.compiler import inlined
from worker.kernels.cpu.dots import store_inputs, store_start
from worker.kernels.cpu.encodings import HEADER_WORDS, Encoding
from worker.kernels.cpu.llvm import LANES
from worker.kernels.cpu.maths import (
    SMALLEST_RANGE,
    load_some,
    magnitude,
    max_of_lanes,
    maximum,
    round_whole,
    sum_of_lanes,
)
from worker.kernels.cpu.matmul import Rows
from worker.kernels.cpu.vector import Pointer, fma, lane, load, rotate, scratch, splat, store

# A group's dot product is at most the product of these Euclidean norms, which fits in 32 bits.
MAX_INPUT_NORM = 65_000
MAX_WEIGHT_NORM = 32_700

# The words before a group's inputs.
SCALE = 0
NEGATED_SUM = 1  # of its inputs, scaled
START = 2  # for `first_sums`


class RoundedRows(NamedTuple):
    """Rounded inputs, as `[groups, rows, words]`. A tile's rows so lie side by side, at a constant distance."""

    first: Pointer
    num_rows: int
    width: int  # a multiple of 16. The last group may be short
    group_size: int
    encoding: Encoding


@inlined
def find_group(x: RoundedRows, group: int, row: int) -> Pointer:
    return x.first + (group * x.num_rows + row) * x.encoding.row_words


@inlined
def num_words(x: RoundedRows, group: int) -> int:
    """Return the number of words that a row's inputs take in this group."""
    return min(x.group_size, x.width - group * x.group_size) // x.encoding.word_inputs


class RoundArgs(NamedTuple):
    x: Rows
    order: Pointer  # the input that each column takes
    has_order: int
    column_scales: Pointer
    num_columns: int  # more than those of `x`, if some only pad
    num_groups: int
    out: RoundedRows


def round_inputs(arguments: Pointer, row: int) -> None:
    """Round one row."""
    op: RoundArgs = arguments[0]
    out = op.out
    source = op.x.first + row * op.x.stride
    x = scratch(out.width)
    if op.has_order:
        for k in range(op.num_columns):
            x[k] = source[op.order[k]]
        source = x

    # Two loops, so that no group waits for the long chain of instructions that ends in its scale.
    for group in range(op.num_groups):
        start = group * out.group_size
        largest = splat(SMALLEST_RANGE)
        squares = splat(0.0)
        for k in range(start, min(start + out.group_size, out.width), LANES):
            values = load_some(source + k, op.num_columns - k) * load_some(op.column_scales + k, op.num_columns - k)
            store(x + k, values)
            largest = maximum(largest, magnitude(values))
            # Plain codes are too small to need a bound on the norm. Then only a NaN or infinity counts.
            squares = fma(values, splat(0.0) if out.encoding.has_zeros else values, squares)
        by_range = lane(max_of_lanes(largest), 0) * np.float32(1 / (2 ** (out.encoding.input_bits - 1) - 1))
        by_norm = np.sqrt(lane(sum_of_lanes(squares), 0)) * np.float32(1 / MAX_INPUT_NORM)
        find_group(out, group, row)[SCALE] = by_range if by_norm < by_range else by_norm  # a NaN stays
    for group in range(op.num_groups):
        _round_group(x + group * out.group_size, num_words(out, group), find_group(out, group, row), out.encoding)


@inlined
def _round_group(x: Pointer, count: int, out: Pointer, encoding: Encoding) -> None:
    """Write `count` words of inputs and the rest of their header, which has its scale."""
    inverse = np.float32(1) / out[SCALE]
    totals = splat(0.0)
    for word in range(0, count, LANES // encoding.word_inputs):
        whole = round_whole(load(x + word * encoding.word_inputs) * inverse)
        store_inputs(out + HEADER_WORDS + word, whole, encoding)
        totals = totals + whole
    if encoding.has_zeros:
        totals = totals + rotate(totals, 8)
        totals = totals + rotate(totals, 4)
        totals = totals + rotate(totals, 1)
        store_start(out + START, totals)
        out[NEGATED_SUM] = -(lane(totals, 0) + lane(totals, 2)) * out[SCALE]
