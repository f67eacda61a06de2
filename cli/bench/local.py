"""`tokenmill bench engine`: prefill and decode in this process, with no HTTP or queue."""

import argparse
from dataclasses import replace
from pathlib import Path

import torch
from transformers import AutoConfig, PreTrainedConfig

from cli.bench.limits import Roofline
from cli.bench.report import Plot, check_outputs, print_table, write_outputs
from cli.bench.steps import COLUMNS, Trial, bare_engine, measure
from cli.flags import read_settings
from common.checkpoints.checkpoint import Checkpoint
from common.checkpoints.context_length import context_length
from common.checkpoints.pretrained import translated_config
from common.checkpoints.reading import reading
from common.errors import StartupError
from common.generation import GenerationRequest, SamplingParams
from common.settings import WorkerSettings
from common.system.resources import settle_memory, usable_cores
from worker.engine.engine import Engine
from worker.loading.decoder import DecoderSource, build_decoder, precision_name
from worker.loading.engine import load, options_of
from worker.loading.vision import is_wrapper
from worker.models.decoder import Decoder
from worker.models.families import describe
from worker.models.spec.model import NotOnDecoder
from worker.weights.random import RandomWeights

BATCH_SIZES = [1, 2, 4, 8, 16, 32]
SAMPLING_FLAGS = "temperature", "top_k", "top_p", "typical_p"  # each implies --do-sample
PENALTY_FLAGS = "repetition_penalty", "frequency_penalty"
WATERMARK = 0.5, 2.0  # the API's default gamma and delta


def bench_engine(arguments: argparse.Namespace) -> None:
    check_outputs(arguments)
    batch_sizes = arguments.batch_size or BATCH_SIZES
    settings = _settings(arguments, max(batch_sizes))
    engine, name = _load(arguments, settings)
    model = engine.model
    if not isinstance(model, Decoder):
        raise StartupError(
            "`bench engine` measures our decoder, which this model does not fit: measure a server instead"
        )
    _check_fits(model, max(batch_sizes), arguments.sequence_length, arguments.decode_length)

    settle_memory()
    request = GenerationRequest(
        prompt=[0] * arguments.sequence_length,
        max_new_tokens=arguments.decode_length,
        sampling=_sampling(arguments),
        ignore_eos=True,
        num_alternatives=arguments.top_n_tokens,
    )
    num_threads = settings.threads or usable_cores()
    measurements, roofline = measure(
        engine, batch_sizes, Trial(request, arguments.runs, arguments.warmups), num_threads
    )
    measurements = [{"model": name} | measurement for measurement in measurements]

    kernels = model.kernels
    print(f"{name}, on {kernels.device} with the {kernels.name} kernels and {num_threads} threads")
    print(f"{arguments.sequence_length} + {arguments.decode_length} tokens, {arguments.runs} runs")
    print(f"The limits: {_describe_limits(roofline, kernels.dtype)}\n")
    print_table(measurements, COLUMNS)
    figures = {
        "device": str(kernels.device),
        "kernels": kernels.name,
        "threads": num_threads,
        "runs": arguments.runs,
        "sequence_length": arguments.sequence_length,
        "decode_length": arguments.decode_length,
        "limits": roofline._asdict(),
        "results": measurements,
    }
    plot = Plot(
        measurements, series="model", label="batch_size", throughput="decode_tokens_per_s", latency="decode_step_ms"
    )
    write_outputs(arguments, figures, plot)


def _settings(arguments: argparse.Namespace, max_batch_size: int) -> WorkerSettings:
    flags = {name: value for name, value in vars(arguments).items() if name in WorkerSettings.model_fields}
    fixed = {
        "max_batch_size": max_batch_size,
        "disable_grammar_support": True,
        "speculate": 0,
        "num_shard": 1,
        "sharded": False,
    }
    return read_settings(WorkerSettings, flags | fixed)


def _check_fits(model: Decoder, batch_size: int, prompt_length: int, decode_length: int) -> None:
    capacity = model.capacity
    # The first sequences go on decoding while the last are prefilled.
    num_early_tokens = batch_size * prompt_length // capacity.max_prefill_tokens
    length = prompt_length + num_early_tokens + decode_length
    num_spare_pages = batch_size - 1
    num_pages = batch_size * capacity.pages_for(length) + num_spare_pages
    if length > capacity.max_length or num_pages > capacity.num_pages:
        raise StartupError(
            f"{batch_size} sequences of {length} tokens do not fit: one may have {capacity.max_length}, "
            f"and the KV cache holds {capacity.num_pages * capacity.page_size}"
        )


def _describe_limits(roofline: Roofline, dtype: torch.dtype) -> str:
    text = f"{roofline.bytes_per_s / 1e9:,.1f} GB/s and {roofline.flops / 1e9:,.0f} GFLOP/s in {dtype}"
    if roofline.integer_ops_per_s:
        text += f", or {roofline.integer_ops_per_s / 1e9:,.0f} GOP/s in integers"
    return text


def _load(arguments: argparse.Namespace, settings: WorkerSettings) -> tuple[Engine, str]:
    """Return the engine, and a name for its model and precision."""
    if arguments.random_weights:
        return _load_random(arguments.random_weights, settings)
    checkpoint = Checkpoint.find(*settings.models[0], settings.trust_remote_code)
    loaded = load(checkpoint, settings)
    if not isinstance(loaded.engine, Engine):
        raise StartupError(f"{loaded.model_id} does not generate text: serve it, and use `tokenmill bench url`")
    return loaded.engine, f"{loaded.model_id} in {loaded.dtype}"


def _load_random(path: Path, settings: WorkerSettings) -> tuple[Engine, str]:
    if not path.exists():
        raise StartupError(f"--random-weights {path} does not exist: give a model's config.json")
    with reading(str(path)):
        stored, _ = PreTrainedConfig.get_config_dict(path)
        config = translated_config(stored) or AutoConfig.from_pretrained(path, trust_remote_code=False)
    try:
        spec = describe(config.text_config if is_wrapper(config) else config)
    except NotOnDecoder as obstacle:
        raise StartupError(f"--random-weights needs our decoder, which lacks {obstacle}") from obstacle
    options = options_of(settings)
    context = context_length(config, settings.max_total_tokens).total
    source = DecoderSource(str(path), spec, RandomWeights(config.dtype or torch.bfloat16, options.device), context)
    return bare_engine(build_decoder(source, options)), f"{path} in {precision_name(source, options)}"


def _sampling(arguments: argparse.Namespace) -> SamplingParams:
    values = {name: getattr(arguments, name) for name in SAMPLING_FLAGS + PENALTY_FLAGS}
    given = {name: value for name, value in values.items() if value is not None}
    is_sampled = arguments.do_sample or any(name in given for name in SAMPLING_FLAGS)
    defaults = SamplingParams(
        temperature=1.0 if is_sampled else 0.0, watermark=WATERMARK if arguments.watermark else None
    )
    return replace(defaults, **given)
