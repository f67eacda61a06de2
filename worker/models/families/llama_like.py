"""Dense families with rotary positions and a gated MLP."""

from dataclasses import replace
from typing import Any

from worker.kernels.operands import AttentionConfig
from worker.models.families.parts import attention_layers, dense_layers, heads, spec_of, windows
from worker.models.families.rope import mrope_in_sections, mrope_interleaved, rotaries
from worker.models.spec.mixers import AttentionSpec, QkNorm, QueryScaling
from worker.models.spec.model import Bias, ModelSpec, NormKind
from worker.models.spec.names import MlpNames, WeightNames

LLAMA = WeightNames()


def like_llama(config: Any, names: WeightNames = LLAMA, activation: str = "", **changes: Any) -> ModelSpec:
    """Build the spec of a model that is like Llama, except for `changes`."""
    defaults = {
        "mixers": changes.get("mixers") or rotary_attention(config),
        "mlps": changes.get("mlps") or dense_layers(config, config.intermediate_size),
        "norm_eps": changes.get("norm_eps") or config.rms_norm_eps,
        "biases": Bias.ATTENTION.when(getattr(config, "attention_bias", False)),
    }
    return spec_of(config, names, activation or config.hidden_act, **defaults | changes)


def rotary_attention(
    config: Any, attention: AttentionConfig | None = None, **changes: Any
) -> tuple[AttentionSpec, ...]:
    """As `attention_layers`, by default with the config's RoPE."""
    changes.setdefault("rotaries", rotaries(config))
    return attention_layers(config, attention, **changes)


def llama(config: Any) -> ModelSpec:
    return like_llama(config, biases=Bias.ATTENTION.when(config.attention_bias) | Bias.MLP.when(config.mlp_bias))


def mistral(config: Any) -> ModelSpec:
    return like_llama(config, mixers=rotary_attention(config, windows=windows(config)), biases=Bias.NONE)


def ministral3(config: Any) -> ModelSpec:
    rope = config.rope_parameters
    scaling = QueryScaling(rope["llama_4_scaling_beta"], rope["original_max_position_embeddings"])
    return replace(mistral(config), mixers=rotary_attention(config, windows=windows(config), query_scaling=scaling))


def smollm3(config: Any) -> ModelSpec:
    # In spite of its name, `no_rope_layers` has a 1 for each layer with RoPE.
    ropes = [
        rope if uses_rope else None for rope, uses_rope in zip(rotaries(config), config.no_rope_layers, strict=False)
    ]
    sizes = windows(config) if config.use_sliding_window else ()
    return replace(llama(config), mixers=rotary_attention(config, rotaries=ropes, windows=sizes))


def qwen2(config: Any) -> ModelSpec:
    return like_llama(config, mixers=rotary_attention(config, windows=windows(config)), biases=Bias.QKV)


def qwen2_vl(config: Any) -> ModelSpec:
    axes = mrope_in_sections(config.rope_parameters.get("mrope_section", (16, 24, 24)))
    mixers = rotary_attention(config, rotaries=rotaries(config, mrope_axes=axes), windows=windows(config))
    return replace(qwen2(config), mixers=mixers)


def qwen3(config: Any) -> ModelSpec:
    return like_llama(config, mixers=rotary_attention(config, windows=windows(config), qk_norm=QkNorm.SHARED))


def qwen3_vl(config: Any) -> ModelSpec:
    ropes = rotaries(config, mrope_axes=mrope_interleaved(config, (24, 20, 20)))
    return like_llama(config, mixers=rotary_attention(config, rotaries=ropes, qk_norm=QkNorm.SHARED))


def phi3(config: Any) -> ModelSpec:
    names = WeightNames(qkv=("self_attn.qkv_proj",), mlp=MlpNames.under("mlp", "gate_up_proj", "down_proj"))
    return replace(mistral(config), names=names)


def granite(config: Any) -> ModelSpec:
    mixers = rotary_attention(config, heads(config, scale=config.attention_multiplier))
    return replace(llama(config), mixers=mixers, **granite_scales(config))


def granite_scales(config: Any) -> dict[str, Any]:
    return {
        "embedding_scale": config.embedding_multiplier,
        "residual_scale": config.residual_multiplier,
        "logit_scale": 1 / config.logits_scaling,
    }


def cohere(config: Any) -> ModelSpec:
    qk_norm = QkNorm.PER_HEAD if config.use_qk_norm else None
    return like_llama(
        config,
        WeightNames(mlp_norm="input_layernorm"),
        mixers=rotary_attention(config, rotaries=rotaries(config, interleaved=True), qk_norm=qk_norm),
        norm=NormKind.LAYER,
        norm_eps=config.layer_norm_eps,
        parallel_residual=True,
        logit_scale=config.logit_scale,
    )


def olmo2(config: Any) -> ModelSpec:
    names = WeightNames(
        attention_norm=None,
        after_attention_norm="post_attention_layernorm",
        mlp_norm=None,
        after_mlp_norm="post_feedforward_layernorm",
    )
    return like_llama(config, names, mixers=rotary_attention(config, qk_norm=QkNorm.WHOLE))
