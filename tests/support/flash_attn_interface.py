"""A double of FlashAttention 3: its signature and its documented demands, computed by `reference`."""

from tests.support.flash_attn import attend, check_integers
from tests.support.simulated_gpu import as_one_launch


@as_one_launch
def flash_attn_with_kvcache(
    q, k_cache, v_cache, k=None, v=None, qv=None, rotary_cos=None, rotary_sin=None, cache_seqlens=None,
    cache_batch_idx=None, cache_leftpad=None, page_table=None, cu_seqlens_q=None, cu_seqlens_k_new=None,
    max_seqlen_q=None, rotary_seqlens=None, q_descale=None, k_descale=None, v_descale=None, softmax_scale=None,
    causal=False, window_size=(-1, -1), attention_chunk=0, softcap=0.0, rotary_interleaved=True,
    scheduler_metadata=None, num_splits=0, pack_gqa=None, sm_margin=0, return_softmax_lse=False,
):  # fmt: skip
    assert all(unused is None for unused in (k, v, qv, rotary_cos, rotary_sin, cache_batch_idx, cache_leftpad))
    assert (q.dim(), attention_chunk, return_softmax_lse) == (3, 0, False)
    check_integers(cache_seqlens, q, len(page_table))
    check_integers(cu_seqlens_q, q, len(page_table) + 1)
    counts = cu_seqlens_q.diff().tolist()
    assert (cu_seqlens_q[0], cu_seqlens_q[-1]) == (0, len(q))
    assert isinstance(max_seqlen_q, int)
    assert max_seqlen_q >= max(counts)
    options = softmax_scale, causal, window_size, softcap, None
    return attend(q, k_cache, v_cache, counts, cache_seqlens.tolist(), page_table, *options)
