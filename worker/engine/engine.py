"""Continuous batching: many sequences run on one model, and join and leave between its steps.

A step is plan, run, record. Drafts are verified by sampling as usual and comparing, so they never change the output.
On a GPU, a step is planned and launched before the last one's tokens are read, so the device never waits for the host.
"""

import time
from collections.abc import Collection, Iterable
from dataclasses import replace
from typing import TYPE_CHECKING, NamedTuple

import torch
from torch import Tensor

from common.generation import GenerationRequest, StepReport, Token
from worker.engine.detokenizer import Vocabulary
from worker.engine.draft_model import DraftModel
from worker.engine.drafting import run_drafter
from worker.engine.failures import NO_MEMORY, NOT_FINITE, UNKNOWN_TOKEN, Failure, check_request
from worker.engine.late_masks import LateMasks
from worker.engine.outcomes import Outcomes
from worker.engine.request_state import RequestState
from worker.engine.sampling.kernel_check import load_sampling_kernel
from worker.engine.sampling.logits_processors import to_device
from worker.engine.sampling.mask_threads import Constraint, MaskThreads
from worker.engine.sampling.sampler import PendingSample, SampledToken
from worker.engine.sampling.thinking import ThoughtCloser
from worker.engine.sampling.token_mask import NoTokenAllowed, TokenMask
from worker.engine.sampling.token_rules import RecentRules
from worker.engine.scheduler import Scheduler, Work
from worker.engine.sequence import Priority, SequenceState
from worker.kernels.batch import Chunk
from worker.models.context import MultimodalInputs
from worker.models.interface import ChunkFailed, Drafter, ModelRunner

if TYPE_CHECKING:  # the engine runs without the store's dependencies
    from worker.engine.store.kv_store import KvStore

Outcome = tuple[str, Token | Failure]  # with its sequence's id


class ScheduledChunk(NamedTuple):
    state: RequestState
    work: Work
    chunk: Chunk  # the work's tokens, and then any drafts


class PendingStep(NamedTuple):
    """A forward pass that has been launched."""

    chunks: list[ScheduledChunk]
    logits: Tensor
    report: StepReport
    launched_at: float


class DueToken(NamedTuple):
    """A token that is to be sampled from one row of the logits. The next rows are those of its unverified drafts."""

    state: RequestState
    row: int
    drafts: list[int]


