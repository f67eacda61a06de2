"""Lays integer weights out for `integer.py`."""

import math
from collections.abc import Callable
from dataclasses import dataclass, replace

import torch
from torch import Tensor
from torch.nn.functional import pad

from worker.kernels.cpu.encodings import TABLE, Encoding
from worker.kernels.cpu.linear import to_panels
from worker.kernels.cpu.llvm import LANES
from worker.kernels.operands import Linear
from worker.weights.quantized import Quantized

TABLE_MAX = 2040  # which keeps a group within `MAX_WEIGHT_NORM`, and MXFP4's values, in twelfths of the largest, exact


@dataclass(frozen=True)
class PackedWeight:
    """A weight in panels of 16 outputs."""

    encoding: Encoding
    codes: Tensor  # [members, panels, parts, words, 16], int32
    scales: Tensor  # [members, panels, parts, groups, 16]. With zeros, they follow each group's scales
    group_size: int
    column_scales: Tensor
    table: Tensor | None = None  # the low bytes of what 4-bit codes stand for, and then the high bytes
    order: Tensor | None = None  # the input that each column takes, if they are permuted

    @property
    def num_groups(self) -> int:
        return math.ceil(len(self.column_scales) / self.group_size)

    @property
    def nbytes(self) -> int:
        return self.codes.nbytes + self.scales.nbytes

    def copied(self, copy: Callable[[Tensor], Tensor]) -> "PackedWeight":
        """Have `copy` put each large tensor into the memory where it will stay, contiguously."""
        return replace(self, codes=copy(self.codes), scales=copy(self.scales))


def pack(weight: Quantized, layer: Linear, rounds_to_8_bits: bool) -> PackedWeight:
    """Pack a quantized weight. With `rounds_to_8_bits`, plain 4-bit codes take inputs of 8 bits, and not of 16."""
    num_columns = weight.codes.shape[1]
    column_scales = torch.ones(num_columns) if weight.column_scales is None else weight.column_scales
    input_bits = 8 if rounds_to_8_bits and weight.bits == 4 else 16
    encoding = Encoding(weight.bits, input_bits, has_zeros=True)
    table = None
    if weight.table is not None:
        encoding = TABLE
        step = weight.table.abs().max() / TABLE_MAX
        table = (weight.table / step).round().short().view(torch.uint8).view(-1, 2).T.contiguous()
        column_scales = column_scales * step

    group_size = encoding.max_group_size
    if weight.group_size < num_columns:
        group_size = math.gcd(weight.group_size, group_size)
    assert group_size % LANES == 0
    return PackedWeight(
        encoding=encoding,
        codes=to_panels(_pack_codes(weight.codes, encoding), layer),
        scales=to_panels(_scales_and_zeros(weight, encoding, group_size), layer),
        group_size=group_size,
        column_scales=column_scales,
        table=table,
        order=None if weight.order is None else weight.order.int(),
    )


def _pack_codes(codes: Tensor, encoding: Encoding) -> Tensor:
    """Return `[outputs, lines]`: each output's word in each line."""
    padded = pad(codes, (0, -codes.shape[1] % LANES))
    by_vector = padded.unflatten(1, (-1, encoding.line_vectors, encoding.word_inputs))
    dtype = torch.int16 if encoding.input_bits == 16 else torch.uint8
    integers: Tensor = by_vector[:, :, 0].to(dtype, copy=True)
    for index in range(1, encoding.line_vectors):
        integers |= by_vector[:, :, index].to(dtype) << (index * encoding.weight_bits)
    return integers.contiguous().view(torch.int32)[..., 0]


def _scales_and_zeros(weight: Quantized, encoding: Encoding, group_size: int) -> Tensor:
    """Give each group of `group_size` inputs the scale and zero of the weight's group that it lies in."""
    source_groups = torch.arange(0, weight.codes.shape[1], group_size) // weight.group_size
    if not encoding.has_zeros:
        return weight.scales[:, source_groups]
    both = torch.stack([weight.scales, weight.zeros.to(weight.scales.dtype)], dim=2)
    return both[:, source_groups].flatten(1)
