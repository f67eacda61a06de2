"""Small forward passes that any kernels can run, with the same numbers each time, for the start-up checks.

A trial yields at least two steps of one shape with different inputs, so that the second replays the first's graph.
"""

from collections.abc import Callable, Iterator
from dataclasses import replace
from typing import NamedTuple

import torch
from torch import Tensor

from worker.kernels.batch import Chunk, ForwardBatch
from worker.kernels.batch_buffers import BatchBuffers
from worker.kernels.interface import Kernels
from worker.kernels.operands import (
    Activation,
    AttentionConfig,
    Blocks,
    Convolution,
    ExpertRows,
    Linear,
    Norm,
    Recurrence,
    Routing,
    ScanInputs,
)
from worker.weights.fp8 import Fp8
from worker.weights.quantized import Quantized

NUM_SEQUENCES = 2
CONTEXT = 512  # two of the largest pages
WINDOW = 48
WIDTH = 64
# Each sequence's cached tokens and new tokens: a mixed step, and then two that only decode.
SCHEDULE = [(300, 1), (250, 9)], [(20, 1), (40, 1)], [(270, 1), (33, 1)]
MAX_TOKENS = 10


class Step(NamedTuple):
    forward: Callable[[ForwardBatch], None]
    batch: ForwardBatch
    out: Tensor


Trial = Callable[[Kernels], Iterator[Step]]


class _Numbers:
    """Random numbers that do not depend on the device, or on torch's own seed."""

    def __init__(self, kernels: Kernels) -> None:
        self._kernels = kernels
        self._generator = torch.Generator().manual_seed(0)

    def integers(self, stop: int, *shape: int) -> Tensor:
        return torch.randint(stop, shape, generator=self._generator)

    def fractions(self, *shape: int) -> Tensor:
        return torch.rand(shape, generator=self._generator)

    def quarters(self, *shape: int) -> Tensor:
        """Draw from -7/4 to 7/4. Even FP8 holds these exactly, so every dtype starts from the same values."""
        return (self.integers(15, *shape) - 7) / 4

    def activations(self, *shape: int) -> Tensor:
        return self.quarters(*shape).to(self._kernels.device, self._kernels.dtype)

    def floats(self, *shape: int) -> Tensor:
        return self.quarters(*shape).to(self._kernels.device)


