"""Divides one machine's threads, GPUs and memory among the workers of `serve`."""

import subprocess
import sys
from collections import Counter
from collections.abc import Iterator
from pathlib import Path
from typing import Any, NamedTuple

from common.settings import FIRST_MODEL_SETTINGS, ServeSettings
from common.system.resources import usable_cores

GPU_DRIVERS = Path("/dev/nvidiactl"), Path("/dev/kfd"), Path("/dev/dxg")
LEAST_MEMORY_LEFT = 0.1  # of a device's share, for the models that are given none of their own


def count_gpus(settings: ServeSettings) -> int:
    """Count the GPUs that the workers may use. Another process asks torch, which is too large to import here."""
    has_driver = any(driver.exists() for driver in GPU_DRIVERS)
    if not has_driver or not any(worker.may_use_gpus for worker in _by_model(settings)):
        return 0
    probe = [sys.executable, "-P", "-c", "import torch; print(torch.cuda.device_count())"]
    output = subprocess.run(probe, capture_output=True, check=False).stdout
    return int(output or 0)


def worker_settings(settings: ServeSettings, num_gpus: int) -> list[ServeSettings]:
    """Give each worker its model, and its share of the threads, the GPUs and the memory."""
    workers = [worker for worker in _by_model(settings) for _ in range(worker.workers)]
    devices = _deal_devices(workers, num_gpus)
    threads = _divide_threads(workers, settings.threads or usable_cores())
    placed = []
    for worker, device, num_threads in zip(workers, devices, threads, strict=True):
        neighbours = [other for other, its_device in zip(workers, devices, strict=True) if device.meets(its_device)]
        memory_share = settings.cache_share(on_cpu=device.name in (None, "cpu"))
        changes: dict[str, Any] = {
            "device": device.name,
            "num_shard": worker.num_shards(num_gpus),
            "threads": num_threads,
            "cache_memory_fraction": _memory_fraction(worker, neighbours, memory_share),
            "model_settings": {},
        }
        placed.append(worker.model_copy(update=changes))
    return placed


def _by_model(settings: ServeSettings) -> Iterator[ServeSettings]:
    """Yield the settings of each model's workers."""
    shared = settings
    for entry, (model_id, _) in zip(settings.model_id, settings.models, strict=True):
        yield shared.for_model(model_id).model_copy(update={"model_id": (entry,)})
        defaults = {name: ServeSettings.model_fields[name].default for name in FIRST_MODEL_SETTINGS}
        shared = settings.model_copy(update=defaults)


def _own(worker: ServeSettings, name: str) -> Any:
    """Return a setting if it is given for the worker's model alone. The other workers divide what those leave."""
    ((model_id, _),) = worker.models
    return getattr(worker, name) if name in worker.model_settings.get(model_id, {}) else None


def _divide_threads(workers: list[ServeSettings], num_threads: int) -> list[int]:
    own = [_own(worker, "threads") for worker in workers]
    num_sharing = max(1, own.count(None))
    threads_each, num_spare = divmod(max(num_sharing, num_threads - sum(filter(None, own))), num_sharing)
    shares = (threads_each + (index < num_spare) for index in range(num_sharing))
    return [given or next(shares) for given in own]


def _memory_fraction(worker: ServeSettings, neighbours: list[ServeSettings], device_share: float) -> float:
    """`neighbours` are all the workers on its device, itself included."""
    own = [_own(neighbour, "cache_memory_fraction") for neighbour in neighbours]
    left = max(device_share - sum(filter(None, own)), LEAST_MEMORY_LEFT * device_share)
    fraction: float = _own(worker, "cache_memory_fraction") or left / own.count(None)
    return fraction


class _Device(NamedTuple):
    name: str | None
    gpus: range = range(0)

    def meets(self, other: "_Device") -> bool:
        if self.gpus or other.gpus:
            return not set(self.gpus).isdisjoint(other.gpus)
        return (self.name or "cpu") == (other.name or "cpu")


def _deal_devices(workers: list[ServeSettings], num_gpus: int) -> list[_Device]:
    """Give each worker that names no device the least used GPUs, as many as it has shards."""
    named = [_named_device(worker, num_gpus) for worker in workers]
    num_users = Counter(gpu for device in named if device for gpu in device.gpus)
    devices = []
    for worker, device in zip(workers, named, strict=True):
        if device is None:
            num_shards = worker.num_shards(num_gpus)
            starts = range(0, max(1, num_gpus - num_shards + 1), num_shards)
            groups = [range(start, start + num_shards) for start in starts]
            gpus = min(groups, key=lambda group: sum(num_users[gpu] for gpu in group))
            num_users.update(gpus)
            devices.append(_Device(f"cuda:{gpus.start}", gpus))
        else:
            devices.append(device)
    return devices


def _named_device(worker: ServeSettings, num_gpus: int) -> _Device | None:
    """Return a worker's device, or None if we choose its GPUs."""
    if num_gpus and worker.may_use_gpus:
        return None
    kind, _, index = (worker.device or "").partition(":")
    if kind == "cuda" and index.isdecimal():
        return _Device(worker.device, range(int(index), int(index) + (worker.num_shard or 1)))
    return _Device(worker.device)
