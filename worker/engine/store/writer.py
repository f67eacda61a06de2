"""The thread that writes chunks, and that keeps those in use from being evicted."""

import threading
from collections import deque
from collections.abc import Callable
from functools import partial
from queue import SimpleQueue

import torch
from torch import Tensor

from worker.engine.store.chunks import Part
from worker.engine.store.folder import ChunkFolder
from worker.kernels.transfers import Fence

# A disk that is slow or hangs must not fill the memory.
MAX_PENDING_BYTES = 512 * 2**20
MAX_PENDING_TASKS = 1024


class ChunkWriter:
    def __init__(self, folder: ChunkFolder) -> None:
        self.missing: deque[Part] = deque()  # what `refresh` did not find
        self._folder = folder
        self._tasks: SimpleQueue[Callable[[], None] | None] = SimpleQueue()
        # Each of these is changed by one thread only.
        self._num_given_bytes = 0
        self._num_done_bytes = 0
        self._tasks.put(folder.trim)  # the limit may be lower than it was
        threading.Thread(target=self._run, name="kv-store-writer", daemon=True).start()

    @property
    def has_room(self) -> bool:
        return self._num_given_bytes - self._num_done_bytes < MAX_PENDING_BYTES

    def write(self, part: Part, words: Tensor) -> None:
        """Write a part, whose words a device may still be gathering."""
        on_host = words
        if words.is_cuda:
            on_host = torch.empty(words.shape, dtype=words.dtype, pin_memory=True)
            on_host.copy_(words, non_blocking=True)
        self._tasks.put(partial(self._write, part, on_host.cpu(), Fence(words.device)))
        self._num_given_bytes += words.nbytes

    def refresh(self, list_parts: Callable[[], list[Part]]) -> None:
        """Note the use of some parts that the prefix cache has served."""
        if self._tasks.qsize() < MAX_PENDING_TASKS:
            self._tasks.put(partial(self._refresh, list_parts))

    def wait(self, timeout_s: float) -> bool:
        """Wait for all tasks so far, and say whether they are done."""
        done = threading.Event()
        self._tasks.put(done.set)
        return done.wait(timeout_s)

    def stop(self) -> None:
        self._tasks.put(None)

    def _run(self) -> None:
        while task := self._tasks.get():
            try:
                task()
            except Exception as error:  # a lost device, say, which the next step reports
                self._folder.report("write a chunk", error)
            del task  # or its words would be kept until the next one

    def _write(self, part: Part, words: Tensor, arrival: Fence) -> None:
        try:
            if not self._folder.touch(part.name, part.used_at_ns):
                arrival.wait()
                self._folder.write(part.name, words.numpy().data, part.used_at_ns)
        finally:
            self._num_done_bytes += words.nbytes

    def _refresh(self, list_parts: Callable[[], list[Part]]) -> None:
        for part in list_parts():
            if not self._folder.touch(part.name, part.used_at_ns):
                self.missing.append(part)
