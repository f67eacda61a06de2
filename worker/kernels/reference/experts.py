"""Routing tokens to experts and back. No shape depends on the routing, so nothing here waits for the device."""

import torch
from torch import Tensor

from worker.kernels.operands import NO_ROW, ExpertRows, Routing, Scoring


def route(logits: Tensor, routing: Routing) -> tuple[Tensor, Tensor]:
    """Return each token's experts, and their weights."""
    if routing.scoring is Scoring.SPARSE_MIXER:
        return _sparse_mixer(logits, routing)
    scores = logits.softmax(dim=1) if routing.scoring is Scoring.SOFTMAX else logits.sigmoid()
    merits = scores if routing.bias is None else scores + routing.bias
    if routing.top_groups < routing.num_groups:
        merits = _keep_best_groups(merits, routing)

    experts = merits.topk(routing.top_k, dim=1).indices
    weights = scores.gather(1, experts)
    if routing.renormalize:
        weights = weights / (weights.sum(dim=1, keepdim=True) + 1e-20)
    if routing.scales is not None:
        weights = weights * routing.scales[experts]
    return experts, weights


def _keep_best_groups(merits: Tensor, routing: Routing) -> Tensor:
    by_group = merits.unflatten(1, (routing.num_groups, -1))
    group_merits = by_group.topk(routing.group_top_k, dim=2).values.sum(dim=2)
    best_groups = group_merits.topk(routing.top_groups, dim=1).indices
    is_kept = torch.zeros_like(group_merits, dtype=torch.bool).scatter_(1, best_groups, True)
    return torch.where(is_kept[:, :, None], by_group, -torch.inf).flatten(1)


def _sparse_mixer(logits: Tensor, routing: Routing) -> tuple[Tensor, Tensor]:
    top_logits, experts = logits.topk(routing.top_k, dim=1)
    chosen = top_logits[:, :, None]
    others = logits[:, None, :]
    relative_gap = (chosen - others) / others.abs().maximum(chosen)
    is_just_below = (others <= chosen) & (relative_gap <= 2 * routing.jitter)
    denominator = (others - chosen).exp().where(is_just_below, 0).sum(dim=2)
    return experts, 1 / denominator.clamp(min=1)


def dispatch(x: Tensor, experts: Tensor, local_experts: range, out: ExpertRows, block_rows: int) -> None:
    is_local = (experts >= local_experts.start) & (experts < local_experts.stop)
    members = torch.where(is_local, experts - local_experts.start, len(local_experts))  # the others sort last
    row_members, permutation = members.flatten().sort(stable=True)
    torch.index_select(x, 0, permutation // experts.shape[1], out=out.rows)
    out.row_indices.copy_(permutation.argsort().view_as(experts).where(is_local, NO_ROW))
    if out.blocks.ends is not None:
        each_member = torch.arange(len(local_experts), dtype=row_members.dtype, device=x.device)
        out.blocks.ends.copy_(torch.searchsorted(row_members, each_member, right=True))

    # Cut each expert's rows into blocks.
    rows = torch.arange(len(row_members), device=x.device)
    member_starts = torch.searchsorted(row_members, row_members)
    member_ends = torch.searchsorted(row_members, row_members, right=True)
    starts_block = ((rows - member_starts) % block_rows == 0) & (row_members < len(local_experts))
    block_sizes = (member_ends - rows).clamp(max=block_rows).where(starts_block, 0)

    # The rows that start a block come first. Other rows fill the rest of the table, as blocks of size 0.
    first_rows = (~starts_block).int().argsort(stable=True)[: len(out.blocks.table)]
    out.blocks.table.copy_(torch.stack([row_members[first_rows], first_rows, block_sizes[first_rows]], dim=1))


def combine(rows: Tensor, row_indices: Tensor, weights: Tensor | None, out: Tensor) -> None:
    outputs = rows[row_indices].where(row_indices[:, :, None] != NO_ROW, 0)  # [tokens, top_k, width]
    if weights is not None:
        outputs = outputs * weights[:, :, None]
    out.copy_(outputs.sum(dim=1))
