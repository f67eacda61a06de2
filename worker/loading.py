"""From settings to a warmed-up engine."""

import json
import logging
import time
from dataclasses import dataclass, fields
from typing import Any

import torch

from common.checkpoint import Checkpoint, reading
from common.errors import first_line
from common.pretrained import load_config, load_tokenizer, max_total_tokens
from common.resources import free_memory_bytes, usable_cores
from common.settings import WorkerSettings
from worker.building.decoder import Source, precision
from worker.building.gpus import claim_gpus
from worker.building.options import Options
from worker.building.shards import build
from worker.engine.detokenizer import Vocabulary
from worker.engine.engine import Engine
from worker.engine.grammar import Grammars
from worker.kernels.choice import choose_device
from worker.kernels.interface import Kernels
from worker.models.families import describe
from worker.models.spec import Spec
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
    spec, options = describe(config), options_of(settings)
    context = max_total_tokens(config, settings.max_total_tokens)
    vocabulary = load_vocabulary(checkpoint, config)
    weights = Weights(checkpoint.fetch_weights(settings.weights_cache_override))
    source = Source(checkpoint.model_id, spec, weights, context)
    model = build(source, options)
    grammars = None if settings.disable_grammar_support else _grammars(vocabulary, spec)
    log.info(
        "Loaded in %.1f s. The KV cache holds %d tokens, and a sequence up to %d",
        time.monotonic() - started,
        model.capacity.num_pages * model.capacity.page_size,
        model.capacity.max_length,
    )
    engine = Engine(model, vocabulary, share_prefixes=settings.prefix_caching)
    return Loaded(engine, grammars, model.kernels, checkpoint.model_id, precision(source, options))


def options_of(settings: WorkerSettings) -> Options:
    num_shards = settings.num_shards(torch.cuda.device_count() if settings.may_use_gpus else 0)
    claimed = settings.gpu_lock_dir and claim_gpus(settings.gpu_lock_dir, num_shards)
    device = choose_device(claimed or settings.device)
    settled = {
        "device": device,
        "num_shard": num_shards,
        "threads": settings.threads or usable_cores(),
        "kernels": "reference" if settings.disable_custom_kernels else settings.kernels,
        "cache_memory_fraction": settings.cache_share(on_cpu=device.type == "cpu"),
        "free_host_bytes": free_memory_bytes,
    }
    return Options(**{field.name: getattr(settings, field.name, None) for field in fields(Options)} | settled)  # type: ignore[arg-type]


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
