"""Queues, reads and cancels jobs, in whichever pool they belong to."""

from collections import defaultdict
from functools import lru_cache, partial
from typing import NamedTuple

from redis.asyncio import Redis

from api.errors import ApiError, invalid, not_found, overloaded
from api.http.json import Json
from api.jobs.results import describe_job
from common.errors import ErrorType
from common.queue import keys
from common.queue.directory import Directory
from common.queue.jobs import JobQueue, JobState, Limits, NewJob
from common.queue.messages import Aborted, Lane, Status
from common.queue.refusals import QueueFull, StoreFull
from common.redis.cluster import is_cluster
from common.redis.pool import as_cancel
from common.settings import ApiSettings
from common.tenants import Tenant

CANCELLED = Aborted(ErrorType.CANCELLED, "The job was cancelled")
MAX_OPEN_POOLS = 1024


class Share(NamedTuple):
    """What one partition gets of the limits."""

    num_partitions: int = 1  # among which the server's are divided
    tenant_sequences: int | None = None
    tenant_bytes: int | None = None


WHOLE = Share()


class QueueClient:
    def __init__(self, settings: ApiSettings, redis: Redis) -> None:
        self.directory = Directory(redis)
        self._settings = settings
        self._opened_ids: set[str] = set()
        self._open_pool = lru_cache(MAX_OPEN_POOLS)(partial(JobQueue, redis))

    def pool(self, pool_id: str) -> JobQueue:
        if is_cluster(self.directory.redis):
            self._opened_ids.add(pool_id)
        return self._open_pool(pool_id)

    async def may_exist(self, pool_id: str | None) -> bool:
        """Ask this before opening a pool that a caller names. In a cluster, each takes connections for good."""
        if pool_id is None:
            return False
        if not is_cluster(self.directory.redis) or pool_id in self._opened_ids:
            return True
        return pool_id in await self.directory.pools()

    def pool_of(self, job_id: str) -> JobQueue:
        """Return a job's pool, served here or not. Reading takes no model, so a job from before an upgrade works."""
        pool_id = keys.pool_of(job_id)
        if not pool_id:
            raise not_found("job")
        return self.pool(pool_id)

    def by_pool(self, job_ids: list[str]) -> dict[JobQueue, list[str]]:
        groups = defaultdict(list)
        for job_id in job_ids:
            groups[self.pool_of(job_id)].append(job_id)
        return groups

    async def enqueue(self, job: NewJob, share: Share = WHOLE) -> None:
        """Queue a job. A refusal by the tenant's own limits is raised as it is."""
        settings = self._settings
        pool = self.pool_of(job.id)
        is_interactive = job.lane is Lane.INTERACTIVE
        max_sequences = settings.max_concurrent_requests if is_interactive else settings.max_background_jobs
        limits = Limits(
            sequences=-(-max_sequences // share.num_partitions),
            bytes=settings.max_job_bytes // share.num_partitions,
            tenant_sequences=share.tenant_sequences,
            tenant_bytes=share.tenant_bytes,
        )
        try:
            await pool.enqueue(job, limits)
        except StoreFull:
            raise _no_space_to_store() if job.kept_input else overloaded() from None
        except QueueFull:
            raise overloaded() from None

    async def idempotent_id(self, tenant: Tenant, idempotency_key: str | None, new_id: str, body: str) -> str:
        """Return the id of what the key's first use made, or was about to make. On that first use, it is `new_id`."""
        if idempotency_key is None:
            return new_id
        first_id = await self.directory.first_use(tenant.name, idempotency_key, new_id, body, self._settings.job_ttl)
        if not first_id:
            raise invalid("the `Idempotency-Key` has been used with another body")
        return first_id

    async def read_state(self, job_id: str, tenant: Tenant) -> JobState:
        """Read a job for a caller. Another tenant's is not found."""
        state = None
        if await self.may_exist(keys.pool_of(job_id)):
            state = await self.pool_of(job_id).read_state(job_id)
        if state is None or state.tenant not in tenant.owners:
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
