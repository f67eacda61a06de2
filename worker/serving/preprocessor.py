"""Brings claimed sequences into the engine. No step waits for their tokens, adapters, grammars or images."""

import asyncio
from collections.abc import Awaitable, Callable
from concurrent.futures import ThreadPoolExecutor
from typing import NamedTuple

from common.errors import first_line
from common.grammars import deepen_stacks
from common.queue.claims import Claim
from common.queue.messages import Lane
from worker.engine.failures import Failure
from worker.engine.pooling import PoolingEngine
from worker.engine.sampling.grammar import GrammarConstraint
from worker.engine.sampling.token_mask import NoTokenAllowed
from worker.engine.sequence import Priority
from worker.loading.engine import LoadedEngine
from worker.models.context import MultimodalInputs
from worker.serving.live_adapters import LiveAdapters

BUSY_S = 0.05
MAX_WAITING_FOR_TOWER = 2  # sequences. More are left to other workers


class Preprocessed(NamedTuple):
    constraint: GrammarConstraint | None = None
    mm_inputs: MultimodalInputs | None = None


class _Pending(NamedTuple):
    claim: Claim
    future: asyncio.Future[Preprocessed | Failure] | None  # None if there is nothing to prepare


class Preprocessor:
    def __init__(
        self,
        loaded: LoadedEngine,
        read_bulk: Callable[[Claim], Awaitable[None]],
        adapters: LiveAdapters,
        on_ready: Callable[[], None],
    ) -> None:
        """`on_ready` is called whenever `admit` has something to do, or more may be claimed."""
        self._loaded = loaded
        self._read_bulk = read_bulk
        self._adapters = adapters
        self._on_ready = on_ready
        deepen_stacks()
        # A grammar waits neither for the other lane's, nor for slow ones if it is quick.
        self._grammar_threads = {
            (lane, is_slow): ThreadPoolExecutor(1, thread_name_prefix="grammar")
            for lane in Lane
            for is_slow in (False, True)
        }
        self._tower_thread = ThreadPoolExecutor(1, thread_name_prefix="tower")
        self._timer: asyncio.TimerHandle | None = None  # set for BUSY_S after a sequence has come in
        self._pending: dict[str, _Pending] = {}

    @property
    def claims(self) -> list[Claim]:
        """The sequences that have not reached the engine yet."""
        return [pending.claim for pending in self._pending.values()]

    @property
    def is_busy(self) -> bool:
        """Whether to wait before claiming more, since the scheduler's budget for prefills leaves out what is here."""
        num_with_images = sum(bool(claim.request.images or claim.request.image_pieces) for claim in self.claims)
        if num_with_images >= MAX_WAITING_FOR_TOWER:
            return True
        # That is worth a short wait, but not one for a slow grammar.
        return bool(self._pending) and self._timer is not None

    def put(self, claim: Claim) -> None:
        future = None
        request = claim.request
        if not claim.is_complete or request.grammar or request.images or self._adapters.lacks(request.adapter):
            future = asyncio.create_task(self._prepare(claim))
            future.add_done_callback(lambda _: self._on_ready())
            self._start_busy_wait()
        self._pending[claim.id] = _Pending(claim, future)

    def remove(self, id_: str) -> None:
        """Drop a sequence from here or from the engine, wherever it has got to."""
        pending = self._pending.pop(id_, None)
        if pending and pending.future:
            pending.future.cancel()
        self._loaded.engine.remove(id_)

    def admit(self) -> list[tuple[str, Failure]]:
        """Add what is ready to the engine. Return the sequences that could not be added."""
        failures = []
        for id_, (claim, future) in list(self._pending.items()):
            if future and not future.done():
                continue
            del self._pending[id_]
            result = future.result() if future else Preprocessed()
            failure = result if isinstance(result, Failure) else self._add_to_engine(claim, result)
            if failure:
                failures.append((id_, failure))
        return failures

    def _start_busy_wait(self) -> None:
        if self._timer:
            self._timer.cancel()
        self._timer = asyncio.get_running_loop().call_later(BUSY_S, self._end_busy_wait)

    def _end_busy_wait(self) -> None:
        self._timer = None
        self._on_ready()

    def _add_to_engine(self, claim: Claim, inputs: Preprocessed) -> Failure | None:
        engine = self._loaded.engine
        if isinstance(engine, PoolingEngine):
            return engine.add(claim.id, claim.request, priority_of(claim))
        return engine.add(
            claim.id, claim.request, claim.inherited, priority_of(claim), inputs.constraint, inputs.mm_inputs
        )

    async def _prepare(self, claim: Claim) -> Preprocessed | Failure:
        if not claim.is_complete:
            await self._read_bulk(claim)
        request = claim.request
        if request.adapter and (cause := await self._adapters.wait_for(request.adapter)):
            return Failure(cause)
        if request.images:
            thread = self._tower_thread
        elif request.grammar:
            thread = self._grammar_threads[claim.lane, request.grammar_is_slow]
        else:
            return Preprocessed()
        return await asyncio.get_running_loop().run_in_executor(thread, self._preprocess, claim)

    def _preprocess(self, claim: Claim) -> Preprocessed | Failure:
        request = claim.request
        constraint = None
        if request.grammar:
            if not self._loaded.grammars:
                return Failure("this worker does not support grammars")
            try:
                constraint = self._loaded.grammars.compile(request.grammar, claim.inherited, request.grammar_prefix)
            except NoTokenAllowed as error:
                return Failure(str(error))

        mm_inputs = None
        if request.images and self._loaded.encode_images:
            try:
                mm_inputs = self._loaded.encode_images(request)
            except Exception as error:  # processors and towers raise anything at an image that does not suit them
                return Failure(f"the images cannot be encoded: {first_line(error)}")
        return Preprocessed(constraint, mm_inputs)


def priority_of(claim: Claim) -> Priority:
    if claim.on_trial:
        return Priority.ALONE
    return Priority.BACKGROUND if claim.lane is Lane.BACKGROUND else Priority.INTERACTIVE
