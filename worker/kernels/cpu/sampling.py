"""Temperature, top-k, top-p, min-p and the draw in one call, which draws as the plain sampler does.

A token's weight is its probability divided by that of the likeliest token.
"""

import ctypes
from collections.abc import Callable
from functools import cache
from typing import NamedTuple

import numpy as np
import torch
from numba import types
from torch import Tensor

from worker.kernels.cpu.compiler import c_function, compiled, inlined
from worker.kernels.cpu.llvm import LANES
from worker.kernels.cpu.maths import exp, load_some, max_of_lanes, maximum, sum_of_lanes
from worker.kernels.cpu.vector import (
    Pointer,
    Vector,
    fma,
    if_less,
    integer_scratch,
    lane,
    lane_numbers,
    load,
    scratch,
    splat,
)
from worker.kernels.operands import DRAW_BITS, NUM_CANDIDATES, UNDECIDED

NUM_SETTINGS = 5
BLOCK_TOKENS = 4 * LANES


def sample(logits: Tensor, settings: Tensor) -> Tensor:
    """As `worker.kernels.cuda.sampling.sample`, for float32. Where filters leave many tokens, a row is `UNDECIDED`."""
    assert logits.dtype == torch.float32
    assert logits.stride(1) == 1
    num_rows, vocab_size = logits.shape
    out = torch.empty(num_rows, 2, 1)
    _compile()(logits.data_ptr(), settings.data_ptr(), out.data_ptr(), num_rows, vocab_size, logits.stride(0))
    return out


@cache
def _compile() -> Callable[..., None]:
    floats = types.CPointer(types.float32)
    function = c_function(_sample, floats, floats, floats, types.int64, types.int64, types.int64)
    return ctypes.CFUNCTYPE(None, *[ctypes.c_int64] * 6)(function.address)


class Row(NamedTuple):
    logits: Pointer
    vocab_size: int
    block_maxima: Pointer
    num_blocks: int
    best: float


