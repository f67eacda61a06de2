"""Jobs: submit now, and poll or stream later."""

import asyncio
from contextlib import suppress
from typing import Annotated, Any, Literal

from fastapi import APIRouter, Header, Query, Response
from pydantic import Discriminator, Tag

from api.body import JsonRoute
from api.dialects.base import Fields, Json
from api.dialects.chat import ChatBody
from api.dialects.completions import CompletionBody
from api.dialects.native import GenerateBody
from api.dialects.stored import decode_dialect
from api.errors import ApiError
from api.feed import Feed
from api.replies import Client, Exchange, JsonResponse, by_sequence
from api.routes.dependencies import ServiceDep
from common.queue.jobs import JobState
from common.queue.messages import Aborted, Lane, Status

MAX_WAIT_S = 3600

router = APIRouter(route_class=JsonRoute, tags=["Jobs"])


class JobOptions(Fields):
    priority: Literal["background", "interactive"] = "background"


class GenerateJob(GenerateBody, JobOptions):
    pass


class CompletionJob(CompletionBody, JobOptions):
    pass


class ChatJob(ChatBody, JobOptions):
    pass


def _kind(body: Any) -> str | None:
    kinds = [field for field in ("inputs", "prompt", "messages") if isinstance(body, dict) and field in body]
    return f"<{kinds[0]}>" if len(kinds) == 1 else None


JobBody = Annotated[
    Annotated[GenerateJob, Tag("<inputs>")]
    | Annotated[CompletionJob, Tag("<prompt>")]
    | Annotated[ChatJob, Tag("<messages>")],
    Discriminator(
        _kind,
        custom_error_type="job_kind",
        custom_error_message="should have exactly one of `inputs`, `prompt` and `messages`",
    ),
]


@router.post("/jobs", status_code=202)
async def submit_job(body: JobBody, service: ServiceDep) -> Response:
    job, _ = await service.prepare(body, Lane(body.priority), direct=False)
    await service.enqueue(job)
    return JsonResponse(describe(job.id, await service.read(job.id)), 202, {"location": f"/jobs/{job.id}"})


@router.get("/jobs/{job_id}")
async def get_job(job_id: str, service: ServiceDep, wait: Annotated[float, Query(ge=0, le=MAX_WAIT_S)] = 0) -> Response:
    """`wait` holds the reply until the job ends, or for that many seconds."""
    state = await service.read(job_id)
    if state.status.is_final or not wait:
        return JsonResponse(describe(job_id, state))

    async def carry_out(client: Client) -> None:
        async with service.follow(job_id, state) as feed:
            await client.attend(_wait_for_end(feed, wait))
        await client.respond(JsonResponse(describe(job_id, await service.read(job_id))))

    return Exchange(carry_out)


@router.get("/jobs/{job_id}/stream")
async def stream_job(job_id: str, service: ServiceDep, last_event_id: Annotated[int, Header(ge=0)] = 0) -> Response:
    """The events of the request's own format, from the start or after `Last-Event-ID`."""
    state = await service.read(job_id)

    async def carry_out(client: Client) -> None:
        async with service.follow(job_id, state) as feed:
            await client.attend(client.send_stream(feed, decode_dialect(state.dialect), last_event_id))

    return Exchange(carry_out)


@router.delete("/jobs/{job_id}")
async def cancel_job(job_id: str, service: ServiceDep) -> Response:
    await service.read(job_id)
    await service.cancel(job_id)
    return JsonResponse(describe(job_id, await service.read(job_id)))


async def _wait_for_end(feed: Feed, timeout_s: float) -> None:
    with suppress(TimeoutError):
        async with asyncio.timeout(timeout_s):
            async for _ in feed.batches():
                pass


def describe(job_id: str, state: JobState) -> Json:
    dialect, sequences = decode_dialect(state.dialect), by_sequence(state.events, state.num_sequences)
    last = state.events[-1] if state.events else None
    return {
        "id": job_id,
        "status": state.status,
        "priority": state.lane,
        "text": dialect.text(sequences[0]),
        "generated_tokens": sum(map(len, sequences)),
        "attempts": state.attempts,
        "worker": state.worker,
        "created_at": state.created_at,
        "started_at": state.started_at,
        "ended_at": state.ended_at,
        "result": dialect.result(job_id, sequences) if state.status is Status.COMPLETED else None,
        "error": ApiError(last.error_type, last.message).body if isinstance(last, Aborted) else None,
    }
