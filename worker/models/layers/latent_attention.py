"""Multi-head latent attention (MLA), which caches one short latent for each token, and no keys or values.

The matrices that would expand a latent to each head's key and value are absorbed: the first is applied to the queries,
and the second to attention's result. What is left is multi-query attention on the latents.
"""

from dataclasses import replace
from functools import partial

import torch
from torch import Tensor

from worker.kernels.operands import Norm
from worker.models.cache import CacheKind
from worker.models.forward_pass import ForwardPass
from worker.models.loader import Projection, WeightLoader
from worker.models.positions import rope_order
from worker.models.slices import column_parallel, replicated, row_parallel
from worker.models.spec.mixers import LatentAttentionSpec
from worker.models.spec.model import Bias
from worker.models.split import local_attention, partition, rows_of_heads


class LatentAttention:
    def __init__(self, spec: LatentAttentionSpec, loader: WeightLoader) -> None:
        self._spec = spec
        self._heads = local_attention(spec.heads, loader.shard)
        self._cache = loader.cache(CacheKind.PAGES, loader.kernels.page_shape(self._heads))
        hidden_size = loader.spec.hidden_size
        heads = partition(spec.num_heads, loader.shard)
        rotated_order = rope_order(spec.rotated_size, spec.rope)

        def norm(name: str, size: int) -> Norm:
            return replace(loader.norm(name, (size,)), eps=spec.norm_eps)

        self._query_bottleneck: tuple[Projection, Norm] | None = None
        if spec.query_rank:
            down = loader.projection(replicated("self_attn.q_a_proj", spec.query_rank, hidden_size), Bias.QKV)
            self._query_bottleneck = down, norm("self_attn.q_a_layernorm", spec.query_rank)
        query_name = "self_attn.q_b_proj" if spec.query_rank else "self_attn.q_proj"
        query_size = spec.unrotated_size + spec.rotated_size
        query_order = torch.cat([torch.arange(spec.unrotated_size), spec.unrotated_size + rotated_order])
        query_rows = rows_of_heads(heads, query_size, query_order)
        self._queries = loader.projection(
            column_parallel([query_name], [spec.num_heads * query_size], spec.query_rank or hidden_size, [query_rows])
        )

        # Every shard computes the whole key.
        key_widths = [spec.latent_size, spec.rotated_size]
        key_rows = [torch.arange(spec.latent_size), rotated_order]
        self._key = loader.projection(
            column_parallel(["self_attn.kv_a_proj_with_mqa"], key_widths, hidden_size, key_rows), Bias.QKV
        )
        self._latent_norm = norm("self_attn.kv_a_layernorm", spec.latent_size)

        expanded_size = spec.unrotated_size + spec.value_size
        expanded_rows = rows_of_heads(heads, expanded_size)
        (expansion,) = column_parallel(
            ["self_attn.kv_b_proj"], [spec.num_heads * expanded_size], spec.latent_size, [expanded_rows]
        )
        self._absorb_keys = loader.derived(expansion, partial(_key_absorption, spec), len(heads))
        self._expand_values = loader.derived(expansion, partial(_value_expansion, spec), len(heads))

        out_columns = rows_of_heads(heads, spec.value_size)
        out = row_parallel("self_attn.o_proj", hidden_size, spec.num_heads * spec.value_size, out_columns)
        self.out_projection = loader.projection(out, Bias.ATTENTION_OUT)

    def forward(self, run: ForwardPass, x: Tensor) -> Tensor:
        kernels = run.kernels
        spec = self._spec
        heads = self._heads
        qkv = run.buffer("qkv", sum(heads.widths))
        queries, key = qkv.split_with_sizes(heads.widths, dim=1)

        query_input = x
        if self._query_bottleneck:
            down, norm = self._query_bottleneck
            query_input = run.linear(x, down, "compressed queries")
            kernels.norm(query_input, norm, query_input)
        kernels.linear_by_head(run.linear(query_input, self._queries, "queries"), self._absorb_keys, queries)

        kernels.scale(run.linear(x, self._key, "key"), 1.0, key)
        run.norm_in_place(key[:, : spec.latent_size], self._latent_norm)

        cache = run.memory.caches[self._cache]
        cos_sin = run.memory.positions.rope[spec.rope].cos_sin[: len(x)]
        latents = run.buffer("attended latents", heads.num_query_heads * spec.latent_size)
        attended = run.buffer("attended", heads.num_query_heads * spec.value_size)
        kernels.rotate_and_cache(qkv, heads, cos_sin, run.batch, cache)
        run.with_sequences(lambda batch: kernels.attend(qkv, heads, batch, cache, latents))
        kernels.linear_by_head(latents, self._expand_values, attended)
        return attended


def _key_absorption(spec: LatentAttentionSpec, expansion: Tensor) -> Tensor:
    """Make the weight that takes each head's query to the latent's space, and lets its rotated part through."""
    by_head = expansion.unflatten(0, (-1, spec.unrotated_size + spec.value_size))
    identity = torch.eye(spec.rotated_size, dtype=expansion.dtype, device=expansion.device)
    return torch.cat([torch.block_diag(head[: spec.unrotated_size].T, identity) for head in by_head])


def _value_expansion(spec: LatentAttentionSpec, expansion: Tensor) -> Tensor:
    by_head: Tensor = expansion.unflatten(0, (-1, spec.unrotated_size + spec.value_size))
    return by_head[:, spec.unrotated_size :].flatten(0, 1)
