"""A sequence as the scheduler sees it: tokens and pages."""

from array import array
from collections.abc import Iterable
from dataclasses import dataclass, field
from enum import IntEnum
from hashlib import blake2b
from typing import Any

from worker.kernels.batch import NO_SLOT, Chunk


class Priority(IntEnum):
    ALONE = 0  # nothing else is computed meanwhile
    INTERACTIVE = 1
    BACKGROUND = 2


@dataclass(eq=False)
class SequenceState:
    id: str
    tokens: list[int]  # the prompt, and what has been generated
    priority: Priority = Priority.INTERACTIVE
    adapter: int = 0
    pages: list[int] = field(default_factory=list)
    window_pages: list[int] = field(default_factory=list)
    states: dict[int, int] = field(default_factory=dict)  # slots of recurrent states, by the length that each is at
    resume_points: set[int] = field(default_factory=set)  # lengths at which other sequences are likely to branch off
    last_snapshot: tuple[int, bytes] | None = None  # the length and hash of the last state that it has cached
    num_computed: int = 0  # tokens whose keys and values are in `pages`
    is_loading: bool = False  # its pages are being read from the KV store, so it sits steps out
    sampled_row: int | None = None  # while its last token is a stand-in: that token's row among the device's samples
    num_cached: int | None = None  # tokens found in the prefix cache at its first admission
    num_scored: int | None = None  # while its prompt is being scored: the positions whose logits have been seen
    spans: Iterable[range] = ()  # positions that attend both ways, so each must be computed in one step
    model_state: dict[str, Any] = field(default_factory=dict)  # what the model keeps outside the pages
    _salts: list[tuple[int, bytes]] = field(default_factory=list)
    _hashes: list[bytes] = field(default_factory=list)

    @property
    def num_pending(self) -> int:
        """The tokens that are still to be computed: 1 while decoding, more in a prefill, 0 while its mask is late."""
        return len(self.tokens) - self.num_computed

    @property
    def is_prefilling(self) -> bool:
        return len(self.tokens) - self.num_computed > 1

    @property
    def is_scoring(self) -> bool:
        """Whether its prompt's logprobs are being computed."""
        return self.num_scored is not None

    def append_stand_in(self, sampled_row: int) -> None:
        """Hold the place of a token that is still being sampled, so that the next step can be planned."""
        self.tokens.append(0)
        self.sampled_row = sampled_row

    def remove_stand_in(self) -> None:
        if self.sampled_row is not None:
            self.tokens.pop()
            self.sampled_row = None

    def next_chunk(self, num_tokens: int, drafts: list[int], **fields: Any) -> Chunk:
        """Return the model's input for its next tokens, followed by `drafts`. `fields` are further ones of `Chunk`."""
        start = self.num_computed
        return Chunk(
            tokens=self.tokens[start : start + num_tokens] + drafts,
            start=start,
            pages=self.pages,
            length=len(self.tokens),
            adapter=self.adapter,
            window_pages=self.window_pages,
            state_slot=self.states.get(start, NO_SLOT),
            saved_states=[(length, slot) for length, slot in self.states.items() if length > start],
            sampled_row=self.sampled_row if num_tokens == self.num_pending else None,
            **fields,
        )

    def salt(self, position: int, salt: bytes) -> None:
        """Say that the keys and values from here on depend on more than the tokens."""
        self._salts.append((position, salt))
        self._hashes.clear()

    def fit_to_spans(self, count: int, *, may_grow: bool) -> int:
        """Return the number of tokens nearest to `count` that can be computed next without cutting a span."""
        start = self.num_computed
        cut = next((span for span in self.spans if span.start < start + count < span.stop), None)
        if not cut or count == 0:
            return count
        if cut.start > start:
            return cut.start - start
        return cut.stop - start if may_grow else 0

    def page_hashes(self, page_size: int) -> list[bytes]:
        """Return a hash for each full page. It covers all tokens up to the page's end, as its keys and values do."""
        num_known = len(self.tokens) - (self.sampled_row is not None)
        for index in range(len(self._hashes), num_known // page_size):
            start = index * page_size
            previous = self._hashes[-1] if self._hashes else b""
            tokens = array("I", self.tokens[start : start + page_size]).tobytes()
            salts = b"".join(salt for position, salt in self._salts if start <= position < start + page_size)
            self._hashes.append(blake2b(previous + tokens + salts, digest_size=16).digest())
        return self._hashes
