"""What `save_tiny` is given for each family and layout of the decoder."""

import torch

LLAMA3 = {
    "rope_type": "llama3",
    "rope_theta": 5e5,
    "factor": 8.0,
    "low_freq_factor": 1.0,
    "high_freq_factor": 4.0,
    "original_max_position_embeddings": 64,
}
WINDOW = {"sliding_window": 20}
GEMMA = WINDOW | {"head_dim": 14, "query_pre_attn_scalar": 9, "attn_logit_softcapping": 2.0}
GEMMA |= {"final_logit_softcapping": 3.0, "layer_types": ["sliding_attention", "full_attention"]}
GEMMA_3_ROTARY = {
    "sliding_attention": {"rope_type": "default", "rope_theta": 100.0},
    "full_attention": {"rope_type": "linear", "rope_theta": 1e5, "factor": 8.0},
}
QWEN_WINDOW = WINDOW | {"use_sliding_window": True, "max_window_layers": 1}
NEW_FALCON = {"new_decoder_architecture": True, "num_kv_heads": 2}
# transformers rounds Falcon's ALiBi to bfloat16, which is exact for four heads.
FALCON_RW = {
    "alibi": True,
    "hidden_size": 56,
    "num_attention_heads": 4,
    "multi_query": False,
    "parallel_attn": False,
    "bias": True,
}
VARIANTS = {
    "llama": {},
    "llama-bfloat16-in-shards": {"dtype": torch.bfloat16, "shard_size": "50KB"},
    "llama-float16-tied": {"dtype": torch.float16, "tie_word_embeddings": True},
    "llama-biases-wide-heads": {"attention_bias": True, "mlp_bias": True, "head_dim": 20, "hidden_act": "gelu"},
    "llama-llama3-rotary": {"rope_parameters": LLAMA3},
    "llama-linear-rotary": {"rope_parameters": {"rope_type": "linear", "rope_theta": 1e4, "factor": 2.0}},
    "llama-yarn-rotary": {"rope_parameters": {"rope_type": "yarn", "rope_theta": 1e4, "factor": 4.0}},
    "mistral": WINDOW | {"head_dim": 12},
    "qwen2": QWEN_WINDOW,
    "qwen3": QWEN_WINDOW | {"head_dim": 18, "attention_bias": True},
    "gemma": {"head_dim": 14},
    "gemma2": GEMMA,
    "gemma3_text": GEMMA | {"rope_parameters": GEMMA_3_ROTARY},
    "phi": {"partial_rotary_factor": 0.4},
    "phi-normed-tied": {"partial_rotary_factor": 0.6, "qk_layernorm": True, "tie_word_embeddings": True},
    "phi3": WINDOW,
    "phi3-partial": {"partial_rotary_factor": 0.8},
    "granite": {
        "embedding_multiplier": 3,
        "residual_multiplier": 0.3,
        "attention_multiplier": 0.2,
        "logits_scaling": 2,
    },
    "cohere": {"logit_scale": 0.5},
    "cohere-normed": {"logit_scale": 0.5, "use_qk_norm": True, "attention_bias": True},
    "olmo2": {},
    "gpt2": {},
    "gpt2-untied-unscaled": {"tie_word_embeddings": False, "scale_attn_weights": False, "n_inner": 50},
    "gptj": {},
    "gpt_neox": {"rotary_pct": 0.4},
    "gpt_neox-sequential": {"rotary_pct": 1.0, "use_parallel_residual": False, "attention_bias": False},
    "opt": {},
    "opt-unbiased": {"enable_bias": False},
    "bloom": {},
    "mpt": {},
    "mpt-clipped": {"attn_config": {"clip_qkv": 1.0, "softmax_scale": 0.2}},
    "gpt_bigcode": {},
    "gpt_bigcode-all-heads": {"multi_query": False},
    "starcoder2": WINDOW,
    "falcon-7b": {},
    "falcon-40b": NEW_FALCON,
    "falcon-11b": NEW_FALCON | {"num_ln_in_parallel_attn": 1, "ffn_hidden_size": 50},
    "falcon-rw": FALCON_RW,
    "mixtral": WINDOW | {"num_local_experts": 3},
    "qwen3_moe": {"num_experts": 19, "num_experts_per_tok": 4, "moe_intermediate_size": 21, "norm_topk_prob": True},
    "qwen3_moe-partly-dense": {"num_experts": 9, "moe_intermediate_size": 21, "decoder_sparse_step": 2},
    "phimoe": WINDOW
    | {"num_local_experts": 5, "router_jitter_noise": 0.2, "attention_bias": True, "lm_head_bias": True},
}
VARIANTS = {name: {"family": name.partition("-")[0]} | changes for name, changes in VARIANTS.items()}
