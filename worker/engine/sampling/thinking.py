"""Closes a sequence's thought once it has spent its budget of tokens."""

from common.generation import ThinkingBudget
from worker.engine.detokenizer import PARTIAL, Vocabulary
from worker.engine.sampling.token_rules import TokenIds

MAX_OPENER_TOKENS = 64  # with any whitespace before it
MAX_CHARACTER_TOKENS = 4


class ThoughtCloser:
    """What it forces follows from the output alone, so it needs no replay when a sequence moves to another worker."""

    def __init__(self, budget: ThinkingBudget, vocabulary: Vocabulary) -> None:
        self._budget = budget
        self._vocabulary = vocabulary
        self._start: int | None = None if budget.opener else 0  # of the thought, in the output
        self._forced: dict[int, int] | None = None  # tokens by position, once they are known

    def forced_token(self, output: TokenIds) -> int | None:
        if self._forced is None:
            self._forced = self._plan(output)
        return self._forced.get(len(output)) if self._forced else None

    def _plan(self, output: TokenIds) -> dict[int, int] | None:
        """Say which tokens to force. None while it is too early to tell."""
        budget = self._budget
        if self._start is None:
            self._start = self._find_start(output)
        if self._start is None:
            return None if self._may_still_open(output) else {}
        spent_at = self._start + budget.num_tokens
        last_chance = spent_at + MAX_CHARACTER_TOKENS
        for end in range(spent_at, min(len(output), last_chance) + 1):
            ids = output[self._start : end].tolist()
            thought = self._vocabulary.decode(ids)
            if budget.closer in thought:
                return {}
            if end == last_chance or not thought.endswith(PARTIAL):
                return dict(enumerate(_not_yet_written(budget.closer_ids, ids), start=end))
        return None

    def _find_start(self, output: TokenIds) -> int | None:
        for count in range(1, min(len(output), MAX_OPENER_TOKENS) + 1):
            if self._first_words(output[:count]).startswith(self._budget.opener):
                return count
        return None

    def _may_still_open(self, output: TokenIds) -> bool:
        return len(output) < MAX_OPENER_TOKENS and self._budget.opener.startswith(self._first_words(output))

    def _first_words(self, output: TokenIds) -> str:
        return self._vocabulary.decode(output.tolist()).lstrip().rstrip(PARTIAL)


def _not_yet_written(closer_ids: tuple[int, ...], ids: list[int]) -> tuple[int, ...]:
    """Return the closer's tokens, less those with which the model has just begun to close the thought itself."""
    for count in reversed(range(1, len(closer_ids))):
        if tuple(ids[-count:]) == closer_ids[:count]:
            return closer_ids[count:]
    return closer_ids
