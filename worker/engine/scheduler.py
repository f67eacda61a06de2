"""Decides which tokens the next step computes: chunked prefill, prefix caching, and preemption by recomputation.

It works on integers, and needs no model.
"""

import logging
from bisect import insort
from dataclasses import dataclass
from itertools import groupby
from operator import attrgetter
from typing import NamedTuple

from common.generation import Budget
from worker.engine.cache.manager import CacheManager
from worker.engine.sequence import Priority, SequenceState
from worker.models.interface import Capacity

UNLIMITED = 2**31
MIN_PACED_CHUNK = 16
MIN_WINDOW_PAGES = 2  # that a new sequence is counted for, however short it is
_PRIORITY = attrgetter("priority")

log = logging.getLogger(__name__)


class Work(NamedTuple):
    sequence: SequenceState
    num_tokens: int


@dataclass
class _PrefillBudget:
    """The prompt tokens that a step can still take."""

    capacity: Capacity
    max_tokens: int
    num_taken: int = 0
    num_scored: int = 0  # of those, the ones whose logits are kept

    def take(self, sequence: SequenceState, most: int) -> int:
        """Take the next chunk of a sequence's prompt, and return its length."""
        count = min(sequence.num_pending, most, max(0, self.max_tokens - self.num_taken))
        if sequence.is_scoring:
            count = min(count, self.capacity.max_scored_tokens - self.num_scored)
        # Only a step's first chunk may exceed the budget, or a long span could never run.
        count = sequence.fit_to_spans(count, may_grow=self.num_taken == 0)
        self.num_taken += count
        if sequence.is_scoring:
            self.num_scored += count
        return count


