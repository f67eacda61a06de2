"""Samples the next token of every sequence in a batch at once.

Which way a row goes, and how many of its numbers are summed, depends on that row alone. With the draw a
function of seed and position, a sequence gets the same tokens in any company.

The order in which tokens are laid out for the draw decides a seed's text, so stored jobs depend on it. Where filters
leave fewer than `NUM_CANDIDATES`, the likeliest comes first. Otherwise it is the vocabulary's order.
"""

import math
import struct
from collections import defaultdict
from collections.abc import Callable, Sequence
from functools import partial
from hashlib import blake2b
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor
from torch.nn.functional import pad

from common.generation import SamplingParams
from worker.engine.sampling.filters import (
    apply_temperature,
    filter_all,
    filter_typical,
    find_threshold,
    top_candidates,
)
from worker.engine.sampling.logits_processors import FLOAT32, SamplingRow, has_processors, process_logits, to_device
from worker.kernels.operands import DRAW_BITS, UNDECIDED, WEIGHT_BITS
from worker.kernels.transfers import HostCopy

MIN_TEMPERATURE = 1e-5  # anything colder is greedy
NUM_KERNEL_SETTINGS = 5

# Results stay in a table, `[rows, 2, 1 + alternatives]`, so that they leave the device in one copy. A row has the ids
# of the sampled token and of the likeliest ones, and then their logprobs.
IDS = 0
LOGPROBS = 1
# A way of sampling, which gives such a table. Its rows all ask for the same number of alternatives.
Method = Callable[[Tensor, Sequence[SamplingRow]], Tensor]
# Gives a table with no alternatives, from logits and settings: see `worker/kernels/cuda/sampling.py`.
SamplingKernel = Callable[[Tensor, Tensor], Tensor]


class SampledToken(NamedTuple):
    id: int
    logprob: float  # after penalties, temperature and filters, unless the raw one was asked for
    alternatives: list[tuple[int, float]]


class PendingSample:
    """A token from each row of logits, which a GPU may still be sampling. Making it may change the logits."""

    def __init__(self, logits: Tensor, rows: Sequence[SamplingRow], kernel: SamplingKernel | None = None) -> None:
        self._rows = rows
        self._table = choose(logits, rows, kernel)
        self._copy = HostCopy(self._table)

    @property
    def ids(self) -> Tensor:
        """The tokens, on the device."""
        return self._table[:, IDS, 0]

    def result(self) -> list[SampledToken | None]:
        """Wait for the tokens. A row whose logits are not finite gets None."""
        lines = zip(self._copy.tolist(), self._rows, strict=True)
        tokens = [_read_line(line, row.num_alternatives) for line, row in lines]
        return [None if math.isnan(token.logprob) else token for token in tokens]


def sample(
    logits: Tensor, rows: Sequence[SamplingRow], kernel: SamplingKernel | None = None
) -> list[SampledToken | None]:
    return PendingSample(logits, rows, kernel).result()


def choose(logits: Tensor, rows: Sequence[SamplingRow], kernel: SamplingKernel | None = None) -> Tensor:
    """Sample into a table. On a GPU nothing here waits, so it is all launched while the forward pass runs."""
    if kernel and all(map(_needs_only_kernel, rows)):
        # Only a GPU's kernel takes 16 bits, which a transformers module may give on a CPU too.
        return _fused(kernel, logits.float() if logits.is_cpu else logits, rows)
    logits = logits.float()
    if logits.is_cpu and np.isfinite(logits.numpy().max(axis=1)).all():
        return _choose_among_finite(logits, rows, kernel)
    is_broken = ~logits.amax(dim=1, keepdim=True).isfinite()
    table = _choose_among_finite(logits.masked_fill_(is_broken, 0), rows, kernel)
    table[:, LOGPROBS].masked_fill_(is_broken, math.nan)
    return table


