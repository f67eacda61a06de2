"""The one decoder. Families differ only in their spec and their parameters."""

import math
from collections.abc import Sequence

import torch
from torch import Tensor

from worker.kernels.batch import Batch, BatchBuffers, Chunk
from worker.kernels.interface import Kernels
from worker.kernels.memory import reserve
from worker.models.interface import Capacity
from worker.models.parameters import Parameters
from worker.models.spec import Rotary, Spec


class Decoder:
    def __init__(self, spec: Spec, parameters: Parameters, kernels: Kernels, capacity: Capacity) -> None:
        self.spec = spec
        self.kernels = kernels
        self.capacity = capacity
        self.vocab_size = spec.vocab_size
        self.parameters = parameters

        def buffer(*shape: int) -> Tensor:
            return reserve(shape, kernels.dtype, kernels.device)

        max_tokens, max_pages = capacity.max_step_tokens, capacity.pages_for(capacity.max_length)
        widths = spec.hidden_size, spec.hidden_size, sum(spec.heads.widths), spec.heads.widths[0], spec.mlp_size
        self._activations = [buffer(max_tokens, width) for width in widths]
        self._logits = buffer(capacity.max_logits, spec.vocab_size)
        self._caches = [buffer(capacity.num_pages, *kernels.page_shape(spec.heads)) for _ in parameters.layers]
        self._batches = BatchBuffers(max_tokens, capacity.max_sequences, max_pages, kernels.device)
        self._rotary = _rotary_table(spec.rotary, capacity.max_length).to(kernels.device) if spec.rotary else None

    def forward(self, chunks: Sequence[Chunk]) -> Tensor:
        batch = self._batches.fill(chunks)
        self.kernels.run(self._forward, batch)
        return self._logits[: len(batch.logit_rows)]

    def _forward(self, batch: Batch) -> None:
        ops, parameters, heads = self.kernels, self.parameters, self.spec.heads
        num_tokens, num_logits = batch.shape
        hidden, normed, qkv, attended, inner = (buffer[:num_tokens] for buffer in self._activations)

        ops.embed(batch.tokens, parameters.embedding, hidden)
        if parameters.position_embedding:
            ops.embed(batch.positions, parameters.position_embedding, hidden, add=True)

        for layer, cache in zip(parameters.layers, self._caches, strict=True):
            ops.norm(hidden, layer.attention_norm, normed)
            ops.linear(normed, layer.qkv, qkv)
            ops.rotate_and_cache(qkv, heads, self._rotary, batch, cache)
            ops.attend(qkv, heads, batch, cache, attended)
            if layer is parameters.layers[-1]:  # the cache is complete, so the rest matters only for logits
                hidden, attended = self._select(batch, hidden, normed), self._select(batch, attended, qkv)
                normed, inner = self._activations[0][:num_logits], inner[:num_logits]
            ops.linear(attended, layer.attention_out, hidden, add=True)

            ops.norm(hidden, layer.mlp_norm, normed)
            ops.linear(normed, layer.mlp_in, inner)
            ops.linear(inner, layer.mlp_out, hidden, add=True)

        ops.norm(hidden, parameters.final_norm, normed)
        ops.linear(normed, parameters.head, self._logits[:num_logits])

    def _select(self, batch: Batch, x: Tensor, spare: Tensor) -> Tensor:
        """The rows of `x` that want logits, in the memory of `spare`."""
        shape = len(batch.logit_rows), x.shape[1]
        selected = spare.flatten()[: math.prod(shape)].view(shape)
        self.kernels.select(x, batch.logit_rows, selected)
        return selected


def page_bytes(spec: Spec, kernels: Kernels) -> int:
    """The memory that one page takes over all layers."""
    return spec.num_layers * math.prod(kernels.page_shape(spec.heads)) * kernels.dtype.itemsize


def _rotary_table(rotary: Rotary, num_positions: int) -> Tensor:
    angles = torch.outer(torch.arange(num_positions).float(), rotary.frequencies)
    return torch.stack([angles.cos(), angles.sin()], dim=1) * rotary.magnitude
