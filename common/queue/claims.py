"""The worker's side of the queue: claiming sequences, logging their tokens and giving them back.

A claim is a lease with a fencing token: once another worker has taken the sequence, Redis refuses this one's writes.
"""

import json
import secrets
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from functools import partial
from typing import Any
from weakref import WeakValueDictionary

from redis.asyncio import Redis

from common.adapters import AdapterFiles
from common.generation import Budget, GenerationRequest, Token
from common.queue.affinity import hints
from common.queue.keys import Key
from common.queue.logs import LogReader
from common.queue.messages import Generated, Lane, WorkerStatus, encode
from common.queue.requests import SharedValues, decode_request
from common.queue.scripts import by_name
from common.tenants import DEFAULT_NAME

GONE = -1  # step.lua's answer for a sequence that is no longer this worker's


@dataclass(eq=False)
class Claim:
    """A sequence that is this worker's for as long as Redis holds its fence."""

    job_id: str
    index: int
    fence: str
    lane: Lane
    request: GenerationRequest
    num_inherited: int  # the tokens that earlier workers logged. Its fence keeps those from logging any more
    trial_tokens: int  # if it is suspected of killing workers, it runs alone until it has given this many
    attempt: int
    queued_at: float
    traceparent: str
    shared: SharedValues | None = None  # kept, for the job's sequences that are claimed later
    inherited: list[int] = field(default_factory=list)  # read before it enters the engine
    generated: list[int] = field(default_factory=list)
    records: list[bytes] = field(default_factory=list)  # of `generated`, all kept: Redis may lose its last writes
    num_stored: int = 0  # of `records`
    ending: list[str] | str | None = None  # the hints that it leaves when it finishes, or why it failed
    num_cached: int = 0  # of its prompt's tokens, once it has finished
    tenant: str = DEFAULT_NAME
    leaves_hints: bool = True  # not in a partition that this worker seldom looks at

    @property
    def id(self) -> str:
        return f"{self.job_id}/{self.index}"

    @property
    def is_complete(self) -> bool:
        """Whether its inherited tokens and its images have been read."""
        return len(self.inherited) == self.num_inherited and not self.request.image_pieces

    @property
    def on_trial(self) -> bool:
        return len(self.generated) < self.trial_tokens

    @property
    def is_urgent(self) -> bool:
        """Whether Redis has yet to get its first token from this worker, or its end."""
        has_first_token = self.num_stored == 0 and len(self.records) > 0
        return has_first_token or self.ending is not None

    def add(self, token: Token) -> None:
        self.generated.append(token.id)
        self.records.append(encode(Generated(self.index, token)))
        if token.finish:
            request = self.request
            output = self.inherited + self.generated
            has_hints = self.leaves_hints and not request.pooling
            self.ending = hints(request.prompt, output, request.cache_salt) if has_hints else []
            self.num_cached = token.finish.cached_tokens

    def fail(self, why: str) -> None:
        self.ending = why


@dataclass(frozen=True)
class PoolSettings:
    """What all of a pool's live workers must share, since any of them may get any sequence."""

    identity: str
    dtype: str
    adapters: dict[str, str]  # each one's digest, by name
    flags: dict[str, str]  # the others that change an answer, with their values


