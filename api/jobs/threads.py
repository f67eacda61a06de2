"""The threads that parse, validate and tokenize requests, so that the event loop does not."""

import asyncio
from bisect import bisect_left
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from contextvars import ContextVar
from typing import TypeVar

T = TypeVar("T")

# The most weight in each size class but the last: a short chat, and a long one with tools. A unit is a byte of text.
CLASS_LIMITS = (32_000, 800_000)
NUM_SIZE_CLASSES = len(CLASS_LIMITS) + 1
OBJECT_WEIGHT = 100  # a message takes about as long to validate and render as this much text takes to tokenize

_size_class: ContextVar[int] = ContextVar("size_class", default=0)


def classify_request(data: bytes, *, at_least: bool = False) -> None:
    """Put the request that the current task handles in a size class, by its JSON. Tasks that it starts inherit that."""
    num_objects = data.count(b"{", 0, CLASS_LIMITS[-1])
    size_class = bisect_left(CLASS_LIMITS, len(data) + OBJECT_WEIGHT * num_objects)
    _size_class.set(max(size_class, _size_class.get()) if at_least else size_class)


def classify_as_slow() -> None:
    """Keep the current request off the small ones' threads, whatever its size."""
    _size_class.set(max(_size_class.get(), 1))


def current_size_class() -> int:
    return _size_class.get()


def is_small_request() -> bool:
    return current_size_class() == 0


class TokenizerThreads:
    """Has separate threads for each size class, so that no request waits behind far larger ones."""

    def __init__(self, threads_per_class: int) -> None:
        self._pools = [
            ThreadPoolExecutor(threads_per_class, thread_name_prefix=f"tokenizer-{size_class}")
            for size_class in range(NUM_SIZE_CLASSES)
        ]

    async def run(self, work: Callable[[], T]) -> T:
        """Run `work` on a thread of the size class that `classify_request` gave the current task."""
        return await asyncio.get_running_loop().run_in_executor(self._pools[current_size_class()], work)
