"""Single operations, on any set of kernels. Tensors come and go as float32 on the CPU."""

import random

import torch

from worker.kernels.batch import BatchBuffers, Chunk
from worker.kernels.reference import ReferenceKernels

CPU = torch.device("cpu")
REFERENCE = ReferenceKernels(CPU, torch.float32)


def given(kernels, tensor):
    return None if tensor is None else tensor.to(kernels.device, kernels.dtype, copy=True)


def run(kernels, operation):
    kernels.run(lambda _: operation(), BatchBuffers(1, 1, 1, kernels.device).fill([]))


def apply_linear(kernels, layer, x, residual=None):
    prepared, x = kernels.prepare(layer), given(kernels, x)
    out = (
        x.new_empty(len(x), layer.weight.shape[0] // (1 + layer.gated))
        if residual is None
        else given(kernels, residual)
    )
    run(kernels, lambda: kernels.linear(x, prepared, out, add=residual is not None))
    return out.float().cpu()


def attend_in_steps(kernels, heads, sequences, seed, spans=(), rotates=True):
    """Feeds each sequence's `qkv` in random chunks, in random company, over a cache full of NaN."""
    chance, width = random.Random(seed), -(-max(map(len, sequences)) // kernels.page_size)
    pages = chance.sample(range(width * len(sequences)), width * len(sequences))
    cache = torch.full((len(pages), *kernels.page_shape(heads)), torch.nan).to(kernels.device, kernels.cache_dtype)
    angles = torch.outer(torch.arange(400.0), torch.linspace(1, 0.01, heads.size // 2))
    table = torch.stack([angles.cos(), angles.sin()], dim=1).to(kernels.device)
    heads = heads.to(kernels.device)
    buffers = BatchBuffers(1000, len(sequences), width, kernels.device)
    outputs = [torch.empty(0, heads.widths[0]) for _ in sequences]

    def next_chunk(index):
        start, length = len(outputs[index]), len(sequences[index])
        end = min(length, start + chance.choice([1, 1, 2, 17, 150]))
        own = [span for span in spans if start <= span.start < end and span.stop <= length]
        return Chunk(
            [0] * (max([end, *(span.stop for span in own)]) - start), start, pages[width * index :][:width], 1, own
        )

    while unfinished := [index for index, qkv in enumerate(sequences) if len(outputs[index]) < len(qkv)]:
        chunks = {index: next_chunk(index) for index in chance.sample(unfinished, chance.randint(1, len(unfinished)))}
        qkv = given(kernels, torch.cat([sequences[index][chunk.start : chunk.end] for index, chunk in chunks.items()]))
        out = qkv.new_empty(len(qkv), heads.widths[0])
        positions = [position for chunk in chunks.values() for position in range(chunk.start, chunk.end)]

        def forward(batch, qkv=qkv, out=out, rotary=table[positions] if rotates else None):
            kernels.rotate_and_cache(qkv, heads, rotary, batch, cache)
            kernels.attend(qkv, heads, batch, cache, out)

        kernels.run(forward, buffers.fill(list(chunks.values())))
        for index, part in zip(
            chunks, out.float().cpu().split([len(chunk.tokens) for chunk in chunks.values()]), strict=True
        ):
            outputs[index] = torch.cat([outputs[index], part])
    return torch.cat(outputs)
