"""Which tokens a sequence may write next: its grammar, bad words, minimum length, n-grams and thinking budget."""

import numpy as np
from numpy.typing import NDArray

from common.errors import first_line
from common.generation import GenerationRequest
from worker.engine.sampling.mask_threads import Constraint, MaskTask, MaskThreads
from worker.engine.sampling.thinking import ThoughtCloser
from worker.engine.sampling.token_rules import TokenIds, TokenRules

Mask = NDArray[np.bool_]  # true for each token that is allowed


class NoTokenAllowed(Exception):
    pass


class TokenMask:
    """But for the grammar it keeps no state, so a sequence that has moved to another worker needs no replay."""

    def __init__(
        self,
        request: GenerationRequest,
        rules: TokenRules,
        grammar: Constraint | None,
        threads: MaskThreads,
        thought_closer: ThoughtCloser | None = None,
    ) -> None:
        self.rules = rules
        self._request = request
        self._grammar = grammar
        self._threads = threads
        self._thought_closer = thought_closer
        self._task: MaskTask | None = None  # none for a grammar's first mask, which comes with it

    @property
    def is_ready(self) -> bool:
        """Whether `allowed` may be called."""
        return self._task is None or self._task.is_done

    @property
    def is_quick(self) -> bool:
        return self._task is None or self._task.is_quick

    def push(self, token_id: int) -> None:
        """Queue the grammar's mask for the token after this one."""
        if self._grammar:
            self._task = self._threads.put(self._grammar, token_id)

    def cancel(self) -> None:
        """Give up the grammar's next mask. One that is under way runs to its end, and nobody waits for it."""
        if self._task:
            self._task.is_cancelled = True

    def allowed(self, history: TokenIds, prompt_length: int) -> Mask | None:
        """The mask for the token after `history`, or None if all are allowed. May raise NoTokenAllowed."""
        if (closing := self._closing_thought(history[prompt_length:])) is not None:
            return closing
        rules = self.rules
        forbidden = self._forbidden(history, prompt_length)
        avoided = self._avoided(history, prompt_length)
        if not (forbidden or avoided or self._grammar):
            return rules.allowed

        mask = self._grammars_mask() if self._grammar else np.ones(rules.vocab_size, np.bool_)
        if rules.allowed is not None:
            mask &= rules.allowed
        mask[forbidden] = False
        if not mask.any():
            raise NoTokenAllowed(
                "no token is left: the grammar, `allowed_token_ids` and the bad words exclude them all"
            )
        if not avoided:
            return mask
        # A text that its grammar has completed must be able to end, however short it is.
        stricter = mask.copy()
        for ids in avoided:
            stricter[ids] = False
        return stricter if stricter.any() else mask

    def _closing_thought(self, output: TokenIds) -> Mask | None:
        """The mask that forces the next token of a thought's closer, if the thought has spent its budget."""
        token_id = self._thought_closer.forced_token(output) if self._thought_closer else None
        if token_id is None or token_id >= self.rules.vocab_size:
            return None
        if self._grammar and not self._grammars_mask()[token_id]:
            return None
        mask = np.zeros(self.rules.vocab_size, np.bool_)
        mask[token_id] = True
        return mask

    def _grammars_mask(self) -> Mask:
        assert self._grammar
        assert self.is_ready
        if self._task and self._task.error:
            raise NoTokenAllowed(f"the grammar cannot be followed: {first_line(self._task.error)}")
        rules = self.rules
        mask = self._grammar.allowed()
        if rules.stop_id_set and mask[rules.eos_ids].any():  # the grammar knows only the model's own ends
            mask[rules.stop_ids] = True
        return mask

    def _forbidden(self, history: TokenIds, prompt_length: int) -> list[int]:
        forbidden = self.rules.models_bad_words.banned_after(history)
        forbidden += self.rules.callers_bad_words.banned_after(history[prompt_length:])
        if len(history) == prompt_length:
            forbidden += self.rules.begin_suppressed
        return forbidden

    def _avoided(self, history: TokenIds, prompt_length: int) -> list[TokenIds]:
        """The tokens that are written only if no other is allowed."""
        request = self._request
        avoided = []
        if 0 < request.no_repeat_ngram_size <= len(history):
            avoided.append(_repeating(history, request.no_repeat_ngram_size))
        if len(history) - prompt_length < request.min_tokens or len(history) < request.min_length:
            avoided += [self.rules.eos_ids, self.rules.stop_ids]
        return avoided


def _repeating(history: TokenIds, size: int) -> TokenIds:
    """The tokens that would repeat an n-gram of this size."""
    num_ngrams = len(history) - size + 1
    begins_alike = np.ones(num_ngrams, np.bool_)
    for offset, token_id in enumerate(history[num_ngrams:]):
        begins_alike &= history[offset : offset + num_ngrams] == token_id
        if not begins_alike.any():
            break
    return history[size - 1 :][begins_alike]
