"""Paged attention through the flash-attn package."""

from importlib.util import find_spec

import torch
from torch import Tensor

from common.system.extras import install_command
from worker.kernels.batch import ForwardBatch
from worker.kernels.operands import AttentionConfig

PAGE_SIZE = 256  # the least that it takes
BUSY_HEADS = 128  # KV heads over all sequences that keep a GPU busy without splitting their keys
LONG_CONTEXT = 2**14
INSTALL = f"{install_command('flash')} --no-build-isolation"


def obstacle(heads: AttentionConfig, dtype: torch.dtype) -> str | None:
    """Say why flash-attn is of no use to this model, or return None if it may be."""
    if not find_spec("flash_attn"):
        return f"is not installed ({INSTALL})"
    return obstacle_in_model(heads, dtype)


def obstacle_in_model(heads: AttentionConfig, dtype: torch.dtype) -> str | None:
    """Name what the model needs and every version of FlashAttention lacks."""
    if dtype not in (torch.float16, torch.bfloat16):
        return f"does not take {dtype}"
    if not _takes_size(heads):
        return f"does not suit heads of size {heads.size}"
    if not _is_plain(heads):
        return "has no sinks, chunked windows or latents"
    return None


def takes(heads: AttentionConfig, batch: ForwardBatch) -> bool:
    """Tell whether FlashAttention can compute this. Of masks, it has only the causal one and the sliding window."""
    return batch.is_causal and _is_plain(heads) and _takes_size(heads)


def _is_plain(heads: AttentionConfig) -> bool:
    return heads.sinks is None and not heads.is_chunked and not heads.latent_size


def _takes_size(heads: AttentionConfig) -> bool:
    return heads.size <= 256 and heads.size % 8 == 0


def suits(heads: AttentionConfig, batch: ForwardBatch) -> bool:
    """Say whether flash-attn should take this forward pass, or else our Triton kernels.

    It splits a decode's keys by the longest possible sequence, so with a long context, a few short sequences would
    keep only a few processors busy.
    """
    if not takes(heads, batch):
        return False
    only_decodes = batch.num_decodes == len(batch.chunks)
    has_few_heads = len(batch.chunks) * heads.num_kv_heads < BUSY_HEADS
    has_long_context = batch.page_table.shape[1] * PAGE_SIZE > LONG_CONTEXT
    return not (only_decodes and has_few_heads and has_long_context)


def attend(qkv: Tensor, heads: AttentionConfig, batch: ForwardBatch, cache: Tensor, out: Tensor) -> None:
    from flash_attn import flash_attn_varlen_func, flash_attn_with_kvcache

    num_tokens = sum(len(chunk.tokens) for chunk in batch.chunks)  # without any padding
    queries = qkv.unflatten(1, (-1, heads.size))[:num_tokens, : heads.num_query_heads]
    keys, values = cache.unbind(2)
    options = {
        "block_table": batch.page_table,
        "softmax_scale": heads.scale,
        "causal": True,
        "window_size": (heads.window - 1, 0) if heads.window else (-1, -1),
        "softcap": heads.softcap,
        "alibi_slopes": heads.slopes,
    }
    if batch.num_decodes == num_tokens:  # this call takes no length from the host, so a CUDA graph can hold it
        attended = flash_attn_with_kvcache(queries[:, None], keys, values, cache_seqlens=batch.lengths, **options)
    else:
        attended = flash_attn_varlen_func(
            queries,
            keys,
            values,
            cu_seqlens_q=batch.query_starts,
            cu_seqlens_k=batch.key_starts,
            max_seqlen_q=batch.max_query_length,
            max_seqlen_k=batch.max_key_length,
            **options,
        )
    out[:num_tokens].copy_(attended.flatten(1))
