"""Megatron-style tensor parallelism: which part of a model each shard has.

A branch's first projection is column-parallel (split by outputs) and its last is row-parallel (split by inputs), so
each branch needs one all-reduce. The embedding and the head are split by vocabulary.
"""

import math
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace

import torch
from torch import Tensor

from common.errors import StartupError
from worker.kernels.batch import Chunk
from worker.kernels.operands import AttentionConfig, Norm
from worker.kernels.shard import Shard
from worker.models.spec.model import ModelSpec

VOCAB_ALIGNMENT = 8


def check_split(spec: ModelSpec, num_shards: int) -> None:
    """Refuse a number of shards that does not divide every layer's heads."""
    head_counts = {mixer.num_heads for mixer in spec.mixers if mixer}
    common = math.gcd(*head_counts)
    if common % num_shards:
        num_heads = min(count for count in head_counts if count % num_shards)
        possible = ", ".join(str(count) for count in range(1, common + 1) if common % count == 0)
        raise StartupError(
            f"{num_shards} shards cannot share the model's {num_heads} heads: use --num-shard {possible}"
        )


def partition(size: int, shard: Shard) -> range:
    """Return a shard's one of the nearly equal parts of `range(size)`."""
    return range(size * shard.rank // shard.count, size * (shard.rank + 1) // shard.count)


def rows_of_heads(heads: Iterable[int], size: int, dimensions: Tensor | None = None) -> Tensor:
    """List the rows that some heads have in a projection. `dimensions` picks from each head, or reorders it."""
    if dimensions is None:
        dimensions = torch.arange(size)
    return torch.cat([head * size + dimensions for head in heads])


@dataclass(frozen=True)
class HeadSplit:
    """One shard's heads, and the KV heads that groups of them share."""

    num_heads: int
    num_kv_heads: int
    shard: Shard

    @property
    def heads(self) -> range:
        return partition(self.num_heads, self.shard)

    @property
    def kv_heads(self) -> list[int]:
        """The KV heads that this shard's heads read.

        A KV head that serves several shards is replicated on each. It is also repeated within a shard, if its KV heads
        would otherwise serve unequal numbers of query heads.
        """
        group_size = self.num_heads // self.num_kv_heads
        local_group_size = math.gcd(group_size, len(self.heads))
        return [head // group_size for head in self.heads[::local_group_size]]


def local_attention(heads: AttentionConfig, shard: Shard) -> AttentionConfig:
    """Return the attention of a shard's heads alone."""
    split = HeadSplit(heads.num_query_heads, heads.num_kv_heads, shard)
    slopes = None if heads.slopes is None else heads.slopes[split.heads.start : split.heads.stop]
    return replace(heads, num_query_heads=len(split.heads), num_kv_heads=len(split.kv_heads), slopes=slopes)


class ShardedNorm:
    """An RMSNorm of groups whose columns lie on several shards."""

    def __init__(self, norm: Norm, columns: Tensor, width: int, num_groups: int, num_copies: int = 1) -> None:
        """`columns` are this shard's of the whole `width`. All shards together have each of them `num_copies` times."""
        group_width = width // num_groups
        self._norm = norm
        self._groups = (columns // group_width).to(norm.weight.device)
        is_in_group = self._groups == torch.arange(num_groups, device=norm.weight.device)[:, None]
        self._mean_weights = is_in_group / (group_width * num_copies)

    def apply(self, x: Tensor, shard: Shard) -> None:
        """Normalize in place."""
        mean_squares = (x.float().square()[:, None] * self._mean_weights).sum(dim=2)
        shard.all_reduce(mean_squares)
        x.copy_(x * (mean_squares + self._norm.eps).rsqrt()[:, self._groups] * self._norm.weight)


@dataclass(frozen=True)
class VocabSplit:
    """One shard's part of the vocabulary."""

    vocab_size: int
    shard: Shard

    @property
    def ids(self) -> range:
        """The token ids that this shard's embedding and head have."""
        return partition(self.vocab_size, self.shard)

    @property
    def padded_size(self) -> int:
        """The rows of a shard's embedding and head, which are as many on every shard.

        With several shards there is always padding: the last row is zeros, and stands for the other shards' tokens.
        """
        if self.shard.count == 1:
            return self.vocab_size
        largest_part = math.ceil(self.vocab_size / self.shard.count)
        return (largest_part // VOCAB_ALIGNMENT + 1) * VOCAB_ALIGNMENT

    def with_local_token_ids(self, chunks: Sequence[Chunk]) -> list[Chunk]:
        """Replace each token id with its row in this shard's embedding."""
        ids = self.ids
        zero_row = self.padded_size - 1
        local_chunks = []
        for chunk in chunks:
            rows = [id_ - ids.start if id_ in ids else zero_row for id_ in chunk.tokens]
            local_chunks.append(chunk._replace(tokens=rows))
        return local_chunks

    def share_as_local_ids(self, ids: Tensor) -> Tensor:
        """Take token ids that rank 0 has on its device, and return their rows in this shard's embedding."""
        ids = ids.clone() if self.shard.rank == 0 else torch.zeros_like(ids)
        self.shard.all_reduce(ids)
        is_here = (ids >= self.ids.start) & (ids < self.ids.stop)
        return torch.where(is_here, ids - self.ids.start, self.padded_size - 1)

    def gather_logits(self, logits: Tensor) -> Tensor:
        """Put every shard's logits side by side, without their padding. Only rank 0 gets a result that is of use."""
        parts = []
        for rank, padded in enumerate(self.shard.gather(logits)):
            ids = partition(self.vocab_size, Shard(rank, self.shard.count))
            parts.append(padded[:, : len(ids)])
        return torch.cat(parts, dim=1)
