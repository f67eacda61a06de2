"""The slots of recurrent states.

A state cannot be cut back to an earlier token, as a KV cache can. So a step saves it wherever the sequence may go on
from: after each draft, and as a snapshot for the prefix cache, at page boundaries.
"""

from worker.engine.cache.page_allocator import PageAllocator
from worker.engine.sequence import SequenceState
from worker.models.interface import Capacity


class RecurrentStates:
    """Between steps a sequence holds one slot, and a step needs at most one more. Drafts and snapshots get the rest."""

    def __init__(self, capacity: Capacity) -> None:
        assert capacity.num_states >= 2 * capacity.max_sequences
        self.allocator = PageAllocator(capacity.num_states)
        self._page_size = capacity.page_size

    def can_resume(self, hashes: list[bytes], num_pages: int) -> bool:
        """Say whether there is a snapshot at the end of this many pages."""
        return hashes[num_pages - 1] in self.allocator

    def resume(self, sequence: SequenceState, hashes: list[bytes]) -> None:
        if hashes:
            (slot,) = self.allocator.take(0, shared=self.allocator.find(hashes[-1:]))
            sequence.states = {sequence.num_computed: slot}

    def start_blank(self, sequence: SequenceState) -> None:
        """Take a new slot for the state at which a sequence stands, which the caller fills."""
        (sequence.states[sequence.num_computed],) = self.allocator.take(1)

    def settle(self, sequence: SequenceState) -> None:
        """Give back all states but the one that the sequence goes on from."""
        for length in sequence.states.keys() - {sequence.num_computed}:
            self.allocator.release([sequence.states.pop(length)])

    def extend(self, sequence: SequenceState, length: int) -> None:
        """Take a slot for the state at `length`. The current one is updated in place, unless it is a snapshot."""
        current = sequence.states.get(sequence.num_computed)
        if current is not None and self.allocator.is_private(current):
            (sequence.states[length],) = self.allocator.take(0, shared=[current])
        else:
            (sequence.states[length],) = self.allocator.take(1)

    def add_snapshots(self, sequence: SequenceState, end: int) -> None:
        """Take any free slots for snapshots before `end`: at resume points, and at the last page boundary."""
        for length in sorted({*sequence.resume_points, end - end % self._page_size}):
            if sequence.num_computed < length < end and self.allocator.num_free:
                (sequence.states[length],) = self.allocator.take(1)

    def add_drafts(self, sequence: SequenceState, count: int) -> None:
        lengths = range(len(sequence.tokens) + 1, len(sequence.tokens) + count + 1)
        sequence.states.update(zip(lengths, self.allocator.take(count), strict=True))

    def add_to_cache(self, sequence: SequenceState, length: int, digest: bytes) -> None:
        """Keep the state at a page boundary as a snapshot, if it was saved. It replaces the sequence's last one."""
        if length not in sequence.states or digest in self.allocator:
            return
        self.allocator.add_to_cache(sequence.states[length], digest)
        if sequence.last_snapshot:
            last_length, last_digest = sequence.last_snapshot
            if last_length not in sequence.resume_points:
                self.allocator.remove_from_cache(last_digest)
        sequence.last_snapshot = length, digest

    def release(self, sequence: SequenceState) -> None:
        self.allocator.release(list(sequence.states.values()))
        sequence.states = {}
