"""Paged attention through the flash-attn package."""

import logging
from importlib.util import find_spec

import torch
from torch import Tensor

from common.errors import first_line
from common.system.extras import install_command
from worker.kernels.batch import Chunk, ForwardBatch
from worker.kernels.batch_buffers import BatchBuffers
from worker.kernels.operands import AttentionConfig

PAGE_SIZE = 256  # the least that it takes
BUSY_HEADS = 128  # KV heads over all sequences that keep a GPU busy without splitting their keys
LONG_CONTEXT = 2**14
INSTALL = f"{install_command('flash')} --no-build-isolation"

log = logging.getLogger(__name__)


def is_usable(heads: AttentionConfig, device: torch.device, dtype: torch.dtype) -> bool:
    """Say whether flash-attn works for this model, and log which attention is used and why."""
    if not find_spec("flash_attn"):
        log.info("Attention is by our Triton kernels, since flash-attn is not installed (%s)", INSTALL)
    elif dtype not in (torch.float16, torch.bfloat16):
        log.info("Attention is by our Triton kernels, since flash-attn does not take %s", dtype)
    elif not _takes_size(heads):
        log.info("Attention is by our Triton kernels, since flash-attn does not suit heads of size %d", heads.size)
    elif not _is_plain(heads):
        log.info("Attention is by our Triton kernels, since flash-attn has no sinks, chunked windows or latents")
    elif error := _try_out(heads, device, dtype):
        log.warning(
            "Attention is by our Triton kernels, since flash-attn is broken (%s). "
            "Build it for this torch and GPU: pip uninstall flash-attn; %s --no-cache-dir",
            first_line(error),
            INSTALL,
        )
    else:
        log.info("Attention is by flash-attn, which is installed and suits the model")
        return True
    return False


def _is_plain(heads: AttentionConfig) -> bool:
    return heads.sinks is None and not heads.is_chunked and not heads.latent_size


def _takes_size(heads: AttentionConfig) -> bool:
    return heads.size <= 256 and heads.size % 8 == 0


def _try_out(heads: AttentionConfig, device: torch.device, dtype: torch.dtype) -> Exception | None:
    """Run a decode and a prefill, and return the error if either fails.

    A build for another torch fails when it is imported, but one for another GPU only when it is called.
    """
    cache = torch.zeros(1, PAGE_SIZE, 2, heads.num_kv_heads, heads.size, device=device, dtype=dtype)
    try:
        for num_tokens in 1, 2:
            batch = BatchBuffers(num_tokens, 1, 1, device).fill([Chunk([0] * num_tokens, start=0, pages=[0])])
            qkv = cache.new_zeros(num_tokens, sum(heads.widths))
            out = cache.new_empty(num_tokens, heads.widths[0])
            attend(qkv, heads, batch, cache, out)
    except Exception as error:
        return error
    return None


def suits(heads: AttentionConfig, batch: ForwardBatch) -> bool:
    """Say whether flash-attn should take this forward pass, or else our Triton kernels.

    It has only the causal mask and the sliding window, and no sinks or latents. And it splits a decode's keys by the
    longest possible sequence, so with a long context, a few short sequences would keep only a few processors busy.
    """
    if not (batch.is_causal and _is_plain(heads) and _takes_size(heads)):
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
