"""Reads JSON bodies strictly, and within a limit."""

import codecs
from collections.abc import Callable, Coroutine
from typing import Any

import pydantic_core
from fastapi import Request, Response
from fastapi.routing import APIRoute

from api.errors import invalid


class JsonRoute(APIRoute):
    """Python's own parser lets NaN and lone surrogates in, and overflows its stack on deep nesting."""

    def get_route_handler(self) -> Callable[[Request], Coroutine[Any, Any, Response]]:
        handle = super().get_route_handler()

        async def parse_and_handle(request: Request) -> Response:
            return await handle(await _ParsedRequest.read(request))

        return parse_and_handle if self.body_field else handle


class _ParsedRequest(Request):
    data: bytearray
    parsed: Any

    @classmethod
    async def read(cls, request: Request) -> "_ParsedRequest":
        media_type = request.headers.get("content-type", "").partition(";")[0].strip().lower()
        if not (media_type.startswith("application/") and media_type.endswith(("/json", "+json"))):
            raise invalid("the `Content-Type` header must be application/json", status=415)

        self, limit = cls(request.scope, request.receive), request.app.state.settings.payload_limit
        self.data = bytearray()
        async for chunk in request.stream():
            self.data += chunk
            if len(self.data) > limit:
                raise invalid(f"length limit exceeded: the body may have at most {limit} bytes", status=413)
        try:
            self.parsed = pydantic_core.from_json(self.data.removeprefix(codecs.BOM_UTF8), allow_inf_nan=False)
        except ValueError as error:
            raise invalid(f"the body is not valid JSON: {error}", status=400) from error
        return self

    async def body(self) -> bytes:
        return bytes(self.data)

    async def json(self) -> Any:
        return self.parsed
