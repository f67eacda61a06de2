"""A double of flash-attn 2.8: its signatures and its documented demands, computed by `reference`."""

import torch

from tests.support.simulated_gpu import as_one_launch
from worker.kernels.batch import Chunk
from worker.kernels.batch_buffers import BatchBuffers
from worker.kernels.operands import AttentionConfig
from worker.kernels.reference.backend import ReferenceKernels

calls = []


@as_one_launch
def flash_attn_varlen_func(
    q, k, v, cu_seqlens_q, cu_seqlens_k, max_seqlen_q, max_seqlen_k, dropout_p=0.0, softmax_scale=None, causal=False,
    window_size=(-1, -1), softcap=0.0, alibi_slopes=None, deterministic=False, return_attn_probs=False,
    block_table=None,
):  # fmt: skip
    calls.append("varlen")
    assert (q.dim(), dropout_p, return_attn_probs) == (3, 0, False)
    for totals, longest in (cu_seqlens_q, max_seqlen_q), (cu_seqlens_k, max_seqlen_k):
        check_integers(totals, q, len(block_table) + 1)
        assert totals[0] == 0
        assert isinstance(longest, int)
        assert longest >= totals.diff().max()
    assert cu_seqlens_q[-1] == len(q)
    assert k.shape[1] % 256 == 0
    options = softmax_scale, causal, window_size, softcap, alibi_slopes
    return attend(q, k, v, cu_seqlens_q.diff().tolist(), cu_seqlens_k.diff().tolist(), block_table, *options)


@as_one_launch
def flash_attn_with_kvcache(
    q, k_cache, v_cache, k=None, v=None, rotary_cos=None, rotary_sin=None, cache_seqlens=None, cache_batch_idx=None,
    cache_leftpad=None, block_table=None, softmax_scale=None, causal=False, window_size=(-1, -1), softcap=0.0,
    rotary_interleaved=True, alibi_slopes=None, num_splits=0, return_softmax_lse=False,
):  # fmt: skip
    calls.append("kvcache")
    assert all(unused is None for unused in (k, v, rotary_cos, rotary_sin, cache_batch_idx, cache_leftpad))
    assert (q.dim(), len(q), return_softmax_lse) == (4, len(block_table), False)
    check_integers(cache_seqlens, q, len(q))
    assert k_cache.shape[1] % 256 == 0
    counts = [q.shape[1]] * len(q)
    options = softmax_scale, causal, window_size, softcap, alibi_slopes
    out = attend(q.flatten(0, 1), k_cache, v_cache, counts, cache_seqlens.tolist(), block_table, *options)
    return out.view(q.shape)


def check_integers(tensor, q, length):
    assert (tensor.dtype, tensor.device, len(tensor), tensor.stride(-1)) == (torch.int32, q.device, length, 1)


def attend(q, k, v, counts, lengths, table, scale, causal, window, softcap, slopes):
    _, num_query_heads, size = q.shape
    _, page_size, num_kv_heads, _ = k.shape
    assert q.dtype == k.dtype == v.dtype in (torch.float16, torch.bfloat16)
    assert k.shape == v.shape
    assert k.shape[3] == size
    assert num_query_heads % num_kv_heads == 0
    assert size % 8 == 0
    assert size <= 256
    assert q.stride(-1) == k.stride(-1) == v.stride(-1) == 1
    assert slopes is None or (slopes.dtype, slopes.shape, slopes.device) == (
        torch.float32,
        (num_query_heads,),
        q.device,
    )
    assert causal
    assert window[1] <= 0
    check_integers(table, q, len(counts))

    window_length = window[0] + 1  # flash-attn does not count the token itself
    heads = AttentionConfig(num_query_heads, num_kv_heads, size, scale or size**-0.5, window_length, softcap, slopes)
    out = q.new_empty(len(q), num_query_heads * size, dtype=torch.float32)
    kernels = ReferenceKernels(q.device, torch.float32)
    kernels.page_size = page_size
    chunks = [
        Chunk([0] * count, length - count, pages)
        for count, length, pages in zip(counts, lengths, table.tolist(), strict=True)
    ]
    batch = BatchBuffers(len(q), len(chunks), table.shape[1], q.device).fill(chunks)
    kernels.attend(q.flatten(1).float(), heads, batch, torch.stack([k, v], dim=2).float(), out)
    return out.to(q.dtype).view(q.shape)
