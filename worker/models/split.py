"""Which part of a model each shard has.

A branch's first layer is split by outputs and its last by inputs, so the shards meet once, to sum its result.
"""

import math
from dataclasses import dataclass, replace

from common.errors import StartupError
from worker.kernels.interface import Heads
from worker.kernels.shard import Shard
from worker.models.spec import Spec


def check_split(spec: Spec, num_shards: int) -> None:
    num_heads = spec.heads.num_query
    if num_heads % num_shards:
        possible = ", ".join(str(count) for count in range(1, num_heads + 1) if num_heads % count == 0)
        raise StartupError(
            f"{num_shards} shards cannot share the model's {num_heads} heads: use --num-shard {possible}"
        )


@dataclass(frozen=True)
class Split:
    spec: Spec
    shard: Shard

    @property
    def query_heads(self) -> range:
        return _share(self.spec.heads.num_query, self.shard.rank, self.shard.count)

    @property
    def kv_heads(self) -> list[int]:
        """One that serves the queries of several shards is on each. It is repeated if that makes the groups equal."""
        group = self.spec.heads.num_query // self.spec.heads.num_kv
        return [head // group for head in self.query_heads[:: math.gcd(group, len(self.query_heads))]]

    @property
    def heads(self) -> Heads:
        heads, own = self.spec.heads, self.query_heads
        slopes = None if heads.slopes is None else heads.slopes[own.start : own.stop]
        return replace(heads, num_query=len(own), num_kv=len(self.kv_heads), slopes=slopes)

    @property
    def qkv(self) -> list[list[range]]:
        """The outputs of the query, key and value projections."""
        size, own = self.spec.heads.size, self.query_heads
        keys = [range(head * size, (head + 1) * size) for head in self.kv_heads]
        if len(set(keys)) == len(keys):
            keys = [range(keys[0].start, keys[-1].stop)]
        return [[range(own.start * size, own.stop * size)], keys, keys]

    @property
    def mlp(self) -> range:
        return _share(self.spec.mlp_size, self.shard.rank, self.shard.count)

    @property
    def vocabularies(self) -> list[range]:
        """Every shard's."""
        return [_share(self.spec.vocab_size, rank, self.shard.count) for rank in range(self.shard.count)]

    @property
    def table_rows(self) -> int:
        """The same on every shard. The last row is zeros, and stands for the other shards' tokens."""
        count, size = self.shard.count, self.spec.vocab_size
        return size if count == 1 else (-(-size // count) // 8 + 1) * 8


def _share(size: int, rank: int, count: int) -> range:
    return range(size * rank // count, size * (rank + 1) // count)
