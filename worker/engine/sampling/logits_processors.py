"""What changes a row's logits before a token is sampled: watermark, penalties, bias and mask, in that order."""

import math
from collections.abc import Mapping, Sequence
from typing import NamedTuple

import numpy as np
import torch
from numpy.typing import ArrayLike, NDArray
from torch import Tensor

from common.generation import SamplingParams
from worker.kernels.transfers import send

FLOAT32 = torch.finfo(torch.float32)
WATERMARK_KEY = 15485863  # that of Kirchenbauer et al., whose detector looks for it
MAX_SPARSE_BIASES = 1024  # more are added faster as one vector of the vocabulary's length


class LogitBias:
    """A request's `logit_bias`, as arrays."""

    def __init__(self, ids: NDArray[np.int64], values: NDArray[np.float32], vocab_size: int) -> None:
        self.ids = ids
        self.values = values
        self.dense: NDArray[np.float32] | None = None
        if len(ids) > MAX_SPARSE_BIASES:
            self.dense = np.zeros(vocab_size, np.float32)
            self.dense[ids] = values


class SamplingRow(NamedTuple):
    """How to sample from one row of logits."""

    sampling: SamplingParams
    history: Sequence[int] | NDArray[np.int64]  # prompt and output; its length is the position of the draw
    num_alternatives: int = 0
    prompt_length: int = 0
    allowed: NDArray[np.bool_] | None = None  # by the grammar and the other rules of `TokenMask`
    bias: LogitBias | None = None  # stands for `sampling.logit_bias`, which is too slow to read at every step


def process_logits(logits: Tensor, rows: Sequence[SamplingRow]) -> None:
    """Apply every processor, in place."""
    _add_watermark(logits, rows)
    _penalize_repetition(logits, rows)
    _penalize_frequency_and_presence(logits, rows)
    _add_bias(logits, rows)
    _apply_masks(logits, rows)


def has_processors(row: SamplingRow) -> bool:
    """Say whether `process_logits` would change this row."""
    sampling = row.sampling
    has_penalty = sampling.repetition_penalty != 1 or sampling.frequency_penalty or sampling.presence_penalty
    return bool(has_penalty or sampling.watermark or row.bias or row.allowed is not None)


def column(like: Tensor, values: list[float]) -> Tensor:
    """Return one value for each row, as `[rows, 1]` on the device of `like`."""
    return to_device(like, np.array([[min(value, FLOAT32.max)] for value in values], np.float32))


def to_device(like: Tensor, values: ArrayLike) -> Tensor:
    """Copy values to the device of `like`, without waiting for the forward pass that is still running there."""
    return send(torch.from_numpy(np.asarray(values)), like.device)


def _add_watermark(logits: Tensor, rows: Sequence[SamplingRow]) -> None:
    """Favour a share of the tokens that follows from the last one, as Kirchenbauer et al. (2023) do."""
    vocab_size = logits.shape[1]
    for index, row in enumerate(rows):
        if row.sampling.watermark:
            share, bonus = row.sampling.watermark
            # They are drawn on the CPU, so that one detector serves every device.
            generator = torch.Generator().manual_seed(WATERMARK_KEY * int(row.history[-1]))
            favoured = torch.randperm(vocab_size, generator=generator)[: int(share * vocab_size)]
            logits[index, to_device(logits, favoured.numpy())] += bonus


def _penalize_repetition(logits: Tensor, rows: Sequence[SamplingRow]) -> None:
    histories = {index: row.history for index, row in enumerate(rows) if row.sampling.repetition_penalty != 1}
    if not histories:
        return
    row_indices, ids = _index_pairs(histories, logits)
    penalties = column(logits, [max(row.sampling.repetition_penalty, FLOAT32.tiny) for row in rows])[row_indices, 0]
    seen = logits[row_indices, ids]
    penalized = torch.where(seen < 0, seen * penalties, seen / penalties)
    logits[row_indices, ids] = penalized.clamp(FLOAT32.min, FLOAT32.max)


def _penalize_frequency_and_presence(logits: Tensor, rows: Sequence[SamplingRow]) -> None:
    ids_by_row = {}
    counts_by_row = []
    for index, row in enumerate(rows):
        if row.sampling.frequency_penalty or row.sampling.presence_penalty:
            output = np.array(row.history[row.prompt_length :], np.int64)
            ids_by_row[index], row_counts = np.unique(output, return_counts=True)
            counts_by_row.append(row_counts)
    if not ids_by_row:
        return
    row_indices, ids = _index_pairs(ids_by_row, logits)
    counts = to_device(logits, np.concatenate(counts_by_row))
    frequency = column(logits, [row.sampling.frequency_penalty for row in rows])[row_indices, 0]
    presence = column(logits, [row.sampling.presence_penalty for row in rows])[row_indices, 0]
    logits[row_indices, ids] -= frequency * counts + presence


def _add_bias(logits: Tensor, rows: Sequence[SamplingRow]) -> None:
    sparse = {}
    on_device: dict[LogitBias, Tensor] = {}  # one copy for all of a job's choices
    for index, row in enumerate(rows):
        if row.bias is None:
            continue
        if row.bias.dense is None:
            sparse[index] = row.bias
            continue
        if row.bias not in on_device:
            on_device[row.bias] = to_device(logits, row.bias.dense)
        logits[index].add_(on_device[row.bias])
    if sparse:
        row_indices, ids = _index_pairs({index: bias.ids for index, bias in sparse.items()}, logits)
        logits[row_indices, ids] += to_device(logits, np.concatenate([bias.values for bias in sparse.values()]))


def _apply_masks(logits: Tensor, rows: Sequence[SamplingRow]) -> None:
    masks = {index: row.allowed for index, row in enumerate(rows) if row.allowed is not None}
    if not masks:
        return
    row_indices = to_device(logits, list(masks))
    allowed = to_device(logits, np.stack(list(masks.values())))
    logits[row_indices] = logits[row_indices].masked_fill(~allowed, -math.inf)


def _index_pairs(ids_by_row: Mapping[int, ArrayLike], like: Tensor) -> tuple[Tensor, Tensor]:
    """Return the row and the token of each of these ids, as two tensors that index the logits."""
    arrays = [np.asarray(ids, np.int64) for ids in ids_by_row.values()]
    row_indices = np.repeat(list(ids_by_row), [len(ids) for ids in arrays])
    return to_device(like, row_indices), to_device(like, np.concatenate(arrays))
