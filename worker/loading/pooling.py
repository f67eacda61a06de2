"""From a checkpoint that embeds or scores to its engine: on our decoder if it has a spec, or else on transformers."""

import logging
import re
from dataclasses import replace
from typing import Any, NamedTuple

import torch

from common.checkpoints.checkpoint import Checkpoint
from common.checkpoints.pooling import Classifier, PoolingConfig, Verdict
from common.checkpoints.pretrained import load_tokenizer, needs_remote_code
from common.checkpoints.reading import reading
from common.errors import StartupError
from common.generation import GenerationRequest, PoolingInput, PoolingMode
from common.settings import WorkerSettings
from worker.engine.failures import Failure
from worker.engine.pooling import PoolingEngine
from worker.loading.cache_size import capacity_without_cache
from worker.loading.decoder import DecoderSource, dtype_name, precision_name
from worker.loading.options import Options
from worker.loading.pooler import CLASSIFIER_TENSORS, load_head, load_layers
from worker.loading.shards import build
from worker.loading.sources import open_model, spec_of
from worker.models.families.encoders import ENCODERS
from worker.models.pooler import Pooler
from worker.models.spec.model import ModelSpec, NotOnDecoder
from worker.weights.reader import Weights

PAGE_SIZE = 16
PROBE_TOKENS = 8
# What a checkpoint may have from its pretraining, which an embedding does not go through.
PRETRAINING_HEADS = re.compile(r"((\w+\.)?pooler|cls|lm_head|head|decoder|vocab_\w+|\w+_predictions)\..*")

log = logging.getLogger(__name__)


class LoadedPooling(NamedTuple):
    engine: PoolingEngine
    precision_name: str


def load_pooling(
    checkpoint: Checkpoint, config: Any, pooling: PoolingConfig, settings: WorkerSettings, options: Options
) -> LoadedPooling:
    if settings.adapters:
        raise StartupError(f"--lora-adapters needs a model that generates, which {checkpoint.model_id} does not")
    options = replace(options, speculate=0, cuda_graphs=())  # no step only decodes
    try:
        spec = _describe(checkpoint, config, open_model(checkpoint, settings, read_quantized=False))
    except NotOnDecoder as obstacle:
        log.info("Loading %s on the transformers back end, since the decoder lacks %s", checkpoint.model_id, obstacle)
        loaded = _load_on_transformers(checkpoint, config, pooling, settings, options)
    else:
        loaded = _load_on_decoder(checkpoint, config, spec, pooling, settings, options)
    _probe(loaded.engine, checkpoint.model_id, pooling.width)
    return loaded


def _probe(engine: PoolingEngine, model_id: str, width: int) -> None:
    """Run one input. Parts that do not fit together then stop the start-up, and not each worker at its first step."""
    length = min(PROBE_TOKENS, engine.model.capacity.max_length)
    engine.add("probe", GenerationRequest([0] * length, 1, pooling=(PoolingInput(length),)))
    with reading(f"the model {model_id}"):
        outcomes = engine.step()
        while not outcomes:
            outcomes = engine.step()
    _, outcome = outcomes[0]
    if isinstance(outcome, Failure):
        raise StartupError(f"{model_id} cannot be served: {outcome.message}")
    num_given = len(outcome.raw) // torch.float32.itemsize
    if num_given != width:
        raise StartupError(f"{model_id} gives {num_given} numbers for an input, but its configs say {width}")


def _load_on_decoder(
    checkpoint: Checkpoint,
    config: Any,
    spec: ModelSpec,
    pooling: PoolingConfig,
    settings: WorkerSettings,
    options: Options,
) -> LoadedPooling:
    weights = open_model(checkpoint, settings)
    tokenizer = load_tokenizer(checkpoint, config).backend_tokenizer
    layers = load_head(pooling.head, spec, weights, tokenizer) if pooling.head else load_layers(pooling.steps)
    pooler = Pooler(pooling.modes, layers)
    source = DecoderSource(checkpoint.model_id, spec, weights, pooling.max_length, tokenizer=tokenizer)
    if pooler.needs_all_states or not spec.is_causal:
        source = source._replace(max_span=pooling.max_length)
        options = _with_cache_for_one_step(options, pooling.max_length)
    engine = PoolingEngine(
        build(source, options), pooler, is_causal=spec.is_causal, share_prefixes=settings.prefix_caching
    )
    return LoadedPooling(engine, precision_name(source, options))


