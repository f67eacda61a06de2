"""Families in which only some layers have attention, and the others a recurrent state."""

import math
from collections.abc import Sequence
from typing import Any

from worker.kernels.operands import Routing, Scoring
from worker.models.families.deepseek_like import grouped_sigmoid_routing
from worker.models.families.llama_like import granite_scales, like_llama, rotary_attention
from worker.models.families.parts import dense_layers, heads, refuse
from worker.models.families.rope import mrope_interleaved, rotaries
from worker.models.families.sparse import qwen_mlps
from worker.models.spec.mixers import AttentionSpec, GatedDeltaNetSpec, Mamba2Spec, MixerSpec, QkNorm, ShortConvSpec
from worker.models.spec.mlps import MlpSpec, MoeSpec
from worker.models.spec.model import Bias, ModelSpec, NormKind
from worker.models.spec.names import MlpNames, MoeNames, MtpNames, WeightNames

QWEN = WeightNames(moe=MoeNames(shared=MlpNames.under("mlp.shared_expert"), shared_gate="mlp.shared_expert_gate"))
QWEN_MTP = MtpNames("mtp.layers", 0, "mtp.pre_fc_norm_embedding", "mtp.pre_fc_norm_hidden", "mtp.fc", "mtp.norm")
NEMOTRON_H = WeightNames(
    embedding="backbone.embeddings",
    final_norm="backbone.norm_f",
    layers="backbone.layers",
    attention_norm="norm",
    qkv=("mixer.q_proj", "mixer.k_proj", "mixer.v_proj"),
    attention_out="mixer.o_proj",
    recurrent="mixer",
    mlp_norm="norm",
    mlp=MlpNames.under("mixer", "up_proj", "down_proj"),
    moe=MoeNames(
        router="mixer.gate",
        router_bias="mixer.gate.e_score_correction_bias",
        experts=MlpNames.under("mixer.experts.{}", "up_proj", "down_proj"),
        shared=MlpNames.under("mixer.shared_experts", "up_proj", "down_proj"),
    ),
)
GRANITE_MLP = MlpNames.under("shared_mlp", "input_linear", "output_linear")
GRANITE_HYBRID = WeightNames(
    recurrent="mamba",
    mlp=GRANITE_MLP,
    moe=MoeNames(
        router="block_sparse_moe.router.layer",
        stacks=MlpNames.under("block_sparse_moe", "input_linear.weight", "output_linear.weight"),
        shared=GRANITE_MLP,
    ),
)
LFM2 = WeightNames(
    final_norm="model.embedding_norm",
    attention_norm="operator_norm",
    qk_norms=("self_attn.q_layernorm", "self_attn.k_layernorm"),
    attention_out="self_attn.out_proj",
    recurrent="conv",
    mlp_norm="ffn_norm",
    mlp=MlpNames.under("feed_forward", "w1", "w3", "w2"),
    moe=MoeNames(
        router="feed_forward.gate",
        router_bias="feed_forward.expert_bias",
        experts=MlpNames.under("feed_forward.experts.{}", "w1", "w3", "w2"),
    ),
)


def _interleave(config: Any, attention: Sequence[AttentionSpec], recurrent: MixerSpec) -> tuple[MixerSpec, ...]:
    """Take each layer's attention where the config's layer types have it, and the recurrent mixer elsewhere."""
    layers = zip(attention, config.layer_types, strict=True)
    return tuple(layer if layer_type == "full_attention" else recurrent for layer, layer_type in layers)


def _check_mamba(config: Any, activation: str) -> None:
    refuse(activation != "silu", f"the activation {activation} in a convolution")
    refuse(tuple(config.time_step_limit) != (0, math.inf), "a time_step_limit")


def _like_qwen3_next(config: Any, is_grouped: bool, mrope_axes: tuple[int, ...] = (), **changes: Any) -> ModelSpec:
    refuse(config.hidden_act != "silu", f"the activation {config.hidden_act} in a convolution")
    ropes = rotaries(config, mrope_axes=mrope_axes)
    attention = rotary_attention(config, rotaries=ropes, qk_norm=QkNorm.SHARED, has_output_gate=True)
    delta_net = GatedDeltaNetSpec(
        num_heads=config.linear_num_value_heads,
        num_key_heads=config.linear_num_key_heads,
        key_size=config.linear_key_head_dim,
        value_size=config.linear_value_head_dim,
        num_taps=config.linear_conv_kernel_dim,
        is_grouped=is_grouped,
    )
    mixers = _interleave(config, attention, delta_net)
    return like_llama(config, QWEN, mixers=mixers, norm=NormKind.RMS_PLUS_ONE, mtp=QWEN_MTP, **changes)


def qwen3_next(config: Any) -> ModelSpec:
    mlps = qwen_mlps(config, config.norm_topk_prob, config.shared_expert_intermediate_size)
    return _like_qwen3_next(config, is_grouped=True, mlps=mlps)


