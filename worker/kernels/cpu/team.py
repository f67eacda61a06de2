"""The threads that run a program.

The API and Redis share the cores with us, so no thread is counted on to be running. Each has a share of every
call's tasks, and takes over what the others have not begun. A call is over when its tasks are, not when every
thread has come by.
"""

import ctypes
import threading
from queue import SimpleQueue

import numpy as np
from numba import types

from worker.kernels.cpu.compiler import c_function, compiled
from worker.kernels.cpu.program import ARGUMENTS, CALL_WORDS, KERNEL, NUM_TASKS, Program
from worker.kernels.cpu.vector import Pointer, atomic_add, atomic_read, call_kernel, sleep_us

LINE_WORDS = 8  # each counter has a cache line to itself
SPINS = 100_000  # some tens of microseconds; any longer, and the thread that we wait for has lost its core

_Run = tuple[tuple[int, ...], object]


class Team:
    """The calling thread and `num_threads - 1` helpers, which sleep between programs."""

    def __init__(self, num_threads: int) -> None:
        words, number = types.CPointer(types.int64), types.int64
        compiled_work = c_function(_work, words, number, words, number, number)
        self._work = ctypes.CFUNCTYPE(None, *[ctypes.c_int64] * 5)(compiled_work.address)
        self._num_threads = num_threads
        self._num_runs, self._counters = 0, np.zeros((0, 0, 0), np.int64)
        self._inboxes: list[SimpleQueue[_Run]] = [SimpleQueue() for _ in range(1, num_threads)]
        for me, inbox in enumerate(self._inboxes, start=1):
            threading.Thread(target=self._help, args=(inbox, me), name=f"kernels-{me}", daemon=True).start()

    def progress(self) -> tuple[int, int]:
        return self._num_runs, int(self._counters.sum())

    def run(self, program: Program) -> None:
        calls = np.frombuffer(program.code, np.int64)
        # New counters each time: a helper may turn up for this program after the next has begun.
        counters = np.zeros((len(program), self._num_threads + 1, LINE_WORDS), np.int64)
        self._num_runs, self._counters = self._num_runs + 1, counters
        arguments = calls.ctypes.data, len(counters), counters.ctypes.data, self._num_threads
        for inbox in self._inboxes:
            inbox.put((arguments, (calls, counters)))
        self._work(*arguments, 0)

    def _help(self, inbox: SimpleQueue[_Run], me: int) -> None:
        while True:
            arguments, _kept_alive = inbox.get()
            self._work(*arguments, me)


def _work(calls: Pointer, num_calls: int, counters: Pointer, num_threads: int, me: int) -> None:
    for index in range(num_calls):
        call = calls + index * CALL_WORDS
        begun = counters + index * (num_threads + 1) * LINE_WORDS
        finished = begun + num_threads * LINE_WORDS
        for turn in range(num_threads):
            share = (me + turn) % num_threads
            first, end = call[NUM_TASKS] * share // num_threads, call[NUM_TASKS] * (share + 1) // num_threads
            done = _take_tasks(call, begun + share * LINE_WORDS, first, end)
            if done and atomic_add(finished, done) + done == call[NUM_TASKS]:
                break
        _wait(finished, call[NUM_TASKS])


@compiled
def _take_tasks(call: Pointer, begun: Pointer, first: int, end: int) -> int:
    done = 0
    while first + atomic_read(begun) < end:
        task = first + atomic_add(begun, 1)
        if task < end:
            call_kernel(call[KERNEL], call + ARGUMENTS, task)
            done += 1
    return done


@compiled
def _wait(finished: Pointer, num_tasks: int) -> None:
    spins = 0
    while atomic_read(finished) < num_tasks:
        spins += 1
        if spins > SPINS:
            sleep_us(1)
