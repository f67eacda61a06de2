"""What is served, and whether it is well."""

from fastapi import APIRouter, Response

from api.errors import ApiError
from api.replies import JsonResponse
from api.routes.dependencies import ServiceDep
from common import VERSION
from common.errors import ErrorType

router = APIRouter(tags=["Status"])


@router.get("/health")
@router.get("/ping", include_in_schema=False)
@router.get("/", include_in_schema=False)
async def health(service: ServiceDep) -> Response:
    """200 when a worker is ready."""
    with service.outages.tolerated():
        if await service.jobs.workers():
            return Response()
    raise ApiError(ErrorType.HEALTHCHECK, "unhealthy")


@router.get("/live")
async def live(service: ServiceDep) -> Response:
    """200 when the API reaches Redis, even with no worker."""
    await service.jobs.redis.ping()
    return Response()


@router.get("/workers")
async def workers(service: ServiceDep) -> Response:
    return JsonResponse(await service.jobs.workers())


@router.get("/info")
async def info(service: ServiceDep) -> Response:
    model = await service.current_model()
    settings = model.settings
    return JsonResponse(
        {
            "model_id": model.id,
            "model_sha": model.checkpoint.commit,
            "model_pipeline_tag": model.pipeline_tag,
            "max_concurrent_requests": settings.max_concurrent_requests,
            "max_best_of": 1,
            "max_stop_sequences": settings.max_stop_sequences,
            "max_input_tokens": model.max_input_tokens,
            "max_total_tokens": model.max_total_tokens,
            "validation_workers": settings.validation_workers,
            "max_client_batch_size": settings.max_client_batch_size,
            "router": "text-generation-router",
            "version": VERSION,
            "sha": None,
            "docker_label": None,
        }
    )


@router.get("/v1/models")
async def models(service: ServiceDep) -> Response:
    model_id = service.model.id
    return JsonResponse(
        {"object": "list", "data": [{"id": model_id, "object": "model", "created": 0, "owned_by": model_id}]}
    )
