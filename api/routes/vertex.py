"""Vertex AI's route, which answers several requests at once."""

import asyncio
from typing import Annotated, Any, ClassVar

from fastapi import APIRouter, Request, Response
from pydantic import Field

from api.errors import ApiError
from api.http.responses import Connection, DeferredResponse, JsonResponse
from api.jobs.direct import DirectRequest
from api.jobs.services import Services
from api.jobs.text_limit import MAX_INSTANCES
from api.protocols.fields import Fields
from api.protocols.known_fields import KNOWN_FIELDS
from api.protocols.openai.chat_request import ChatBody
from api.protocols.schemas import replies
from api.protocols.tgi.generate_request import GenerateBody
from api.protocols.unions import by_prompt_field
from api.routes.dependencies import RequestLogDep, ServicesDep
from api.routes.route_classes import LoggedRoute
from api.telemetry.request_log import RequestLog

SHARED_HEADERS = "x-job-id", "x-request-id", "x-ratelimit-"

router = APIRouter(route_class=LoggedRoute, tags=["Generate"])
Instance = Annotated[GenerateBody | ChatBody, by_prompt_field(GenerateBody, ChatBody)]


class VertexBody(Fields):
    unsupported: ClassVar = KNOWN_FIELDS

    instances: Annotated[list[Instance], Field(min_length=1, max_length=MAX_INSTANCES)]

    @classmethod
    def _refusal(cls, name: str) -> str:
        return f"`{name}` is not supported beside `instances`: give it in each instance"


@router.post("/vertex", responses=replies(dict[str, list[str]]))
async def vertex(body: VertexBody, services: ServicesDep, request_log: RequestLogDep, request: Request) -> Response:
    """Vertex AI's route. Each instance is a request of its own."""

    async def respond(connection: Connection) -> None:
        logs = [request_log]
        for _ in body.instances[1:]:
            logs.append(RequestLog("vertex", request.headers, request_log.tenant, services.metrics))
        predicting = [
            _predict(instance, services, log, connection) for instance, log in zip(body.instances, logs, strict=True)
        ]
        predictions = await asyncio.gather(*predicting, return_exceptions=True)
        errors = [prediction for prediction in predictions if isinstance(prediction, BaseException)]
        if errors:
            raise errors[0]
        headers = request_log.headers
        if len(logs) > 1:  # the first one's counts and times would pass for those of all
            headers = {name: value for name, value in headers.items() if name.startswith(SHARED_HEADERS)}
        await connection.respond(JsonResponse({"predictions": predictions}, headers=headers))

    return DeferredResponse(respond)


async def _predict(
    instance: GenerateBody | ChatBody, services: Services, request_log: RequestLog, connection: Connection
) -> str:
    if isinstance(instance, GenerateBody) and "do_sample" not in instance.parameters.model_fields_set:
        parameters = instance.parameters.model_copy(update={"do_sample": True})  # as TGI's route does
        instance = instance.model_copy(update={"parameters": parameters})
    try:
        result: Any = await DirectRequest(instance, services, request_log, connection).result()
    except ApiError as error:
        request_log.failed(error)
        raise
    if isinstance(instance, GenerateBody):
        return str(result["generated_text"])
    return str(result["choices"][0]["message"]["content"] or "")
