"""Runs many sequences on one model. They join and leave between steps."""

from collections.abc import Collection
from dataclasses import replace
from typing import NamedTuple

from common.generation import Request, Token
from worker.engine.detokenizer import Vocabulary
from worker.engine.output import Output
from worker.engine.sampler import Choice, Row, sample
from worker.engine.scheduler import Scheduler, Work
from worker.engine.sequence import Priority, Sequence
from worker.kernels.batch import Chunk
from worker.models.interface import Model


class Failure(NamedTuple):
    """Ends one sequence, and harms no other."""

    message: str


class Engine:
    """Not thread-safe: one call at a time."""

    def __init__(self, model: Model, vocabulary: Vocabulary) -> None:
        self.scheduler = Scheduler(model.capacity)
        self.model = model
        self.vocabulary = vocabulary
        self._live: dict[str, tuple[Sequence, Output]] = {}

    def __len__(self) -> int:
        return len(self._live)

    def add(
        self, id_: str, request: Request, generated: Collection[int] = (), priority: Priority = Priority.INTERACTIVE
    ) -> Failure | None:
        """Start a sequence, or carry on with one that has `generated` some tokens elsewhere."""
        length, limit = len(request.prompt) + len(generated), self.model.capacity.max_length
        if length >= limit:
            return Failure(f"the sequence has {length} tokens, but this worker holds at most {limit} with its output")
        if not request.prompt or min(request.prompt) < 0 or max(request.prompt) >= self.model.vocab_size:
            return Failure("the prompt is empty, or has a token outside the model's vocabulary")
        # The request may have been checked against a larger worker, or before there was any.
        request = replace(request, max_new_tokens=min(request.max_new_tokens, limit - len(request.prompt)))
        sequence, output = Sequence(id_, list(request.prompt), priority), Output(request, self.vocabulary)
        for token_id in generated:
            sequence.tokens.append(token_id)
            output.push(Choice(token_id, logprob=0.0, alternatives=[]))
        self._live[id_] = sequence, output
        self.scheduler.add(sequence)
        return None

    def reprioritize(self, id_: str, priority: Priority) -> None:
        if live := self._live.get(id_):
            self.scheduler.reprioritize(live[0], priority)

    def remove(self, id_: str) -> None:
        """Drop a sequence, unless it has already ended."""
        if live := self._live.pop(id_, None):
            self.scheduler.remove(live[0])

    def step(self) -> dict[str, Token | Failure]:
        """A token for each sequence that is past its prompt."""
        plan = self.scheduler.plan()
        if not plan:
            return {}
        logits = self.model.forward([_chunk(work) for work in plan])
        for work in plan:
            self.scheduler.record(work)
        ready = [self._live[work.sequence.id] for work in plan if not work.sequence.num_pending]
        rows = [Row(out.request.sampling, seq.tokens, out.request.num_alternatives) for seq, out in ready]
        return {
            sequence.id: self._advance(sequence, output, choice)
            for (sequence, output), choice in zip(ready, sample(logits, rows), strict=True)
        }

    def _advance(self, sequence: Sequence, output: Output, choice: Choice | None) -> Token | Failure:
        if choice is None:
            self.remove(sequence.id)
            return Failure("the model's logits are not finite; if it runs in float16, try --dtype bfloat16")
        sequence.tokens.append(choice.id)
        token = output.push(choice, cached_tokens=min(sequence.num_cached or 0, len(output.request.prompt)))
        if token.finish:
            self.remove(sequence.id)
        return token


def _chunk(work: Work) -> Chunk:
    sequence, start = work.sequence, work.sequence.num_computed
    tokens = sequence.tokens[start : start + work.num_tokens]
    return Chunk(tokens, start, sequence.pages, wants_logits=work.num_tokens == sequence.num_pending)
