"""Splits a vision-language model: its language model runs on our decoder, and its vision tower on transformers."""

import copy
from dataclasses import replace
from functools import partial
from typing import Any

from common.images.families import VISION, BidirectionalSpan, Layout, vision_of
from worker.loading.options import Options
from worker.models.families import describe
from worker.models.families.parts import refuse
from worker.models.spec.model import ModelSpec
from worker.weights.dequantized import DequantizedTower
from worker.weights.reader import Weights, missing_tensor

EMBEDDING = "embed_tokens.weight"
PREFIXED_NAMES = "embedding", "final_norm", "layers"
HEAD = "lm_head.weight"
TEXT_MODULES = "layers.", "embed_tokens.", "norm."  # right after the language model's prefix
AUDIO_MARKERS = "audio_tower.", "embed_audio."
TEXT_MARKERS = "language_model.", "text_model.", "lm_head."  # anywhere in a name
MAX_SOFT_TOKENS = 1120  # the most that Gemma 4's image processor can be set to
SOFTCAPPED = ("gemma4",)  # in transformers, the other wrappers' heads ignore their language model's softcap
TEXT_ONLY = ("kimi_k25",)  # wrappers that leave their language model as it is, and whose images we do not take


def is_wrapper(config: Any) -> bool:
    return config.model_type in VISION or config.model_type in TEXT_ONLY


def describe_language_model(config: Any, weights: Weights) -> ModelSpec:
    """Make the language model's spec, with the tensor names of this checkpoint.

    Those differ with the family, and with the version of transformers that saved it.
    """
    spec = with_stored_prefix(describe(config.text_config), weights)
    stored_heads = [name.removesuffix(".weight") for name in weights if name.endswith(HEAD)]
    names = replace(spec.names, head=stored_heads[0] if stored_heads else "lm_head")
    num_deepstack_layers = len(getattr(config.vision_config, "deepstack_visual_indexes", ()))
    refuse(num_deepstack_layers >= spec.num_layers, "image embeddings after its last layer")
    prefix = _text_prefix(weights)
    config_ties_head = spec.tied_head or getattr(config, "tie_word_embeddings", False)
    return replace(
        spec,
        names=names,
        tied_head=config_ties_head and not stored_heads,
        logit_softcap=spec.logit_softcap if config.model_type in SOFTCAPPED else None,
        num_deepstack_layers=num_deepstack_layers,
        tower_tensors=frozenset(name for name in weights if _is_in_tower(prefix, name)),
    )


def with_stored_prefix(spec: ModelSpec, weights: Weights) -> ModelSpec:
    """Follow a checkpoint that has the model under another prefix, as one does that is or was part of a wrapper."""
    names = spec.names
    prefix, _, embedding = names.embedding.rpartition(".")
    candidates = [name for name in weights if name.endswith(f".{embedding}.weight")]
    if f"{names.embedding}.weight" in weights or not candidates:
        return spec
    stored_prefix = candidates[0].removesuffix(f".{embedding}.weight")
    moved = {field: getattr(names, field).replace(prefix, stored_prefix, 1) for field in PREFIXED_NAMES}
    return replace(spec, names=replace(names, **moved))


def longest_span(config: Any, context: int) -> int:
    """Return the most tokens that attend to each other both ways, and so must be prefilled in one step."""
    vision = vision_of(config)
    if not vision or not vision.span:
        return 0
    if vision.span is BidirectionalSpan.PROMPT:
        return context
    return MAX_SOFT_TOKENS if vision.layout is Layout.SOFT_TOKENS else int(config.mm_tokens_per_image)


def load_vision_tower(config: Any, weights: Weights, options: Options) -> Any:
    """Load the transformers module with its vision tower and projector, and an empty language model."""
    from transformers import AutoModelForImageTextToText  # transformers' models take seconds to import

    from worker.models.transformers.modules import choose_dtype, load_module

    device = options.device
    requested_dtype = None if device.type == "cpu" else options.dtype
    dtype = choose_dtype(config, device, requested_dtype)

    config = copy.deepcopy(config)
    for part in config, config.text_config:
        vars(part).pop("quantization_config", None)
    config.text_config.update({"num_hidden_layers": 0, "vocab_size": 1, "pad_token_id": None})
    if hasattr(config, "audio_config"):
        config.audio_config = None
    is_wanted = partial(_is_in_tower, _text_prefix(weights))
    tower_weights = DequantizedTower(weights, is_wanted)
    return load_module(AutoModelForImageTextToText, config, tower_weights, device, dtype, is_wanted=is_wanted)


def _is_in_tower(text_prefix: str, name: str) -> bool:
    if any(name.startswith(text_prefix + module) for module in TEXT_MODULES):
        return False
    return not any(marker in name for marker in TEXT_MARKERS + AUDIO_MARKERS)


def _text_prefix(weights: Weights) -> str:
    """Find what the names of the language model's tensors start with."""
    for name in weights:
        if name.endswith(EMBEDDING):
            return name.removesuffix(EMBEDDING)
    raise missing_tensor(f"language_model.{EMBEDDING}")
