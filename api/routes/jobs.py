"""Jobs: submit now, and poll or stream later."""

import asyncio
import logging
from dataclasses import replace
from functools import partial
from typing import Annotated, Literal, NamedTuple

from fastapi import APIRouter, Depends, Header, Query, Request, Response

from api.http.lists import require_key_or_local_caller
from api.http.responses import Connection, DeferredResponse, JsonResponse
from api.jobs.end_watch import EndWatch
from api.jobs.idempotency import IdempotencyKey, choose_job_id, digest_body, find_job
from api.jobs.listing import list_jobs
from api.jobs.services import Services
from api.jobs.streaming import stream_stored_job
from api.jobs.webhook_urls import WebhookUrl, check_webhook
from api.protocols import schemas
from api.protocols.anthropic.request import MessagesBody
from api.protocols.fields import Fields
from api.protocols.openai.chat_request import ChatBody
from api.protocols.openai.completion_request import CompletionBody
from api.protocols.openai.embeddings import EmbeddingsBody
from api.protocols.openai.responses.request import ResponsesBody
from api.protocols.schemas import replies
from api.protocols.tgi.generate_request import GenerateBody
from api.protocols.unions import by_prompt_field
from api.routes.dependencies import ServicesDep, TenantDep
from api.routes.paging import page
from api.routes.route_classes import JobRoute
from api.telemetry.request_log import request_id_of
from common.queue.keys import brief
from common.queue.messages import Lane, Status
from common.telemetry.tracing import context_of, traceparent_of, tracer
from common.tenants import Tenant

MAX_WAIT_S = 3600

log = logging.getLogger(__name__)
router = APIRouter(route_class=JobRoute, tags=["Jobs"])


class JobOptions(Fields):
    priority: Literal["background", "interactive"] = "background"
    webhook_url: WebhookUrl | None = None
    """Is sent the job when it ends"""


class GenerateJob(GenerateBody, JobOptions):
    pass


class CompletionJob(CompletionBody, JobOptions):
    pass


class ChatJob(ChatBody, JobOptions):
    pass


class MessagesJob(MessagesBody, JobOptions):
    pass


class ResponsesJob(ResponsesBody, JobOptions):
    pass


class EmbeddingsJob(EmbeddingsBody, JobOptions):
    pass


JobBody = Annotated[
    GenerateJob | ChatJob | CompletionJob | MessagesJob | ResponsesJob | EmbeddingsJob,
    by_prompt_field(GenerateJob, ChatJob, CompletionJob, MessagesJob, ResponsesJob, EmbeddingsJob),
]


class _Submission(NamedTuple):
    body: JobBody
    tenant: Tenant
    idempotency_key: str | None
    traceparent: str | None
    request_id: str


@router.post("/jobs", status_code=202, responses=replies(schemas.Job, status=202))
async def submit_job(
    body: JobBody,
    services: ServicesDep,
    tenant: TenantDep,
    request: Request,
    idempotency_key: Annotated[str | None, Header()] = None,
    traceparent: Annotated[str | None, Header()] = None,
) -> Response:
    """A repeat with the same `Idempotency-Key` gets the first one's job."""
    if body.webhook_url is not None:
        check_webhook(body.webhook_url, services.settings)

    async def respond(connection: Connection) -> None:
        submission = _Submission(body, tenant, idempotency_key, traceparent, request_id_of(request.headers))
        job_id, headers = await _submit(submission, services, connection)
        headers |= {"location": f"/jobs/{job_id}", "x-request-id": submission.request_id}
        await connection.respond(JsonResponse(await services.queue.describe(job_id), 202, headers))

    return DeferredResponse(respond)


@router.get("/jobs", dependencies=[Depends(require_key_or_local_caller)], responses=replies())
async def get_jobs(
    services: ServicesDep,
    tenant: TenantDep,
    status: Status | None = None,
    priority: Lane | None = None,
    model: str | None = None,
    after: str | None = None,
    order: Literal["asc", "desc"] = "desc",
    limit: Annotated[int, Query(ge=1, le=1000)] = 20,
) -> Response:
    """The caller's submitted jobs, without their text. For the next page, give `last_id` as `after`."""
    wanted = {"status": status, "priority": priority, "model": model}
    jobs = []
    async for job in list_jobs(services, tenant, after, newest_first=order == "desc"):
        if all(value in (None, job[field]) for field, value in wanted.items()):
            jobs.append(job)
        if len(jobs) > limit:
            break
    return page(jobs, limit)


