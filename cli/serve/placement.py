"""Divides one machine's threads, GPUs and memory among the workers of `serve`."""

import subprocess
import sys
from pathlib import Path
from typing import Any

from common.settings import ServeSettings
from common.system.resources import usable_cores

GPU_DRIVERS = Path("/dev/nvidiactl"), Path("/dev/kfd"), Path("/dev/dxg")


def count_gpus(settings: ServeSettings) -> int:
    """Count the GPUs that the workers may use. Another process asks torch, which is too large to import here."""
    has_driver = any(driver.exists() for driver in GPU_DRIVERS)
    if not settings.may_use_gpus or not has_driver:
        return 0
    probe = [sys.executable, "-P", "-c", "import torch; print(torch.cuda.device_count())"]
    output = subprocess.run(probe, capture_output=True, check=False).stdout
    return int(output or 0)


def worker_settings(settings: ServeSettings, num_gpus: int) -> list[ServeSettings]:
    """Give each worker its model, and its share of the threads, the GPUs and the memory."""
    num_workers = settings.workers * len(settings.model_id)
    num_shards = settings.num_shards(num_gpus)
    # Workers are dealt in turn to groups of `num_shards` GPUs. The CPU counts as one group.
    num_groups = max(1, num_gpus // num_shards)
    on_cpu = not num_gpus and (settings.device or "cpu") == "cpu"
    threads_each, spare_threads = divmod(settings.threads or usable_cores(), num_workers)

    workers = []
    for index in range(num_workers):
        model_index = index // settings.workers
        group = index % num_groups
        num_workers_in_group = len(range(group, num_workers, num_groups))
        num_threads = threads_each + 1 if index < spare_threads else threads_each
        changes: dict[str, Any] = {
            "model_id": (settings.model_id[model_index],),
            "threads": max(1, num_threads),
            "device": f"cuda:{group * num_shards}" if num_gpus else settings.device,
            "num_shard": num_shards,
            "cache_memory_fraction": settings.cache_share(on_cpu=on_cpu) / num_workers_in_group,
        }
        if model_index > 0:  # adapters and drafters belong to the first model
            changes |= {"lora_adapters": (), "draft_heads": None, "draft_model_id": None, "draft_quantize": None}
        workers.append(settings.model_copy(update=changes))
    return workers
