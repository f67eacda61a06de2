"""Families with LayerNorm, biases and a plain MLP."""

from dataclasses import replace
from functools import partial
from typing import Any

from common.errors import StartupError
from worker.models.families.parts import alibi, attention_layers, dense_layers, heads, refuse, spec_of, windows
from worker.models.families.rope import rotaries, unscaled_frequencies
from worker.models.spec.mixers import QkNorm, RopeConfig
from worker.models.spec.model import Bias, ModelSpec, NormKind
from worker.models.spec.names import MlpNames, WeightNames

GPT_2 = WeightNames(
    embedding="transformer.wte",
    position_embedding="transformer.wpe",
    final_norm="transformer.ln_f",
    layers="transformer.h",
    attention_norm="ln_1",
    qkv=("attn.c_attn",),
    attention_out="attn.c_proj",
    mlp_norm="ln_2",
    mlp=MlpNames(("mlp.c_fc",), "mlp.c_proj"),
)
FALCON = WeightNames(
    embedding="transformer.word_embeddings",
    final_norm="transformer.ln_f",
    layers="transformer.h",
    qkv=("self_attention.query_key_value",),
    attention_out="self_attention.dense",
    mlp=MlpNames(("mlp.dense_h_to_4h",), "mlp.dense_4h_to_h"),
    grouped_qkv=True,
)


def _like_gpt(config: Any, names: WeightNames, activation: str, **changes: Any) -> ModelSpec:
    """Build the spec of a model that is like GPT-2, except for `changes`."""
    defaults = {
        "mixers": attention_layers(config),
        "mlps": dense_layers(config, getattr(config, "n_inner", None) or 4 * config.hidden_size),
        "norm_eps": changes.get("norm_eps") or config.layer_norm_epsilon,
        "norm": NormKind.LAYER,
        "biases": Bias.LAYERS,
        "gated_mlp": False,
    }
    return spec_of(config, names, activation, **defaults | changes)


def gpt2(config: Any) -> ModelSpec:
    refuse(config.scale_attn_by_inverse_layer_idx, "scale_attn_by_inverse_layer_idx")
    names = replace(GPT_2, transposed=True)
    attention = heads(config)
    if not config.scale_attn_weights:
        attention = replace(attention, scale=1.0)
    if getattr(config, "attention_head_type", None) == "multiquery":  # SantaCoder, as it was first published
        names = replace(names, qkv=("attn.q_attn", "attn.kv_attn"))
        attention = replace(attention, num_kv_heads=1)
    return _like_gpt(config, names, config.activation_function, mixers=attention_layers(config, attention))


def gpt_bigcode(config: Any) -> ModelSpec:
    attention = heads(config, num_kv_heads=1 if config.multi_query else config.n_head)
    if not config.scale_attn_weights:
        attention = replace(attention, scale=1)
    return _like_gpt(
        config, replace(GPT_2, grouped_qkv=True), config.activation_function, mixers=attention_layers(config, attention)
    )


def gptj(config: Any) -> ModelSpec:
    names = replace(
        GPT_2,
        position_embedding=None,
        qkv=("attn.q_proj", "attn.k_proj", "attn.v_proj"),
        attention_out="attn.out_proj",
        mlp_norm="ln_1",
        mlp=MlpNames(("mlp.fc_in",), "mlp.fc_out"),
    )
    rotary_dim = config.rotary_dim or heads(config).size
    rope = RopeConfig(partial(unscaled_frequencies, rotary_dim, 10000.0), interleaved=True)
    return _like_gpt(
        config,
        names,
        config.activation_function,
        mixers=attention_layers(config, rotaries=[rope] * config.n_layer),
        biases=Bias.MLP | Bias.NORM | Bias.HEAD,
        parallel_residual=True,
    )


def gpt_neox(config: Any) -> ModelSpec:
    names = replace(
        FALCON,
        embedding="gpt_neox.embed_in",
        final_norm="gpt_neox.final_layer_norm",
        head="embed_out",
        layers="gpt_neox.layers",
        qkv=("attention.query_key_value",),
        attention_out="attention.dense",
    )
    return _like_gpt(
        config,
        names,
        config.hidden_act,
        mixers=attention_layers(config, heads(config, num_kv_heads=config.num_attention_heads), rotaries(config)),
        mlps=dense_layers(config, config.intermediate_size),
        norm_eps=config.layer_norm_eps,
        biases=Bias.MLP | Bias.NORM | Bias.ATTENTION.when(config.attention_bias),
        parallel_residual=config.use_parallel_residual,
    )


