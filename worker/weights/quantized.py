"""The one layout of integer weights: group-wise affine quantization, into which every integer format is read."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace

import torch
from torch import Tensor

MIN_GROUP_SIZE = 16


@dataclass(frozen=True)
class Quantized:
    """A weight is `(code - zero) * scale`, with a zero and a scale for each group of a row's columns.

    A group's size is a multiple of 16, or that of the row. The last group may be short.
    With a table, a code first becomes the value that it stands for, and the zeros are 0.
    """

    codes: Tensor  # [outputs, columns], uint8, each below `2**bits`
    scales: Tensor  # [outputs, groups]
    zeros: Tensor  # like `scales`; they need not be whole numbers
    bits: int
    group_size: int
    order: Tensor | None = None  # the input that each column multiplies, if that is not its own number
    column_scales: Tensor | None = None  # [columns], float32: one more factor. It is 0 for a column that only pads
    table: Tensor | None = None  # [16], float32: the values of 4-bit codes whose steps are uneven

    @classmethod
    def from_groups(cls, codes: Tensor, scales: Tensor, zeros: Tensor, bits: int, groups: Tensor) -> "Quantized":
        """Build the layout from the group of each input, which GPTQ calls `g_idx`.

        The groups may come in any order and be of any sizes: the columns are sorted by group, and padded if need be.
        """
        _, counts = groups.unique(return_counts=True)
        order = groups.argsort(stable=True)
        group_size = math.gcd(*counts[:-1].tolist()) or len(groups)  # the last group may be short
        column_scales = None
        if len(counts) > 1 and group_size % MIN_GROUP_SIZE:  # as in a shard's part of an act-order layer
            group_size = MIN_GROUP_SIZE
            order, column_scales = _pad_groups(order, counts)

        stored_groups = groups[order[::group_size]]
        scales = scales[:, stored_groups]
        zeros = zeros[:, stored_groups].to(scales.dtype)
        if torch.equal(order, torch.arange(len(groups))):
            return cls(codes, scales, zeros, bits, group_size)
        return cls(codes[:, order], scales, zeros, bits, group_size, order, column_scales)

    @classmethod
    def stack(cls, parts: Sequence["Quantized"]) -> "Quantized | None":
        """Join the parts' rows, or return None if they order or scale their inputs differently, or differ in tables."""
        first = parts[0]
        if not all(first._takes_inputs_like(part) and _are_equal(first.table, part.table) for part in parts):
            return None
        num_columns = first.codes.shape[1]
        group_sizes = [part.group_size for part in parts if part.group_size < num_columns]
        group_size = math.gcd(*group_sizes) or num_columns

        group_starts = torch.arange(0, num_columns, group_size)
        return replace(
            first,
            codes=torch.cat([part.codes for part in parts]),
            scales=torch.cat([part.scales[:, group_starts // part.group_size] for part in parts]),
            zeros=torch.cat([part.zeros[:, group_starts // part.group_size] for part in parts]),
            bits=max(part.bits for part in parts),
            group_size=group_size,
        )

    @property
    def shape(self) -> tuple[int, int]:
        """The numbers of outputs and inputs. With padding, there are more columns than inputs."""
        if self.order is None:
            return len(self.codes), self.codes.shape[1]
        return len(self.codes), int(self.order.max()) + 1

    def rows(self, indices: Tensor) -> "Quantized":
        return replace(self, codes=self.codes[indices], scales=self.scales[indices], zeros=self.zeros[indices])

    def columns(self, inputs: range) -> "Quantized":
        """Keep only the columns that multiply these inputs."""
        column_inputs = torch.arange(self.codes.shape[1]) if self.order is None else self.order
        if self.column_scales is not None:
            is_real = self.column_scales != 0
            column_inputs = column_inputs.where(is_real, len(column_inputs))  # so that padding sorts last
        columns = column_inputs.argsort()[inputs.start : inputs.stop]
        part = self.from_groups(self.codes[:, columns], self.scales, self.zeros, self.bits, columns // self.group_size)
        part = replace(part, table=self.table)
        if self.column_scales is None:
            return part
        return part.scaled(self.column_scales[columns])

    def scaled(self, factors: Tensor) -> "Quantized":
        """Return the matrix that first multiplies each input by its factor."""
        if self.order is not None:
            factors = factors[self.order]
        if self.column_scales is not None:
            factors = factors * self.column_scales
        return replace(self, column_scales=factors)

    def dequantize(self) -> Tensor:
        groups = torch.arange(self.codes.shape[1], device=self.codes.device) // self.group_size
        values = self.codes if self.table is None else self.table[self.codes.int()]
        weight = (values - self.zeros.float()[:, groups]) * self.scales.float()[:, groups]
        if self.column_scales is not None:
            weight *= self.column_scales
        if self.order is None:
            return weight
        return weight.new_zeros(self.shape).index_add_(1, self.order, weight)

    def _takes_inputs_like(self, other: "Quantized") -> bool:
        return _are_equal(self.order, other.order) and _are_equal(self.column_scales, other.column_scales)


def to_unsigned(codes: Tensor) -> Tensor:
    """Add 128 to signed 8-bit codes."""
    return codes.view(torch.uint8) ^ 128


def _pad_groups(order: Tensor, counts: Tensor) -> tuple[Tensor, Tensor]:
    """Pad each group of sorted columns to a multiple of MIN_GROUP_SIZE. Return the new order and the column scales."""
    padding = -counts % MIN_GROUP_SIZE
    padding_before = padding.cumsum(0) - padding
    real_columns = torch.arange(len(order)) + padding_before.repeat_interleave(counts)
    num_columns = int((counts + padding).sum())
    padded_order = order.new_zeros(num_columns).index_copy_(0, real_columns, order)
    column_scales = torch.zeros(num_columns).index_fill_(0, real_columns, 1.0)
    return padded_order, column_scales


def _are_equal(first: Tensor | None, second: Tensor | None) -> bool:
    if first is second:
        return True
    if first is None or second is None:
        return False
    return torch.equal(first, second)
