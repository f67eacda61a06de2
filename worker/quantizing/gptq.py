"""GPTQ, by Frantar et al. (2022): round one column, and have the later ones make up for its error."""

from typing import NamedTuple

import torch
from torch import Tensor

from worker.weights.rounding import SMALLEST_SCALE

BLOCK = 128  # columns whose errors reach the rest of the matrix in one product
SHARES = 1.0, 0.97, 0.94, 0.91, 0.88, 0.84, 0.8  # of a group's range, that its codes may span


class Recipe(NamedTuple):
    bits: int = 4
    group_size: int = 128  # -1 for whole rows
    damping: float = 0.01  # added to the Hessian's diagonal, as a share of its mean
    sorts: bool = False  # rounds the columns with the largest inputs first, while most others can still make up
    symmetric: bool = False


class Rounded(NamedTuple):
    codes: Tensor  # [outputs, inputs]
    scales: Tensor  # [outputs, groups]
    zeros: Tensor
    groups: Tensor  # [inputs]


def round_matrix(weight: Tensor, hessian: Tensor, order: Tensor, recipe: Recipe) -> Rounded:
    """`hessian` is the sum of the inputs' outer products."""
    columns, spread = weight.float().T[order].contiguous(), _spread(hessian[order][:, order], recipe.damping)
    count, top, importance = len(columns), 2**recipe.bits - 1, hessian.diagonal()[order].sqrt()
    size = recipe.group_size if recipe.group_size > 0 else count
    codes, grids = torch.empty_like(columns), []
    for group in range(0, count, size):
        scale, zero = _grid(columns[group : group + size], importance[group : group + size], top, recipe.symmetric)
        grids.append((scale, zero))
        for start in range(group, min(group + size, count), BLOCK):
            stop = min(start + BLOCK, group + size, count)
            for at in range(start, stop):
                codes[at] = _codes(columns[at], scale, zero, top)
                columns[at] -= (codes[at] - zero) * scale  # it now holds its error
                columns[at + 1 : stop].addr_(spread[at, at + 1 : stop], columns[at], alpha=-1)
            columns[stop:].addmm_(spread[start:stop, stop:].T, columns[start:stop], alpha=-1)
    scales, zeros = (torch.stack(parts, dim=1) for parts in zip(*grids, strict=True))
    places = order.argsort()
    return Rounded(codes[places].T.to(torch.uint8), scales, zeros, places // size)


def _spread(hessian: Tensor, damping: float) -> Tensor:
    """How much of each column's error goes to each later one."""
    if not (mean := hessian.diagonal().mean()):  # an expert that the text never reached
        return torch.eye(len(hessian), device=hessian.device)
    while True:
        damped = hessian / mean + damping * torch.eye(len(hessian), device=hessian.device)
        lower, failure = torch.linalg.cholesky_ex(damped)
        if not failure:
            upper, failure = torch.linalg.cholesky_ex(torch.cholesky_inverse(lower), upper=True)
        if not failure:
            return upper / upper.diagonal()[:, None]  # type: ignore[no-any-return]
        damping *= 10


def _grid(columns: Tensor, importance: Tensor, top: int, symmetric: bool) -> tuple[Tensor, Tensor]:
    """Each row's best of several: cutting off its largest weights gives the others finer steps."""
    scales, zeros = (
        torch.stack(parts)
        for parts in zip(*(_spanning(columns * share, top, symmetric) for share in SHARES), strict=True)
    )
    errors = [
        importance @ ((_codes(columns, scale, zero, top) - zero) * scale - columns).square()
        for scale, zero in zip(scales, zeros, strict=True)
    ]
    best = torch.stack(errors).argmin(dim=0, keepdim=True)
    return scales.gather(0, best)[0], zeros.gather(0, best)[0]


def _codes(values: Tensor, scale: Tensor, zero: Tensor, top: int) -> Tensor:
    return (values / scale + zero).round().clamp(0, top)


def _spanning(columns: Tensor, top: int, symmetric: bool) -> tuple[Tensor, Tensor]:
    """A zero is at least 1, since the format stores it less one."""
    low, high = columns.amin(dim=0).clamp(max=0), columns.amax(dim=0).clamp(min=0)
    if symmetric:
        scale = (2 * high.maximum(-low) / top + SMALLEST_SCALE).half().float()
        return scale, torch.full_like(scale, (top + 1) // 2)
    scale = (((high - low) / top).maximum(high / (top - 1)) + SMALLEST_SCALE).half().float()
    return scale, (-low / scale).round().clamp(1, top)
