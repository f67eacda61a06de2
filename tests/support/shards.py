"""Shards as threads of the test's process, which start in no time. Their collectives meet at a barrier."""

import threading
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from types import SimpleNamespace

import torch

from tests.support.bare import options_of, source_of
from worker.kernels.shard import Shard
from worker.loading.decoder import build_decoder


@dataclass(frozen=True)
class ThreadShard(Shard):
    def _all_gather(self, value):
        barrier, values = self.messages
        values[self.rank] = value
        barrier.wait()
        gathered = list(values)
        barrier.wait()
        return gathered

    def all_reduce(self, x):
        x.copy_(sum(self.gather(x)))

    def gather(self, x):
        return self._all_gather(x.clone())

    def all_reduce_min(self, number):
        return min(self._all_gather(number))


def in_shards(source, count, **options):
    """Build a model in `count` shards. `source` may be a folder."""
    if not isinstance(source, tuple):
        source = source_of(source)
    options = options_of(**{"device": torch.device("cpu"), "kernels": "cpu", "num_shard": count} | options)
    barrier = threading.Barrier(count, timeout=120)
    values = [None] * count
    shards = [ThreadShard(rank, count, (barrier, values)) for rank in range(count)]
    threads = ThreadPoolExecutor(count)

    def on_each(work, items):
        def run(item):
            try:
                return work(item)
            except threading.BrokenBarrierError:  # the one that broke it tells why
                return None
            except Exception:
                barrier.abort()
                raise

        return list(threads.map(run, items))

    decoders = on_each(lambda shard: build_decoder(source, options, shard), shards)
    return SimpleNamespace(
        capacity=decoders[0].capacity,
        vocab_size=decoders[0].vocab_size,
        runs_ahead=decoders[0].runs_ahead,
        sampled_ids=decoders[0].sampled_ids,
        forward=lambda chunks: on_each(lambda decoder: decoder.forward(chunks), decoders)[0],
    )
