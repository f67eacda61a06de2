"""Splits a vision-language model: its language model runs on our decoder, and its vision tower on transformers."""

import copy
from dataclasses import replace
from functools import partial
from typing import Any

from transformers import AutoModelForImageTextToText

from common.images.decoding import VISION, BidirectionalSpan
from worker.loading.options import Options
from worker.models.families import describe
from worker.models.spec.model import ModelSpec
from worker.models.transformers.modules import choose_dtype, load_module
from worker.weights.reader import Weights, missing_tensor

EMBEDDING = "embed_tokens.weight"
HEAD = "lm_head.weight"
TEXT_MODULES = "layers.", "embed_tokens.", "norm."  # right after the language model's prefix
TEXT_MARKERS = "language_model.", "text_model.", "lm_head."  # anywhere in a name


def describe_language_model(config: Any, weights: Weights) -> ModelSpec:
    """Make the language model's spec, with the tensor names of this checkpoint.

    Those differ with the family, and with the version of transformers that saved it.
    """
    spec = describe(config.text_config)
    prefix = _text_prefix(weights)
    stored_heads = [name.removesuffix(".weight") for name in weights if name.endswith(HEAD)]
    names = replace(
        spec.names,
        embedding=_with_prefix(prefix, spec.names.embedding),
        final_norm=_with_prefix(prefix, spec.names.final_norm),
        layers=_with_prefix(prefix, spec.names.layers),
        head=stored_heads[0] if stored_heads else "lm_head",
    )
    config_ties_head = spec.tied_head or getattr(config, "tie_word_embeddings", False)
    return replace(
        spec,
        names=names,
        tied_head=config_ties_head and not stored_heads,
        logit_softcap=None,  # transformers' head for these models has none
        tower_tensors=frozenset(name for name in weights if _is_in_tower(prefix, name)),
    )


def longest_span(config: Any, context: int) -> int:
    """Return the most tokens that attend to each other both ways, and so must be prefilled in one step."""
    span = VISION[config.model_type].span
    if not span:
        return 0
    if span is BidirectionalSpan.PROMPT:
        return context
    return int(config.mm_tokens_per_image)


def load_vision_tower(config: Any, weights: Weights, options: Options) -> Any:
    """Load the transformers module with its vision tower and projector, and an empty language model."""
    device = options.device
    requested_dtype = None if device.type == "cpu" else options.dtype
    dtype = choose_dtype(config, device, requested_dtype)

    config = copy.deepcopy(config)
    vars(config).pop("quantization_config", None)  # quantizers leave a tower as floats
    config.text_config.update({"num_hidden_layers": 0, "vocab_size": 1, "pad_token_id": None})
    is_wanted = partial(_is_in_tower, _text_prefix(weights))
    return load_module(AutoModelForImageTextToText, config, weights, device, dtype, is_wanted=is_wanted).model


def _with_prefix(prefix: str, name: str) -> str:
    """Put `prefix` in the place of a name's first part, such as `model.`."""
    return prefix + name.partition(".")[2]


def _is_in_tower(text_prefix: str, name: str) -> bool:
    if any(name.startswith(text_prefix + module) for module in TEXT_MODULES):
        return False
    return not any(marker in name for marker in TEXT_MARKERS)


def _text_prefix(weights: Weights) -> str:
    """Find what the names of the language model's tensors start with."""
    for name in weights:
        if name.endswith(EMBEDDING):
            return name.removesuffix(EMBEDDING)
    raise missing_tensor(f"language_model.{EMBEDDING}")