class WorkerQueue(LogReader):
    def __init__(self, redis: Redis, pool_id: str, worker_id: str) -> None:
        super().__init__(redis, pool_id)
        self.worker_id = worker_id
        # By job id and time of creation, since an idempotency key may bring back an id.
        self._shared: WeakValueDictionary[tuple[str, str], SharedValues] = WeakValueDictionary()

    async def announce(
        self, status: WorkerStatus, settings: PoolSettings, adapter_files: Mapping[str, AdapterFiles]
    ) -> PoolSettings:
        """List this worker, and return the pool's settings. A worker with other settings is not listed."""
        announce = partial(
            self._run,
            "announce",
            worker_id=self.worker_id,
            status=encode(status),
            max_total_tokens=str(status.max_total_tokens),
            settings={
                "identity": settings.identity,
                "dtype": settings.dtype,
                "adapters": json.dumps(settings.adapters, sort_keys=True),
                "flags": json.dumps(settings.flags, sort_keys=True),
            },
        )
        reply = await announce(adapter_digests=[], adapter_files=[])
        if reply is None:  # the files are large, so they are sent only when Redis lacks them
            records = [encode(adapter_files[name]) for name in settings.adapters]
            reply = await announce(adapter_digests=list(settings.adapters.values()), adapter_files=records)
        pool = by_name(reply)
        return PoolSettings(
            identity=pool["identity"].decode(),
            dtype=pool["dtype"].decode(),
            adapters=json.loads(pool["adapters"]),
            flags=json.loads(pool["flags"]),
        )

    async def claim(self, interactive: Budget, background: Budget) -> tuple[list[Claim], set[Lane]]:
        """Claim as many sequences as the budgets allow. Return them, and the lanes in which more may be waiting."""
        fence = secrets.token_hex(8)  # not a counter, which could repeat after Redis loses its last writes
        budgets = {Lane.INTERACTIVE: interactive._asdict(), Lane.BACKGROUND: background._asdict()}
        shared = dict(self._shared)  # so that none is freed during the call
        has_shared = dict(shared.keys())
        reply = by_name(
            await self._run("claim", worker_id=self.worker_id, fence=fence, budgets=budgets, has_shared=has_shared)
        )
        claims = [self._decode_claim(by_name(sequence), fence) for sequence in reply["claims"]]
        return claims, {Lane(lane.decode()) for lane in reply["lanes_left"]}

    def _decode_claim(self, sequence: dict[str, Any], fence: str) -> Claim:
        job_id = sequence["job_id"].decode()
        key = job_id, sequence["created_ms"].decode()
        shared = self._shared.get(key)
        if sequence["shared"]:
            shared = self._shared[key] = SharedValues.decode(sequence["shared"])
        return Claim(
            job_id=job_id,
            index=sequence["index"],
            fence=fence,
            lane=Lane(sequence["lane"].decode()),
            request=decode_request(sequence["request"], shared),
            num_inherited=sequence["num_logged"],
            trial_tokens=sequence["trial_tokens"],
            attempt=sequence["attempt"],
            queued_at=int(sequence["created_ms"]) / 1000,
            traceparent=sequence["traceparent"].decode(),
            shared=shared,
            tenant=sequence["tenant"].decode(),
        )

    async def store(self, claims: Sequence[Claim], *, renew: bool = False) -> list[Claim]:
        """Log and publish the new tokens. Return the claims that are over: ended, cancelled or taken from us."""
        updates = []
        events = []
        for claim in claims:
            position = claim.num_inherited + claim.num_stored
            new_events = claim.records[claim.num_stored :]
            updates.append(
                (claim.job_id, str(claim.index), claim.fence, position, len(new_events), claim.num_cached, claim.ending)
            )
            events += new_events
        counts = await self._run("step", worker_id=self.worker_id, renew=renew, updates=updates, events=events)

        ended = []
        for claim, num_logged in zip(claims, counts, strict=True):
            if num_logged == GONE:
                ended.append(claim)
            else:
                claim.num_stored = num_logged - claim.num_inherited
        return ended

    async def release(self, claims: Sequence[Claim]) -> None:
        """Hand sequences back, for any worker to carry on with."""
        released = [{"job_id": claim.job_id, "index": claim.index, "fence": claim.fence} for claim in claims]
        await self._run("release", claims=released)

    async def add_metrics(self, sums: dict[str, float]) -> None:
        async with self.redis.pipeline(transaction=False) as pipeline:
            for key, amount in sums.items():
                pipeline.hincrbyfloat(self.key(Key.METRICS), key, amount)
            await pipeline.execute()

    async def has_overdue_work(self) -> bool:
        return bool(await self._run("overdue"))

    async def claiming_workers(self) -> set[str]:
        """Return the ids of the workers that are not draining."""
        listed = await self.redis.zrange(self.key(Key.WORKERS), 0, -1)
        draining = await self.redis.smembers(self.key(Key.DRAINING))
        return {id_.decode() for id_ in listed if id_ not in draining}

    async def mark_draining(self) -> None:
        await self.redis.sadd(self.key(Key.DRAINING), self.worker_id)

    async def reap(self) -> int:
        """Release the leases of workers whose connection has closed. Return how many others are connected."""
        return int(await self._run("reap", worker_id=self.worker_id))

    async def leave(self) -> None:
        """Take this worker off the pool's list."""
        await self._run("leave", worker_id=self.worker_id)
