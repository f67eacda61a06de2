"""The API's side of the queue: adding jobs, reading them and cancelling them."""

from collections.abc import Iterable
from dataclasses import dataclass

from common.generation import Request
from common.queue.keys import Key
from common.queue.messages import Aborted, Event, Lane, Status, decode_event, encode
from common.queue.pool import Pool


class QueueFull(Exception):
    pass


@dataclass(frozen=True)
class Job:
    id: str
    requests: list[Request]  # one for each sequence
    dialect: bytes  # all that an API needs to make a reply from the log
    lane: Lane
    ttl_s: int  # counted from its end
    watched: bool  # a direct request, which lives only while some API follows it


@dataclass(frozen=True)
class JobState:
    status: Status
    dialect: bytes
    lane: Lane
    num_sequences: int
    attempts: int
    worker: str | None
    created_at: float
    started_at: float | None
    ended_at: float | None
    events: list[Event]


class Jobs(Pool):
    async def enqueue(self, job: Job, limit: int) -> None:
        """`limit` bounds the sequences in the job's lane: for each live worker, if it is the interactive one."""
        sequences = (part for request in job.requests for part in (len(request.prompt), encode(request)))
        if not await self._run(
            "enqueue", job.id, job.lane, job.dialect, job.ttl_s, int(job.watched), limit, *sequences
        ):
            raise QueueFull

    async def read(self, job_id: str, first_event: int = 0) -> JobState | None:
        """The job and its log from `first_event` on, as of one moment. None if there is no such job."""
        fields = "status", "dialect", "lane", "size", "attempts", "worker", "created", "started", "ended"
        async with self.redis.pipeline() as transaction:
            transaction.hmget(self.key(Key.JOB, job_id), list(fields))
            transaction.lrange(self.key(Key.LOG, job_id), first_event, -1)
            (status, dialect, lane, size, attempts, worker, *times), log = await transaction.execute()
        if status is None:
            return None
        created, started, ended = (int(ms) / 1000 if ms else None for ms in times)
        return JobState(
            status=Status(status.decode()),
            dialect=dialect,
            lane=Lane(lane.decode()),
            num_sequences=int(size),
            attempts=int(attempts),
            worker=worker.decode() if worker else None,
            created_at=created or 0.0,
            started_at=started,
            ended_at=ended,
            events=[decode_event(record) for record in log],
        )

    async def abort(self, job_id: str, status: Status, why: Aborted) -> None:
        """End a job, unless it has ended. Its workers learn of it at their next step."""
        await self._run("abort", job_id, status, encode(why))

    async def watch(self, job_ids: Iterable[str]) -> None:
        """Say that someone still waits for these jobs."""
        await self._run("watch", *job_ids)
