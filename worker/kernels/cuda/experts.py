"""Routing tokens to experts and back in Triton.

A choice is one token's use of one expert. Choices are put in the order of their experts by a counting sort.
"""

import triton
import triton.language as tl
from torch import Tensor

from worker.kernels.operands import NO_ROW, ExpertRows, Routing, Scoring

TILE_CHOICES = 1024
TILE_ROWS = 4
TILE_COLUMNS = 512
ELSEWHERE = tl.constexpr(NO_ROW)
LOWEST = tl.constexpr(-1e30)


def route(logits: Tensor, routing: Routing, experts: Tensor, weights: Tensor) -> None:
    """Choose by softmax or sigmoid."""
    num_groups = routing.num_groups if routing.top_groups < routing.num_groups else 1
    group_size = logits.shape[1] // num_groups
    _route[(len(logits),)](
        logits=logits,
        bias=routing.bias,
        scales=routing.scales,
        experts=experts,
        weights=weights,
        is_softmax=routing.scoring is Scoring.SOFTMAX,
        renormalize=routing.renormalize,
        top_k=routing.top_k,
        top_groups=routing.top_groups,
        group_top_k=routing.group_top_k,
        num_groups=num_groups,
        group_size=group_size,
        padded_top_k=triton.next_power_of_2(routing.top_k),
        padded_groups=triton.next_power_of_2(num_groups),
        padded_size=triton.next_power_of_2(group_size),
        num_warps=1,
    )


@triton.jit
def _route(
    logits: tl.tensor,
    bias: tl.tensor,
    scales: tl.tensor,
    experts: tl.tensor,
    weights: tl.tensor,
    is_softmax: tl.constexpr,
    renormalize: tl.constexpr,
    top_k: tl.constexpr,
    top_groups: tl.constexpr,
    group_top_k: tl.constexpr,
    num_groups: tl.constexpr,
    group_size: tl.constexpr,
    padded_top_k: tl.constexpr,
    padded_groups: tl.constexpr,
    padded_size: tl.constexpr,
) -> None:
    token = tl.program_id(0)
    group = tl.arange(0, padded_groups)[:, None]
    member = tl.arange(0, padded_size)[None, :]
    expert = group * group_size + member
    is_real = (group < num_groups) & (member < group_size)
    x = tl.load(logits + token * num_groups * group_size + expert, is_real, 0.0).to(tl.float32)
    if is_softmax:
        x = tl.where(is_real, x, -float("inf"))
        scores = tl.exp(x - tl.max(x))
        scores /= tl.sum(scores)
    else:
        scores = tl.sigmoid(x)

    merits = scores
    if bias is not None:
        merits += tl.load(bias + expert, is_real, 0.0)
    merits = tl.where(merits == merits, merits, LOWEST)  # a row of NaN must still get experts that exist
    merits = tl.where(is_real, merits, -float("inf"))
    if num_groups > 1:
        merits = _keep_best_groups(merits, group, member, top_groups, group_top_k)

    rank = tl.arange(0, padded_top_k)
    chosen = tl.zeros([padded_top_k], tl.int32)
    chosen_scores = tl.zeros([padded_top_k], tl.float32)
    for index in range(top_k):
        best = tl.min(tl.where(is_real & (merits == tl.max(merits)), expert, num_groups * group_size))
        is_best = is_real & (expert == best)
        chosen = tl.where(rank == index, best, chosen)
        chosen_scores = tl.where(rank == index, tl.sum(tl.where(is_best, scores, 0.0)), chosen_scores)
        merits = tl.where(is_best, -float("inf"), merits)
    if renormalize:
        chosen_scores /= tl.sum(chosen_scores) + 1e-20
    if scales is not None:
        chosen_scores *= tl.load(scales + chosen)
    tl.store(experts + token * top_k + rank, chosen, rank < top_k)
    tl.store(weights + token * top_k + rank, chosen_scores, rank < top_k)


@triton.jit
def _keep_best_groups(
    merits: tl.tensor, group: tl.tensor, member: tl.tensor, top_groups: tl.constexpr, group_top_k: tl.constexpr
) -> tl.tensor:
    """`merits` has a row for each group. Of equals, the first is the better."""
    group_merits = tl.zeros(group.shape, tl.float32)
    rest = merits
    for _ in range(group_top_k):
        best = tl.max(rest, 1, keep_dims=True)
        group_merits += best
        first = tl.min(tl.where(rest == best, member, member.shape[1]), 1, keep_dims=True)
        rest = tl.where(member == first, -float("inf"), rest)

    others = tl.trans(group_merits)
    is_better = (others > group_merits) | ((others == group_merits) & (tl.trans(group) < group))
    return tl.where(tl.sum(is_better.to(tl.int32), 1, keep_dims=True) < top_groups, merits, -float("inf"))


def dispatch(x: Tensor, experts: Tensor, local_experts: range, out: ExpertRows, block_rows: int) -> None:
    num_choices = experts.numel()
    num_members = len(local_experts)
    counts = experts.new_empty(num_members)
    _count[(num_members,)](experts, counts, num_choices, local_experts.start, TILE_CHOICES)
    _place[(num_members,)](
        experts=experts,
        counts=counts,
        row_indices=out.row_indices,
        table=out.blocks.table,
        ends=out.blocks.ends,
        num_choices=num_choices,
        table_size=len(out.blocks.table),
        first_expert=local_experts.start,
        num_members=num_members,
        padded_members=triton.next_power_of_2(num_members),
        block_rows=block_rows,
        tile=TILE_CHOICES,
    )
    _scatter[triton.cdiv(num_choices, TILE_ROWS), triton.cdiv(x.shape[1], TILE_COLUMNS)](
        x=x,
        experts=experts,
        row_indices=out.row_indices,
        rows=out.rows,
        num_choices=num_choices,
        first_expert=local_experts.start,
        num_members=num_members,
        top_k=experts.shape[1],
        width=x.shape[1],
        tile_rows=TILE_ROWS,
        tile_columns=TILE_COLUMNS,
    )


