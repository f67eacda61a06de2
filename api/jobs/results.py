"""A job as its owner sees it."""

import asyncio
from collections.abc import AsyncIterator, Iterable
from contextlib import asynccontextmanager, nullcontext
from datetime import UTC, datetime
from functools import partial

from api.errors import ApiError
from api.http.json import Json
from api.jobs.pacing import off_loop_if_large
from api.protocols.stored import decode_reply_format
from common.generation import Token
from common.queue.jobs import JobQueue, JobState, StoredJob, Unserved
from common.queue.messages import Aborted, Event, Status

LARGE_JOB_BYTES = 256 << 10
_LARGE_JOB_LOCK = asyncio.Lock()  # a log takes ten times its size once it is decoded


@asynccontextmanager
async def reading_job(pool: JobQueue, job_id: str, state: JobState | None = None) -> AsyncIterator[StoredJob | None]:
    """Read a job with its log, as it is now or as it was in `state`. Only one large job is held at a time."""
    state = state or await pool.read_state(job_id)
    async with _LARGE_JOB_LOCK if state and state.num_bytes > LARGE_JOB_BYTES else nullcontext():
        yield await pool.read(job_id, state) if state else None


async def describe_job(pool: JobQueue, job_id: str, state: JobState | None = None) -> Json | None:
    """Describe a job as it is now, or as it was in `state`. Return None if it is gone."""
    async with reading_job(pool, job_id, state) as job:
        return await off_loop_if_large(job.events, partial(_describe, job_id, job)) if job else None


def _describe(job_id: str, job: StoredJob) -> Json:
    reply_format = decode_reply_format(job.reply_format)
    sequences = by_sequence(job.events, job.num_sequences)
    last = job.events[-1] if job.events else None
    return {
        "id": job_id,
        "status": job.status,
        "priority": job.lane,
        "text": reply_format.text(sequences[0]),
        "generated_tokens": sum(map(len, sequences)) if reply_format.has_output else 0,
        "attempts": job.attempts,
        "worker": job.worker,
        "created_at": job.created_at,
        "started_at": job.started_at,
        "ended_at": job.ended_at,
        "result": reply_format.result(job_id, sequences) if job.status is Status.COMPLETED else None,
        "error": ApiError(last.error_type, last.message).body if isinstance(last, Aborted) else None,
        "notice": _notice(job.unserved) if job.unserved else None,
    }


def _notice(unserved: Unserved) -> str:
    model = unserved.model_id or "the job's model"
    deadline = datetime.fromtimestamp(unserved.fails_at, UTC)
    return f"No worker serves {model}. Unless one starts, the job fails at {deadline:%Y-%m-%d %H:%M:%S} UTC"


def by_sequence(events: Iterable[Event], num_sequences: int) -> list[list[Token]]:
    sequences: list[list[Token]] = [[] for _ in range(num_sequences)]
    for event in events:
        if not isinstance(event, Aborted):
            sequences[event.sequence].append(event.token)
    return sequences
