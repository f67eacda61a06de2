"""A worker process, from start to exit."""

import asyncio
import logging
import os
import secrets
import signal
import socket

import uvloop
from redis.asyncio import Redis

from common.adapters import AdapterFiles
from common.checkpoints.adapter_files import read_adapter_files
from common.checkpoints.checkpoint import Checkpoint
from common.checkpoints.identity import former_identities, model_identity, worker_flags
from common.errors import StartupError, first_line
from common.queue.claims import PoolSettings, WorkerQueue
from common.queue.pools import join_pool
from common.queue.revisions import agreed_checkpoint
from common.redis.connection import connect
from common.settings import WorkerSettings
from common.system.resources import settle_memory
from common.telemetry.tracing import export_traces
from worker.loading.engine import LoadedEngine, load
from worker.serving.heartbeat import Heartbeat
from worker.serving.loop import Loop

log = logging.getLogger(__name__)


def run_worker(settings: WorkerSettings) -> None:
    if len(settings.models) > 1:
        raise StartupError("a worker serves one model: give --model-id once, and start a worker for each")
    model_id, revision = settings.models[0]
    settings = settings.for_model(model_id)
    if settings.otlp_endpoint:
        export_traces(settings.otlp_endpoint, settings.otlp_service_name)
    with asyncio.Runner(loop_factory=uvloop.new_event_loop) as runner:
        redis = runner.run(connect(settings.redis_url))
        checkpoint = runner.run(agreed_checkpoint(redis, model_id, revision, settings))
        identity = model_identity(checkpoint, settings)
        flags = worker_flags(checkpoint, settings)
        adapter_files = _read_adapters(checkpoint, settings)
        loaded = load(checkpoint, settings)
        if model_identity(checkpoint, settings) != identity or worker_flags(checkpoint, settings) != flags:
            raise StartupError(f"the files of {checkpoint.model_id} changed while they were loaded: start again")
        settle_memory()
        # Only now, so that a worker that cannot load takes no pool's jobs from one that can.
        pool = runner.run(join_pool(redis, identity, former_identities(checkpoint), settings.queue_partitions))
        pool_settings = PoolSettings(identity, loaded.dtype, loaded.adapters, flags)
        runner.run(serve(loaded, redis, pool, pool_settings, adapter_files, settings))
        if loaded.engine.store:
            loaded.engine.store.close()


def _read_adapters(checkpoint: Checkpoint, settings: WorkerSettings) -> dict[str, AdapterFiles]:
    files = {}
    for name, model_id, revision in settings.adapters:
        adapter = Checkpoint.find_adapter(model_id, revision)
        files[name] = read_adapter_files(adapter, checkpoint)
    return files


async def serve(
    loaded: LoadedEngine,
    redis: Redis,
    pool: str,
    pool_settings: PoolSettings,
    adapter_files: dict[str, AdapterFiles],
    settings: WorkerSettings,
) -> None:
    """Serve until SIGTERM or SIGINT, and then until the running requests have ended or been handed over."""
    worker_id = f"{socket.gethostname()}-{os.getpid()}-{secrets.token_hex(2)}"
    queue = WorkerQueue(redis, pool, worker_id)
    loop = Loop(loaded, queue)
    heartbeat = Heartbeat(loop, loaded, queue, pool_settings, adapter_files, settings.health_file)

    def on_signal() -> None:
        log.info("Stopping, with %d sequences to finish or hand over", len(loop.partitions.claims))
        loop.wind_down()
        asyncio.get_running_loop().call_later(settings.graceful_termination_timeout, loop.wind_down)

    for number in signal.SIGTERM, signal.SIGINT:
        asyncio.get_running_loop().add_signal_handler(number, on_signal)

    async with redis:
        await heartbeat.join()
        log.info("Worker %s is ready, in pool %s", queue.worker_id, pool)
        async with asyncio.TaskGroup() as tasks:
            running = [tasks.create_task(helper.run()) for helper in (loop.partitions, heartbeat)]
            try:
                await loop.run()
            except Exception as error:
                # A lost device stays lost, and freeing what is on it may hang. The leases lapse, and the jobs move.
                log.exception("The engine failed, so this worker exits: %s", first_line(error))
                os._exit(1)
            for task in running:
                task.cancel()
        await loop.partitions.leave()
