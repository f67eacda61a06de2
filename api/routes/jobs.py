"""Jobs: submit now, and poll or stream later."""

import asyncio
import logging
from dataclasses import replace
from functools import partial
from typing import Annotated, Literal

from fastapi import APIRouter, Header, Query, Response

from api.http.responses import Connection, DeferredResponse, JsonResponse
from api.jobs.end_watch import EndWatch
from api.jobs.idempotency import IdempotencyKey, choose_job_id, digest_body, find_job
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
from api.routes.dependencies import ServicesDep
from api.routes.route_classes import JobRoute
from common.queue.keys import brief
from common.queue.messages import Lane
from common.telemetry.tracing import context_of, traceparent_of, tracer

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


@router.post("/jobs", status_code=202, responses=replies(schemas.Job, status=202))
async def submit_job(
    body: JobBody,
    services: ServicesDep,
    idempotency_key: Annotated[str | None, Header()] = None,
    traceparent: Annotated[str | None, Header()] = None,
) -> Response:
    """A repeat with the same `Idempotency-Key` gets the first one's job."""
    if body.webhook_url is not None:
        check_webhook(body.webhook_url, services.settings)

    async def respond(connection: Connection) -> None:
        job_id = await _submit(body, services, connection, idempotency_key, traceparent)
        job = await services.queue.describe(job_id)
        await connection.respond(JsonResponse(job, 202, {"location": f"/jobs/{job_id}"}))

    return DeferredResponse(respond)


@router.get("/jobs/{job_id}", responses=replies(schemas.Job))
async def get_job(
    job_id: str, services: ServicesDep, wait: Annotated[float, Query(ge=0, le=MAX_WAIT_S)] = 0
) -> Response:
    """`wait` holds the reply until the job ends, or for that many seconds."""
    state = await services.queue.read_state(job_id)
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
async def stream_job(job_id: str, services: ServicesDep, last_event_id: Annotated[int, Header(ge=0)] = 0) -> Response:
    """The events of the request's own format, from the start or after `Last-Event-ID`."""
    return await stream_stored_job(job_id, services.queue, services.relay, last_event_id)


@router.post("/jobs/{job_id}/cancel", responses=replies(schemas.Job))
async def cancel_job(job_id: str, services: ServicesDep) -> Response:
    """A job that has ended stays as it is."""
    await services.queue.cancel(job_id)
    return JsonResponse(await services.queue.describe(job_id))


@router.delete("/jobs/{job_id}", responses=replies(schemas.Job))
async def delete_job(job_id: str, services: ServicesDep) -> Response:
    """Cancels a job that has not ended, and erases one that has."""
    state = await services.queue.read_state(job_id)
    if not state.status.is_final:
        return await cancel_job(job_id, services)
    job = await services.queue.describe(job_id, state)
    await services.queue.pool_of(job_id).erase(job_id)
    return JsonResponse(job)


async def _submit(
    body: JobBody, services: Services, connection: Connection, idempotency_key: str | None, traceparent: str | None
) -> str:
    """Queue a job and return its id. A repeat returns the first one's before any work, such as fetching images."""
    key = None
    if idempotency_key:
        key = IdempotencyKey(idempotency_key, await services.preparer.off_loop(partial(digest_body, body)))
        if first_id := await find_job(key, services.queue):
            return first_id
    prepared = await connection.result_of(services.preparer.prepare(body, Lane(body.priority)))
    job_id = await choose_job_id(key, prepared.job.id, services.queue) if key else prepared.job.id
    with tracer.start_span("submit_job", context_of(traceparent)) as span:
        job = replace(prepared.job, id=job_id, webhook_url=body.webhook_url, traceparent=traceparent_of(span))
        await services.queue.enqueue(job)
    services.metrics.count("tokenmill_jobs_submitted_total", lane=job.lane)
    log.info("submit_job succeeded", extra={"fields": {"job": brief(job_id), "lane": job.lane}})
    return job_id


async def _wait_for_end(watch: EndWatch, timeout_s: float, draining: asyncio.Event) -> None:
    """Wait for the job's end, the timeout or this API's shutdown: a poll can just as well be repeated at another."""
    waits = [asyncio.ensure_future(watch.wait()), asyncio.ensure_future(draining.wait())]
    try:
        await asyncio.wait(waits, timeout=timeout_s, return_when=asyncio.FIRST_COMPLETED)
    finally:
        for wait in waits:
            wait.cancel()
