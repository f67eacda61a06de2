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
from worker.models.split import Split


class Decoder:
    """One shard of a model, which is usually all of it. All shards must be given the same steps."""

    def __init__(self, spec: Spec, parameters: Parameters, kernels: Kernels, capacity: Capacity) -> None:
        self.spec = spec
        self.parameters = parameters
        self.kernels = kernels
        self.capacity = capacity
        self.vocab_size = spec.vocab_size
        self.runs_ahead = kernels.device.type != "cpu"
        self._split = split = Split(spec, kernels.shard)
        self._heads = heads = split.heads.to(kernels.device)

        def buffer(*shape: int) -> Tensor:
            return reserve(shape, kernels.dtype, kernels.device)

        max_tokens, max_pages = capacity.max_step_tokens, capacity.pages_for(capacity.max_length)
        widths = spec.hidden_size, spec.hidden_size, sum(heads.widths), heads.widths[0], len(split.mlp)
        self._activations = [buffer(max_tokens, width) for width in widths]
        self._logits = buffer(capacity.max_logits, split.table_rows)
        # One page more than sequences can have, for padding to write to.
        self.padding = Chunk([0], start=0, pages=[capacity.num_pages])
        self._caches = [buffer(capacity.num_pages + 1, *kernels.page_shape(heads)) for _ in parameters.layers]
        self._batches = BatchBuffers(max_tokens, capacity.max_sequences, max_pages, kernels.device)
        self._rotary = _rotary_table(spec.rotary, capacity.max_length).to(kernels.device) if spec.rotary else None

    def forward(self, chunks: Sequence[Chunk]) -> Tensor:
        shard, num_logits = self.kernels.shard, sum(chunk.num_logits for chunk in chunks)
        if num_logits == len(chunks) == sum(len(chunk.tokens) for chunk in chunks):
            size = next((size for size in self.kernels.graph_sizes if size >= len(chunks)), 0)
            chunks = [*chunks, *[self.padding] * (size - len(chunks))]
        self.kernels.run(self._forward, self._batches.fill(self._in_own_table(chunks) if shard.count > 1 else chunks))
        if shard.count == 1:
            return self._logits[:num_logits]
        parts = zip(shard.gather(self._logits[:num_logits]), self._split.vocabularies, strict=True)
        return torch.cat([logits[:, : len(vocabulary)] for logits, vocabulary in parts], dim=1)

    def _in_own_table(self, chunks: Sequence[Chunk]) -> list[Chunk]:
        own, other = self._split.vocabularies[self.kernels.shard.rank], self._split.table_rows - 1
        return [
            chunk._replace(tokens=[id_ - own.start if id_ in own else other for id_ in chunk.tokens])
            for chunk in chunks
        ]

    def _forward(self, batch: Batch) -> None:
        ops, parameters, heads, layers = self.kernels, self.parameters, self._heads, self.parameters.layers
        num_tokens, num_logits = batch.shape
        hidden, normed, qkv, attended, inner = (buffer[:num_tokens] for buffer in self._activations)

        ops.embed(batch.tokens, parameters.embedding, hidden)
        ops.reduce(hidden)
        if parameters.position_embedding:
            ops.embed(batch.positions, parameters.position_embedding, hidden, add=True)

        first_norm, *next_norms = *(layer.attention_norm for layer in layers), parameters.final_norm
        ops.norm(hidden, first_norm, normed)
        for layer, cache, next_norm in zip(layers, self._caches, next_norms, strict=True):
            ops.linear(normed, layer.qkv, qkv)
            ops.rotate_and_cache(qkv, heads, self._rotary, batch, cache)
            ops.attend(qkv, heads, batch, cache, attended)
            if layer is layers[-1] and num_logits < num_tokens:  # the cache is complete, and the rest is for logits
                if not num_logits:
                    return
                hidden, attended = self._select(batch, hidden, normed), self._select(batch, attended, qkv)
                normed, inner = self._activations[0][:num_logits], inner[:num_logits]
            ops.end_branch(attended, layer.attention_out, hidden, layer.mlp_norm, normed)

            ops.linear(normed, layer.mlp_in, inner)
            ops.end_branch(inner, layer.mlp_out, hidden, next_norm, normed)

        ops.linear(normed, parameters.head, self._logits[:num_logits])

    def _select(self, batch: Batch, x: Tensor, spare: Tensor) -> Tensor:
        """The rows of `x` that want logits, in the memory of `spare`."""
        shape = len(batch.logit_rows), x.shape[1]
        selected = spare.flatten()[: math.prod(shape)].view(shape)
        self.kernels.select(x, batch.logit_rows, selected)
        return selected


def page_bytes(spec: Spec, kernels: Kernels) -> int:
    """The memory that one page takes over all layers."""
    return spec.num_layers * math.prod(kernels.page_shape(Split(spec, kernels.shard).heads)) * kernels.dtype.itemsize


def _rotary_table(rotary: Rotary, num_positions: int) -> Tensor:
    angles = torch.outer(torch.arange(num_positions).float(), rotary.frequencies)
    return torch.stack([angles.cos(), angles.sin()], dim=1) * rotary.magnitude
