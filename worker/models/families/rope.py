"""Reads a config's rotary position embeddings."""

from collections.abc import Sequence
from functools import partial
from typing import Any

import torch

from worker.models.families.parts import heads, refuse
from worker.models.spec.mixers import RopeConfig, RopeFrequencies

ROTARY_SCALINGS = "default", "linear", "llama3", "yarn", "dynamic", "longrope", "proportional"


def rotaries(config: Any, **changes: Any) -> tuple[RopeConfig, ...]:
    """Return each layer's RoPE. `changes` set further fields of `RopeConfig`."""
    is_same_in_all_layers = "rope_type" in config.rope_parameters
    if is_same_in_all_layers:
        return (_rope_config(config, None, changes),) * int(config.num_hidden_layers)
    by_type = {layer_type: _rope_config(config, layer_type, changes) for layer_type in set(config.layer_types)}
    return tuple(by_type[layer_type] for layer_type in config.layer_types)


def unscaled_frequencies(rotary_dim: int, theta: float, length: int) -> RopeFrequencies:
    """Return plain RoPE's frequencies, which are the same for every `length`."""
    return RopeFrequencies(1.0 / theta ** (torch.arange(0, rotary_dim, 2).float() / rotary_dim))


def _rope_parameters(config: Any, layer_type: str | None) -> Any:
    return config.rope_parameters[layer_type] if layer_type else config.rope_parameters


def _rope_config(config: Any, layer_type: str | None, changes: dict[str, Any]) -> RopeConfig:
    if config.is_heterogeneous:  # the size of a head depends on the layer's type
        config = config.per_layer_config[layer_type]
    parameters = _rope_parameters(config, layer_type)
    scaling = parameters["rope_type"]
    refuse(scaling not in ROTARY_SCALINGS, f"the rotary scaling {scaling}")
    if scaling == "default":
        rotary_dim = int(heads(config).size * parameters.get("partial_rotary_factor", 1))
        refuse(rotary_dim % 2, "rotary on an odd number of dimensions")
        return RopeConfig(partial(unscaled_frequencies, rotary_dim, parameters["rope_theta"]), **changes)

    frequencies_for = partial(_scaled_frequencies, config, layer_type)
    if scaling == "dynamic":
        return RopeConfig(frequencies_for, steady_length=config.max_position_embeddings, **changes)
    if scaling == "longrope":
        original_length = parameters.get("original_max_position_embeddings")
        return RopeConfig(frequencies_for, steady_length=original_length, recomputes_when_long=True, **changes)
    return RopeConfig(frequencies_for, **changes)


def _scaled_frequencies(config: Any, layer_type: str | None, length: int) -> RopeFrequencies:
    from transformers.modeling_rope_utils import ROPE_INIT_FUNCTIONS  # slow to import

    parameters = _rope_parameters(config, layer_type)
    compute = ROPE_INIT_FUNCTIONS[parameters["rope_type"]]
    frequencies, magnitude = compute(config, seq_len=length, layer_type=layer_type)
    # Phi-MoE's config gives the magnitudes itself.
    is_long = length > parameters.get("original_max_position_embeddings", length)
    magnitude_key = "long_mscale" if is_long else "short_mscale"
    return RopeFrequencies(frequencies, parameters.get(magnitude_key, magnitude))


def mrope_in_sections(sections: Sequence[int]) -> tuple[int, ...]:
    """Give time the first pairs, rows the next, and columns the last, as Qwen2-VL does."""
    return tuple(axis for axis, num_pairs in enumerate(sections) for _ in range(num_pairs))


def mrope_interleaved(config: Any, default_sections: Sequence[int]) -> tuple[int, ...]:
    """Give the pairs to time, rows and columns in turn, as Qwen3-VL does. Time has all that the others leave."""
    sections = config.rope_parameters.get("mrope_section", default_sections)
    num_pairs = rotaries(config)[0].num_pairs
    return tuple(pair % 3 if pair < 3 * sections[pair % 3] else 0 for pair in range(num_pairs))
