"""What the layers of one forward pass share."""

from collections.abc import Callable
from functools import partial

import torch
from torch import Tensor

from worker.kernels.batch import ForwardBatch
from worker.kernels.interface import Kernels
from worker.kernels.memory import reserve
from worker.kernels.operands import Linear, Norm
from worker.models.adapters import LoraBatch
from worker.models.cache import LayerCache
from worker.models.interface import Capacity
from worker.models.loader import Projection
from worker.models.positions import PositionTables
from worker.models.spec.model import ModelSpec
from worker.models.split import ShardedNorm


class DecoderMemory:
    """The memory that every layer and every step uses, so that a recorded pass can be replayed."""

    def __init__(
        self,
        spec: ModelSpec,
        caches: list[LayerCache],
        projections: list[Projection],
        kernels: Kernels,
        capacity: Capacity,
    ) -> None:
        self._max_tokens = capacity.max_step_tokens
        self.caches = {layer_cache: layer_cache.allocate(capacity, kernels.device) for layer_cache in caches}
        self.positions = PositionTables(spec, self._max_tokens, kernels.device)
        loras = [projection.lora for projection in projections if projection.lora]
        self.lora_batch = LoraBatch(loras, kernels, capacity) if loras else None
        self._kernels = kernels
        self._buffers: dict[tuple[str, int, int], Tensor] = {}

    def rows(self, name: str, width: int, rows_per_token: int = 1, dtype: torch.dtype | None = None) -> Tensor:
        """Return the buffer of this name and shape. It is allocated at the first call, which comes while warming up."""
        key = name, width, rows_per_token
        if key not in self._buffers:
            shape = self._max_tokens * rows_per_token, width
            self._buffers[key] = reserve(shape, dtype or self._kernels.dtype, self._kernels.device)
        return self._buffers[key]


class ForwardPass:
    def __init__(
        self, kernels: Kernels, batch: ForwardBatch, memory: DecoderMemory, hidden_size: int, num_lora_blocks: int
    ) -> None:
        self.kernels = kernels
        self.batch = batch
        self.memory = memory
        self.num_rows = len(batch.tokens)
        self.hidden = self.buffer("hidden", hidden_size)  # the residual stream
        self._num_lora_blocks = num_lora_blocks  # 0 if no sequence has an adapter
        self._has_only_logit_rows = False

    def buffer(self, name: str, width: int, rows_per_token: int = 1, dtype: torch.dtype | None = None) -> Tensor:
        """Return memory for each row of the pass. Whoever next asks for this name and width gets the same."""
        return self.memory.rows(name, width, rows_per_token, dtype)[: self.num_rows * rows_per_token]

    def with_sequences(self, operations: Callable[[ForwardBatch], None]) -> None:
        self.kernels.with_sequences(operations, self.batch)

    def linear(self, x: Tensor, projection: Projection, name: str) -> Tensor:
        """Apply a projection, and return its result in the buffer `name`."""
        out = self.buffer(name, projection.width, dtype=self.kernels.dtype_of(projection.linear))
        self.kernels.linear(x, self.with_lora(x, projection), out)
        return out

    def with_lora(self, x: Tensor, projection: Projection) -> Linear:
        """Return a projection's layer, with what the batch's LoRA adapters add to it for the input `x`."""
        lora_batch = self.memory.lora_batch
        if not (lora_batch and projection.lora and self._num_lora_blocks):
            return projection.linear
        return lora_batch.apply(x, projection.linear, projection.lora, self._num_lora_blocks, self._has_only_logit_rows)

    def norm(self, x: Tensor, norm: Norm | None, name: str) -> Tensor:
        """Return the norm of `x` in the buffer `name`, or `x` itself if the family has no such norm."""
        if not norm:
            return x
        out = self.buffer(name, x.shape[1])
        self.kernels.norm(x, norm, out)
        return out

    def norm_in_place(self, x: Tensor, norm: Norm | ShardedNorm) -> None:
        if isinstance(norm, ShardedNorm):
            self.kernels.call(partial(norm.apply, x, self.kernels.shard))
        else:
            self.kernels.norm(x, norm, x)

    def keep_only_logit_rows(self, x: Tensor) -> Tensor:
        """Go on with just the tokens that want logits. Return their rows of `x`."""
        if self.num_rows == len(self.batch.logit_rows):
            return x
        self.num_rows = len(self.batch.logit_rows)
        self._has_only_logit_rows = True
        self.hidden = self.kept_rows(self.hidden, "kept hidden")
        return self.kept_rows(x, "kept")

    def kept_rows(self, x: Tensor, name: str) -> Tensor:
        """Return the rows that the pass goes on with, of a buffer that was written for all of the batch's tokens."""
        if not self._has_only_logit_rows:
            return x[: self.num_rows]
        out = self.buffer(name, x.shape[1])
        self.kernels.select(x, self.batch.logit_rows, out)
        return out
