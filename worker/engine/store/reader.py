"""The thread that looks sequences' chunks up and reads them, for as long as that beats computing them."""

import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager
from queue import Queue, SimpleQueue
from typing import NamedTuple

import torch
from torch import Tensor

from worker.engine.store.chunks import Part, Prefix
from worker.engine.store.folder import ChunkFolder
from worker.models.cache_pools import WORD

READ_AHEAD = 8  # chunks, which is also the most that are copied for a sequence between two steps
GRACE_S = 0.25  # by which reading may fall behind computing
STUCK_S = 2.0  # for one file


class Arrival(NamedTuple):
    """Some parts that have been read."""

    parts: list[tuple[Part, Tensor]]
    resumes_at: int | None  # the length from which the sequence can go on, once it has these and all earlier ones


class Load:
    """The reading of one sequence's chunks, from the one with the index `first` on."""

    def __init__(self, prefix: Prefix, first: int, compute_s_per_token: float) -> None:
        self.prefix = prefix
        self.first = first
        self.compute_s_per_token = compute_s_per_token
        self.arrivals: Queue[Arrival] = Queue(READ_AHEAD)
        self.stored_length = 0  # up to which the store has its pages
        self.is_over = False  # nothing more will arrive

    def take_arrivals(self) -> list[Arrival]:
        return [self.arrivals.get() for _ in range(self.arrivals.qsize())]

    def cancel(self) -> None:
        self.is_over = True
        self.take_arrivals()  # the reader may be waiting for room


class ChunkReader:
    def __init__(self, folder: ChunkFolder, device: torch.device) -> None:
        self.has_news = threading.Event()
        self._folder = folder
        self._pins_memory = device.type == "cuda"
        self._loads: SimpleQueue[Load | None] = SimpleQueue()
        self._busy_since: float | None = None  # with one file
        self._busy_s = 0.0  # with the current load's files
        threading.Thread(target=self._run, name="kv-store-reader", daemon=True).start()

    @property
    def is_stuck(self) -> bool:
        busy_since = self._busy_since
        return busy_since is not None and time.monotonic() - busy_since > STUCK_S

    def start(self, load: Load) -> None:
        self._loads.put(load)

    def stop(self) -> None:
        self._loads.put(None)

    def _run(self) -> None:
        while load := self._loads.get():
            try:
                self._serve(load)
            except Exception as error:  # such as a lack of memory
                self._folder.report("read a chunk", error)
            load.is_over = True
            self.has_news.set()

    def _serve(self, load: Load) -> None:
        if load.is_over:
            return
        self._busy_s = 0.0
        for arrival in self._read(load):
            load.arrivals.put(arrival)
            self.has_news.set()
            if load.is_over:
                return

    def _read(self, load: Load) -> Iterator[Arrival]:
        """Yield the pages of one chunk after another, and then the window and the state at the last of them."""
        prefix = load.prefix
        chunk_tokens = prefix.layout.num_tokens
        end = load.first
        while end < prefix.num_chunks and self._has(prefix.page_parts(end)):
            end += 1
        load.stored_length = end * chunk_tokens
        while end > load.first and not self._has(prefix.resume_parts(end - 1)):
            end -= 1

        read_chunks = []
        for index in range(load.first, end):
            parts = self._read_parts(prefix.page_parts(index))
            if parts is None:
                break
            read_chunks.append(index)
            needs_only_pages = not prefix.resume_parts(index)
            if parts:
                yield Arrival(parts, resumes_at=(index + 1) * chunk_tokens if needs_only_pages else None)
            compute_s = len(read_chunks) * chunk_tokens * load.compute_s_per_token
            if self._busy_s > compute_s + GRACE_S:
                break

        for index in reversed(read_chunks):
            wanted = prefix.resume_parts(index)
            if not wanted:
                return
            if self._has(wanted) and (parts := self._read_parts(wanted)):
                yield Arrival(parts, resumes_at=(index + 1) * chunk_tokens)
                return

    def _has(self, parts: list[Part]) -> bool:
        for part in parts:
            with self._busy():
                if not self._folder.touch(part.name, part.used_at_ns):
                    return False
        return True

    def _read_parts(self, parts: list[Part]) -> list[tuple[Part, Tensor]] | None:
        """Read all of some parts, or return None."""
        results = []
        for part in parts:
            with self._busy():
                words = torch.empty(part.num_words, dtype=WORD, pin_memory=self._pins_memory)
                if not self._folder.read(part.name, words.numpy().data):
                    return None
            results.append((part, words))
        return results

    @contextmanager
    def _busy(self) -> Iterator[None]:
        began_at = self._busy_since = time.monotonic()
        try:
            yield
        finally:
            self._busy_since = None
            self._busy_s += time.monotonic() - began_at
