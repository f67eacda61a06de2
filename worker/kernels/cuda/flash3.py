"""Paged attention through FlashAttention 3, on Hopper. It takes pages of any size, and any step in one call."""

from importlib.util import find_spec

import torch
from torch import Tensor

from worker.kernels.batch import ForwardBatch
from worker.kernels.cuda import flash
from worker.kernels.operands import AttentionConfig


def obstacle(heads: AttentionConfig, dtype: torch.dtype, capability: tuple[int, int]) -> str | None:
    """Say why FlashAttention 3 is of no use to this model, or return None if it may be."""
    if capability[0] != 9:
        return "is for Hopper"
    if not find_spec("flash_attn_interface"):
        return "is not installed"
    if heads.slopes is not None:
        return "has no ALiBi"
    return flash.obstacle_in_model(heads, dtype)


def suits(heads: AttentionConfig, batch: ForwardBatch) -> bool:
    return flash.takes(heads, batch) and heads.slopes is None


def attend(qkv: Tensor, heads: AttentionConfig, batch: ForwardBatch, cache: Tensor, out: Tensor) -> None:
    from flash_attn_interface import flash_attn_with_kvcache

    num_tokens = sum(len(chunk.tokens) for chunk in batch.chunks)  # without any padding
    queries = qkv.unflatten(1, (-1, heads.size))[:num_tokens, : heads.num_query_heads]
    keys, values = cache.unbind(2)
    attended = flash_attn_with_kvcache(
        queries,
        keys,
        values,
        cache_seqlens=batch.lengths,
        page_table=batch.page_table,
        cu_seqlens_q=batch.query_starts,
        max_seqlen_q=batch.max_query_length,
        softmax_scale=heads.scale,
        causal=True,
        window_size=(heads.window - 1, 0) if heads.window else (-1, -1),
        softcap=heads.softcap,
    )
    out[:num_tokens].copy_(attended.flatten(1))
