"""Adds LoRA adapters to a running pool, and drops them. The list is in Redis, and each worker follows it."""

import asyncio
import secrets

from api.errors import ApiError, invalid, not_found
from api.jobs.registry import ModelRegistry, ids_by_name
from api.prompts.names import DEFAULT_MODEL_NAMES
from api.prompts.served_model import ServedModel
from common.adapters import LiveAdapter
from common.checkpoints.adapter_files import read_adapter_files
from common.checkpoints.live_adapters import find_live_adapter
from common.errors import ErrorType, StartupError
from common.generation import Task
from common.queue.adapters import Adapters
from common.queue.jobs import JobQueue
from common.queue.keys import digest

LOAD_TIMEOUT_S = 300  # each worker may have to download it
POLL_S = 0.1


async def add_adapter(name: str, source: str, model: ServedModel, models: ModelRegistry) -> LiveAdapter:
    """Return once every live worker has loaded the adapter. If one cannot, the adapter is dropped again."""
    if model.task is not Task.GENERATE:
        raise invalid(f"`model` must be one that generates, which {model.names[0]} does not")
    is_taken = name in DEFAULT_MODEL_NAMES or name in ids_by_name(await models.current())
    if is_taken and name not in model.live_adapters:
        raise _name_taken()
    pool = models.pools[model.id]
    if not await pool.workers():
        raise ApiError(ErrorType.UNAVAILABLE, "The model has no worker that could try the adapter")

    store = Adapters(pool.redis, pool.id)
    adapter = await asyncio.to_thread(_describe, name, source, model)
    listed = await store.find(await store.add(adapter))
    if listed is None or listed.digest != adapter.digest:
        raise _name_taken()
    try:
        await _wait_for_workers(listed.key, pool)
    except ApiError:
        await store.drop(name, adapter.key)  # which leaves alone one that an earlier request has added
        raise
    return listed


async def drop_adapter(name: str, models: ModelRegistry) -> None:
    """Take an adapter off the list. Requests that are running or queued still finish with it."""
    for model in await models.current():
        if key := model.live_adapters.get(name):
            await Adapters(models.pools[model.id].redis, model.pool).drop(name, key)
            return
        if name in model.adapters:
            raise invalid("that adapter is one of the workers' --lora-adapters, and stays until they restart", 409)
    raise not_found("adapter")


def _describe(name: str, source: str, model: ServedModel) -> LiveAdapter:
    try:
        checkpoint, pinned_source = find_live_adapter(source, model.settings.adapter_dir)
        files = read_adapter_files(checkpoint, model.checkpoint)
        identity = checkpoint.identity()
    except StartupError as error:
        raise invalid(f"the adapter cannot be read: {error}") from error
    return LiveAdapter(name, f"{name}@{secrets.token_hex(8)}", pinned_source, digest(identity), files)


async def _wait_for_workers(key: str, pool: JobQueue) -> None:
    for _ in range(round(LOAD_TIMEOUT_S / POLL_S)):
        workers = await pool.workers()
        for worker in workers:
            if key in worker.adapter_errors:
                raise invalid(f"the worker {worker.id} cannot load the adapter: {worker.adapter_errors[key]}")
        if workers and all(key in worker.live_adapters for worker in workers):
            return
        await asyncio.sleep(POLL_S)
    raise ApiError(ErrorType.UNAVAILABLE, f"Not every worker has loaded the adapter within {LOAD_TIMEOUT_S} s")


def _name_taken() -> ApiError:
    return invalid("`name` is that of a model or of another adapter: choose another, or delete that adapter", 409)
