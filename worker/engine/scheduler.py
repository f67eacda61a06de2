"""Decides which tokens the next step computes. It works on integers, and needs no model."""

from bisect import insort
from operator import attrgetter
from typing import NamedTuple

from common.generation import Room
from worker.engine.pages import OutOfPages, PagePool
from worker.engine.sequence import Sequence
from worker.models.interface import Capacity

UNLIMITED = 2**31
_LANE = attrgetter("background")


class Work(NamedTuple):
    sequence: Sequence
    num_tokens: int


class Scheduler:
    """Both lists are in order of priority: interactive before background, then old before young."""

    def __init__(self, capacity: Capacity) -> None:
        self.capacity = capacity
        self.pool = PagePool(capacity.num_pages)
        self.waiting: list[Sequence] = []  # these hold no pages
        self.running: list[Sequence] = []
        self.num_preemptions = 0

    def add(self, sequence: Sequence) -> None:
        insort(self.waiting, sequence, key=_LANE)

    def remove(self, sequence: Sequence) -> None:
        (self.running if sequence.pages else self.waiting).remove(sequence)
        self.pool.release(sequence.pages)
        sequence.pages, sequence.num_computed = [], 0

    def plan(self) -> list[Work]:
        """Decodes first, then chunks of prompts up to the budget."""
        self._grow()
        self._admit()
        plan = [Work(sequence, 1) for sequence in self.running if sequence.num_pending == 1]
        budget = self.capacity.max_prefill_tokens
        for sequence in self.running:
            if sequence.num_pending > 1 and budget:
                plan.append(Work(sequence, min(sequence.num_pending, budget)))
                budget -= plan[-1].num_tokens
        return plan

    def record(self, work: Work) -> None:
        """Note that the work was done, and share the pages that it filled."""
        sequence, page_size = work.sequence, self.capacity.page_size
        first = sequence.num_computed // page_size
        sequence.num_computed += work.num_tokens
        for index in range(first, sequence.num_computed // page_size):
            self.pool.publish(sequence.pages[index], sequence.page_hashes(page_size)[index])

    def room(self, background: bool) -> Room:
        """What the next step could take on in a lane. Background work makes way for interactive."""
        rivals = [sequence for sequence in self.running + self.waiting if sequence.background <= background]
        if not rivals:  # even a sequence that is too long is taken, to be told so
            return Room(self.capacity.max_sequences, self.capacity.max_prefill_tokens, UNLIMITED)
        held = len({page for sequence in rivals for page in sequence.pages})
        owed = sum(self.capacity.pages_for(len(sequence.tokens)) for sequence in rivals if not sequence.pages)
        free_pages = self.capacity.num_pages - held - owed - len(rivals)
        return Room(
            sequences=self.capacity.max_sequences - len(rivals),
            prefill_tokens=self.capacity.max_prefill_tokens - _prefill_left(rivals),
            cache_tokens=free_pages * self.capacity.page_size,
        )

    def _grow(self) -> None:
        """Give a page to each sequence whose new token needs one, at the cost of the last in line."""
        for sequence in self.running:  # preemption only shortens the list from its end
            if len(sequence.pages) < self.capacity.pages_for(len(sequence.tokens)):
                while sequence.pages and not self.pool.num_free:
                    self._preempt_last()
                if sequence.pages:
                    sequence.pages += self.pool.take(1)

    def _admit(self) -> None:
        for sequence in list(self.waiting):
            rivals = [other for other in self.running if other.background <= sequence.background]
            if _prefill_left(rivals) >= self.capacity.max_prefill_tokens:
                return
            if self._prefix_is_coming(sequence, rivals):
                continue
            while not self._try_to_start(sequence):
                if len(self.running) == len(rivals):
                    return
                self._preempt_last()

    def _reusable_hashes(self, sequence: Sequence) -> list[bytes]:
        """The last token is always computed, since its logits are needed."""
        page_size = self.capacity.page_size
        return sequence.page_hashes(page_size)[: (len(sequence.tokens) - 1) // page_size]

    def _prefix_is_coming(self, sequence: Sequence, others: list[Sequence]) -> bool:
        """Whether another sequence is about to compute the first page that this one lacks."""
        hashes, page_size = self._reusable_hashes(sequence), self.capacity.page_size
        index = len(self.pool.find(hashes))
        return index < len(hashes) and any(
            other.num_computed // page_size <= index and hashes[index] in other.page_hashes(page_size)[index:][:1]
            for other in others
        )

    def _try_to_start(self, sequence: Sequence) -> bool:
        if len(self.running) >= self.capacity.max_sequences:
            return False
        shared = self.pool.find(self._reusable_hashes(sequence))
        num_new = self.capacity.pages_for(len(sequence.tokens)) - len(shared)
        try:
            # Leave each running sequence a page to grow by, or the newcomer would be preempted at once.
            sequence.pages = self.pool.take(num_new, shared, spare=len(self.running))
        except OutOfPages:
            return False
        sequence.num_computed = len(shared) * self.capacity.page_size
        if sequence.num_cached is None:
            sequence.num_cached = sequence.num_computed
        self.waiting.remove(sequence)
        insort(self.running, sequence, key=_LANE)
        return True

    def _preempt_last(self) -> None:
        """It keeps its tokens, and is read again like a prompt: from the prefix cache, as far as that lasts."""
        sequence = self.running[-1]
        self.remove(sequence)
        self.waiting = sorted([sequence, *self.waiting], key=_LANE)
        self.num_preemptions += 1


def _prefill_left(sequences: list[Sequence]) -> int:
    return sum(sequence.num_pending for sequence in sequences if sequence.num_pending > 1)
