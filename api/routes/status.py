"""What is served, and whether it is well."""

from typing import Annotated

from fastapi import APIRouter, Query, Request, Response
from fastapi.responses import PlainTextResponse

from api.errors import ApiError
from api.http.anthropic_errors import is_anthropic
from api.http.auth import may_see_tenants
from api.http.json import Json
from api.http.responses import JsonResponse
from api.jobs.registry import ids_by_name, usable_by
from api.jobs.services import Services
from api.prompts.names import choose_model
from api.prompts.served_model import ServedModel
from api.protocols.anthropic import models as anthropic_models
from api.protocols.anthropic.request import MessagesBody
from api.protocols.schemas import OpenAiError, replies
from api.routes.dependencies import ServicesDep, TenantDep
from common import VERSION
from common.errors import ErrorType
from common.generation import Task
from common.redis.pool import urgently
from common.tenants import Tenant

PROBE_PATHS = "/health", "/ping", "/", "/live"

router = APIRouter(tags=["Status"], responses=replies())


@router.get("/health", response_class=Response)
@router.get("/ping", include_in_schema=False)
@router.get("/", include_in_schema=False)
@router.head("/health", include_in_schema=False)
async def health(services: ServicesDep) -> Response:
    """200 when each model has a worker that is ready."""
    with services.outages.tolerated(), urgently():
        if all([await pool.workers() for pool in services.models.pools.values()]):
            return Response()
    raise ApiError(ErrorType.HEALTHCHECK, "unhealthy")


@router.get("/live", response_class=Response)
@router.head("/live", include_in_schema=False)
async def live(services: ServicesDep) -> Response:
    """200 when the API reaches Redis, even with no worker."""
    with urgently():
        await services.queue.directory.redis.ping()
    return Response()


@router.get("/workers")
async def workers(services: ServicesDep, tenant: TenantDep) -> Response:
    usable = await services.models.current(tenant)
    return JsonResponse([worker for model in usable for worker in await services.models.workers(model, tenant)])


@router.get("/metrics", response_class=PlainTextResponse)
async def metrics(request: Request, services: ServicesDep) -> Response:
    page = await services.exporter.scrape(with_tenants=may_see_tenants(request))
    return Response(page, media_type="text/plain; version=0.0.4")


@router.get("/info")
async def info(
    services: ServicesDep, tenant: TenantDep, name: Annotated[str | None, Query(alias="model")] = None
) -> Response:
    model = await services.models.find(name, tenant)
    settings = model.settings
    pooling = model.pooling
    return JsonResponse(
        {
            "model_id": model.id,
            "model_sha": model.checkpoint.commit,
            "task": model.task,
            "dimensions": pooling.width if pooling and model.task is Task.EMBED else None,
            "labels": pooling.labels if pooling else (),
            "prompt_names": list(pooling.prompts) if pooling else (),
            "model_pipeline_tag": model.pipeline_tag,
            "max_concurrent_requests": settings.max_concurrent_requests,
            "max_best_of": settings.max_best_of,
            "max_stop_sequences": settings.max_stop_sequences,
            "max_input_tokens": model.limits.max_input_tokens,
            "max_total_tokens": model.limits.max_total_tokens,
            "validation_workers": settings.validation_workers,
            "max_client_batch_size": settings.max_client_batch_size,
            "router": "text-generation-router",
            "version": VERSION,
            "sha": None,
            "docker_label": None,
            "chat_syntax": await services.preparer.off_loop(model.describe_language),
        }
    )


@router.get("/v1/models", responses=replies(error=OpenAiError))
async def models(request: Request, services: ServicesDep, tenant: TenantDep) -> Response:
    """In Anthropic's form, if the request has the `anthropic-version` header."""
    by_name = await _models_by_name(services, tenant)
    if is_anthropic(request.scope):
        return JsonResponse(anthropic_models.list_models(by_name))
    return JsonResponse({"object": "list", "data": [_describe_name(name, model) for name, model in by_name.items()]})


@router.get("/v1/models/{name:path}", responses=replies(error=OpenAiError))
async def one_model(name: str, request: Request, services: ServicesDep, tenant: TenantDep) -> Response:
    by_name = await _models_by_name(services, tenant)
    names = {served: served for served in by_name}
    if is_anthropic(request.scope):
        served_name = choose_model(name, names, MessagesBody.default_model_prefixes)
        return JsonResponse(anthropic_models.describe_model(served_name, by_name[served_name]))
    served_name = choose_model(name, names)
    return JsonResponse(_describe_name(served_name, by_name[served_name]))


async def _models_by_name(services: Services, tenant: Tenant) -> dict[str, ServedModel]:
    served = services.models.loaded
    with services.outages.tolerated():  # without Redis, only the adapters are missing
        served = await services.models.current()
    return {name: model for model in usable_by(tenant, served) for name in ids_by_name([model], tenant)}


def _describe_name(name: str, model: ServedModel) -> Json:
    return {
        "id": name,
        "object": "model",
        "created": 0,
        "owned_by": model.id,
        "task": model.task,
        "parent": model.id if name in model.adapters else None,
    }
