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
YARN = {"rope_type": "yarn", "rope_theta": 1e4, "factor": 128.0, "original_max_position_embeddings": 64}
GEMMA_4 = WINDOW | {"head_dim": 14, "global_head_dim": 24, "vocab_size_per_layer_input": 403, "num_hidden_layers": 4}
GEMMA_4 |= {"layer_types": ["sliding_attention", "full_attention"] * 2, "hidden_size_per_layer_input": 0}
LLAMA_4 = {"head_dim": 12, "num_local_experts": 3, "intermediate_size_mlp": 70, "attention_chunk_size": 50}
LLAMA_4 |= {"floor_scale": 30, "no_rope_layer_interval": 2, "interleave_moe_layer_step": 2}
# Three shards each have nine of these, and slices of the fewer experts in other variants.
GROUPED_EXPERTS = {"n_routed_experts": 27, "n_group": 3, "topk_group": 2, "num_experts_per_tok": 4}
GROUPED_EXPERTS |= {"moe_intermediate_size": 21, "routed_scaling_factor": 1.5}
LATENT = {"kv_lora_rank": 22, "q_lora_rank": 19, "qk_rope_head_dim": 6, "qk_nope_head_dim": 7, "v_head_dim": 9}
LATENT |= {"num_key_value_heads": 6}
DEEPSEEK = LATENT | GROUPED_EXPERTS | {"first_k_dense_replace": 1}
DEEPSEEK_V2 = DEEPSEEK | {"qk_nope_head_dim": 8}  # transformers takes its pairs as complex numbers
DELTA_NET = {"linear_num_key_heads": 2, "linear_num_value_heads": 6, "linear_key_head_dim": 7, "head_dim": 24}
DELTA_NET |= {"linear_value_head_dim": 19, "num_hidden_layers": 3}
DELTA_NET |= {"layer_types": ["linear_attention", "full_attention", "linear_attention"]}
QWEN_EXPERTS = {"num_experts": 7, "num_experts_per_tok": 3, "moe_intermediate_size": 21}
SHARED_QWEN_EXPERTS = QWEN_EXPERTS | {"shared_expert_intermediate_size": 33}
NEMOTRON = {"head_dim": 12, "mamba_num_heads": 6, "mamba_head_dim": 19, "ssm_state_size": 7, "chunk_size": 16}
NEMOTRON |= GROUPED_EXPERTS | {"moe_shared_expert_intermediate_size": 33}
GRANITE = {"embedding_multiplier": 3, "residual_multiplier": 0.3, "attention_multiplier": 0.2, "logits_scaling": 2}
GRANITE_HYBRID = GRANITE | {"layer_types": ["linear_attention", "full_attention"], "shared_intermediate_size": 33}
GRANITE_HYBRID |= {"mamba_n_heads": 6, "mamba_d_head": 20, "mamba_d_state": 7, "mamba_chunk_size": 16}
LFM2 = {"layer_types": ["conv", "full_attention"]}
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
    "granite": GRANITE,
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
    "ministral3": {"head_dim": 12, "rope_parameters": YARN | {"llama_4_scaling_beta": 0.5}},
    "smollm3": {"no_rope_layer_interval": 2},
    "smollm3-windows": WINDOW | {"no_rope_layer_interval": 2, "use_sliding_window": True},
    "gpt_oss": WINDOW | {"head_dim": 12, "num_local_experts": 5, "swiglu_limit": 1.5, "rope_parameters": YARN},
    "gpt_oss-square-experts": WINDOW | {"head_dim": 12, "num_local_experts": 24, "intermediate_size": 60},
    "glm4_moe": GROUPED_EXPERTS | {"head_dim": 12, "attention_bias": True, "use_qk_norm": True, "n_shared_experts": 2},
    "minimax_m2": {"head_dim": 12, "rotary_dim": 6, "num_local_experts": 9, "num_experts_per_tok": 3},
    "llama4_text": LLAMA_4 | {"rope_parameters": LLAMA3},
    "llama4_text-unnormed": LLAMA_4 | {"use_qk_norm": False, "interleave_moe_layer_step": 1},
    "llama4_text-dense": LLAMA_4 | {"moe_layers": [], "num_local_experts": 0, "num_experts_per_tok": 0},
    "gemma4_text": GEMMA_4
    | {"attention_k_eq_v": True, "num_global_key_value_heads": 1, "final_logit_softcapping": 3.0},
    "gemma4_text-per-layer": GEMMA_4
    | {"hidden_size_per_layer_input": 11, "num_kv_shared_layers": 2, "use_double_wide_mlp": True},
    "gemma4_text-experts": GEMMA_4
    | {"enable_moe_block": True, "num_experts": 7, "top_k_experts": 3, "moe_intermediate_size": 21},
    "deepseek_v2": DEEPSEEK_V2 | {"topk_method": "group_limited_greedy", "attention_bias": True},
    "deepseek_v2-lite": DEEPSEEK_V2 | {"q_lora_rank": None, "n_routed_experts": 7},
    "deepseek_v3": DEEPSEEK | {"rope_parameters": YARN | {"mscale": 1.0, "mscale_all_dim": 0.7}},
    "deepseek_v3-halves": DEEPSEEK | {"rope_interleave": False, "norm_topk_prob": False},
    "glm4_moe_lite": LATENT | GROUPED_EXPERTS,
    "qwen3_next": DELTA_NET | SHARED_QWEN_EXPERTS | {"mlp_only_layers": [1]},
    "qwen3_5_text": DELTA_NET,
    "qwen3_5_moe_text": DELTA_NET | SHARED_QWEN_EXPERTS,
    "nemotron_h": NEMOTRON | {"hybrid_override_pattern": "M-*M-", "n_groups": 2, "use_bias": True, "mlp_bias": True},
    "nemotron_h-experts": NEMOTRON | {"hybrid_override_pattern": "ME*E", "n_groups": 3},
    "nemotron_h-latent-experts": NEMOTRON | {"hybrid_override_pattern": "ME*", "n_groups": 1, "moe_latent_size": 25},
    "granitemoehybrid": GRANITE_HYBRID | {"num_local_experts": 5},
    "granitemoehybrid-dense": GRANITE_HYBRID | {"num_local_experts": 0, "position_embedding_type": "rope"},
    "lfm2": LFM2 | {"conv_bias": True, "block_multiple_of": 10},
    "lfm2_moe": LFM2 | QWEN_EXPERTS | {"num_dense_layers": 1, "routed_scaling_factor": 1.5},
}
VARIANTS = {name: {"family": name.partition("-")[0]} | changes for name, changes in VARIANTS.items()}