@triton.jit(do_not_specialize=["num_choices"])
def _count(
    experts: tl.tensor, counts: tl.tensor, num_choices: tl.tensor, first_expert: tl.constexpr, tile: tl.constexpr
) -> None:
    member = tl.program_id(0)
    hits = tl.zeros([tile], tl.int32)
    for start in range(0, num_choices, tile):
        choice = start + tl.arange(0, tile)
        hits += (tl.load(experts + choice, choice < num_choices, -1) == first_expert + member).to(tl.int32)
    tl.store(counts + member, tl.sum(hits))


@triton.jit(do_not_specialize=["num_choices", "table_size"])
def _place(
    experts: tl.tensor,
    counts: tl.tensor,
    row_indices: tl.tensor,
    table: tl.tensor,
    ends: tl.tensor,
    num_choices: tl.tensor,
    table_size: tl.tensor,
    first_expert: tl.constexpr,
    num_members: tl.constexpr,
    padded_members: tl.constexpr,
    block_rows: tl.constexpr,
    tile: tl.constexpr,
) -> None:
    """Give one expert's choices their rows, and cut those into blocks."""
    member = tl.program_id(0)
    earlier = tl.arange(0, padded_members)
    earlier_counts = tl.load(counts + earlier, earlier < member, 0)
    first_row = tl.sum(earlier_counts)
    count = tl.load(counts + member)
    if ends is not None:
        tl.store(ends + member, first_row + count)

    next_row = first_row
    for start in range(0, num_choices, tile):
        choice = start + tl.arange(0, tile)
        is_hit = tl.load(experts + choice, choice < num_choices, -1) == first_expert + member
        hits = is_hit.to(tl.int32)
        tl.store(row_indices + choice, next_row + tl.cumsum(hits, 0) - 1, is_hit)
        next_row += tl.sum(hits)

    # The last expert also fills the rest of the table, with blocks of no rows.
    first_block = tl.sum((earlier_counts + block_rows - 1) // block_rows)
    num_blocks = tl.where(member == num_members - 1, table_size - first_block, (count + block_rows - 1) // block_rows)
    for start in range(0, num_blocks, tile):
        block = start + tl.arange(0, tile)
        entry = table + 3 * (first_block + block)
        tl.store(entry, member, block < num_blocks)
        tl.store(entry + 1, first_row + block * block_rows, block < num_blocks)
        tl.store(entry + 2, tl.minimum(tl.maximum(count - block * block_rows, 0), block_rows), block < num_blocks)


@triton.jit(do_not_specialize=["num_choices"])
def _scatter(
    x: tl.tensor,
    experts: tl.tensor,
    row_indices: tl.tensor,
    rows: tl.tensor,
    num_choices: tl.tensor,
    first_expert: tl.constexpr,
    num_members: tl.constexpr,
    top_k: tl.constexpr,
    width: tl.constexpr,
    tile_rows: tl.constexpr,
    tile_columns: tl.constexpr,
) -> None:
    """Copy tokens to their rows, and mark the choices whose experts are on another shard."""
    choice = tl.program_id(0).to(tl.int64) * tile_rows + tl.arange(0, tile_rows)[:, None]
    column = tl.program_id(1) * tile_columns + tl.arange(0, tile_columns)[None, :]
    member = tl.load(experts + choice, choice < num_choices, -1) - first_expert
    is_local = (member >= 0) & (member < num_members)
    row = tl.load(row_indices + choice, is_local, 0).to(tl.int64)
    mask = is_local & (column < width)
    tl.store(rows + row * width + column, tl.load(x + choice // top_k * width + column, mask), mask)
    tl.store(row_indices + choice, ELSEWHERE, (choice < num_choices) & ~is_local)


def combine(rows: Tensor, row_indices: Tensor, weights: Tensor | None, out: Tensor) -> None:
    num_tokens, width = out.shape
    grid = num_tokens, triton.cdiv(width, TILE_COLUMNS)
    _combine[grid](rows, row_indices, weights, out, row_indices.shape[1], width, TILE_COLUMNS)


@triton.jit
def _combine(
    rows: tl.tensor,
    row_indices: tl.tensor,
    weights: tl.tensor,
    out: tl.tensor,
    top_k: tl.constexpr,
    width: tl.constexpr,
    tile: tl.constexpr,
) -> None:
    token = tl.program_id(0).to(tl.int64)
    column = tl.program_id(1) * tile + tl.arange(0, tile)
    total = tl.zeros([tile], tl.float32)
    for rank in tl.static_range(top_k):
        row = tl.load(row_indices + token * top_k + rank).to(tl.int64)
        output = tl.load(rows + row * width + column, (column < width) & (row != ELSEWHERE), 0.0).to(tl.float32)
        if weights is not None:
            output *= tl.load(weights + token * top_k + rank)
        total += output
    tl.store(out + token * width + column, total, column < width)
