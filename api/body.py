"""Reads bodies strictly, and within limits."""

import codecs
from collections.abc import Callable, Coroutine
from typing import Any

import pydantic_core
from fastapi import HTTPException, Request, Response
from fastapi.routing import APIRoute
from starlette.types import Message

from api.errors import invalid

MAX_UPLOAD_BYTES = 200 * 2**20  # as OpenAI's


class JsonRoute(APIRoute):
    """Python's own parser lets NaN and lone surrogates in, and overflows its stack on deep nesting."""

    def get_route_handler(self) -> Callable[[Request], Coroutine[Any, Any, Response]]:
        handle = super().get_route_handler()

        async def parse_and_handle(request: Request) -> Response:
            return await handle(await _ParsedRequest.read(request))

        return parse_and_handle if self.body_field else handle


class UploadRoute(APIRoute):
    def get_route_handler(self) -> Callable[[Request], Coroutine[Any, Any, Response]]:
        handle = super().get_route_handler()

        async def limit_and_handle(request: Request) -> Response:
            return await handle(_limited(request, MAX_UPLOAD_BYTES))

        return limit_and_handle


def _limited(request: Request, limit: int) -> Request:
    received = 0

    async def receive() -> Message:
        nonlocal received
        message = await request.receive()
        received += len(message.get("body", b""))
        if received > limit:  # FastAPI lets only its own kind of exception out of a body
            raise HTTPException(413, invalid(f"length limit exceeded: the body may have at most {limit} bytes").message)
        return message

    return Request(request.scope, receive)


class _ParsedRequest(Request):
    data: bytes
    parsed: Any

    @classmethod
    async def read(cls, request: Request) -> "_ParsedRequest":
        media_type = request.headers.get("content-type", "").partition(";")[0].strip().lower()
        if not (media_type.startswith("application/") and media_type.endswith(("/json", "+json"))):
            raise invalid("the `Content-Type` header must be application/json", status=415)

        self = cls(request.scope, request.receive)
        self.data = await _limited(request, request.app.state.settings.payload_limit).body()
        try:
            self.parsed = pydantic_core.from_json(self.data.removeprefix(codecs.BOM_UTF8), allow_inf_nan=False)
        except ValueError as error:
            raise invalid(f"the body is not valid JSON: {error}", status=400) from error
        return self

    async def body(self) -> bytes:
        return self.data

    async def json(self) -> Any:
        return self.parsed