def score(logits: Tensor, tokens: Sequence[int], num_alternatives: int) -> list[SampledToken]:
    """Return the model's own logprobs of given tokens, one for each row."""
    table = _make_table(logits.float(), to_device(logits, tokens)[:, None], num_alternatives)
    return [_read_line(line, num_alternatives) for line in table.tolist()]


def _suits_kernel(row: SamplingRow) -> bool:
    return not row.num_alternatives and row.sampling.typical_p >= 1


def _needs_only_kernel(row: SamplingRow) -> bool:
    return _suits_kernel(row) and not row.sampling.raw_logprobs and not has_processors(row)


def _choose_among_finite(logits: Tensor, rows: Sequence[SamplingRow], kernel: SamplingKernel | None) -> Tensor:
    raw_groups = defaultdict(list)  # the rows that want the model's own logprobs, by their number of alternatives
    for index, row in enumerate(rows):
        if row.sampling.raw_logprobs:
            raw_groups[row.num_alternatives].append(index)
    places = {count: to_device(logits, indices) for count, indices in raw_groups.items()}
    raw_logits = {count: logits[where] for count, where in places.items()}  # copies

    process_logits(logits, rows)
    table = _choose_by_method(logits, rows, kernel)
    for count, where in places.items():
        sampled_ids = table[where, IDS, :1].long()
        table[where, :, : 1 + count] = _make_table(raw_logits[count], sampled_ids, count)
    return table


def _choose_by_method(logits: Tensor, rows: Sequence[SamplingRow], kernel: SamplingKernel | None) -> Tensor:
    fused = partial(_fused, kernel) if kernel else None
    groups = defaultdict(list)
    for index, row in enumerate(rows):
        method = fused if fused and _suits_kernel(row) else _method_for(row.sampling)
        # By the alternatives too, since the order of tied ones depends on how many are asked for.
        groups[method, row.num_alternatives].append(index)
    if len(groups) == 1:
        method, _ = next(iter(groups))
        return method(logits, rows)
    most_alternatives = max(count for _, count in groups)
    table = logits.new_empty(len(rows), 2, 1 + most_alternatives)
    for (method, _), indices in groups.items():
        _fill_rows(table, method, logits, rows, indices)
    return table


def _fill_rows(table: Tensor, method: Method, logits: Tensor, rows: Sequence[SamplingRow], indices: list[int]) -> None:
    where = to_device(logits, indices)
    group = [rows[index] for index in indices]
    table[where, :, : 1 + group[0].num_alternatives] = method(logits[where], group)


def _method_for(sampling: SamplingParams) -> Method:
    if sampling.temperature < MIN_TEMPERATURE:
        return _greedy
    if sampling.typical_p < 1:
        return _typical
    has_filter = sampling.top_k or sampling.top_p < 1 or sampling.min_p
    return _among_candidates if has_filter else _unfiltered


def _fused(kernel: SamplingKernel, logits: Tensor, rows: Sequence[SamplingRow]) -> Tensor:
    """Sample in one launch. The settings go to the device in one copy, or in none if all rows are greedy."""
    if all(row.sampling.temperature < MIN_TEMPERATURE for row in rows):
        return kernel(logits, logits.new_zeros(len(rows), NUM_KERNEL_SETTINGS, dtype=torch.float32))
    table = kernel(logits, _kernel_settings(logits, rows))
    if logits.is_cpu and (undecided := np.flatnonzero(table.numpy()[:, IDS] == UNDECIDED).tolist()):
        _fill_rows(table, _among_all, logits, rows, undecided)
    return table


def _kernel_settings(logits: Tensor, rows: Sequence[SamplingRow]) -> Tensor:
    vocab_size = logits.shape[1]
    values: list[float] = []
    for row in rows:
        sampling = row.sampling
        temperature = sampling.temperature if sampling.temperature >= MIN_TEMPERATURE else 0
        top_k = min(sampling.top_k, vocab_size)
        values += temperature, top_k, sampling.top_p, sampling.min_p, _random_bits(sampling.seed, len(row.history))
    settings = np.array(values, np.float64).clip(max=FLOAT32.max).astype(np.float32)
    return to_device(logits, settings.reshape(len(rows), NUM_KERNEL_SETTINGS))