def attention(heads: AttentionConfig, kernels: Kernels) -> Iterator[Step]:
    """Rotate, cache and attend, across the ends of pages that are out of order."""
    numbers = _Numbers(kernels)
    heads = replace(heads, window=min(heads.window, WINDOW)).to(kernels.device)
    num_pages = NUM_SEQUENCES * CONTEXT // kernels.page_size
    cache = numbers.quarters(num_pages, *kernels.page_shape(heads)).flip(0).to(kernels.cache_dtype).to(kernels.device)
    page_lists = torch.arange(num_pages).flip(0).view(NUM_SEQUENCES, -1).tolist()
    cosines = numbers.integers(2, MAX_TOKENS, (heads.size - heads.latent_size) // 2).float()
    rotary = torch.stack([cosines, 1 - cosines], dim=1).to(kernels.device)  # right angles keep the keys exact
    qkv = numbers.activations(MAX_TOKENS, sum(heads.widths))
    out = qkv.new_zeros(MAX_TOKENS, heads.num_query_heads * heads.value_size)

    def forward(batch: ForwardBatch) -> None:
        rows = slice(len(batch.tokens))
        rotated = qkv[rows].clone()
        kernels.rotate_and_cache(rotated, heads, rotary[rows], batch, cache)
        kernels.attend(rotated, heads, batch, cache, out[rows])

    buffers = BatchBuffers(MAX_TOKENS, NUM_SEQUENCES, len(page_lists[0]), kernels.device)
    for step in SCHEDULE:
        chunks = [Chunk([0] * count, start, pages) for (start, count), pages in zip(step, page_lists, strict=True)]
        yield Step(forward, buffers.fill(chunks), out)


def recurrence(delta_rule: bool, kernels: Kernels) -> Iterator[Step]:
    """Convolve and scan, with one head."""
    numbers = _Numbers(kernels)
    channels = 3 * WIDTH
    convolution = Convolution(numbers.floats(4, channels) / 16, numbers.floats(channels) / 16, Activation.SILU)
    layer = Recurrence(1, 1, WIDTH, WIDTH, numbers.floats(1).abs(), numbers.floats(1), numbers.floats(1))
    conv_states = numbers.floats(2 * NUM_SEQUENCES, 3, channels)
    states = numbers.floats(2 * NUM_SEQUENCES, *kernels.state_shape(layer))
    x = numbers.activations(MAX_TOKENS, channels + 2)
    convolved = x.new_zeros(MAX_TOKENS, channels)
    out = x.new_zeros(MAX_TOKENS, WIDTH)

    def forward(batch: ForwardBatch) -> None:
        rows = slice(len(batch.tokens))
        qkv, steps, betas = x[rows].split([channels, 1, 1], dim=1)
        kernels.convolve(qkv, convolution, batch, conv_states, convolved[rows])
        queries, keys, values = convolved[rows].chunk(3, dim=1)
        inputs = ScanInputs(queries, keys, values, steps, betas if delta_rule else None)
        kernels.scan(inputs, layer, batch, states, out[rows])

    buffers = BatchBuffers(MAX_TOKENS, NUM_SEQUENCES, 1, kernels.device)
    for index, step in enumerate(SCHEDULE):
        slots = [(2, 0), (3, 1)] if index % 2 else [(0, 2), (1, 3)]  # a step reads what the one before it wrote
        chunks = [
            Chunk([0] * count, start, [0], state_slot=read, saved_states=[(start + count, written)])
            for (start, count), (read, written) in zip(step, slots, strict=True)
        ]
        yield Step(forward, buffers.fill(chunks), out)


def mlp(kernels: Kernels) -> Iterator[Step]:
    """Apply a gated MLP, add it to the residual stream, and normalize that."""
    numbers = _Numbers(kernels)
    up = kernels.prepare(Linear(numbers.quarters(2 * WIDTH, WIDTH) / 8, activation=Activation.SILU, gated=True))
    down = kernels.prepare(Linear(numbers.quarters(WIDTH, WIDTH) / 8))
    norm = Norm(numbers.floats(WIDTH), None, eps=1e-5, centered=False)
    x, intermediate, out = (numbers.activations(3, WIDTH) for _ in range(3))

    def forward(_batch: ForwardBatch) -> None:
        kernels.linear(x, up, intermediate)
        kernels.finish_residual_branch(intermediate, down, x.clone(), norm, out)

    return _with_two_inputs(forward, x, out, kernels)


def pieces(kernels: Kernels) -> Iterator[Step]:
    """Run padded steps, whose graphs are cut where the sequences matter. As in a model, the last piece is empty."""
    numbers = _Numbers(kernels)
    layer = kernels.prepare(Linear(numbers.quarters(WIDTH, WIDTH) / 8))
    x, y, out = (numbers.activations(MAX_TOKENS, WIDTH) for _ in range(3))

    def scale_by_sequences(batch: ForwardBatch) -> None:
        kernels.scale(y, len(batch.chunks), out)

    def forward(batch: ForwardBatch) -> None:
        for source in x, out:
            kernels.linear(source, layer, y)
            kernels.with_sequences(scale_by_sequences, batch)

    buffers = BatchBuffers(MAX_TOKENS, NUM_SEQUENCES, 1, kernels.device)
    for num_sequences in 1, NUM_SEQUENCES:
        yield Step(forward, buffers.fill([Chunk([0, 0], 0, [0])] * num_sequences, MAX_TOKENS), out)
        x.neg_()


def quantized_linear(bits: int | None, num_rows: int, kernels: Kernels) -> Iterator[Step]:
    """Multiply by integer weights, or without `bits` by FP8 ones."""
    numbers = _Numbers(kernels)
    num_outputs, num_groups, group_size = 32, 9, 128  # more columns than torch's int4 product takes in one turn
    num_inputs = num_groups * group_size
    weight: Quantized | Fp8
    if bits:
        codes = numbers.integers(2**bits, num_outputs, num_inputs).byte()
        scales = (1 + numbers.fractions(num_outputs, num_groups)).half() / 2 ** (bits + 4)
        zeros = numbers.integers(2**bits, num_outputs, num_groups).half()
        weight = Quantized(codes, scales, zeros, bits, group_size)
    else:
        weight = Fp8.round(numbers.quarters(num_outputs, num_inputs) * numbers.fractions(num_outputs, 1) / 16)
    layer = kernels.prepare(Linear(weight, numbers.quarters(num_outputs)))
    x = numbers.activations(num_rows, num_inputs)
    out = x.new_zeros(num_rows, num_outputs)
    return _with_two_inputs(lambda _batch: kernels.linear(x, layer, out), x, out, kernels)


def mixture(num_experts: int, routing: Routing, num_tokens: int, kernels: Kernels) -> Iterator[Step]:
    """Route tokens to experts of one layer each, and combine their results."""
    numbers = _Numbers(kernels)
    device = kernels.device
    bias, scales = numbers.fractions(2, num_experts).to(device)
    routing = replace(routing, bias=bias / 1000, scales=scales + 1)
    layer = kernels.prepare(Linear(numbers.quarters(num_experts * WIDTH, WIDTH) / 8, num_members=num_experts))
    # A token's logits all differ, since kernels may break ties differently.
    ranks = numbers.fractions(num_tokens, num_experts).argsort(dim=1)
    logits = ((ranks - num_experts // 2) / 64).to(device)
    x = numbers.activations(num_tokens, WIDTH)
    out = torch.zeros_like(x)

    num_choices = num_tokens * routing.top_k
    experts, row_indices = torch.zeros(2, num_tokens, routing.top_k, dtype=torch.int32, device=device)
    weights = torch.zeros_like(experts, dtype=torch.float32)
    table = experts.new_zeros(min(num_choices, num_experts + num_choices // kernels.block_rows), 3)
    blocks = Blocks(table, most_rows=num_tokens, ends=experts.new_zeros(num_experts))
    rows, results = x.new_zeros(2, num_choices, WIDTH)

    def forward(_batch: ForwardBatch) -> None:
        kernels.route(logits, routing, experts, weights)
        kernels.dispatch(x, experts, range(num_experts), ExpertRows(rows, row_indices, blocks))
        kernels.linear(rows, layer, results, blocks=blocks)
        kernels.combine(results, row_indices, weights, out)

    return _with_two_inputs(forward, logits, out, kernels)


def _with_two_inputs(
    forward: Callable[[ForwardBatch], None], x: Tensor, out: Tensor, kernels: Kernels
) -> Iterator[Step]:
    batch = BatchBuffers(MAX_TOKENS, NUM_SEQUENCES, 1, kernels.device).fill([Chunk([0], 0, [0])] * NUM_SEQUENCES)
    yield Step(forward, batch, out)
    x.neg_()
    yield Step(forward, batch, out)
