"""The settings that shape a model, without the library that reads them. common/settings.py explains each."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass

import torch


@dataclass(frozen=True)
class Options:
    device: torch.device
    threads: int
    max_batch_size: int
    cache_memory_fraction: float
    cuda_graphs: Sequence[int] | None = None
    cuda_memory_fraction: float = 1.0
    num_shard: int = 1
    kernels: str | None = None
    dtype: str | None = None
    quantize: str | None = None
    kv_cache_dtype: str | None = None
    exact_arithmetic: bool = False
    speculate: int = 0
    max_total_tokens: int | None = None
    max_batch_prefill_tokens: int | None = None
    max_batch_background_tokens: int | None = None
    max_batch_total_tokens: int | None = None
    reserved_bytes: int = 0  # of the device's memory, for what comes after the KV cache is sized
    free_host_bytes: Callable[[], int] | None = None  # without it, `max_batch_total_tokens` is taken on trust
