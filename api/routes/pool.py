"""The pool at a glance, and the page that shows it."""

from functools import cache
from importlib.resources import files
from pathlib import PurePath
from typing import Annotated

from fastapi import APIRouter, Depends, Query, Response
from fastapi.responses import RedirectResponse

from api.errors import not_found
from api.http.json import Json
from api.http.lists import require_key_or_local_caller
from api.http.responses import JsonResponse
from api.jobs.batch_results import describe_batch
from api.jobs.services import Services
from api.prompts.served_model import ServedModel
from api.protocols.schemas import replies
from api.routes.dependencies import ServicesDep, TenantDep
from common.queue.batches import BatchJob
from common.queue.jobs import total_backlog
from common.queue.keys import pool_of
from common.queue.recent import JobSummary, RecentJobs
from common.queue.unserved import UnservedPool
from common.tenants import Tenant

MAX_UNFINISHED_BATCH_JOBS = 20
NUM_NEWEST_BATCH_JOBS = 5
MAX_FOLLOWED = 100
MEDIA_TYPES = {".html": "text/html", ".css": "text/css", ".js": "text/javascript", ".svg": "image/svg+xml"}
HEADERS = {
    "content-security-policy": (
        "default-src 'self'; img-src 'self' data:; frame-ancestors 'none'; form-action 'none'; base-uri 'none'; "
        "require-trusted-types-for 'script'"  # the browser then refuses to read any string as markup
    ),
    "x-content-type-options": "nosniff",
    "cache-control": "no-cache",
}

router = APIRouter(tags=["Status"], responses=replies())


@cache
def page_files() -> dict[str, bytes]:
    """Read the web page's files, by name."""
    folder = files("api") / "ui"
    return {file.name: file.read_bytes() for file in folder.iterdir() if PurePath(file.name).suffix in MEDIA_TYPES}


@router.get("/pool", dependencies=[Depends(require_key_or_local_caller)])
async def pool(
    services: ServicesDep,
    tenant: TenantDep,
    follow: Annotated[list[str], Query(default_factory=list, max_length=MAX_FOLLOWED)],
) -> Response:
    """Each model's workers and queues, and the caller's recent jobs, and unfinished and new batches.

    `unserved` has the pools of other models in which jobs wait for a worker.
    `draining` has those whose workers are still finishing their jobs.
    `followed` has the jobs and batches whose ids are given as `follow`, however old they are.
    """
    models = []
    lines = []
    followed_jobs = []
    for model in await services.models.current(tenant):
        jobs = []
        for partition in services.models.partitions[model.id]:
            listing = await RecentJobs(services.redis, partition.id).recent(tenant, follow)
            jobs += listing.jobs
            lines += listing.lines
            followed_jobs += listing.followed
        models.append(await _describe(services, model, tenant, jobs))
    followed_jobs += await _followed_in_other_pools(services, tenant, follow)
    other_pools = await _other_pools(services, tenant)

    listed = await _listed_batch_jobs(services, tenant)
    batches = [await _with_lines(services, batch_job, lines) for batch_job in listed]
    found = [await services.batch_jobs.get(id_) for id_ in dict.fromkeys(follow)]
    owned = [batch_job for batch_job in found if batch_job and batch_job.spec.tenant in tenant.owners]
    followed_batches = [await _with_lines(services, batch_job, lines) for batch_job in owned]
    return JsonResponse(
        {
            "models": models,
            "unserved": [other for other in other_pools if not other["workers"]],
            "draining": [other for other in other_pools if other["workers"]],
            "batches": batches,
            "followed": {"jobs": followed_jobs, "batches": followed_batches},
        }
    )


@router.get("/ui", include_in_schema=False)
async def page() -> Response:
    return await page_file("index.html")


@router.get("/ui/", include_in_schema=False)
async def page_with_slash() -> Response:
    return RedirectResponse("../ui")  # its links are relative, so that it works under a proxy's prefix


@router.get("/ui/models", include_in_schema=False)
async def playground_models(services: ServicesDep, tenant: TenantDep) -> Response:
    """Tell the playground which models it can use. Unlike /pool, this is for every caller who may generate."""
    return JsonResponse([_abilities(model) for model in await services.models.current(tenant)])


@router.get("/ui/{name}", include_in_schema=False)
async def page_file(name: str) -> Response:
    if name not in page_files():
        raise not_found("file")
    return Response(page_files()[name], headers=HEADERS, media_type=MEDIA_TYPES[PurePath(name).suffix])


def _abilities(model: ServedModel) -> Json:
    return {
        "id": model.id,
        "task": model.task,
        "adapters": model.adapters,
        "chats": model.templates.exist(),
        "sees": model.takes_images,
    }


async def _describe(services: Services, model: ServedModel, tenant: Tenant, jobs: list[JobSummary]) -> Json:
    workers = await services.models.workers(model, tenant)
    lanes = await total_backlog(services.models.partitions[model.id])
    running_first = sorted(jobs, key=lambda job: (job.status != "running", -job.created_at))
    return _abilities(model) | {
        "workers": workers,
        "queues": {lane: backlog._asdict() for lane, backlog in lanes.items()},
        "jobs": running_first,
    }


async def _other_pools(services: Services, tenant: Tenant) -> list[Json]:
    """Describe the pools that have jobs, but no model at this API. An admin sees all, and others those with theirs."""
    served = services.models.all_partition_ids()
    described = []
    for pool_id in await services.queue.directory.pools():
        if pool_id in served or not (waiting := await UnservedPool(services.redis, pool_id).waiting_jobs()):
            continue
        listing = await RecentJobs(services.redis, pool_id).recent(tenant, followed_ids=[])
        jobs = [job for job in listing.jobs if not job.status.is_final]
        if jobs or tenant.admin:
            described.append(
                {
                    "pool": pool_id,
                    "model": waiting.model_id,
                    "sequences": waiting.num_sequences,
                    "workers": waiting.num_workers,
                    "expires_at": waiting.fails_at,
                    "jobs": jobs,
                }
            )
    return described


async def _followed_in_other_pools(services: Services, tenant: Tenant, ids: list[str]) -> list[JobSummary]:
    """Look up the followed jobs whose models this API does not serve, as after a restart with another model."""
    named_pools = {pool_id for id_ in ids if (pool_id := pool_of(id_))}
    served = services.models.all_partition_ids()
    jobs = []
    for pool_id in sorted(named_pools - served):
        if await services.queue.may_exist(pool_id):
            listing = await RecentJobs(services.redis, pool_id).recent(tenant, ids)
            jobs += listing.followed
    return jobs


async def _listed_batch_jobs(services: Services, tenant: Tenant) -> list[BatchJob]:
    """List a tenant's oldest batches that are unfinished, and its newest of all."""
    owned = [
        batch_job for batch_job in await services.batch_jobs.unfinished() if batch_job.spec.tenant in tenant.owners
    ]
    unfinished = sorted(owned, key=lambda batch_job: batch_job.spec.created_at)
    newest = await services.batch_jobs.newest(tenant, NUM_NEWEST_BATCH_JOBS)
    by_id = {batch_job.id: batch_job for batch_job in unfinished[:MAX_UNFINISHED_BATCH_JOBS] + newest}
    return list(by_id.values())


async def _with_lines(services: Services, batch_job: BatchJob, lines: list[JobSummary]) -> Json:
    described = await describe_batch(batch_job, services)
    return described | {"lines": [line for line in lines if line.batch_id == batch_job.id]}
