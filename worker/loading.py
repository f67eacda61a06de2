"""From settings to a warmed-up engine."""

import json
import logging
import time
from dataclasses import dataclass
from typing import Any

import torch

from common.checkpoint import Checkpoint, reading
from common.errors import StartupError, first_line
from common.pretrained import load_config, load_tokenizer, max_total_tokens
from common.resources import free_memory_bytes, usable_cores
from common.settings import WorkerSettings
from worker.engine.detokenizer import Vocabulary
from worker.engine.engine import Engine
from worker.engine.grammar import Grammars
from worker.kernels.batch import Chunk
from worker.kernels.choice import choose_device, choose_kernels, torch_threads
from worker.kernels.interface import Kernels
from worker.models.decoder import Decoder, page_bytes
from worker.models.families import describe
from worker.models.interface import Capacity
from worker.models.parameters import load_parameters, stored_dtype
from worker.models.spec import Spec
from worker.weights.quantized import SCHEMES
from worker.weights.reader import Weights

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class Loaded:
    engine: Engine
    grammars: Grammars | None
    kernels: Kernels
    model_id: str
    dtype: str


def load(checkpoint: Checkpoint, settings: WorkerSettings) -> Loaded:
    started = time.monotonic()
    config = load_config(checkpoint)
    spec, device = describe(config), choose_device(settings.device)
    context = max_total_tokens(config, settings.max_total_tokens)
    vocabulary = load_vocabulary(checkpoint, config)
    weights = Weights(checkpoint.fetch_weights(settings.weights_cache_override))
    model, precision = load_decoder(checkpoint.model_id, spec, weights, device, context, settings)
    grammars = None if settings.disable_grammar_support else _grammars(vocabulary, spec)
    log.info(
        "Loaded in %.1f s. The KV cache holds %d tokens, and a sequence up to %d",
        time.monotonic() - started,
        model.capacity.num_pages * model.capacity.page_size,
        model.capacity.max_length,
    )
    engine = Engine(model, vocabulary, share_prefixes=settings.prefix_caching)
    return Loaded(engine, grammars, model.kernels, checkpoint.model_id, precision)


def load_decoder(
    name: str, spec: Spec, weights: Weights, device: torch.device, context: int, settings: WorkerSettings
) -> tuple[Decoder, str]:
    """Also the name of its weights' precision."""
    dtype = getattr(torch, settings.dtype) if settings.dtype else stored_dtype(spec, weights)
    precision = settings.quantize or str(dtype).removeprefix("torch.")
    num_threads = settings.threads or usable_cores()
    wanted = "reference" if settings.disable_custom_kernels else settings.kernels
    kernels = choose_kernels(wanted, device, dtype, num_threads)
    log.info("Loading %s in %s on %s, with the %s kernels", name, precision, device, kernels.name)
    with torch_threads(num_threads):
        parameters = load_parameters(spec, weights, kernels, dtype, SCHEMES.get(precision))
    model = Decoder(spec, parameters, kernels, _capacity(settings, spec, kernels, context))
    model.forward([Chunk([0], start=0, pages=[0])])  # compiles now, so that no request waits for it
    return model, precision


def load_vocabulary(checkpoint: Checkpoint, config: Any) -> Vocabulary:
    tokenizer = load_tokenizer(checkpoint)
    flagged = {id_ for id_, token in tokenizer.added_tokens_decoder.items() if token.special}
    named_eos = [tokenizer.eos_token_id, config.eos_token_id]
    if (path := checkpoint.folder / "generation_config.json").exists():
        with reading(f"the {path.name} of {checkpoint.model_id}"):
            named_eos.append(json.loads(path.read_bytes()).get("eos_token_id"))
    eos_ids = {id_ for named in named_eos for id_ in (named if isinstance(named, list) else [named])} - {None}
    return Vocabulary(
        tokenizer.backend_tokenizer, frozenset({*flagged, *tokenizer.all_special_ids}), frozenset(eos_ids)
    )


def _grammars(vocabulary: Vocabulary, spec: Spec) -> Grammars | None:
    try:
        return Grammars(vocabulary, spec.vocab_size)
    except ValueError as error:
        log.warning("Grammars and tools will fail, since llguidance cannot use this tokenizer: %s", first_line(error))
        return None


def _capacity(settings: WorkerSettings, spec: Spec, kernels: Kernels, context: int) -> Capacity:
    on_cpu, page_size = kernels.device.type == "cpu", kernels.page_size
    free = torch.cuda.mem_get_info(kernels.device)[0] if kernels.device.type == "cuda" else free_memory_bytes()
    if kernels.device.type == "cuda":
        free -= int((1 - settings.cuda_memory_fraction) * torch.cuda.mem_get_info(kernels.device)[1])
    free_pages = max(0, free) // page_bytes(spec, kernels)
    if cache_tokens := settings.max_batch_total_tokens:
        if cache_tokens > free_pages * page_size:
            raise StartupError(
                f"--max-batch-total-tokens {cache_tokens} needs more memory than is free: "
                f"use {free_pages * page_size} or less"
            )
    else:
        affordable = int(free_pages * settings.cache_share(on_cpu)) * page_size
        cache_tokens = min(affordable, settings.max_batch_size * context)
    if cache_tokens < (settings.max_total_tokens or 2):
        raise StartupError(
            f"the KV cache has memory for only {cache_tokens} tokens: "
            "raise --cache-memory-fraction, or lower --max-total-tokens"
        )
    return Capacity(
        num_pages=-(-cache_tokens // page_size),
        page_size=page_size,
        max_length=min(context, cache_tokens),
        max_sequences=settings.max_batch_size,
        max_prefill_tokens=settings.max_batch_prefill_tokens or (192 if on_cpu else 4096),
        max_background_tokens=settings.max_batch_background_tokens or (2 if on_cpu else 32),
        max_drafts=settings.speculate,
        max_drafting_step=settings.speculate and max(settings.speculate + 1, 12 if on_cpu else 128),
    )
