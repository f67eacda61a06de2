"""Queues, reads and cancels jobs, in whichever pool they belong to."""

from functools import lru_cache, partial

from redis.asyncio import Redis

from api.errors import ApiError, invalid, not_found, overloaded
from api.http.json import Json
from api.jobs.results import describe_job
from common.errors import ErrorType
from common.queue import keys
from common.queue.directory import Directory
from common.queue.jobs import JobQueue, JobState, Limits, NewJob, QueueFull, StoreFull
from common.queue.messages import Aborted, Lane, Status
from common.redis.pool import as_cancel
from common.settings import ApiSettings

CANCELLED = Aborted(ErrorType.CANCELLED, "The job was cancelled")


class QueueClient:
    def __init__(self, settings: ApiSettings, redis: Redis) -> None:
        self.directory = Directory(redis)
        self._settings = settings
        self._open_pool = lru_cache(partial(JobQueue, redis))

    def pool(self, pool_id: str) -> JobQueue:
        return self._open_pool(pool_id)

    def pool_of(self, job_id: str) -> JobQueue:
        """Return a job's pool, served here or not. Reading takes no model, so a job from before an upgrade works."""
        pool_id = keys.pool_of(job_id)
        if not pool_id:
            raise not_found("job")
        return self.pool(pool_id)

    async def enqueue(self, job: NewJob) -> None:
        settings = self._settings
        pool = self.pool_of(job.id)
        is_interactive = job.lane is Lane.INTERACTIVE
        max_sequences = settings.max_concurrent_requests if is_interactive else settings.max_background_jobs
        try:
            await pool.enqueue(job, Limits(max_sequences, settings.max_job_bytes))
        except StoreFull:
            raise _no_space_to_store() if job.kept_input else overloaded() from None
        except QueueFull:
            raise overloaded() from None

    async def idempotent_id(self, idempotency_key: str | None, new_id: str, body: str) -> str:
        """Return the id of what the key's first use made, or was about to make. On that first use, it is `new_id`."""
        if idempotency_key is None:
            return new_id
        first_id = await self.directory.first_use(idempotency_key, new_id, body, self._settings.job_ttl)
        if not first_id:
            raise invalid("the `Idempotency-Key` has been used with another body")
        return first_id

    async def read_state(self, job_id: str) -> JobState:
        state = await self.pool_of(job_id).read_state(job_id)
        if state is None:
            raise not_found("job")
        return state

    async def describe(self, job_id: str, state: JobState | None = None) -> Json:
        """Describe a job as it is now, or as it was in `state`."""
        job = await describe_job(self.pool_of(job_id), job_id, state)
        if job is None:
            raise not_found("job")
        return job

    async def cancel(self, job_id: str) -> None:
        with as_cancel():
            await self.pool_of(job_id).abort(job_id, Status.CANCELLED, CANCELLED)


def _no_space_to_store() -> ApiError:
    message = "There is no space to store the response (--max-job-bytes): send `store: false`, or delete older ones"
    return ApiError(ErrorType.OVERLOADED, message)
