"""What layers keep of a sequence between steps."""

import math
from collections.abc import Iterable
from dataclasses import dataclass
from enum import Enum, auto
from typing import NamedTuple

import torch
from torch import Tensor

from worker.kernels.memory import reserve
from worker.models.interface import Capacity


class CacheKind(Enum):
    PAGES = auto()  # keys and values, or latents, of all positions
    WINDOW = auto()  # the same, of which only the last are needed
    STATE = auto()  # a recurrent state


@dataclass(frozen=True, eq=False)
class LayerCache:
    """Describes one page, or one state, of a layer. Layers that share keys and values have the same object."""

    kind: CacheKind
    shape: tuple[int, ...]
    dtype: torch.dtype

    @property
    def nbytes(self) -> int:
        return math.prod(self.shape) * self.dtype.itemsize

    def allocate(self, capacity: Capacity, device: torch.device) -> Tensor:
        """Allocate all pages or states. There is one more than sequences can have, for padding to write to."""
        if self.kind is CacheKind.STATE:
            count = capacity.num_states
        elif self.kind is CacheKind.WINDOW and capacity.num_window_pages:
            count = capacity.num_window_pages
        else:
            count = capacity.num_pages
        return reserve((count + 1, *self.shape), self.dtype, device)


class CacheCost(NamedTuple):
    """The bytes that one page or state takes, over all layers of its kind."""

    page: int
    window_page: int
    state: int

    @classmethod
    def of(cls, caches: Iterable[LayerCache]) -> "CacheCost":
        totals = dict.fromkeys(CacheKind, 0)
        for cache in caches:
            totals[cache.kind] += cache.nbytes
        return cls(totals[CacheKind.PAGES], totals[CacheKind.WINDOW], totals[CacheKind.STATE])