def _sample(logits: Pointer, settings: Pointer, out: Pointer, num_rows: int, vocab_size: int, stride: int) -> None:
    block_maxima = scratch(vocab_size // BLOCK_TOKENS + 1)
    for index in range(num_rows):
        row = _survey(logits + index * stride, vocab_size, block_maxima)
        token, logprob = _sample_row(row, settings + index * NUM_SETTINGS)
        out[2 * index] = token
        out[2 * index + 1] = logprob


@compiled
def _sample_row(row: Row, settings: Pointer) -> tuple[int, float]:
    temperature, top_k, top_p, min_p = settings[0], int(settings[1]), settings[2], settings[3]
    draw = settings[4] / 2**DRAW_BITS
    if not np.isfinite(row.best):
        return 0, np.nan
    if temperature == 0:
        return _first_best(row), -np.log(_total_weight(row, 1.0))
    if top_k or top_p < 1 or min_p:
        return _draw_among_candidates(row, temperature, top_k, top_p, min_p, draw)
    return _draw_among_all(row, temperature, draw)


@inlined
def _load(logits: Pointer, start: int, vocab_size: int) -> Vector:
    if start + LANES <= vocab_size:
        return load(logits + start)
    return if_less(lane_numbers(), vocab_size - start, load_some(logits + start, vocab_size - start), -np.inf)


@compiled
def _survey(logits: Pointer, vocab_size: int, block_maxima: Pointer) -> Row:
    """Find the best logit of each block, and of all. The latter is NaN if any logit is."""
    num_blocks = (vocab_size + BLOCK_TOKENS - 1) // BLOCK_TOKENS
    best = np.float32(-np.inf)
    zero_or_nan = splat(0.0)
    for block in range(num_blocks):
        highest = splat(-np.inf)
        for k in range(0, BLOCK_TOKENS, LANES):
            x = _load(logits, block * BLOCK_TOKENS + k, vocab_size)
            highest = maximum(highest, x)
            zero_or_nan = fma(maximum(x, splat(0.0)), 0.0, zero_or_nan)  # a mask's -inf is fine
        block_maxima[block] = lane(max_of_lanes(highest), 0)
        best = max(best, block_maxima[block])
    return Row(logits, vocab_size, block_maxima, num_blocks, best + lane(sum_of_lanes(zero_or_nan), 0))


@inlined
def _first_best(row: Row) -> int:
    block = 0
    while row.block_maxima[block] != row.best:
        block += 1
    token = block * BLOCK_TOKENS
    while row.logits[token] != row.best:
        token += 1
    return token


@inlined
def _weights(row: Row, start: int, temperature: float) -> Vector:
    return exp((_load(row.logits, start, row.vocab_size) - row.best) / temperature)


@inlined
def _block_weight(row: Row, block: int, temperature: float) -> float:
    total = splat(0.0)
    for k in range(0, BLOCK_TOKENS, LANES):
        total = total + _weights(row, block * BLOCK_TOKENS + k, temperature)
    return np.float64(lane(sum_of_lanes(total), 0))


@compiled
def _total_weight(row: Row, temperature: float) -> float:
    total = 0.0
    for block in range(row.num_blocks):
        total += _block_weight(row, block, temperature)
    return total


@compiled
def _draw_among_all(row: Row, temperature: float, draw: float) -> tuple[int, float]:
    """Inverse transform sampling in the vocabulary's order: first the block, then the token in it."""
    total = _total_weight(row, temperature)
    target = draw * total
    before = 0.0
    block = 0
    while block + 1 < row.num_blocks and before + _block_weight(row, block, temperature) <= target:
        before += _block_weight(row, block, temperature)
        block += 1

    token = block * BLOCK_TOKENS
    for candidate in range(token, token + BLOCK_TOKENS):
        weight = lane(_weights(row, candidate - candidate % LANES, temperature), candidate % LANES)
        if weight > 0 and before <= target:  # so rounding cannot lead past the last token that has a weight
            token = candidate
        before += weight
    return token, (row.logits[token] - row.best) / temperature - np.log(total)


@compiled
def _draw_among_candidates(
    row: Row, temperature: float, top_k: int, top_p: float, min_p: float, draw: float
) -> tuple[int, float]:
    """Filter the best few tokens, and draw with the likeliest first."""
    count = min(NUM_CANDIDATES, row.vocab_size)
    logits = scratch(count)
    ids = integer_scratch(count)
    weights = scratch(count)
    _find_best(row, count, logits, ids)
    for index in range(count):
        weights[index] = np.exp((logits[index] - row.best) / temperature)

    has_top_k = 0 < top_k < row.vocab_size
    num_kept = _with_ties(logits, min(top_k, count), count) if has_top_k else count
    num_in_top_k = num_kept
    if top_p < 1:
        total = _sum(weights, num_kept) if has_top_k else _total_weight(row, temperature)
        num_kept = _with_ties(logits, _num_to_reach(weights, num_kept, top_p * total), count)
    while weights[num_kept - 1] < min_p:
        num_kept -= 1
    if (num_in_top_k if has_top_k else num_kept) == count and logits[count - 1] > -np.inf:
        return UNDECIDED, 0.0

    total = _sum(weights, num_kept)
    drawn = _num_to_reach(weights, num_kept, np.nextafter(draw * total, np.inf)) - 1
    return ids[drawn], (logits[drawn] - row.best) / temperature - np.log(total)


@inlined
def _find_best(row: Row, count: int, logits: Pointer, ids: Pointer) -> None:
    """Write the best logits in descending order, and their ids. Of tied ones, the lower id comes first."""
    # The best blocks' maxima tell how low those logits can be, so that most blocks need not be looked at.
    for index in range(count):
        logits[index] = -np.inf
    for block in range(row.num_blocks):
        _insert(row.block_maxima[block], block, count, logits, ids)
    lowest = logits[count - 1]

    for index in range(count):
        logits[index] = -np.inf
    for block in range(row.num_blocks):
        if row.block_maxima[block] >= lowest:
            for token in range(block * BLOCK_TOKENS, min((block + 1) * BLOCK_TOKENS, row.vocab_size)):
                if row.logits[token] >= lowest:
                    _insert(row.logits[token], token, count, logits, ids)


@inlined
def _insert(logit: float, id_: int, count: int, logits: Pointer, ids: Pointer) -> None:
    if logit <= logits[count - 1]:
        return
    place = count - 1
    while place and logits[place - 1] < logit:
        logits[place] = logits[place - 1]
        ids[place] = ids[place - 1]
        place -= 1
    logits[place] = logit
    ids[place] = id_


@inlined
def _with_ties(logits: Pointer, num_kept: int, count: int) -> int:
    while num_kept < count and logits[num_kept] == logits[num_kept - 1]:
        num_kept += 1
    return num_kept


@inlined
def _sum(weights: Pointer, count: int) -> float:
    total = 0.0
    for index in range(count):
        total += weights[index]
    return total


@inlined
def _num_to_reach(weights: Pointer, count: int, wanted: float) -> int:
    """Return how many of the first weights it takes to reach a sum. That is at least one, and at most `count`."""
    total = 0.0
    for index in range(count):
        total += weights[index]
        if total >= wanted:
            return index + 1
    return count
