"""Short convolutions and linear attention in Triton. A program takes one sequence's tokens in turn, in float32."""

import triton
import triton.language as tl
from torch import Tensor

from worker.kernels import batch as batches
from worker.kernels.batch import ForwardBatch
from worker.kernels.cuda.fused import activation_of
from worker.kernels.operands import Convolution, Recurrence, ScanInputs

TILE_CHANNELS = 256
TILE_VALUES = 32  # of a head's value dimensions, whose state then fits in registers
NO_SLOT = tl.constexpr(batches.NO_SLOT)


def convolve(x: Tensor, convolution: Convolution, batch: ForwardBatch, states: Tensor, out: Tensor) -> None:
    num_taps, num_channels = convolution.weight.shape
    _convolve[len(batch.chunks), triton.cdiv(num_channels, TILE_CHANNELS)](
        x=x,
        weight=convolution.weight,
        bias=convolution.bias,
        states=states,
        out=out,
        query_starts=batch.query_starts,
        state_reads=batch.state_reads,
        state_writes=batch.state_writes,
        x_stride=x.stride(0),
        out_stride=out.stride(0),
        activation=convolution.activation.value,
        num_taps=num_taps,
        num_channels=num_channels,
        padded_taps=triton.next_power_of_2(num_taps),
        tile_channels=TILE_CHANNELS,
    )


@triton.jit
def _convolve(
    x: tl.tensor,
    weight: tl.tensor,
    bias: tl.tensor,
    states: tl.tensor,
    out: tl.tensor,
    query_starts: tl.tensor,
    state_reads: tl.tensor,
    state_writes: tl.tensor,
    x_stride: tl.constexpr,
    out_stride: tl.constexpr,
    activation: tl.constexpr,
    num_taps: tl.constexpr,
    num_channels: tl.constexpr,
    padded_taps: tl.constexpr,
    tile_channels: tl.constexpr,
) -> None:
    """Convolve a tile of one sequence's channels. `inputs` is a ring: each token replaces the oldest row."""
    sequence = tl.program_id(0)
    channel = tl.program_id(1) * tile_channels + tl.arange(0, tile_channels)
    row = tl.arange(0, padded_taps)[:, None]
    channel_mask = channel < num_channels
    mask = (row < num_taps) & channel_mask[None, :]
    slot_size: tl.constexpr = (num_taps - 1) * num_channels

    slot = tl.load(state_reads + sequence).to(tl.int64)
    state_mask = mask & (row < num_taps - 1) & (slot != NO_SLOT)
    inputs = tl.load(states + slot * slot_size + row * num_channels + channel[None, :], state_mask, 0.0)
    biases = tl.load(bias + channel, channel_mask, 0.0)
    tl.debug_barrier()  # the state may be written back to the same slot

    first_token = tl.load(query_starts + sequence)
    for index in range(tl.load(query_starts + sequence + 1) - first_token):
        token = (first_token + index).to(tl.int64)
        tap = (row + num_taps - index % num_taps) % num_taps  # which tap each row meets now
        newest = tl.load(x + token * x_stride + channel, channel_mask, 0.0).to(tl.float32)
        inputs = tl.where(tap == num_taps - 1, newest[None, :], inputs)
        weights = tl.load(weight + tap * num_channels + channel[None, :], mask, 0.0)
        y = activation_of(tl.sum(tl.where(mask, inputs * weights, 0.0), 0) + biases, activation)
        tl.store(out + token * out_stride + channel, y, channel_mask)

        slot = tl.load(state_writes + token).to(tl.int64)
        saved = states + slot * slot_size + (tap - 1) * num_channels + channel[None, :]
        tl.store(saved, inputs, mask & (tap > 0) & (slot != NO_SLOT))


