"""The API key."""

import hmac
from collections.abc import Collection

from starlette.datastructures import Headers
from starlette.types import ASGIApp, Receive, Scope, Send

from api.errors import ApiError
from api.http.responses import error_response
from common.errors import ErrorType

OPEN_PATHS = ("/metrics", "/docs", "/api-doc/openapi.json")  # beside the probes


class RequireKey:
    """Refuses requests without the key. It is plain ASGI, since Starlette's middleware class hides a disconnect."""

    def __init__(self, app: ASGIApp, key: str, open_paths: Collection[str]) -> None:
        self._app = app
        self._key = key.encode()
        self._open_paths = open_paths

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if scope["type"] != "http" or self._is_open(scope) or self._has_key(scope):
            await self._app(scope, receive, send)
            return
        error = ApiError(ErrorType.UNAUTHORIZED, "Send the API key as `Authorization: Bearer KEY` or `x-api-key: KEY`")
        response = error_response(error, scope, {"www-authenticate": "Bearer"})
        await response(scope, receive, send)

    def _is_open(self, scope: Scope) -> bool:
        return scope["method"] in ("GET", "HEAD") and scope["path"] in self._open_paths

    def _has_key(self, scope: Scope) -> bool:
        headers = Headers(scope=scope)
        scheme, _, token = headers.get("authorization", "").partition(" ")
        given = token if scheme.lower() == "bearer" else "", headers.get("x-api-key", "")
        return any(hmac.compare_digest(key.encode("latin-1"), self._key) for key in given)
