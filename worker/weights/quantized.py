"""The one layout of integer weights, and rounding into it."""

from dataclasses import dataclass
from typing import NamedTuple

import torch
from torch import Tensor

SMALLEST_SCALE = 2.0**-24  # float16's
CHUNK_WEIGHTS = 2**17  # rounded at a time, so that the temporaries stay in the cache


class Scheme(NamedTuple):
    bits: int
    group_size: int


SCHEMES = {"int8": Scheme(8, 128), "int4": Scheme(4, 32)}


@dataclass(frozen=True)
class Quantized:
    """A weight is `(code - zero) * scale`, with a zero and a scale for each group of a row's columns.

    A group's size is a multiple of 16, or that of the row. The last group may be short.
    """

    codes: Tensor  # [outputs, inputs], uint8, each below `2**bits`
    scales: Tensor  # [outputs, groups]
    zeros: Tensor  # like `scales`; they need not be whole numbers
    bits: int
    group_size: int
    order: Tensor | None = None  # the input that each column multiplies, if that is not its own number

    @property
    def shape(self) -> torch.Size:
        return self.codes.shape

    @property
    def nbytes(self) -> int:
        return self.codes.nbytes + self.scales.nbytes + self.zeros.nbytes

    def dequantize(self) -> Tensor:
        groups = torch.arange(self.codes.shape[1], device=self.codes.device) // self.group_size
        weight = (self.codes - self.zeros.float()[:, groups]) * self.scales.float()[:, groups]
        return weight if self.order is None else weight[:, self.order.argsort()]


def quantize(weight: Tensor, scheme: Scheme) -> Quantized:
    """Round to the nearest of evenly spaced values, which span each group."""
    num_outputs, num_inputs = weight.shape
    codes = torch.empty(weight.shape, dtype=torch.uint8)
    scales, zeros = torch.empty(2, num_outputs, -(-num_inputs // scheme.group_size), dtype=torch.float16)
    chunk_rows = max(1, CHUNK_WEIGHTS // num_inputs)
    for first in range(0, num_outputs, chunk_rows):
        rows = slice(first, first + chunk_rows)
        groups = _grouped(weight[rows], scheme.group_size)
        scale, zero = _fit(groups, top=2**scheme.bits - 1)
        rounded = torch.addcdiv(zero, groups, scale).round_().clamp_(0, 2**scheme.bits - 1)
        codes[rows], scales[rows], zeros[rows] = rounded.flatten(1)[:, :num_inputs], scale[..., 0], zero[..., 0]
    return Quantized(codes, scales, zeros, *scheme)


def _grouped(weight: Tensor, group_size: int) -> Tensor:
    """A short last group is filled up with its last weight, which leaves its range alone."""
    if missing := -weight.shape[1] % group_size:
        weight = torch.cat([weight, weight[:, -1:].expand(-1, missing)], dim=1)
    return weight.float().reshape(len(weight), -1, group_size)


def _fit(groups: Tensor, top: int) -> tuple[Tensor, Tensor]:
    """Scale and zero, already rounded as they will be stored. The range includes 0, so `zero` is at most `top`."""
    low, high = groups.amin(dim=2, keepdim=True).clamp_(max=0), groups.amax(dim=2, keepdim=True).clamp_(min=0)
    scale = ((high - low) / top + SMALLEST_SCALE).half().float()
    return scale, (-low / scale).half().float()
