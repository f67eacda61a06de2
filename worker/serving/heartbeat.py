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
from common.queue.pools import PoolLost
from common.redis.connection import Outages
from worker.loading.engine import LoadedEngine
from worker.serving.loop import Loop
from worker.weights.matrices import QUANTIZERS

INTERVAL_S = LEASE_S / 6
IDLE_INTERVAL_S = LEASE_S / 3
STUCK_S = 60.0

log = logging.getLogger(__name__)


class Heartbeat:
    def __init__(
        self,
        loop: Loop,
        loaded: LoadedEngine,
        queue: WorkerQueue,
        pool_settings: PoolSettings,
        adapter_files: dict[str, AdapterFiles],
        outages: Outages,
        health_file: Path | None,
    ) -> None:
        self._pool_settings = pool_settings
        self._adapter_files = adapter_files
        self._health_file = health_file
        self._loop = loop
        self._loaded = loaded
        self._queue = queue
        self._outages = outages
        self._token_counts: deque[tuple[float, int]] = deque(maxlen=5)

    async def run(self) -> NoReturn:
        last_progress: object = None
        beats_missed = 0
        while True:
            await asyncio.sleep(INTERVAL_S if self._loop.publisher.claims else IDLE_INTERVAL_S)
            # A slow step gets on, kernel by kernel. A stuck one does not, and loses its sequences.
            progress = self._loaded.engine.progress()
            is_stalled = self._loop.is_stepping and progress == last_progress
            last_progress = progress
            if not is_stalled:
                beats_missed = 0
                await self.beat()
                continue
            beats_missed += 1
            if beats_missed * INTERVAL_S > STUCK_S:
                log.error("The engine has been stuck for %g s, so this worker exits to be restarted", STUCK_S)
                os._exit(1)  # its thread cannot be stopped or joined

    async def beat(self) -> None:
        """Renew the leases, list this worker, and hand over its metrics."""
        with self._outages.tolerated():
            await self._loop.publisher.store(renew=True)
            pool = await self._queue.announce(self._status(), self._pool_settings, self._adapter_files)
            self._check_against(pool)
            if store := self._loaded.engine.store:
                self._loop.telemetry.record_store(store.totals())
            await self._queue.add_metrics(self._loop.telemetry.metrics.take())
        self._touch_health_file()
        self._loop.look_for_work()  # nobody is woken when a lease lapses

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
        )

    def _tokens_per_second(self) -> float:
        """Return the rate over the last few beats."""
        now = time.monotonic()
        self._token_counts.append((now, self._loop.num_tokens))
        then, tokens_then = self._token_counts[0]
        return (self._loop.num_tokens - tokens_then) / (now - then) if now > then else 0.0
