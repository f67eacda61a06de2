"""The worker's side of the queue: claiming sequences, logging their tokens and giving them back."""

import secrets
from collections.abc import Sequence
from dataclasses import dataclass, field

from redis.asyncio import Redis

from common.generation import Request, Room, Token
from common.queue.messages import (
    Aborted,
    Generated,
    Lane,
    PoolRecord,
    WorkerStatus,
    decode_event,
    decode_request,
    encode,
)
from common.queue.pool import Pool

GONE = -1


@dataclass(eq=False)
class Claim:
    """A sequence that is this worker's for as long as Redis holds its fence."""

    job_id: str
    index: int
    fence: str
    lane: Lane
    request: Request
    inherited: list[int]  # the tokens that earlier workers logged
    records: list[bytes] = field(default_factory=list)  # ours, all kept: Redis may lose its last writes
    num_stored: int = 0  # of `records`
    ending: bytes = b""  # once it has ended: "finished", or the event that fails the job

    @property
    def id(self) -> str:
        return f"{self.job_id}/{self.index}"

    def add(self, token: Token) -> None:
        self.records.append(encode(Generated(self.index, token)))
        if token.finish:
            self.ending = b"finished"

    def fail(self, why: Aborted) -> None:
        self.ending = encode(why)


class Claims(Pool):
    def __init__(self, redis: Redis, pool_id: str, worker_id: str) -> None:
        super().__init__(redis, pool_id)
        self.worker_id = worker_id

    async def announce(self, status: WorkerStatus, record: PoolRecord) -> None:
        await self._run("announce", self.worker_id, encode(status), encode(record))

    async def claim(self, interactive: Room, background: Room, *, settled: bool) -> tuple[list[Claim], bool]:
        """As much as there is room for, and whether more may be waiting.

        Just after an outage everyone's leases and watches look lapsed, so only a `settled` caller acts on them.
        """
        fence = secrets.token_hex(8)  # not a counter, which could repeat after Redis loses its last writes
        claimed, more = await self._run("claim", self.worker_id, fence, int(settled), *interactive, *background)
        claims = [
            Claim(job_id.decode(), index, fence, Lane(lane.decode()), decode_request(request), _tokens(log, index))
            for job_id, index, lane, request, log in claimed
        ]
        return claims, bool(more)

    async def store(self, claims: Sequence[Claim], *, renew: bool = False, settled: bool = False) -> list[Claim]:
        """Log and publish what is new. Returns the claims that are over: ended, cancelled or taken from us."""
        arguments: list[bytes | str | int] = [self.worker_id, int(renew), int(settled)]
        for claim in claims:
            news = claim.records[claim.num_stored :]
            position = len(claim.inherited) + claim.num_stored
            arguments += claim.job_id, claim.index, claim.fence, claim.ending, position, len(news), *news
        over = []
        for claim, num_logged in zip(claims, await self._run("step", *arguments), strict=True):
            if num_logged == GONE:
                over.append(claim)
            else:
                claim.num_stored = num_logged - len(claim.inherited)
        return over

    async def release(self, claims: Sequence[Claim]) -> None:
        """Hand sequences back, for any worker to carry on with."""
        await self._run("release", *(part for claim in claims for part in (claim.job_id, claim.index, claim.fence)))

    async def leave(self) -> None:
        await self._run("leave", self.worker_id)


def _tokens(log: list[bytes], index: int) -> list[int]:
    events = map(decode_event, log)
    return [event.token.id for event in events if isinstance(event, Generated) and event.sequence == index]
