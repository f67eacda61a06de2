"""Keeps Redis up to date with the sequences that this worker holds, while the engine runs on.

Most of Redis's work is per sequence written, not per token, so steps in quick succession share a write.
"""

import asyncio
import math
import time
from collections.abc import Callable, Iterable
from typing import NoReturn

from common.queue.claims import Claim, WorkerQueue
from common.redis.connection import Outages
from worker.engine.engine import Outcome
from worker.engine.failures import Failure

COALESCE_BELOW_S = 0.010  # a step that comes sooner than this after the last one is held back
MAX_HOLD_S = 0.030  # long enough for four such steps to share a write


class Publisher:
    def __init__(self, queue: WorkerQueue, outages: Outages, on_ended: Callable[[Claim], None]) -> None:
        """`on_ended` hears of each claim that has ended, was cancelled or was taken from us."""
        self.claims: dict[str, Claim] = {}
        self._queue = queue
        self._outages = outages
        self._on_ended = on_ended
        self._wake = asyncio.Event()
        self._storing = asyncio.Lock()
        self._last_step_at = -math.inf
        self._hold: asyncio.TimerHandle | None = None  # runs from the oldest step that is held back
        self._is_due = False  # the next write is for all claims, not only the urgent ones

    def record(self, outcomes: Iterable[Outcome]) -> None:
        """Take a step's outcomes, for `run` to store. A sequence's first token and its end are never held back."""
        for id_, outcome in outcomes:
            claim = self.claims.get(id_)
            if not claim:  # it was cancelled or taken from us during the step
                continue
            if isinstance(outcome, Failure):
                claim.fail(outcome.message)
            else:
                claim.add(outcome)
            if claim.is_urgent:
                self._wake.set()

        now = time.monotonic()
        if now - self._last_step_at >= COALESCE_BELOW_S:
            self._make_due()
        elif not self._hold:
            self._hold = asyncio.get_running_loop().call_later(MAX_HOLD_S, self._make_due)
        self._last_step_at = now

    async def run(self) -> NoReturn:
        """Store what is recorded as it comes due. If Redis is slow, more steps go in one call."""
        while True:
            await self._wake.wait()
            self._wake.clear()
            with self._outages.tolerated():
                if self._is_due:
                    await self.store()
                else:
                    await self._store_urgent()
            await self._outages.back_off()

    async def store(self, *, renew: bool = False) -> None:
        """Log and publish all new tokens, held back or not. With `renew`, also renew the leases."""
        async with self._storing:
            self._end_hold()
            await self._write(list(self.claims.values()), renew=renew)

    async def release(self, claims: list[Claim]) -> None:
        """Hand sequences over, with all that they have generated."""
        await self.store()
        await self._queue.release(claims)
        for claim in claims:
            self._forget(claim)

    async def _store_urgent(self) -> None:
        """Store only the urgent claims. In a large batch nearly every step has one, and the rest can still wait."""
        async with self._storing:
            await self._write([claim for claim in self.claims.values() if claim.is_urgent], renew=False)

    async def _write(self, claims: list[Claim], *, renew: bool) -> None:
        if not claims:
            return
        for claim in await self._queue.store(claims, renew=renew):
            self._forget(claim)

    def _make_due(self) -> None:
        self._is_due = True
        self._wake.set()

    def _end_hold(self) -> None:
        self._is_due = False
        if self._hold:
            self._hold.cancel()
            self._hold = None

    def _forget(self, claim: Claim) -> None:
        if self.claims.get(claim.id) is claim:  # otherwise we have claimed it anew since
            del self.claims[claim.id]
            self._on_ended(claim)