def opt(config: Any) -> ModelSpec:
    refuse(config.word_embed_proj_dim != config.hidden_size, "a projection of the embedding")
    refuse(not config.do_layer_norm_before or config._remove_final_layer_norm, "a norm of the residual itself")
    refuse(not config.layer_norm_elementwise_affine, "a norm without weights")
    names = WeightNames(
        embedding="model.decoder.embed_tokens",
        position_embedding="model.decoder.embed_positions",
        position_offset=2,
        final_norm="model.decoder.final_layer_norm",
        layers="model.decoder.layers",
        attention_norm="self_attn_layer_norm",
        attention_out="self_attn.out_proj",
        mlp_norm="final_layer_norm",
        mlp=MlpNames(("fc1",), "fc2"),
    )
    biases = Bias.NORM | Bias.LAYERS.when(config.enable_bias)
    return _like_gpt(
        config,
        names,
        config.activation_function,
        mlps=dense_layers(config, config.ffn_dim),
        norm_eps=1e-5,
        biases=biases,
    )


def bloom(config: Any) -> ModelSpec:
    refuse(config.apply_residual_connection_post_layernorm, "a norm of the residual itself")
    names = replace(FALCON, embedding_norm="transformer.word_embeddings_layernorm")
    return _like_gpt(
        config, names, "gelu_new", mixers=attention_layers(config, heads(config, slopes=alibi(config.n_head)))
    )


def mpt(config: Any) -> ModelSpec:
    attention = config.attn_config
    if not attention.alibi or attention.qk_ln or attention.prefix_lm or not config.no_bias:
        # transformers ignores these, and would run another model.
        raise StartupError("MPT is served only with ALiBi, and without biases, qk_ln or prefix_lm")
    names = WeightNames(
        embedding="transformer.wte",
        final_norm="transformer.norm_f",
        layers="transformer.blocks",
        attention_norm="norm_1",
        qkv=("attn.Wqkv",),
        attention_out="attn.out_proj",
        mlp_norm="norm_2",
        mlp=MlpNames(("ffn.up_proj",), "ffn.down_proj"),
    )
    slopes = alibi(config.n_heads, max_bias=attention.alibi_bias_max)
    scaled_heads = heads(config, scale=attention.softmax_scale or heads(config).scale, slopes=slopes)
    return _like_gpt(
        config,
        names,
        "gelu",
        mixers=attention_layers(config, scaled_heads, clip_qkv=attention.clip_qkv),
        mlps=dense_layers(config, int(config.expansion_ratio * config.d_model)),
        biases=Bias.NONE,
    )


def falcon(config: Any) -> ModelSpec:
    is_new = config.new_decoder_architecture
    refuse(is_new and not config.parallel_attn, "Falcon's new layers in sequence")
    names = FALCON
    if is_new and config.num_ln_in_parallel_attn != 1:
        names = replace(names, attention_norm="ln_attn", mlp_norm="ln_mlp")
    elif config.parallel_attn:
        names = replace(names, mlp_norm="input_layernorm")
    if is_new:
        num_kv_heads = config.num_kv_heads
    elif config.multi_query:
        num_kv_heads = 1
    else:
        num_kv_heads = config.num_attention_heads
    slopes = alibi(config.num_attention_heads, config.head_dim**-0.5) if config.alibi else None
    attention = heads(config, num_kv_heads=num_kv_heads, slopes=slopes)
    return _like_gpt(
        config,
        names,
        config.activation,
        mixers=attention_layers(config, attention, rotaries=() if config.alibi else rotaries(config)),
        mlps=dense_layers(config, config.ffn_hidden_size),
        biases=Bias.NORM | Bias.LAYERS.when(config.bias),
        parallel_residual=config.parallel_attn,
    )


def phi(config: Any) -> ModelSpec:
    names = WeightNames(
        final_norm="model.final_layernorm",
        qk_norms=("self_attn.q_layernorm", "self_attn.k_layernorm"),
        attention_out="self_attn.dense",
        mlp_norm="input_layernorm",
        mlp=MlpNames(("mlp.fc1",), "mlp.fc2"),
    )
    return _like_gpt(
        config,
        names,
        config.hidden_act,
        mlps=dense_layers(config, config.intermediate_size),
        norm_eps=config.layer_norm_eps,
        mixers=attention_layers(
            config, rotaries=rotaries(config), qk_norm=QkNorm.SHARED if config.qk_layernorm else None
        ),
        biases=Bias.LAYERS | Bias.HEAD,
        parallel_residual=True,
    )


def starcoder2(config: Any) -> ModelSpec:
    return _like_gpt(
        config,
        WeightNames(mlp=MlpNames(("mlp.c_fc",), "mlp.c_proj")),
        config.hidden_act,
        mlps=dense_layers(config, config.intermediate_size),
        norm_eps=config.norm_epsilon,
        mixers=attention_layers(config, rotaries=rotaries(config), windows=windows(config)),
        biases=Bias.NORM | Bias.LAYERS.when(config.use_bias),
    )
