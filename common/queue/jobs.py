"""The API's side of a pool's queue: adding jobs, reading them and ending them."""

from collections.abc import AsyncIterable, Iterable, Sequence
from contextlib import AsyncExitStack
from dataclasses import dataclass, replace
from functools import partial
from typing import Any, NamedTuple

from common.generation import GenerationRequest
from common.queue.affinity import prefix_hashes
from common.queue.chains import ChainReader, KeptInput, pieces_of
from common.queue.images import MAX_INLINE_BYTES, JobImages
from common.queue.keys import Key
from common.queue.keyspace import BYTES_PER_CALL
from common.queue.logs import LogReader
from common.queue.messages import Aborted, Event, Lane, Status, WorkerStatus, decode_worker_status, encode
from common.queue.refusals import raise_if_refused
from common.queue.requests import encode_requests
from common.queue.scripts import by_name
from common.tenants import DEFAULT_NAME, SOLE_TENANT, Tenant

# Until its log outgrows that, a job's output counts as this many bytes a token, for no more than this many tokens.
EVENT_BYTES = 48
RESERVED_TOKENS = 1024

TIME_FIELDS = "created", "started", "ended", "watched_until"
STATE_FIELDS = "status", "worker", "attempts", "lane", "size", "webhook", "bytes", "tenant", "model", *TIME_FIELDS


class Limits(NamedTuple):
    sequences: int  # in the job's lane; for each live worker, if that is the interactive one
    bytes: int  # of all jobs, finished ones included
    tenant_sequences: int | None = None  # what other partitions leave of the tenant's own limits
    tenant_bytes: int | None = None


class Backlog(NamedTuple):
    depth: int  # sequences that are queued or running
    unclaimed: int
    age_s: float  # of the oldest unclaimed one


@dataclass(frozen=True)
class NewJob:
    id: str
    requests: list[GenerationRequest]  # one for each sequence
    reply_format: bytes  # all that an API needs to make a reply from the log
    lane: Lane
    ttl_s: int  # counted from its end
    watched: bool = False  # a direct request, which lives only while some API follows it
    webhook_url: str | None = None
    traceparent: str = ""
    batch_id: str | None = None  # the batch job that it is a line of
    kept_input: KeptInput | None = None  # for later jobs to go on from. With it, even a direct request is kept
    tenant: Tenant = SOLE_TENANT
    model: str = ""  # the name under which its usage is counted
    model_id: str = ""  # as metrics name it
    has_output: bool = True  # or else its tokens only carry vectors or scores

    @property
    def num_prompt_tokens(self) -> int:
        """A prompt counts once, however many choices it has."""
        prompts = {id(request.prompt): request.prompt for request in self.requests}
        return sum(map(len, prompts.values()))


class Unserved(NamedTuple):
    """Why an unfinished job is not getting on: its pool has no worker."""

    model_id: str | None
    fails_at: float  # unless one starts


@dataclass(frozen=True)
class JobState:
    status: Status
    lane: Lane
    num_sequences: int
    attempts: int
    worker: str | None
    webhook_url: str | None
    watched: bool
    created_at: float
    started_at: float | None
    ended_at: float | None
    log_length: int
    num_bytes: int  # of its log and its reply format
    unserved: Unserved | None
    tenant: str
    model: str | None


@dataclass(frozen=True)
class StoredJob(JobState):
    """A job with all that its reply is made from."""

    reply_format: bytes
    events: list[Event]


class _Staged(NamedTuple):
    """What is too large for one call, and has been written beforehand."""

    images_id: str | None = None
    image_bytes: int = 0
    input_id: str | None = None


