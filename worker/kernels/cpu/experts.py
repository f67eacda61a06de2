"""Routing tokens to experts and back, so that a mixture of experts runs with no Python between its products."""

from typing import NamedTuple

import numpy as np

from worker.kernels.cpu.compiler import inlined
from worker.kernels.cpu.linear import BLOCK_ROWS
from worker.kernels.cpu.llvm import LANES
from worker.kernels.cpu.maths import exp, load_some, store_some
from worker.kernels.cpu.vector import Pointer, fma, integer_scratch, scratch, splat, store
from worker.kernels.operands import NO_ROW, Scoring

EXCLUDED = -1e30  # below any merit, but above those that are taken, so that a token's experts always differ
TAKEN = -np.inf


class RouteArgs(NamedTuple):
    logits: Pointer
    experts: Pointer
    weights: Pointer
    num_experts: int
    top_k: int
    scoring: int
    renormalize: int
    num_groups: int
    top_groups: int
    group_top_k: int
    jitter: float
    bias: Pointer
    has_bias: int
    scales: Pointer
    has_scales: int


def route(arguments: Pointer, token: int) -> None:
    """Choose one token's experts, and weigh them."""
    op: RouteArgs = arguments[0]
    scores = scratch(op.num_experts + LANES)
    merits = scratch(op.num_experts)
    _score(op, op.logits + token * op.num_experts, scores)
    for expert in range(op.num_experts):
        merit = scores[expert] + op.bias[expert] if op.has_bias else scores[expert]
        merits[expert] = merit if merit > EXCLUDED else EXCLUDED  # which a NaN is not
    if op.top_groups < op.num_groups:
        _keep_best_groups(op, merits)

    experts = op.experts + token * op.top_k
    weights = op.weights + token * op.top_k
    total = 1e-20
    for k in range(op.top_k):
        expert = _argmax(merits, op.num_experts)
        merits[expert] = TAKEN
        experts[k] = expert
        weights[k] = _sparse_mixer(op, scores, expert) if op.scoring == Scoring.SPARSE_MIXER else scores[expert]
        total += weights[k]
    for k in range(op.top_k):
        if op.renormalize and op.scoring != Scoring.SPARSE_MIXER:
            weights[k] /= total
        if op.has_scales:
            weights[k] *= op.scales[experts[k]]


@inlined
def _score(op: RouteArgs, logits: Pointer, scores: Pointer) -> None:
    """Write the softmax or the sigmoid of the logits. For the sparse mixer, copy them."""
    highest = logits[_argmax(logits, op.num_experts)]
    for at in range(0, op.num_experts, LANES):
        x = load_some(logits + at, op.num_experts - at)
        if op.scoring == Scoring.SOFTMAX:
            x = exp(x - highest)
        elif op.scoring == Scoring.SIGMOID:
            x = 1.0 / (1.0 + exp(0.0 - x))
        store(scores + at, x)
    if op.scoring == Scoring.SOFTMAX:
        total = 0.0
        for expert in range(op.num_experts):
            total += scores[expert]
        for expert in range(op.num_experts):
            scores[expert] /= total


@inlined
def _keep_best_groups(op: RouteArgs, merits: Pointer) -> None:
    group_size = op.num_experts // op.num_groups
    group_merits = scratch(op.num_groups)
    members = scratch(group_size)
    for group in range(op.num_groups):
        for index in range(group_size):
            members[index] = merits[group * group_size + index]
        group_merits[group] = 0.0
        for _ in range(op.group_top_k):
            best = _argmax(members, group_size)
            group_merits[group] += members[best]
            members[best] = TAKEN

    for _ in range(op.top_groups):
        group_merits[_argmax(group_merits, op.num_groups)] = TAKEN
    for expert in range(op.num_experts):
        if group_merits[expert // group_size] != TAKEN:
            merits[expert] = EXCLUDED


@inlined
def _sparse_mixer(op: RouteArgs, logits: Pointer, expert: int) -> float:
    chosen = logits[expert]
    total = 0.0
    for index in range(op.num_experts):
        other = logits[index]
        if other <= chosen and (chosen - other) / max(abs(other), chosen) <= 2 * op.jitter:
            total += np.exp(other - chosen)
    return 1 / max(total, 1.0)


@inlined
def _argmax(numbers: Pointer, count: int) -> int:
    best = 0
    highest = numbers[0]
    for index in range(1, count):
        if numbers[index] > highest:
            best = index
            highest = numbers[index]
    return best


class SortArgs(NamedTuple):
    experts: Pointer
    row_indices: Pointer
    num_choices: int
    first_expert: int  # of this shard, as `num_members` is
    num_members: int
    blocks: Pointer
    num_blocks: int


def sort(arguments: Pointer, _task: int) -> None:
    """Give each choice of an expert its row by a counting sort, and cut each expert's rows into blocks."""
    op: SortArgs = arguments[0]
    counts = integer_scratch(op.num_members)
    next_rows = integer_scratch(op.num_members)
    for member in range(op.num_members):
        counts[member] = 0
    for choice in range(op.num_choices):
        member = op.experts[choice] - op.first_expert
        if 0 <= member < op.num_members:
            counts[member] += 1

    for index in range(3 * op.num_blocks):
        op.blocks[index] = 0
    block = op.blocks
    end = 0
    for member in range(op.num_members):
        next_rows[member] = end
        end += counts[member]
        for first_row in range(next_rows[member], end, BLOCK_ROWS):
            block[0] = member
            block[1] = first_row
            block[2] = min(BLOCK_ROWS, end - first_row)
            block = block + 3

    for choice in range(op.num_choices):
        member = op.experts[choice] - op.first_expert
        op.row_indices[choice] = NO_ROW
        if 0 <= member < op.num_members:
            op.row_indices[choice] = next_rows[member]
            next_rows[member] += 1


class RowArgs(NamedTuple):
    tokens: Pointer
    rows: Pointer
    row_indices: Pointer
    top_k: int
    width: int
    weights: Pointer
    has_weights: int


def scatter(arguments: Pointer, token: int) -> None:
    """Copy one token to its rows."""
    op: RowArgs = arguments[0]
    source = op.tokens + token * op.width
    for choice in range(token * op.top_k, (token + 1) * op.top_k):
        if op.row_indices[choice] != NO_ROW:
            row = op.rows + op.row_indices[choice] * op.width
            for k in range(op.width):
                row[k] = source[k]


def combine(arguments: Pointer, token: int) -> None:
    """Sum one token's rows."""
    op: RowArgs = arguments[0]
    for k in range(0, op.width, LANES):
        total = splat(0.0)
        for choice in range(token * op.top_k, (token + 1) * op.top_k):
            if op.row_indices[choice] != NO_ROW:
                output = load_some(op.rows + op.row_indices[choice] * op.width + k, op.width - k)
                total = fma(output, op.weights[choice] if op.has_weights else 1.0, total)
        store_some(op.tokens + token * op.width + k, total, op.width - k)
