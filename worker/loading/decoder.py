"""From a checkpoint to one shard's decoder, compiled and ready."""

import logging
from collections.abc import Sequence
from dataclasses import replace
from functools import partial
from typing import NamedTuple

import torch
from tokenizers import Tokenizer

from common.errors import StartupError
from worker.kernels.choice import CACHE_DTYPES, choose_kernels, is_before_ampere, torch_threads
from worker.kernels.interface import Kernels
from worker.kernels.shard import UNSHARDED, Shard
from worker.kernels.workload import Workload
from worker.loading.cache_size import DecoderFactory, capacity_without_cache, fit_decoder
from worker.loading.options import Options
from worker.loading.warm_up import warm_up
from worker.models.cache import CacheCost
from worker.models.decoder import Decoder
from worker.models.interface import Capacity
from worker.models.inventory import Inventory
from worker.models.loader import Precision
from worker.models.mtp import DecoderWithMtp, MtpParameters, load_mtp
from worker.models.parameters import Parameters, load_parameters
from worker.models.spec.mixers import LinearAttentionSpec, ShortConvSpec
from worker.models.spec.mlps import MoeSpec
from worker.models.spec.model import ModelSpec
from worker.models.split import local_attention
from worker.quantizing.importance import MAX_TOKENS, calibration_ids, measure_importance
from worker.weights.formats.scaled import Scaled
from worker.weights.lora import Adapter
from worker.weights.matrices import QUANTIZERS
from worker.weights.reader import Weights

DEFAULT_GRAPH_SIZES = 1, 2, 4, 8, 16, 24, 32, 48, 64, 80, 96, 112, 128, 160, 192, 224, 256, 320, 384, 448, 512
FORMATS_WITH_FLOAT_HEAD = "fp8", "mxfp4", "bitsandbytes"

log = logging.getLogger(__name__)


class DecoderSource(NamedTuple):
    """What a decoder is built from."""

    name: str
    spec: ModelSpec
    weights: Weights
    context: int  # the most tokens that one sequence may have
    max_span: int = 0  # as in `Capacity`
    adapters: Sequence[Adapter] = ()
    uses_mtp: bool = False  # its layer for multi-token prediction is loaded too
    tokenizer: Tokenizer | None = None  # for int4's calibration text


def build_decoder(source: DecoderSource, options: Options, shard: Shard = UNSHARDED) -> Decoder:
    """Choose the kernels, load this shard's weights, allocate the KV cache, and warm up."""
    weight_precision = _choose_precision(source, options)
    if options.device.type != "cpu":
        torch.accelerator.set_device_index(options.device)
    kernels = _build_kernels(source, options, weight_precision, shard)
    parameters, mtp = _load_weights(source, options, weight_precision, kernels)
    capacity = _step_limits(source, options, kernels.page_size)
    make_decoder: DecoderFactory = partial(Decoder, source.spec, parameters, kernels)
    caches = parameters.caches
    if mtp:
        make_decoder = partial(DecoderWithMtp, source.spec, parameters, mtp, kernels)
        caches += mtp.decoder.caches
    try:
        decoder = fit_decoder(make_decoder, kernels, CacheCost.of(caches), capacity, options)
        warm_up(decoder, has_adapters=bool(source.adapters))
    except torch.OutOfMemoryError as error:
        raise StartupError(
            f"the KV cache leaves too little memory on {options.device}: leave out --max-batch-total-tokens, give "
            f"fewer --cuda-graphs, or try --cache-memory-fraction {0.75 * options.cache_memory_fraction:.2g}"
        ) from error
    return decoder


def precision_name(source: DecoderSource, options: Options) -> str:
    """Name what the weights are quantized to while loading, or else their dtype."""
    return _choose_quantization(source, options) or dtype_name(_choose_dtype(source, options))


def dtype_name(dtype: torch.dtype) -> str:
    return str(dtype).removeprefix("torch.")


def _choose_precision(source: DecoderSource, options: Options) -> Precision:
    dtype = _choose_dtype(source, options)
    quantization = _choose_quantization(source, options)
    if quantization == "int4":
        return Precision(dtype, layers="int4", head="int4")
    stored_format = source.weights.format
    # In a small model, a head of floats would take as long to read as all the 4-bit layers.
    if stored_format:
        quantizes_head = stored_format.name not in FORMATS_WITH_FLOAT_HEAD and not options.dtype
    else:
        quantizes_head = quantization == "int8"
    return Precision(dtype, layers=quantization, head="int8" if quantizes_head else None)


def _choose_dtype(source: DecoderSource, options: Options) -> torch.dtype:
    if options.dtype:
        requested: torch.dtype = getattr(torch, options.dtype)
        return requested
    stored = Inventory(source.spec, source.weights).stored_dtype()
    if stored != torch.float16 and is_before_ampere(options.device):
        overflows_float16 = source.spec.embedding_scale != 1  # as Gemma's residual stream does
        return torch.float32 if overflows_float16 else torch.float16
    if stored == torch.float32 and options.device.type == "cuda":
        return torch.bfloat16
    return stored