class JobQueue(LogReader, ChainReader):
    async def enqueue(self, job: NewJob, limits: Limits) -> None:
        """Add a job, unless it is already there. Raise QueueFull if it would exceed a limit."""
        images = JobImages(job.requests)
        kept = job.kept_input.data if job.kept_input else b""
        async with AsyncExitStack() as stack:

            async def stage(pieces: AsyncIterable[bytes]) -> str:
                staged_id = await self._stage(pieces, new_work=True)
                stack.push_async_callback(self._discard_staged, staged_id)  # it is still there unless the job is added
                return staged_id

            staged = _Staged()
            if images.num_bytes > MAX_INLINE_BYTES:
                staged = _Staged(await stage(images.pieces()), images.num_bytes)
                job = replace(job, requests=[images.refer_to_pieces(request) for request in job.requests])
            if len(kept) > BYTES_PER_CALL:
                staged = staged._replace(input_id=await stage(pieces_of(kept)))
            await self._add(job, limits, staged)

    async def _add(self, job: NewJob, limits: Limits, staged: _Staged) -> None:
        kept, previous_id = job.kept_input or (b"", None)
        encoded = encode_requests(job.requests)
        try_to_add = partial(
            self._run,
            "enqueue",
            job_id=job.id,
            lane=job.lane,
            reply_format=job.reply_format,
            ttl_s=str(job.ttl_s),
            webhook_url=job.webhook_url or "",
            traceparent=job.traceparent,
            batch_id=job.batch_id,
            is_direct=job.watched,
            tenant=job.tenant.name,
            weight=None if job.tenant.is_alone else job.tenant.weight,
            model=job.model,
            has_output=job.has_output,
            scores_prompt=any(request.score_prompt or request.pooling for request in job.requests),
            request_bytes=encoded.num_bytes + staged.image_bytes,
            output_bytes=sum(map(_estimate_output_bytes, job.requests)),
            max_sequences=float(limits.sequences),
            max_bytes=float(limits.bytes),
            tenant_byte_limit=job.tenant.max_stored_bytes,
            max_tenant_sequences=limits.tenant_sequences,
            max_tenant_bytes=limits.tenant_bytes,
            sequences=_describe_sequences(job.requests),
            requests=encoded.records,
            shared=encoded.shared,
            staged_id=staged.images_id,
            input=b"" if staged.input_id else kept,
            input_bytes=len(kept),
            staged_input_id=staged.input_id,
            previous_id=previous_id,
            new_work=True,
        )
        outcome = await try_to_add()
        while outcome == b"again":
            outcome = await try_to_add()
        raise_if_refused(outcome)

    async def read_state(self, job_id: str) -> JobState | None:
        """Read a job without its log. Return None if there is no such job."""
        reply = by_name(await self._run("read", job_id=job_id, fields=STATE_FIELDS))
        unserved = None
        if "fails_at_ms" in reply:
            unserved = Unserved(_text(reply["model_id"]), reply["fails_at_ms"] / 1000)
        return _decode_state(reply["values"], reply["log_length"], unserved)

    async def read_states(self, job_ids: Sequence[str]) -> list[JobState | None]:
        """Read many jobs at once, without looking at their logs or at the pool's workers."""
        async with self.redis.pipeline(transaction=False) as pipeline:
            for job_id in job_ids:
                pipeline.hmget(self.key(Key.JOB, job_id), STATE_FIELDS)
            rows = await pipeline.execute()
        return [_decode_state(values, log_length=0, unserved=None) for values in rows]

    async def read_reply_format(self, job_id: str) -> bytes | None:
        reply_format: bytes | None = await self.redis.hget(self.key(Key.JOB, job_id), "dialect")
        return reply_format

    async def read(self, job_id: str, state: JobState | None = None) -> StoredJob | None:
        """Read a job and its whole log, as of one moment: now, or that of `state`. Return None if the job is gone."""
        state = state or await self.read_state(job_id)
        while state:
            reply_format = await self.read_reply_format(job_id)
            events = []
            if state.log_length > 0:
                events = await self.read_events(job_id)
            if reply_format is not None and len(events) >= state.log_length:
                return StoredJob(**vars(state), reply_format=reply_format, events=events[: state.log_length])
            state = await self.read_state(job_id)  # it was erased meanwhile, or Redis has lost the end of its log
        return None

    async def statuses(self, job_ids: Sequence[str]) -> list[Status | None]:
        """Return each job's status, or None for one that is not there."""
        async with self.redis.pipeline(transaction=False) as pipeline:
            for job_id in job_ids:
                pipeline.hget(self.key(Key.JOB, job_id), "status")
            stored = await pipeline.execute()
        return [Status(status.decode()) if status else None for status in stored]

    async def abort(self, job_id: str, status: Status, why: Aborted) -> None:
        """End a job, unless it has ended. Its workers learn of it at their next step."""
        await self._run("abort", job_id=job_id, status=status, last_event=encode(why))

    async def erase(self, *job_ids: str) -> None:
        """Delete those of these jobs that have ended."""
        await self._run("erase", job_ids=job_ids)

    async def watch(self, job_ids: Iterable[str]) -> None:
        """Say that someone still waits for these jobs."""
        await self._run("watch", job_ids=list(job_ids))

    async def backlog(self) -> dict[Lane, Backlog]:
        replies = by_name(await self._run("backlog"))
        backlogs = {}
        for lane in Lane:
            reply = by_name(replies[lane])
            backlogs[lane] = Backlog(reply["depth"], reply["unclaimed"], age_s=reply["age_ms"] / 1000)
        return backlogs

    async def route(self, prefix_hashes: Sequence[str], proposed: int) -> int:
        """Return the number of the partition that a prompt's last turn went to, or else the proposed one."""
        return int(await self._run("route", prefix_hashes=prefix_hashes, partition=proposed))

    async def workers(self) -> list[WorkerStatus]:
        statuses = map(decode_worker_status, await self._run("workers"))
        return sorted(statuses, key=lambda worker: worker.id)


