"""Drafts with a second, small model, which follows the served sequences at its own pace.

It has its own scheduler, cache and prefix cache. So it may have any kind of cache, nothing that happens to the served
model's pages concerns it, and it costs nothing while it is not asked. Of a long text it reads only the start and the
end, which bounds its memory and the time to catch up.
"""

import time
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field

import torch
from torch import Tensor

from common.generation import StepReport
from worker.engine.draft_policy import DraftCosts, DraftRecord
from worker.engine.request_state import RequestState
from worker.engine.scheduler import Scheduler, Work
from worker.engine.sequence import SequenceState
from worker.kernels.batch import NO_SLOT, Chunk
from worker.models.interface import ModelRunner

PROMPT_TOKENS_PER_OUTPUT_TOKEN = 8  # the most that it pays to read for each token that may still be generated
START_SHARE = 1 / 32  # of its context: the start of a text, which attention relies on, is never left out


@dataclass(eq=False)
class _Follower:
    """A served sequence, as the draft model sees it."""

    state: RequestState
    record: DraftRecord = field(default_factory=DraftRecord)
    sequence: SequenceState | None = None  # while the draft model's scheduler has it
    num_left_out: int = 0  # tokens after its start
    drafted_at: int = 0  # the served sequence's length
    drafts: list[int] = field(default_factory=list)
    doubts: list[float] = field(default_factory=list)
    num_reusable: int = 0  # of the last drafts: those that were right, and that the cache has

    @property
    def length(self) -> int:
        return len(self.state.sequence.tokens) - self.num_left_out

    def judge_drafts(self) -> None:
        """Compare the last drafts with the tokens that have come since."""
        actual = self.state.sequence.tokens[self.drafted_at : self.drafted_at + len(self.drafts)]
        num_hits = next((index for index, token in enumerate(actual) if token != self.drafts[index]), len(actual))
        self.record.learn(self.doubts[: len(actual)], num_hits)
        # The last draft was never an input, and the last token must be one.
        self.num_reusable = min(num_hits, max(0, len(actual) - 1))
        self.drafts = []
        self.doubts = []


