"""Tells the pool that this worker is alive, for as long as that is true of its engine."""

import asyncio
import logging
import os
import time
from collections import deque
from pathlib import Path
from typing import NoReturn

from common.adapters import AdapterFiles
from common.errors import StartupError
from common.queue.claims import PoolSettings, WorkerQueue
from common.queue.messages import LEASE_S, WorkerStatus
from common.queue.partitions import MIN_OWN_PARTITIONS
from common.queue.pools import Pool, PoolLost
from worker.loading.engine import LoadedEngine
from worker.serving.loop import Loop
from worker.serving.partitions import Partition
from worker.weights.matrices import QUANTIZERS

INTERVAL_S = LEASE_S / 6
IDLE_INTERVAL_S = LEASE_S / 3
STUCK_S = 60.0
SHARING_S_PER_WORKER = 0.01  # between two readings of the list of workers, which is long in a large pool

log = logging.getLogger(__name__)


class Heartbeat:
    def __init__(
        self,
        loop: Loop,
        loaded: LoadedEngine,
        queue: WorkerQueue,
        pool_settings: PoolSettings,
        adapter_files: dict[str, AdapterFiles],
        health_file: Path | None,
    ) -> None:
        self._pool_settings = pool_settings
        self._adapter_files = adapter_files
        self._health_file = health_file
        self._loop = loop
        self._loaded = loaded
        self._queue = queue
        self._shares_again_at = 0.0
        self._last_progress: object = None
        self._token_counts: deque[tuple[float, int]] = deque(maxlen=5)

    async def join(self) -> None:
        """List this worker in every partition. Settings that are not the pool's are refused."""
        first, *_ = self._loop.partitions.all
        await self._beat(first, self._status())
        for partition in self._loop.partitions.all[1:]:
            await self._beat(partition, self._status())
        self._touch_health_file()

    async def run(self) -> NoReturn:
        beats: dict[Partition, asyncio.Task[None]] = {}
        async with asyncio.TaskGroup() as tasks:
            while True:
                await self._wait_for_next_beat()
                status = self._status()
                for partition in self._loop.partitions.all:
                    if partition not in beats or beats[partition].done():  # one that hangs delays only its own
                        beats[partition] = tasks.create_task(self._beat(partition, status))
                self._touch_health_file()

    async def _wait_for_next_beat(self) -> None:
        """A slow step gets on, kernel by kernel. A stuck one does not, so its beats are left out and it loses all."""
        for _ in range(round(STUCK_S / INTERVAL_S)):
            await asyncio.sleep(INTERVAL_S if self._loop.partitions.claims else IDLE_INTERVAL_S)
            progress = self._loaded.engine.progress()
            is_stalled = self._loop.is_stepping and progress == self._last_progress
            self._last_progress = progress
            if not is_stalled:
                return
        log.error("The engine has been stuck for %g s, so this worker exits to be restarted", STUCK_S)
        os._exit(1)  # its thread cannot be stopped or joined

    async def _beat(self, partition: Partition, status: WorkerStatus) -> None:
        """Renew the leases, and list this worker."""
        with partition.outages.tolerated():
            await partition.publisher.store(renew=True)
            self._check_against(await partition.queue.announce(status, self._pool_settings, self._adapter_files))
            if partition.is_own or await partition.queue.has_overdue_work():
                partition.look_for_work()  # nobody is woken when a lease lapses
            if partition.queue is self._queue:
                await self._follow_pool()

    async def _follow_pool(self) -> None:
        """Learn of new partitions and adapters, and hand over the metrics."""
        info = await Pool(self._queue.redis, self._queue.id).read_info()
        self._loop.partitions.grow(info.num_partitions)
        await self._share_partitions()
        self._loop.adapters.follow(info.live_adapters.values())
        if store := self._loaded.engine.store:
            self._loop.telemetry.record_store(store.totals())
        await self._queue.add_metrics(self._loop.telemetry.metrics.take())

    async def _share_partitions(self) -> None:
        if len(self._loop.partitions.all) <= MIN_OWN_PARTITIONS:
            return
        if self._loop.is_draining:  # so that the others take its partitions as their own
            await self._queue.mark_draining()
            return
        if time.monotonic() < self._shares_again_at:
            return
        worker_ids = sorted(await self._queue.claiming_workers() | {self._queue.worker_id})
        self._loop.partitions.choose_own(worker_ids)
        self._shares_again_at = time.monotonic() + len(worker_ids) * SHARING_S_PER_WORKER

    def _check_against(self, pool: PoolSettings) -> None:
        """Refuse to serve beside workers that would give other answers."""
        ours = self._pool_settings
        if pool.identity != ours.identity:
            raise PoolLost(self._queue.id)
        if pool.adapters != ours.adapters:
            raise StartupError(
                f"the pool's live workers have other adapters ({', '.join(pool.adapters) or 'none'}): "
                "give this one the same --lora-adapters, or stop them first"
            )
        if pool.dtype != ours.dtype:
            flags = (
                f"--quantize {pool.dtype}" if pool.dtype in QUANTIZERS else f"--dtype {pool.dtype} and no --quantize"
            )
            raise StartupError(
                f"the pool's live workers run in {pool.dtype}, and this one in {ours.dtype}: "
                f"start it with {flags}, or stop them first"
            )
        if differing := pool.flags.items() ^ ours.flags.items():
            flag, _ = min(differing)
            raise StartupError(
                f"{flag} is {pool.flags.get(flag, 'unset')} for the pool's live workers, "
                f"and {ours.flags.get(flag, 'unset')} for this one: give it the same, or stop them first"
            )

    def _touch_health_file(self) -> None:
        try:
            if self._health_file:
                self._health_file.touch()
        except OSError as error:
            log.error("--health-file cannot be written, and is given up: %s", error)
            self._health_file = None

    def _status(self) -> WorkerStatus:
        scheduler = self._loaded.engine.scheduler
        placement = self._loaded.engine.model.placement
        allocator = scheduler.allocator
        page_size = scheduler.capacity.page_size
        pages_used = allocator.num_pages - allocator.num_free
        return WorkerStatus(
            id=self._queue.worker_id,
            pid=os.getpid(),
            model_id=self._loaded.model_id,
            device=str(placement.device),
            dtype=self._loaded.dtype,
            kernels=placement.kernels,
            runner=placement.runner,
            shards=placement.num_shards,
            max_total_tokens=scheduler.capacity.max_length,
            accepting=self._loop.is_accepting,
            running=len(scheduler.running),
            waiting=len(scheduler.waiting),
            cache_tokens=allocator.num_pages * page_size,
            cache_tokens_used=pages_used * page_size,
            cache_usage=round(scheduler.cache.usage, 4),
            tokens_per_second=round(self._tokens_per_second(), 1),
            preemptions=scheduler.num_preemptions,
            accepted_drafts=self._loaded.engine.num_accepted_drafts,
            first_token_s=self._loop.telemetry.first_token_s(),
            live_adapters=tuple(sorted(self._loop.adapters.loaded)),
            adapter_errors=dict(self._loop.adapters.errors),
        )

    def _tokens_per_second(self) -> float:
        """Return the rate over the last few beats."""
        now = time.monotonic()
        self._token_counts.append((now, self._loop.num_tokens))
        then, tokens_then = self._token_counts[0]
        return (self._loop.num_tokens - tokens_then) / (now - then) if now > then else 0.0
