"""From settings to a warmed-up engine."""

import logging
import time
from collections.abc import Callable
from dataclasses import dataclass, fields, replace
from functools import partial
from typing import Any, NamedTuple, cast

import torch

from common.checkpoints.checkpoint import Checkpoint
from common.checkpoints.context_length import context_length
from common.checkpoints.generation_config import special_ids
from common.checkpoints.pooling import load_pooling_config
from common.checkpoints.pretrained import load_config, load_tokenizer, needs_remote_code
from common.errors import StartupError, first_line
from common.generation import GenerationRequest
from common.images.families import load_image_processor, vision_of
from common.queue.keys import digest
from common.settings import WorkerSettings
from common.system.resources import free_memory_bytes, usable_cores
from worker.engine.detokenizer import Vocabulary
from worker.engine.engine import Engine
from worker.engine.pooling import PoolingEngine
from worker.engine.sampling.grammar import Grammars
from worker.engine.store.folder import ChunkFolder
from worker.kernels.choice import choose_device, torch_threads
from worker.loading.adapter_slots import AdapterSlots
from worker.loading.cache_size import default_batch_size
from worker.loading.decoder import DecoderSource, dtype_name, precision_name
from worker.loading.draft_model import DEFAULT_NUM_DRAFTS, load_draft_decoder, with_room_for
from worker.loading.gpus import claim_gpus
from worker.loading.kv_store import build_kv_store, describe_numbers
from worker.loading.options import Options
from worker.loading.pooling import load_pooling
from worker.loading.reserves import draft_head_bytes, vision_tower_bytes
from worker.loading.shards import build
from worker.loading.sources import open_adapter, open_model, open_weights, spec_of
from worker.loading.vision import load_vision_tower, longest_span
from worker.models.context import MultimodalInputs
from worker.models.decoder import Decoder
from worker.models.draft_heads import count_draft_heads, draft_with_heads, load_draft_heads
from worker.models.interface import Drafter, ModelRunner
from worker.models.mtp import DecoderWithMtp, has_mtp, propose_drafts
from worker.models.spec.model import ModelSpec, NotOnDecoder
from worker.parallel.runner import TensorParallelRunner

ImageEncoder = Callable[[GenerationRequest], MultimodalInputs]

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class LoadedEngine:
    """An engine, and what the serving loop needs beside it."""

    engine: Engine | PoolingEngine
    grammars: Grammars | None
    encode_images: ImageEncoder | None  # slow, and may run beside the engine's steps
    model_id: str
    dtype: str
    adapters: dict[str, str]  # a digest of each one's identity, by its name
    paces_prompts: bool = False  # their chunks are sized by time, and not by the operator
    adapter_slots: AdapterSlots | None = None  # if it can take adapters


class _ModelFiles(NamedTuple):
    """The checkpoints that make up the served model, and what has been read from them ahead of the weights."""

    checkpoint: Checkpoint
    config: Any
    context: int
    vocabulary: Vocabulary
    adapters: dict[str, Checkpoint]
    draft_heads: Checkpoint | None
    has_remote_code: bool


class _LoadedModel(NamedTuple):
    runner: ModelRunner
    precision_name: str
    encode_images: ImageEncoder | None
    draft_model: Decoder | None = None


def load(checkpoint: Checkpoint, settings: WorkerSettings) -> LoadedEngine:
    """Load a model, on our decoder if it fits and otherwise on the transformers back end, and build its engine."""
    config = load_config(checkpoint, settings.rope_scaling, settings.rope_factor)
    pooling = load_pooling_config(checkpoint, config, settings.max_total_tokens)
    if not pooling:
        return _load_generating(checkpoint, config, settings)
    engine, precision = load_pooling(checkpoint, config, pooling, settings, options_of(settings))
    log.info("Loaded a model to %s inputs of up to %d tokens", pooling.task, engine.model.capacity.max_length)
    return LoadedEngine(engine, None, None, checkpoint.model_id, precision, adapters={})


