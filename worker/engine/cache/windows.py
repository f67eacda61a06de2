"""The pages of sliding-window layers, which a sequence gives back as its window moves on."""

from collections.abc import Sequence

from worker.engine.cache.page_allocator import PageAllocator
from worker.engine.sequence import SequenceState
from worker.models.interface import Capacity


class WindowPages:
    """A sequence takes these pages only for the step at hand, so `has_room` must hold for all that run."""

    def __init__(self, capacity: Capacity) -> None:
        self.allocator = PageAllocator(capacity.num_window_pages)
        self._capacity = capacity
        # It stands in a page table for those that were given back. Kernels may read it, and give it no weight.
        self._null_page = capacity.num_window_pages

    def has_room(self, sequences: Sequence[SequenceState], spare: int = 0) -> bool:
        """Say whether any step of these sequences would find its pages, drafts included."""
        capacity = self._capacity
        most = capacity.window_pages_per_sequence
        needed = sum(min(most, capacity.pages_for(len(sequence.tokens)) + 1) for sequence in sequences)
        return needed + capacity.window_pages_per_step + spare <= self.allocator.num_pages

    def can_resume(self, hashes: list[bytes], num_pages: int) -> bool:
        """Say whether the prefix cache has the window at the end of this many pages."""
        in_window = range(self.first_page(num_pages * self._capacity.page_size), num_pages)
        return all(hashes[index] in self.allocator for index in reversed(in_window))

    def resume(self, sequence: SequenceState, hashes: list[bytes]) -> None:
        first = self.first_page(sequence.num_computed)
        shared = self.allocator.take(0, shared=self.allocator.find(hashes[first:]))
        sequence.window_pages = [self._null_page] * first + shared

    def start_blank(self, sequence: SequenceState) -> None:
        """Take new pages for the window at which a sequence stands, which the caller fills."""
        sequence.window_pages = [self._null_page] * self.first_page(sequence.num_computed)
        self.extend(sequence, sequence.num_computed)

    def settle(self, sequence: SequenceState) -> None:
        """Give back the pages that have left the window, and those that only rejected drafts have written to."""
        pages = sequence.window_pages
        num_used = self._capacity.pages_for(sequence.num_computed)
        self.allocator.release(pages[num_used:])
        del pages[num_used:]
        for index in reversed(range(self.first_page(sequence.num_computed))):
            if pages[index] == self._null_page:
                break
            # One long prompt must not push every other sequence's window out of the prefix cache.
            self.allocator.release([pages[index]], evict_first=not self._serves_resume_point(sequence, index))
            pages[index] = self._null_page

    def extend(self, sequence: SequenceState, length: int) -> None:
        """Take the pages for all positions up to `length`."""
        sequence.window_pages += self.allocator.take(self._capacity.pages_for(length) - len(sequence.window_pages))

    def add_to_cache(self, sequence: SequenceState, index: int, digest: bytes) -> None:
        if sequence.window_pages[index] != self._null_page:
            self.allocator.add_to_cache(sequence.window_pages[index], digest)

    def release(self, sequence: SequenceState) -> None:
        self.allocator.release([page for page in sequence.window_pages if page != self._null_page])
        sequence.window_pages = []

    def first_page(self, position: int) -> int:
        """Return the index of the first page that a token at this position attends to."""
        return max(0, position + 1 - self._capacity.window) // self._capacity.page_size

    def _serves_resume_point(self, sequence: SequenceState, index: int) -> bool:
        page_size = self._capacity.page_size
        return any(self.first_page(length) <= index < length // page_size for length in sequence.resume_points)
