"""Tells a request's tenant by its key."""

from collections.abc import Collection

from fastapi import Request
from starlette.datastructures import Headers
from starlette.types import ASGIApp, Receive, Scope, Send

from api.errors import ApiError
from api.http.keyring import Keyring
from api.http.lists import why_not_local
from api.http.responses import error_response
from common.errors import ErrorType
from common.settings import ApiSettings
from common.tenants import SOLE_TENANT, Tenant

OPEN_PATHS = ("/metrics", "/docs", "/api-doc/openapi.json")  # beside the probes


class RequireKey:
    """Refuses requests without a key. It is plain ASGI, since Starlette's middleware class hides a disconnect."""

    def __init__(self, app: ASGIApp, keyring: Keyring, open_paths: Collection[str]) -> None:
        self._app = app
        self._keyring = keyring
        self._open_paths = open_paths

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        tenant = scope.setdefault("state", {})["tenant"] = self._find_tenant(scope)
        if tenant or self._is_open(scope):
            await self._app(scope, receive, send)
            return
        error = ApiError(ErrorType.UNAUTHORIZED, "Send the API key as `Authorization: Bearer KEY` or `x-api-key: KEY`")
        response = error_response(error, scope, {"www-authenticate": "Bearer"})
        await response(scope, receive, send)

    def _is_open(self, scope: Scope) -> bool:
        return scope["method"] in ("GET", "HEAD") and scope["path"] in self._open_paths

    def _find_tenant(self, scope: Scope) -> Tenant | None:
        headers = Headers(scope=scope)
        scheme, _, token = headers.get("authorization", "").partition(" ")
        given = token if scheme.lower() == "bearer" else "", headers.get("x-api-key", "")
        for key in filter(None, given):
            if tenant := self._keyring.tenant_of(key.encode("latin-1")):
                return tenant
        return None


def tenant_of(request: Request) -> Tenant:
    """Return who has sent a request to a route that needs a key."""
    settings: ApiSettings = request.app.state.settings
    tenant: Tenant = request.state.tenant if settings.needs_key else SOLE_TENANT
    return tenant


async def require_admin(request: Request) -> None:
    """Refuse any caller but an admin, or on a server without keys, a local one."""
    settings: ApiSettings = request.app.state.settings
    if not tenant_of(request).admin:
        raise ApiError(ErrorType.FORBIDDEN, "This needs the key of an admin")
    if not settings.needs_key and (reason := why_not_local(settings, request.headers)):
        message = f"This needs the key of an admin, since {reason}: start the server with --api-key, and give that key"
        raise ApiError(ErrorType.FORBIDDEN, message)


def may_see_tenants(request: Request) -> bool:
    """Say whether a caller of an open route may learn who the tenants are: an admin, or a local one with no key."""
    settings: ApiSettings = request.app.state.settings
    if not settings.keys_file:
        return True
    if tenant := request.state.tenant:
        return bool(tenant.admin)
    return why_not_local(settings, request.headers) is None
