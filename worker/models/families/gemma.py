"""Gemma's four generations."""

from dataclasses import replace
from typing import Any

from worker.kernels.operands import Routing
from worker.models.families.llama_like import like_llama, rotary_attention
from worker.models.families.parts import heads, refuse, windows
from worker.models.families.rope import rotaries
from worker.models.spec.mixers import AttentionSpec, QkNorm
from worker.models.spec.mlps import MlpSpec, MoeBesideMlpSpec
from worker.models.spec.model import ModelSpec, NormKind
from worker.models.spec.names import MlpNames, MoeNames, WeightNames

GEMMA_2 = WeightNames(
    after_attention_norm="post_attention_layernorm",
    mlp_norm="pre_feedforward_layernorm",
    after_mlp_norm="post_feedforward_layernorm",
)
GEMMA_4 = replace(
    GEMMA_2,
    layer_scale="layer_scalar",
    moe=MoeNames(
        router="router.proj",
        experts=MlpNames.under("experts.{}"),
        stacks=MlpNames.under("experts", "gate_up_proj", "down_proj"),
    ),
)


def _like_gemma2(config: Any, names: WeightNames, **changes: Any) -> ModelSpec:
    scales = {"embedding_scale": config.hidden_size**0.5, "logit_softcap": config.final_logit_softcapping}
    return like_llama(config, names, config.hidden_activation, **scales | changes)


def gemma(config: Any) -> ModelSpec:
    return like_llama(config, norm=NormKind.RMS_PLUS_ONE, embedding_scale=config.hidden_size**0.5)


def gemma2(config: Any) -> ModelSpec:
    attention = heads(config, scale=config.query_pre_attn_scalar**-0.5, softcap=config.attn_logit_softcapping or 0.0)
    mixers = rotary_attention(config, attention, windows=windows(config))
    return _like_gemma2(config, GEMMA_2, mixers=mixers, norm=NormKind.RMS_PLUS_ONE)


def gemma3(config: Any) -> ModelSpec:
    attention = heads(config, scale=config.query_pre_attn_scalar**-0.5)  # it ignores the softcap in its config
    mixers = rotary_attention(config, attention, windows=windows(config), qk_norm=QkNorm.SHARED)
    return replace(gemma2(config), mixers=mixers)


def gemma4(config: Any) -> ModelSpec:
    num_with_own_kv = config.num_hidden_layers - config.num_kv_shared_layers
    refuse(config.use_bidirectional_attention == "all", "attention that is not causal")
    refuse(num_with_own_kv == 0, "keys and values that come from another model")
    has_other_vocabulary = config.vocab_size_per_layer_input != config.vocab_size
    refuse(config.hidden_size_per_layer_input and has_other_vocabulary, "per-layer embeddings of only some tokens")

    # The last layers read the keys and values of the last earlier layer of their type.
    last_of_type = {layer_type: index for index, layer_type in enumerate(config.layer_types[:num_with_own_kv])}
    mixers = []
    mlps: list[MlpSpec | MoeBesideMlpSpec] = []
    for index, (rope, window) in enumerate(zip(rotaries(config), windows(config), strict=True)):
        shares_kv = index >= num_with_own_kv
        attention = AttentionSpec(
            heads(config.per_layer_config[index], scale=1.0, window=window),
            rope,
            QkNorm.SHARED,
            norms_values=True,
            keys_are_values=config.attention_k_eq_v and not window,
            is_always_causal=not window,
            kv_source=last_of_type[config.layer_types[index]] if shares_kv else None,
        )
        mixers.append(attention)
        size = config.intermediate_size * (2 if shares_kv and config.use_double_wide_mlp else 1)
        if config.enable_moe_block:
            routing = Routing(config.top_k_experts)
            mlps.append(MoeBesideMlpSpec(config.num_experts, config.moe_intermediate_size, routing, shared_size=size))
        else:
            mlps.append(MlpSpec(size))

    sharing_layers = range(num_with_own_kv, config.num_hidden_layers)
    return _like_gemma2(
        config,
        GEMMA_4,
        mixers=tuple(mixers),
        mlps=tuple(mlps),
        per_layer_size=config.hidden_size_per_layer_input or 0,
        spare_tensors=tuple(rf"layers\.{index}\.self_attn\.[kv]_(proj|norm)\..*" for index in sharing_layers),
    )
