"""OpenAI's Responses API."""

from dataclasses import replace
from typing import Annotated, Literal

from fastapi import APIRouter, Query, Response

from api.errors import ContextExceeded, invalid, not_found
from api.http.json import Json
from api.http.responses import Connection, DeferredResponse, JsonResponse, events_response
from api.jobs.direct import answer
from api.jobs.services import Services
from api.jobs.streaming import stream_stored_job
from api.protocols.openai.responses.reply import ResponsesReplyFormat, refusal_events
from api.protocols.openai.responses.request import ResponsesBody
from api.protocols.schemas import OpenAiError, replies
from api.routes.dependencies import RequestLogDep, ServicesDep, TenantDep
from api.routes.route_classes import JsonRoute, LoggedRoute
from api.telemetry.request_log import RequestLog
from common.queue.messages import Lane

router = APIRouter(route_class=JsonRoute, tags=["Responses"], responses=replies(Json, error=OpenAiError))
logged = APIRouter(route_class=LoggedRoute)


@logged.post("/v1/responses", responses=replies(Json, events=True, error=OpenAiError))
async def responses(body: ResponsesBody, services: ServicesDep, request_log: RequestLogDep) -> Response:
    async def respond(connection: Connection) -> None:
        try:
            if body.background:
                await connection.respond(await _submit(body, services, request_log, connection))
            else:
                await connection.respond(answer(body, services, request_log, stream=body.stream))
        except ContextExceeded as error:
            if not body.stream:
                raise
            request_log.failed(error)  # Codex compacts only if it finds this in the stream
            await connection.respond(events_response(refusal_events(error, body.model)))

    return DeferredResponse(respond)


@router.post("/v1/responses/input_tokens")
async def count_input_tokens(body: ResponsesBody, services: ServicesDep, tenant: TenantDep) -> Response:
    return JsonResponse(
        {"object": "response.input_tokens", "input_tokens": await services.preparer.count_tokens(body, tenant)}
    )


@router.get("/v1/responses/{response_id}", responses=replies(Json, events=True, error=OpenAiError))
async def get_response(
    response_id: str,
    services: ServicesDep,
    tenant: TenantDep,
    stream: bool = False,
    starting_after: Annotated[int, Query(ge=-1)] = -1,
) -> Response:
    """The response as it is now, or its events after the `sequence_number` in `starting_after`."""
    job_id = await services.responses.find(response_id, tenant)
    if stream:
        return await stream_stored_job(job_id, tenant, services.queue, services.relay, last_event_id=starting_after + 1)
    await services.queue.pool_of(job_id).watch([job_id])
    return JsonResponse(await services.responses.describe(job_id))


@router.post("/v1/responses/{response_id}/cancel")
async def cancel_response(response_id: str, services: ServicesDep, tenant: TenantDep) -> Response:
    """One that has ended stays as it is."""
    job_id = await services.responses.find(response_id, tenant)
    if (await services.queue.read_state(job_id, tenant)).watched:
        raise invalid("only a `background` response can be cancelled: to end any other, close its connection")
    await services.queue.cancel(job_id)
    return JsonResponse(await services.responses.describe(job_id))


@router.delete("/v1/responses/{response_id}")
async def delete_response(response_id: str, services: ServicesDep, tenant: TenantDep) -> Response:
    """Cancels it too, if it has not ended."""
    job_id = await services.responses.find(response_id, tenant)
    await services.queue.cancel(job_id)
    await services.queue.pool_of(job_id).erase(job_id)
    return JsonResponse({"id": response_id, "object": "response", "deleted": True})


@router.get("/v1/responses/{response_id}/input_items")
async def list_input_items(
    response_id: str,
    services: ServicesDep,
    tenant: TenantDep,
    after: str | None = None,
    limit: Annotated[int, Query(ge=1, le=100)] = 20,
    order: Literal["asc", "desc"] = "desc",
) -> Response:
    """Its input, with the input and output of the responses that it goes on from."""
    items = await services.responses.input_items(await services.responses.find(response_id, tenant))
    if order == "desc":
        items.reverse()
    if after is not None:
        places = {item["id"]: place for place, item in enumerate(items)}
        if after not in places:
            raise not_found("item")
        items = items[places[after] + 1 :]
    page = items[:limit]
    first_id, last_id = (page[0]["id"], page[-1]["id"]) if page else ("", "")
    return JsonResponse(
        {"object": "list", "data": page, "first_id": first_id, "last_id": last_id, "has_more": len(items) > limit}
    )


async def _submit(body: ResponsesBody, services: Services, request_log: RequestLog, connection: Connection) -> Response:
    tenant = request_log.tenant
    request_log.headers |= await services.limiter.count_request(tenant)
    prepared = await connection.result_of(services.preparer.prepare(body, tenant, Lane.BACKGROUND))
    job = replace(prepared.job, traceparent=request_log.traceparent)
    request_log.headers |= await services.limiter.enqueue(job)
    services.metrics.count("tokenmill_jobs_submitted_total", model=job.model_id, lane=job.lane)
    request_log.submitted(job)
    if body.stream:
        return await stream_stored_job(job.id, tenant, services.queue, services.relay)
    assert isinstance(prepared.reply_format, ResponsesReplyFormat)
    return JsonResponse(
        prepared.reply_format.stream(job.id).response(), headers=request_log.headers | {"x-job-id": job.id}
    )


router.include_router(logged)
