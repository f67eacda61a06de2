"""Moves chunks between the model's cache and the store's threads. It runs between steps, and waits for no disk.

A sequence that the prefix cache cannot serve gets its pages as usual, and sits steps out while the store fills them.
Whatever does not arrive is then prefilled.
"""

import math
import time
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from functools import partial

import torch

from common.generation import StepReport
from worker.engine.scheduler import Scheduler
from worker.engine.sequence import SequenceState
from worker.engine.store.chunks import ChunkLayout, Part, Prefix
from worker.engine.store.folder import ChunkFolder
from worker.engine.store.reader import Arrival, ChunkReader, Load
from worker.engine.store.writer import ChunkWriter
from worker.kernels.transfers import send
from worker.models.cache import CacheKind
from worker.models.cache_pools import CachePools

MIN_TOKENS = 32  # fewer are not worth a read, and say little about the speed of a prefill
MAX_UNSAVED_PARTS = 4096
MAX_WAIT_S = 0.005  # in a step that has nothing else to do
CLOSE_TIMEOUT_S = 5.0


@dataclass
class _Running:
    """What is kept of a sequence for as long as it has pages."""

    used_at_ns: int
    is_first_start: bool  # only then do the tokens that are read count as cached


class KvStore:
    def __init__(self, scheduler: Scheduler, pools: CachePools, folder: ChunkFolder, namespaces: Sequence[str]) -> None:
        """There is a namespace for the model, and then one for each of --lora-adapters."""
        cache = scheduler.cache
        self.num_read_tokens = 0
        self._scheduler = scheduler
        self._pools = pools
        self._folder = folder
        self._namespaces = dict(enumerate(namespaces))
        page_words = {kind: pools.page_words(kind) for kind in CacheKind}
        self._layout = ChunkLayout(scheduler.capacity.page_size, page_words, cache.windows)
        owners = {CacheKind.PAGES: cache, CacheKind.WINDOW: cache.windows, CacheKind.STATE: cache.states}
        self._allocators = {kind: owner.allocator for kind, owner in owners.items() if owner}
        self._reader = ChunkReader(folder, pools.device)
        self._writer = ChunkWriter(folder)
        self._running: dict[SequenceState, _Running] = {}
        self._loads: dict[SequenceState, Load] = {}
        self._unsaved: dict[str, Part] = {}  # by name, oldest first
        self._compute_s_per_token = math.inf
        cache.observer = self

    @property
    def is_loading(self) -> bool:
        return bool(self._loads)

    def totals(self) -> dict[str, int]:
        """Return the counters for metrics. Any thread may call this."""
        folder = self._folder
        return {
            "read_tokens": self.num_read_tokens,
            "written_bytes": folder.num_written_bytes,
            "errors": folder.num_errors,
        }

    def record_step(self, report: StepReport) -> None:
        """Learn the speed of a prefill, which reading must beat."""
        if report.method == "prefill" and report.num_tokens >= report.num_sequences + MIN_TOKENS:
            self._compute_s_per_token = report.forward_s / report.num_tokens

    def on_start(self, sequence: SequenceState, reusable_hashes: list[bytes]) -> None:
        chunk_tokens = self._layout.num_tokens
        self._running[sequence] = _Running(time.time_ns(), is_first_start=sequence.num_cached is None)
        # The store can resume only at the end of a chunk, so a state must be saved there too.
        sequence.resume_points |= {length - length % chunk_tokens for length in sequence.resume_points}

        prefix = self._prefix(sequence, reusable_hashes)
        num_cached_chunks = sequence.num_computed // chunk_tokens
        if num_cached_chunks:  # or the most popular prefixes, which never leave the memory, would leave the store
            self._writer.refresh(partial(_parts_to_resume_after, prefix, num_cached_chunks))
        num_to_gain = prefix.num_chunks * chunk_tokens - sequence.num_computed
        if num_to_gain >= MIN_TOKENS and not self._reader.is_stuck:
            load = self._loads[sequence] = Load(prefix, num_cached_chunks, self._compute_s_per_token)
            sequence.is_loading = True
            self._reader.start(load)

    def on_page_computed(self, sequence: SequenceState, index: int) -> None:
        num_chunks, num_further_pages = divmod(index + 1, self._layout.num_pages)
        if not num_further_pages:
            prefix = self._prefix(sequence, sequence.page_hashes(self._layout.page_size))
            self._note_unsaved(prefix.all_parts(num_chunks - 1))

    def on_release(self, sequence: SequenceState) -> None:
        self._running.pop(sequence, None)
        self._end_load(sequence)

    def save(self) -> None:
        """Copy finished chunks for the writer, as far as it keeps up. The others wait in the prefix cache."""
        while self._writer.missing:
            self._note_unsaved([self._writer.missing.popleft()])
        while self._unsaved and self._writer.has_room:
            part = self._unsaved.pop(next(iter(self._unsaved)))
            pages = self._allocators[part.kind].find(part.hashes)
            if len(pages) < len(part.hashes):  # it has been evicted, or is a state that no step has saved
                continue
            try:
                self._writer.write(part, self._pools.gather(part.kind, pages))
            except torch.OutOfMemoryError as error:
                self._folder.report("copy a chunk", error)

    def load(self) -> None:
        """Copy what has been read to its sequences' pages, and let those run for which no more will come."""
        if not self._loads:
            return
        self._reader.has_news.clear()
        self._scheduler.cache.settle(self._scheduler.running)  # which frees the states that the last step left over
        is_stuck = self._reader.is_stuck
        if is_stuck:
            self._folder.report("read a chunk", TimeoutError("the disk does not answer"))
        for sequence, load in list(self._loads.items()):
            is_over = load.is_over or is_stuck  # asked first, so that no last arrival is missed
            for arrival in load.take_arrivals():
                if not self._try_to_apply(sequence, arrival):
                    is_over = True
                    break
            if is_over:
                # Where it parts from a stored prompt, later ones may too.
                sequence.resume_points.add(load.stored_length)
                self._end_load(sequence)

    def wait_for_reader(self) -> None:
        self._reader.has_news.wait(MAX_WAIT_S)

    def flush(self, timeout_s: float) -> None:
        """Wait until all finished chunks are written. No step may be running."""
        deadline = time.monotonic() + timeout_s
        while self._writer.wait(deadline - time.monotonic()) and (self._unsaved or self._writer.missing):
            self.save()

    def close(self) -> None:
        self.flush(CLOSE_TIMEOUT_S)
        self._reader.stop()
        self._writer.stop()

    def _prefix(self, sequence: SequenceState, hashes: Sequence[bytes]) -> Prefix:
        # A live adapter needs none, since its key is in the hashes and stands for no other weights, ever.
        namespace = self._namespaces.get(sequence.adapter, self._namespaces[0])
        return Prefix(self._layout, namespace, hashes, self._running[sequence].used_at_ns)

    def _note_unsaved(self, parts: Iterable[Part]) -> None:
        if len(self._unsaved) < MAX_UNSAVED_PARTS:
            self._unsaved |= {part.name: part for part in parts}

    def _end_load(self, sequence: SequenceState) -> None:
        if load := self._loads.pop(sequence, None):
            load.cancel()
            sequence.is_loading = False

    def _try_to_apply(self, sequence: SequenceState, arrival: Arrival) -> bool:
        try:
            parts = [(part, send(words, self._pools.device)) for part, words in arrival.parts]
        except torch.OutOfMemoryError as error:
            self._folder.report("copy a chunk", error)
            return False

        length_before = sequence.num_computed
        if arrival.resumes_at:
            self._scheduler.cache.skip_to(sequence, arrival.resumes_at)
            self.num_read_tokens += arrival.resumes_at - length_before
            if self._running[sequence].is_first_start:
                sequence.num_cached = arrival.resumes_at
        try:
            for part, words in parts:
                self._pools.scatter(part.kind, self._pages_to_fill(sequence, part, length_before), words)
        except torch.OutOfMemoryError as error:  # the engine would recover from that, and use half-filled pages
            raise RuntimeError("the device ran out of memory within a chunk of the KV store") from error
        return True

    def _pages_to_fill(self, sequence: SequenceState, part: Part, length_before: int) -> list[int]:
        """Return where a part goes, less its first pages if the sequence shares those or they have left its window."""
        if part.kind is CacheKind.STATE:
            return [sequence.states[sequence.num_computed]]
        if part.kind is CacheKind.WINDOW:
            last_chunk = sequence.num_computed // self._layout.num_tokens - 1
            first = max(part.pages.start, self._layout.window_start(last_chunk))
            return sequence.window_pages[first : part.pages.stop]
        first = max(part.pages.start, length_before // self._layout.page_size)
        return sequence.pages[first : part.pages.stop]


def _parts_to_resume_after(prefix: Prefix, num_chunks: int) -> list[Part]:
    pages = [part for index in range(num_chunks) for part in prefix.page_parts(index)]
    return pages + prefix.resume_parts(num_chunks - 1)
