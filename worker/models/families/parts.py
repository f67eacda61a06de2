"""The functions that families build their specs with."""

import math
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor

from worker.kernels.operands import Activation, AttentionConfig
from worker.models.spec.mixers import AttentionSpec, RopeConfig
from worker.models.spec.mlps import MlpSpec
from worker.models.spec.model import ModelSpec, NotOnDecoder
from worker.models.spec.names import WeightNames

ACTIVATIONS = {
    "relu": Activation.RELU,
    "relu2": Activation.RELU_SQUARED,
    "silu": Activation.SILU,
    "swish": Activation.SILU,
    "gelu": Activation.GELU,
    "gelu_new": Activation.GELU_TANH,
    "gelu_fast": Activation.GELU_TANH,
    "gelu_pytorch_tanh": Activation.GELU_TANH,
}


def spec_of(config: Any, names: WeightNames, activation: str, **fields: Any) -> ModelSpec:
    """Build a spec from `fields`, and from the settings that transformers names alike in every family."""
    refuse(activation not in ACTIVATIONS, f"the activation {activation}")
    defaults = {
        "vocab_size": config.vocab_size,
        "max_positions": getattr(config, "max_position_embeddings", 0),
        "hidden_size": config.hidden_size,
        "tied_head": getattr(config, "tie_word_embeddings", False),
    }
    return ModelSpec(names, activation=ACTIVATIONS[activation], **defaults | fields)


def refuse(condition: object, feature: str) -> None:
    """Send the model to the transformers back end if it has a feature that the decoder lacks."""
    if condition:
        raise NotOnDecoder(feature)


def heads(config: Any, **changes: Any) -> AttentionConfig:
    """Read the attention heads from a config. `changes` replace fields of the result."""
    num_query_heads = config.num_attention_heads
    num_kv_heads = getattr(config, "num_key_value_heads", None) or num_query_heads
    head_size = getattr(config, "head_dim", None) or config.hidden_size // num_query_heads
    defaults = {"num_kv_heads": num_kv_heads, "size": head_size, "scale": head_size**-0.5}
    return AttentionConfig(num_query_heads, **defaults | changes)


def attention_layers(
    config: Any,
    attention: AttentionConfig | None = None,
    rotaries: Sequence[RopeConfig | None] = (),
    windows: Sequence[int] = (),
    **fields: Any,
) -> tuple[AttentionSpec, ...]:
    """Give every layer this attention, by default the config's, with its own RoPE and window if there are any."""
    attention = attention or heads(config)
    layers = []
    for index in range(config.num_hidden_layers):
        layer_heads = replace(attention, window=windows[index]) if windows else attention
        layers.append(AttentionSpec(layer_heads, rotaries[index] if rotaries else None, **fields))
    return tuple(layers)


def dense_layers(config: Any, size: int) -> tuple[MlpSpec, ...]:
    return (MlpSpec(size),) * int(config.num_hidden_layers)


def windows(config: Any) -> tuple[int, ...]:
    """Return each layer's sliding window, or 0 for a layer with full attention."""
    layer_types = getattr(config, "layer_types", None) or ["sliding_attention"] * config.num_hidden_layers
    sizes = []
    for layer_type in layer_types:
        has_window = layer_type == "sliding_attention" and config.sliding_window
        sizes.append(config.sliding_window if has_window else 0)
    return tuple(sizes)


def alibi(num_heads: int, scale: float = 1.0, max_bias: float = 8) -> Tensor:
    """Return ALiBi's slope for each head.

    The slopes are a geometric series for a power of two of heads. Any further heads get the slopes in between.
    """
    power_of_two = 2 ** math.floor(math.log2(num_heads))
    steps = torch.cat([torch.arange(1, power_of_two + 1), torch.arange(num_heads - power_of_two) + 0.5])
    slopes: Tensor = 2 ** (-max_bias * steps / power_of_two) * scale
    return slopes
