"""Lists a pool's newest and running jobs, for the web page and `tokenmill status`."""

from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any, NamedTuple

from common.queue.keys import brief, digest, pool_of
from common.queue.keyspace import Keyspace
from common.queue.logs import decode_event
from common.queue.messages import Aborted, Status
from common.queue.scripts import by_name
from common.tenants import Tenant

SCANNED_CLAIMS = 512  # in each lane
LISTED_CLAIMS = 12  # from each lane, beside the newest jobs
LISTED_LINES = 3  # of each batch
LISTED_EVENTS = 16  # from the end of each job's log
SUMMARY_FIELDS = "status", "worker", "attempts", "created", "watched_until", "batch"


@dataclass(frozen=True)
class JobSummary:
    """A job, as a list shows it. A direct request's ids and text are None: only its caller may know them."""

    key: str  # tells it from other jobs, and does not give its id away
    id: str | None
    brief_id: str | None
    batch_id: str | None
    direct: bool
    status: Status
    worker: str | None
    attempts: int
    created_at: float
    generated_tokens: int
    text: str | None  # the end of its first sequence's


class Listing(NamedTuple):
    jobs: list[JobSummary]  # the newest, and some that are running
    lines: list[JobSummary]  # a few of each batch's that are running
    followed: list[JobSummary]


class RecentJobs(Keyspace):
    async def recent(self, tenant: Tenant, followed_ids: Iterable[str]) -> Listing:
        """List a tenant's jobs. Those of `followed_ids` that name none of them are left out."""
        reply = await self._run(
            "recent",
            owners=tenant.owners,
            followed_ids=[job_id for job_id in followed_ids if pool_of(job_id) == self.id],
            fields=SUMMARY_FIELDS,
            num_events=LISTED_EVENTS,
            num_scanned=SCANNED_CLAIMS,
            num_claimed=LISTED_CLAIMS,
            num_lines=LISTED_LINES,
        )
        lists = {name: [_summarize(by_name(job)) for job in jobs] for name, jobs in by_name(reply).items()}
        return Listing(**lists)


def _summarize(reply: dict[str, Any]) -> JobSummary:
    """Make a list's entry from a job's fields and the last events of its log."""
    job_id = reply["job_id"].decode()
    fields = dict(zip(SUMMARY_FIELDS, reply["values"], strict=True))
    direct = fields["watched_until"] is not None  # the field stays after the request has ended

    events = [decode_event(record) for record in reply["log_end"]]
    generated = [event for event in events if not isinstance(event, Aborted)]
    status = Status(fields["status"].decode())
    num_aborts = int(status in (Status.FAILED, Status.CANCELLED))
    first_sequence = [event.token for event in generated if event.sequence == 0]
    text = "".join(token.text for token in first_sequence if not token.special)
    return JobSummary(
        key=digest(job_id),
        id=None if direct else job_id,
        brief_id=None if direct else brief(job_id),
        batch_id=fields["batch"] and fields["batch"].decode(),
        direct=direct,
        status=status,
        worker=fields["worker"] and fields["worker"].decode(),
        attempts=int(fields["attempts"]),
        created_at=int(fields["created"]) / 1000,
        generated_tokens=reply["log_length"] - num_aborts,
        text=None if direct else text,
    )
