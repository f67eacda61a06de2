"""Anthropic's Messages API."""

from fastapi import APIRouter, Response

from api.http.json import Json
from api.http.responses import JsonResponse
from api.jobs.direct import answer
from api.protocols.anthropic.request import CountTokensBody, MessagesBody
from api.protocols.schemas import AnthropicError, replies
from api.routes.dependencies import RequestLogDep, ServicesDep, TenantDep
from api.routes.route_classes import JsonRoute, LoggedRoute

router = APIRouter(route_class=JsonRoute, tags=["Messages"])
logged = APIRouter(route_class=LoggedRoute)


@logged.post("/v1/messages", responses=replies(Json, events=True, error=AnthropicError))
async def messages(body: MessagesBody, services: ServicesDep, request_log: RequestLogDep) -> Response:
    return answer(body, services, request_log, stream=body.stream)


@router.post("/v1/messages/count_tokens", responses=replies(Json, error=AnthropicError))
async def count_tokens(body: CountTokensBody, services: ServicesDep, tenant: TenantDep) -> Response:
    return JsonResponse({"input_tokens": await services.preparer.count_tokens(body, tenant)})


router.include_router(logged)
