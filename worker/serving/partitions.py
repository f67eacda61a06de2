"""The worker's link to each partition of its pool. One that fails holds up none of the others.

A worker has a few partitions as its own. It takes from the rest only what their workers have left waiting.
"""

import asyncio
from collections import defaultdict, deque
from collections.abc import Callable, Coroutine, Iterable, Sequence
from typing import Any, NamedTuple, NoReturn

from common.generation import Budget
from common.queue.claims import Claim, WorkerQueue
from common.queue.keys import Key
from common.queue.messages import Lane
from common.queue.partitions import own_partitions, partition_ids
from common.redis.connection import Outages
from common.redis.subscriber import Subscriptions
from worker.engine.engine import Outcome
from worker.serving.bulk import BulkReader
from worker.serving.publisher import Publisher
from worker.serving.reaper import Reaper

NO_BUDGET = Budget(sequences=0, prefill_tokens=0, cache_tokens=0)
PATIENCE_S = 0.5  # for which a step waits for one of several partitions


class Claimed(NamedTuple):
    claims: list[Claim]
    is_budget_spent: bool  # the lane has more, which did not fit


NOTHING = Claimed([], is_budget_spent=False)


class Partition:
    """Listens on the partition's wake channel, while it is one of the worker's own."""

    def __init__(self, queue: WorkerQueue, on_work: Callable[[], None], on_ended: Callable[[Claim], None]) -> None:
        self.queue = queue
        self.outages = Outages()
        self.publisher = Publisher(queue, self.outages, on_ended)
        self.bulk = BulkReader(queue, self.outages)
        self.lanes_left = set(Lane)  # in which work may be waiting
        self.is_own = False
        self._subscriptions = Subscriptions(queue.redis, self.outages)
        self._on_work = on_work
        self._call: asyncio.Task[Any] | None = None  # the last one that a step has waited for
        self._is_claim_wanted = False
        self.set_own(True)

    def set_own(self, is_own: bool) -> None:
        if is_own and not self.is_own:
            self._subscriptions.subscribe(self.queue.key(Key.WAKE), self)
        elif self.is_own and not is_own:
            self._subscriptions.unsubscribe(self.queue.key(Key.WAKE), self)
        self.is_own = is_own

    def look_for_work(self) -> None:
        self.lanes_left = set(Lane)
        self._on_work()

    def on_subscribed(self) -> None:
        """A wake-up may have been missed while there was no connection."""
        self.look_for_work()

    def on_message(self, data: bytes) -> None:
        self.look_for_work()

    async def run(self) -> None:
        reaper = Reaper(self.queue, self.outages)
        self._subscriptions.subscribe(self.queue.key(Key.PRESENCE, self.queue.worker_id), reaper)
        async with asyncio.TaskGroup() as tasks:
            for helper in self._subscriptions, self.publisher, reaper:
                tasks.create_task(helper.run())

    async def claim(self, lane: Lane, budget: Budget, patience_s: float | None) -> Claimed | None:
        """Claim from one lane, or return None if that takes too long.

        After a failure, the partition is left alone until a heartbeat reaches it.
        """
        if self._is_slow:
            return NOTHING
        self._is_claim_wanted = True
        claimed: Claimed | None = await self._wait_for(self._claim(lane, budget), patience_s)
        self._is_claim_wanted = False
        return claimed

    async def _claim(self, lane: Lane, budget: Budget) -> Claimed:
        budgets = (budget, NO_BUDGET) if lane is Lane.INTERACTIVE else (NO_BUDGET, budget)
        lanes_before = self.lanes_left
        self.lanes_left = set()  # before the call, so that a wake-up during it is not lost
        with self.outages.tolerated():
            claims, lanes_left = await self.queue.claim(*budgets)
            self.lanes_left |= lanes_left & lanes_before
            if self._is_claim_wanted:
                return Claimed(claims, is_budget_spent=lane in lanes_left)
            await self.queue.release(claims)  # their budget has gone to other partitions
        return NOTHING

    async def release(self, lanes: Iterable[Lane], patience_s: float | None) -> None:
        claims = [claim for claim in self.publisher.claims.values() if claim.lane in lanes]
        if claims and not (patience_s and self._is_slow):
            await self._wait_for(self._release(claims), patience_s)

    async def _release(self, claims: list[Claim]) -> None:
        with self.outages.tolerated():
            await self.publisher.release(claims)

    @property
    def _is_slow(self) -> bool:
        return self._call is not None and not self._call.done()

    async def _wait_for(self, call: Coroutine[Any, Any, Any], patience_s: float | None) -> Any:
        """Return a call's result, or None if it takes too long. It then goes on by itself."""
        if patience_s is None:
            return await call
        self._call = asyncio.create_task(call)
        await asyncio.wait([self._call], timeout=patience_s)
        return self._call.result() if self._call.done() else None


