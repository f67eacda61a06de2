"""Short convolutions and linear attention.

Both take a sequence's tokens one by one, so a result does not depend on how a prompt was cut into chunks. There is a
task for each token and each part of the width, and that of a sequence's first token does the whole sequence.
"""

from typing import NamedTuple

import numpy as np

from worker.kernels.batch import NO_SLOT
from worker.kernels.cpu.compiler import compiled, inlined
from worker.kernels.cpu.llvm import LANES
from worker.kernels.cpu.maths import activate, load_some, store_some
from worker.kernels.cpu.matmul import Rows
from worker.kernels.cpu.vector import Pointer, Vector, fma, load, prefetch, scratch, splat, store

TASK_CHANNELS = 32 * LANES


class Sequences(NamedTuple):
    """Which tokens each sequence has, and where its states are."""

    num_tokens: int
    sequence_indices: Pointer
    query_starts: Pointer
    state_reads: Pointer
    state_writes: Pointer
    states: Pointer
    slot_stride: int


class ConvolveArgs(NamedTuple):
    x: Rows
    out: Rows
    sequences: Sequences
    weight: Pointer
    bias: Pointer
    num_taps: int
    num_channels: int
    activation: int


def convolve(arguments: Pointer, task: int) -> None:
    """Convolve some channels of the sequence that starts at this task's token, if one does."""
    op: ConvolveArgs = arguments[0]
    part, token = divmod(task, op.sequences.num_tokens)
    sequence = op.sequences.sequence_indices[token]
    if op.sequences.query_starts[sequence] == token:
        for channel in range(part * TASK_CHANNELS, min((part + 1) * TASK_CHANNELS, op.num_channels), LANES):
            _convolve_vector(op, sequence, channel)


@compiled
def _convolve_vector(op: ConvolveArgs, sequence: int, channel: int) -> None:
    sequences = op.sequences
    count = op.num_channels - channel
    last_tap = op.num_taps - 1
    inputs = scratch(op.num_taps * LANES)  # the oldest first
    slot = sequences.state_reads[sequence]
    for tap in range(last_tap):
        state = sequences.states + slot * sequences.slot_stride + tap * op.num_channels + channel
        store(inputs + tap * LANES, splat(0.0) if slot == NO_SLOT else load_some(state, count))

    for token in range(sequences.query_starts[sequence], sequences.query_starts[sequence + 1]):
        store(inputs + last_tap * LANES, load_some(op.x.first + token * op.x.stride + channel, count))
        y = load_some(op.bias + channel, count)
        for tap in range(op.num_taps):
            y = fma(load(inputs + tap * LANES), load_some(op.weight + tap * op.num_channels + channel, count), y)
        store_some(op.out.first + token * op.out.stride + channel, activate(y, op.activation), count)

        slot = sequences.state_writes[token]
        for tap in range(last_tap):
            newer = load(inputs + (tap + 1) * LANES)
            store(inputs + tap * LANES, newer)
            if slot != NO_SLOT:
                state = sequences.states + slot * sequences.slot_stride + tap * op.num_channels + channel
                store_some(state, newer, count)


class ScanArgs(NamedTuple):
    queries: Rows
    keys: Rows
    values: Rows
    steps: Rows
    betas: Rows
    has_delta_rule: int
    out: Rows
    sequences: Sequences
    rates: Pointer
    step_biases: Pointer
    skips: Pointer
    group_size: int
    key_size: int
    value_size: int


def scan(arguments: Pointer, task: int) -> None:
    """Run one head's recurrence over the sequence that starts at this task's token, if one does."""
    op: ScanArgs = arguments[0]
    head, first_token = divmod(task, op.sequences.num_tokens)
    sequence = op.sequences.sequence_indices[first_token]
    if op.sequences.query_starts[sequence] != first_token:
        return

    num_tokens = op.sequences.query_starts[sequence + 1] - first_token
    decays = scratch(num_tokens)
    strengths = scratch(num_tokens)  # of each token's update
    for index in range(num_tokens):
        token = first_token + index
        step = _softplus(op.steps.first[token * op.steps.stride + head] + op.step_biases[head])
        decays[index] = np.exp(-op.rates[head] * step)
        if op.has_delta_rule:
            strengths[index] = 1 / (1 + np.exp(-op.betas.first[token * op.betas.stride + head]))
        else:
            strengths[index] = step
    for column in range(0, op.value_size, LANES):
        _scan_panel(op, sequence, head, column, decays, strengths)


@compiled
def _scan_panel(op: ScanArgs, sequence: int, head: int, column: int, decays: Pointer, strengths: Pointer) -> None:
    """Run 16 of a head's value dimensions. Their state is `[key size][16]`, and stays in the L1 cache throughout."""
    sequences = op.sequences
    panel_size = op.key_size * LANES
    panels_per_head = (op.value_size + LANES - 1) // LANES
    stored = sequences.states + (head * panels_per_head + column // LANES) * panel_size
    state = scratch(panel_size)
    slot = sequences.state_reads[sequence]
    first_state = stored + slot * sequences.slot_stride
    for at in range(0, panel_size, LANES):
        store(state + at, splat(0.0) if slot == NO_SLOT else load(first_state + at))

    count = op.value_size - column
    key_offset = head // op.group_size * op.key_size
    value_offset = head * op.value_size + column
    first_token = sequences.query_starts[sequence]
    for token in range(first_token, sequences.query_starts[sequence + 1]):
        query = op.queries.first + token * op.queries.stride + key_offset
        key = op.keys.first + token * op.keys.stride + key_offset
        value = load_some(op.values.first + token * op.values.stride + value_offset, count)
        decay = decays[token - first_token]

        update = value - _project(key, state, op.key_size) * decay if op.has_delta_rule else value
        update = update * strengths[token - first_token]
        for k in range(op.key_size):
            prefetch(first_state + panel_size + k * LANES)
            store(state + k * LANES, fma(key[k], update, load(state + k * LANES) * decay))
        y = fma(value, op.skips[head], _project(query, state, op.key_size))
        store_some(op.out.first + token * op.out.stride + value_offset, y, count)

        slot = sequences.state_writes[token]
        if slot != NO_SLOT:
            for at in range(0, panel_size, LANES):
                store(stored + slot * sequences.slot_stride + at, load(state + at))


@inlined
def _project(x: Pointer, state: Pointer, size: int) -> Vector:
    """Compute `x @ state`, in four sums, so that no product waits for the one before it."""
    a = b = c = d = splat(0.0)
    for k in range(0, size - 3, 4):
        a = fma(x[k], load(state + k * LANES), a)
        b = fma(x[k + 1], load(state + (k + 1) * LANES), b)
        c = fma(x[k + 2], load(state + (k + 2) * LANES), c)
        d = fma(x[k + 3], load(state + (k + 3) * LANES), d)
    for k in range(size - size % 4, size):
        a = fma(x[k], load(state + k * LANES), a)
    return (a + b) + (c + d)


@inlined
def _softplus(x: float) -> float:
    return float(max(x, 0.0) + np.log1p(np.exp(-abs(x))))
