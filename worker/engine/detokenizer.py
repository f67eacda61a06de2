"""Incremental detokenization: turns a sequence's tokens into text as they come."""

import re
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import cache, cached_property

from tokenizers import Tokenizer
from transformers.convert_slow_tokenizer import bytes_to_unicode

PARTIAL = "\N{REPLACEMENT CHARACTER}"  # what the first bytes of a character decode to
BYTE_OF = {letter: byte for byte, letter in bytes_to_unicode().items()}  # byte-level BPE's alphabet
MAX_CONTEXT_TOKENS = 8  # one character and most of another, spelt in bytes


@dataclass(frozen=True)
class Vocabulary:
    tokenizer: Tokenizer
    special_ids: frozenset[int]
    eos_ids: frozenset[int]
    start_ids: tuple[int, ...] = ()  # what an encoder-decoder's output follows, in place of the prompt

    def decode(self, ids: Sequence[int]) -> str:
        if len(ids) == 1:  # which every step asks for twice for each sequence
            return self._text_alone(ids[0])
        text: str = self.tokenizer.decode(ids, skip_special_tokens=False)
        return text

    @cached_property
    def _text_alone(self) -> Callable[[int], str]:
        return cache(lambda token_id: self.tokenizer.decode([token_id], skip_special_tokens=False))

    def partial_bytes(self, token_id: int) -> bytes:
        """Return the bytes of a token that is not whole characters, or none for any other token."""
        if PARTIAL not in self.decode([token_id]):
            return b""
        word = self.tokenizer.id_to_token(token_id) or ""
        if match := re.fullmatch("<0x(..)>", word):
            return bytes.fromhex(match[1])
        return bytes(BYTE_OF[letter] for letter in word) if set(word) <= BYTE_OF.keys() else b""


class Detokenizer:
    """Decodes each token behind those before it, since a token alone may lose its space or be half a character."""

    def __init__(self, vocabulary: Vocabulary, prompt: Sequence[int]) -> None:
        self._vocabulary = vocabulary
        self._context = _context_from(vocabulary, prompt)  # tokens whose text has been given
        self._pending: list[int] = []  # tokens after those, whose text is not whole yet
        text = vocabulary.decode(self._context)
        self._num_given = len(text.rstrip(PARTIAL))  # characters, of the text of both
        # A prompt of token ids may end inside a character, which the output then completes.
        self._num_unfinished = len(text) - self._num_given

    def push(self, token_id: int) -> str:
        """Return the text that this token completes."""
        if token_id in self._vocabulary.special_ids:
            return self._vocabulary.decode([token_id])
        self._pending.append(token_id)
        text = self._vocabulary.decode(self._context + self._pending)
        piece = text.rstrip(PARTIAL)[self._num_given :]
        if not piece:
            return ""
        if text.endswith(PARTIAL):
            self._num_given += len(piece)
        else:
            self._advance_context()
        piece = piece.removeprefix(PARTIAL * self._num_unfinished)  # the prompt's bytes, if nothing completed them
        self._num_unfinished = 0
        return piece

    def _advance_context(self) -> None:
        """Make the pending tokens the context. The old one stays if they complete its last character."""
        self._context = self._context + self._pending if self._num_unfinished else self._pending
        self._pending = []
        self._num_given = len(self._vocabulary.decode(self._context))


def _context_from(vocabulary: Vocabulary, prompt: Sequence[int]) -> list[int]:
    """Return the shortest end of a prompt that starts with a whole character."""
    for count in range(1, MAX_CONTEXT_TOKENS + 1):
        if not vocabulary.decode(prompt[-count:]).startswith(PARTIAL):
            return list(prompt[-count:])
    return []
