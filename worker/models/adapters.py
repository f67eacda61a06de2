"""Multi-LoRA serving: sequences with different adapters share one forward pass.

An adapter adds `x @ A.T @ B.T` to a projection. All adapters' A matrices for a projection are stacked, and so are their
B matrices, so two grouped GEMMs (shrink and expand, as in Punica's SGMV) serve the whole batch.
"""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import replace
from functools import partial
from itertools import groupby
from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn.functional import pad

from common.checkpoints.tensor_names import canonical
from worker.kernels.batch import Chunk
from worker.kernels.interface import Kernels
from worker.kernels.memory import reserve
from worker.kernels.operands import Blocks, Linear
from worker.kernels.transfers import send
from worker.models.interface import Capacity
from worker.models.slices import WeightSlice
from worker.weights.lora import Adapter

BLOCKS_MULTIPLE = 4  # the number of blocks is rounded up to this, so that fewer passes are recorded
EMPTY_BLOCK = (0, 0, 0)


class _LoraWeights(NamedTuple):
    """One adapter's weights for one projection. The rank is 0 if the adapter leaves it alone."""

    lora_a: Tensor  # [rank, inputs]
    lora_b: Tensor  # [outputs, rank]

    @property
    def rank(self) -> int:
        return len(self.lora_a)


class StackedLora(NamedTuple):
    """Every adapter's LoRA weights for one projection. Member 0 is zeros, for the rows that have no adapter."""

    lora_a: Linear
    lora_b: Linear
    rank: int  # the largest of any adapter. The others are padded with zeros
    num_outputs: int
    members: Mapping[int, _LoraWeights]  # on the host, by adapter, to be stacked again when those change


def check_adapters(adapters: Sequence[Adapter], adaptable: Iterable[str]) -> None:
    """Refuse an adapter that changes anything but the projections of these names."""
    modules = {canonical(name) for name in adaptable}
    for adapter in adapters:
        unsupported = [*sorted(set(adapter.modules) - modules), *adapter.copies, *adapter.overwrites]
        if unsupported:
            raise adapter.refusal(f"changes {unsupported[0]}")


def check_shapes(adapter: Adapter, pieces: Iterable[WeightSlice]) -> None:
    """Refuse an adapter that was trained on a model of other sizes."""
    for piece in pieces:
        _read_piece(adapter, piece)


def load_lora(adapters: Sequence[Adapter], pieces: list[WeightSlice], kernels: Kernels) -> StackedLora | None:
    """Load the adapters' weights for a projection, if any of them changes it."""
    members = {number: _read_projection(adapter, pieces) for number, adapter in enumerate(adapters, start=1)}
    return _stack(members, len(adapters), kernels)


def with_adapter(
    lora: StackedLora | None,
    number: int,
    adapter: Adapter | None,
    pieces: list[WeightSlice],
    num_slots: int,
    kernels: Kernels,
) -> StackedLora | None:
    """Return a projection's weights with one adapter put in, or with None, taken out."""
    members = {other: weights for other, weights in lora.members.items() if other != number} if lora else {}
    if adapter:
        members[number] = _read_projection(adapter, pieces)
    return _stack(members, num_slots, kernels)


def _read_projection(adapter: Adapter, pieces: list[WeightSlice]) -> _LoraWeights:
    """Read this shard's weights for a projection. A fused one, such as QKV, gets the sum of its parts' ranks."""
    parts = [_read_piece(adapter, piece) for piece in pieces]
    lora_a = torch.cat([part.lora_a for part in parts])
    lora_b = torch.block_diag(*(part.lora_b for part in parts))
    return _LoraWeights(lora_a, lora_b)


def _read_piece(adapter: Adapter, piece: WeightSlice) -> _LoraWeights:
    module = canonical(piece.name)
    if module in adapter.modules:
        lora_a, lora_b = adapter.factors(module, piece.num_outputs, piece.num_inputs)
    else:
        lora_a = torch.zeros(0, piece.num_inputs)
        lora_b = torch.zeros(piece.num_outputs, 0)

    if piece.is_row_parallel:
        return _LoraWeights(piece.part.take(lora_a), lora_b)
    return _LoraWeights(lora_a, piece.part.take(lora_b))


def _stack(members: Mapping[int, _LoraWeights], num_slots: int, kernels: Kernels) -> StackedLora | None:
    """Pad the adapters' weights to one rank, and stack them by number. Every other member is zeros."""
    members = {number: weights for number, weights in members.items() if weights.rank}
    if not members:
        return None

    def prepare(matrices: dict[int, Tensor]) -> Linear:
        zeros = torch.zeros_like(next(iter(matrices.values())))
        stacked = torch.cat([matrices.get(number, zeros) for number in range(1 + num_slots)])
        return kernels.prepare(Linear(stacked, num_members=1 + num_slots))

    rank = max(weights.rank for weights in members.values())
    padded_a = {number: pad(weights.lora_a, (0, 0, 0, rank - weights.rank)) for number, weights in members.items()}
    padded_b = {number: pad(weights.lora_b, (0, rank - weights.rank)) for number, weights in members.items()}
    num_outputs = len(next(iter(padded_b.values())))
    return StackedLora(prepare(padded_a), prepare(padded_b), rank, num_outputs, members)


