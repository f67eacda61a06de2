"""Short convolutions and linear attention, a sequence at a time."""

from collections.abc import Iterator

import torch
from torch import Tensor
from torch.nn import functional

from worker.kernels.batch import NO_SLOT, Chunk, ForwardBatch
from worker.kernels.operands import Convolution, Recurrence, ScanInputs
from worker.kernels.reference.linear import ACTIVATIONS


def convolve(x: Tensor, convolution: Convolution, batch: ForwardBatch, states: Tensor, out: Tensor) -> None:
    num_taps = len(convolution.weight)
    for chunk, rows in _rows_by_chunk(batch):
        inputs = torch.cat([_first_state(chunk, states), x[rows].float()])
        windows = inputs.unfold(0, num_taps, 1)  # [tokens, channels, taps]
        out[rows] = ACTIVATIONS[convolution.activation]((windows * convolution.weight.T).sum(dim=2) + convolution.bias)
        for length, slot in chunk.saved_states:
            states[slot] = inputs[length - chunk.start :][: num_taps - 1]


def scan(x: ScanInputs, recurrence: Recurrence, batch: ForwardBatch, states: Tensor, out: Tensor) -> None:
    def by_head(keys: Tensor) -> Tensor:
        group_size = recurrence.num_heads // recurrence.num_key_heads
        columns: Tensor = keys.float().unflatten(1, (-1, recurrence.key_size, 1))
        return columns.repeat_interleave(group_size, dim=1)

    queries = by_head(x.queries)
    keys = by_head(x.keys)
    values = x.values.float().unflatten(1, (recurrence.num_heads, -1))
    steps = functional.softplus(x.steps.float() + recurrence.step_biases)
    decays = torch.exp(-recurrence.rates * steps)

    for chunk, rows in _rows_by_chunk(batch):
        state = _first_state(chunk, states)  # [heads, key size, value size]
        slots = dict(chunk.saved_states)
        for length, row in enumerate(range(rows.start, rows.stop), start=chunk.start + 1):
            state = state * decays[row, :, None, None]
            if x.betas is None:
                update = steps[row, :, None] * values[row]
            else:
                update = x.betas[row, :, None].float().sigmoid() * (values[row] - (keys[row] * state).sum(dim=1))
            state = state + keys[row] * update[:, None]
            out[row] = ((queries[row] * state).sum(dim=1) + recurrence.skips[:, None] * values[row]).flatten()
            if length in slots:
                states[slots[length]] = state


def _rows_by_chunk(batch: ForwardBatch) -> Iterator[tuple[Chunk, slice]]:
    first_row = 0
    for chunk in batch.chunks:
        yield chunk, slice(first_row, first_row + len(chunk.tokens))
        first_row += len(chunk.tokens)


def _first_state(chunk: Chunk, states: Tensor) -> Tensor:
    return torch.zeros_like(states[0]) if chunk.state_slot == NO_SLOT else states[chunk.state_slot]
