"""Turns an input's final states into its embedding or its scores."""

from collections.abc import Callable, Sequence

import torch
from torch import Tensor

from common.generation import PoolingMode

Layer = Callable[[Tensor], Tensor]


class Pooler:
    """Takes one input at a time, on the CPU, so that no result depends on its batch."""

    def __init__(self, modes: Sequence[PoolingMode], layers: Sequence[Layer]) -> None:
        self._modes = modes
        self._layers = layers
        self.needs_all_states = list(modes) != [PoolingMode.LAST]

    def __call__(self, states: Tensor, first_pooled: int) -> Tensor:
        """Pool `states` from position `first_pooled` on. Unless it needs all, they are only the last token's."""
        first_pooled = min(first_pooled, len(states) - 1)
        vector = torch.cat([_pool(mode, states[first_pooled:], first_pooled) for mode in self._modes])
        for layer in self._layers:
            vector = layer(vector)
        return vector


def _pool(mode: PoolingMode, states: Tensor, first_position: int) -> Tensor:
    match mode:
        case PoolingMode.CLS:
            return states[0]
        case PoolingMode.LAST:
            return states[-1]
        case PoolingMode.MAX:
            return states.amax(dim=0)
        case PoolingMode.MEAN:
            return states.mean(dim=0)
        case PoolingMode.MEAN_SQRT_LEN:
            return states.sum(dim=0).div(len(states) ** 0.5)
        case PoolingMode.WEIGHTED_MEAN:
            weights = torch.arange(len(states)) + first_position + 1
            return (states * weights[:, None]).sum(dim=0) / weights.sum()