def _choose_quantization(source: DecoderSource, options: Options) -> str | None:
    """Return the key of `QUANTIZERS` by which float weights are quantized while loading, if there is one."""
    requested = "int8" if options.quantize == "eetq" else options.quantize
    if not requested:
        return None
    if requested in ("exl2", "marlin"):
        raise StartupError(f"--quantize {requested} is not supported: leave it out, and use a GPTQ or AWQ checkpoint")
    if stored_format := source.weights.format:
        # TGI's users also give --quantize to say what a checkpoint already is.
        if not _names_format(requested, stored_format.name):
            raise StartupError(
                f"the checkpoint is already quantized, as {stored_format.name}: leave out --quantize {requested}"
            )
        return None
    if requested not in QUANTIZERS:
        raise StartupError(
            f"the checkpoint is not in {requested}: use --quantize int4, or run `tokenmill quantize` on it"
        )
    return requested


def _names_format(quantize: str, format_name: str) -> bool:
    """Tell whether a value of --quantize stands for a checkpoint's format."""
    if {format_name, quantize} == {"compressed-tensors", "fp8"}:  # the first is a container, which may hold the second
        return True
    return quantize.startswith(format_name)


def _build_kernels(source: DecoderSource, options: Options, weight_precision: Precision, shard: Shard) -> Kernels:
    graph_sizes = _graph_sizes(source, options, weight_precision)
    workload = _workload(source, weight_precision, shard)
    cache_dtypes = CACHE_DTYPES["cpu"] | CACHE_DTYPES["cuda"]
    cache_dtype = cache_dtypes[options.kv_cache_dtype] if options.kv_cache_dtype else None
    dtype = weight_precision.dtype
    rounds = not options.exact_arithmetic
    return choose_kernels(
        options.kernels, options.device, dtype, workload, options.threads, graph_sizes, shard, cache_dtype, rounds
    )


def _workload(source: DecoderSource, weight_precision: Precision, shard: Shard) -> Workload:
    spec = source.spec
    stored_format = source.weights.format
    is_stored_as_w8a8 = isinstance(stored_format, Scaled) and stored_format.has_fp8_activations
    mixtures = [(mlp.num_experts, mlp.routing) for mlp in spec.mlps if isinstance(mlp, MoeSpec)]
    return Workload(
        heads=[local_attention(layer.heads, shard) for layer in spec.attention_layers],
        mixtures=list(dict.fromkeys(mixtures)),
        is_recurrent=any(isinstance(mixer, LinearAttentionSpec | ShortConvSpec) for mixer in spec.mixers),
        is_quantized=_quantization_name(source, weight_precision) is not None,
        has_fp8_activations=is_stored_as_w8a8 or weight_precision.layers == "fp8",
    )


def _graph_sizes(source: DecoderSource, options: Options, weight_precision: Precision) -> list[int]:
    """List the batch sizes for which CUDA graphs are captured."""
    uses_bitsandbytes = "bitsandbytes" in (_quantization_name(source, weight_precision) or "")
    if uses_bitsandbytes and source.spec.has_experts:
        return []  # its experts' products ask the device which rows they have, which a graph cannot do
    requested = DEFAULT_GRAPH_SIZES if options.cuda_graphs is None else options.cuda_graphs
    return sorted({min(size, options.max_batch_size) for size in requested if size})


def _quantization_name(source: DecoderSource, weight_precision: Precision) -> str | None:
    """Name the checkpoint's format, or else what its floats are quantized to."""
    stored_format = source.weights.format
    return stored_format.name if stored_format else weight_precision.layers


def _load_weights(
    source: DecoderSource, options: Options, weight_precision: Precision, kernels: Kernels
) -> tuple[Parameters, MtpParameters | None]:
    log.info(
        "Loading %s in %s on %s, with the %s kernels",
        source.name,
        _quantization_name(source, weight_precision) or dtype_name(weight_precision.dtype),
        options.device,
        kernels.name,
    )
    try:
        with torch_threads(options.threads):
            if weight_precision.layers == "int4":
                # Not by `source.context`: workers that differ in --max-total-tokens must get the same weights.
                ids = calibration_ids(source.tokenizer, source.spec.vocab_size, source.spec.max_positions or MAX_TOKENS)
                importance = measure_importance(source.spec, source.weights, ids, options.device, kernels.shard)
                weight_precision = weight_precision._replace(importance=importance)
            parameters = load_parameters(source.spec, source.weights, kernels, weight_precision, source.adapters)
            if not source.uses_mtp:
                return parameters, None
            return parameters, load_mtp(source.spec, source.weights, kernels, weight_precision, parameters)
    except torch.OutOfMemoryError as error:
        raise StartupError(f"the weights do not fit on {options.device}: use more GPUs, with --num-shard") from error


def _step_limits(source: DecoderSource, options: Options, page_size: int) -> Capacity:
    """Add to the options' limits what the model's images, windows and RoPE scaling ask of the scheduler."""
    capacity = capacity_without_cache(options, page_size, source.context)
    capacity = replace(capacity, max_span=source.max_span, window=source.spec.window)
    for rotary in source.spec.rotaries:
        if rotary.steady_length:
            capacity = replace(
                capacity, steady_length=rotary.steady_length, recomputes_when_long=rotary.recomputes_when_long
            )
    return capacity