class Scheduler:
    """`waiting` and `running` are in order of priority, and within that old before young."""

    def __init__(self, capacity: Capacity, *, share_prefixes: bool = True) -> None:
        self.capacity = capacity
        self.cache = CacheManager(capacity, share_prefixes)
        self.allocator = self.cache.allocator
        self.waiting: list[SequenceState] = []  # these hold no pages
        self.running: list[SequenceState] = []
        self.num_admissions = 0
        self.num_preemptions = 0
        self.num_background_tokens = 0
        self.step_limit = UNLIMITED  # in tokens: lowered when a step runs out of memory
        self.paced_step_tokens = UNLIMITED  # the size that a step should keep to while streams wait for it

    def add(self, sequence: SequenceState) -> None:
        self.cache.note_branch_points(sequence, self.running + self.waiting)
        insort(self.waiting, sequence, key=_PRIORITY)

    def remove(self, sequence: SequenceState) -> None:
        self._list_of(sequence).remove(sequence)
        self.cache.release(sequence)
        sequence.num_computed = 0
        sequence.model_state.clear()

    def restart(self, sequence: SequenceState) -> None:
        """Take a sequence's pages away. Its tokens are prefilled again, from the prefix cache as far as that lasts."""
        self.remove(sequence)
        self.waiting = sorted([sequence, *self.waiting], key=_PRIORITY)

    def rewind(self) -> None:
        """Have the running sequences do again what a failed step has left unfinished."""
        for sequence in self.running[::-1]:
            if self.cache.can_rewind:  # one that got no token needs its last logits again
                sequence.num_computed = min(sequence.num_computed, len(sequence.tokens) - 1)
            else:
                self.restart(sequence)

    def shrink_after_oom(self, plan: list[Work]) -> bool:
        """Have a step that ran out of memory done again in smaller ones. Return False if it cannot be smaller."""
        self.rewind()
        if self.step_limit <= 1:
            return False
        num_tokens = _num_tokens(plan)
        self.step_limit = max(1, min(num_tokens, self.step_limit) // 2)
        log.warning("A step of %d tokens ran out of memory, and is tried again smaller", num_tokens)
        return True

    def reprioritize(self, sequence: SequenceState, priority: Priority) -> None:
        sequence.priority = priority
        self._list_of(sequence).sort(key=_PRIORITY)

    def plan(self) -> list[Work]:
        """List the next step's work: decodes first, then chunks of prompts. Those with one adapter are together."""
        self.cache.settle(self.running)
        self._grow_running()
        self._admit_waiting()
        plan: list[Work] = []
        prefill = _PrefillBudget(self.capacity, self._prefill_limit())
        for priority, sequences in groupby(self.running, _PRIORITY):
            tokens_left = self._token_allowance(priority, plan)
            for sequence in sequences:
                if sequence.is_loading:
                    continue
                if sequence.is_prefilling:
                    count = prefill.take(sequence, most=tokens_left)
                else:
                    count = min(sequence.num_pending, tokens_left)
                if count > 0:
                    plan.append(Work(sequence, count))
                    tokens_left = max(0, tokens_left - count)
            if priority is Priority.ALONE:
                break
        self.cache.extend([(sequence, sequence.num_computed + count) for sequence, count in plan])
        return sorted(plan, key=lambda work: (work.sequence.is_prefilling, work.sequence.adapter))

    def room_for_drafts(self, plan: list[Work]) -> int:
        """Return the number of tokens that drafts may add to a step."""
        return min(self.capacity.max_drafting_step, self.step_limit) - _num_tokens(plan)

    def may_have_drafts(self, sequence: SequenceState) -> bool:
        """Say whether a sequence decodes, and has the highest priority here."""
        return not sequence.is_prefilling and sequence.priority is self.running[0].priority

    def schedule_drafts(self, plan: list[Work], num_proposed: list[int]) -> list[int]:
        """Say how many of each work's drafts are run. They get only the tokens and pages that nothing else wants."""
        tokens_left = self.room_for_drafts(plan)
        counts = []
        for work, proposed in zip(plan, num_proposed, strict=True):
            count = min(proposed, tokens_left)
            if count > 0 and self._reserve_for_drafts(work.sequence, count):
                counts.append(count)
                tokens_left -= count
            else:
                counts.append(0)
        return counts

    def record(self, work: Work) -> None:
        """Note that the work was done, and share the pages that it filled."""
        sequence = work.sequence
        page_size = self.capacity.page_size
        full_pages_before = sequence.num_computed // page_size
        sequence.num_computed += work.num_tokens
        if sequence.priority is Priority.BACKGROUND:
            self.num_background_tokens += work.num_tokens
        for index in range(full_pages_before, sequence.num_computed // page_size):
            self.cache.add_computed_page(sequence, index)

    def budget(self, priority: Priority) -> Budget:
        """Say how much new work of a priority the next step could take. Work of a lower one would make way."""
        capacity = self.capacity
        ahead = [sequence for sequence in self.running + self.waiting if sequence.priority <= priority]
        if not ahead:  # even a sequence that is too long is taken, to be told so
            return Budget(capacity.max_sequences, capacity.max_prefill_tokens, UNLIMITED)

        num_sequences = capacity.max_sequences - len(ahead)
        num_background = sum(sequence.priority is Priority.BACKGROUND for sequence in ahead)
        if priority is Priority.BACKGROUND and num_background < len(ahead):
            # Beside interactive work, more would only crawl here. They are left to other workers.
            num_sequences = min(num_sequences, capacity.max_background_tokens - num_background)
        if self.cache.windows and not self.cache.windows.has_room(ahead, spare=len(ahead) + MIN_WINDOW_PAGES):
            num_sequences = 0

        pages_held = len({page for sequence in ahead for page in sequence.pages})
        pages_owed = sum(capacity.pages_for(len(sequence.tokens)) for sequence in ahead if not sequence.pages)
        pages_to_grow = len(ahead)
        free_pages = capacity.num_pages - pages_held - pages_owed - pages_to_grow
        prefill_tokens = capacity.max_prefill_tokens - _num_to_prefill(ahead)
        return Budget(num_sequences, prefill_tokens, free_pages * capacity.page_size)

    def _list_of(self, sequence: SequenceState) -> list[SequenceState]:
        return self.running if sequence.pages else self.waiting

    def _prefill_limit(self) -> int:
        """Return the most prompt tokens for the next step. However it is paced, prompts get at least half of it."""
        num_streams = sum(
            not sequence.is_prefilling and sequence.priority is not Priority.BACKGROUND for sequence in self.running
        )
        if not num_streams:
            return self.capacity.max_prefill_tokens
        paced = max(MIN_PACED_CHUNK, num_streams, self.paced_step_tokens - num_streams)
        return min(paced, self.capacity.max_prefill_tokens)

    def _token_allowance(self, priority: Priority, plan: list[Work]) -> int:
        """Return the tokens that work of a priority may add to a plan that holds the higher ones."""
        num_planned = _num_tokens(plan)
        allowance = max(0, self.step_limit - num_planned)
        if priority is Priority.BACKGROUND and plan:  # few enough that interactive sequences hardly feel them
            return min(allowance, max(self.capacity.max_background_tokens, num_planned // 4))
        return allowance

    def _reserve_for_drafts(self, sequence: SequenceState, count: int) -> bool:
        """Give a sequence the pages for some drafts, if it may have any and they can be spared."""
        return self.may_have_drafts(sequence) and self.cache.try_to_add_drafts(sequence, count, spare=len(self.running))

    def _grow_running(self) -> None:
        """Give a page to each sequence whose new token needs one, at the cost of the last in line."""
        for sequence in self.running:  # preemption only shortens the list from its end
            if len(sequence.pages) >= self.capacity.pages_for(len(sequence.tokens)):
                continue
            while sequence.pages and self.allocator.num_free == 0:
                self._preempt_last()
            if sequence.pages:  # or else it was the last in line itself
                sequence.pages += self.allocator.take(1)
        while self.cache.windows and not self.cache.windows.has_room(self.running):
            self._preempt_last()

    def _admit_waiting(self) -> None:
        """Start waiting sequences while the next step can prefill them, preempting those of a lower priority."""
        for sequence in list(self.waiting):
            ahead = [other for other in self.running if other.priority <= sequence.priority]
            if _num_to_prefill(ahead) >= self.capacity.max_prefill_tokens:
                return
            if self.cache.prefix_is_coming(sequence, ahead):
                continue
            while not self._try_to_start(sequence):
                can_preempt = len(self.running) > len(ahead)
                if not can_preempt:
                    return
                self._preempt_last()

    def _try_to_start(self, sequence: SequenceState) -> bool:
        if len(self.running) >= self.capacity.max_sequences or not self.cache.try_to_start(sequence, self.running):
            return False
        if sequence.num_cached is None:
            sequence.num_cached = sequence.num_computed
        self.num_admissions += 1
        self.waiting.remove(sequence)
        insort(self.running, sequence, key=_PRIORITY)
        return True

    def _preempt_last(self) -> None:
        self.restart(self.running[-1])
        self.num_preemptions += 1


def _num_tokens(plan: list[Work]) -> int:
    return sum(work.num_tokens for work in plan)


def _num_to_prefill(sequences: list[SequenceState]) -> int:
    return sum(sequence.num_pending for sequence in sequences if sequence.is_prefilling)
