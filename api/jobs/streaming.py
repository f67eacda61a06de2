"""Sends a job's events to a client as server-sent events, in the words of its protocol."""

from collections.abc import Iterable, Iterator
from functools import partial

from fastapi import Response

from api.errors import ApiError, not_found
from api.http.responses import HEARTBEAT, Connection, DeferredResponse, Payload, sse_event
from api.jobs.feed import Feed
from api.jobs.pacing import off_loop, off_loop_if_large
from api.jobs.queue import QueueClient
from api.jobs.relay import Relay
from api.protocols.base import ReplyFormat, Stream
from api.protocols.stored import decode_reply_format
from common.queue.messages import Aborted, Event
from common.tenants import Tenant


async def stream_stored_job(
    job_id: str, tenant: Tenant, queue: QueueClient, relay: Relay, last_event_id: int = 0
) -> Response:
    """Return the response that streams a job which is in Redis. Hanging up does not cancel it."""
    state = await queue.read_state(job_id, tenant)
    pool = queue.pool_of(job_id)
    stored_format = await pool.read_reply_format(job_id)
    if stored_format is None:
        raise not_found("job")
    reply_format = decode_reply_format(stored_format)

    async def respond(connection: Connection) -> None:
        async with relay.follow(pool, job_id, state) as feed:
            sending = send_stream(connection, feed, reply_format, {"x-job-id": job_id}, last_event_id)
            await connection.run_until_disconnect(sending)

    return DeferredResponse(respond)


async def send_stream(
    connection: Connection, feed: Feed, reply_format: ReplyFormat, headers: dict[str, str], last_event_id: int = 0
) -> None:
    """Stream a job to its end. Events are numbered from 1, and those up to `last_event_id` are left out."""
    await connection.start_events(headers)
    stream = reply_format.stream(feed.job_id)
    event_id = 0

    def encode(payloads: Iterable[Payload]) -> bytes:
        nonlocal event_id
        chunks = []
        for payload in payloads:
            event_id += 1
            if event_id > last_event_id:
                chunks.append(sse_event(payload, event_id))
        return b"".join(chunks)

    async def word(events: list[Event]) -> bytes:
        work = partial(encode, _payloads(stream, events))
        return await off_loop(work) if stream.is_slow else await off_loop_if_large(events, work)

    if first_events := encode(stream.start()):
        await connection.write(first_events, last=False)
    try:
        async for events in feed.updates():
            body = await word(events) if events else HEARTBEAT
            await connection.write(body, last=feed.ended)
    except ApiError as error:  # not an event of the job, so it has no number
        chunks = [sse_event(payload) for payload in stream.interrupt(error)]
        await connection.write(b"".join(chunks), last=True)


def _payloads(stream: Stream, events: list[Event]) -> Iterator[Payload]:
    for event in events:
        if isinstance(event, Aborted):
            yield from stream.fail(ApiError(event.error_type, event.message))
        else:
            yield from stream.push(event.sequence, event.token)
