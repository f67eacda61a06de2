"""Direct requests: the client waits for its answer, and cancels it by hanging up."""

from fastapi import APIRouter, Depends, Request, Response

from api.body import JsonRoute
from api.dialects.base import Body
from api.dialects.chat import ChatBody
from api.dialects.completions import CompletionBody
from api.dialects.native import CompatibleBody, GenerateBody
from api.replies import Client, Exchange
from api.routes.dependencies import ServiceDep
from api.service import Service
from common.queue.messages import Lane

router = APIRouter(route_class=JsonRoute, tags=["Generate"])


async def _refuse_in_stream(request: Request) -> None:
    """Runs before the body is validated, and has refusals sent as an event, as TGI's native streams do."""
    body = await request.json()
    asked = request.url.path.endswith("/generate_stream") or (isinstance(body, dict) and body.get("stream") is True)
    request.state.streams_natively = asked


@router.post("/generate")
async def generate(body: GenerateBody, service: ServiceDep) -> Response:
    return answer(body, service, stream=False)


@router.post("/generate_stream", dependencies=[Depends(_refuse_in_stream)])
async def generate_stream(body: GenerateBody, service: ServiceDep) -> Response:
    return answer(body, service, stream=True)


@router.post("/", dependencies=[Depends(_refuse_in_stream)])
async def generate_compatible(body: CompatibleBody, service: ServiceDep) -> Response:
    return answer(body, service, stream=body.stream)


@router.post("/v1/completions")
async def completions(body: CompletionBody, service: ServiceDep) -> Response:
    return answer(body, service, stream=body.stream)


@router.post("/v1/chat/completions")
async def chat_completions(body: ChatBody, service: ServiceDep) -> Response:
    return answer(body, service, stream=body.stream)


def answer(body: Body, service: Service, *, stream: bool) -> Response:
    async def carry_out(client: Client) -> None:
        job, dialect = await service.prepare(body, Lane.INTERACTIVE, direct=True)
        async with service.start(job) as feed:
            stayed = await client.attend(
                client.send_stream(feed, dialect) if stream else client.send_result(feed, dialect, len(job.requests))
            )
        if not (stayed or feed.ended or feed.interrupted):
            with service.outages.tolerated():
                await service.cancel(job.id)

    return Exchange(carry_out)
