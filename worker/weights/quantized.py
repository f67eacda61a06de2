"""The one layout of integer weights."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace

import torch
from torch import Tensor

LEAST_GROUP = 16


@dataclass(frozen=True)
class Quantized:
    """A weight is `(code - zero) * scale`, with a zero and a scale for each group of a row's columns.

    A group's size is a multiple of 16, or that of the row. The last group may be short.
    """

    codes: Tensor  # [outputs, columns], uint8, each below `2**bits`
    scales: Tensor  # [outputs, groups]
    zeros: Tensor  # like `scales`; they need not be whole numbers
    bits: int
    group_size: int
    order: Tensor | None = None  # the input that each column multiplies, if that is not its own number
    column_scales: Tensor | None = None  # [columns], float32: one more factor. It is 0 for a column that only pads

    @classmethod
    def from_groups(cls, codes: Tensor, scales: Tensor, zeros: Tensor, bits: int, groups: Tensor) -> "Quantized":
        """`groups` has each input's. They may come in any order, and be of any sizes."""
        used, counts = groups.unique(return_counts=True)
        order, column_scales = groups.argsort(stable=True), None
        size = math.gcd(*counts[:-1].tolist()) or len(groups)
        if len(used) > 1 and size % LEAST_GROUP:  # as in a shard's part of a layer whose columns were sorted
            size, padded = LEAST_GROUP, counts + -counts % LEAST_GROUP
            places = torch.arange(len(groups)) + ((padded - counts).cumsum(0) - (padded - counts)).repeat_interleave(
                counts
            )
            column_scales = torch.zeros(int(padded.sum())).index_fill_(0, places, 1.0)
            order = order.new_zeros(len(column_scales)).index_copy_(0, places, order)
        firsts = groups[order[::size]]
        scales, zeros = scales[:, firsts], zeros[:, firsts].to(scales.dtype)
        if torch.equal(order, torch.arange(len(groups))):
            return cls(codes, scales, zeros, bits, size)
        return cls(codes[:, order], scales, zeros, bits, size, order, column_scales)

    @classmethod
    def stack(cls, parts: Sequence["Quantized"]) -> "Quantized | None":
        """None if they do not take their inputs alike."""
        first = parts[0]
        if not all(_same(part.order, first.order) and _same(part.column_scales, first.column_scales) for part in parts):
            return None
        width = first.codes.shape[1]
        size = math.gcd(*(part.group_size for part in parts if part.group_size < width)) or width
        grids = [(part, torch.arange(0, width, size) // part.group_size) for part in parts]
        return replace(
            first,
            codes=torch.cat([part.codes for part in parts]),
            scales=torch.cat([part.scales[:, groups] for part, groups in grids]),
            zeros=torch.cat([part.zeros[:, groups] for part, groups in grids]),
            bits=max(part.bits for part in parts),
            group_size=size,
        )

    @property
    def shape(self) -> tuple[int, int]:
        return len(self.codes), self.codes.shape[1] if self.order is None else int(self.order.max()) + 1

    def rows(self, indices: Tensor) -> "Quantized":
        return replace(self, codes=self.codes[indices], scales=self.scales[indices], zeros=self.zeros[indices])

    def columns(self, own: range) -> "Quantized":
        inputs = torch.arange(self.codes.shape[1]) if self.order is None else self.order
        if self.column_scales is not None:
            inputs = inputs.where(self.column_scales != 0, len(inputs))
        columns = inputs.argsort()[own.start : own.stop]
        part = self.from_groups(self.codes[:, columns], self.scales, self.zeros, self.bits, columns // self.group_size)
        return part if self.column_scales is None else part.scaled(self.column_scales[columns])

    def scaled(self, factors: Tensor) -> "Quantized":
        """With each input multiplied by its factor."""
        factors = factors if self.order is None else factors[self.order]
        return replace(self, column_scales=factors if self.column_scales is None else factors * self.column_scales)

    def dequantize(self) -> Tensor:
        groups = torch.arange(self.codes.shape[1], device=self.codes.device) // self.group_size
        weight = (self.codes - self.zeros.float()[:, groups]) * self.scales.float()[:, groups]
        if self.column_scales is not None:
            weight *= self.column_scales
        return weight if self.order is None else weight.new_zeros(self.shape).index_add_(1, self.order, weight)


def _same(a: Tensor | None, b: Tensor | None) -> bool:
    return a is b or (a is not None and b is not None and torch.equal(a, b))