def _load_generating(checkpoint: Checkpoint, config: Any, settings: WorkerSettings) -> LoadedEngine:
    started_at = time.monotonic()
    store_folder = ChunkFolder(settings.kv_store, settings.kv_store_bytes) if settings.kv_store else None
    draft_checkpoint = checkpoint.draft_heads(settings.draft_heads)
    options = _with_drafts(options_of(settings), draft_checkpoint, settings)
    files = _find_model_files(checkpoint, config, draft_checkpoint, settings)

    model = _load_model(files, settings, options)
    runner = model.runner
    drafter = _load_drafter(runner, draft_checkpoint, options.speculate)
    grammars = None if settings.disable_grammar_support else _load_grammars(files.vocabulary, runner.vocab_size)
    log.info(
        "Loaded in %.1f s. The KV cache holds %d tokens, and a sequence up to %d",
        time.monotonic() - started_at,
        runner.capacity.num_pages * runner.capacity.page_size,
        runner.capacity.max_length,
    )

    has_paged_cache = runner.placement.kernels != "torch"
    share_prefixes = settings.prefix_caching and has_paged_cache
    engine = Engine(
        runner,
        files.vocabulary,
        share_prefixes=share_prefixes,
        adapters=files.adapters,
        drafter=drafter,
        draft_model=model.draft_model,
    )
    adapter_digests = {name: digest(adapter.identity()) for name, adapter in files.adapters.items()}
    if store_folder and has_paged_cache:
        numbers = describe_numbers(checkpoint, settings, options, runner.placement, model.precision_name)
        engine.store = build_kv_store(engine, store_folder, numbers, list(adapter_digests.values()))
    elif store_folder:
        log.warning("--kv-store has no effect, since the model runs without paged attention")
    adapter_slots = None
    if isinstance(runner, Decoder | TensorParallelRunner):
        adapter_slots = AdapterSlots(engine, runner, settings.adapter_dir)
    return LoadedEngine(
        engine,
        grammars,
        model.encode_images,
        checkpoint.model_id,
        model.precision_name,
        adapter_digests,
        paces_prompts=engine.model.placement.kernels == "cpu" and not settings.max_batch_prefill_tokens,
        adapter_slots=adapter_slots,
    )


def options_of(settings: WorkerSettings) -> Options:
    """Copy the settings that shape a model, and settle those that depend on the machine. It may claim GPUs."""
    num_gpus = torch.cuda.device_count() if settings.may_use_gpus else 0
    num_shards = settings.num_shards(num_gpus)
    device_name = settings.device
    if settings.gpu_lock_dir:
        device_name = claim_gpus(settings.gpu_lock_dir, num_shards)
    device = choose_device(device_name)

    values: dict[str, Any] = {field.name: getattr(settings, field.name, None) for field in fields(Options)}
    values.update(
        device=device,
        num_shard=num_shards,
        max_batch_size=settings.max_batch_size or default_batch_size(device),
        speculate=settings.speculate or 0,
        threads=settings.threads or usable_cores(),
        kernels="reference" if settings.disable_custom_kernels else settings.kernels,
        cache_memory_fraction=settings.cache_share(on_cpu=device.type == "cpu"),
        reserved_bytes=0,
        free_host_bytes=free_memory_bytes,
    )
    return Options(**values)


def _with_drafts(options: Options, draft_heads: Checkpoint | None, settings: WorkerSettings) -> Options:
    """Settle the number of drafts, and keep memory free for any draft heads."""
    if draft_heads and settings.draft_model_id:
        raise StartupError(
            f"{draft_heads.model_id} has draft heads: give its base as --model-id, or no --draft-model-id"
        )
    if settings.draft_model_id and settings.speculate is None:
        options = replace(options, speculate=DEFAULT_NUM_DRAFTS)
    if draft_heads and settings.speculate is None:
        options = replace(options, speculate=count_draft_heads(draft_heads.settings("config.json")))
    if draft_heads and options.speculate:
        options = replace(options, reserved_bytes=draft_head_bytes(open_weights(draft_heads), options.dtype))
    return options


def _find_model_files(
    checkpoint: Checkpoint, config: Any, draft_heads: Checkpoint | None, settings: WorkerSettings
) -> _ModelFiles:
    return _ModelFiles(
        checkpoint=checkpoint,
        config=config,
        context=context_length(config, settings.max_total_tokens).total,
        vocabulary=_load_vocabulary(checkpoint, config),
        adapters={name: Checkpoint.find_adapter(model_id, revision) for name, model_id, revision in settings.adapters},
        draft_heads=draft_heads,
        has_remote_code=checkpoint.trust_remote_code and needs_remote_code(checkpoint.whole),
    )


def _load_vocabulary(checkpoint: Checkpoint, config: Any) -> Vocabulary:
    tokenizer = load_tokenizer(checkpoint, config)
    added_special_ids = {id_ for id_, token in tokenizer.added_tokens_decoder.items() if token.special}
    all_special_ids = frozenset({*added_special_ids, *tokenizer.all_special_ids})
    configured_eos_ids, start_ids = special_ids(checkpoint, config)
    eos_ids = frozenset({*configured_eos_ids, tokenizer.eos_token_id} - {None})
    return Vocabulary(tokenizer.backend_tokenizer, all_special_ids, eos_ids, start_ids)


