"""Chooses the next token of every sequence in a batch at once.

Which way a row goes, and how many of its numbers are summed, depends on that row alone. With the draw a
function of seed and position, a sequence gets the same tokens in any company.
"""

import math
import struct
from collections.abc import Callable, Sequence
from hashlib import blake2b
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from common.generation import Sampling
from worker.engine.adjustments import Row, adjust, column

MIN_TEMPERATURE = 1e-5  # anything colder is greedy
NUM_CANDIDATES = 64  # filters usually keep fewer tokens than this, and then no more are sorted


class Choice(NamedTuple):
    id: int
    logprob: float  # after penalties, temperature and filters
    alternatives: list[tuple[int, float]]


def sample(logits: Tensor, rows: Sequence[Row]) -> list[Choice | None]:
    """None for a row whose logits are not finite. May change `logits`."""
    logits = logits.float()
    finite = map(math.isfinite, logits.amax(dim=1).tolist())
    adjust(logits, rows)
    methods = [_method(row.sampling) if ok else None for row, ok in zip(rows, finite, strict=True)]
    choices: dict[int, Choice] = {}
    for method in filter(None, set(methods)):
        indices = [index for index, own in enumerate(methods) if own is method]
        choices.update(zip(indices, method(*_subset(logits, rows, indices)), strict=True))
    return [choices.get(index) for index in range(len(rows))]


def score(logits: Tensor, tokens: Sequence[int], num_alternatives: int) -> list[Choice]:
    """The model's own logprobs of given tokens, one for each row."""
    picks = torch.tensor(tokens, device=logits.device)[:, None]
    return _choices(logits.float(), picks, [Row(Sampling(), (), num_alternatives)] * len(tokens))


def uniform(seed: int, position: int) -> float:
    """A number in [0, 1) that float32 holds exactly."""
    digest = blake2b(struct.pack("<QQ", seed, position), digest_size=3).digest()
    return int.from_bytes(digest) / 2**24


def _method(sampling: Sampling) -> Callable[[Tensor, Sequence[Row]], list[Choice]]:
    if sampling.temperature < MIN_TEMPERATURE:
        return _greedy
    if sampling.typical_p < 1:
        return _typical
    return _filtered if sampling.top_k or sampling.top_p < 1 or sampling.min_p else _unfiltered


def _greedy(logits: Tensor, rows: Sequence[Row]) -> list[Choice]:
    # numpy's is vectorized
    picks = torch.from_numpy(logits.numpy().argmax(axis=1)) if logits.is_cpu else logits.argmax(dim=1)
    return _choices(logits, picks[:, None], rows)


def _unfiltered(logits: Tensor, rows: Sequence[Row]) -> list[Choice]:
    scores = _heat(logits, rows)
    return _choices(scores, _draw(scores, rows), rows)


def _filtered(logits: Tensor, rows: Sequence[Row]) -> list[Choice]:
    best, ids = _best(logits)
    floor, unsure = _floor(best, logits, rows)
    scores = _heat(best, rows).masked_fill(best < floor, -math.inf)
    choices = _choices(scores, _draw(scores, rows), rows, ids)
    if unsure:
        logits, rows = _subset(logits, rows, unsure)
        for index, choice in zip(unsure, _unfiltered(_filter_all(logits, rows), rows), strict=True):
            choices[index] = choice
    return choices


def _best(logits: Tensor) -> tuple[Tensor, Tensor]:
    """As `topk`, which is slow on a CPU. The best tokens lie in the blocks that have the best maxima."""
    (num_rows, vocab_size), block_size = logits.shape, 16
    num_blocks = vocab_size // block_size
    if not logits.is_cpu or num_blocks < NUM_CANDIDATES:
        best, ids = logits.topk(min(NUM_CANDIDATES, vocab_size), dim=1)
        return best, ids
    end = num_blocks * block_size
    blocks = logits[:, :end].unflatten(1, (block_size, -1)).amax(dim=1).topk(NUM_CANDIDATES, sorted=False).indices
    ids = (blocks[:, :, None] + torch.arange(0, end, num_blocks)).flatten(1)
    ids = torch.cat([ids, torch.arange(end, vocab_size).expand(num_rows, -1)], dim=1)
    best, places = logits.gather(1, ids).topk(NUM_CANDIDATES, dim=1)
    return best, ids.gather(1, places)