async def total_backlog(partitions: Sequence[JobQueue]) -> dict[Lane, Backlog]:
    """Measure a pool's lanes over all its partitions."""
    measured = [await partition.backlog() for partition in partitions]
    totals = {}
    for lane in Lane:
        depths, unclaimed, ages_s = zip(*(lanes[lane] for lanes in measured), strict=True)
        totals[lane] = Backlog(sum(depths), sum(unclaimed), max(ages_s))
    return totals


def _decode_state(values: Sequence[Any], log_length: int, unserved: Unserved | None) -> JobState | None:
    fields = dict(zip(STATE_FIELDS, values, strict=True))
    if fields["status"] is None:
        return None
    return JobState(
        status=Status(fields["status"].decode()),
        lane=Lane(fields["lane"].decode()),
        num_sequences=int(fields["size"]),
        attempts=int(fields["attempts"]),
        worker=_text(fields["worker"]),
        webhook_url=_text(fields["webhook"]),
        watched=fields["watched_until"] is not None,
        created_at=_seconds(fields["created"]) or 0.0,
        started_at=_seconds(fields["started"]),
        ended_at=_seconds(fields["ended"]),
        log_length=log_length,
        num_bytes=int(fields["bytes"]),
        unserved=unserved,
        tenant=_text(fields["tenant"]) or DEFAULT_NAME,
        model=_text(fields["model"]),
    )


def _describe_sequences(requests: list[GenerationRequest]) -> list[dict[str, object]]:
    """Give enqueue.lua each prompt's length and hashes. A hint is used once, so a prompt's later choices need none."""
    sequences: list[dict[str, object]] = []
    last_prompt = None
    for request in requests:
        repeats = request.prompt is last_prompt
        hashes = [] if repeats or request.pooling else prefix_hashes(request.prompt, request.cache_salt)
        sequences.append({"prompt_length": len(request.prompt), "prefix_hashes": hashes, "repeats_prompt": repeats})
        last_prompt = request.prompt
    return sequences


def _estimate_output_bytes(request: GenerationRequest) -> int:
    num_tokens = min(request.max_new_tokens, RESERVED_TOKENS)
    if request.score_prompt:
        num_tokens += len(request.prompt)
    return num_tokens * EVENT_BYTES * (1 + request.num_alternatives) + request.pooled_bytes


def _text(stored: bytes | None) -> str | None:
    return None if stored is None else stored.decode()


def _seconds(stored_ms: bytes | None) -> float | None:
    return int(stored_ms) / 1000 if stored_ms else None
