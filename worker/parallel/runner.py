"""Runs each step on all ranks: rank 0 broadcasts the step's chunks, and every rank runs its shard on them."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from typing import NamedTuple

import torch
from torch import Tensor, distributed

from common.errors import StartupError, first_line
from worker.kernels.batch import Chunk
from worker.models.cache import CacheKind
from worker.models.cache_pools import WORD, pools_of
from worker.models.decoder import Decoder
from worker.parallel.group import TensorParallelGroup
from worker.weights.lora import Adapter


class CacheCopy(NamedTuple):
    """A step in which every rank copies its share of some pages to rank 0, or gets it from there."""

    kind: CacheKind
    pages: Sequence[int]
    num_incoming_words: int = 0  # for each rank; 0 if the pages go to rank 0


class AdapterChange(NamedTuple):
    number: int
    adapter: Adapter | None


Step = Sequence[Chunk] | CacheCopy | AdapterChange
EMPTY_STEP: Step = ()  # tells the other ranks to stop


class TensorParallelRunner:
    """The `ModelRunner` of rank 0. `group` is None if another program has started the ranks."""

    def __init__(self, decoder: Decoder, group: TensorParallelGroup | None) -> None:
        self.kernels = decoder.kernels
        self.capacity = decoder.capacity
        self.vocab_size = decoder.vocab_size
        self.runs_ahead = decoder.runs_ahead
        self.sampled_ids = decoder.sampled_ids
        self.placement = decoder.placement
        self.progress = decoder.progress
        self.decoder = decoder
        self._group = group

    def forward(self, chunks: Sequence[Chunk]) -> Tensor:
        step = [chunk._replace(context=None) for chunk in chunks]
        with self.on_all_ranks(step):
            return self.decoder.forward(step)

    def set_adapter(self, number: int, adapter: Adapter | None) -> None:
        with self.on_all_ranks(AdapterChange(number, adapter)):
            self.decoder.set_adapter(number, adapter)

    @contextmanager
    def on_all_ranks(self, step: Step) -> Iterator[None]:
        """Have the other ranks run a step, while the block does this rank's part of it."""
        try:
            self.kernels.shard.broadcast(step)
            yield
        except RuntimeError as error:
            if self._group:
                self._group.wait_for_failure_report()
            # Not even a lack of memory can be retried, since the other ranks are left in the middle of the step.
            raise RuntimeError(f"the shards' step failed: {first_line(error)}") from error


class ShardedPools:
    """The `CachePools` of all ranks, whose pages are of one size. A copy has each rank's share in turn."""

    def __init__(self, runner: TensorParallelRunner) -> None:
        self._runner = runner
        self._shard = runner.kernels.shard
        self._local = pools_of(runner.decoder)
        self.device = self._local.device
        self.layout = self._local.layout * self._shard.count

    def page_words(self, kind: CacheKind) -> int:
        return self._local.page_words(kind) * self._shard.count

    def gather(self, kind: CacheKind, pages: Sequence[int]) -> Tensor:
        with self._runner.on_all_ranks(CacheCopy(kind, pages)):
            return torch.cat(self._shard.gather(self._local.gather(kind, pages)))

    def scatter(self, kind: CacheKind, pages: Sequence[int], words: Tensor) -> None:
        shares = list(words.chunk(self._shard.count))
        own_share = torch.empty_like(shares[0])
        with self._runner.on_all_ranks(CacheCopy(kind, pages, len(own_share))):
            distributed.scatter(own_share, shares)
            self._local.scatter(kind, pages, own_share)


def run_broadcast_steps(decoder: Decoder) -> None:
    """Run the steps that rank 0 broadcasts, until it sends an empty one. This is the loop of every other rank."""
    shard = decoder.kernels.shard
    pools = pools_of(decoder)
    while step := shard.broadcast(EMPTY_STEP):
        if isinstance(step, AdapterChange):
            with suppress(StartupError):  # rank 0 reports it
                decoder.set_adapter(*step)
        elif not isinstance(step, CacheCopy):
            decoder.forward(step)
        elif step.num_incoming_words:
            own_share = torch.empty(step.num_incoming_words, dtype=WORD, device=pools.device)
            distributed.scatter(own_share)
            pools.scatter(step.kind, step.pages, own_share)
        else:
            shard.gather(pools.gather(step.kind, step.pages))