def scan(x: ScanInputs, recurrence: Recurrence, batch: ForwardBatch, states: Tensor, out: Tensor) -> None:
    assert x.queries.stride(0) == x.keys.stride(0) == x.values.stride(0)
    assert x.betas is None or x.betas.stride(0) == x.steps.stride(0)
    _scan[len(batch.chunks), recurrence.num_heads, triton.cdiv(recurrence.value_size, TILE_VALUES)](
        queries=x.queries,
        keys=x.keys,
        values=x.values,
        steps=x.steps,
        betas=x.betas,
        rates=recurrence.rates,
        step_biases=recurrence.step_biases,
        skips=recurrence.skips,
        states=states,
        out=out,
        query_starts=batch.query_starts,
        state_reads=batch.state_reads,
        state_writes=batch.state_writes,
        qkv_stride=x.queries.stride(0),
        step_stride=x.steps.stride(0),
        out_stride=out.stride(0),
        num_heads=recurrence.num_heads,
        group_size=recurrence.num_heads // recurrence.num_key_heads,
        key_size=recurrence.key_size,
        value_size=recurrence.value_size,
        padded_key_size=triton.next_power_of_2(recurrence.key_size),
        tile_values=TILE_VALUES,
    )


@triton.jit
def _scan(
    queries: tl.tensor,
    keys: tl.tensor,
    values: tl.tensor,
    steps: tl.tensor,
    betas: tl.tensor,
    rates: tl.tensor,
    step_biases: tl.tensor,
    skips: tl.tensor,
    states: tl.tensor,
    out: tl.tensor,
    query_starts: tl.tensor,
    state_reads: tl.tensor,
    state_writes: tl.tensor,
    qkv_stride: tl.constexpr,
    step_stride: tl.constexpr,
    out_stride: tl.constexpr,
    num_heads: tl.constexpr,
    group_size: tl.constexpr,
    key_size: tl.constexpr,
    value_size: tl.constexpr,
    padded_key_size: tl.constexpr,
    tile_values: tl.constexpr,
) -> None:
    """Run the recurrence for a tile of one head's value dimensions, over one sequence."""
    sequence = tl.program_id(0)
    head = tl.program_id(1)
    key_dim = tl.arange(0, padded_key_size)
    value_dim = tl.program_id(2) * tile_values + tl.arange(0, tile_values)
    key_mask = key_dim < key_size
    value_mask = value_dim < value_size
    key_columns = head // group_size * key_size + key_dim
    value_columns = head * value_size + value_dim
    rate = tl.load(rates + head)
    step_bias = tl.load(step_biases + head)
    skip = tl.load(skips + head)

    slot_size: tl.constexpr = num_heads * key_size * value_size
    in_slot = states + (head * key_size + key_dim[:, None]) * value_size + value_dim[None, :]
    state_mask = key_mask[:, None] & value_mask[None, :]
    first_slot = tl.load(state_reads + sequence).to(tl.int64)
    state = tl.load(in_slot + first_slot * slot_size, state_mask & (first_slot != NO_SLOT), 0.0)
    tl.debug_barrier()  # the state may be written back to the same slot

    first_token = tl.load(query_starts + sequence)
    for index in range(tl.load(query_starts + sequence + 1) - first_token):
        token = (first_token + index).to(tl.int64)
        query = tl.load(queries + token * qkv_stride + key_columns, key_mask, 0.0).to(tl.float32)[:, None]
        key = tl.load(keys + token * qkv_stride + key_columns, key_mask, 0.0).to(tl.float32)[:, None]
        value = tl.load(values + token * qkv_stride + value_columns, value_mask, 0.0).to(tl.float32)
        raw_step = tl.load(steps + token * step_stride + head).to(tl.float32) + step_bias
        step = tl.maximum(raw_step, 0.0) + tl.log(1 + tl.exp(-tl.abs(raw_step)))  # softplus

        state *= tl.exp(-rate * step)
        if betas is None:
            update = step * value
        else:
            beta = tl.sigmoid(tl.load(betas + token * step_stride + head).to(tl.float32))
            update = beta * (value - tl.sum(key * state, 0))
        state += key * update[None, :]
        tl.store(out + token * out_stride + value_columns, tl.sum(query * state, 0) + skip * value, value_mask)

        slot = tl.load(state_writes + token).to(tl.int64)
        if slot != NO_SLOT:
            tl.store(in_slot + slot * slot_size, state, state_mask)
