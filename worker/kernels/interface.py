"""The operations that every set of kernels implements."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Collection, Sequence
from functools import partial

import torch
from torch import Tensor

from worker.kernels.batch import ForwardBatch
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
from worker.kernels.shard import UNSHARDED, Shard


class Kernels(ABC):
    """One implementation of the decoder's operations.

    Operations write into `out` and keep no result, so that a forward pass can be recorded and replayed.
    Activations are `[tokens, width]` tensors of `self.dtype`. Those of `embed`, `select`, `linear` and the experts'
    operations are contiguous, as attention's result is. The others may be some of a wider tensor's columns.
    """

    name: str
    page_size: int  # the positions in a page of the KV cache
    block_rows = 64  # the most rows in one of `Blocks`
    graph_sizes: Sequence[int] = ()  # a step that only decodes is padded to the next of these, which ascend
    padded_sizes: Sequence[int] = ()  # likewise, the tokens of any other step

    def __init__(self, device: torch.device, dtype: torch.dtype, shard: Shard = UNSHARDED) -> None:
        self.device = device
        self.dtype = dtype
        self.cache_dtype = dtype
        self.shard = shard

    def call(self, function: Callable[[], object]) -> None:
        """Run torch code as part of a forward pass, for work that is too rare or too light to have a kernel.

        The function must never wait for the device.
        """
        function()

    def with_sequences(self, operations: Callable[[ForwardBatch], None], batch: ForwardBatch) -> None:
        """Run operations that depend on how a batch's tokens are divided among sequences, as attention does.

        Everything else in a padded pass is replayed for any batch of as many tokens.
        """
        operations(batch)

    def dtype_of(self, layer: Linear) -> torch.dtype:
        """Return the type in which a layer computes, which its `out` must have."""
        return torch.float32 if layer.in_float32 else self.dtype

    def forget(self, forwards: Collection[Callable[[ForwardBatch], None]]) -> None:  # noqa: B027
        """Drop any recordings of functions that `run` will not be given again, with the memory that they hold."""

    def run_once(self, operations: Callable[[], None]) -> None:
        """Run some operations at once, outside any forward pass."""
        operations()

    def product(self, x: Tensor, layer: Linear, width: int) -> Tensor:
        """Apply a layer at once, outside any forward pass, and return its `width` outputs for each row."""
        x = x.contiguous()
        out = x.new_empty(len(x), width)
        self.run_once(partial(self.linear, x, layer, out))
        return out

    def all_reduce(self, x: Tensor) -> None:
        """Replace `x` with its sum over the shards."""
        if self.shard.count > 1:
            self.call(partial(self.shard.all_reduce, x))

    def finish_residual_branch(self, x: Tensor, layer: Linear, hidden: Tensor, norm: Norm, out: Tensor) -> None:
        """Finish a residual branch: add its last layer's result to `hidden`, and write the norm of that to `out`."""
        self.linear(x, layer, hidden, add=self.shard.rank == 0)  # so the all-reduce counts the residual only once
        self.all_reduce(hidden)
        self.norm(hidden, norm, out)

    @abstractmethod
    def progress(self) -> object:
        """Return a value that keeps changing while a forward pass advances. Any thread may call this."""

    @abstractmethod
    def prepare(self, layer: Linear) -> Linear:
        """Move a layer to the device, in the layout that `linear` and `embed` want."""

    @abstractmethod
    def page_shape(self, heads: AttentionConfig) -> tuple[int, ...]:
        """Return the shape of one layer's keys and values for one page."""

    @abstractmethod
    def state_shape(self, recurrence: Recurrence) -> tuple[int, ...]:
        """Return the shape of one layer's recurrent state for one sequence, which is float32."""

    @abstractmethod
    def run(self, forward: Callable[[ForwardBatch], None], batch: ForwardBatch) -> None:
        """Run `forward` on the batch, or replay a recording of it.

        For inputs of one shape, `forward` must call the same operations on the same buffers.
        A GPU may still be at work when this returns.
        """

    @abstractmethod
    def embed(self, ids: Tensor, table: Linear, out: Tensor, *, add: bool = False) -> None:
        """Look up rows of the table's weight, which is not quantized."""

    @abstractmethod
    def select(self, x: Tensor, rows: Tensor, out: Tensor) -> None:
        """Copy `x[rows]` to `out`."""

    @abstractmethod
    def norm(self, x: Tensor, norm: Norm, out: Tensor, *, add: bool = False) -> None:
        """Normalize each row. `out` may be `x`."""

    @abstractmethod
    def scale(self, x: Tensor, factor: float, out: Tensor, *, add: bool = False) -> None:
        """Write or add `x * factor` to `out`, which may be `x`."""

    @abstractmethod
    def gate(self, x: Tensor, gate: Tensor, activation: Activation, out: Tensor) -> None:
        """Write `x * activation(gate)` to `out`, which may be either. A gate of one column scales whole rows."""

    @abstractmethod
    def linear(self, x: Tensor, layer: Linear, out: Tensor, *, add: bool = False, blocks: Blocks | None = None) -> None:
        """Apply a layer. With `add`, the result is added to `out`, as a residual branch is."""

    @abstractmethod
    def linear_by_head(self, x: Tensor, layer: Linear, out: Tensor) -> None:
        """Cut the rows of `x` and `out` into a head for each member, and multiply each by its own float weight."""

    @abstractmethod
    def rotate_and_cache(
        self, qkv: Tensor, heads: AttentionConfig, rotary: Tensor | None, batch: ForwardBatch, cache: Tensor
    ) -> None:
        """Apply rotary embeddings (RoPE) to queries and keys in place, then write keys and values to their pages.

        `rotary` is `[tokens, 2, pairs]` in float32: cosines, then sines. It turns the end of each head, where the first
        numbers of all pairs come before the second. If `qkv` has only the queries, nothing is cached.
        """

    @abstractmethod
    def attend(self, qkv: Tensor, heads: AttentionConfig, batch: ForwardBatch, cache: Tensor, out: Tensor) -> None:
        """Attend from each token's queries to the cached positions of its sequence, up to its `last_visible`."""

    @abstractmethod
    def convolve(self, x: Tensor, convolution: Convolution, batch: ForwardBatch, states: Tensor, out: Tensor) -> None:
        """Convolve each sequence's rows. `states` is `[slots, taps - 1, channels]`, and is used as in `scan`."""

    @abstractmethod
    def scan(self, x: ScanInputs, recurrence: Recurrence, batch: ForwardBatch, states: Tensor, out: Tensor) -> None:
        """Run a recurrence over each sequence, from the slot in `state_reads`, saving to those in `state_writes`."""

    @abstractmethod
    def route(self, logits: Tensor, routing: Routing, experts: Tensor, weights: Tensor) -> None:
        """Choose each token's experts (int32) and their weights (float32). Both are `[tokens, top_k]`."""

    @abstractmethod
    def dispatch(self, x: Tensor, experts: Tensor, local_experts: range, out: ExpertRows) -> None:
        """Copy each token to a row for each of its experts that this shard has, sorted by expert."""

    @abstractmethod
    def combine(self, rows: Tensor, row_indices: Tensor, weights: Tensor | None, out: Tensor) -> None:
        """Sum each token's rows, by their weights if there are any."""
