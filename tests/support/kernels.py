"""Single operations, on any set of kernels. Tensors come and go as float32 on the CPU."""

import math
import random
from functools import partial

import torch

from worker.kernels.batch import NO_SLOT, Chunk
from worker.kernels.batch_buffers import BatchBuffers
from worker.kernels.operands import Activation, Convolution, Recurrence, ScanInputs
from worker.kernels.reference.backend import ReferenceKernels

CPU = torch.device("cpu")
REFERENCE = ReferenceKernels(CPU, torch.float32)
# Every activation with and without a gate, but for the one that needs a gate.
ACTIVATIONS = [(activation, gated) for activation in Activation for gated in (False, True)]
ACTIVATIONS.remove((Activation.CLAMPED_SWIGLU, False))
CHUNK_LENGTHS = [1, 1, 2, 17, 150]


def copy_for(kernels, tensor):
    """Copy a tensor to the kernels' device and dtype."""
    return tensor.to(kernels.device, kernels.dtype, copy=True)


def run(kernels, operation):
    """Run an operation as a forward pass of its own."""
    kernels.run(lambda _: operation(), BatchBuffers(1, 1, 1, kernels.device).fill([]))


def apply_linear(kernels, layer, x, residual=None):
    prepared = kernels.prepare(layer)
    x = copy_for(kernels, x)
    num_outputs = layer.weight.shape[0] // layer.num_parts
    out = x.new_empty(len(x), num_outputs) if residual is None else copy_for(kernels, residual)
    run(kernels, lambda: kernels.linear(x, prepared, out, add=residual is not None))
    return out.float().cpu()


def random_sequences(heads, lengths):
    """Make the `qkv` of a sequence of each length."""
    return [torch.randn(length, sum(heads.widths)) for length in lengths]


def attend_in_steps(kernels, heads, sequences, seed, spans=(), rotates=True):
    """Attend over each sequence's `qkv` in random chunks and random batches, in a cache that starts full of NaN."""
    rng = random.Random(seed)
    lengths = [len(qkv) for qkv in sequences]
    max_pages = math.ceil(max(lengths) / kernels.page_size)
    num_pages = max_pages * len(sequences)
    shuffled = rng.sample(range(num_pages), num_pages)
    page_lists = [shuffled[first : first + max_pages] for first in range(0, num_pages, max_pages)]

    cache = torch.full((num_pages, *kernels.page_shape(heads)), torch.nan).to(kernels.device, kernels.cache_dtype)
    rotary_table = _rotary_table(heads).to(kernels.device)
    heads = heads.to(kernels.device)
    buffers = BatchBuffers(1000, len(sequences), max_pages, kernels.device)
    outputs = [torch.full((length, heads.num_query_heads * heads.value_size), torch.nan) for length in lengths]

    for chunks in _random_steps(rng, lengths, page_lists, spans):
        qkv = torch.cat([sequences[index][chunk.start : chunk.end] for index, chunk in chunks.items()])
        rotary = torch.cat([rotary_table[chunk.start : chunk.end] for chunk in chunks.values()]) if rotates else None
        out = _attend(kernels, heads, copy_for(kernels, qkv), rotary, buffers.fill(list(chunks.values())), cache)
        parts = out.split([len(chunk.tokens) for chunk in chunks.values()])
        for (index, chunk), part in zip(chunks.items(), parts, strict=True):
            outputs[index][chunk.start : chunk.end] = part
    return torch.cat(outputs)


def _rotary_table(heads):
    num_pairs = (heads.size - heads.latent_size) // 2
    angles = torch.outer(torch.arange(400.0), torch.linspace(1, 0.01, num_pairs))
    return torch.stack([angles.cos(), angles.sin()], dim=1)


def _random_steps(rng, lengths, page_lists, spans):
    """Yield each step's chunks, by the index of their sequence, until all sequences are through."""
    starts = [0] * len(lengths)
    while unfinished := [index for index, length in enumerate(lengths) if starts[index] < length]:
        chunks = {}
        for index in rng.sample(unfinished, rng.randint(1, len(unfinished))):
            chunks[index] = _random_chunk(rng, starts[index], lengths[index], page_lists[index], spans)
            starts[index] = chunks[index].end
        yield chunks


def _random_chunk(rng, start, length, pages, spans):
    end = min(length, start + rng.choice(CHUNK_LENGTHS))
    begun_spans = [span for span in spans if start <= span.start < end and span.stop <= length]
    for span in begun_spans:  # a span is never cut
        end = max(end, span.stop)
    return Chunk([0] * (end - start), start, pages, spans=begun_spans)


def _attend(kernels, heads, qkv, rotary, batch, cache):
    out = qkv.new_empty(len(qkv), heads.num_query_heads * heads.value_size)

    def forward(batch):
        kernels.rotate_and_cache(qkv, heads, rotary, batch, cache)
        kernels.attend(qkv, heads, batch, cache, out)

    kernels.run(forward, batch)
    return out.float().cpu()


def recur_in_steps(kernels, lengths, seed, *, delta_rule, key_size=7, value_size=35):
    """Convolve and then scan the same random sequences, in random chunks and batches, with states that start as NaN."""
    generator = torch.Generator().manual_seed(0)

    def random_floats(*shape):
        return torch.randn(shape, generator=generator).to(kernels.device)

    widths = [2 * key_size, 2 * key_size, 4 * value_size]
    convolution = Convolution(random_floats(4, sum(widths)) / 8, random_floats(sum(widths)) / 8, Activation.SILU)
    recurrence = Recurrence(4, 2, key_size, value_size, random_floats(4).abs() / 9, random_floats(4), random_floats(4))
    sequences = [random_floats(length, sum(widths) + 8).to(kernels.dtype) for length in lengths]
    num_slots = 2 * len(lengths)
    conv_states = torch.full((num_slots, 3, sum(widths)), torch.nan, device=kernels.device)
    states = torch.full((num_slots, *kernels.state_shape(recurrence)), torch.nan, device=kernels.device)

    def forward(x, convolved, out, batch):
        qkv, steps, betas = x.split([sum(widths), 4, 4], dim=1)
        kernels.convolve(qkv, convolution, batch, conv_states, convolved)
        inputs = ScanInputs(*convolved.split(widths, dim=1), steps, betas if delta_rule else None)
        kernels.scan(inputs, recurrence, batch, states, out)

    rng = random.Random(seed)
    buffers = BatchBuffers(1000, len(lengths), 1, kernels.device)
    slots = [NO_SLOT] * len(lengths)
    outputs = [[] for _ in lengths]
    for chunks in _random_steps(rng, lengths, [[0]] * len(lengths), spans=()):
        for index, chunk in chunks.items():
            slot = 2 * index + rng.randrange(2)  # which may be the one that it reads
            chunks[index] = chunk._replace(state_slot=slots[index], saved_states=[(chunk.end, slot)])
            slots[index] = slot
        x = torch.cat([sequences[index][chunk.start : chunk.end] for index, chunk in chunks.items()])
        convolved = x.new_empty(len(x), sum(widths))
        out = x.new_empty(len(x), widths[2])
        kernels.run(partial(forward, x, convolved, out), buffers.fill(list(chunks.values())))
        for index, part in zip(chunks, out.split([len(chunk.tokens) for chunk in chunks.values()]), strict=True):
            outputs[index].append(part.float().cpu())
    return torch.cat([part for parts in outputs for part in parts])
