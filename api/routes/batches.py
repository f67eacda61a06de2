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
from api.jobs.retention import BATCH_JOB_TTL_S
from api.jobs.services import Services
from api.jobs.webhook_urls import WebhookUrl, check_webhook
from api.protocols.endpoints import BODIES
from api.protocols.fields import Fields
from api.protocols.schemas import OpenAiError, replies
from api.routes.dependencies import ServicesDep
from api.routes.paging import page
from api.routes.route_classes import JsonRoute
from common.errors import ErrorType
from common.queue.batches import ID_PREFIX, BatchJob, BatchSpec, BatchStatus
from common.queue.files import StoreFull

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
    body: BatchBody, services: ServicesDep, idempotency_key: Annotated[str | None, Header()] = None
) -> Response:
    if body.webhook_url is not None:
        check_webhook(body.webhook_url, services.settings)
    new_id = ID_PREFIX + secrets.token_hex(16)
    left_out = set() if body.webhook_url else {"webhook_url"}  # as in the digests that release 0.1 stored
    batch_id = await services.queue.idempotent_id(idempotency_key, new_id, body.model_dump_json(exclude=left_out))
    if not await services.batch_jobs.get(batch_id):
        await _create(batch_id, body, services)
    return await get_batch(batch_id, services)


@router.get("", dependencies=[Depends(require_key_or_local_caller)])
async def list_batches(
    services: ServicesDep, after: str | None = None, limit: Annotated[int, Query(ge=1, le=100)] = 20
) -> Response:
    batch_jobs = await services.batch_jobs.newest(limit + 1, after)
    return page([await describe_batch(batch_job, services) for batch_job in batch_jobs], limit)


@router.get("/{batch_id}")
async def get_batch(batch_id: str, services: ServicesDep) -> Response:
    return JsonResponse(await describe_batch(await _find(batch_id, services), services))


@router.post("/{batch_id}/cancel")
async def cancel_batch(batch_id: str, services: ServicesDep) -> Response:
    """Lines that have been answered stay in the output."""
    await _find(batch_id, services)
    cancellable = [BatchStatus.VALIDATING, BatchStatus.IN_PROGRESS]
    await services.batch_jobs.move(batch_id, cancellable, BatchStatus.CANCELLING, {})
    return await get_batch(batch_id, services)


async def _create(batch_id: str, body: BatchBody, services: Services) -> None:
    file = await services.files.get(body.input_file_id)
    if file is None:
        raise invalid("`input_file_id` is not the id of a stored file")
    now = int(time.time())
    window_hours = int(body.completion_window.removesuffix("h"))
    model_ids = services.models.ids_for(BODIES[body.endpoint])  # the first is its lines' default
    spec = BatchSpec(
        **body.model_dump(),
        created_at=now,
        expires_at=now + 3600 * window_hours,
        pools={id_: services.models.pool_ids[id_] for id_ in model_ids},
        secret=secrets.token_hex(),
    )
    try:
        await services.batch_jobs.create(batch_id, spec, BATCH_JOB_TTL_S, file.bytes, services.settings.max_file_bytes)
    except StoreFull:
        raise ApiError(ErrorType.OVERLOADED, "Files and batches fill --max-file-bytes: delete or cancel some") from None


async def _find(batch_id: str, services: Services) -> BatchJob:
    if batch_job := await services.batch_jobs.get(batch_id):
        return batch_job
    raise not_found("batch")