def _load_model(files: _ModelFiles, settings: WorkerSettings, options: Options) -> _LoadedModel:
    checkpoint = files.checkpoint
    try:
        spec = _describe_for_decoder(files, settings)
    except NotOnDecoder as obstacle:
        log.info("Loading %s on the transformers back end, since the decoder lacks %s", checkpoint.model_id, obstacle)
        if files.adapters or files.draft_heads or checkpoint.whole.gguf:
            raise StartupError(f"adapters, draft heads and GGUF need our decoder, which lacks {obstacle}") from obstacle
        if settings.draft_model_id:
            raise StartupError(f"--draft-model-id needs our decoder, which lacks {obstacle}") from obstacle
        return _load_on_transformers(files, settings, options)
    return _load_on_decoder(files, spec, settings, options)


def _describe_for_decoder(files: _ModelFiles, settings: WorkerSettings) -> ModelSpec:
    """Return the model's spec, or raise NotOnDecoder with what our decoder lacks."""
    if files.has_remote_code:
        raise NotOnDecoder("the code that comes with it")
    return spec_of(files.config, open_model(files.checkpoint, settings, read_quantized=False))


def _load_on_decoder(files: _ModelFiles, spec: ModelSpec, settings: WorkerSettings, options: Options) -> _LoadedModel:
    adapters = [open_adapter(name, adapter) for name, adapter in files.adapters.items()]
    weights = open_model(files.checkpoint, settings)
    draft_model = None
    if settings.draft_model_id and options.speculate:  # first: the KV cache takes what is left
        draft_model = load_draft_decoder(settings.draft_model_id, files.vocabulary.tokenizer, settings, options)
        options = with_room_for(draft_model, options)
    uses_mtp = has_mtp(spec, weights) and not files.draft_heads and not draft_model
    if uses_mtp and not options.speculate:
        log.info("The checkpoint has a layer for multi-token prediction, which --speculate would draft with")
        uses_mtp = False
    source = DecoderSource(
        files.checkpoint.model_id,
        spec,
        weights,
        files.context,
        adapters=adapters,
        uses_mtp=uses_mtp,
        tokenizer=files.vocabulary.tokenizer,
    )
    encode_images = None
    if vision_of(files.config):
        source = source._replace(max_span=longest_span(files.config, files.context))
        vision_module = load_vision_tower(files.config, weights, options)  # first: the KV cache takes what is left
        encode_images, options = _load_image_encoder(vision_module, files, options)
    return _LoadedModel(build(source, options), precision_name(source, options), encode_images, draft_model)


def _load_on_transformers(files: _ModelFiles, settings: WorkerSettings, options: Options) -> _LoadedModel:
    from worker.loading.transformers_backend import build_runner, load_calls

    weights = open_model(files.checkpoint, settings, read_quantized=False)
    calls = load_calls(files.config, weights, options, files.vocabulary.start_ids, files.has_remote_code)
    encode_images = None
    if vision_of(files.config):
        encode_images, options = _load_image_encoder(calls.module, files, options)
    precision = dtype_name(calls.module.dtype)
    return _LoadedModel(build_runner(calls, files.context, options), precision, encode_images)


def _load_drafter(runner: ModelRunner, checkpoint: Checkpoint | None, num_drafts: int) -> Drafter | None:
    """Connect the model's own multi-token prediction to the engine, or else any draft heads that are to be used."""
    decoder = runner.decoder if isinstance(runner, TensorParallelRunner) else cast(Decoder, runner)
    if isinstance(decoder, DecoderWithMtp):
        return partial(propose_drafts, runner)
    if not checkpoint or not num_drafts:
        return None
    heads = load_draft_heads(checkpoint.settings("config.json"), open_weights(checkpoint), decoder, num_drafts)
    return partial(draft_with_heads, heads, decoder)


def _load_grammars(vocabulary: Vocabulary, vocab_size: int) -> Grammars | None:
    try:
        return Grammars(vocabulary, vocab_size)
    except ValueError as error:
        log.warning("Grammars and tools will fail, since llguidance cannot use this tokenizer: %s", first_line(error))
        return None


def _load_image_encoder(vision_module: Any, files: _ModelFiles, options: Options) -> tuple[ImageEncoder, Options]:
    """Return the encoder, and options that keep memory free for its work."""
    from worker.models.transformers.tower import VisionTower

    tower = VisionTower(vision_module, files.config, load_image_processor(files.checkpoint.whole, files.config))
    reserved_bytes = options.reserved_bytes + vision_tower_bytes(tower.encode, options.device)
    with_threads = torch_threads(options.threads)
    return with_threads(tower.encode_images), replace(options, reserved_bytes=reserved_bytes)
