"""A family is a function from its transformers config to a spec."""

from collections.abc import Callable
from typing import Any, NoReturn

import torch

from common.errors import StartupError
from worker.kernels.interface import Activation, Heads
from worker.models.spec import Names, Rotary, Spec

ACTIVATIONS = {
    "relu": Activation.RELU,
    "silu": Activation.SILU,
    "swish": Activation.SILU,
    "gelu": Activation.GELU,
    "gelu_new": Activation.GELU_TANH,
    "gelu_fast": Activation.GELU_TANH,
    "gelu_pytorch_tanh": Activation.GELU_TANH,
}
FIXED_ROTARY_SCALINGS = ("linear", "llama3", "yarn")  # the others change with a sequence's length


def llama(config: Any) -> Spec:
    return Spec(
        names=Names(
            embedding="model.embed_tokens",
            attention_norm="model.layers.{}.input_layernorm",
            qkv=tuple(f"model.layers.{{}}.self_attn.{part}_proj" for part in "qkv"),
            attention_out="model.layers.{}.self_attn.o_proj",
            mlp_norm="model.layers.{}.post_attention_layernorm",
            mlp_in=("model.layers.{}.mlp.gate_proj", "model.layers.{}.mlp.up_proj"),
            mlp_out="model.layers.{}.mlp.down_proj",
            final_norm="model.norm",
        ),
        **_sizes(config),
        heads=Heads(config.num_attention_heads, config.num_key_value_heads, config.head_dim, config.head_dim**-0.5),
        mlp_size=config.intermediate_size,
        activation=_activation(config.hidden_act),
        norm_eps=config.rms_norm_eps,
        rotary=_rotary(config),
        attention_bias=config.attention_bias,
        mlp_bias=config.mlp_bias,
    )


def gpt2(config: Any) -> Spec:
    if config.scale_attn_by_inverse_layer_idx:
        _refuse("scale_attn_by_inverse_layer_idx", "a model without it")
    head_size = config.n_embd // config.n_head
    return Spec(
        names=Names(
            embedding="transformer.wte",
            position_embedding="transformer.wpe",
            attention_norm="transformer.h.{}.ln_1",
            qkv=("transformer.h.{}.attn.c_attn",),
            attention_out="transformer.h.{}.attn.c_proj",
            mlp_norm="transformer.h.{}.ln_2",
            mlp_in=("transformer.h.{}.mlp.c_fc",),
            mlp_out="transformer.h.{}.mlp.c_proj",
            final_norm="transformer.ln_f",
            transposed=True,
        ),
        **_sizes(config),
        heads=Heads(config.n_head, config.n_head, head_size, head_size**-0.5 if config.scale_attn_weights else 1.0),
        mlp_size=config.n_inner or 4 * config.n_embd,
        activation=_activation(config.activation_function),
        norm_eps=config.layer_norm_epsilon,
        layer_norm=True,
        gated_mlp=False,
        attention_bias=True,
        mlp_bias=True,
    )


FAMILIES: dict[str, Callable[[Any], Spec]] = {"llama": llama, "gpt2": gpt2}


def describe(config: Any) -> Spec:
    if config.model_type not in FAMILIES:
        _refuse(f"the model type {config.model_type}", f"one of {', '.join(FAMILIES)}")
    if getattr(config, "quantization_config", None):
        _refuse("a quantized checkpoint", "the model's 16- or 32-bit weights")
    return FAMILIES[config.model_type](config)


def _sizes(config: Any) -> dict[str, Any]:
    """What transformers calls the same in every family."""
    return {
        "vocab_size": config.vocab_size,
        "max_positions": config.max_position_embeddings,
        "num_layers": config.num_hidden_layers,
        "hidden_size": config.hidden_size,
        "tied_head": config.tie_word_embeddings,
    }


def _activation(name: str) -> Activation:
    if name not in ACTIVATIONS:
        _refuse(f"the activation {name}", f"one of {', '.join(ACTIVATIONS)}")
    return ACTIVATIONS[name]


def _rotary(config: Any) -> Rotary:
    scaling = config.rope_parameters["rope_type"]
    if scaling == "default":
        exponents = torch.arange(0, config.head_dim, 2).float() / config.head_dim
        return Rotary(1.0 / config.rope_parameters["rope_theta"] ** exponents)
    if scaling not in FIXED_ROTARY_SCALINGS:
        _refuse(f"the rotary scaling {scaling}", f"none, or one of {', '.join(FIXED_ROTARY_SCALINGS)}")

    from transformers.modeling_rope_utils import ROPE_INIT_FUNCTIONS

    return Rotary(*ROPE_INIT_FUNCTIONS[scaling](config))


def _refuse(what: str, instead: str) -> NoReturn:
    raise StartupError(f"{what} is not supported: use {instead}")
