"""From a checkpoint to one shard's decoder, compiled and ready."""

import logging
from dataclasses import replace
from functools import partial
from typing import NamedTuple

import torch

from common.errors import StartupError
from worker.building.options import Options
from worker.building.sizing import fit_decoder, step_sizes
from worker.kernels.batch import Chunk
from worker.kernels.choice import choose_kernels, torch_threads
from worker.kernels.shard import WHOLE, Shard
from worker.models.decoder import Decoder, page_bytes
from worker.models.parameters import load_parameters, stored_dtype
from worker.models.spec import Spec
from worker.models.split import Split
from worker.weights.quantized import SCHEMES
from worker.weights.reader import Weights

GRAPH_SIZES = 1, 2, 4, 8, 16, 24, 32, 48, 64, 96, 128

log = logging.getLogger(__name__)


class Source(NamedTuple):
    name: str
    spec: Spec
    weights: Weights
    context: int
    max_span: int = 0


def precision(source: Source, options: Options) -> str:
    return options.quantize or str(weight_dtype(source, options)).removeprefix("torch.")


def build_decoder(source: Source, options: Options, shard: Shard = WHOLE) -> Decoder:
    spec, device, dtype = source.spec, options.device, weight_dtype(source, options)
    if device.type != "cpu":
        if options.quantize:
            raise StartupError(f"--quantize {options.quantize} saves nothing on {device}: leave it out")
        torch.accelerator.set_device_index(device)
    wanted = GRAPH_SIZES if options.cuda_graphs is None else options.cuda_graphs
    graph_sizes = sorted({min(size, options.max_batch_size) for size in wanted if size})
    heads = Split(spec, shard).heads.to(device)
    kernels = choose_kernels(options.kernels, device, dtype, heads, options.threads, graph_sizes, shard)

    log.info(
        "Loading %s on our decoder, in %s on %s, with the %s kernels",
        source.name,
        precision(source, options),
        device,
        kernels.name,
    )
    try:
        with torch_threads(options.threads):
            parameters = load_parameters(spec, source.weights, kernels, dtype, SCHEMES.get(options.quantize or ""))
    except torch.OutOfMemoryError as error:
        raise StartupError(f"the weights do not fit on {device}: use more GPUs, with --num-shard") from error

    capacity = replace(step_sizes(options, kernels.page_size, source.context), max_span=source.max_span)
    for rotary in {rotary for rotary in spec.rotaries if rotary.steady_length}:
        capacity = replace(capacity, steady_length=rotary.steady_length, switches=rotary.switches)
    try:
        make = partial(Decoder, spec, parameters, kernels)
        model = fit_decoder(make, kernels, page_bytes(spec, kernels), capacity, options)
        # So that no request waits for a compiler or a capture. The largest graph's memory serves the others.
        for size in reversed(kernels.graph_sizes or [1]):
            model.forward([Chunk([0], start=0, pages=[0])] * size)
    except torch.OutOfMemoryError as error:
        raise StartupError(
            f"the KV cache leaves too little memory on {device}: leave out --max-batch-total-tokens, give fewer "
            f"--cuda-graphs, or try --cache-memory-fraction {0.75 * options.cache_memory_fraction:.2g}"
        ) from error
    return model


def weight_dtype(source: Source, options: Options) -> torch.dtype:
    dtype: torch.dtype = getattr(torch, options.dtype) if options.dtype else stored_dtype(source.spec, source.weights)
    return torch.bfloat16 if dtype == torch.float32 and options.device.type == "cuda" and not options.dtype else dtype
