"""OpenAI's Batch API."""

import secrets
import time
from typing import Annotated, Literal

from fastapi import APIRouter, Depends, Header, Query, Response
from pydantic import Field

from api.errors import ApiError, invalid, not_found
from api.http.lists import require_key_or_local_caller
from api.http.responses import JsonResponse
from api.jobs.batch_results import describe_batch
from api.jobs.limiter import Headers, too_large, too_many_bytes
from api.jobs.registry import suited_first
from api.jobs.retention import BATCH_JOB_TTL_S
from api.jobs.services import Services
from api.jobs.webhook_urls import WebhookUrl, check_webhook
from api.protocols.endpoints import BODIES
from api.protocols.fields import Fields
from api.protocols.schemas import OpenAiError, replies
from api.routes.dependencies import ServicesDep, TenantDep
from api.routes.paging import page
from api.routes.route_classes import JsonRoute
from common.errors import ErrorType
from common.queue.batches import ID_PREFIX, BatchJob, BatchSpec, BatchStatus
from common.queue.refusals import StoreFull, TooManyBytes
from common.tenants import Tenant

router = APIRouter(prefix="/v1/batches", route_class=JsonRoute, tags=["Batches"], responses=replies(error=OpenAiError))

Label = Annotated[str, Field(max_length=512)]


class BatchBody(Fields):
    input_file_id: str
    endpoint: Literal["/v1/chat/completions", "/v1/completions", "/v1/responses", "/v1/embeddings", "/generate"]
    completion_window: Annotated[str, Field(pattern="^[1-9][0-9]{0,3}h$")] = "24h"
    """Hours. Lines that have not run by then go to the error file"""
    metadata: Annotated[dict[Label, Label], Field(max_length=16)] | None = None
    webhook_url: WebhookUrl | None = None
    """Is sent the batch when it ends"""


@router.post("")
async def create_batch(
    body: BatchBody, services: ServicesDep, tenant: TenantDep, idempotency_key: Annotated[str | None, Header()] = None
) -> Response:
    if body.webhook_url is not None:
        check_webhook(body.webhook_url, services.settings)
    new_id = ID_PREFIX + secrets.token_hex(16)
    left_out = set() if body.webhook_url else {"webhook_url"}  # as in the digests that release 0.1 stored
    batch_id = await services.queue.idempotent_id(
        tenant, idempotency_key, new_id, body.model_dump_json(exclude=left_out)
    )
    headers = {}
    if not await services.batch_jobs.get(batch_id):
        headers = await services.limiter.count_request(tenant)
        await _create(batch_id, body, services, tenant, headers)
    return JsonResponse(await describe_batch(await _find(batch_id, services, tenant), services), headers=headers)


@router.get("", dependencies=[Depends(require_key_or_local_caller)])
async def list_batches(
    services: ServicesDep, tenant: TenantDep, after: str | None = None, limit: Annotated[int, Query(ge=1, le=100)] = 20
) -> Response:
    batch_jobs = await services.batch_jobs.newest(tenant, limit + 1, after)
    return page([await describe_batch(batch_job, services) for batch_job in batch_jobs], limit)


@router.get("/{batch_id}")
async def get_batch(batch_id: str, services: ServicesDep, tenant: TenantDep) -> Response:
    return JsonResponse(await describe_batch(await _find(batch_id, services, tenant), services))


@router.post("/{batch_id}/cancel")
async def cancel_batch(batch_id: str, services: ServicesDep, tenant: TenantDep) -> Response:
    """Lines that have been answered stay in the output."""
    await _find(batch_id, services, tenant)
    cancellable = [BatchStatus.VALIDATING, BatchStatus.IN_PROGRESS]
    await services.batch_jobs.move(batch_id, cancellable, BatchStatus.CANCELLING, {})
    return await get_batch(batch_id, services, tenant)


async def _create(batch_id: str, body: BatchBody, services: Services, tenant: Tenant, headers: Headers) -> None:
    file = await services.files.get(body.input_file_id)
    if file is None or file.tenant not in tenant.owners:
        raise invalid("`input_file_id` is not the id of a stored file")
    if tenant.max_stored_bytes and 2 * file.bytes > tenant.max_stored_bytes:
        raise too_large(tenant, "the input file, with the batch's copy of its lines,")
    now = int(time.time())
    window_hours = int(body.completion_window.removesuffix("h"))
    models = suited_first(await services.models.current(tenant), BODIES[body.endpoint])  # the first is the default
    if not models:
        raise ApiError(ErrorType.FORBIDDEN, "Your tenant may use none of the models that are served")
    spec = BatchSpec(
        **body.model_dump(),
        created_at=now,
        expires_at=now + 3600 * window_hours,
        pools={model.id: model.pool for model in models},
        secret=secrets.token_hex(),
        tenant=tenant.name,
        served_names={model.id: model.names[0] for model in models},
    )
    limits = services.settings.max_file_bytes, await services.limiter.allowed_file_bytes(tenant)
    try:
        await services.batch_jobs.create(batch_id, spec, BATCH_JOB_TTL_S, file.bytes, *limits)
    except TooManyBytes:
        raise too_many_bytes(tenant, headers) from None
    except StoreFull:
        raise ApiError(ErrorType.OVERLOADED, "Files and batches fill --max-file-bytes: delete or cancel some") from None


async def _find(batch_id: str, services: Services, tenant: Tenant) -> BatchJob:
    batch_job = await services.batch_jobs.get(batch_id)
    if batch_job and batch_job.spec.tenant in tenant.owners:
        return batch_job
    raise not_found("batch")
