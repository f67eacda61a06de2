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

MIN_TEMPERATURE = 1e-5  # anything colder is greedy
# Filters usually keep few tokens, so look at the 64 likeliest, and at 16 times more only where that falls short.
FIRST_CANDIDATES, CANDIDATE_GROWTH = 64, 16
FLOAT32 = torch.finfo(torch.float32)


class Row(NamedTuple):
    sampling: Sampling
    history: Sequence[int]  # prompt and output; its length is the position of the draw
    num_alternatives: int = 0


class Choice(NamedTuple):
    id: int
    logprob: float  # after penalties, temperature and filters
    alternatives: list[tuple[int, float]]


def sample(logits: Tensor, rows: Sequence[Row]) -> list[Choice | None]:
    """None for a row whose logits are not finite. May change `logits`."""
    logits = logits.float()
    finite = logits.amax(dim=1).isfinite().tolist()
    _penalize_repetition(logits, rows)
    methods = [_method(row.sampling) if ok else None for row, ok in zip(rows, finite, strict=True)]
    choices: dict[int, Choice] = {}
    for method in filter(None, set(methods)):
        indices = [index for index, own in enumerate(methods) if own is method]
        choices.update(zip(indices, method(*_subset(logits, rows, indices)), strict=True))
    return [choices.get(index) for index in range(len(rows))]


def uniform(seed: int, position: int) -> float:
    """A number in [0, 1) that float32 holds exactly."""
    digest = blake2b(struct.pack("<QQ", seed, position), digest_size=3).digest()
    return int.from_bytes(digest) / 2**24


def _method(sampling: Sampling) -> Callable[[Tensor, Sequence[Row]], list[Choice]]:
    if sampling.temperature < MIN_TEMPERATURE:
        return _greedy
    return _filtered if sampling.top_k or sampling.top_p < 1 or sampling.min_p else _unfiltered


def _penalize_repetition(logits: Tensor, rows: Sequence[Row]) -> None:
    penalized = [index for index, row in enumerate(rows) if row.sampling.repetition_penalty != 1]
    if not penalized:
        return
    histories = [np.array(rows[index].history) for index in penalized]
    owners = torch.from_numpy(np.repeat(penalized, [len(ids) for ids in histories])).to(logits.device)
    ids = torch.from_numpy(np.concatenate(histories)).to(logits.device)
    penalty = _column(logits, [max(row.sampling.repetition_penalty, FLOAT32.tiny) for row in rows])[owners, 0]
    seen = logits[owners, ids]
    logits[owners, ids] = torch.where(seen < 0, seen * penalty, seen / penalty).clamp(FLOAT32.min, FLOAT32.max)


def _greedy(logits: Tensor, rows: Sequence[Row]) -> list[Choice]:
    return _choices(logits, logits.argmax(dim=1, keepdim=True), rows)


def _unfiltered(logits: Tensor, rows: Sequence[Row]) -> list[Choice]:
    scores = _heat(logits, rows)
    return _choices(scores, _draw(scores, rows), rows)


def _filtered(logits: Tensor, rows: Sequence[Row], count: int = FIRST_CANDIDATES) -> list[Choice]:
    """Top-k, top-p and min-p, in that order, among the `count` likeliest tokens."""
    vocab_size = logits.shape[1]
    count = min(count, vocab_size)
    best, ids = logits.topk(count, dim=1)
    top_k = ids.new_tensor([[min(row.sampling.top_k or vocab_size, vocab_size)] for row in rows])
    kth = best.gather(1, top_k.clamp(max=count) - 1)
    scores = _heat(best, rows).masked_fill(best < kth, -math.inf)  # ties with the k-th stay

    probabilities = scores.softmax(dim=1)
    if uncut := _where(top_k == vocab_size):
        # With no top-k, the tokens outside the candidates have their share too.
        probabilities[uncut] = _heat(*_subset(logits, rows, uncut)).softmax(dim=1).gather(1, ids[uncut])
    top_p = _column(logits, [row.sampling.top_p if row.sampling.top_p < 1 else 2.0 for row in rows])
    min_p = _column(logits, [row.sampling.min_p for row in rows])
    dropped = (probabilities.cumsum(dim=1) - probabilities >= top_p) | (probabilities < min_p * probabilities[:, :1])
    dropped[:, 0] = False
    kept = scores.masked_fill(dropped, -math.inf)
    choices = _choices(kept, _draw(kept, rows), rows, ids)

    # If the last candidate counted, those after it might have too.
    cut_short = _where(torch.where(top_k < vocab_size, scores, kept)[:, -1].isfinite())
    if cut_short and count < vocab_size:
        wider = _filtered(*_subset(logits, rows, cut_short), count * CANDIDATE_GROWTH)
        for index, choice in zip(cut_short, wider, strict=True):
            choices[index] = choice
    return choices


def _heat(logits: Tensor, rows: Sequence[Row]) -> Tensor:
    """Apply the temperature below the best logit, where a tiny one cannot overflow upwards."""
    return (logits - logits.amax(dim=1, keepdim=True)) / _column(logits, [row.sampling.temperature for row in rows])


def _draw(scores: Tensor, rows: Sequence[Row]) -> Tensor:
    cumulative = scores.softmax(dim=1).cumsum(dim=1)
    draws = _column(scores, [uniform(row.sampling.seed, len(row.history)) for row in rows])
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


def _column(like: Tensor, values: list[float]) -> Tensor:
    return like.new_tensor([[min(value, FLOAT32.max)] for value in values])
