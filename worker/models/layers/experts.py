"""The sparse mixture-of-experts (MoE) MLP, as a grouped GEMM.

Tokens are sorted by expert, so that each expert's weights are read once for all of its tokens.
"""

from dataclasses import replace
from typing import Any

import torch
from torch import Tensor

from worker.kernels.operands import Activation, Blocks, ExpertRows
from worker.models.forward_pass import ForwardPass
from worker.models.layers.mlp import Mlp, activation_options, mlp_pieces
from worker.models.loader import WeightLoader
from worker.models.slices import StackMember, WeightSlice, replicated
from worker.models.spec.mlps import MoeBesideMlpSpec, MoeSpec
from worker.models.spec.model import Bias
from worker.models.split import partition

# With this many for each shard, experts are spread whole over the shards. With fewer, the shards' loads would differ
# too much, so each shard has a slice of every expert.
MIN_EXPERTS_PER_SHARD = 8


class RoutedExperts:
    """The router, and this shard's part of the experts."""

    def __init__(self, spec: MoeSpec, loader: WeightLoader, scales: Tensor | None = None) -> None:
        self._spec = spec
        names = loader.spec.names.moe
        router = replicated(names.router, spec.num_experts, loader.spec.hidden_size)
        # With hundreds of experts, the best scores often lie closer together than 16 bits can tell.
        self._router = loader.projection(router, Bias.ROUTER, is_exact=True, in_float32=True)
        if spec.routed_scale != 1:
            scales = torch.full((spec.num_experts,), float(spec.routed_scale), device=loader.kernels.device)
        bias = loader.tensor(names.router_bias, spec.num_experts) if names.router_bias else None
        self._routing = replace(spec.routing, bias=bias, scales=scales)

        are_spread = spec.num_experts >= MIN_EXPERTS_PER_SHARD * loader.shard.count
        self._local_experts = partition(spec.num_experts, loader.shard) if are_spread else range(spec.num_experts)
        part = range(spec.size) if are_spread else partition(spec.size, loader.shard)
        gate_and_up, down = _expert_pieces(spec, loader, self._local_experts, part)
        stacked: dict[str, Any] = {"top_k": spec.routing.top_k, "num_members": len(self._local_experts)}
        self._gate_and_up = loader.projection(gate_and_up, Bias.MLP, **activation_options(loader.spec) | stacked)
        self._down = loader.projection(down, Bias.MLP, **stacked)

    def forward(self, run: ForwardPass, x: Tensor, router_input: Tensor) -> Tensor:
        """Return this shard's part of the weighted sum of each token's experts."""
        kernels = run.kernels
        top_k = self._routing.top_k
        experts = run.buffer("experts", top_k, dtype=torch.int32)
        weights = run.buffer("expert weights", top_k, dtype=torch.float32)
        kernels.route(run.linear(router_input, self._router, "router logits"), self._routing, experts, weights)
        out = run.buffer("routed", x.shape[1])
        if self._spec.weighs_inputs:
            kernels.gate(x, weights, Activation.NONE, out)
            x = out

        rows = run.buffer("expert rows", x.shape[1], rows_per_token=top_k)
        row_indices = run.buffer("row indices", top_k, dtype=torch.int32)
        # Each expert may end on a block that is not full.
        max_blocks = len(self._local_experts) + len(rows) // kernels.block_rows
        block_table = run.buffer("blocks", 3, rows_per_token=top_k, dtype=torch.int32)[:max_blocks]
        ends = run.buffer("expert ends", len(self._local_experts), dtype=torch.int32)[0]
        blocks = Blocks(block_table, most_rows=len(x), ends=ends)
        intermediate = run.buffer("expert intermediate", self._gate_and_up.width, rows_per_token=top_k)

        kernels.dispatch(x, experts, self._local_experts, ExpertRows(rows, row_indices, blocks))
        kernels.linear(rows, self._gate_and_up.linear, intermediate, blocks=blocks)
        kernels.linear(intermediate, self._down.linear, rows, blocks=blocks)
        kernels.combine(rows, row_indices, None if self._spec.weighs_inputs else weights, out)
        return out


