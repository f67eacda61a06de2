"""Grouped-query attention over a paged KV cache (PagedAttention)."""

from dataclasses import replace
from functools import partial

import torch
from torch import Tensor

from worker.kernels.batch import ForwardBatch
from worker.kernels.operands import Activation, Norm
from worker.models.cache import CacheKind, LayerCache
from worker.models.forward_pass import ForwardPass
from worker.models.loader import WeightLoader
from worker.models.positions import rope_order
from worker.models.slices import WeightSlice, column_parallel, row_parallel
from worker.models.spec.mixers import AttentionSpec, QkNorm
from worker.models.spec.model import Bias
from worker.models.split import HeadSplit, ShardedNorm, local_attention, rows_of_heads

SINKS = "self_attn.sinks"


class Attention:
    def __init__(self, spec: AttentionSpec, loader: WeightLoader, shared_cache: LayerCache | None) -> None:
        self._spec = spec
        names = loader.spec.names
        size = spec.heads.size
        split = HeadSplit(spec.num_heads, spec.heads.num_kv_heads, loader.shard)
        sinks = loader.tensor(SINKS, spec.num_heads)[split.heads] if spec.has_sinks else None
        self._heads = replace(local_attention(spec.heads, loader.shard), sinks=sinks).to(loader.kernels.device)
        kind = CacheKind.WINDOW if spec.heads.window else CacheKind.PAGES
        self._cache = shared_cache or loader.cache(kind, loader.kernels.page_shape(self._heads))

        # This shard's rows of the queries, and of the keys and the values unless it reads another layer's.
        order = rope_order(size, spec.rope)
        rows = [rows_of_heads(split.heads, size, order)]
        if not shared_cache:
            rows += [rows_of_heads(split.kv_heads, size, order), rows_of_heads(split.kv_heads, size)]
        self._widths = [len(part) for part in rows]
        out_columns = rows_of_heads(split.heads, size)
        self._qkv = loader.projection(_qkv_pieces(spec, loader, rows, gate_rows=out_columns), Bias.QKV)

        self._norms: list[Norm | ShardedNorm] = []  # of the queries, the keys and the values, as far as they have one
        if spec.qk_norm:
            self._norms.append(_qk_norm(spec, loader, names.qk_norms[0], spec.heads.widths[0], rows[0]))
        if spec.qk_norm and not shared_cache:
            self._norms.append(_qk_norm(spec, loader, names.qk_norms[1], spec.heads.widths[1], rows[1]))
        if spec.norms_values and not shared_cache:
            self._norms.append(loader.rms_norm(torch.ones(len(rows[2])), len(split.kv_heads)))

        out = row_parallel(names.attention_out, loader.spec.hidden_size, spec.heads.widths[0], out_columns)
        self.out_projection = loader.projection(out, Bias.ATTENTION_OUT)

    def forward(self, run: ForwardPass, x: Tensor) -> Tensor:
        kernels = run.kernels
        spec = self._spec
        positions = run.memory.positions

        qkv, gates = run.linear(x, self._qkv, "qkv").tensor_split([sum(self._widths)], dim=1)
        parts = qkv.split_with_sizes(self._widths, dim=1)
        if spec.clip_qkv:
            kernels.call(partial(qkv.clamp_, -spec.clip_qkv, spec.clip_qkv))
        for part, norm in zip(parts, self._norms, strict=False):
            run.norm_in_place(part, norm)
        if spec.query_scaling:
            kernels.gate(parts[0], positions.query_scales[spec.query_scaling][: len(x)], Activation.NONE, parts[0])

        cache = run.memory.caches[self._cache]
        cos_sin = positions.rope[spec.rope].cos_sin[: len(x)] if spec.rope else None
        attended = run.buffer("attended", self._widths[0])
        kernels.rotate_and_cache(qkv, self._heads, cos_sin, self._view(run.batch), cache)
        run.with_sequences(lambda batch: kernels.attend(qkv, self._heads, self._view(batch), cache, attended))
        if spec.has_output_gate:
            kernels.gate(attended, gates, Activation.SIGMOID, attended)
        return attended

    def _view(self, batch: ForwardBatch) -> ForwardBatch:
        """Return a batch with the page table and the mask of this layer."""
        if self._spec.heads.window:
            batch = batch.windowed
        return batch.causal if self._spec.is_always_causal else batch


def _qkv_pieces(spec: AttentionSpec, loader: WeightLoader, rows: list[Tensor], gate_rows: Tensor) -> list[WeightSlice]:
    """Slice the projections of the queries, of any keys and values, and last of any output gates."""
    names = loader.spec.names
    hidden_size = loader.spec.hidden_size
    widths = spec.heads.widths[: len(rows)]
    qkv_names = names.qkv[: len(rows)]
    if spec.keys_are_values and len(rows) > 1:
        qkv_names = (*qkv_names[:2], qkv_names[1])
    num_groups = spec.heads.num_kv_heads if names.grouped_qkv else 1
    pieces = column_parallel(qkv_names, widths, hidden_size, rows, num_groups)
    if not spec.has_output_gate:
        return pieces

    # Each head's gate is stored right after its query.
    no_rows = gate_rows[:0]
    of_queries_and_gates = partial(
        column_parallel, qkv_names[:1], widths[:1] * 2, hidden_size, num_groups=spec.num_heads
    )
    return of_queries_and_gates([rows[0], no_rows]) + pieces[1:] + of_queries_and_gates([no_rows, gate_rows])


def _qk_norm(spec: AttentionSpec, loader: WeightLoader, name: str, width: int, rows: Tensor) -> Norm | ShardedNorm:
    """Load the norm of the queries or of the keys, with a weight for each of this shard's `rows` of them."""
    size = spec.heads.size
    num_local_heads = len(rows) // size
    if spec.qk_norm is QkNorm.SHARED:
        return loader.norm(name, (size,), rows % size, num_local_heads)
    if spec.qk_norm is QkNorm.PER_HEAD:
        return loader.norm(name, (width // size, size), rows, num_local_heads)
    if spec.qk_norm is QkNorm.UNWEIGHTED:
        return loader.rms_norm(torch.ones(len(rows)), num_local_heads)
    norm = loader.norm(name, (width,), rows)
    if loader.shard.count == 1:
        return norm
    return ShardedNorm(norm, rows, width, num_groups=1, num_copies=len(rows) * loader.shard.count // width)
