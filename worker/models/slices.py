"""Maps the decoder's projections to the rows and columns of a checkpoint's tensors.

Fused, grouped and interleaved checkpoints are all put in one order at load, so the forward pass knows only that order.
"""

from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from worker.weights.matrices import TensorSlice


class StackMember(NamedTuple):
    """An expert's place in a tensor that holds all of a layer's experts."""

    expert: int
    num_experts: int
    is_transposed: bool


class WeightSlice(NamedTuple):
    """A slice of a stored weight. Each of the decoder's projections is one or more of these, stacked by rows."""

    name: str
    num_outputs: int  # of the whole stored weight, as `num_inputs` is
    num_inputs: int
    part: TensorSlice
    member: StackMember | None = None

    @property
    def is_row_parallel(self) -> bool:
        return self.part.dim == 1

    @property
    def shape(self) -> tuple[int, int]:
        """The outputs and inputs of the slice."""
        count = len(self.part.indices)
        return (self.num_outputs, count) if self.is_row_parallel else (count, self.num_inputs)


def replicated(name: str, num_outputs: int, num_inputs: int) -> list[WeightSlice]:
    """Take all of a projection."""
    return [WeightSlice(name, num_outputs, num_inputs, TensorSlice(torch.arange(num_outputs)))]


def row_parallel(name: str, num_outputs: int, num_inputs: int, columns: Tensor) -> list[WeightSlice]:
    """Slice a projection by its inputs."""
    return [WeightSlice(name, num_outputs, num_inputs, TensorSlice(columns, dim=1))]


def column_parallel(
    names: Sequence[str], widths: Sequence[int], num_inputs: int, rows: Sequence[Tensor], num_groups: int = 1
) -> list[WeightSlice]:
    """Slice projections by their outputs. `widths` and `rows` have an entry for each projection.

    If there are fewer names than projections, the last name is a fused weight that holds all the remaining ones.
    It may be stored in groups, of which each has an equal part of every projection.
    """
    last = len(names) - 1
    stored_widths = [*widths[:last], sum(widths[last:])]
    stored_rows = [*rows[:last], fused_rows(widths[last:], rows[last:], num_groups)]
    return [
        WeightSlice(name, width, num_inputs, TensorSlice(indices))
        for name, width, indices in zip(names, stored_widths, stored_rows, strict=True)
    ]


def fused_rows(widths: Sequence[int], rows: Sequence[Tensor], num_groups: int = 1) -> Tensor:
    """Find some rows of each of several projections, in the weight that fuses them."""
    by_group = torch.arange(sum(widths)).view(num_groups, -1)
    by_projection = by_group.split([width // num_groups for width in widths], dim=1)
    return torch.cat([stored.flatten()[wanted] for stored, wanted in zip(by_projection, rows, strict=True)])
