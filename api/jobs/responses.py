"""Stored responses: reading one as it is now, and the chain of items that leads to it."""

from collections.abc import AsyncIterator, Awaitable, Callable
from functools import partial
from typing import Any

import pydantic_core

from api.errors import ApiError, PreviousResponseNotFound, invalid, not_found
from api.http.body import max_bytes_with_images
from api.http.json import Json, check_structure, to_json
from api.http.payload import fits_without_base64
from api.jobs.pacing import off_loop_if_large
from api.jobs.queue import QueueClient
from api.jobs.results import by_sequence, reading_job
from api.jobs.threads import classify_request
from api.protocols.arguments import limit_arguments
from api.protocols.openai.responses.ids import job_id_of, job_id_of_item, response_id
from api.protocols.openai.responses.items import BaseItem, HostedCall, ItemReference, as_json, as_listed, decode_items
from api.protocols.openai.responses.reply import ResponsesReplyFormat
from api.protocols.openai.responses.request import ResponsesBody
from api.protocols.stored import decode_reply_format
from common.queue.chains import KeptInput, Link
from common.queue.jobs import StoredJob
from common.queue.keys import digest, pool_of
from common.queue.messages import Aborted, Status
from common.settings import ApiSettings
from common.tenants import Tenant

OffLoop = Callable[[Callable[[], Any]], Awaitable[Any]]


class StoredResponses:
    def __init__(self, settings: ApiSettings, queue: QueueClient, off_loop: OffLoop) -> None:
        self._settings = settings
        self._queue = queue
        self._off_loop = off_loop

    async def find(self, id_: str, tenant: Tenant) -> str:
        """Return the job of a stored response."""
        job_id = job_id_of(id_)
        if job_id is None or not await self._is_stored(job_id, tenant):
            raise not_found("response")
        return job_id

    async def _is_stored(self, job_id: str, tenant: Tenant) -> bool:
        """Say whether a job is a stored response that a tenant may read. It may then read the whole chain."""
        if not await self._queue.may_exist(pool_of(job_id)):
            return False
        pool = self._queue.pool_of(job_id)
        (state,) = await pool.read_states([job_id])
        return state is not None and state.tenant in tenant.owners and await pool.keeps_input(job_id)

    async def describe(self, job_id: str) -> Json:
        async with reading_job(self._queue.pool_of(job_id), job_id) as job:
            if job is None:
                raise not_found("response")
            return await off_loop_if_large(job.events, partial(_describe, job_id, job))

    async def input_items(self, job_id: str) -> list[Json]:
        """List all that a response's model was given, the oldest first, as far as that is still stored."""
        links = [link async for link in self._links(job_id, keep_s=None)]
        if not links:
            raise not_found("response")
        links[0] = links[0]._replace(output=None)
        items: list[Json] = await self._off_loop(partial(_listed_items, links))
        return items

    async def resolve(self, body: ResponsesBody, tenant: Tenant, *, renews_chain: bool) -> ResponsesBody:
        """Fetch the chain that a request goes on from, and the items that it refers to.

        With `renews_chain`, the chain's time to live starts again, as it must for a request that becomes its next link.
        """
        history = []
        if body.previous_response_id:
            keep_s = self._settings.job_ttl if renews_chain else None
            history = await self._history(body.previous_response_id, tenant, keep_s)
        referred = await self._referred([item.id for item in body.input if isinstance(item, ItemReference)], tenant)
        items = []
        for item in body.input:
            if isinstance(item, ItemReference):
                if item.id not in referred:
                    raise invalid(f"`input` refers to {item.id[:80]!r} twice, or no stored response has that item", 404)
                items.append(referred.pop(item.id))
            elif not isinstance(item, HostedCall):
                items.append(item)
        return body.resolved(history, items)

    async def kept_input(self, body: ResponsesBody) -> KeptInput:
        data = await self._off_loop(lambda: to_json(list(map(as_json, body.input))))
        return KeptInput(data, job_id_of(body.previous_response_id or ""))

    async def _history(self, previous_id: str, tenant: Tenant, keep_s: int | None) -> list[BaseItem]:
        job_id = job_id_of(previous_id)
        links = []
        if job_id and await self._is_stored(job_id, tenant):
            links = [link async for link in self._links(job_id, keep_s)]
        if not links:
            raise PreviousResponseNotFound("names no stored response: it may have expired")
        if missing_id := links[-1].previous_id:
            raise PreviousResponseNotFound(f"goes on from {response_id(missing_id)}, which has expired or was deleted")
        lists: list[bytes] = []
        for link in reversed(links):
            lists += link.input, link.output or await self._save_output(link.job_id, "`previous_response_id`")
        return await self._decoded(lists, "`previous_response_id`")

    async def _links(self, job_id: str | None, keep_s: int | None) -> AsyncIterator[Link]:
        """Yield a chain's links from its end, until its start or one that is gone."""
        bytes_left = max_bytes_with_images(self._settings)
        while job_id and (links := await self._queue.pool_of(job_id).read_links(job_id, keep_s)):
            for link in links:
                bytes_left -= len(link.input) + len(link.output or b"")
                if bytes_left < 0:
                    raise _too_much("`previous_response_id`")
                yield link
            job_id = links[-1].previous_id

    async def _save_output(self, job_id: str, field: str) -> bytes:
        response = await self.describe(job_id)
        if response["status"] in ("queued", "in_progress"):
            raise invalid(f"{field} names a response that has not ended yet")
        output: bytes = await self._off_loop(partial(_kept_output, response))
        await self._queue.pool_of(job_id).save_output(job_id, output)
        return output

    async def _referred(self, item_ids: list[str], tenant: Tenant) -> dict[str | None, BaseItem]:
        """Read the output items of the responses that have these ids among theirs."""
        outputs = []
        bytes_left = self._settings.payload_limit
        for job_id in filter(None, set(map(job_id_of_item, item_ids))):
            if await self._is_stored(job_id, tenant):
                pool = self._queue.pool_of(job_id)
                outputs.append(await pool.read_output(job_id) or await self._save_output(job_id, "`input`"))
                bytes_left -= len(outputs[-1])
            if bytes_left < 0:
                raise _too_much("`input`")
        return {item.id: item for item in await self._decoded(outputs, "`input`")}

    async def _decoded(self, lists: list[bytes], field: str) -> list[BaseItem]:
        """Decode the stored items that `field` leads to. They cost as much as a body's, so they have its limits."""
        if not lists:
            return []
        data = b"".join(lists)
        classify_request(data, at_least=True)  # a short request may stand for a long one

        def decode() -> list[BaseItem]:
            if not fits_without_base64(data, self._settings.payload_limit):
                raise _too_much(field)
            try:
                check_structure(lists)
                items = _parse_all(lists)
                limit_arguments(item.get("arguments") for item in items)
            except ValueError as error:
                raise invalid(f"{field} leads to a history that {error}", 413) from error
            return decode_items(items)

        decoded: list[BaseItem] = await self._off_loop(decode)
        return decoded


