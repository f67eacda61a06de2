"""Turns tensors and layers into the kernels' arguments."""

import torch
from torch import Tensor

from worker.kernels.batch import ForwardBatch
from worker.kernels.cpu import experts as moe
from worker.kernels.cpu import integer, kv_cache, recurrent
from worker.kernels.cpu.linear import LinearArgs
from worker.kernels.cpu.llvm import LANES
from worker.kernels.cpu.matmul import WIDE_ROWS, Rows
from worker.kernels.cpu.tiles import WIDE_PANELS
from worker.kernels.operands import AttentionConfig, Blocks, Linear, Routing

# These stand for tensors that the kernel is told not to read.
UNUSED_FLOATS = torch.empty(0)
UNUSED_INTS = torch.empty(0, dtype=torch.int32)


def floats_or_unused(tensor: Tensor | None) -> Tensor:
    return UNUSED_FLOATS if tensor is None else tensor


def rows_of(x: Tensor) -> Rows:
    """Point at a matrix that may be some of a wider one's columns, so that only a row is sure to be contiguous."""
    return Rows(x[0], x.stride(0))


def padded(size: int) -> int:
    """Round up to whole vectors."""
    return size + -size % LANES


def linear_arguments(x: Tensor, layer: Linear, out: Tensor, add: bool, blocks: Blocks | None) -> LinearArgs:
    assert layer.bias is not None  # `prepare` gives every layer one
    table = blocks.table if blocks else UNUSED_INTS
    max_rows = blocks.most_rows if blocks else len(x)
    has_floats = isinstance(layer.weight, Tensor)
    wide_rows = WIDE_ROWS if has_floats else integer.WIDE_ROWS
    return LinearArgs(
        x=x,
        panels=layer.weight if has_floats else layer.weight.codes.view(torch.uint8),
        bias=layer.bias,
        out=out,
        num_rows=len(x),
        num_inputs=x.shape[1],
        num_outputs=out.shape[1],
        num_parts=layer.num_parts,
        activation=int(layer.activation),
        limit=float(layer.limit),
        add=add,
        num_panels=WIDE_PANELS if max_rows <= wide_rows else 1,
        blocks=table,
        num_blocks=len(table),
        panels_per_member=layer.bias.shape[1],
        row_bias=floats_or_unused(layer.row_bias),
        has_row_bias=layer.row_bias is not None,
    )


def paging(heads: AttentionConfig, batch: ForwardBatch, cache: Tensor) -> kv_cache.Paging:
    return kv_cache.Paging(
        positions=batch.positions,
        sequence_indices=batch.sequence_indices,
        page_table=batch.page_table[0],
        table_stride=batch.page_table.stride(0),
        cache=cache,
        num_query_heads=heads.num_query_heads,
        num_kv_heads=heads.num_kv_heads,
        head_size=heads.size,
        padded_size=padded(heads.size),
        part_size=cache.shape[-1],
        is_latent=bool(heads.latent_size),
    )


def sequences(batch: ForwardBatch, states: Tensor) -> recurrent.Sequences:
    return recurrent.Sequences(
        num_tokens=len(batch.tokens),
        sequence_indices=batch.sequence_indices,
        query_starts=batch.query_starts,
        state_reads=batch.state_reads,
        state_writes=batch.state_writes,
        states=states,
        slot_stride=states.stride(0),
    )


def route_arguments(logits: Tensor, routing: Routing, experts: Tensor, weights: Tensor) -> moe.RouteArgs:
    return moe.RouteArgs(
        logits=logits,
        experts=experts,
        weights=weights,
        num_experts=logits.shape[1],
        top_k=routing.top_k,
        scoring=int(routing.scoring),
        renormalize=routing.renormalize,
        num_groups=routing.num_groups,
        top_groups=routing.top_groups,
        group_top_k=routing.group_top_k,
        jitter=float(routing.jitter),
        bias=floats_or_unused(routing.bias),
        has_bias=routing.bias is not None,
        scales=floats_or_unused(routing.scales),
        has_scales=routing.scales is not None,
    )


def row_arguments(tokens: Tensor, rows: Tensor, row_indices: Tensor, weights: Tensor | None) -> moe.RowArgs:
    top_k = row_indices.shape[1]
    return moe.RowArgs(tokens, rows, row_indices, top_k, rows.shape[1], floats_or_unused(weights), weights is not None)
