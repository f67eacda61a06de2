"""Shares the event loop among replies, so that no long or large one holds up the others."""

import asyncio
import time
from collections.abc import Callable, Iterable
from concurrent.futures import ThreadPoolExecutor
from typing import TypeVar

from common.queue.messages import Event, Generated

MAX_WRITES_PER_S = 6000
BURST_S = 0.1
MAX_LOGPROBS_ON_LOOP = 4096  # formatting this many takes some milliseconds
BYTES_PER_LOGPROB = 16  # of vectors, that take as long to format as one

T = TypeVar("T")


class Pacer:
    """Spaces out the feeds' writes. A socket write is most of a token's cost, so in a rush tokens share a write."""

    def __init__(self) -> None:
        self._next_slot = 0.0

    def take_slot(self) -> float:
        """Book the next slot, and return the seconds until it comes. That is not positive if it is now."""
        now = time.monotonic()
        self._next_slot = max(self._next_slot, now - BURST_S) + 1 / MAX_WRITES_PER_S
        return self._next_slot - now


PACER = Pacer()  # one for the process, whose core it spares
_CATCH_UP_LOCK = asyncio.Lock()
_REPLY_THREAD = ThreadPoolExecutor(1, thread_name_prefix="reply")  # more would only compete with the loop for the GIL


async def take_catch_up_turn() -> None:
    """Wait for a turn to work on a full page of a log. Each pass of the event loop gives one reader a turn."""
    async with _CATCH_UP_LOCK:
        await asyncio.sleep(0)


async def off_loop_if_large(events: Iterable[Event], work: Callable[[], T]) -> T:
    """Run `work`, which formats these events for a reply. If they are many or large, run it on a thread."""
    return work() if _is_small(events) else await off_loop(work)


async def off_loop(work: Callable[[], T]) -> T:
    return await asyncio.get_running_loop().run_in_executor(_REPLY_THREAD, work)


def _is_small(events: Iterable[Event]) -> bool:
    num_logprobs = 0
    for event in events:
        if isinstance(event, Generated):
            token = event.token
            num_logprobs += (1 + len(token.prompt)) * (1 + len(token.alternatives))
            num_logprobs += len(token.raw) // BYTES_PER_LOGPROB
        if num_logprobs > MAX_LOGPROBS_ON_LOOP:
            return False
    return True
