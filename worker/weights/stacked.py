"""Experts that a checkpoint stores together, in one tensor with a further dimension."""

import torch
from torch import Tensor

from worker.weights.reader import Weights, check_shape

# How the tensors of a plain layer end, and how those of a stack do.
ENDINGS = {
    ".weight": "",
    ".bias": "_bias",
    ".weight_scale": "_scale",
    ".weight_scale_inv": "_scale_inv",
    ".weight_blocks": "_blocks",
    ".weight_scales": "_scales",
}
TRANSPOSABLE = ".weight", ".weight_scale", ".weight_scale_inv"


def has_stack(weights: Weights, stack: str) -> bool:
    return any(stack + ending in weights for ending in ENDINGS.values())


class StackedExpert(Weights):
    """Shows one expert of a stack as a plain layer of the stack's name, so that any format can read it."""

    def __init__(self, weights: Weights, stack: str, expert: int, num_experts: int, transposed: bool) -> None:
        super().__init__(files=[])
        self.format = weights.format
        self._weights = weights
        self._stored_names = {stack + plain: stack + stacked for plain, stacked in ENDINGS.items()}
        self._expert = expert
        self._num_experts = num_experts
        self._transposed = transposed

    def __contains__(self, name: str) -> bool:
        return name in self._stored_names and self._stored_names[name] in self._weights

    def float_dtype(self, name: str) -> torch.dtype | None:
        return self._weights.float_dtype(self._stored_names[name])

    def read_any(self, name: str) -> Tensor:
        stored_name = self._stored_names[name]
        stack = self._weights.read_any(stored_name)
        check_shape(stored_name, stack.shape, (self._num_experts, *stack.shape[1:]))
        tensor = stack[self._expert]
        if name.endswith(".weight_scale") and 1 in tensor.shape:  # one for each output, as a row or as a column
            return tensor.reshape(-1, 1)
        return tensor.T if self._transposed and name.endswith(TRANSPOSABLE) else tensor
