"""One of the processes that share a model, and what they say to each other."""

from dataclasses import dataclass
from typing import Any, TypeVar

import torch
from torch import Tensor, distributed

T = TypeVar("T")


@dataclass(frozen=True)
class Shard:
    """Tensors go through the default process group, and Python's objects through `messages`."""

    rank: int = 0
    count: int = 1
    messages: Any = None

    def reduce(self, x: Tensor) -> None:
        """Make it the sum of all shards'."""
        if self.count > 1 and x.numel():
            distributed.all_reduce(x)

    def gather(self, x: Tensor) -> list[Tensor]:
        """Every shard's, on the first. The others get nothing of use."""
        parts = [torch.empty_like(x) if self.rank == 0 else x for _ in range(self.count)]
        if x.numel():
            distributed.gather(x, parts if self.rank == 0 else None)
        return parts

    def broadcast(self, message: T) -> T:
        """The first shard's."""
        box = [message]
        distributed.broadcast_object_list(box, src=0, group=self.messages)
        return box[0]

    def least(self, number: int) -> int:
        smallest = torch.tensor(number)
        if self.count > 1:
            distributed.all_reduce(smallest, distributed.ReduceOp.MIN, self.messages)
        return int(smallest)


WHOLE = Shard()
