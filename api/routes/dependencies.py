"""What routes are handed."""

from typing import Annotated

from fastapi import Depends, Request

from api.http.auth import tenant_of
from api.jobs.services import Services
from api.telemetry.request_log import RequestLog
from common.tenants import Tenant


async def _services(request: Request) -> Services:
    services: Services = request.app.state.services
    return services


async def _request_log(request: Request) -> RequestLog:
    request_log: RequestLog = request.state.request_log
    return request_log


async def _tenant(request: Request) -> Tenant:
    return tenant_of(request)


TenantDep = Annotated[Tenant, Depends(_tenant)]
ServicesDep = Annotated[Services, Depends(_services)]
RequestLogDep = Annotated[RequestLog, Depends(_request_log)]  # only on a `LoggedRoute`
