"""A sequence as the scheduler sees it: tokens and pages."""

from array import array
from dataclasses import dataclass, field
from enum import IntEnum
from hashlib import blake2b


class Priority(IntEnum):
    ALONE = 0  # nothing else is computed meanwhile
    INTERACTIVE = 1
    BACKGROUND = 2


@dataclass(eq=False)
class Sequence:
    id: str
    tokens: list[int]  # the prompt, and what has been generated
    priority: Priority = Priority.INTERACTIVE
    pages: list[int] = field(default_factory=list)
    num_computed: int = 0  # tokens whose keys and values are in `pages`
    num_cached: int | None = None  # tokens found in the prefix cache at its first admission
    num_scored: int | None = None  # while its prompt is being scored: the positions whose logits have been seen
    _hashes: list[bytes] = field(default_factory=list)

    @property
    def num_pending(self) -> int:
        """1 while decoding; more while a prompt is being read."""
        return len(self.tokens) - self.num_computed

    def page_hashes(self, page_size: int) -> list[bytes]:
        """One for each full page. It covers all tokens up to the page's end, as its keys and values do."""
        for start in range(len(self._hashes) * page_size, len(self.tokens) - page_size + 1, page_size):
            previous = self._hashes[-1] if self._hashes else b""
            content = array("I", self.tokens[start : start + page_size]).tobytes()
            self._hashes.append(blake2b(previous + content, digest_size=16).digest())
        return self._hashes
