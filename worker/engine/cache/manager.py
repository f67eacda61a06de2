"""Keeps a sequence's pages, window pages and recurrent states in step, and finds its prefix in all of them."""

from bisect import bisect_left
from collections.abc import Sequence
from typing import Protocol

from worker.engine.cache.page_allocator import OutOfPages, PageAllocator
from worker.engine.cache.states import RecurrentStates
from worker.engine.cache.windows import WindowPages
from worker.engine.sequence import SequenceState
from worker.models.interface import Capacity

# A chat's next turn repeats this prompt, except perhaps for so many tokens at its end, which open the model's turn.
TURN_OPENING_TOKENS = 8


class CacheObserver(Protocol):
    """Is told what becomes of sequences' pages, as the KV store is."""

    def on_start(self, sequence: SequenceState, reusable_hashes: list[bytes]) -> None:
        """A sequence has got its pages, and what the prefix cache had of them."""

    def on_page_computed(self, sequence: SequenceState, index: int) -> None:
        """A page has been filled, and is in the prefix cache."""

    def on_release(self, sequence: SequenceState) -> None:
        """A sequence has given up its pages, if it had any."""


class CacheManager:
    def __init__(self, capacity: Capacity, share_prefixes: bool) -> None:
        self.allocator = PageAllocator(capacity.num_pages)
        self.windows = WindowPages(capacity) if capacity.num_window_pages else None
        self.states = RecurrentStates(capacity) if capacity.num_states else None
        # These forget the past, so a sequence can be resumed only where they have kept it.
        self._forgetful = [pool for pool in (self.windows, self.states) if pool]
        self._capacity = capacity
        self._share_prefixes = share_prefixes
        self.observer: CacheObserver | None = None

    @property
    def can_rewind(self) -> bool:
        """Whether tokens that have been computed, or half computed, can simply be computed again."""
        return not self._forgetful

    @property
    def usage(self) -> float:
        """The share of the pages that sequences hold, in the fullest pool."""
        pools = [self.allocator, self.windows.allocator] if self.windows else [self.allocator]
        return max(1 - pool.num_free / pool.num_pages for pool in pools)

    def try_to_start(self, sequence: SequenceState, running: Sequence[SequenceState]) -> bool:
        """Give a sequence the pages for its tokens, from the prefix cache as far as that has them."""
        # Leave each running sequence a page to grow by, or the newcomer would be preempted at once.
        spare = len(running)
        if self.windows and not self.windows.has_room([*running, sequence], spare):
            return False
        page_size = self._capacity.page_size
        hashes = self._reusable_hashes(sequence)
        found = self.allocator.find(hashes)
        num_shared = len(found)
        while num_shared and not all(pool.can_resume(hashes, num_shared) for pool in self._forgetful):
            num_shared -= 1

        num_new = self._capacity.pages_for(len(sequence.tokens)) - num_shared
        try:
            sequence.pages = self.allocator.take(num_new, found[:num_shared], spare)
        except OutOfPages:
            return False
        sequence.num_computed = num_shared * page_size
        for pool in self._forgetful:
            pool.resume(sequence, hashes[:num_shared])
        # Where it parts from an earlier prompt, as after a system prompt, later ones may too.
        sequence.resume_points.add(len(found) * page_size)
        sequence.resume_points.add((len(sequence.tokens) - TURN_OPENING_TOKENS) // page_size * page_size)
        if self.observer:
            self.observer.on_start(sequence, hashes)
        return True

    def skip_to(self, sequence: SequenceState, length: int) -> None:
        """Move a settled sequence on to a page boundary without computing. The caller fills its pages and its state."""
        page_size = self._capacity.page_size
        skipped = range(sequence.num_computed // page_size, length // page_size)
        sequence.num_computed = length
        sequence.resume_points.add(length)
        for pool in self._forgetful:
            pool.release(sequence)
            pool.start_blank(sequence)
        for index in skipped:
            self._add_to_cache(sequence, index)

    def note_branch_points(self, sequence: SequenceState, others: Sequence[SequenceState]) -> None:
        """Have sequences that are yet to compute some of a new one's prefix keep what it needs to resume from there."""
        if self._forgetful:
            hashes = self._reusable_hashes(sequence)
            for other in others:
                length = self._common_length(hashes, other)
                if length > other.num_computed:
                    other.resume_points.add(length)

    def prefix_is_coming(self, sequence: SequenceState, others: Sequence[SequenceState]) -> bool:
        """Say whether another sequence is about to compute more of this one's prefix."""
        hashes = self._reusable_hashes(sequence)
        # Where more than pages is needed, those that are cached may be of no use.
        num_cached = 0 if self._forgetful else len(self.allocator.find(hashes)) * self._capacity.page_size
        prefilling = [other for other in others if other.is_prefilling]
        return any(self._common_length(hashes, other) > max(num_cached, other.num_computed) for other in prefilling)

    def settle(self, running: Sequence[SequenceState]) -> None:
        """Take back what the last step has left over. This comes first in planning a step."""
        for pool in self._forgetful:
            for sequence in running:
                pool.settle(sequence)

    def extend(self, ends: Sequence[tuple[SequenceState, int]]) -> None:
        """Give sequences the window pages and states for a step that takes each to a length. This cannot fail."""
        for pool in self._forgetful:
            for sequence, end in ends:
                pool.extend(sequence, end)
        if self.states and self._share_prefixes:
            for sequence, end in ends:
                self.states.add_snapshots(sequence, end)

    def try_to_add_drafts(self, sequence: SequenceState, count: int, spare: int) -> bool:
        """Give a sequence room for some drafts, if `spare` pages are then left."""
        if self.states and self.states.allocator.num_free < count:
            return False
        length = len(sequence.tokens) + count
        num_new = self._capacity.pages_for(length) - len(sequence.pages)
        if num_new > 0:
            try:
                sequence.pages += self.allocator.take(num_new, spare=spare)
            except OutOfPages:
                return False
        if self.windows:
            self.windows.extend(sequence, length)
        if self.states:
            self.states.add_drafts(sequence, count)
        return True

    def add_computed_page(self, sequence: SequenceState, index: int) -> None:
        """Share a page that a sequence has just filled, and the state at its end."""
        self._add_to_cache(sequence, index)
        if self.observer:
            self.observer.on_page_computed(sequence, index)

    def release(self, sequence: SequenceState) -> None:
        self.allocator.release(sequence.pages)
        sequence.pages = []
        for pool in self._forgetful:
            pool.release(sequence)
        if self.observer:
            self.observer.on_release(sequence)

    def _add_to_cache(self, sequence: SequenceState, index: int) -> None:
        page_size = self._capacity.page_size
        digest = sequence.page_hashes(page_size)[index]
        self.allocator.add_to_cache(sequence.pages[index], digest)
        if self.windows:
            self.windows.add_to_cache(sequence, index, digest)
        if self.states and self._share_prefixes:
            self.states.add_to_cache(sequence, (index + 1) * page_size, digest)

    def _reusable_hashes(self, sequence: SequenceState) -> list[bytes]:
        """Return the hashes of the pages that a sequence may take from the prefix cache."""
        if not self._share_prefixes:
            return []
        # A position whose logits are needed must be computed: the last, and those still to be scored.
        num_reusable = len(sequence.tokens) - 1 if sequence.num_scored is None else sequence.num_scored
        page_size = self._capacity.page_size
        return sequence.page_hashes(page_size)[: num_reusable // page_size]

    def _common_length(self, hashes: list[bytes], other: SequenceState) -> int:
        """Count the tokens in the pages that another sequence has in common with these. A hash covers all before it."""
        other_hashes = other.page_hashes(self._capacity.page_size)
        indices = range(min(len(hashes), len(other_hashes)))
        num_pages = bisect_left(indices, True, key=lambda index: hashes[index] != other_hashes[index])
        return num_pages * self._capacity.page_size