class DraftModel:
    def __init__(self, model: ModelRunner, served: ModelRunner, share_prefixes: bool) -> None:
        self.model = model
        self.scheduler = Scheduler(model.capacity, share_prefixes=share_prefixes)
        self._vocab_size = min(model.vocab_size, served.vocab_size)  # either may be padded, or have further tokens
        self._costs = DraftCosts(served.capacity.max_drafting_step)
        self._followers: dict[RequestState, _Follower] = {}
        self._scheduled: dict[SequenceState, _Follower] = {}

    def propose(self, states: Sequence[RequestState], room: int) -> dict[RequestState, list[int]]:
        """Draft for the sequences that a step decodes, as far as that pays, and `room` tokens at most."""
        if not 0 < len(states) <= min(room, self.model.capacity.max_sequences):
            return {}
        cost = self._costs.of_one_draft(len(states))
        limits = {}
        for state in states:
            follower = self._updated_follower(state)
            if self._wants_drafts(follower, cost):
                limits[follower] = min(state.max_drafts, room // len(states))
        if not limits:
            return {}
        try:
            self._draft(limits, cost)
        except torch.OutOfMemoryError:  # the step may still fit
            self._keep_only({})
        return {follower.state: follower.drafts for follower in limits}

    def record_step(self, report: StepReport) -> None:
        if report.method == "decode":
            self._costs.step_times_s.append(report.forward_s)

    def remove(self, state: RequestState) -> None:
        if follower := self._followers.pop(state, None):
            self._unschedule(follower)

    def _updated_follower(self, state: RequestState) -> _Follower:
        if state not in self._followers:
            self._followers[state] = _Follower(state)
        follower = self._followers[state]
        if follower.drafts:
            follower.judge_drafts()
            follower.record.pause_if_losing(len(state.sequence.tokens), self._costs.of_one_draft(num_sequences=1))
        return follower

    def _wants_drafts(self, follower: _Follower, cost: float) -> bool:
        state = follower.state
        if not follower.record.wants_first_draft(len(state.sequence.tokens), cost):
            return False
        if len(state.propose_drafts()) == state.max_drafts:  # prompt lookup has them for free
            return False
        if follower.sequence:
            num_unread = follower.length - follower.sequence.num_computed
        else:
            num_unread = min(follower.length, self.model.capacity.max_length // 2)
        return num_unread <= PROMPT_TOKENS_PER_OUTPUT_TOKEN * state.num_tokens_left

    def _draft(self, limits: Mapping[_Follower, int], cost: float) -> None:
        """Read the sequences' new tokens, and go on greedily. One with much to read gets drafts in a later step."""
        self._keep_only(limits)
        for follower in limits:
            self._catch_up(follower)
        plan = self.scheduler.plan()
        if not plan:
            return
        chunks = [
            sequence.next_chunk(count, [], num_logits=int(count == sequence.num_pending)) for sequence, count in plan
        ]
        guesses = self._run(chunks)
        for work in plan:
            self.scheduler.record(work)

        sequences = [sequence for sequence, _ in plan if not sequence.num_pending]
        most_drafts = {sequence: self._reserve(sequence, limits[self._scheduled[sequence]]) for sequence in sequences}
        while sequences:
            going_on = []
            for sequence, (token, doubt) in zip(sequences, guesses, strict=True):
                follower = self._scheduled[sequence]
                follower.drafted_at = len(follower.state.sequence.tokens)
                follower.drafts.append(token)
                follower.doubts.append(doubt)
                has_room = len(follower.drafts) < most_drafts[sequence]
                if has_room and follower.record.wants_another_draft(follower.doubts, cost):
                    going_on.append(sequence)
            sequences = going_on
            if sequences:
                guesses = self._run([_last_draft(sequence, self._scheduled[sequence].drafts) for sequence in sequences])

    def _catch_up(self, follower: _Follower) -> None:
        """Give the draft model's sequence the served one's new tokens."""
        is_too_long = follower.length + follower.state.max_drafts > self.model.capacity.max_length
        if is_too_long:
            self._unschedule(follower)
        if sequence := follower.sequence:
            new_tokens = follower.state.sequence.tokens[len(sequence.tokens) + follower.num_left_out :]
            sequence.tokens += self._known(new_tokens)
            self.scheduler.record(Work(sequence, follower.num_reusable))
            if len(new_tokens) > self.model.capacity.page_size:  # a running sequence gets only one page a step
                self.scheduler.restart(sequence)
        else:
            self._schedule(follower, may_keep_cut=bool(follower.drafted_at) and not is_too_long)
        follower.num_reusable = 0

    def _schedule(self, follower: _Follower, may_keep_cut: bool) -> None:
        tokens = follower.state.sequence.tokens
        context = self.model.capacity.max_length
        if not may_keep_cut:
            # In large strides, so that a conversation's next turn is often cut alike, and found in the prefix cache.
            excess = max(0, len(tokens) - context // 2)
            follower.num_left_out = excess + -excess % (context // 4)
        start = int(context * START_SHARE)
        kept = tokens[:start] + tokens[start + follower.num_left_out :]
        sequence = follower.sequence = SequenceState(follower.state.sequence.id, self._known(kept))
        if salt := follower.state.request.cache_salt:
            sequence.salt(0, salt.encode())
        self._scheduled[sequence] = follower
        self.scheduler.add(sequence)

    def _keep_only(self, followers: Mapping[_Follower, int]) -> None:
        """Take the pages of all others away. Should they come back, the prefix cache has most of those."""
        for follower in [follower for follower in self._scheduled.values() if follower not in followers]:
            self._unschedule(follower)

    def _unschedule(self, follower: _Follower) -> None:
        if follower.sequence:
            self.scheduler.remove(follower.sequence)
            del self._scheduled[follower.sequence]
            follower.sequence = None

    def _reserve(self, sequence: SequenceState, num_drafts: int) -> int:
        """Take room for some drafts, and return how many can be made. The last needs none."""
        num_inputs = min(num_drafts - 1, self.model.capacity.max_length - len(sequence.tokens))
        has_room = self.scheduler.cache.try_to_add_drafts(sequence, num_inputs, spare=0)
        return 1 + num_inputs if has_room else 1

    def _known(self, tokens: list[int]) -> list[int]:
        return [token if token < self._vocab_size else 0 for token in tokens]

    def _run(self, chunks: list[Chunk]) -> list[tuple[int, float]]:
        """Run one pass, and return the likeliest token and its doubt for each chunk that has logits."""
        began_at = time.perf_counter()
        logits = self.model.forward(chunks)
        guesses = _likeliest(logits[:, : self._vocab_size]) if len(logits) else []
        if all(len(chunk.tokens) <= 2 for chunk in chunks):
            self._costs.pass_times_s.append(time.perf_counter() - began_at)
        return guesses


def _last_draft(sequence: SequenceState, drafts: list[int]) -> Chunk:
    """Return the input that leads from the last of some drafts to the next."""
    end = len(sequence.tokens) + len(drafts)
    states = sequence.states
    return Chunk(
        tokens=drafts[-1:],
        start=end - 1,
        pages=sequence.pages,
        window_pages=sequence.window_pages,
        state_slot=states.get(end - 1, NO_SLOT),
        saved_states=[(end, states[end])] if states else (),
    )


def _likeliest(logits: Tensor) -> list[tuple[int, float]]:
    probabilities = logits.softmax(dim=1, dtype=torch.float32)
    if logits.is_cpu:  # numpy's argmax is vectorized
        rows = probabilities.numpy()
        return [(token, 1 - float(row[token])) for row, token in zip(rows, rows.argmax(axis=1).tolist(), strict=True)]
    highest, tokens = probabilities.max(dim=1)
    pairs = torch.stack([tokens.float(), highest], dim=1).tolist()  # in one copy
    return [(int(token), 1 - probability) for token, probability in pairs]