def _typical(logits: Tensor, rows: Sequence[Row]) -> list[Choice]:
    """After the other filters, keeps the tokens whose surprise is nearest to the expected one."""
    scores = _heat(_filter_all(logits, rows), rows)
    logprobs, probabilities = scores.log_softmax(dim=1), scores.softmax(dim=1)
    entropy = -(probabilities * logprobs).nan_to_num(0).cumsum(dim=1)[:, -1:]
    distance = (logprobs + entropy).abs()
    nearest, order = distance.sort(dim=1, stable=True)
    short = probabilities.gather(1, order).cumsum(dim=1) < column(logits, [row.sampling.typical_p for row in rows])
    furthest = nearest.gather(1, short.sum(dim=1, keepdim=True).clamp(max=logits.shape[1] - 1))
    scores = scores.masked_fill(distance > furthest, -math.inf)
    return _choices(scores, _draw(scores, rows), rows)


def _filter_all(logits: Tensor, rows: Sequence[Row]) -> Tensor:
    floor, _ = _floor(_descending(logits), logits, rows)
    return logits.masked_fill(logits < floor, -math.inf)


def _floor(best: Tensor, logits: Tensor, rows: Sequence[Row]) -> tuple[Tensor, list[int]]:
    """The lowest logit that passes top-k, top-p and min-p, judged from the `best` ones, which are sorted.

    Also the rows in which the last of those counted, so that others might too.
    """
    count, vocab_size = best.shape[1], logits.shape[1]
    top_k = torch.tensor([[min(row.sampling.top_k or vocab_size, vocab_size)] for row in rows], device=best.device)
    in_top_k = best >= best.gather(1, top_k.clamp(max=count) - 1)  # ties with the k-th stay
    probabilities = _heat(best, rows).masked_fill(~in_top_k, -math.inf).softmax(dim=1)
    if count < vocab_size and (uncut := _where(top_k == vocab_size)):
        # With no top-k, the other tokens have their share too. The best one's tells how large that is.
        share = _heat(*_subset(logits, rows, uncut)).softmax(dim=1).amax(dim=1, keepdim=True)
        probabilities[uncut] *= share / probabilities[uncut, :1]

    top_p = column(best, [row.sampling.top_p if row.sampling.top_p < 1 else math.inf for row in rows])
    min_p = column(best, [row.sampling.min_p for row in rows])
    passes = (probabilities.cumsum(dim=1) - probabilities < top_p) & (probabilities >= min_p * probabilities[:, :1])
    passes &= in_top_k
    passes[:, 0] = True
    last_counted = torch.where(top_k < vocab_size, in_top_k, passes)[:, -1] & best[:, -1].isfinite()
    return best.masked_fill(~passes, math.inf).amin(dim=1, keepdim=True), _where(last_counted)


def _descending(logits: Tensor) -> Tensor:
    if logits.is_cpu:  # numpy's sort is vectorized, and some twenty times faster
        return torch.from_numpy(np.sort(logits.numpy(), axis=1)).flip(1)
    return logits.sort(dim=1, descending=True).values


def _heat(logits: Tensor, rows: Sequence[Row]) -> Tensor:
    """Apply the temperature below the best logit, where a tiny one cannot overflow upwards."""
    return (logits - logits.amax(dim=1, keepdim=True)) / column(logits, [row.sampling.temperature for row in rows])


def _draw(scores: Tensor, rows: Sequence[Row]) -> Tensor:
    cumulative = scores.softmax(dim=1).cumsum(dim=1)
    draws = column(scores, [uniform(row.sampling.seed, len(row.history)) for row in rows])
    return torch.searchsorted(cumulative, draws * cumulative[:, -1:], right=True)


def _choices(scores: Tensor, picks: Tensor, rows: Sequence[Row], ids: Tensor | None = None) -> list[Choice]:
    """`ids` names the columns of `scores`, if they are not the whole vocabulary."""
    logprobs = scores.log_softmax(dim=1)
    if most := max(row.num_alternatives for row in rows):
        picks = torch.cat([picks, logprobs.topk(min(most, scores.shape[1]), dim=1).indices], dim=1)
    tokens = picks if ids is None else ids.gather(1, picks)
    choices = []
    for row, row_tokens, row_logprobs in zip(rows, tokens.tolist(), logprobs.gather(1, picks).tolist(), strict=True):
        chosen, *likeliest = zip(row_tokens, row_logprobs, strict=True)
        possible = [pair for pair in likeliest[: row.num_alternatives] if pair[1] > -math.inf]
        choices.append(Choice(*chosen, possible))
    return choices


def _subset(logits: Tensor, rows: Sequence[Row], indices: list[int]) -> tuple[Tensor, Sequence[Row]]:
    return (logits, rows) if len(indices) == len(rows) else (logits[indices], [rows[index] for index in indices])


def _where(condition: Tensor) -> list[int]:
    return condition.nonzero()[:, 0].tolist()
