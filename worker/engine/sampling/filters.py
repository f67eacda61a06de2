"""Temperature, and the filters that keep only likely tokens: top-k, top-p, min-p and locally typical sampling."""

import math
from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor

from worker.engine.sampling.logits_processors import SamplingRow, column, to_device
from worker.kernels.operands import NUM_CANDIDATES

BLOCK_SIZE = 16


def apply_temperature(logits: Tensor, rows: Sequence[SamplingRow]) -> Tensor:
    """Divide each logit's distance from the best by the temperature, so that a tiny one cannot overflow upwards."""
    temperatures = column(logits, [row.sampling.temperature for row in rows])
    return (logits - logits.amax(dim=1, keepdim=True)) / temperatures


def top_candidates(logits: Tensor) -> tuple[Tensor, Tensor]:
    """Return each row's best logits in descending order, and their ids. Of tied ones, the lower id comes first."""
    ids = _best_ids(logits).sort(dim=1).values
    best, places = logits.gather(1, ids).sort(dim=1, descending=True, stable=True)
    return best, ids.gather(1, places)


def _best_ids(logits: Tensor) -> Tensor:
    num_rows, vocab_size = logits.shape
    num_blocks = vocab_size // BLOCK_SIZE
    if not logits.is_cpu or num_blocks < NUM_CANDIDATES:
        return logits.topk(min(NUM_CANDIDATES, vocab_size), dim=1, sorted=False).indices

    # `topk` is slow on a CPU. The best tokens lie in the blocks with the best maxima, so only those are searched.
    # A block is every `num_blocks`th token, so that the maxima are taken over whole vectors.
    end = num_blocks * BLOCK_SIZE
    maxima = logits[:, :end].unflatten(1, (BLOCK_SIZE, -1)).amax(dim=1).numpy()
    best_blocks = torch.from_numpy(maxima.argpartition(-NUM_CANDIDATES, axis=1)[:, -NUM_CANDIDATES:])
    ids_in_blocks = (best_blocks[:, :, None] + torch.arange(0, end, num_blocks)).flatten(1)
    ids_in_no_block = torch.arange(end, vocab_size).expand(num_rows, -1)
    ids = torch.cat([ids_in_blocks, ids_in_no_block], dim=1)
    places = logits.gather(1, ids).topk(NUM_CANDIDATES, dim=1, sorted=False).indices
    return ids.gather(1, places)


def filter_all(logits: Tensor, rows: Sequence[SamplingRow]) -> Tensor:
    """Apply top-k, top-p and min-p to the whole vocabulary."""
    threshold, _ = find_threshold(_sorted_descending(logits), logits, rows)
    return logits.masked_fill(logits < threshold, -math.inf)


def find_threshold(best: Tensor, logits: Tensor, rows: Sequence[SamplingRow]) -> tuple[Tensor, Tensor]:
    """Return the lowest logit that passes top-k, top-p and min-p, judged from the `best` ones, which are sorted.

    Also say for each row whether the last of those counted, in which case tokens beyond them might too.
    """
    num_best = best.shape[1]
    vocab_size = logits.shape[1]
    limits = [min(row.sampling.top_k or vocab_size, vocab_size) for row in rows]
    top_k = to_device(best, limits)[:, None]
    kth_best = best.gather(1, top_k.clamp(max=num_best) - 1)
    in_top_k = best >= kth_best  # ties with the k-th stay

    probabilities = apply_temperature(best, rows).masked_fill(~in_top_k, -math.inf).softmax(dim=1)
    if num_best < vocab_size and vocab_size in limits:
        # With no top-k, the other tokens have their share too. The best token's true probability tells how large.
        highest = apply_temperature(logits, rows).softmax(dim=1).amax(dim=1, keepdim=True)
        probabilities *= torch.where(top_k == vocab_size, highest / probabilities[:, :1], 1)

    top_p = column(best, [row.sampling.top_p if row.sampling.top_p < 1 else math.inf for row in rows])
    min_p = column(best, [row.sampling.min_p for row in rows])
    in_top_p = probabilities.cumsum(dim=1) - probabilities < top_p
    above_min_p = probabilities >= min_p * probabilities[:, :1]
    passes = in_top_k & in_top_p & above_min_p
    passes[:, 0] = True

    threshold = best.masked_fill(~passes, math.inf).amin(dim=1, keepdim=True)
    counted = torch.where(top_k < vocab_size, in_top_k, best >= threshold)  # with the ties at top-p's edge
    return threshold, counted[:, -1] & best[:, -1].isfinite()


def filter_typical(scores: Tensor, rows: Sequence[SamplingRow]) -> Tensor:
    """Keep the tokens whose surprise is nearest to the expected one, until they hold `typical_p` of the probability."""
    logprobs = scores.log_softmax(dim=1)
    probabilities = scores.softmax(dim=1)
    # `sum` would add in an order that depends on the number of rows.
    entropy = -(probabilities * logprobs).nan_to_num(0).cumsum(dim=1)[:, -1:]
    distances = (logprobs + entropy).abs()
    sorted_distances, order = distances.sort(dim=1, stable=True)

    typical_p = column(scores, [row.sampling.typical_p for row in rows])
    falls_short = probabilities.gather(1, order).cumsum(dim=1) < typical_p
    last_kept = falls_short.sum(dim=1, keepdim=True).clamp(max=scores.shape[1] - 1)
    return scores.masked_fill(distances > sorted_distances.gather(1, last_kept), -math.inf)


def _sorted_descending(logits: Tensor) -> Tensor:
    if logits.is_cpu:  # numpy's sort is vectorized, and some twenty times faster
        return torch.from_numpy(np.sort(logits.numpy(), axis=1)).flip(1)
    return logits.sort(dim=1, descending=True).values