def _too_much(field: str) -> ApiError:
    return invalid(f"{field} leads to more than a body may have (--payload-limit)", 413)


def _describe(job_id: str, job: StoredJob) -> Json:
    reply_format = decode_reply_format(job.reply_format)
    assert isinstance(reply_format, ResponsesReplyFormat)
    (tokens,) = by_sequence(job.events, job.num_sequences)
    last = job.events[-1] if job.events else None
    error = ApiError(last.error_type, last.message) if isinstance(last, Aborted) else None
    stream = reply_format.folded(job_id, tokens, error)
    if job.status is Status.RUNNING:  # perhaps with no token yet
        stream.status = "in_progress"
    return stream.response()


def _kept_output(response: Json) -> bytes:
    """Write a response's output as input items, which have no logprobs."""
    items = decode_items(pydantic_core.from_json(to_json(response["output"])))
    return to_json(list(map(as_json, items)))


def _parse_all(lists: list[bytes]) -> list[Json]:
    return [item for items in lists for item in pydantic_core.from_json(items)]


def _listed_items(links: list[Link]) -> list[Json]:
    """Word a chain's items, each with an id of its own, since a page starts after an id."""
    by_id: dict[str, Json] = {}
    for link in reversed(links):
        for place, item in enumerate(_parse_all([link.input, link.output or b"[]"])):
            id_ = item.get("id")
            if not id_ or id_ in by_id:
                id_ = "item_" + digest(f"{link.job_id} {place}")
            by_id[id_] = as_listed(item) | {"id": id_}
    return list(by_id.values())
