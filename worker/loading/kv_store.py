"""Connects an engine to --kv-store, under names that tell its numbers from those of any other worker."""

import hashlib
from collections.abc import Mapping, Sequence
from dataclasses import fields
from pathlib import Path
from typing import cast

import torch
import transformers
from llvmlite import binding

import worker
from common.checkpoints.checkpoint import Checkpoint
from common.checkpoints.identity import model_identity, worker_flags
from common.queue.keys import digest
from common.settings import WorkerSettings
from worker.engine.engine import Engine
from worker.engine.store.folder import ChunkFolder
from worker.engine.store.kv_store import KvStore
from worker.loading.options import Options
from worker.models.cache import CacheKind
from worker.models.cache_pools import CachePools, LocalPools, pools_of
from worker.models.decoder import Decoder
from worker.models.interface import ModelRunner, Placement
from worker.parallel.runner import ShardedPools, TensorParallelRunner

# Workers that differ only in these share their chunks. Every other field of `Options` is part of a chunk's name.
OPTIONS_THAT_KEEP_THE_NUMBERS = {
    "threads",
    "max_batch_size",
    "cache_memory_fraction",
    "cuda_graphs",
    "cuda_memory_fraction",
    "speculate",
    "max_total_tokens",
    "max_batch_prefill_tokens",
    "max_batch_background_tokens",
    "max_batch_total_tokens",
    "reserved_bytes",
    "free_host_bytes",
    # These count as they were settled, and not as they were given.
    "device",
    "kernels",
}


def describe_numbers(
    checkpoint: Checkpoint, settings: WorkerSettings, options: Options, placement: Placement, precision: str
) -> dict[str, object]:
    """List all that the keys and values of a text depend on, apart from their layout and any adapter."""
    names = [field.name for field in fields(options) if field.name not in OPTIONS_THAT_KEEP_THE_NUMBERS]
    return {
        "model": model_identity(checkpoint, settings),
        "flags": worker_flags(checkpoint, settings),
        "options": {name: getattr(options, name) for name in names},
        "precision": precision,
        "placement": placement._replace(device=torch.device(placement.device.type)),
        # The cpu kernels promise the same bits for a seed, and those depend on the instructions.
        "instructions": binding.get_host_cpu_features().flatten() if placement.kernels == "cpu" else None,
        "code": (_source_digest(), torch.__version__, transformers.__version__),
    }


def build_kv_store(
    engine: Engine, folder: ChunkFolder, numbers: Mapping[str, object], adapter_digests: Sequence[str]
) -> KvStore:
    pools = _pools(engine.model)
    model = numbers, engine.model.capacity.page_size, pools.layout
    namespaces = [digest(repr((model, adapter))) for adapter in (None, *adapter_digests)]
    return KvStore(engine.scheduler, pools, folder, namespaces)


def _pools(runner: ModelRunner) -> CachePools:
    if isinstance(runner, TensorParallelRunner):
        return ShardedPools(runner)
    if isinstance(runner, Decoder):
        return pools_of(runner)
    from worker.models.transformers.paged import PagedRunner  # slow to import

    caches = [(CacheKind.PAGES, cache) for _, cache in cast(PagedRunner, runner).layers]
    return LocalPools(caches, runner.placement.device)


def _source_digest() -> str:
    """Hash the worker's code, since a change in it may change the numbers, their order in a page, or the files."""
    sources = sorted(Path(worker.__file__).parent.rglob("*.py"))
    return hashlib.sha256(b"".join(source.read_bytes() for source in sources)).hexdigest()