class Engine:
    """Not thread-safe: one call at a time."""

    def __init__(
        self,
        model: ModelRunner,
        vocabulary: Vocabulary,
        *,
        share_prefixes: bool = True,
        adapters: Iterable[str] = (),
        drafter: Drafter | None = None,
        draft_model: ModelRunner | None = None,
    ) -> None:
        self.scheduler = Scheduler(model.capacity, share_prefixes=share_prefixes)
        self.model = model
        self.vocabulary = vocabulary
        self.last_step: StepReport | None = None
        self.store: KvStore | None = None  # it is made for the scheduler, and so is set afterwards
        self.draft_model = DraftModel(draft_model, model, share_prefixes) if draft_model else None
        self.adapter_numbers = {name: number for number, name in enumerate([None, *adapters])}
        self._drafter = drafter
        self._sampling_kernel = load_sampling_kernel(model.placement, model.vocab_size)
        self._states: dict[str, RequestState] = {}
        self._plan: list[Work] = []  # of the step that was launched last
        self._pending: PendingStep | None = None
        self._outcomes = Outcomes()  # of the current step
        self._rules = RecentRules(vocabulary.eos_ids, model.vocab_size)
        self._mask_threads = MaskThreads()
        self._late = LateMasks(self._mask_threads)
        self._num_steps = 0
        self._finished_at = 0.0  # of the last step

    def __len__(self) -> int:
        return len(self._states)

    @property
    def num_accepted_drafts(self) -> int:
        return self._outcomes.num_accepted_drafts

    def progress(self) -> object:
        """Return what keeps changing unless a step is stuck, even with only masks to wait for. For any thread."""
        return self._num_steps, self.model.progress(), self.draft_model and self.draft_model.model.progress()

    def add(
        self,
        id_: str,
        request: GenerationRequest,
        generated: Collection[int] = (),
        priority: Priority = Priority.INTERACTIVE,
        constraint: Constraint | None = None,
        mm_inputs: MultimodalInputs | None = None,
    ) -> Failure | None:
        """Start a sequence, or carry on with one that has `generated` some tokens elsewhere.

        `constraint` is the request's grammar, compiled and past those tokens. `mm_inputs` is its images, encoded.
        """
        if failure := check_request(request, len(generated), mm_inputs, self.model, self.adapter_numbers):
            return failure
        try:
            rules = self._rules.rules_of(request)
        except IndexError:
            return UNKNOWN_TOKEN
        capacity = self.model.capacity
        # The request may have been checked against a larger worker, or before there was any.
        max_new_tokens = min(request.max_new_tokens, capacity.max_length - len(request.prompt))
        request = replace(request, max_new_tokens=max_new_tokens)

        sequence = SequenceState(id_, list(request.prompt), priority, self.adapter_numbers[request.adapter])
        closer = ThoughtCloser(request.thinking_budget, self.vocabulary) if request.thinking_budget else None
        mask = TokenMask(request, rules, constraint, self._mask_threads, closer)
        self._states[id_] = RequestState(sequence, request, generated, self.vocabulary, mask, mm_inputs, capacity)
        self.scheduler.add(sequence)
        return None

    def reprioritize(self, id_: str, priority: Priority) -> None:
        if state := self._states.get(id_):
            self.scheduler.reprioritize(state.sequence, priority)

    def remove(self, id_: str) -> None:
        """Drop a sequence, unless it has already ended."""
        if state := self._states.pop(id_, None):
            self.scheduler.remove(state.sequence)
            self._late.drop(state)
            state.mask.cancel()
            if self.draft_model:
                self.draft_model.remove(state)
        if not self._states:
            self._pending = None

    def step(self) -> list[Outcome]:
        """Give a token for each sequence that is past its prompt, and one more for each draft that was accepted.

        A sequence whose grammar's mask is late gets its token from a later step. A GPU works on its next step
        while these tokens are read, become text and are published.
        """
        self.last_step = None
        self._num_steps += 1
        self._late.begin_step()
        try:
            pending = self._pending or self._launch_step()
            self._pending = None
            if pending:
                self._finish_step(pending)
            elif self.store and self.store.is_loading:
                self.store.wait_for_reader()
            else:
                self._late.wait_for_any()
            self._sample_late()
            if self.model.runs_ahead and self._states and not self._pending:
                self._pending = self._launch_step()
            elif self.store:  # no further step may come
                self.store.save()
        except torch.OutOfMemoryError:
            self._recover_from_oom()
        except ChunkFailed as error:
            failed_id = self._plan[error.index].sequence.id
            self._fail(self._states[failed_id], Failure(str(error)))
        return self._take_outcomes()

    def _launch_step(self) -> PendingStep | None:
        """Plan a step, and start its forward pass. There is none if all sequences wait for masks or the store."""
        began_at = time.perf_counter()
        if self.store:
            self.store.save()  # before planning evicts any page
            self.store.load()
        admissions_before = self.scheduler.num_admissions
        self._plan = self.scheduler.plan()
        if not self._plan:
            return None
        chunks = self._make_chunks(self._plan)
        launched_at = time.perf_counter()

        num_admitted = self.scheduler.num_admissions - admissions_before
        has_prefill = num_admitted > 0 or any(work.num_tokens > 1 for work in self._plan)
        report = StepReport(
            method="prefill" if has_prefill else "decode",
            num_sequences=len(self._plan),
            num_tokens=sum(work.num_tokens for work in self._plan),
            num_admitted=num_admitted,
            plan_s=launched_at - began_at,
            forward_s=0,
            detokenize_s=0,
        )
        self._mask_threads.start()
        logits = self.model.forward([scheduled.chunk for scheduled in chunks])
        return PendingStep(chunks, logits, report, launched_at)

    def _make_chunks(self, plan: list[Work]) -> list[ScheduledChunk]:
        """Turn a plan into the model's input, with as many drafts as the scheduler allows."""
        states = [self._states[work.sequence.id] for work in plan]
        from_model = {}
        if self.draft_model:
            drafting = [state for state in states if self.scheduler.may_have_drafts(state.sequence)]
            from_model = self.draft_model.propose(drafting, self.scheduler.room_for_drafts(plan))
        proposals = [from_model.get(state) or state.propose_drafts() for state in states]
        counts = self.scheduler.schedule_drafts(plan, [len(drafts) for drafts in proposals])
        return [
            ScheduledChunk(state, work, state.next_chunk(work.num_tokens, drafts[:count]))
            for state, work, drafts, count in zip(states, plan, proposals, counts, strict=True)
        ]

    def _finish_step(self, pending: PendingStep) -> None:
        """Record a forward pass, and sample from its logits."""
        due = self._record_chunks(pending)
        sampled_ids = self.model.sampled_ids
        # What comes after drafts depends on how many are accepted, so it cannot be planned ahead.
        if self.model.runs_ahead and sampled_ids is not None and not self.model.capacity.max_drafts:
            self._sample_behind_next_step(due, pending.logits, sampled_ids)
        else:
            self._sample_and_verify(due, pending)
        self.scheduler.step_limit += 1  # after running out of memory, steps grow back slowly
        finished_at = time.perf_counter()
        self.last_step = pending.report._replace(forward_s=finished_at - max(pending.launched_at, self._finished_at))
        self._finished_at = finished_at
        if self.draft_model:
            self.draft_model.record_step(self.last_step)
        if self.store:
            self.store.record_step(self.last_step)

    def _sample_behind_next_step(self, due: list[DueToken], logits: Tensor, sampled_ids: Tensor) -> None:
        """Launch the sampling, then the next step with the tokens fed to it on the device, and only then read them."""
        due, sample = self._start_sampling(self._hold_late(due, logits), logits)
        if not sample:
            return
        sampled_ids[: len(due)] = sample.ids
        for row, (state, _, _) in enumerate(due):
            if state.can_plan_past_next_token:
                state.sequence.append_stand_in(row)
        try:
            self._pending = self._launch_step()
        finally:  # the tokens are good even if the next step has run out of memory
            for state, _, _ in due:
                state.sequence.remove_stand_in()
            self._take_tokens(due, sample)
        self._mask_threads.start()

    def _sample_and_verify(self, due: list[DueToken], pending: PendingStep) -> None:
        """Sample one round, and one more for as long as drafts are accepted. Then ask for new drafts."""
        last_rows: dict[RequestState, int] = {}
        while due:
            last_rows |= {token.state: token.row for token in due}
            due = self._sample_round(self._hold_late(due, pending.logits), pending.logits)
        if self._drafter:
            going_on = [state for state in last_rows if self._is_running(state) and state.sequence.num_pending == 1]
            chunks = [(state, chunk) for state, _, chunk in pending.chunks]
            run_drafter(self._drafter, chunks, {state: last_rows[state] for state in going_on}, self.model.capacity)

    def _record_chunks(self, pending: PendingStep) -> list[DueToken]:
        """Tell the scheduler what was computed. Return a token to sample for each sequence that is past its prompt."""
        due = []
        end_row = 0
        for state, work, chunk in pending.chunks:
            first_row = end_row
            end_row += chunk.num_logits
            if not self._is_running(state) or not state.sequence.pages:  # it has left or restarted since the launch
                continue
            self._late.drop(state)  # any logits from before a preemption
            if state.sequence.is_scoring:
                state.score_prompt(chunk, pending.logits[first_row:end_row])
            self.scheduler.record(work)
            if state.sequence.num_pending == 0:
                drafts = list(chunk.tokens[work.num_tokens :])
                due.append(DueToken(state, end_row - 1 - len(drafts), drafts))
        return due

    def _hold_late(self, due: list[DueToken], logits: Tensor) -> list[DueToken]:
        """Return the tokens whose masks are ready. The others keep their logits for later, and lose their drafts."""
        self._late.wait_briefly([token.state for token in due], holds_up_others=len(self._states) > 1)
        ready = []
        for token in due:
            if token.state.mask.is_ready:
                ready.append(token)
            else:
                self._late.hold(token.state, logits[token.row])
        return ready

    def _sample_late(self) -> None:
        """Sample a token for each sequence whose late mask has come."""
        if held := self._late.take_ready():
            due = [DueToken(state, row, drafts=[]) for row, state in enumerate(held)]
            self._sample_round(due, torch.stack(list(held.values())))

    def _sample_round(self, due: list[DueToken], logits: Tensor) -> list[DueToken]:
        """Sample one token for each sequence. Return the next one of those whose token equalled their draft."""
        due, sample = self._start_sampling(due, logits)
        return self._take_tokens(due, sample) if sample else []

    def _start_sampling(self, due: list[DueToken], logits: Tensor) -> tuple[list[DueToken], PendingSample | None]:
        """Ask each sequence how to sample, and launch that. One that allows no token fails, and is left out."""
        kept = []
        rows = []
        for token in due:
            try:
                rows.append(token.state.sampling_row())
            except NoTokenAllowed as error:
                self._fail(token.state, Failure(str(error)))
            else:
                kept.append(token)
        if not kept:
            return [], None
        if len(kept) < len(logits):
            logits = logits[to_device(logits, [token.row for token in kept])]
        return kept, PendingSample(logits, rows, self._sampling_kernel)

    def _take_tokens(self, due: list[DueToken], sample: PendingSample) -> list[DueToken]:
        next_round = []
        for (state, row, drafts), sampled in zip(due, sample.result(), strict=True):
            if sampled is None:
                self._fail(state, NOT_FINITE)
                continue
            goes_on = self._append_token(state, sampled)
            if goes_on and drafts and drafts[0] == sampled.id:
                self.scheduler.record(Work(state.sequence, 1))  # the draft's keys and values are in the cache
                next_round.append(DueToken(state, row + 1, drafts[1:]))
        return next_round

    def _append_token(self, state: RequestState, sampled: SampledToken) -> bool:
        """Give a sequence its token, and say whether it goes on from the pages that it has."""
        self._outcomes.add(state, sampled)
        state.append_token(sampled.id)
        if state.ends_with(sampled.id):
            self.remove(state.sequence.id)
            return False
        state.mask.push(sampled.id)
        if state.has_just_grown_long and self.model.capacity.recomputes_when_long:
            self.scheduler.restart(state.sequence)
            return False
        return True

    def _is_running(self, state: RequestState) -> bool:
        return self._states.get(state.sequence.id) is state

    def _fail(self, state: RequestState, failure: Failure) -> None:
        self._outcomes.add(state, failure)
        self.remove(state.sequence.id)

    def _recover_from_oom(self) -> None:
        """Have what was not finished done again in smaller steps. A step of one token fails its sequence."""
        is_tried_again = self.scheduler.shrink_after_oom(self._plan)
        if not is_tried_again and self._plan and (state := self._states.get(self._plan[0].sequence.id)):
            self._fail(state, NO_MEMORY)

    def _take_outcomes(self) -> list[Outcome]:
        """Turn what this step sampled into text."""
        began_at = time.perf_counter()
        outcomes = self._outcomes.take()
        for id_, outcome in outcomes:
            if isinstance(outcome, Token) and outcome.finish:  # a stop string is found only in the text
                self.remove(id_)
        if self.last_step:
            self.last_step = self.last_step._replace(detokenize_s=time.perf_counter() - began_at)
        return outcomes
