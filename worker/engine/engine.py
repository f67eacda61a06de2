"""Runs many sequences on one model. They join and leave between steps."""

import time
from collections.abc import Collection
from dataclasses import replace
from typing import NamedTuple

from torch import Tensor

from common.generation import Request, StepReport, Token
from worker.engine.adjustments import Row
from worker.engine.detokenizer import Vocabulary
from worker.engine.drafts import Drafter
from worker.engine.grammar import Constraint, GrammarFailed
from worker.engine.output import Output
from worker.engine.sampler import Choice, sample, score
from worker.engine.scheduler import Scheduler, Work
from worker.engine.sequence import Priority, Sequence
from worker.kernels.batch import Chunk
from worker.models.interface import Model


class Failure(NamedTuple):
    """Ends one sequence, and harms no other."""

    message: str


Outcome = tuple[str, Token | Failure]  # with its sequence's id


class _Live(NamedTuple):
    sequence: Sequence
    output: Output
    constraint: Constraint | None
    drafter: Drafter | None


class _Ready(NamedTuple):
    """A sequence that is due a token. The rows after `row` have its logits if the drafts turn out right."""

    live: _Live
    row: int
    drafts: list[int]


class Engine:
    """Not thread-safe: one call at a time."""

    def __init__(self, model: Model, vocabulary: Vocabulary, *, share_prefixes: bool = True) -> None:
        self.scheduler = Scheduler(model.capacity, share_prefixes=share_prefixes)
        self.model = model
        self.vocabulary = vocabulary
        self.last_step: StepReport | None = None
        self.num_accepted_drafts = 0
        self._live: dict[str, _Live] = {}

    def __len__(self) -> int:
        return len(self._live)

    def add(
        self,
        id_: str,
        request: Request,
        generated: Collection[int] = (),
        priority: Priority = Priority.INTERACTIVE,
        constraint: Constraint | None = None,
    ) -> Failure | None:
        """Start a sequence, or carry on with one that has `generated` some tokens elsewhere.

        `constraint` is the request's grammar, compiled and past those tokens.
        """
        length, limit = len(request.prompt) + len(generated), self.model.capacity.max_length
        if length >= limit:
            return Failure(f"the sequence has {length} tokens, but this worker holds at most {limit} with its output")
        ids = [*request.prompt, *(token_id for token_id, _ in request.sampling.logit_bias)]
        if not request.prompt or min(ids) < 0 or max(ids) >= self.model.vocab_size:
            return Failure("the prompt is empty, or a token is outside the model's vocabulary")
        # The request may have been checked against a larger worker, or before there was any.
        request = replace(request, max_new_tokens=min(request.max_new_tokens, limit - len(request.prompt)))
        sequence, output = Sequence(id_, list(request.prompt), priority), Output(request, self.vocabulary)
        if request.score_prompt and not generated:
            sequence.num_scored = 0
        for token_id in generated:
            sequence.tokens.append(token_id)
            output.push(Choice(token_id, logprob=0.0, alternatives=[]))
        drafter = Drafter(sequence.tokens) if self.model.capacity.max_drafts else None
        self._live[id_] = _Live(sequence, output, constraint, drafter)
        self.scheduler.add(sequence)
        return None

    def reprioritize(self, id_: str, priority: Priority) -> None:
        if live := self._live.get(id_):
            self.scheduler.reprioritize(live.sequence, priority)

    def remove(self, id_: str) -> None:
        """Drop a sequence, unless it has already ended."""
        if live := self._live.pop(id_, None):
            self.scheduler.remove(live.sequence)

    def step(self) -> list[Outcome]:
        """A token for each sequence that is past its prompt, and one more for each of its drafts that was right."""
        began, num_admissions = time.perf_counter(), self.scheduler.num_admissions
        plan = self.scheduler.plan()
        drafts = self._draft(plan)
        chunks, planned = list(map(_chunk, plan, drafts)), time.perf_counter()
        logits, forwarded = self.model.forward(chunks), time.perf_counter()
        ready, outcomes = self._record(plan, chunks, logits), []
        while ready:
            outcomes += self._choose(ready, logits)
            ready = self._accept_drafts(ready)

        num_admitted = self.scheduler.num_admissions - num_admissions
        method = "prefill" if num_admitted or any(work.num_tokens > 1 for work in plan) else "decode"
        times = planned - began, forwarded - planned, time.perf_counter() - forwarded
        self.last_step = StepReport(method, len(plan), num_admitted, *times)
        return outcomes

    def _draft(self, plan: list[Work]) -> list[list[int]]:
        offers = [_propose(self._live[work.sequence.id], self.model.capacity.max_drafts) for work in plan]
        counts = self.scheduler.make_room_for_drafts(plan, [len(offer) for offer in offers])
        return [offer[:count] for offer, count in zip(offers, counts, strict=True)]

    def _record(self, plan: list[Work], chunks: list[Chunk], logits: Tensor) -> list[_Ready]:
        ready, end = [], 0
        for work, chunk in zip(plan, chunks, strict=True):
            live, end = self._live[work.sequence.id], end + chunk.num_logits
            self.scheduler.record(work)
            if live.sequence.num_scored is not None:
                _score_prompt(live, chunk, logits[end - chunk.num_logits : end])
            if not live.sequence.num_pending:
                drafts = list(chunk.tokens[work.num_tokens :])
                ready.append(_Ready(live, end - 1 - len(drafts), drafts))
        return ready

    def _choose(self, ready: list[_Ready], logits: Tensor) -> list[Outcome]:
        rows, failures = [], {}
        for (sequence, output, constraint, _), *_ in ready:
            request, allowed = output.request, None
            try:
                allowed = constraint.allowed() if constraint else None
            except GrammarFailed as error:
                failures[sequence.id] = Failure(str(error))
            rows.append(Row(request.sampling, sequence.tokens, request.num_alternatives, len(request.prompt), allowed))

        outcomes = []
        choices = sample(logits if len(ready) == len(logits) else logits[[due.row for due in ready]], rows)
        for (live, *_), choice in zip(ready, choices, strict=True):
            outcome = failures.get(live.sequence.id) or _advance(live, choice)
            outcomes.append((live.sequence.id, outcome))
            if isinstance(outcome, Failure) or outcome.finish:
                self.remove(live.sequence.id)
        return outcomes

    def _accept_drafts(self, ready: list[_Ready]) -> list[_Ready]:
        """A token is chosen as it always is. If it was the draft, the next one's logits are there already."""
        again = []
        for live, row, drafts in ready:
            if drafts[:1] == live.sequence.tokens[-1:] and live.sequence.id in self._live:
                self.scheduler.record(Work(live.sequence, 1))
                live.output.num_accepted_drafts += 1
                again.append(_Ready(live, row + 1, drafts[1:]))
        self.num_accepted_drafts += len(again)
        return again