def qwen3_5(config: Any, **changes: Any) -> ModelSpec:
    return _like_qwen3_next(config, is_grouped=False, mrope_axes=mrope_interleaved(config, (11, 11, 10)), **changes)


def qwen3_5_moe(config: Any) -> ModelSpec:
    routing = Routing(config.num_experts_per_tok)
    shared_size = config.shared_expert_intermediate_size
    experts = MoeSpec(config.num_experts, config.moe_intermediate_size, routing, shared_size=shared_size)
    return qwen3_5(config, mlps=(experts,) * config.num_hidden_layers)


def nemotron_h(config: Any) -> ModelSpec:
    """Each layer has just one block: Mamba-2, attention with no positions, an MLP or experts."""
    _check_mamba(config, config.mamba_hidden_act)
    refuse(config.mlp_bias and "moe" in config.layer_types, "biases in only some of the experts")
    mamba = Mamba2Spec(
        config.mamba_num_heads, config.n_groups, config.ssm_state_size, config.mamba_head_dim, config.conv_kernel
    )
    experts = MoeSpec(
        num_experts=config.n_routed_experts,
        size=config.moe_intermediate_size,
        routing=grouped_sigmoid_routing(config),
        routed_scale=config.routed_scaling_factor,
        latent_size=config.moe_latent_size or 0,
        shared_size=config.moe_shared_expert_intermediate_size,
    )
    mixers = {"linear_attention": mamba, "full_attention": AttentionSpec(heads(config))}
    mlps = {"mlp": MlpSpec(config.intermediate_size), "moe": experts}
    biases = Bias.RECURRENT.when(config.use_bias) | Bias.CONVOLUTION.when(config.use_conv_bias)
    return like_llama(
        config,
        NEMOTRON_H,
        config.mlp_hidden_act,
        mixers=tuple(map(mixers.get, config.layer_types)),
        mlps=tuple(map(mlps.get, config.layer_types)),
        norm_eps=config.layer_norm_epsilon,
        biases=biases | Bias.MLP.when(config.mlp_bias),
        gated_mlp=False,
    )


def granite_hybrid(config: Any) -> ModelSpec:
    _check_mamba(config, config.hidden_act)
    ropes = rotaries(config) if config.position_embedding_type == "rope" else ()
    attention = rotary_attention(config, heads(config, scale=config.attention_multiplier), rotaries=ropes)
    mamba = Mamba2Spec(
        config.mamba_n_heads, config.mamba_n_groups, config.mamba_d_state, config.mamba_d_head, config.mamba_d_conv
    )
    mlp: MlpSpec | MoeSpec = MlpSpec(config.shared_intermediate_size)
    if config.num_local_experts:
        routing = Routing(config.num_experts_per_tok)
        mlp = MoeSpec(config.num_local_experts, config.intermediate_size, routing, shared_size=mlp.size)
    biases = Bias.RECURRENT.when(config.mamba_proj_bias) | Bias.CONVOLUTION.when(config.mamba_conv_bias)
    return like_llama(
        config,
        GRANITE_HYBRID,
        mixers=_interleave(config, attention, mamba),
        mlps=(mlp,) * config.num_hidden_layers,
        biases=biases | Bias.ATTENTION.when(config.attention_bias),
        **granite_scales(config),
    )


def _like_lfm2(config: Any, mlps: tuple[MlpSpec | MoeSpec, ...]) -> ModelSpec:
    mixers = _interleave(config, rotary_attention(config, qk_norm=QkNorm.SHARED), ShortConvSpec(config.conv_L_cache))
    biases = (Bias.RECURRENT | Bias.CONVOLUTION).when(config.conv_bias)
    return like_llama(config, LFM2, "silu", mixers=mixers, mlps=mlps, norm_eps=config.norm_eps, biases=biases)


def lfm2(config: Any) -> ModelSpec:
    size = config.intermediate_size
    if config.block_auto_adjust_ff_dim:
        size = int(2 * size / 3)
        if config.block_ffn_dim_multiplier is not None:
            size = int(config.block_ffn_dim_multiplier * size)
            size += -size % config.block_multiple_of
    return _like_lfm2(config, dense_layers(config, size))


def lfm2_moe(config: Any) -> ModelSpec:
    refuse(not config.use_expert_bias, "LFM2's experts without a bias")
    routing = Routing(config.num_experts_per_tok, Scoring.SIGMOID, config.norm_topk_prob)
    experts = MoeSpec(config.num_experts, config.moe_intermediate_size, routing, config.routed_scaling_factor)
    dense = MlpSpec(config.intermediate_size)
    layers = range(config.num_hidden_layers)
    return _like_lfm2(config, tuple(dense if index < config.num_dense_layers else experts for index in layers))
