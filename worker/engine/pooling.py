"""Steps a model that embeds or scores: the same scheduler and model runners, with pooling in place of sampling.

A request has several inputs. Each is a sequence of its own to the scheduler, under the request's id.
"""

import time
from dataclasses import dataclass, field
from itertools import accumulate, pairwise
from typing import NamedTuple

import torch
from torch import Tensor

from common.generation import Finish, FinishReason, GenerationRequest, PoolingInput, StepReport, Token
from worker.engine.failures import NO_MEMORY, UNKNOWN_TOKEN, Failure
from worker.engine.scheduler import Scheduler, Work
from worker.engine.sequence import Priority, SequenceState
from worker.kernels.batch import Chunk
from worker.models.interface import ChunkFailed, ModelRunner
from worker.models.pooler import Pooler

NOT_FINITE = Failure("the model's result is not finite; if it runs in float16, try --dtype bfloat16")


class _Input(NamedTuple):
    number: int  # in its request
    layout: PoolingInput


@dataclass
class _Request:
    unfinished: dict[SequenceState, _Input] = field(default_factory=dict)
    results: dict[int, Tensor] = field(default_factory=dict)
    num_cached_tokens: int = 0


class PoolingEngine:
    """Not thread-safe: one call at a time."""

    store = None
    num_accepted_drafts = 0

    def __init__(self, model: ModelRunner, pooler: Pooler, *, is_causal: bool, share_prefixes: bool) -> None:
        # A model has a `max_span` if it must take each input in one step. It then uses no cached prefix either.
        self._takes_whole_inputs = model.capacity.max_span > 0
        self.scheduler = Scheduler(model.capacity, share_prefixes=share_prefixes and not self._takes_whole_inputs)
        self.model = model
        self.last_step: StepReport | None = None
        self._pooler = pooler
        self._is_causal = is_causal
        self._requests: dict[str, _Request] = {}
        self._num_steps = 0

    def __len__(self) -> int:
        return len(self._requests)

    def progress(self) -> object:
        return self._num_steps, self.model.progress()

    def add(self, id_: str, request: GenerationRequest, priority: Priority = Priority.INTERACTIVE) -> Failure | None:
        if failure := self._check(request):
            return failure
        state = self._requests[id_] = _Request()
        bounds = pairwise(accumulate((layout.length for layout in request.pooling), initial=0))
        for number, (layout, (start, end)) in enumerate(zip(request.pooling, bounds, strict=True)):
            spans = [range(layout.length)] if self._takes_whole_inputs else []
            sequence = SequenceState(id_, request.prompt[start:end], priority, spans=spans)
            if request.cache_salt:
                sequence.salt(0, request.cache_salt.encode())
            if 0 < self.model.capacity.steady_length < layout.length:  # its keys have other RoPE frequencies
                sequence.salt(0, b"length %d" % layout.length)
            state.unfinished[sequence] = _Input(number, layout)
        # Inputs of like length share a step, which spares a padded batch its padding.
        for sequence in sorted(state.unfinished, key=lambda sequence: len(sequence.tokens)):
            self.scheduler.add(sequence)
        return None

    def reprioritize(self, id_: str, priority: Priority) -> None:
        if state := self._requests.get(id_):
            for sequence in state.unfinished:
                self.scheduler.reprioritize(sequence, priority)

    def remove(self, id_: str) -> None:
        if state := self._requests.pop(id_, None):
            for sequence in state.unfinished:
                self.scheduler.remove(sequence)

    def step(self) -> list[tuple[str, Token | Failure]]:
        """Give one token for each request whose last input is done. Its `raw` bytes are the results, in float32."""
        began_at = time.perf_counter()
        self.last_step = None
        self._num_steps += 1
        admissions_before = self.scheduler.num_admissions
        plan = self.scheduler.plan()
        chunks = [self._chunk_for(work) for work in plan]
        launched_at = time.perf_counter()
        try:
            states = self.model.forward(chunks).to("cpu", torch.float32)
        except ChunkFailed as error:
            return self._fail(plan[error.index].sequence.id, Failure(str(error)))
        except torch.OutOfMemoryError:
            return [] if self.scheduler.shrink_after_oom(plan) else self._fail(plan[0].sequence.id, NO_MEMORY)

        for work, rows in zip(plan, states.split([chunk.num_logits for chunk in chunks]), strict=True):
            self.scheduler.record(work)
            if len(rows):
                self._pool(work.sequence, rows)
        self.scheduler.step_limit += 1
        self.last_step = StepReport(
            method="prefill",
            num_sequences=len(plan),
            num_tokens=sum(work.num_tokens for work in plan),
            num_admitted=self.scheduler.num_admissions - admissions_before,
            plan_s=launched_at - began_at,
            forward_s=time.perf_counter() - launched_at,
            detokenize_s=0,
        )
        finished = [id_ for id_, state in self._requests.items() if not state.unfinished]
        return [(id_, _outcome(self._requests.pop(id_))) for id_ in finished]

    def _check(self, request: GenerationRequest) -> Failure | None:
        if not request.pooling:
            return Failure("this worker's model does not generate text")
        longest = max(layout.length for layout in request.pooling)
        if longest > self.model.capacity.max_length:
            return Failure(f"an input has {longest} tokens, but this worker takes {self.model.capacity.max_length}")
        if min(request.prompt) < 0 or max(request.prompt) >= self.model.vocab_size:
            return UNKNOWN_TOKEN
        return None

    def _chunk_for(self, work: Work) -> Chunk:
        sequence, num_tokens = work
        _, layout = self._requests[sequence.id].unfinished[sequence]
        is_last_chunk = num_tokens == sequence.num_pending
        return sequence.next_chunk(
            num_tokens,
            drafts=[],
            num_logits=num_tokens if self._pooler.needs_all_states else int(is_last_chunk),
            spans=() if self._is_causal else sequence.spans,
            second_segment=layout.second_segment,
        )

    def _pool(self, sequence: SequenceState, states: Tensor) -> None:
        state = self._requests[sequence.id]
        number, layout = state.unfinished.pop(sequence)
        state.results[number] = self._pooler(states, layout.first_pooled)
        state.num_cached_tokens += sequence.num_cached or 0
        self.scheduler.remove(sequence)

    def _fail(self, id_: str, failure: Failure) -> list[tuple[str, Token | Failure]]:
        self.remove(id_)
        return [(id_, failure)]


def _outcome(state: _Request) -> Token | Failure:
    results = torch.stack([result for _, result in sorted(state.results.items())])
    if not results.isfinite().all():
        return NOT_FINITE
    finish = Finish(FinishReason.EOS, cached_tokens=state.num_cached_tokens)
    return Token(position=0, id=0, text="", logprob=0.0, special=True, finish=finish, raw=results.numpy().tobytes())
