"""Lists a tenant's submitted jobs, in every pool that has any."""

from collections.abc import AsyncIterator

from api.http.json import Json
from api.jobs.services import Services
from common.queue.jobs import JobState
from common.queue.keys import Key
from common.queue.listing import Index, walk
from common.tenants import Tenant


async def list_jobs(
    services: Services, tenant: Tenant, after: str | None, *, newest_first: bool
) -> AsyncIterator[Json]:
    """Describe each job without its text and its result, from the one that follows `after`."""
    served = services.models.all_partition_ids()
    pools = map(services.queue.pool, {*served, *await services.queue.directory.pools()})
    indexes = [Index(pool, pool.index_key(Key.JOBS, owner)) for pool in pools for owner in tenant.owners]
    async for job_ids in walk(indexes, after, newest_first=newest_first):
        states = await _read_states(job_ids, services)
        for job_id in job_ids:
            if state := states[job_id]:
                yield _summarize(job_id, state)


async def _read_states(job_ids: list[str], services: Services) -> dict[str, JobState | None]:
    states: dict[str, JobState | None] = {}
    for pool, in_pool in services.queue.by_pool(job_ids).items():
        states.update(zip(in_pool, await pool.read_states(in_pool), strict=True))
    return states


def _summarize(job_id: str, state: JobState) -> Json:
    return {
        "id": job_id,
        "status": state.status,
        "priority": state.lane,
        "model": state.model,
        "attempts": state.attempts,
        "worker": state.worker,
        "created_at": state.created_at,
        "started_at": state.started_at,
        "ended_at": state.ended_at,
    }
