"""Loading and dropping LoRA adapters while the pool runs."""

from typing import Annotated

from fastapi import APIRouter, Depends, Response
from pydantic import Field

from api.http.auth import require_admin
from api.http.responses import JsonResponse
from api.jobs.adapters import add_adapter, drop_adapter
from api.protocols.fields import Fields
from api.protocols.schemas import replies
from api.routes.dependencies import ServicesDep, TenantDep
from api.routes.route_classes import JsonRoute

router = APIRouter(route_class=JsonRoute, tags=["Adapters"], dependencies=[Depends(require_admin)], responses=replies())


class AdapterBody(Fields):
    name: Annotated[str, Field(pattern=r"^[A-Za-z0-9][A-Za-z0-9_./-]{0,127}$")]
    """By which requests ask for it"""
    source: Annotated[str, Field(min_length=1, max_length=1024)] | None = None
    """A folder in --adapter-dir, or a Hub id that may have `@revision`. Unset: the name"""
    model: str | None = None
    """Its base. Unset: the first model that generates"""


@router.post("/adapters")
async def load_adapter(body: AdapterBody, services: ServicesDep, tenant: TenantDep) -> Response:
    """Answers once every worker has the adapter. A repeat changes nothing."""
    model = await services.models.find(body.model, tenant)
    adapter = await add_adapter(body.name, body.source or body.name, model, services.models)
    return JsonResponse({"name": adapter.name, "source": adapter.source, "model": model.names[0]})


@router.delete("/adapters/{name:path}")
async def delete_adapter(name: str, services: ServicesDep) -> Response:
    """Requests that are running or queued still finish with it."""
    await drop_adapter(name, services.models)
    return JsonResponse({"name": name, "deleted": True})
