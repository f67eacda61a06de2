"""Records a forward pass once, and replays it for every later step of the same shape."""

from collections.abc import Callable
from functools import lru_cache, partial
from typing import Any

from worker.kernels.batch import ForwardBatch
from worker.kernels.cpu.program import Program
from worker.kernels.cpu.team import ThreadTeam

MAX_RECORDINGS = 512

# A forward pass: programs of kernel calls, and between them the functions that were given to `call`.
Recording = list[Program | Callable[[], object]]


def _empty_recording(forward: object, shape: object) -> Recording:
    return []


class Recorder:
    def __init__(self, num_threads: int) -> None:
        self.team = ThreadTeam(num_threads)
        # The recording of a forward function for a shape of input. It starts empty, and `run` fills it.
        self._recording_for = lru_cache(MAX_RECORDINGS)(_empty_recording)
        self._recording: Recording = []  # the one that is being made

    def run(self, forward: Callable[[ForwardBatch], None], batch: ForwardBatch) -> None:
        recording = self._recording_for(forward, batch.shape)
        if not recording:
            recording.extend(self._record(partial(forward, batch)))
        self._replay(recording)

    def clear(self) -> None:
        self._recording_for.cache_clear()

    def run_once(self, operations: Callable[[], None]) -> None:
        self._replay(self._record(operations))

    def run_kernel(self, kernel: Callable[[Any, int], None], arguments: tuple[Any, ...], num_tasks: int) -> None:
        self.run_once(partial(self.add, kernel, arguments, num_tasks))

    def add(self, kernel: Callable[[Any, int], None], arguments: tuple[Any, ...], num_tasks: int) -> None:
        self._program.add(kernel, arguments, num_tasks)

    def call(self, function: Callable[[], object]) -> None:
        self._recording.append(function)
        self._begin_program()

    def _record(self, operations: Callable[[], None]) -> Recording:
        self._recording = []
        self._begin_program()
        operations()
        return [part for part in self._recording if part]  # an empty program is false

    def _replay(self, recording: Recording) -> None:
        for part in recording:
            if isinstance(part, Program):
                self.team.run(part)
            else:
                part()

    def _begin_program(self) -> None:
        self._program = Program()
        self._recording.append(self._program)
