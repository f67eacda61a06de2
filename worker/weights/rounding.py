"""Round-to-nearest (RTN) quantization of float weights, on grids that may be fitted to the size of their inputs."""

import math
from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn.functional import pad

from worker.weights.quantized import Quantized

SMALLEST_SCALE = 2.0**-24  # float16's
SAMPLE_ROWS = 1024
CHUNK_WEIGHTS = 2**18  # rounded at a time, so that the temporaries stay in the cache
CLIPPED_STEPS = (0.0, 0.6), (0.6, 0.0), (0.6, 0.6)  # by which a grid may stop short of a group's low and high ends
BALANCING_ROUNDS = 4
MAX_COLUMN_SCALE = 64.0  # or its inverse, so that groups' scales and scaled inputs stay within float16's range


class Scheme(NamedTuple):
    bits: int
    group_size: int
    scales_columns: bool = True  # after which the matrix cannot be stacked with another
    searches: bool = False  # for the columns' and groups' scales with the least error, which pays with coarse steps


SCHEMES = {"int8": Scheme(8, 128), "int4": Scheme(4, 64, searches=True)}


class _Fit(NamedTuple):
    """A grid for each group. Its error is the variance of the group's weights, less the part that it explains."""

    scale: Tensor
    zero: Tensor
    explained_variance: Tensor


