"""All that the engine knows about one sequence."""

from collections.abc import Collection
from typing import Protocol

import numpy as np
from numpy.typing import NDArray
from torch import Tensor

from common.generation import Request
from worker.engine.adjustments import Row
from worker.engine.detokenizer import Vocabulary
from worker.engine.drafts import Drafter
from worker.engine.output import Output
from worker.engine.sampler import Choice, score
from worker.engine.sequence import Sequence
from worker.kernels.batch import Chunk


class GrammarFailed(Exception):
    pass


class Constraint(Protocol):
    def push(self, token_id: int) -> None: ...

    def allowed(self) -> NDArray[np.bool_]:
        """May raise GrammarFailed."""


class Live:
    def __init__(
        self,
        sequence: Sequence,
        request: Request,
        generated: Collection[int],
        vocabulary: Vocabulary,
        constraint: Constraint | None,
        max_drafts: int,
    ) -> None:
        self.sequence = sequence
        self.request = request
        self.output = Output(request, vocabulary)
        if request.score_prompt and not generated:
            sequence.num_scored = 0
        for token_id in generated:
            sequence.tokens.append(token_id)
            self.output.push(Choice(token_id, logprob=0.0, alternatives=[]))
        self._constraint = constraint
        self._max_drafts = max_drafts
        self._drafter = Drafter(sequence.tokens) if max_drafts else None

    @property
    def num_left(self) -> int:
        return len(self.request.prompt) + self.request.max_new_tokens - len(self.sequence.tokens)

    def propose(self) -> list[int]:
        if not self._drafter or self.sequence.num_pending > 1:
            return []
        return self._drafter.propose(min(self._max_drafts, self.num_left - 1))

    def chunk(self, num_tokens: int, drafts: list[int]) -> Chunk:
        sequence, start = self.sequence, self.sequence.num_computed
        num_logits = int(num_tokens == sequence.num_pending) if sequence.num_scored is None else num_tokens
        tokens = sequence.tokens[start : start + num_tokens] + drafts
        return Chunk(tokens, start, sequence.pages, num_logits + len(drafts))

    def score_prompt(self, chunk: Chunk, logits: Tensor) -> None:
        """A position's logits score the token after it. After a preemption, some positions come twice."""
        sequence, scores = self.sequence, self.output.prompt_scores
        if following := sequence.tokens[chunk.start + 1 : chunk.end + 1]:
            scores[chunk.start :] = score(logits[: len(following)], following, self.request.num_alternatives)
        sequence.num_scored = len(scores) if chunk.end < len(sequence.tokens) else None

    def row(self) -> Row:
        """May raise GrammarFailed."""
        request, allowed = self.request, self._constraint.allowed() if self._constraint else None
        return Row(request.sampling, self.sequence.tokens, request.num_alternatives, len(request.prompt), allowed)

    def advance(self, token_id: int) -> bool:
        """Says whether more is wanted, as far as can be told without the token's text."""
        self.sequence.tokens.append(token_id)
        if self._constraint:
            self._constraint.push(token_id)
        if self._drafter:
            self._drafter.push(token_id)
        return self.num_left > 0 and not self.output.ends_at(token_id)
