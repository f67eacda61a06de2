"""Sends a job's answer, whole or as server-sent events."""

import asyncio
from collections.abc import Awaitable, Callable, Coroutine, Iterable
from dataclasses import dataclass
from typing import Any

import msgspec
from fastapi import Response
from starlette.types import Receive, Scope, Send

from api.dialects.base import Dialect, Payload
from api.errors import ApiError
from api.feed import Feed
from common.generation import Token
from common.queue.messages import Aborted, Event

SSE_HEADERS = {"content-type": "text/event-stream", "cache-control": "no-cache", "x-accel-buffering": "no"}
HEARTBEAT = b":\n\n"

_to_json = msgspec.json.Encoder().encode


class JsonResponse(Response):
    """Always strict JSON: an infinite logprob becomes null."""

    media_type = "application/json"

    def render(self, content: Any) -> bytes:
        return _to_json(content)


def error_response(error: ApiError, headers: dict[str, str] | None = None) -> Response:
    return JsonResponse(error.body, error.status, error.headers | (headers or {}))


def error_event_response(error: ApiError) -> Response:
    """TGI's native streams answer 200 even to a request that they refuse."""
    return Response(b"data: %b\n\n" % _to_json(error.body), headers=SSE_HEADERS)


def by_sequence(events: Iterable[Event], num_sequences: int) -> list[list[Token]]:
    sequences: list[list[Token]] = [[] for _ in range(num_sequences)]
    for event in events:
        if not isinstance(event, Aborted):
            sequences[event.sequence].append(event.token)
    return sequences


@dataclass(frozen=True)
class Client:
    """The other end of an HTTP request whose body has been read."""

    scope: Scope
    receive: Receive
    send: Send

    async def attend(self, work: Coroutine[Any, Any, None]) -> None:
        """Do the work, or as much of it as the client stays for."""
        working, leaving = asyncio.ensure_future(work), asyncio.ensure_future(self._leaving())
        try:
            await asyncio.wait([working, leaving], return_when=asyncio.FIRST_COMPLETED)
        finally:
            leaving.cancel()
            finished = not working.cancel()
        if finished:
            working.result()

    async def respond(self, response: Response) -> None:
        await response(self.scope, self.receive, self.send)

    async def send_result(self, feed: Feed, dialect: Dialect, num_sequences: int) -> None:
        events = [event async for batch in feed.batches() for event in batch]
        headers = {"x-job-id": feed.job_id}
        if isinstance(last := events[-1], Aborted):
            await self.respond(error_response(ApiError(last.error_type, last.message), headers))
        else:
            result = dialect.result(feed.job_id, by_sequence(events, num_sequences))
            await self.respond(JsonResponse(result, headers=headers))

    async def send_stream(self, feed: Feed, dialect: Dialect, last_event_id: int = 0) -> None:
        """Events are numbered from 1, and those up to `last_event_id` are left out."""
        headers = [(name.encode(), value.encode()) for name, value in (SSE_HEADERS | {"x-job-id": feed.job_id}).items()]
        await self.send({"type": "http.response.start", "status": 200, "headers": headers})
        stream, number = dialect.stream(feed.job_id), 0
        async for batch in feed.batches():
            frames = []
            for event in batch:
                if isinstance(event, Aborted):
                    payloads = stream.fail(ApiError(event.error_type, event.message))
                else:
                    payloads = stream.push(event.sequence, event.token)
                for payload in payloads:
                    number += 1
                    if number > last_event_id:
                        frames.append(_frame(number, payload))
            body = b"".join(frames) if batch else HEARTBEAT
            await self.send({"type": "http.response.body", "body": body, "more_body": not feed.ended})

    async def _leaving(self) -> None:
        while (await self.receive())["type"] != "http.disconnect":
            pass


class Exchange(Response):
    """A response that is carried out by a function, so that the function's `with` blocks span all of it."""

    def __init__(self, carry_out: Callable[[Client], Awaitable[None]]) -> None:
        super().__init__()
        self._carry_out = carry_out

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        await self._carry_out(Client(scope, receive, send))


def _frame(number: int, payload: Payload) -> bytes:
    return b"id: %d\ndata: %b\n\n" % (number, payload.encode() if isinstance(payload, str) else _to_json(payload))
