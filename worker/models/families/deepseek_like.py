"""DeepSeek, and the families that took over its experts or its latent attention."""

import math
from dataclasses import replace
from typing import Any

from worker.kernels.operands import Routing, Scoring
from worker.models.families.llama_like import like_llama, rotary_attention
from worker.models.families.parts import refuse
from worker.models.families.rope import rotaries
from worker.models.spec.mixers import LatentAttentionSpec, QkNorm
from worker.models.spec.mlps import MlpSpec, MoeSpec
from worker.models.spec.model import Bias, ModelSpec
from worker.models.spec.names import MoeNames, MtpNames, WeightNames

DEEPSEEK_V3 = WeightNames(moe=MoeNames(router_bias="mlp.gate.e_score_correction_bias"))


def grouped_sigmoid_routing(config: Any) -> Routing:
    groups = {"num_groups": config.n_group, "top_groups": config.topk_group}
    return Routing(config.num_experts_per_tok, Scoring.SIGMOID, bool(config.norm_topk_prob), **groups)


def _mlps(config: Any, routing: Routing, are_dense: list[bool] | None = None) -> tuple[MlpSpec | MoeSpec, ...]:
    """Give the layers routed and shared experts. By default, the first `first_k_dense_replace` are dense instead."""
    size = config.moe_intermediate_size
    experts = MoeSpec(
        num_experts=config.n_routed_experts,
        size=size,
        routing=routing,
        routed_scale=config.routed_scaling_factor,
        shared_size=size * config.n_shared_experts,
    )
    are_dense = are_dense or [index < config.first_k_dense_replace for index in range(config.num_hidden_layers)]
    return tuple(MlpSpec(config.intermediate_size) if is_dense else experts for is_dense in are_dense)


def _latent_attention(config: Any, interleaved: bool) -> tuple[LatentAttentionSpec, ...]:
    scale = (config.qk_nope_head_dim + config.qk_rope_head_dim) ** -0.5
    rope = config.rope_parameters
    if rope["rope_type"] != "default" and rope.get("mscale_all_dim"):  # YaRN's factor, for the unrotated part too
        scale *= (1 + 0.1 * rope["mscale_all_dim"] * math.log(max(1, rope["factor"]))) ** 2
    attention = LatentAttentionSpec(
        num_heads=config.num_attention_heads,
        query_rank=config.q_lora_rank,
        latent_size=config.kv_lora_rank,
        unrotated_size=config.qk_nope_head_dim,
        rotated_size=config.qk_rope_head_dim,
        value_size=config.v_head_dim,
        scale=scale,
        rope=rotaries(config, interleaved=interleaved)[0],
    )
    return (attention,) * int(config.num_hidden_layers)


def _like_deepseek_v3(config: Any, **changes: Any) -> ModelSpec:
    index = config.num_hidden_layers  # the layer for multi-token prediction is numbered on from the others
    parts = (f"model.layers.{index}.{name}" for name in ("enorm", "hnorm", "eh_proj", "shared_head.norm"))
    mtp = MtpNames("model.layers", index, *parts)
    return like_llama(config, DEEPSEEK_V3, mtp=mtp, spare_tensors=(rf"layers\.{index}\..*",), **changes)


def deepseek_v2(config: Any) -> ModelSpec:
    refuse(config.mlp_bias, "biases in only some of the experts")
    refuse(config.topk_method not in ("greedy", "group_limited_greedy"), f"the routing {config.topk_method}")
    routing = Routing(config.num_experts_per_tok, renormalize=False)
    if config.topk_method == "group_limited_greedy":
        routing = replace(routing, num_groups=config.n_group, top_groups=config.topk_group, group_top_k=1)
    return like_llama(config, mixers=_latent_attention(config, interleaved=True), mlps=_mlps(config, routing))


def deepseek_v3(config: Any) -> ModelSpec:
    mixers = _latent_attention(config, config.rope_interleave)
    return _like_deepseek_v3(config, mixers=mixers, mlps=_mlps(config, grouped_sigmoid_routing(config)))


def glm4_moe(config: Any) -> ModelSpec:
    return _like_deepseek_v3(
        config,
        mixers=rotary_attention(config, qk_norm=QkNorm.SHARED if config.use_qk_norm else None),
        mlps=_mlps(config, grouped_sigmoid_routing(config)),
        biases=Bias.QKV.when(config.attention_bias),
    )


def glm4_moe_lite(config: Any) -> ModelSpec:
    are_dense = [mlp_type == "dense" for mlp_type in config.mlp_layer_types]
    mlps = _mlps(config, grouped_sigmoid_routing(config), are_dense)
    return _like_deepseek_v3(config, mixers=_latent_attention(config, config.rope_interleave), mlps=mlps)