def quantize(weight: Tensor, scheme: Scheme, importance: Tensor | None = None) -> Quantized:
    """Round each weight to the nearest of its group's evenly spaced values.

    `importance` is each input's mean square, in any unit, and positive. Only a scheme that searches uses it.
    """
    num_outputs, num_inputs = weight.shape
    num_groups = math.ceil(num_inputs / scheme.group_size)
    max_code = 2**scheme.bits - 1
    codes = weight.new_empty(weight.shape, dtype=torch.uint8)
    scales, zeros = weight.new_empty(2, num_outputs, num_groups, dtype=torch.float16)
    column_scales, error_shares = _weigh_columns(weight, scheme, importance)

    chunk_rows = max(1, CHUNK_WEIGHTS // num_inputs) if weight.is_cpu else SAMPLE_ROWS
    for first_row in range(0, num_outputs, chunk_rows):
        rows = slice(first_row, first_row + chunk_rows)
        floats = weight[rows].float() if column_scales is None else weight[rows] / column_scales
        groups = _pad_into_groups(floats, scheme.group_size)
        if error_shares is None:
            scale, zero = _fit_min_max(groups, max_code)
        else:
            scale, zero = _search_grids(groups, error_shares, max_code)
        codes[rows] = _round(groups, scale, zero, max_code).flatten(1)[:, :num_inputs]
        scales[rows] = scale[..., 0]
        zeros[rows] = zero[..., 0]
    return Quantized(codes, scales, zeros, scheme.bits, scheme.group_size, column_scales=column_scales)


def as_stored(values: Tensor) -> Tensor:
    """Round scales or zeros to float16, in which they will be stored, and keep them as float32."""
    return values.half().float()


def _weigh_columns(weight: Tensor, scheme: Scheme, importance: Tensor | None) -> tuple[Tensor | None, Tensor | None]:
    """Return the column scales, and how much each scaled column's error counts in its group, if the scheme has them."""
    if not scheme.scales_columns:
        return None, None
    squares = _sample_squares(weight)
    if not scheme.searches:
        return _column_sizes(squares), None
    if importance is None:
        importance = _column_sizes(squares) ** -2  # so that all columns add alike to the outputs
    importance = importance.to(weight.device)
    scales = _balanced_column_scales(squares, importance, scheme.group_size)
    return scales, _shares(_pad_into_groups(importance * scales.square(), scheme.group_size))


def _sample_squares(weight: Tensor) -> Tensor:
    """Square the weights of some evenly spaced rows, relative to each row's mean square."""
    stride = math.ceil(len(weight) / SAMPLE_ROWS)
    squares = weight[::stride].float().square()
    return (squares / squares.mean(dim=1, keepdim=True)).nan_to_num(1.0)


def _column_sizes(squares: Tensor) -> Tensor:
    """Estimate each column's size, relative to its rows.

    Some columns are large in every row. Divided by their size, they no longer coarsen their neighbours' steps.
    """
    return squares.mean(dim=0).sqrt().clamp(min=0.05)


def _balanced_column_scales(squares: Tensor, importance: Tensor, group_size: int) -> Tensor:
    """Choose column scales that give finer steps to the columns with large inputs, as AWQ does.

    A smaller scale cuts a column's own error, but widens its group's range. The total error is least when each column
    has the same share of its group's error as of its range. The range is taken as the 8-norm, a smooth maximum.
    """
    num_inputs = len(importance)
    scales = (_column_sizes(squares) / importance.sqrt()).sqrt()
    scales /= scales.median()
    for _ in range(BALANCING_ROUNDS):
        scales = scales.clamp(1 / MAX_COLUMN_SCALE, MAX_COLUMN_SCALE)
        eighth_powers = _pad_into_groups((squares / scales.square()).square_().square_(), group_size)
        totals = eighth_powers.sum(dim=2, keepdim=True).clamp_(min=torch.finfo(torch.float32).tiny)
        squared_ranges = totals.sqrt().sqrt()
        range_shares = _shares((eighth_powers / totals).mul_(squared_ranges).sum(dim=0))
        error_shares = _shares(_pad_into_groups(importance * scales.square(), group_size))
        imbalance = (range_shares / error_shares).flatten()[:num_inputs].nan_to_num(1.0)
        scales = scales * imbalance.pow(0.1)  # it falls with the scale's tenth power
    return scales.clamp(1 / MAX_COLUMN_SCALE, MAX_COLUMN_SCALE).bfloat16().float()  # as a GPU will hold them


def _shares(groups: Tensor) -> Tensor:
    return groups / groups.sum(dim=-1, keepdim=True)


def _pad_into_groups(values: Tensor, group_size: int) -> Tensor:
    """Split the last dimension into groups. A short last group is filled with zeros, which every range includes."""
    if num_missing := -values.shape[-1] % group_size:
        values = pad(values, (0, num_missing))
    return torch.unflatten(values, -1, (-1, group_size))


def _fit_min_max(groups: Tensor, max_code: int) -> tuple[Tensor, Tensor]:
    """Find the scale and zero that span each group. The range includes 0, so the zero is at most `max_code`."""
    low = groups.amin(dim=2, keepdim=True).clamp_(max=0)
    high = groups.amax(dim=2, keepdim=True).clamp_(min=0)
    scale = as_stored((high - low) / max_code + SMALLEST_SCALE)
    zero = as_stored(-low / scale)
    return scale, zero


def _search_grids(groups: Tensor, importance: Tensor, max_code: int) -> tuple[Tensor, Tensor]:
    """Find each group's scale and zero with the least weighted error. A group's `importance` sums to 1.

    Each candidate clips the group's range in its own way, and is then refitted to the codes that it gives.
    """
    spanning_scale, spanning_zero = _fit_min_max(groups, max_code)
    min_scale = (spanning_scale / 2).clamp_(min=SMALLEST_SCALE)
    mean_weight = _sum_products(importance, groups)
    weighted_deviations = (groups - mean_weight).mul_(importance)

    def refit(scale: Tensor, zero: Tensor) -> _Fit:
        """Fit a line from codes to weights, by weighted least squares."""
        codes = _round(groups, scale, zero, max_code)
        mean_code = _sum_products(importance, codes)
        codes -= mean_code
        covariance = _sum_products(weighted_deviations, codes)
        variance = _sum_products(importance, codes.square_())
        slope = (covariance / variance).nan_to_num_()  # codes that are all alike have none
        scale = as_stored(slope.clamp_(min_scale, 2 * spanning_scale))
        zero = as_stored(mean_code - mean_weight / scale)
        return _Fit(scale, zero, explained_variance=scale * (2 * covariance - scale * variance))

    best = refit(spanning_scale, spanning_zero)
    for below, above in CLIPPED_STEPS:
        stretch = (max_code + below + above) / max_code
        fit = refit(spanning_scale / stretch, spanning_zero * stretch - below)
        is_better = fit.explained_variance > best.explained_variance
        best = _Fit(*(new.where(is_better, old) for new, old in zip(fit, best, strict=True)))
    best = refit(best.scale, best.zero)
    return best.scale, best.zero


def _sum_products(first: Tensor, second: Tensor) -> Tensor:
    """Take each group's dot product. A matrix product would be faster, but its last bits may depend on the threads."""
    return (first * second).sum(dim=-1, keepdim=True)


def _round(groups: Tensor, scale: Tensor, zero: Tensor, max_code: int) -> Tensor:
    return torch.addcdiv(zero, groups, scale).round_().clamp_(0, max_code)