class LoraBatch:
    """Records which rows of a step have which adapter, and computes what the adapters add."""

    def __init__(self, loras: Sequence[StackedLora], kernels: Kernels, capacity: Capacity) -> None:
        self._kernels = kernels
        max_tokens = capacity.max_step_tokens
        max_rank = max(lora.rank for lora in loras)
        max_outputs = max(lora.num_outputs for lora in loras)
        self._shrunk = reserve((max_tokens * max_rank,), kernels.dtype, kernels.device)
        self._expanded = reserve((max_tokens * max_outputs,), kernels.dtype, kernels.device)
        # One table is for all tokens, and one for the tokens that want logits, which alone finish the last layer.
        max_blocks = capacity.max_sequences + max_tokens // kernels.block_rows + BLOCKS_MULTIPLE
        self._block_tables = reserve((2, max_blocks, 3), torch.int32, kernels.device)

    def fill(self, chunks: Sequence[Chunk]) -> int:
        """Write the block tables for a step. Return the number of blocks, or 0 if no row has an adapter."""
        if not any(chunk.adapter for chunk in chunks):
            return 0
        token_blocks = self._cut_into_blocks(chunks, [len(chunk.tokens) for chunk in chunks])
        logit_blocks = self._cut_into_blocks(chunks, [chunk.num_logits for chunk in chunks])

        num_blocks = len(token_blocks)
        if len(chunks) in self._kernels.graph_sizes:  # one CUDA graph must serve any mix of adapters
            num_blocks = max(num_blocks, len(chunks))
        num_blocks += -num_blocks % BLOCKS_MULTIPLE

        token_blocks += [EMPTY_BLOCK] * (num_blocks - len(token_blocks))
        logit_blocks += [EMPTY_BLOCK] * (num_blocks - len(logit_blocks))
        self._block_tables[:, :num_blocks] = send(torch.tensor([token_blocks, logit_blocks]), self._kernels.device)
        return num_blocks

    def apply(self, x: Tensor, projection: Linear, lora: StackedLora, num_blocks: int, only_logit_rows: bool) -> Linear:
        """Compute what the adapters add for `x`, and return the projection with that as a bias for each row."""
        self._multiply(x, lora, num_blocks, only_logit_rows)
        return replace(projection, row_bias=self._expanded_for(x, lora))

    def warm_up(self, loras: Iterable[StackedLora]) -> None:
        """Compile the products for each shape of weights, so that no step waits for that."""
        kernels = self._kernels
        num_blocks = self.fill([Chunk([0], start=0, pages=[0], adapter=1)])
        by_shape = {(_num_inputs(lora), lora.rank, lora.num_outputs): lora for lora in loras}
        for lora in by_shape.values():
            x = torch.zeros(1, _num_inputs(lora), dtype=kernels.dtype, device=kernels.device)
            kernels.run_once(partial(self._multiply, x, lora, num_blocks, only_logit_rows=False))

    def _multiply(self, x: Tensor, lora: StackedLora, num_blocks: int, only_logit_rows: bool) -> None:
        shrunk = self._shrunk[: len(x) * lora.rank].view(len(x), -1)
        table_index = 1 if only_logit_rows else 0
        blocks = Blocks(self._block_tables[table_index, :num_blocks], most_rows=len(x))
        self._kernels.linear(x, lora.lora_a, shrunk, blocks=blocks)
        self._kernels.linear(shrunk, lora.lora_b, self._expanded_for(x, lora), blocks=blocks)

    def _expanded_for(self, x: Tensor, lora: StackedLora) -> Tensor:
        return self._expanded[: len(x) * lora.num_outputs].view(len(x), -1)

    def _cut_into_blocks(self, chunks: Sequence[Chunk], row_counts: list[int]) -> list[tuple[int, int, int]]:
        """List an adapter, a first row and a number of rows for each block. Neighbouring chunks may share a block."""
        block_rows = self._kernels.block_rows
        adapters = [chunk.adapter for chunk in chunks]
        blocks = []
        start = 0
        for adapter, neighbours in groupby(zip(adapters, row_counts, strict=True), key=lambda pair: pair[0]):
            end = start + sum(count for _, count in neighbours)
            for first_row in range(start, end, block_rows):
                blocks.append((adapter, first_row, min(block_rows, end - first_row)))
            start = end
        return blocks


def _num_inputs(lora: StackedLora) -> int:
    return next(iter(lora.members.values())).lora_a.shape[1]
