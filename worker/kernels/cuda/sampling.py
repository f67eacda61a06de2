"""Temperature, top-k, top-p, min-p and the draw in one kernel, which does not sort the vocabulary.

Top-k and top-p each keep the logits from some threshold up, so the kernel searches for that threshold, two of its bits
in each pass over the row. A row has a program to itself, and so its token does not depend on the batch.

A token's weight is its probability divided by that of the likeliest token.
"""

import math

import torch
import triton
import triton.language as tl
from torch import Tensor

from worker.kernels.operands import DRAW_BITS, NUM_CANDIDATES, WEIGHT_BITS

TILE_SIZE = 8192
NUM_SETTINGS = tl.constexpr(5)
INF = tl.constexpr(math.inf)
WEIGHT_SCALE = tl.constexpr(2.0**WEIGHT_BITS)
NUM_DRAWS = tl.constexpr(2**DRAW_BITS)
MAX_CANDIDATES = tl.constexpr(NUM_CANDIDATES)


def sample(logits: Tensor, settings: Tensor) -> Tensor:
    """Return `[rows, 2, 1]` in float32: each row's token and its logprob, which is NaN if the logits are not finite.

    `settings` is `[rows, 5]` in float32: temperature, top-k, top-p, min-p, and a draw of `DRAW_BITS` random bits.
    A temperature of 0 is greedy, and a top-k of 0 is none.
    """
    num_rows, vocab_size = logits.shape
    out = logits.new_empty(num_rows, 2, 1, dtype=torch.float32)
    tile_size = min(TILE_SIZE, triton.next_power_of_2(vocab_size))
    _sample[(num_rows,)](
        logits=logits,
        settings=settings,
        candidates=logits.new_empty(num_rows, NUM_CANDIDATES, dtype=torch.int32),
        out=out,
        stride=logits.stride(0),
        vocab_size=vocab_size,
        tile_size=tile_size,
        max_tiles=triton.next_power_of_2(triton.cdiv(vocab_size, tile_size)),
        num_warps=max(1, tile_size // 512),
    )
    return out


@triton.jit
def _sample(
    logits: tl.tensor,
    settings: tl.tensor,
    candidates: tl.tensor,
    out: tl.tensor,
    stride: tl.tensor,
    vocab_size: tl.constexpr,
    tile_size: tl.constexpr,
    max_tiles: tl.constexpr,
) -> None:
    row = logits + tl.program_id(0).to(tl.int64) * stride
    settings += tl.program_id(0) * NUM_SETTINGS
    candidates += tl.program_id(0) * MAX_CANDIDATES
    out += tl.program_id(0) * 2
    temperature = tl.load(settings)
    top_k = tl.load(settings + 1)
    top_p = tl.load(settings + 2)
    min_p = tl.load(settings + 3)
    draw = tl.load(settings + 4).to(tl.int64)

    best, token, num_bits = _survey(row, vocab_size, tile_size)
    threshold = tl.full((), -INF, tl.float32)
    if tl.abs(best) == INF:
        logprob = tl.full((), 0x7FC00000, tl.int32).to(tl.float32, bitcast=True)  # NaN
    elif temperature == 0:
        totals = _weigh_tiles(row, best, 1.0, threshold, 0.0, vocab_size, tile_size, max_tiles)
        logprob = -tl.log(tl.sum(totals).to(tl.float32) / WEIGHT_SCALE)
    else:
        has_top_k = (top_k > 0) & (top_k < vocab_size)
        if has_top_k:
            threshold = _search(row, best, temperature, top_k, num_bits, False, vocab_size, tile_size)
        top_k_threshold = threshold
        if top_p < 1:
            totals = _weigh_tiles(row, best, temperature, threshold, 0.0, vocab_size, tile_size, max_tiles)
            wanted = top_p * tl.sum(totals).to(tl.float32) / WEIGHT_SCALE
            nucleus = _search(row, best, temperature, wanted, num_bits, True, vocab_size, tile_size)
            threshold = tl.maximum(threshold, nucleus)
        totals = _weigh_tiles(row, best, temperature, threshold, min_p, vocab_size, tile_size, max_tiles)
        total = tl.sum(totals)
        target = total // NUM_DRAWS * draw + total % NUM_DRAWS * draw // NUM_DRAWS  # `total * draw` would overflow

        # As in the plain sampler, the candidates are the top k, or else what the other filters leave.
        num_candidates = tl.full((), vocab_size, tl.int32)
        if (top_k > 0) | (top_p < 1) | (min_p > 0):
            lowest = tl.where(has_top_k, top_k_threshold, threshold)
            least_weight = tl.where(has_top_k, 0.0, min_p)
            num_candidates = _collect(row, candidates, best, temperature, lowest, least_weight, vocab_size, tile_size)
        if num_candidates < tl.minimum(MAX_CANDIDATES, vocab_size):
            token = _draw_by_rank(row, candidates, num_candidates, target, best, temperature, threshold, min_p)
        else:
            # Inverse transform sampling in the vocabulary's order: first the tile, then the token in it.
            is_before = tl.cumsum(totals, 0) <= target
            start = tl.sum(is_before.to(tl.int32)) * tile_size
            target -= tl.sum(tl.where(is_before, totals, 0))
            weights = _weigh(_load(row, start, vocab_size, tile_size), best, temperature, threshold, min_p)
            token = start + tl.sum((tl.cumsum(weights, 0) <= target).to(tl.int32))
        score = (tl.load(row + token).to(tl.float32) - best) / temperature
        logprob = score - tl.log(total.to(tl.float32) / WEIGHT_SCALE)
    tl.store(out, token.to(tl.float32))
    tl.store(out + 1, logprob)


@triton.jit
def _load(row: tl.tensor, start: tl.tensor, vocab_size: tl.constexpr, tile_size: tl.constexpr) -> tl.tensor:
    ids = start + tl.arange(0, tile_size)
    return tl.load(row + ids, ids < vocab_size, -INF).to(tl.float32)


@triton.jit
def _survey(row: tl.tensor, vocab_size: tl.constexpr, tile_size: tl.constexpr) -> tuple[tl.tensor, ...]:
    """Return the best logit, the first token that has it, and how many leading bits tell the row's logits apart."""
    best = tl.full((tile_size,), -INF, tl.float32)
    best_starts = tl.full((tile_size,), 0, tl.int32)
    low_bits = tl.full((tile_size,), 0, tl.int32)
    for start in range(0, vocab_size, tile_size):
        x = _load(row, start, vocab_size, tile_size)
        x = tl.where(x == x, x, INF)  # a maximum would pass over a NaN
        best_starts = tl.where(x > best, start, best_starts)
        best = tl.maximum(best, x)
        low_bits |= x.to(tl.int32, bitcast=True) & 0xFFFF
    highest = tl.max(best)
    token = tl.min(tl.where(best == highest, best_starts + tl.arange(0, tile_size), vocab_size))
    return highest, token, tl.where(tl.max(low_bits) == 0, 16, 32)  # what was bfloat16 needs half the passes


@triton.jit
def _weigh(x: tl.tensor, best: tl.tensor, temperature: tl.tensor, threshold: tl.tensor, min_p: tl.tensor) -> tl.tensor:
    """Return the weights of the tokens that pass, and 0 for the rest. They are integers, so that sums are exact."""
    weights = tl.exp((x - best) / temperature)
    passes = (x >= threshold) & (weights >= min_p)
    return tl.where(passes, weights * WEIGHT_SCALE, 0.0).to(tl.int64)


@triton.jit
def _weigh_tiles(
    row: tl.tensor,
    best: tl.tensor,
    temperature: tl.tensor,
    threshold: tl.tensor,
    min_p: tl.tensor,
    vocab_size: tl.constexpr,
    tile_size: tl.constexpr,
    max_tiles: tl.constexpr,
) -> tl.tensor:
    """Return the sum of `_weigh` for each tile of the row."""
    totals = tl.full((max_tiles,), 0, tl.int64)
    for start in range(0, vocab_size, tile_size):
        weights = _weigh(_load(row, start, vocab_size, tile_size), best, temperature, threshold, min_p)
        totals = tl.where(tl.arange(0, max_tiles) * tile_size == start, tl.sum(weights), totals)
    return totals


@triton.jit
def _collect(
    row: tl.tensor,
    candidates: tl.tensor,
    best: tl.tensor,
    temperature: tl.tensor,
    threshold: tl.tensor,
    min_p: tl.tensor,
    vocab_size: tl.constexpr,
    tile_size: tl.constexpr,
) -> tl.tensor:
    """Count the tokens that pass, and write the ids of as many as fit to `candidates`."""
    count = tl.full((), 0, tl.int32)
    for start in range(0, vocab_size, tile_size):
        x = _load(row, start, vocab_size, tile_size)
        passes = (x > -INF) & (x >= threshold) & (tl.exp((x - best) / temperature) >= min_p)
        places = count + tl.cumsum(passes.to(tl.int32), 0) - 1
        tl.store(candidates + places, start + tl.arange(0, tile_size), passes & (places < MAX_CANDIDATES))
        count += tl.sum(passes.to(tl.int32))
    tl.debug_barrier()  # other threads read what these wrote
    return count


@triton.jit
def _draw_by_rank(
    row: tl.tensor,
    candidates: tl.tensor,
    count: tl.tensor,
    target: tl.tensor,
    best: tl.tensor,
    temperature: tl.tensor,
    threshold: tl.tensor,
    min_p: tl.tensor,
) -> tl.tensor:
    """Return the candidate in whose weight `target` falls, if the likeliest come first, and then the lowest ids."""
    places = tl.arange(0, MAX_CANDIDATES)
    ids = tl.load(candidates + places, places < count, 0)
    x = tl.load(row + ids, places < count, -INF).to(tl.float32)
    weights = _weigh(x, best, temperature, threshold, min_p)
    is_tied = x[None, :] == x[:, None]
    is_ahead = (x[None, :] > x[:, None]) | (is_tied & (places[None, :] < places[:, None]))
    weight_ahead = tl.sum(tl.where(is_ahead, weights[None, :], 0), axis=1)
    is_drawn = (weight_ahead <= target) & (target < weight_ahead + weights)
    return tl.sum(tl.where(is_drawn, ids, 0))


@triton.jit
def _search(
    row: tl.tensor,
    best: tl.tensor,
    temperature: tl.tensor,
    wanted: tl.tensor,
    num_bits: tl.tensor,
    by_weight: tl.constexpr,
    vocab_size: tl.constexpr,
    tile_size: tl.constexpr,
) -> tl.tensor:
    """Return the highest threshold that keeps the `wanted` number of tokens, or weight. Ties with the last one stay."""
    wanted = tl.maximum(wanted, 1.0)  # the best token always stays
    rank = tl.full((), 0, tl.int64)
    step = tl.full((), 2**30, tl.int64)
    while num_bits > 0:
        low, middle, high = _float_at(rank + step), _float_at(rank + 2 * step), _float_at(rank + 3 * step)
        from_low = tl.full((tile_size,), 0.0, tl.float32)
        from_middle = from_low
        from_high = from_low
        for start in range(0, vocab_size, tile_size):
            x = _load(row, start, vocab_size, tile_size)
            amounts = tl.exp((x - best) / temperature) if by_weight else 1.0
            from_low += tl.where(x >= low, amounts, 0.0)
            from_middle += tl.where(x >= middle, amounts, 0.0)
            from_high += tl.where(x >= high, amounts, 0.0)
        num_steps = tl.where(tl.sum(from_low) >= wanted, 1, 0)
        num_steps = tl.where(tl.sum(from_middle) >= wanted, 2, num_steps)
        num_steps = tl.where(tl.sum(from_high) >= wanted, 3, num_steps)
        rank += num_steps * step
        step >>= 2
        num_bits -= 2
    return tl.where(rank == 0, -INF, _float_at(rank))  # a mask may leave fewer tokens than are wanted


@triton.jit
def _float_at(rank: tl.tensor) -> tl.tensor:
    """Return the float32 that has this rank among all 2**32, in ascending order. Those at both ends are NaN."""
    signed = (rank - 2**31).to(tl.int32)
    return tl.where(signed < 0, signed ^ 0x7FFFFFFF, signed).to(tl.float32, bitcast=True)
