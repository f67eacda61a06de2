"""OpenAI's Files API, for the input and output of batches."""

import secrets
import time
from collections.abc import AsyncIterator
from typing import Annotated, Literal

import msgspec
from fastapi import APIRouter, Depends, Form, Query, Response, UploadFile
from fastapi.responses import StreamingResponse

from api.errors import invalid, not_found
from api.http.json import Json
from api.http.lists import require_key_or_local_caller
from api.http.responses import JsonResponse
from api.jobs.limiter import too_large, too_many_bytes
from api.jobs.services import Services
from api.protocols.schemas import OpenAiError, replies
from api.routes.dependencies import ServicesDep, TenantDep
from api.routes.paging import page
from api.routes.route_classes import UploadRoute
from common.queue.files import ID_PREFIX, File
from common.queue.refusals import StoreFull, TooManyBytes
from common.tenants import Tenant

CHUNK_BYTES = 2**20
MAX_AGE_S = 30 * 86_400

router = APIRouter(prefix="/v1/files", route_class=UploadRoute, tags=["Batches"], responses=replies(error=OpenAiError))


@router.post("")
async def upload_file(
    services: ServicesDep,
    tenant: TenantDep,
    file: UploadFile,
    purpose: Annotated[Literal["batch"], Form()],
    age_s: Annotated[int, Form(alias="expires_after[seconds]", ge=3600, le=MAX_AGE_S)] = MAX_AGE_S,
) -> Response:
    async def chunks() -> AsyncIterator[bytes]:
        while chunk := await file.read(CHUNK_BYTES):
            yield chunk

    if not file.size:
        raise invalid("`file` is empty")
    if tenant.max_stored_bytes and file.size > tenant.max_stored_bytes:
        raise too_large(tenant, "`file`")
    now = int(time.time())
    limit = services.settings.max_file_bytes
    file_id = ID_PREFIX + secrets.token_hex(16)
    stored = File(file_id, file.filename or "", purpose, file.size, now, now + age_s, tenant.name)
    try:
        await services.files.upload(stored, chunks(), limit, await services.limiter.allowed_file_bytes(tenant))
    except TooManyBytes:
        raise too_many_bytes(tenant, {}) from None
    except StoreFull:
        raise invalid(f"with `file`, the stored files would have over {limit} bytes: delete some", status=413) from None
    return JsonResponse(_describe(stored))


@router.get("", dependencies=[Depends(require_key_or_local_caller)])
async def list_files(
    services: ServicesDep,
    tenant: TenantDep,
    purpose: str | None = None,
    after: str | None = None,
    order: Literal["asc", "desc"] = "desc",
    limit: Annotated[int, Query(ge=1, le=10_000)] = 10_000,
) -> Response:
    files = await services.files.listed(tenant, limit + 1, after, purpose, newest_first=order == "desc")
    return page([_describe(file) for file in files], limit)


@router.get("/{file_id}")
async def get_file(file_id: str, services: ServicesDep, tenant: TenantDep) -> Response:
    return JsonResponse(_describe(await _find(file_id, services, tenant)))


@router.get("/{file_id}/content")
async def get_file_content(file_id: str, services: ServicesDep, tenant: TenantDep) -> Response:
    file = await _find(file_id, services, tenant)
    headers = {"content-length": str(file.bytes), "x-content-type-options": "nosniff"}
    return StreamingResponse(services.files.chunks(file), headers=headers, media_type="application/octet-stream")


@router.delete("/{file_id}")
async def delete_file(file_id: str, services: ServicesDep, tenant: TenantDep) -> Response:
    await services.files.delete(await _find(file_id, services, tenant))
    return JsonResponse({"id": file_id, "object": "file", "deleted": True})


async def _find(file_id: str, services: Services, tenant: Tenant) -> File:
    file = await services.files.get(file_id)
    if file and file.tenant in tenant.owners:
        return file
    raise not_found("file")


def _describe(file: File) -> Json:
    fields = msgspec.structs.asdict(file)
    del fields["tenant"]
    return fields | {"object": "file", "status": "processed"}
