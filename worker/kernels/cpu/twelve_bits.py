"""Stores bfloat16 weights in 12 bits, as integers. They are a quarter less to read, and twice as fast to multiply.

A weight is `magnitude * multiplier * scale`. The magnitude is its 8 significant bits, the multiplier is a signed power
of two up to 64, and each group of 128 weights has a power of two as its scale. So all but a group's smallest weights
are exact. Those, about 3 in 100, are rounded to the scale, which is typically 1/8000 of the largest.
"""

import math
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np
import torch
from numba import int64
from torch import Tensor
from torch.nn.functional import pad

from worker.kernels.cpu.compiler import inlined
from worker.kernels.cpu.encodings import BFLOAT16_IN_12_BITS, MULTIPLIERS
from worker.kernels.cpu.linear import to_panels
from worker.kernels.cpu.llvm import LANES
from worker.kernels.cpu.packing import PackedWeight
from worker.kernels.cpu.rounding import MAX_WEIGHT_NORM
from worker.kernels.cpu.vector import Pointer, lane, load
from worker.kernels.operands import Linear

GROUP_SIZE = BFLOAT16_IN_12_BITS.max_group_size
LINE_INPUTS = 8
LINE_WORDS = 3  # for each output
MAX_SHIFT = 6
NEGATIVE = 8  # in a multiplier's code, whose other bits are its shift

# Of bfloat16.
FRACTION_BITS = 7
MAX_EXPONENT = 255  # which infinity and NaN have
NAN = 0x7FC0


def pack(weight: Tensor, layer: Linear, run: Callable[[Callable[[Any, int], None], Any, int], None]) -> PackedWeight:
    """Pack a bfloat16 weight. `run` runs a kernel's tasks."""
    num_outputs, num_inputs = weight.shape
    if num_inputs % LANES:
        weight = pad(weight, (0, -num_inputs % LANES))
    weight = weight.contiguous()
    width = weight.shape[1]
    words = torch.empty(num_outputs, width // LINE_INPUTS * LINE_WORDS, dtype=torch.int32)
    scales = torch.empty(num_outputs, math.ceil(width / GROUP_SIZE), dtype=torch.bfloat16)
    run(encode, EncodeArgs(weight, words.view(torch.uint8), scales, width, scales.shape[1]), num_outputs)
    return PackedWeight(
        BFLOAT16_IN_12_BITS, to_panels(words, layer), to_panels(scales, layer), GROUP_SIZE, torch.ones(num_inputs)
    )


class EncodeArgs(NamedTuple):
    weight: Pointer  # read as its bits, as `scales` is written
    codes: Pointer
    scales: Pointer
    width: int
    num_groups: int


def encode(arguments: Pointer, row: int) -> None:
    """Encode one output's weights."""
    op: EncodeArgs = arguments[0]
    for group in range(op.num_groups):
        start = row * op.width + group * GROUP_SIZE
        count = min(GROUP_SIZE, op.width - group * GROUP_SIZE)
        weights = op.weight + start
        base = _base_exponent(weights, count)
        op.scales[row * op.num_groups + group] = (base - FRACTION_BITS) << FRACTION_BITS if base < MAX_EXPONENT else NAN

        for first in range(0, count, LINE_INPUTS):
            line = op.codes + (start + first) * 3 // 2
            for k in range(LINE_INPUTS // 2):
                low_magnitude, low_code = _split(weights[first + k], base)
                high_magnitude, high_code = _split(weights[first + k + 4], base)
                line[_byte_in_word(k)] = low_magnitude
                line[_byte_in_word(k) + 4] = high_magnitude
                line[_byte_in_word(k) + 8] = low_code | high_code << 4


@inlined
def _byte_in_word(k: int) -> int:
    """Return where the `k`th of four inputs lies: the first two are the low bytes of a word's halves."""
    return k % 2 * 2 + k // 2


@inlined
def _base_exponent(weights: Pointer, count: int) -> int:
    """Return the exponent of the weights whose multiplier is 1. It is `MAX_EXPONENT` if any is not finite."""
    highest = 0
    for k in range(count):
        highest = max(highest, weights[k] >> FRACTION_BITS & MAX_EXPONENT)
    if highest == MAX_EXPONENT:
        return MAX_EXPONENT
    base = max(highest - MAX_SHIFT, FRACTION_BITS + 1)  # the scale is no subnormal
    squares = 0
    for k in range(count):
        magnitude, code = _split(weights[k], base)
        squares += (magnitude << code % NEGATIVE) ** 2
    while squares > MAX_WEIGHT_NORM**2:
        squares //= 4
        base += 1
    return base


@inlined
def _split(bits: int, base: int) -> tuple[int, int]:
    """Return a weight's magnitude, and the code of its multiplier."""
    bits = int64(bits)  # numba would mix signed and unsigned integers into floats
    exponent = bits >> FRACTION_BITS & MAX_EXPONENT
    significand = bits & 0x7F | 0x80 if exponent else 0
    shift = exponent - base
    lost_bits = min(max(-shift, 0), 9)
    magnitude = ((2 * significand >> lost_bits) + 1) // 2  # rounded to the nearest
    return magnitude, max(shift, 0) + (bits >> 15) * NEGATIVE


class EmbedArgs(NamedTuple):
    ids: Pointer
    codes: Pointer
    scales: Pointer
    out: Pointer
    width: int
    num_lines: int
    num_groups: int
    add: int


def embed(arguments: Pointer, row: int) -> None:
    """Look up one token's embedding in a packed table, which a tied LM head shares."""
    op: EmbedArgs = arguments[0]
    panel, column = divmod(op.ids[row], LANES)
    out = op.out + row * op.width
    for group in range(op.num_groups):
        scale = lane(load(op.scales + (panel * op.num_groups + group) * LANES), column)
        for k in range(group * GROUP_SIZE, min((group + 1) * GROUP_SIZE, op.width)):
            line = op.codes + (panel * op.num_lines + k // LINE_INPUTS) * LINE_WORDS * LANES * 4
            half = k % LINE_INPUTS // 4
            at = column * 4 + _byte_in_word(k % 4)
            code = line[2 * LANES * 4 + at] >> 4 * half & 0xF
            value = np.float32(line[half * LANES * 4 + at] * MULTIPLIERS[code]) * scale
            out[k] = out[k] + value if op.add else value
