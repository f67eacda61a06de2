"""Refuses a direct request that the queue has no room for, before it is tokenized or its images are fetched.

This only saves work. The limit itself is kept by the script that adds a job.
"""

import asyncio
import time
from collections.abc import AsyncIterator, Callable
from contextlib import asynccontextmanager

from api.errors import overloaded
from api.jobs.registry import ModelRegistry
from api.jobs.threads import NUM_SIZE_CLASSES, current_size_class
from api.protocols.base import Body
from common.queue.jobs import JobQueue
from common.queue.keys import Key
from common.queue.messages import Lane
from common.queue.usage import Ledger
from common.tenants import Tenant

NUM_PLACES = 32  # in each size class, so that no request waits behind far larger ones
MAX_HOLD_S = 0.25  # then a request goes on without its place, so that a slow Redis holds nobody up for long


class Admission:
    """Lets a few requests be prepared at a time. In a burst, the others then see the queue that those have filled."""

    def __init__(self, models: ModelRegistry, sequences_per_worker: int) -> None:
        self._models = models
        self._sequences_per_worker = sequences_per_worker
        self._places = [asyncio.Semaphore(NUM_PLACES) for _ in range(NUM_SIZE_CLASSES)]
        self._was_full_at: dict[tuple[JobQueue, str], float] = {}

    @asynccontextmanager
    async def admitted(self, body: Body, tenant: Tenant) -> AsyncIterator[Callable[[], None]]:
        """Wait for a place in which to prepare a request. Raise a 429 if its model's interactive lane is full.

        Yields a function that gives the place up early. Call it before a wait that other requests need not share.
        """
        arrived_at = time.monotonic()
        async with self._place() as give_up:
            partitions = self._models.known_partitions(body, tenant)
            # Among several, a request's own is not chosen yet.
            if len(partitions) == 1 and await self._was_full_since(partitions[0], tenant, arrived_at):
                raise overloaded()
            yield give_up

    @asynccontextmanager
    async def _place(self) -> AsyncIterator[Callable[[], None]]:
        places = self._places[current_size_class()]
        is_held = True

        def give_up() -> None:
            nonlocal is_held
            if is_held:
                is_held = False
                places.release()

        await places.acquire()
        timer = asyncio.get_running_loop().call_later(MAX_HOLD_S, give_up)
        try:
            yield give_up
        finally:
            timer.cancel()
            give_up()

    async def _was_full_since(self, pool: JobQueue, tenant: Tenant, arrived_at: float) -> bool:
        """Say whether the lane was found full after a request came. One look answers for all who waited by then."""
        if self._was_full_at.get((pool, tenant.name), 0.0) > arrived_at:
            return True
        asked_at = time.monotonic()
        if not await self._is_full(pool, tenant):
            return False
        self._was_full_at[pool, tenant.name] = asked_at
        return True

    async def _is_full(self, pool: JobQueue, tenant: Tenant) -> bool:
        if tenant.is_alone:
            depth: int = await pool.redis.xlen(pool.key(Key.QUEUE, Lane.INTERACTIVE))
        else:
            depth = await Ledger(pool.redis, pool.id).num_sequences(tenant.name, Lane.INTERACTIVE)
        if depth < self._sequences_per_worker:
            return False
        return depth >= self._sequences_per_worker * len(await pool.workers())
