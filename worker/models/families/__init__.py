"""The model families. Each is a function from a transformers config to a `ModelSpec`.

A family says only how it departs from Llama (`llama_like.py`) or from GPT-2 (`gpt_like.py`), and `FAMILIES` lists them
by `model_type`. Of the rest of `worker.models`, they may import only `spec/`, and nothing there imports them.
"""

from collections.abc import Callable
from typing import Any

from worker.models.families import deepseek_like, gemma, gpt_like, hybrid, llama_like, sparse
from worker.models.spec.model import ModelSpec, NotOnDecoder

FAMILIES: dict[str, Callable[[Any], ModelSpec]] = {
    "llama": llama_like.llama,
    "mistral": llama_like.mistral,
    "ministral3": llama_like.ministral3,
    "smollm3": llama_like.smollm3,
    "qwen2": llama_like.qwen2,
    "qwen2_vl_text": llama_like.qwen2_vl,
    "qwen2_5_vl_text": llama_like.qwen2_vl,
    "qwen3": llama_like.qwen3,
    "qwen3_vl_text": llama_like.qwen3_vl,
    "phi3": llama_like.phi3,
    "granite": llama_like.granite,
    "cohere": llama_like.cohere,
    "olmo2": llama_like.olmo2,
    "gemma": gemma.gemma,
    "gemma2": gemma.gemma2,
    "gemma3_text": gemma.gemma3,
    "gemma4_text": gemma.gemma4,
    "mixtral": sparse.mixtral,
    "phimoe": sparse.phimoe,
    "minimax_m2": sparse.minimax_m2,
    "gpt_oss": sparse.gpt_oss,
    "qwen3_moe": sparse.qwen3_moe,
    "qwen3_vl_moe_text": sparse.qwen3_vl_moe,
    "llama4_text": sparse.llama4,
    "deepseek_v2": deepseek_like.deepseek_v2,
    "deepseek_v3": deepseek_like.deepseek_v3,
    "glm4_moe": deepseek_like.glm4_moe,
    "glm4_moe_lite": deepseek_like.glm4_moe_lite,
    "qwen3_next": hybrid.qwen3_next,
    "qwen3_5_text": hybrid.qwen3_5,
    "qwen3_5_moe_text": hybrid.qwen3_5_moe,
    "nemotron_h": hybrid.nemotron_h,
    "granitemoehybrid": hybrid.granite_hybrid,
    "lfm2": hybrid.lfm2,
    "lfm2_moe": hybrid.lfm2_moe,
    "gpt2": gpt_like.gpt2,
    "gpt_bigcode": gpt_like.gpt_bigcode,
    "gptj": gpt_like.gptj,
    "gpt_neox": gpt_like.gpt_neox,
    "opt": gpt_like.opt,
    "bloom": gpt_like.bloom,
    "mpt": gpt_like.mpt,
    "falcon": gpt_like.falcon,
    "phi": gpt_like.phi,
    "starcoder2": gpt_like.starcoder2,
}


def describe(config: Any) -> ModelSpec:
    """Return a model's spec, or raise `NotOnDecoder` if the decoder cannot run it."""
    if config.model_type not in FAMILIES:
        raise NotOnDecoder(f"the model type {config.model_type}")
    return FAMILIES[config.model_type](config)