def _greedy(logits: Tensor, rows: Sequence[SamplingRow]) -> Tensor:
    if logits.is_cpu:  # numpy's argmax is vectorized
        best = torch.from_numpy(logits.numpy().argmax(axis=1, keepdims=True))
    else:
        best = logits.argmax(dim=1, keepdim=True)
    return _make_table(logits, best, rows[0].num_alternatives)


def _unfiltered(logits: Tensor, rows: Sequence[SamplingRow]) -> Tensor:
    scores = apply_temperature(logits, rows)
    return _make_table(scores, _draw(scores, rows), rows[0].num_alternatives)


def _among_candidates(logits: Tensor, rows: Sequence[SamplingRow]) -> Tensor:
    """Filter only the best few tokens. A row for which those were too few is done again with all."""
    best, ids = top_candidates(logits)
    threshold, may_need_more = find_threshold(best, logits, rows)
    scores = apply_temperature(best, rows).masked_fill(best < threshold, -math.inf)
    table = _make_table(scores, _draw(scores, rows), rows[0].num_alternatives, ids)
    if not logits.is_cpu:  # asking which rows need more would wait for the device
        return torch.where(may_need_more[:, None, None], _among_all(logits, rows), table)
    if indices := may_need_more.nonzero()[:, 0].tolist():
        _fill_rows(table, _among_all, logits, rows, indices)
    return table


def _among_all(logits: Tensor, rows: Sequence[SamplingRow]) -> Tensor:
    return _unfiltered(filter_all(logits, rows), rows)


def _typical(logits: Tensor, rows: Sequence[SamplingRow]) -> Tensor:
    scores = filter_typical(apply_temperature(filter_all(logits, rows), rows), rows)
    return _make_table(scores, _draw(scores, rows), rows[0].num_alternatives)


def _draw(scores: Tensor, rows: Sequence[SamplingRow]) -> Tensor:
    """Draw a column of each row by inverse transform sampling."""
    # In integers: a GPU's running sum of floats can step up at a token that has no probability.
    cumulative = scores.softmax(dim=1).mul_(2**WEIGHT_BITS).long().cumsum(dim=1)
    draws = to_device(scores, [[_random_bits(row.sampling.seed, len(row.history))] for row in rows])
    targets = (draws * cumulative[:, -1:]) >> DRAW_BITS
    columns = torch.searchsorted(cumulative, targets, right=True)
    return columns.clamp(max=scores.shape[1] - 1)  # for a row that is all NaN


def _random_bits(seed: int, position: int) -> int:
    digest = blake2b(struct.pack("<QQ", seed, position), digest_size=DRAW_BITS // 8).digest()
    return int.from_bytes(digest)


def _make_table(scores: Tensor, columns: Tensor, num_alternatives: int, ids: Tensor | None = None) -> Tensor:
    """Make the table for the sampled `columns` of `scores`. `ids` names the columns, unless they are the vocabulary."""
    logprobs = scores.log_softmax(dim=1)
    num_available = min(num_alternatives, scores.shape[1])
    if num_available:
        columns = torch.cat([columns, logprobs.topk(num_available, dim=1).indices], dim=1)
    tokens = columns if ids is None else ids.gather(1, columns)
    table = torch.stack([tokens.float(), logprobs.gather(1, columns)], dim=1)
    if num_available < num_alternatives:
        return pad(table, (0, num_alternatives - num_available), value=-math.inf)
    return table


def _read_line(line: list[list[float]], num_alternatives: int) -> SampledToken:
    ids, logprobs = line
    if not num_alternatives:
        return SampledToken(int(ids[0]), logprobs[0], [])
    places = range(1, 1 + num_alternatives)
    alternatives = [(int(ids[place]), logprobs[place]) for place in places if logprobs[place] > -math.inf]
    return SampledToken(int(ids[0]), logprobs[0], alternatives)
