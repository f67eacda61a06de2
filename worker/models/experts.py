"""A mixture of experts. Tokens are sorted by expert, so that each expert's weights are read once for all of its own."""

from functools import partial

import torch
from torch import Tensor

from worker.kernels.interface import Blocks, Kernels
from worker.kernels.memory import reserve
from worker.models.parameters import Layer
from worker.models.spec import Experts


def likeliest(scores: Tensor, count: int, *, renormalize: bool = True) -> tuple[Tensor, Tensor]:
    weights, chosen = scores.softmax(dim=1).topk(count, dim=1)
    return weights / weights.sum(dim=1, keepdim=True) if renormalize else weights, chosen


def sparse_mixer(scores: Tensor, count: int, *, jitter: float) -> tuple[Tensor, Tensor]:
    """Phi-MoE's. An expert's weight is its share among those whose scores are just below its own."""
    best, chosen = scores.topk(count, dim=1)
    best, scores = best[:, :, None], scores[:, None, :]
    is_rival = (scores <= best) & ((best - scores) / scores.abs().maximum(best) <= 2 * jitter)
    return 1 / (scores - best).exp().where(is_rival, 0).sum(dim=2).clamp(min=1), chosen


class Mixture:
    """The buffers that all layers' experts share."""

    def __init__(self, experts: Experts, hidden_size: int, width: int, max_tokens: int, kernels: Kernels) -> None:
        self._experts = experts
        self._ops = kernels
        max_rows = max_tokens * experts.num_chosen
        shapes = (max_tokens, experts.count), (max_rows, hidden_size), (max_rows, width)
        self._scores, self._sorted, self._inner = (reserve(shape, kernels.dtype, kernels.device) for shape in shapes)
        self._table = reserve((self._most_blocks(max_rows), 3), torch.int32, kernels.device)

    def apply(self, x: Tensor, layer: Layer, out: Tensor) -> None:
        """`out` may be `x`."""
        assert layer.router
        ops, num_rows = self._ops, len(x) * self._experts.num_chosen
        scores, rows, inner = self._scores[: len(x)], self._sorted[:num_rows], self._inner[:num_rows]
        blocks = Blocks(self._table[: self._most_blocks(num_rows)], most_rows=len(x))
        ops.linear(x, layer.router, scores)
        ops.call(partial(self._sort, x, scores, rows, blocks.table))
        ops.linear(rows, layer.mlp_in, inner, blocks=blocks)
        ops.linear(inner, layer.mlp_out, rows, blocks=blocks)
        ops.call(partial(self._mix, rows, out))

    def _most_blocks(self, num_rows: int) -> int:
        return min(num_rows, self._experts.count + num_rows // self._ops.block_rows)

    def _sort(self, x: Tensor, scores: Tensor, rows: Tensor, table: Tensor) -> None:
        experts, height = self._experts, self._ops.block_rows
        self._weights, chosen = experts.choose(scores.float(), experts.num_chosen)
        members, order = chosen.flatten().sort(stable=True)
        torch.index_select(x, 0, order // experts.num_chosen, out=rows)
        self._places = order.argsort().view_as(chosen)

        # A block starts at every `height`th row of an expert's own. Such rows go to the front, and the rest count 0.
        numbers = torch.arange(len(rows), device=x.device)
        starts_block = (numbers - torch.searchsorted(members, members)) % height == 0
        counts = (torch.searchsorted(members, members, right=True) - numbers).clamp(max=height) * starts_block
        firsts = (~starts_block).int().argsort(stable=True)[: len(table)]
        table.copy_(torch.stack([members[firsts], firsts, counts[firsts]], dim=1))

    def _mix(self, rows: Tensor, out: Tensor) -> None:
        out.copy_((rows[self._places] * self._weights[:, :, None]).sum(dim=1))
