"""Families whose MLPs are mixtures of experts."""

from dataclasses import replace
from typing import Any

from worker.kernels.operands import SWIGLU_ALPHA, Activation, Routing, Scoring
from worker.models.families.llama_like import like_llama, mistral, qwen3, qwen3_vl, rotary_attention
from worker.models.families.parts import heads, refuse, windows
from worker.models.families.rope import rotaries
from worker.models.spec.mixers import AttentionSpec, QkNorm, QueryScaling
from worker.models.spec.mlps import MlpSpec, MoeSpec
from worker.models.spec.model import Bias, ModelSpec, NormKind
from worker.models.spec.names import MlpNames, MoeNames, WeightNames

MIXTRAL = MoeNames(
    router="block_sparse_moe.gate", experts=MlpNames.under("block_sparse_moe.experts.{}", "w1", "w3", "w2")
)
LLAMA_4 = WeightNames(
    mlp=MlpNames.under("feed_forward"),
    moe=MoeNames(
        router="feed_forward.router",
        experts=MlpNames.under("feed_forward.experts.{}"),
        stacks=MlpNames.under("feed_forward.experts", "gate_up_proj", "down_proj"),
        shared=MlpNames.under("feed_forward.shared_expert"),
    ),
)


def _all_sparse(config: Any, routing: Routing) -> tuple[MoeSpec, ...]:
    return (MoeSpec(config.num_local_experts, config.intermediate_size, routing),) * int(config.num_hidden_layers)


def mixtral(config: Any) -> ModelSpec:
    mlps = _all_sparse(config, Routing(config.num_experts_per_tok))
    return replace(mistral(config), names=WeightNames(moe=MIXTRAL), mlps=mlps)


def phimoe(config: Any) -> ModelSpec:
    return like_llama(
        config,
        WeightNames(moe=MIXTRAL),
        mixers=rotary_attention(config, windows=windows(config)),
        mlps=_all_sparse(config, Routing(top_k=2, scoring=Scoring.SPARSE_MIXER, jitter=config.router_jitter_noise)),
        norm=NormKind.LAYER,
        biases=Bias.NORM | Bias.ATTENTION.when(config.attention_bias) | Bias.HEAD.when(config.lm_head_bias),
    )


def minimax_m2(config: Any) -> ModelSpec:
    return like_llama(
        config,
        WeightNames(moe=replace(MIXTRAL, router_bias="block_sparse_moe.e_score_correction_bias")),
        mixers=rotary_attention(config, qk_norm=QkNorm.WHOLE),
        mlps=_all_sparse(config, Routing(config.num_experts_per_tok, Scoring.SIGMOID)),
        biases=Bias.NONE,
    )


def gpt_oss(config: Any) -> ModelSpec:
    refuse(config.swiglu_alpha != SWIGLU_ALPHA, f"a swiglu_alpha of {config.swiglu_alpha}")
    spec = like_llama(
        config,
        WeightNames(moe=MoeNames(router="mlp.router", stacks_are_interleaved=True)),
        mixers=rotary_attention(config, windows=windows(config), has_sinks=True),
        mlps=_all_sparse(config, Routing(config.num_experts_per_tok)),
        biases=Bias.MLP | Bias.ROUTER | Bias.ATTENTION.when(config.attention_bias),
    )
    return replace(spec, activation=Activation.CLAMPED_SWIGLU, activation_limit=config.swiglu_limit)


def qwen_mlps(config: Any, renormalize: bool, shared_size: int = 0) -> tuple[MlpSpec | MoeSpec, ...]:
    """Give experts to every `decoder_sparse_step`th layer that is not in `mlp_only_layers`."""
    routing = Routing(config.num_experts_per_tok, renormalize=renormalize)
    experts = MoeSpec(config.num_experts, config.moe_intermediate_size, routing, shared_size=shared_size)
    mlps: list[MlpSpec | MoeSpec] = []
    for index in range(config.num_hidden_layers):
        is_between_sparse = (index + 1) % config.decoder_sparse_step
        is_dense = is_between_sparse or index in config.mlp_only_layers or not config.num_experts
        mlps.append(MlpSpec(config.intermediate_size) if is_dense else experts)
    return tuple(mlps)


def qwen3_moe(config: Any) -> ModelSpec:
    return replace(qwen3(config), mlps=qwen_mlps(config, config.norm_topk_prob))


def qwen3_vl_moe(config: Any) -> ModelSpec:
    return replace(qwen3_vl(config), mlps=qwen_mlps(config, renormalize=True))


def llama4(config: Any) -> ModelSpec:
    rope = rotaries(config, interleaved=True)[0]
    refuse(config.moe_layers and config.num_experts_per_tok != 1, "inputs weighted for each of several experts")
    # Its norm comes after RoPE, which is the same as before it unless RoPE changes a head's length.
    refuse(config.use_qk_norm and rope.frequencies_for(1).magnitude != 1, "a norm after a RoPE that scales")
    scaling = QueryScaling(config.attn_scale, config.floor_scale, offset=1) if config.attn_temperature_tuning else None

    mixers = []
    for layer_type, uses_rope in zip(config.layer_types, config.no_rope_layers, strict=True):  # 1 means with RoPE
        attention = heads(config)
        if layer_type == "chunked_attention":
            attention = replace(attention, window=config.attention_chunk_size, is_chunked=True)
        if uses_rope:
            mixers.append(AttentionSpec(attention, rope, QkNorm.UNWEIGHTED if config.use_qk_norm else None))
        else:
            mixers.append(AttentionSpec(attention, query_scaling=scaling))

    size = config.intermediate_size
    routing = Routing(top_k=1, scoring=Scoring.SIGMOID, renormalize=False)
    experts = MoeSpec(config.num_local_experts, size, routing, weighs_inputs=True, shared_size=size)
    dense = MlpSpec(config.intermediate_size_mlp)
    mlps = tuple(experts if index in config.moe_layers else dense for index in range(config.num_hidden_layers))
    return like_llama(config, LLAMA_4, mixers=tuple(mixers), mlps=mlps)