def _propose(live: _Live, most: int) -> list[int]:
    sequence, request = live.sequence, live.output.request
    if not live.drafter or sequence.num_pending > 1:
        return []
    return live.drafter.propose(min(most, len(request.prompt) + request.max_new_tokens - len(sequence.tokens) - 1))


def _chunk(work: Work, drafts: list[int]) -> Chunk:
    sequence, start = work.sequence, work.sequence.num_computed
    tokens = sequence.tokens[start : start + work.num_tokens]
    num_logits = int(work.num_tokens == sequence.num_pending) if sequence.num_scored is None else work.num_tokens
    return Chunk(tokens + drafts, start, sequence.pages, num_logits + len(drafts))


def _score_prompt(live: _Live, chunk: Chunk, logits: Tensor) -> None:
    """A position's logits score the token after it. After a preemption, some positions come twice."""
    sequence, scores = live.sequence, live.output.prompt_scores
    if following := sequence.tokens[chunk.start + 1 : sequence.num_computed + 1]:
        scores[chunk.start :] = score(logits[: len(following)], following, live.output.request.num_alternatives)
    sequence.num_scored = len(scores) if sequence.num_pending else None


def _advance(live: _Live, choice: Choice | None) -> Token | Failure:
    if choice is None:
        return Failure("the model's logits are not finite; if it runs in float16, try --dtype bfloat16")
    sequence, output, constraint, drafter = live
    sequence.tokens.append(choice.id)
    if constraint:
        constraint.push(choice.id)
    if drafter:
        drafter.push(choice.id)
    return output.push(choice, cached_tokens=min(sequence.num_cached or 0, len(output.request.prompt)))
