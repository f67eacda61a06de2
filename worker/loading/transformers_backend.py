"""From a checkpoint to a runner on the transformers back end, for the models that our decoder does not fit."""

import logging
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import torch
from transformers import AutoModelForCausalLM, AutoModelForImageTextToText, AutoModelForSeq2SeqLM

from common.errors import StartupError, first_line
from common.images.families import Layout, vision_of
from worker.loading.cache_size import capacity_without_cache, free_bytes, with_cache
from worker.loading.options import Options
from worker.loading.reserves import cross_attention_bytes
from worker.loading.transformers_paged import build_paged_runner
from worker.models.interface import Capacity, ChunkFailed, ModelRunner
from worker.models.transformers.calls import CausalLMCaller, CrossAttentionCaller, Seq2SeqCaller
from worker.models.transformers.modules import choose_dtype, load_module
from worker.models.transformers.runner import TransformersRunner
from worker.models.transformers.tracing import NotPageable
from worker.weights.reader import Weights

PAGE_SIZE = 16
CACHE_OVERHEAD = 4  # padding may double a cache, and changing a batch copies it
BITSANDBYTES_CONFIGS: dict[str, dict[str, Any]] = {
    "bitsandbytes": {"load_in_8bit": True},
    "bitsandbytes-nf4": {"load_in_4bit": True, "bnb_4bit_quant_type": "nf4"},
    "bitsandbytes-fp4": {"load_in_4bit": True, "bnb_4bit_quant_type": "fp4"},
}

log = logging.getLogger(__name__)


def load_calls(
    config: Any, weights: Weights, options: Options, start_ids: Sequence[int], trust_remote_code: bool
) -> CausalLMCaller:
    """Load the transformers module, and wrap it in the calls for its kind of model.

    Only an encoder-decoder has `start_ids`.
    """
    _check_supported(config, options)
    vision = vision_of(config)
    auto_class: Any
    if vision or (_only_comes_with_images(config) and not trust_remote_code):
        auto_class = AutoModelForImageTextToText
    elif start_ids:
        auto_class = AutoModelForSeq2SeqLM
    else:
        auto_class = AutoModelForCausalLM

    torch.set_num_threads(options.threads)
    dtype = choose_dtype(config, options.device, options.dtype)
    quantization = BITSANDBYTES_CONFIGS.get(options.quantize or "")
    module = load_module(
        auto_class,
        config,
        weights,
        options.device,
        dtype,
        trust_remote_code=trust_remote_code,
        quantization=quantization,
    )
    if start_ids:
        return Seq2SeqCaller(module, start_ids)
    if vision and vision.has_cross_attention:
        return CrossAttentionCaller(module)
    return CausalLMCaller(module)


def build_runner(calls: CausalLMCaller, context: int, options: Options) -> ModelRunner:
    """Build a runner on our paged attention if that gives the module's own logits, or else on transformers' caches."""
    try:
        return build_paged_runner(calls, context, options)
    except NotPageable as obstacle:
        log.info("The model runs without paged attention and the prefix cache, since %s", obstacle)
    torch.set_num_threads(options.threads)  # choosing the kernels may have changed it
    return _build_padded_runner(calls, context, options)


def _build_padded_runner(calls: CausalLMCaller, context: int, options: Options) -> TransformersRunner:
    """Build the runner, and size its batch and its KV cache by what a sequence is measured to take."""
    capacity = capacity_without_cache(replace(options, speculate=0), PAGE_SIZE, context)
    try:
        runner = TransformersRunner(calls, capacity)
    except ChunkFailed as error:
        cause = first_line(error.__cause__ or error)
        raise StartupError(f"the model does not run on a short text ({cause})") from error
    has_image_cache = isinstance(calls, CrossAttentionCaller)
    image_bytes = cross_attention_bytes(calls.module.config, calls.module.dtype) if has_image_cache else 0
    runner.capacity = _fit_to_memory(runner, image_bytes, options)
    return runner


def _only_comes_with_images(config: Any) -> bool:
    """Tell whether transformers has no class for a model's text alone. The whole then runs, and gets no images."""
    has_text_class = type(config) in AutoModelForCausalLM._model_mapping or config.is_encoder_decoder
    return not has_text_class and type(config) in AutoModelForImageTextToText._model_mapping


def _check_supported(config: Any, options: Options) -> None:
    """Refuse the flags and the images that only our decoder handles."""
    if flag := _decoder_only_flag(options):
        raise StartupError(f"{flag} needs our decoder, which this model does not fit: leave it out")
    if config.model_type == "idefics":
        raise StartupError("Idefics 1 is not served, since it needs an image in every pass: use Idefics 2 or 3")
    vision = vision_of(config)
    if vision and (vision.span or vision.layout in (Layout.GRID, Layout.SOFT_TOKENS)):
        raise StartupError(f"the images of a {config.model_type} model need our decoder, which its text does not fit")
    if options.speculate:
        log.warning("--speculate has no effect on the transformers back end")


def _decoder_only_flag(options: Options) -> str | None:
    if options.num_shard > 1:
        return "--num-shard"
    if options.quantize and options.quantize not in BITSANDBYTES_CONFIGS:
        return f"--quantize {options.quantize}"
    if options.kv_cache_dtype:
        return "--kv-cache-dtype"
    return None


def _fit_to_memory(runner: TransformersRunner, image_bytes: int, options: Options) -> Capacity:
    """Divide the free memory between what each sequence takes whatever its length, and pages for its tokens."""
    bytes_per_sequence, bytes_per_token = runner.measure_bytes()
    bytes_per_sequence += image_bytes
    available_bytes = max(0, free_bytes(options)) // CACHE_OVERHEAD
    cache_bytes = int(available_bytes * options.cache_memory_fraction)

    affordable_sequences = cache_bytes // (2 * bytes_per_sequence)  # half the cache is kept for tokens
    max_sequences = max(1, min(options.max_batch_size, affordable_sequences))
    # `with_cache` takes only the cache's fraction of the free pages, so the sequences' bytes are scaled to match.
    sequence_bytes = int(max_sequences * bytes_per_sequence / options.cache_memory_fraction)
    free_pages = max(0, available_bytes - sequence_bytes) // (PAGE_SIZE * bytes_per_token)
    return with_cache(replace(runner.capacity, max_sequences=max_sequences), free_pages, options)
