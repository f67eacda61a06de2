"""Joins the queue to the engine: claim, step, record."""

import asyncio
from concurrent.futures import ThreadPoolExecutor

from common.queue.claims import Claim, Claims
from common.queue.connection import Outages
from common.queue.messages import Lane
from worker.engine.engine import Engine
from worker.ledger import Ledger


class Loop:
    """A step runs on a thread of its own, while the event loop publishes the last one's tokens.

    Nothing but `run` touches the engine, and only between steps, so it needs no lock.
    """

    def __init__(self, engine: Engine, queue: Claims, outages: Outages) -> None:
        self.ledger = Ledger(queue, outages, self._on_over)
        self.stepping = False
        self.num_tokens = 0
        self._engine = engine
        self._queue = queue
        self._outages = outages
        self._compute = ThreadPoolExecutor(1, thread_name_prefix="engine")
        self._wake = asyncio.Event()
        self._over: list[Claim] = []
        self._work_may_wait = True
        self._draining = False
        self._stopping = False

    def look_for_work(self) -> None:
        self._work_may_wait = True
        self._wake.set()

    def on_subscribed(self) -> None:
        self.look_for_work()

    def on_message(self, data: bytes) -> None:
        self.look_for_work()

    def drain(self) -> None:
        """Take nothing new, and hand back background work. A second call hands back everything."""
        self._stopping, self._draining = self._draining, True
        self._wake.set()

    async def run(self) -> None:
        """Until it has drained."""
        while not (self._stopping or (self._draining and not self.ledger.claims)):
            self._wake.clear()
            with self._outages.tolerated():
                await (self._release(Lane.BACKGROUND) if self._draining else self._claim())
            self._drop_what_is_over()
            await (self._step() if len(self._engine) else self._wake.wait())
        with self._outages.tolerated():
            await self._release(*Lane)

    async def _step(self) -> None:
        self.stepping = True
        outcomes = await asyncio.get_running_loop().run_in_executor(self._compute, self._engine.step)
        self.stepping = False
        self.num_tokens += len(outcomes)
        self.ledger.record(outcomes)

    async def _claim(self) -> None:
        if not self._work_may_wait:
            return
        scheduler = self._engine.scheduler
        rooms = scheduler.room(background=False), scheduler.room(background=True)
        if min(rooms[0]) <= 0:
            return
        self._work_may_wait = False  # before the call, so that a wake-up during it is not lost
        claims, more = await self._queue.claim(*rooms, settled=self.ledger.settled)
        self._work_may_wait |= more
        self._drop_what_is_over()
        for claim in claims:
            self._engine.remove(claim.id)  # our own lease may have lapsed
            self.ledger.claims[claim.id] = claim
            background = claim.lane is Lane.BACKGROUND
            if failure := self._engine.add(claim.id, claim.request, claim.inherited, background=background):
                self.ledger.record({claim.id: failure})

    async def _release(self, *lanes: Lane) -> None:
        if claims := [claim for claim in self.ledger.claims.values() if claim.lane in lanes]:
            await self.ledger.release(claims)

    def _on_over(self, claim: Claim) -> None:
        self._over.append(claim)
        self._wake.set()

    def _drop_what_is_over(self) -> None:
        while self._over:
            self._engine.remove(self._over.pop().id)