class Partitions:
    def __init__(self, first: WorkerQueue, on_work: Callable[[], None], on_ended: Callable[[Claim], None]) -> None:
        """`on_ended` hears of each claim that has ended, was cancelled or was taken from us."""
        self.claims: dict[str, Claim] = {}
        self.all: list[Partition] = []
        self._on_work = on_work
        self._on_ended = on_ended
        self._by_id: dict[str, Partition] = {}
        self._in_turn: dict[Lane, deque[Partition]] = {lane: deque() for lane in Lane}  # the next one first
        self._unstarted: asyncio.Queue[Partition] = asyncio.Queue()
        self._add(first)

    def grow(self, num_partitions: int) -> None:
        first = self.all[0].queue
        for id_ in partition_ids(first.id, num_partitions)[len(self.all) :]:
            self._add(WorkerQueue(first.redis, id_, first.worker_id))

    def choose_own(self, worker_ids: Sequence[str]) -> None:
        """Share the partitions out among these workers, of which this is one."""
        rank = worker_ids.index(self.all[0].queue.worker_id)
        own = own_partitions(rank, len(worker_ids), len(self.all))
        for number, partition in enumerate(self.all):
            partition.set_own(number in own)

    def _add(self, queue: WorkerQueue) -> None:
        partition = self._by_id[queue.id] = Partition(queue, self._on_work, self._forget)
        self.all.append(partition)
        for in_turn in self._in_turn.values():
            in_turn.append(partition)
        self._unstarted.put_nowait(partition)

    async def run(self) -> NoReturn:
        async with asyncio.TaskGroup() as tasks:
            while True:
                partition = await self._unstarted.get()
                tasks.create_task(partition.run())

    def look_for_work(self) -> None:
        for partition in self.all:
            partition.look_for_work()

    @property
    def may_have_work(self) -> bool:
        return any(partition.lanes_left for partition in self.all)

    async def claim(self, interactive: Budget, background: Budget) -> list[Claim]:
        """Claim from the partitions in turn, until a budget is spent. Interactive work in any of them comes first."""
        claims: list[Claim] = []
        for lane, budget in (Lane.INTERACTIVE, interactive), (Lane.BACKGROUND, background):
            if budget.sequences <= 0:
                continue
            in_turn = self._in_turn[lane]
            candidates = [partition for partition in in_turn if lane in partition.lanes_left]
            for partition in sorted(candidates, key=lambda partition: not partition.is_own):
                left = _budget_left(budget, claims)
                if left.sequences <= 0 or left.prefill_tokens <= 0 or any(claim.on_trial for claim in claims):
                    return claims
                claimed = await partition.claim(lane, left, self._patience_s)
                if claimed is None:  # its node may have more partitions, and no step should wait for them all
                    self._on_work()
                    return claims
                claims += claimed.claims
                in_turn.remove(partition)
                if claimed.is_budget_spent and not claimed.claims:  # or short prompts would pass a long one for ever
                    in_turn.appendleft(partition)
                else:
                    in_turn.append(partition)
                if claimed.is_budget_spent:
                    return claims
        return claims

    @property
    def _patience_s(self) -> float | None:
        return PATIENCE_S if len(self.all) > 1 else None

    def hold(self, claim: Claim) -> None:
        partition = self._of(claim)
        claim.leaves_hints = partition.is_own
        self.claims[claim.id] = partition.publisher.claims[claim.id] = claim

    async def complete(self, claim: Claim) -> None:
        await self._of(claim).bulk.complete(claim)

    def record(self, outcomes: Iterable[Outcome]) -> None:
        """Hand a step's outcomes to their partitions' publishers."""
        by_partition: dict[str, list[Outcome]] = defaultdict(list)
        for outcome in outcomes:
            partition_id, _, _ = outcome[0].partition("-")
            by_partition[partition_id].append(outcome)
        for partition_id, own in by_partition.items():
            self._by_id[partition_id].publisher.record(own)

    async def store(self, claim: Claim) -> None:
        """Log a sequence's new tokens at once."""
        partition = self._of(claim)
        with partition.outages.tolerated():
            await partition.publisher.store()

    async def release_background(self) -> None:
        """Hand over the background sequences, with all that they have generated."""
        for partition in self.all:
            await partition.release([Lane.BACKGROUND], self._patience_s)

    async def release_all(self) -> None:
        await asyncio.gather(*(partition.release(list(Lane), patience_s=None) for partition in self.all))

    async def leave(self) -> None:
        for partition in self.all:
            with partition.outages.tolerated():
                await partition.queue.leave()

    def _of(self, claim: Claim) -> Partition:
        partition_id, _, _ = claim.job_id.partition("-")
        return self._by_id[partition_id]

    def _forget(self, claim: Claim) -> None:
        del self.claims[claim.id]
        self._on_ended(claim)


def _budget_left(budget: Budget, claims: list[Claim]) -> Budget:
    num_tokens = sum(len(claim.request.prompt) + claim.num_inherited for claim in claims)
    return Budget(budget.sequences - len(claims), budget.prefill_tokens - num_tokens, budget.cache_tokens - num_tokens)