def _describe(checkpoint: Checkpoint, config: Any, weights: Weights) -> ModelSpec:
    """Return the model's spec without its LM head, or raise NotOnDecoder."""
    if checkpoint.trust_remote_code and needs_remote_code(checkpoint.whole):
        raise NotOnDecoder("the code that comes with it")
    if getattr(config, "use_bidirectional_attention", False) is True or not getattr(config, "is_causal", True):
        raise NotOnDecoder("attention both ways in this family")
    if any(name.endswith("LayerNorm.gamma") for name in weights):
        raise NotOnDecoder("the names under which its norms are stored")
    encoder = ENCODERS.get(config.model_type)
    spec = encoder(config) if encoder else spec_of(config, weights)
    return replace(spec, has_head=False, spare_tensors=(*spec.spare_tensors, CLASSIFIER_TENSORS))


def _with_cache_for_one_step(options: Options, max_length: int) -> Options:
    """Keep the KV cache small, for a model whose keys last only a step. Rounding them would then save nothing."""
    capacity = capacity_without_cache(options, PAGE_SIZE, max_length)
    num_tokens = capacity.max_prefill_tokens + 2 * max_length + PAGE_SIZE * capacity.max_sequences
    num_tokens = min(num_tokens, options.max_batch_total_tokens or num_tokens)
    return replace(options, max_batch_total_tokens=num_tokens, kv_cache_dtype=None)


def _load_on_transformers(
    checkpoint: Checkpoint, config: Any, pooling: PoolingConfig, settings: WorkerSettings, options: Options
) -> LoadedPooling:
    # transformers' models take seconds to import.
    from transformers import AutoModel, AutoModelForSequenceClassification, AutoModelForTextEncoding

    from worker.models.transformers.encoder import EncoderRunner
    from worker.models.transformers.modules import choose_dtype, load_module

    if options.quantize or options.num_shard > 1 or isinstance(pooling.head, Verdict) or checkpoint.whole.gguf:
        raise StartupError(
            f"{checkpoint.model_id} does not fit our decoder, which --quantize, --num-shard, GGUF and scoring by an LM "
            "head need"
        )
    is_classifier = isinstance(pooling.head, Classifier)
    auto: Any = AutoModelForTextEncoding if config.model_type in ("t5", "mt5", "umt5") else AutoModel
    weights = open_model(checkpoint, settings, read_quantized=False)
    torch.set_num_threads(options.threads)
    module = load_module(
        AutoModelForSequenceClassification if is_classifier else auto,
        config,
        weights,
        options.device,
        choose_dtype(config, options.device, options.dtype),
        trust_remote_code=checkpoint.trust_remote_code and needs_remote_code(checkpoint.whole),
        is_wanted=lambda name: is_classifier or not PRETRAINING_HEADS.fullmatch(name),
    )
    # A classifier's module gives one row for each input, which is the result.
    pooler = Pooler([PoolingMode.LAST] if is_classifier else pooling.modes, load_layers(pooling.steps))

    # Its pages hold nothing, and only limit a step.
    capacity = capacity_without_cache(options, PAGE_SIZE, pooling.max_length)
    num_pages = capacity.pages_for(capacity.max_prefill_tokens + 2 * pooling.max_length) + capacity.max_sequences
    capacity = replace(capacity, max_span=pooling.max_length, num_pages=num_pages)
    runner = EncoderRunner(module, capacity, is_classifier)
    return LoadedPooling(PoolingEngine(runner, pooler, is_causal=False, share_prefixes=False), dtype_name(module.dtype))
