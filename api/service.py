"""Turns requests into jobs, and finds jobs again."""

import asyncio
from collections.abc import AsyncIterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import asynccontextmanager
from dataclasses import replace
from functools import lru_cache, partial

from redis.asyncio import Redis

from api.dialects.base import Body, Dialect
from api.errors import ApiError, invalid, not_found, overloaded
from api.feed import Feed
from api.model import Model
from api.relay import Relay
from common.errors import ErrorType
from common.queue import keys
from common.queue.batches import Batches
from common.queue.connection import Outages
from common.queue.directory import Directory
from common.queue.files import Files
from common.queue.jobs import Job, Jobs, JobState, Limits, QueueFull
from common.queue.messages import Aborted, Lane, Status, encode
from common.settings import ApiSettings

DIRECT_TTL_S = 300  # time enough to come back for a broken stream
DEFAULT_MODEL_NAMES = (None, "tgi", "dummy")  # what TGI's clients send
CANCELLED = Aborted(ErrorType.CANCELLED, "The job was cancelled")


class Service:
    def __init__(self, settings: ApiSettings, models: Sequence[Model], redis: Redis) -> None:
        self.settings = settings
        self.models = {model.id: model for model in models}
        self.redis = redis
        self.outages = Outages()
        self.relay = Relay(redis, self.outages)
        self.directory, self.files, self.batches = Directory(redis), Files(redis), Batches(redis)
        self.pool = lru_cache(partial(Jobs, redis))
        self._tokenizers = ThreadPoolExecutor(settings.validation_workers, thread_name_prefix="tokenizer")

    def model(self, name: str | None = None) -> Model:
        if name in self.models:
            return self.models[name]
        if name in DEFAULT_MODEL_NAMES or len(self.models) == 1:
            return next(iter(self.models.values()))
        raise ApiError(ErrorType.NOT_FOUND, f"`model` is not one of those served: {', '.join(self.models)}")

    async def current_model(self, name: str | None) -> Model:
        """With the limit of the workers that serve it now."""
        model = self.model(name)
        return replace(model, pool_limit=await self.pool(model.pool).max_total_tokens())

    def pool_of(self, job_id: str) -> Jobs:
        """Any pool's: reading a job takes no model, so an API can serve those from before an upgrade."""
        if pool := keys.pool_of(job_id):
            return self.pool(pool)
        raise not_found("job")

    async def prepare(self, body: Body, lane: Lane, *, direct: bool = False) -> tuple[Job, Dialect]:
        model = await self.current_model(body.model)
        requests, dialect = await asyncio.get_running_loop().run_in_executor(self._tokenizers, body.translate, model)
        ttl_s = DIRECT_TTL_S if direct else self.settings.job_ttl
        return Job(keys.new_job_id(model.pool), requests, encode(dialect), lane, ttl_s, watched=direct), dialect

    async def enqueue(self, job: Job) -> None:
        settings, jobs = self.settings, self.pool_of(job.id)
        sequences = settings.max_concurrent_requests if job.lane is Lane.INTERACTIVE else settings.max_background_jobs
        if job.webhook_url:
            await self.directory.register(jobs.id)
        try:
            await jobs.enqueue(job, Limits(sequences, settings.max_job_bytes))
        except QueueFull:
            raise overloaded() from None

    async def first_id(self, idempotency_key: str | None, new_id: str, body: str) -> str:
        """The id of what the key's first use made, or was about to make."""
        if idempotency_key is None:
            return new_id
        if first := await self.directory.first_use(idempotency_key, new_id, body, self.settings.job_ttl):
            return first
        raise invalid("the `Idempotency-Key` has been used with another body")

    async def read(self, job_id: str) -> JobState:
        if state := await self.pool_of(job_id).read(job_id):
            return state
        raise not_found("job")

    async def cancel(self, job_id: str) -> None:
        await self.pool_of(job_id).abort(job_id, Status.CANCELLED, CANCELLED)

    @asynccontextmanager
    async def start(self, job: Job) -> AsyncIterator[Feed]:
        """Queue a direct request, and follow it."""
        feed = Feed(
            self.pool_of(job.id), job.id, len(job.requests), is_new=True, patience_s=self.settings.queue_timeout
        )
        async with self.relay.subscribed(feed):
            await self.enqueue(job)
            yield feed

    @asynccontextmanager
    async def follow(self, job_id: str, state: JobState) -> AsyncIterator[Feed]:
        """Follow a job from its first event."""
        feed = Feed(self.pool_of(job_id), job_id, state.num_sequences, is_new=False, patience_s=None)
        async with self.relay.subscribed(feed):
            await feed.jobs.watch([job_id])
            yield feed