class MixtureOfExperts:
    """Routed experts, and any shared one."""

    out_projection = None

    def __init__(self, spec: MoeSpec, loader: WeightLoader) -> None:
        names = loader.spec.names.moe
        hidden_size = loader.spec.hidden_size
        self._routed = RoutedExperts(spec, loader)
        self._shared = Mlp(spec.shared_size, names.shared, loader) if spec.shared_size else None
        self._shared_gate = None
        if names.shared_gate:
            self._shared_gate = loader.projection(replicated(names.shared_gate, 1, hidden_size), is_exact=True)
        self._latent_projections = None
        if spec.latent_size:
            down_name, up_name = names.latent_projections
            down = loader.projection(replicated(down_name, spec.latent_size, hidden_size))
            self._latent_projections = down, loader.projection(replicated(up_name, hidden_size, spec.latent_size))

    def forward(self, run: ForwardPass, x: Tensor) -> Tensor:
        kernels = run.kernels
        if self._latent_projections:
            down, up = self._latent_projections
            latents = self._routed.forward(run, run.linear(x, down, "expert latents"), router_input=x)
            out = run.linear(latents, up, "branch")
        else:
            out = self._routed.forward(run, x, router_input=x)

        if self._shared:
            y = self._shared.forward(run, x)
            if self._shared_gate:
                kernels.gate(y, run.linear(x, self._shared_gate, "shared gate"), Activation.SIGMOID, y)
            kernels.linear(y, run.with_lora(y, self._shared.out_projection), out, add=True)
        kernels.all_reduce(out)
        return out


class MoeBesideMlp:
    """An MLP and routed experts, each between norms of its own. The experts start from the residual stream."""

    out_projection = None

    def __init__(self, spec: MoeBesideMlpSpec, loader: WeightLoader) -> None:
        hidden_size = loader.spec.hidden_size
        self._mlp = Mlp(spec.shared_size, loader.spec.names.mlp, loader)
        self._after_mlp_norm = loader.norm("post_feedforward_layernorm_1")
        self._router_norm = loader.rms_norm(loader.tensor("router.scale", hidden_size) * hidden_size**-0.5)
        self._experts_norm = loader.norm("pre_feedforward_layernorm_2")
        self._routed = RoutedExperts(spec, loader, scales=loader.tensor("router.per_expert_scale", spec.num_experts))
        self._after_experts_norm = loader.norm("post_feedforward_layernorm_2")

    def forward(self, run: ForwardPass, x: Tensor) -> Tensor:
        kernels = run.kernels
        out = run.linear(self._mlp.forward(run, x), self._mlp.out_projection, "branch")
        kernels.all_reduce(out)
        kernels.norm(out, self._after_mlp_norm, out)

        router_input = run.norm(run.hidden, self._router_norm, "router input")
        routed = self._routed.forward(run, run.norm(run.hidden, self._experts_norm, "experts input"), router_input)
        kernels.all_reduce(routed)
        kernels.norm(routed, self._after_experts_norm, out, add=True)
        return out


def _expert_pieces(
    spec: MoeSpec, loader: WeightLoader, experts: range, part: range
) -> tuple[list[WeightSlice], list[WeightSlice]]:
    """Slice a `part` of some experts, whether the checkpoint has a tensor for each or one for all."""
    names = loader.spec.names.moe
    width = spec.latent_size or loader.spec.hidden_size
    if not loader.has_stack(names.stacks.down):
        gate_and_up, down = mlp_pieces(loader.spec, names.experts, spec.size, width, part)
        return _one_by_one(gate_and_up, experts), _one_by_one(down, experts)

    gate_and_up, down = mlp_pieces(loader.spec, names.stacks, spec.size, width, part, names.stacks_are_interleaved)
    # Some families have been published both ways round. At least one of the two stacks is not square, and tells.
    shapes = {(spec.num_experts, piece.num_outputs, piece.num_inputs): piece.name for piece in gate_and_up + down}
    is_transposed = any(loader.stored_shape(name) not in (shape, None) for shape, name in shapes.items())
    members = [StackMember(expert, spec.num_experts, is_transposed) for expert in experts]
    return _from_stack(gate_and_up, members), _from_stack(down, members)


def _one_by_one(templates: list[WeightSlice], experts: range) -> list[WeightSlice]:
    """Repeat slices for each expert, with its number in place of the `{}` in their names."""
    return [template._replace(name=template.name.format(expert)) for expert in experts for template in templates]


def _from_stack(pieces: list[WeightSlice], members: list[StackMember]) -> list[WeightSlice]:
    return [piece._replace(member=member) for member in members for piece in pieces]
