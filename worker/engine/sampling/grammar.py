"""Constrained decoding: keeps a sequence to a grammar, with llguidance."""

import re
import threading
import time
from collections import deque
from collections.abc import Iterable
from functools import cached_property

import numpy as np
from llguidance import LLExecutor, LLMatcher, LLTokenizer

from common.grammars import LIMITS
from worker.engine.detokenizer import Vocabulary
from worker.engine.sampling.grammar_vocabulary import tokenizer_json
from worker.engine.sampling.token_mask import Mask, NoTokenAllowed

MAX_DIGITS = 40  # in a row, where the grammar has another way on: JSON's numbers could go on for ever
MAX_COMPILATIONS = 4  # kept for choices that are still to be claimed
# llguidance's own limits do not count all that an ambiguous grammar costs, so a job's masks also have a budget of CPU
# time. It is a token bucket: each mask adds its share, up to the burst.
MASK_SHARE_S = 0.02
MASK_BURST_S = 1.0
MAX_GIL_S = 0.002
NUM_PARSER_THREADS = 4


class Grammars:
    """Compiles grammars for one vocabulary. It is slow to make, so a worker makes one at start."""

    def __init__(self, vocabulary: Vocabulary, vocab_size: int) -> None:
        size = max(vocab_size, vocabulary.tokenizer.get_vocab_size())
        self.vocab_size = vocab_size
        self.tokenizer = LLTokenizer(tokenizer_json(vocabulary), size, sorted(vocabulary.eos_ids) or None)
        pieces = (self.tokenizer.decode_bytes([id_]) for id_ in range(vocab_size))
        self.num_digits = np.array([len(piece) if piece.isdigit() else 0 for piece in pieces])
        self._compilations: deque[Compilation] = deque(maxlen=MAX_COMPILATIONS)
        self._compilations_lock = threading.Lock()

    def compile(self, grammar: str, generated: Iterable[int], prefix: str = "") -> "GrammarConstraint":
        """Compile a grammar, unless another choice of the job has, and take it past a text and some tokens.

        It lets go of the GIL, so it may run beside the steps, on any thread. May raise NoTokenAllowed.
        """
        constraint = GrammarConstraint(self, self._compilation_of(grammar), [*self._spelt(prefix), *generated])
        constraint.allowed()
        return constraint

    def consume_without_gil(self, matcher: LLMatcher, token_id: int) -> None:
        """Give a matcher its token. llguidance lets go of the GIL only for two or more, so a dead one goes with it."""
        dead = LLMatcher(self.tokenizer, "", log_level=0)
        self._parser_threads.consume_token_par([(matcher, token_id), (dead, token_id)])

    def _spelt(self, text: str) -> list[int]:
        """Tokenize a text without finding special tokens in it."""
        return [id_ for piece in re.split("(?<=[<[])", text) for id_ in self.tokenizer.tokenize_str(piece)]

    @cached_property
    def _parser_threads(self) -> LLExecutor:
        return LLExecutor(NUM_PARSER_THREADS)

    def _compilation_of(self, grammar: str) -> "Compilation":
        """Find a job's compilation by the very string, which its choices share.

        Another job's equal grammar will not do: it could hold the lexer, fill it, or leave it failed.
        """
        with self._compilations_lock:
            for compilation in self._compilations:
                if compilation.grammar is grammar:
                    return compilation
            compilation = Compilation(self.tokenizer, grammar)
            self._compilations.append(compilation)
            return compilation


class Compilation:
    """A job's compiled grammar, and its budget. The copies of its matcher share one lexer, so they take turns."""

    def __init__(self, tokenizer: LLTokenizer, grammar: str) -> None:
        self.grammar = grammar
        self.lock = threading.Lock()  # without it, they would wait for llguidance's lock while they hold the GIL
        self.is_over_budget = False
        self.may_hold_gil = True  # while a token is consumed. That costs no more than some mask before it did
        self._tokenizer = tokenizer
        self._credit_s = MASK_BURST_S
        self._matcher: LLMatcher | None = None

    def copy_matcher(self) -> LLMatcher:
        if self._matcher is None:
            self._matcher = LLMatcher(self._tokenizer, self.grammar, log_level=0, limits=LIMITS)
            self.compute_bitmask(self._matcher)  # the first mask builds much of what the others use
        return self._matcher.deep_copy()

    def compute_bitmask(self, matcher: LLMatcher) -> bytes:
        """Make a mask, and charge the job for it. Once the budget is spent, no more are made."""
        if self.is_over_budget:
            return b""
        began_at = time.thread_time()
        bits = matcher.compute_bitmask()
        spent_s = time.thread_time() - began_at
        self._credit_s = min(self._credit_s + MASK_SHARE_S, MASK_BURST_S) - spent_s
        self.is_over_budget = self._credit_s < 0
        if spent_s > MAX_GIL_S:
            self.may_hold_gil = False
        return bits


class GrammarConstraint:
    """One sequence's place in its grammar, and the mask for its next token."""

    def __init__(self, grammars: Grammars, compilation: Compilation, generated: Iterable[int]) -> None:
        self.compilation = compilation
        self._grammars = grammars
        self._digits_in_a_row = 0
        with compilation.lock:
            self._matcher = compilation.copy_matcher()
        for token_id in generated:
            with compilation.lock:
                self._replay(token_id)
        with compilation.lock:
            self._bits = compilation.compute_bitmask(self._matcher)

    def push(self, token_id: int) -> None:
        with self.compilation.lock:
            self._consume(token_id)
            self._bits = self.compilation.compute_bitmask(self._matcher)

    def allowed(self) -> Mask:
        if self.compilation.is_over_budget:
            raise NoTokenAllowed(
                "the grammar cannot be followed: it is too complex or ambiguous, "
                f"and takes more than {MASK_SHARE_S * 1000:g} ms of CPU time for each token"
            )
        bits = np.frombuffer(self._bits, np.uint8)
        allowed = np.unpackbits(bits, count=self._grammars.vocab_size, bitorder="little").view(np.bool_)
        if self._matcher.is_error() or not allowed.any():
            cause = self._matcher.get_error().partition("\n")[0]
            raise NoTokenAllowed(f"the grammar cannot be followed: {cause}")
        if self._digits_in_a_row >= MAX_DIGITS:
            without_digits: Mask = allowed & (self._grammars.num_digits == 0)
            if without_digits.any():
                return without_digits
        return allowed

    def _replay(self, token_id: int) -> None:
        """Consume another worker's token. No mask came before it to tell what that costs, so it is timed itself."""
        began_at = time.thread_time()
        self._consume(token_id)
        if time.thread_time() - began_at > MAX_GIL_S:
            self.compilation.may_hold_gil = False

    def _consume(self, token_id: int) -> None:
        if self.compilation.may_hold_gil:
            self._matcher.consume_token(token_id)
        else:
            self._grammars.consume_without_gil(self._matcher, token_id)
        digits = self._grammars.num_digits[token_id]
        self._digits_in_a_row = self._digits_in_a_row + digits if digits else 0
