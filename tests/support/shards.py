"""Shards as threads of the test's process, which start in no time. Their sums meet at a barrier."""

import threading
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from types import SimpleNamespace

import torch

from tests.support.bare import options_of, source_of
from worker.building.decoder import build_decoder
from worker.kernels.shard import Shard


@dataclass(frozen=True)
class ThreadShard(Shard):
    def _all(self, value):
        barrier, values = self.messages
        values[self.rank] = value
        barrier.wait()
        everyone = list(values)
        barrier.wait()
        return everyone

    def reduce(self, x):
        x.copy_(sum(self.gather(x)))

    def gather(self, x):
        return self._all(x.clone())

    def least(self, number):
        return min(self._all(number))


def in_shards(source, count, **options):
    """`source` may be a folder."""
    source = source if isinstance(source, tuple) else source_of(source)
    options = options_of(**{"device": torch.device("cpu"), "kernels": "cpu", "num_shard": count} | options)
    meeting, threads = (threading.Barrier(count, timeout=120), [None] * count), ThreadPoolExecutor(count)

    def on_each(work, items):
        def run(item):
            try:
                return work(item)
            except threading.BrokenBarrierError:  # the one that broke it tells why
                return None
            except Exception:
                meeting[0].abort()
                raise

        return list(threads.map(run, items))

    decoders = on_each(lambda rank: build_decoder(source, options, ThreadShard(rank, count, meeting)), range(count))
    return SimpleNamespace(
        **{name: getattr(decoders[0], name) for name in ("capacity", "vocab_size", "runs_ahead")},
        forward=lambda chunks: on_each(lambda decoder: decoder.forward(chunks), decoders)[0],
    )