@router.get("/jobs/{job_id}", responses=replies(schemas.Job))
async def get_job(
    job_id: str, services: ServicesDep, tenant: TenantDep, wait: Annotated[float, Query(ge=0, le=MAX_WAIT_S)] = 0
) -> Response:
    """`wait` holds the reply until the job ends, or for that many seconds."""
    state = await services.queue.read_state(job_id, tenant)
    pool = services.queue.pool_of(job_id)
    if state.watched:
        await pool.watch([job_id])
    if state.status.is_final or not wait:
        return JsonResponse(await services.queue.describe(job_id, state))

    async def respond(connection: Connection) -> None:
        async with services.relay.follow_to_end(pool, job_id) as watch:
            client_stayed = await connection.run_until_disconnect(_wait_for_end(watch, wait, services.relay.draining))
        if client_stayed:
            await connection.respond(JsonResponse(await services.queue.describe(job_id)))

    return DeferredResponse(respond)


@router.get("/jobs/{job_id}/stream", response_class=Response, responses=replies(events=True))
async def stream_job(
    job_id: str, services: ServicesDep, tenant: TenantDep, last_event_id: Annotated[int, Header(ge=0)] = 0
) -> Response:
    """The events of the request's own format, from the start or after `Last-Event-ID`."""
    return await stream_stored_job(job_id, tenant, services.queue, services.relay, last_event_id)


@router.post("/jobs/{job_id}/cancel", responses=replies(schemas.Job))
async def cancel_job(job_id: str, services: ServicesDep, tenant: TenantDep) -> Response:
    """A job that has ended stays as it is."""
    await services.queue.read_state(job_id, tenant)
    await services.queue.cancel(job_id)
    return JsonResponse(await services.queue.describe(job_id))


@router.delete("/jobs/{job_id}", responses=replies(schemas.Job))
async def delete_job(job_id: str, services: ServicesDep, tenant: TenantDep) -> Response:
    """Cancels a job that has not ended, and erases one that has."""
    state = await services.queue.read_state(job_id, tenant)
    if not state.status.is_final:
        return await cancel_job(job_id, services, tenant)
    job = await services.queue.describe(job_id, state)
    await services.queue.pool_of(job_id).erase(job_id)
    return JsonResponse(job)


async def _submit(submission: _Submission, services: Services, connection: Connection) -> tuple[str, dict[str, str]]:
    """Queue a job, and return its id and the rate-limit headers. A repeat gets the first one's id, before any work."""
    body, tenant, idempotency_key, traceparent, request_id = submission
    key = None
    if idempotency_key:
        key = IdempotencyKey(tenant, idempotency_key, await services.preparer.off_loop(partial(digest_body, body)))
        if first_id := await find_job(key, services.queue):
            return first_id, {}
    headers = await services.limiter.count_request(tenant)
    job, _, _ = await connection.result_of(services.preparer.prepare(body, tenant, Lane(body.priority)))
    if key:
        partition_ids = services.models.siblings(services.queue.pool_of(job.id).id)
        job = replace(job, id=await choose_job_id(key, job.id, partition_ids, services.queue))
    with tracer.start_span("submit_job", context_of(traceparent)) as span:
        job = replace(job, webhook_url=body.webhook_url, traceparent=traceparent_of(span))
        headers |= await services.limiter.enqueue(job)
    services.metrics.count("tokenmill_jobs_submitted_total", model=job.model_id, lane=job.lane)
    fields = {"tenant": tenant.name, "request_id": request_id, "model": job.model, "job": brief(job.id)}
    log.info(
        "submit_job succeeded", extra={"fields": fields | {"lane": job.lane, "prompt_tokens": job.num_prompt_tokens}}
    )
    return job.id, headers


async def _wait_for_end(watch: EndWatch, timeout_s: float, draining: asyncio.Event) -> None:
    """Wait for the job's end, the timeout or this API's shutdown: a poll can just as well be repeated at another."""
    waits = [asyncio.ensure_future(watch.wait()), asyncio.ensure_future(draining.wait())]
    try:
        await asyncio.wait(waits, timeout=timeout_s, return_when=asyncio.FIRST_COMPLETED)
    finally:
        for wait in waits:
            wait.cancel()
