"""Sends replies, whole or as server-sent events, and notices when a client hangs up."""

import asyncio
from collections.abc import Awaitable, Callable, Iterable
from dataclasses import dataclass
from typing import Any, TypeVar

from fastapi import Response
from starlette.types import Receive, Scope, Send

from api.errors import ApiError, hung_up
from api.http import openai_errors
from api.http.anthropic_errors import anthropic_body, anthropic_status, is_anthropic
from api.http.json import Json, to_json
from api.http.openai_errors import openai_body, openai_status

T = TypeVar("T")
Payload = Json | str  # of a server-sent event; a string is sent as it is

SSE_HEADERS = {"content-type": "text/event-stream", "cache-control": "no-cache", "x-accel-buffering": "no"}
HEARTBEAT = b":\n\n"


class NamedEvent(dict[str, Any]):
    """A payload whose `type` is also the name of its server-sent event."""


class JsonResponse(Response):
    """Always strict JSON: an infinite logprob becomes null."""

    media_type = "application/json"

    def render(self, content: Any) -> bytes:
        return to_json(content)


def error_response(error: ApiError, scope: Scope, headers: dict[str, str]) -> Response:
    """Answer in the protocol of the route that was called."""
    headers = headers | error.headers
    if is_anthropic(scope):
        return JsonResponse(anthropic_body(error), anthropic_status(error), headers)
    if scope["path"].startswith(openai_errors.PATH_PREFIX):
        return JsonResponse(openai_body(error), openai_status(error), headers)
    return JsonResponse(error.body, error.status, headers)


def events_response(payloads: Iterable[Payload]) -> Response:
    return Response(b"".join(map(sse_event, payloads)), headers=SSE_HEADERS)


def sse_event(payload: Payload, event_id: int | None = None) -> bytes:
    id_line = b"" if event_id is None else b"id: %d\n" % event_id
    name_line = b"event: %b\n" % payload["type"].encode() if isinstance(payload, NamedEvent) else b""
    data = payload.encode() if isinstance(payload, str) else to_json(payload)
    return b"%b%bdata: %b\n\n" % (name_line, id_line, data)


@dataclass(frozen=True)
class Connection:
    """The connection to a client whose request has been read."""

    scope: Scope
    receive: Receive
    send: Send

    async def run_until_disconnect(self, work: Awaitable[object]) -> bool:
        """Run `work`, and cancel it if the client hangs up. Return whether it finished."""
        working = asyncio.ensure_future(work)
        disconnect = asyncio.ensure_future(self._wait_for_disconnect())
        try:
            await asyncio.wait([working, disconnect], return_when=asyncio.FIRST_COMPLETED)
        finally:
            finished = working.done()
            disconnect.cancel()
            working.cancel()
        if finished:
            working.result()  # raises what the work raised
        return finished

    async def result_of(self, work: Awaitable[T]) -> T:
        """Return what `work` returns. If the client hangs up first, cancel it and raise an error that says so."""
        working = asyncio.ensure_future(work)
        if not await self.run_until_disconnect(working):
            raise hung_up()
        return working.result()

    async def respond(self, response: Response) -> None:
        await response(self.scope, self.receive, self.send)

    async def start_events(self, headers: dict[str, str]) -> None:
        """Send the head of a stream of server-sent events."""
        encoded = [(name.encode(), value.encode()) for name, value in (SSE_HEADERS | headers).items()]
        await self.send({"type": "http.response.start", "status": 200, "headers": encoded})

    async def write(self, body: bytes, *, last: bool) -> None:
        await self.send({"type": "http.response.body", "body": body, "more_body": not last})

    async def _wait_for_disconnect(self) -> None:
        while True:
            message = await self.receive()
            if message["type"] == "http.disconnect":
                return


class DeferredResponse(Response):
    """A response that a function sends, so that the function's `with` blocks span all of it."""

    def __init__(self, respond: Callable[[Connection], Awaitable[None]]) -> None:
        super().__init__()
        self._respond = respond

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        await self._respond(Connection(scope, receive, send))
