"""A direct request, whatever its route: the client waits for its answer, and cancels it by hanging up."""

from collections.abc import Callable, Coroutine
from dataclasses import dataclass, replace
from typing import Any

from fastapi import Response

from api.errors import ApiError, hung_up
from api.http.json import Json
from api.http.responses import Connection, DeferredResponse, JsonResponse
from api.jobs.feed import Feed
from api.jobs.pacing import off_loop_if_large
from api.jobs.preparer import PreparedJob
from api.jobs.results import by_sequence
from api.jobs.services import Services
from api.jobs.streaming import send_stream
from api.protocols.base import Body
from api.telemetry.request_log import RequestLog
from common.queue.jobs import NewJob
from common.queue.messages import Event, Lane


def answer(body: Body, services: Services, request_log: RequestLog, *, stream: bool) -> Response:
    """Return the response that runs a request, and sends its reply whole or as a stream."""

    async def respond(connection: Connection) -> None:
        request = DirectRequest(body, services, request_log, connection)
        if stream:
            await request.stream()
        else:
            result = await request.result()
            await connection.respond(JsonResponse(result, headers=request_log.headers))

    return DeferredResponse(respond)


def answer_and_forget(body: Body, services: Services, request_log: RequestLog) -> Response:
    """As `answer` with no stream, and then erase the job. Its vectors are large, and nobody comes back for them."""

    async def respond(connection: Connection) -> None:
        try:
            result = await DirectRequest(body, services, request_log, connection).result()
            await connection.respond(JsonResponse(result, headers=request_log.headers))
        finally:
            if job_id := request_log.headers.get("x-job-id"):
                with services.outages.tolerated():
                    await services.queue.pool_of(job_id).erase(job_id)  # one that goes on at another API stays

    return DeferredResponse(respond)


@dataclass(frozen=True)
class DirectRequest:
    body: Body
    services: Services
    request_log: RequestLog
    connection: Connection

    async def stream(self) -> None:
        """Run the request, and stream its reply. Once that has begun, an error is sent as an event."""
        prepared = await self.connection.result_of(self._prepare())

        async def send(feed: Feed) -> None:
            await send_stream(self.connection, feed, prepared.reply_format, self.request_log.headers)

        await self._run(prepared.job, send)

    async def result(self) -> Json | list[Json]:
        """Run the request, and return its whole reply."""
        job, reply_format, _ = await self.connection.result_of(self._prepare())
        events: list[Event] = []

        async def collect(feed: Feed) -> None:
            async for update in feed.updates():
                events.extend(update)

        error = await self._run(job, collect)
        if error:
            raise error

        def format_reply() -> Json | list[Json]:
            return reply_format.result(job.id, by_sequence(events, len(job.requests)))

        return await off_loop_if_large(events, format_reply)

    async def _prepare(self) -> PreparedJob:
        tenant = self.request_log.tenant
        self.request_log.headers |= await self.services.limiter.count_request(tenant)
        async with self.services.admission.admitted(self.body, tenant) as give_up_place:
            prepared = await self.services.preparer.prepare(
                self.body, tenant, Lane.INTERACTIVE, direct=True, before_waiting=give_up_place
            )
        self.request_log.validated(prepared.job, prepared.num_characters, self.services.settings.compute_type)
        return prepared

    async def _run(self, job: NewJob, read: Callable[[Feed], Coroutine[Any, Any, None]]) -> ApiError | None:
        """Queue the job, and `read` its feed while the client stays. Return the error that ended it, if any."""
        queue = self.services.queue
        async with self.services.relay.follow_new(queue.pool_of(job.id), job) as feed:
            traced_job = replace(job, traceparent=self.request_log.traceparent)
            self.request_log.headers |= await self.services.limiter.enqueue(traced_job)
            self.request_log.headers["x-job-id"] = job.id
            await self.connection.run_until_disconnect(read(feed))

        num_generated = feed.num_tokens if job.has_output else 0
        self.request_log.relayed(num_generated, feed.first_event_at)
        error = feed.failure
        if not error and not feed.ended:
            error = hung_up()
            with self.services.outages.tolerated():
                await queue.cancel(job.id)
        if error:
            self.request_log.failed(error)
        else:
            await self._log_success(feed, num_generated)
        return error

    async def _log_success(self, feed: Feed, num_generated: int) -> None:
        state = None
        with self.services.outages.tolerated():
            state = await feed.pool.read_state(feed.job_id)
        self.request_log.succeeded(num_generated, feed.num_accepted_drafts, state)
