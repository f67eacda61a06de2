"""Turns requests into jobs, and follows jobs for those who wait on them."""

import asyncio
from collections.abc import AsyncIterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import asynccontextmanager
from dataclasses import replace
from typing import NoReturn

from redis.asyncio import Redis

from api.dialects.base import Body, Dialect
from api.errors import ApiError, overloaded, redis_unavailable
from api.feed import Feed
from api.model import Model
from common.errors import ErrorType
from common.queue import keys
from common.queue.connection import TIMEOUT_S, Outages
from common.queue.jobs import Job, Jobs, JobState, QueueFull
from common.queue.keys import Key
from common.queue.messages import WATCH_S, Aborted, Lane, Status, encode
from common.queue.subscriber import Subscriber

DIRECT_TTL_S = 300  # time enough to come back for a broken stream
MAX_BACKGROUND_SEQUENCES = 1_000_000
CANCELLED = Aborted(ErrorType.CANCELLED, "The job was cancelled")


class Service:
    def __init__(self, model: Model, redis: Redis) -> None:
        self.model = model
        self.jobs = Jobs(redis, keys.pool_id(model.checkpoint.identity()))
        self.outages = Outages()
        self._settings = model.settings
        self._subscriber = Subscriber(redis, self.outages)
        self._tokenizers = ThreadPoolExecutor(self._settings.validation_workers, thread_name_prefix="tokenizer")
        self._feeds: set[Feed] = set()

    async def run(self) -> None:
        await asyncio.gather(self._subscriber.run(), self._keep_watch())

    async def current_model(self) -> Model:
        """With the limits of the workers that serve it now."""
        record = await self.jobs.record()
        return replace(self.model, pool_limit=record.max_total_tokens) if record else self.model

    async def prepare(self, body: Body, lane: Lane, *, direct: bool) -> tuple[Job, Dialect]:
        model = await self.current_model()
        requests, dialect = await asyncio.get_running_loop().run_in_executor(self._tokenizers, body.translate, model)
        ttl_s = DIRECT_TTL_S if direct else self._settings.job_ttl
        return Job(keys.new_job_id(self.jobs.id), requests, encode(dialect), lane, ttl_s, watched=direct), dialect

    async def enqueue(self, job: Job) -> None:
        interactive = job.lane is Lane.INTERACTIVE
        try:
            await self.jobs.enqueue(
                job, self._settings.max_concurrent_requests if interactive else MAX_BACKGROUND_SEQUENCES
            )
        except QueueFull:
            raise overloaded() from None

    async def read(self, job_id: str) -> JobState:
        state = await self.jobs.read(job_id) if keys.pool_of(job_id) == self.jobs.id else None
        if state is None:
            raise ApiError(ErrorType.NOT_FOUND, "There is no such job; it may have expired")
        return state

    async def cancel(self, job_id: str) -> None:
        await self.jobs.abort(job_id, Status.CANCELLED, CANCELLED)

    @asynccontextmanager
    async def start(self, job: Job) -> AsyncIterator[Feed]:
        """Queue a direct request, and follow it."""
        feed = Feed(self.jobs, job.id, len(job.requests), is_new=True, patience_s=self._settings.queue_timeout)
        async with self._subscribed(feed):
            await self.enqueue(job)
            yield feed

    @asynccontextmanager
    async def follow(self, job_id: str, state: JobState) -> AsyncIterator[Feed]:
        """Follow a job from its first event."""
        async with self._subscribed(
            Feed(self.jobs, job_id, state.num_sequences, is_new=False, patience_s=None)
        ) as feed:
            await self.jobs.watch([job_id])
            yield feed

    @asynccontextmanager
    async def _subscribed(self, feed: Feed) -> AsyncIterator[Feed]:
        channel = self.jobs.key(Key.EVENTS, feed.job_id)
        self._subscriber.subscribe(channel, feed)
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
            self._subscriber.unsubscribe(channel, feed)

    async def _keep_watch(self) -> NoReturn:
        while True:
            await asyncio.sleep(WATCH_S / 15)
            if self._feeds:
                with self.outages.tolerated():
                    await self.jobs.watch({feed.job_id for feed in self._feeds})
