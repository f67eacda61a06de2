"""Brings claimed sequences into the engine. A grammar is compiled first, on a thread, so that no step waits for it."""

import asyncio
import time
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor

from common.grammars import deepen_stacks
from common.queue.claims import Claim
from common.queue.messages import Lane
from worker.engine.engine import Engine, Failure
from worker.engine.grammar import Constraint, Grammars
from worker.engine.live import GrammarFailed
from worker.engine.sequence import Priority

BUSY_S = 0.05


class Intake:
    def __init__(self, engine: Engine, grammars: Grammars | None, on_ready: Callable[[], None]) -> None:
        self._engine = engine
        self._grammars = grammars
        self._on_ready = on_ready
        deepen_stacks()
        self._compiler = ThreadPoolExecutor(2, thread_name_prefix="grammar")
        self._last_put_at = 0.0
        self._pending: dict[str, tuple[Claim, asyncio.Future[Constraint] | None]] = {}

    @property
    def is_busy(self) -> bool:
        """The scheduler's room leaves out what is here. That is worth a short wait, but not a slow grammar's."""
        return bool(self._pending) and time.monotonic() - self._last_put_at < BUSY_S

    def put(self, claim: Claim) -> None:
        compiling, self._last_put_at = None, time.monotonic()
        if claim.request.grammar:
            compiling = asyncio.get_running_loop().run_in_executor(self._compiler, self._compile, claim)
            compiling.add_done_callback(lambda _: self._on_ready())
        self._pending[claim.id] = claim, compiling

    def remove(self, id_: str) -> None:
        """From here or from the engine, wherever it has got to."""
        _, compiling = self._pending.pop(id_, (None, None))
        if compiling:
            compiling.cancel()
        self._engine.remove(id_)

    def admit(self) -> Iterator[tuple[str, Failure]]:
        """Add what is ready to the engine. Gives the sequences that could not be."""
        for id_, (claim, compiling) in list(self._pending.items()):
            if compiling and not compiling.done():
                continue
            del self._pending[id_]
            try:
                constraint = compiling.result() if compiling else None
                failure = self._engine.add(id_, claim.request, claim.inherited, priority_of(claim), constraint)
            except GrammarFailed as error:
                failure = Failure(str(error))
            if failure:
                yield id_, failure

    def _compile(self, claim: Claim) -> Constraint:
        if self._grammars is None:
            raise GrammarFailed("this worker does not support grammars")
        return self._grammars.compile(claim.request.grammar or "", claim.inherited)


def priority_of(claim: Claim) -> Priority:
    if claim.on_trial:
        return Priority.ALONE
    return Priority.BACKGROUND if claim.lane is Lane.BACKGROUND else Priority.INTERACTIVE
