"""Joins the queue to the engine: claim, step, publish."""

import asyncio
import time
from concurrent.futures import ThreadPoolExecutor
from enum import Enum, auto

from common.generation import Budget
from common.queue.adapters import Adapters
from common.queue.claims import Claim, WorkerQueue
from common.queue.messages import Lane
from worker.engine.engine import Outcome
from worker.engine.failures import Failure
from worker.engine.pooling import PoolingEngine
from worker.engine.sequence import Priority
from worker.loading.engine import LoadedEngine
from worker.serving.background_turns import BackgroundTurns
from worker.serving.live_adapters import LiveAdapters
from worker.serving.pacing import Pacer
from worker.serving.partitions import NO_BUDGET, Partitions
from worker.serving.preprocessor import Preprocessor, priority_of
from worker.serving.telemetry import Telemetry


class Phase(Enum):
    SERVING = auto()
    DRAINING = auto()  # takes nothing new, and hands back background work
    LEAVING = auto()  # hands back everything


class Loop:
    """A step runs on a thread of its own, while the event loop publishes the last one's tokens.

    Nothing but `run` changes the engine, and only between steps, so it needs no lock.
    """

    def __init__(self, loaded: LoadedEngine, queue: WorkerQueue) -> None:
        """`queue` is the pool's first partition."""
        self._wake = asyncio.Event()
        self.partitions = Partitions(queue, self._wake.set, self._on_claim_ended)
        self.adapters = LiveAdapters(loaded, Adapters(queue.redis, queue.id), self._wake.set)
        self.telemetry = Telemetry()
        self.is_stepping = False
        self.is_accepting = True
        self.num_tokens = 0
        self._engine = loaded.engine
        self._scheduler = loaded.engine.scheduler
        self._engine_thread = ThreadPoolExecutor(1, thread_name_prefix="engine")
        self._preprocessor = Preprocessor(loaded, self.partitions.complete, self.adapters, self._wake.set)
        self._ended_claims: list[Claim] = []  # still to be removed from the engine
        self._phase = Phase.SERVING
        self._turns = BackgroundTurns()
        self._pacer = Pacer() if loaded.paces_prompts else None
        self._num_owed_steps = 0  # to the sequences that a trial has kept waiting

    @property
    def is_draining(self) -> bool:
        return self._phase is not Phase.SERVING

    def wind_down(self) -> None:
        """Start to drain, or if that has begun, hand everything back and leave."""
        self._phase = Phase.DRAINING if self._phase is Phase.SERVING else Phase.LEAVING
        self.is_accepting = False
        self._wake.set()

    async def run(self) -> None:
        """Serve until the worker has wound down."""
        while self._has_more_to_do():
            self._wake.clear()
            if self._phase is Phase.SERVING:
                await self._take_work()
            else:
                await self.partitions.release_background()
            await self._change_adapters()
            self._remove_ended()
            self._admit_preprocessed()
            self._take_turns()
            if len(self._engine) > 0:
                await self._step()
            else:
                await self._wake.wait()
        await self.partitions.release_all()

    async def _change_adapters(self) -> None:
        self._remove_ended()  # so that the engine has no sequence of an adapter that is dropped
        await self.adapters.apply_changes(self.partitions.claims.values(), self._engine_thread)

    def _has_more_to_do(self) -> bool:
        if self._phase is Phase.DRAINING:
            return bool(self.partitions.claims)
        return self._phase is Phase.SERVING

    async def _step(self) -> None:
        background_tokens_before = self._scheduler.num_background_tokens
        launched_at = time.perf_counter()
        self.is_stepping = True
        outcomes = await asyncio.get_running_loop().run_in_executor(self._engine_thread, self._engine.step)
        self.is_stepping = False

        self._turns.record_step(
            time.perf_counter() - launched_at,
            did_background_work=self._scheduler.num_background_tokens > background_tokens_before,
            promoted_got_token=any(id_ == self._turns.promoted_id for id_, _ in outcomes),
        )
        if self._pacer and self._engine.last_step:
            self._pacer.record(self._engine.last_step)
            self._scheduler.paced_step_tokens = self._pacer.step_tokens
        suspects = self._suspects()
        if suspects:
            self._num_owed_steps += 1
        elif self._num_owed_steps > 0:
            self._num_owed_steps -= 1
        self._deliver(outcomes)
        await self._end_trials(suspects)

    def _deliver(self, outcomes: list[Outcome]) -> None:
        """Hand a step's tokens to the publisher, and count them."""
        began_at = time.perf_counter()
        report = self._engine.last_step
        if not isinstance(self._engine, PoolingEngine):
            self.num_tokens += len(outcomes)
        elif report:  # it generates none, so its speed is that of its reading
            self.num_tokens += report.num_tokens
        self.partitions.record(outcomes)
        for id_, outcome in outcomes:
            claim = self.partitions.claims.get(id_)
            if claim and not isinstance(outcome, Failure):
                self.telemetry.record_token(claim, outcome)
        if report:
            failed = any(isinstance(outcome, Failure) for _, outcome in outcomes)
            self.telemetry.record_step(report, failed=failed, delivery_s=time.perf_counter() - began_at)

    def _suspects(self) -> list[Claim]:
        return [claim for claim in self.partitions.claims.values() if claim.on_trial]

    async def _end_trials(self, suspects: list[Claim]) -> None:
        """Let a sequence that was suspected of killing workers run beside others, once it has passed its trial."""
        for claim in suspects:
            if not claim.on_trial or claim.ending is not None:
                self._engine.reprioritize(claim.id, priority_of(claim))
                # Redis must know before a neighbour runs, or the neighbour's crash would be this one's strike.
                await self.partitions.store(claim)

    async def _take_work(self) -> None:
        """Claim as much as the next step can start."""
        if not self.partitions.may_have_work or self._preprocessor.is_busy:
            return
        interactive = self._budget(Priority.INTERACTIVE)
        self.is_accepting = interactive.sequences > 0 and interactive.cache_tokens > 0
        if len(self._engine) == 0:
            self._num_owed_steps = 0
        if self._suspects() or self._num_owed_steps > 0:  # the next claim may well be another suspect
            return
        if self._turns.is_due and not self._holds_background_work():
            await self._claim_for_turn()
        elif self.is_accepting and interactive.prefill_tokens > 0:
            await self._claim(interactive, self._budget(Priority.BACKGROUND))

    def _budget(self, priority: Priority) -> Budget:
        """Return the scheduler's budget, less what the sequences in the preprocessor will take."""
        budget = self._scheduler.budget(priority)
        coming = [claim for claim in self._preprocessor.claims if priority_of(claim) <= priority]
        if not coming:
            return budget
        capacity = self._scheduler.capacity
        cache_tokens = min(budget.cache_tokens, capacity.num_pages * capacity.page_size)
        cache_tokens -= sum(len(claim.request.prompt) + claim.num_inherited for claim in coming)
        # Their prefills are not counted, or one slow grammar would keep the engine from starting anything.
        return Budget(budget.sequences - len(coming), budget.prefill_tokens, cache_tokens)

    async def _claim_for_turn(self) -> None:
        one_sequence = Budget(sequences=1, prefill_tokens=1, cache_tokens=self._scheduler.capacity.max_length)
        await self._claim(NO_BUDGET, one_sequence)
        if not self._holds_background_work():
            self._turns.reset_wait()  # there is none, so none is starving
        self._wake.set()

    def _take_turns(self) -> None:
        """Promote a starving background sequence, or send the promoted one back."""
        turns = self._turns
        if turns.promoted_id:
            claim = self.partitions.claims.get(turns.promoted_id)
            if not claim:
                turns.end()
            elif turns.is_over:
                self._engine.reprioritize(claim.id, priority_of(claim))
                turns.end()
        elif turns.is_due and (ids := self._background_ids()):
            turns.begin(ids[0])
            self._engine.reprioritize(ids[0], Priority.INTERACTIVE)

    def _holds_background_work(self) -> bool:
        return any(claim.lane is Lane.BACKGROUND for claim in self.partitions.claims.values())

    async def _claim(self, interactive: Budget, background: Budget) -> None:
        """Claim sequences and start to preprocess them."""
        claims = await self.partitions.claim(interactive, background)
        self._remove_ended()
        for claim in claims:
            self._preprocessor.remove(claim.id)  # it may be one of ours, whose lease had lapsed
            self.partitions.hold(claim)
            self.telemetry.record_claim(claim)
            self._preprocessor.put(claim)

    def _admit_preprocessed(self) -> None:
        if failures := self._preprocessor.admit():
            self.partitions.record(failures)

    def _background_ids(self) -> list[str]:
        sequences = self._scheduler.running + self._scheduler.waiting
        return [sequence.id for sequence in sequences if sequence.priority is Priority.BACKGROUND]

    def _on_claim_ended(self, claim: Claim) -> None:
        self._ended_claims.append(claim)
        self.telemetry.record_end(claim)
        self._wake.set()

    def _remove_ended(self) -> None:
        while self._ended_claims:
            self._preprocessor.remove(self._ended_claims.pop().id)
