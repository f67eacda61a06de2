"""Follows jobs: the feeds that this API has open."""

import asyncio
from collections.abc import AsyncIterator, Callable
from contextlib import AbstractAsyncContextManager, asynccontextmanager
from typing import NoReturn, TypeVar

from redis.asyncio import Redis

from api.errors import ApiError, redis_unavailable
from api.jobs.end_watch import EndWatch
from api.jobs.feed import Feed
from common.errors import ErrorType
from common.queue.jobs import JobQueue, JobState, NewJob
from common.queue.messages import LEASE_S
from common.redis.connection import TIMEOUT_S, Outages
from common.redis.pool import urgently
from common.redis.subscriber import Subscriptions

Follower = TypeVar("Follower", Feed, EndWatch)


class Relay:
    def __init__(
        self, redis: Redis, outages: Outages, served_pools: Callable[[], list[JobQueue]], queue_timeout_s: float | None
    ) -> None:
        self.draining = asyncio.Event()
        self._outages = outages
        self._served_pools = served_pools
        self._queue_timeout_s = queue_timeout_s
        self._subscriptions = Subscriptions(redis, outages)
        self._feeds: set[Feed | EndWatch] = set()

    async def deliver(self) -> NoReturn:
        """Hand each published event to the feeds of its job."""
        await self._subscriptions.run()

    def follow_new(self, pool: JobQueue, job: NewJob) -> AbstractAsyncContextManager[Feed]:
        """Subscribe to a direct request's job. Queue it inside the block, so that no event can be missed."""
        feed = Feed(pool, job.id, len(job.requests), is_new=True, queue_timeout_s=self._queue_timeout_s)
        return self._subscribed(feed)

    @asynccontextmanager
    async def follow(self, pool: JobQueue, job_id: str, state: JobState) -> AsyncIterator[Feed]:
        """Follow a stored job from its first event."""
        queue_timeout_s = self._queue_timeout_s if state.watched else None
        feed = Feed(pool, job_id, state.num_sequences, is_new=False, queue_timeout_s=queue_timeout_s)
        async with self._subscribed(feed):
            await pool.watch([job_id])
            yield feed

    def follow_to_end(self, pool: JobQueue, job_id: str) -> AbstractAsyncContextManager[EndWatch]:
        """Follow a stored job, to learn only of its end."""
        return self._subscribed(EndWatch(pool, job_id, self._outages))

    def hand_over(self) -> None:
        """Send every reader away. Their jobs run on, for them to follow at another API."""
        for feed in self._feeds:
            message = f"This API is shutting down. The request goes on at /jobs/{feed.job_id}"
            feed.interrupt(ApiError(ErrorType.UNAVAILABLE, message))

    @asynccontextmanager
    async def _subscribed(self, feed: Follower) -> AsyncIterator[Follower]:
        self._subscriptions.subscribe(feed.channel, feed)
        self._feeds.add(feed)
        try:
            try:
                async with asyncio.timeout(TIMEOUT_S):
                    await feed.subscribed.wait()
            except TimeoutError:
                raise redis_unavailable() from None
            yield feed
        finally:
            self._feeds.remove(feed)
            self._subscriptions.unsubscribe(feed.channel, feed)

    async def renew_watches(self) -> NoReturn:
        """Keep telling Redis which jobs are followed here, since a direct request that nobody follows is cancelled."""
        while True:
            await asyncio.sleep(LEASE_S / 3)  # often enough to count as a pulse
            followed: dict[JobQueue, set[str]] = {pool: set() for pool in self._served_pools()}
            for feed in self._feeds:
                followed.setdefault(feed.pool, set()).add(feed.job_id)
            # Together, so that a cluster's node that hangs holds up no other.
            await asyncio.gather(*(self._renew(pool, job_ids) for pool, job_ids in followed.items()))

    async def _renew(self, pool: JobQueue, job_ids: set[str]) -> None:
        with self._outages.tolerated(), urgently():
            await pool.watch(job_ids)
