"""Rounds float weights into the layout of integer ones."""

from typing import NamedTuple

import torch
from torch import Tensor
from torch.linalg import vecdot

from worker.weights.quantized import Quantized

SMALLEST_SCALE = 2.0**-24  # float16's
SAMPLE_ROWS = 1024
CHUNK_WEIGHTS = 2**18  # rounded at a time, so that the temporaries stay in the cache


class Scheme(NamedTuple):
    bits: int
    group_size: int
    refits: bool = False  # worth its time only where the steps are coarse
    balances: bool = True  # scales the columns, after which it cannot be stacked with another


SCHEMES = {"int8": Scheme(8, 128), "int4": Scheme(4, 64, refits=True)}


def quantize(weight: Tensor, scheme: Scheme) -> Quantized:
    """Round to the nearest of evenly spaced values in each group. It needs no calibration text."""
    (num_outputs, num_inputs), top = weight.shape, 2**scheme.bits - 1
    codes = weight.new_empty(weight.shape, dtype=torch.uint8)
    scales, zeros = weight.new_empty(2, num_outputs, -(-num_inputs // scheme.group_size), dtype=torch.float16)
    column_scales = _column_sizes(weight) if scheme.balances else None
    chunk_rows = max(1, CHUNK_WEIGHTS // num_inputs) if weight.is_cpu else SAMPLE_ROWS
    for first in range(0, num_outputs, chunk_rows):
        rows = slice(first, first + chunk_rows)
        groups = _grouped(
            weight[rows].float() if column_scales is None else weight[rows] / column_scales, scheme.group_size
        )
        scale, zero = _span(groups, top)
        if scheme.refits:
            scale, zero = _refit(groups, _round(groups, scale, zero, top), scale, zero)
        codes[rows] = _round(groups, scale, zero, top).flatten(1)[:, :num_inputs]
        scales[rows], zeros[rows] = scale[..., 0], zero[..., 0]
    return Quantized(codes, scales, zeros, scheme.bits, scheme.group_size, column_scales=column_scales)


def _column_sizes(weight: Tensor) -> Tensor:
    """Some columns are large in every row. Divided by their size, they no longer coarsen their neighbours' steps."""
    squares = weight[:: -(-len(weight) // SAMPLE_ROWS)].float().square()
    shares = (squares / squares.mean(dim=1, keepdim=True)).nan_to_num(1.0)
    return shares.mean(dim=0).sqrt().clamp(min=0.05)


def _grouped(weight: Tensor, group_size: int) -> Tensor:
    """A short last group is filled up with its last weight, which leaves its range alone."""
    if missing := -weight.shape[1] % group_size:
        weight = torch.cat([weight, weight[:, -1:].expand(-1, missing)], dim=1)
    return weight.reshape(len(weight), -1, group_size)


def _span(groups: Tensor, top: int) -> tuple[Tensor, Tensor]:
    """Scale and zero, already rounded as they will be stored. The range includes 0, so `zero` is at most `top`."""
    low, high = groups.amin(dim=2, keepdim=True).clamp_(max=0), groups.amax(dim=2, keepdim=True).clamp_(min=0)
    scale = ((high - low) / top + SMALLEST_SCALE).half().float()
    return scale, (-low / scale).half().float()


def _refit(groups: Tensor, codes: Tensor, scale: Tensor, zero: Tensor) -> tuple[Tensor, Tensor]:
    """The line through codes and weights with the least error. Where the codes are all alike, the old one."""
    # Large weights matter more than their share of the squared error.
    shares = (groups / scale).square_()
    shares += shares.mean(dim=2, keepdim=True)
    total = shares.sum(dim=2, keepdim=True)
    mean_code, mean_weight = (vecdot(shares, values)[..., None] / total for values in (codes, groups))
    spread = codes - mean_code
    shares *= spread
    slope = (vecdot(shares, groups) / vecdot(shares, spread))[..., None].half().float()
    crossing = (mean_code - mean_weight / slope).half().float()
    is_sound = (slope > scale / 2) & slope.isfinite()
    return slope.where(is_sound, scale), crossing.where(is_sound, zero)


def _round(groups: Tensor, scale: Tensor, zero: Tensor, top: int) -> Tensor:
    return torch.addcdiv(zero, groups, scale).round_().clamp_(0, top)
