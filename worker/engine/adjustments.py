"""What changes a row's logits before a token is chosen: watermark, penalties, bias and grammar, in that order."""

import math
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from common.generation import Sampling

FLOAT32 = torch.finfo(torch.float32)
WATERMARK_KEY = 15485863  # that of Kirchenbauer et al., whose detector looks for it


class Row(NamedTuple):
    sampling: Sampling
    history: Sequence[int]  # prompt and output; its length is the position of the draw
    num_alternatives: int = 0
    prompt_length: int = 0
    allowed: NDArray[np.bool_] | None = None  # by the grammar


def adjust(logits: Tensor, rows: Sequence[Row]) -> None:
    for step in _watermark, _penalize_repetition, _penalize_output, _bias, _constrain:
        step(logits, rows)


def column(like: Tensor, values: list[float]) -> Tensor:
    return like.new_tensor([[min(value, FLOAT32.max)] for value in values])


def _watermark(logits: Tensor, rows: Sequence[Row]) -> None:
    """The favoured tokens are drawn on the CPU, so that one detector serves every device."""
    vocab_size = logits.shape[1]
    for index, row in enumerate(rows):
        if row.sampling.watermark:
            share, bonus = row.sampling.watermark
            order = torch.randperm(vocab_size, generator=torch.Generator().manual_seed(WATERMARK_KEY * row.history[-1]))
            logits[index, order[: int(share * vocab_size)].to(logits.device)] += bonus


def _penalize_repetition(logits: Tensor, rows: Sequence[Row]) -> None:
    histories = {index: row.history for index, row in enumerate(rows) if row.sampling.repetition_penalty != 1}
    if histories:
        owners, ids = _flatten(histories, logits)
        penalty = column(logits, [max(row.sampling.repetition_penalty, FLOAT32.tiny) for row in rows])[owners, 0]
        seen = logits[owners, ids]
        logits[owners, ids] = torch.where(seen < 0, seen * penalty, seen / penalty).clamp(FLOAT32.min, FLOAT32.max)


def _penalize_output(logits: Tensor, rows: Sequence[Row]) -> None:
    outputs = {
        index: row.history[row.prompt_length :]
        for index, row in enumerate(rows)
        if row.sampling.frequency_penalty or row.sampling.presence_penalty
    }
    if outputs:
        owners, ids = _flatten(outputs, logits)
        cells, counts = (owners * logits.shape[1] + ids).unique(return_counts=True)
        owners, ids = cells // logits.shape[1], cells % logits.shape[1]
        frequency = column(logits, [row.sampling.frequency_penalty for row in rows])[owners, 0]
        presence = column(logits, [row.sampling.presence_penalty for row in rows])[owners, 0]
        logits[owners, ids] -= frequency * counts + presence


def _bias(logits: Tensor, rows: Sequence[Row]) -> None:
    biases = {index: np.array(row.sampling.logit_bias) for index, row in enumerate(rows) if row.sampling.logit_bias}
    if biases:
        owners, ids = _flatten({index: pairs[:, 0] for index, pairs in biases.items()}, logits)
        logits[owners, ids] += logits.new_tensor(np.concatenate([pairs[:, 1] for pairs in biases.values()]))


def _constrain(logits: Tensor, rows: Sequence[Row]) -> None:
    masks = {index: row.allowed for index, row in enumerate(rows) if row.allowed is not None}
    if masks:
        allowed = torch.from_numpy(np.stack(list(masks.values()))).to(logits.device)
        logits[list(masks)] = logits[list(masks)].masked_fill(~allowed, -math.inf)


def _flatten(
    ids_by_row: dict[int, Sequence[int]] | dict[int, NDArray[np.float64]], like: Tensor
) -> tuple[Tensor, Tensor]:
    """Pairs of row and token, as two tensors."""
    arrays = [np.asarray(ids, np.int64) for ids in ids_by_row.values()]
    owners = np.repeat(list(ids_by_row), [len(ids) for ids in arrays])
    return torch.from_numpy(owners).to(like.device), torch.from_numpy(np.concatenate(arrays)).to(like.device)
