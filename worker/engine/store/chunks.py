"""Cuts a sequence's cache into chunks, and names the files that hold them.

A chunk has a part for each pool, each in a file of its own. To resume after a chunk, a sequence needs the pages of all
chunks so far, but only the last window and the last state.
"""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import NamedTuple

from worker.engine.cache.windows import WindowPages
from worker.models.cache import CacheKind

CHUNK_TOKENS = 256
DEPTH_NS = 1000  # by which a chunk counts as older than the one before it, which must outlast it


class Part(NamedTuple):
    """One pool's share of a chunk."""

    name: str
    kind: CacheKind
    pages: range  # by their indices in the sequence. For a state, the page at whose end it was saved
    hashes: Sequence[bytes]  # of those pages
    num_words: int
    used_at_ns: int


class ChunkLayout(NamedTuple):
    page_size: int
    page_words: Mapping[CacheKind, int]
    windows: WindowPages | None

    @property
    def num_pages(self) -> int:
        """The pages in a chunk."""
        return max(1, CHUNK_TOKENS // self.page_size)

    @property
    def num_tokens(self) -> int:
        return self.num_pages * self.page_size

    def window_start(self, index: int) -> int:
        """Return the first window page that is needed after the chunk with this index."""
        return self.windows.first_page((index + 1) * self.num_tokens) if self.windows else 0


@dataclass(frozen=True)
class Prefix:
    """A sequence's whole chunks."""

    layout: ChunkLayout
    namespace: str  # a digest of all that the numbers depend on, beside the pages' hashes
    hashes: Sequence[bytes]
    used_at_ns: int

    @property
    def num_chunks(self) -> int:
        return len(self.hashes) // self.layout.num_pages

    def all_parts(self, index: int) -> list[Part]:
        return [part for kind in CacheKind for part in self._part(kind, index)]

    def page_parts(self, index: int) -> list[Part]:
        """Return the part of a chunk that every later token needs. There is none if all layers forget."""
        return self._part(CacheKind.PAGES, index)

    def resume_parts(self, index: int) -> list[Part]:
        """Return the window and the state with which a sequence goes on after a chunk."""
        parts = self._part(CacheKind.STATE, index)
        if self.layout.windows:
            first_chunk = self.layout.window_start(index) // self.layout.num_pages
            for earlier in range(first_chunk, index + 1):
                parts += self._part(CacheKind.WINDOW, earlier)
        return parts

    def _part(self, kind: CacheKind, index: int) -> list[Part]:
        """Return a list of a chunk's one part for a pool, or an empty one."""
        layout = self.layout
        first = index * layout.num_pages
        end = first + layout.num_pages
        if kind is CacheKind.STATE:
            first = end - 1
        elif kind is CacheKind.WINDOW:  # a page that has left the window by now is in no later one
            first = max(first, layout.window_start(index))
        num_words = (end - first) * layout.page_words[kind]
        if not num_words:
            return []
        name = f"{self.namespace}-{self.hashes[end - 1].hex()}.{kind.name.lower()}"
        used_at_ns = self.used_at_ns - index * DEPTH_NS
        return [Part(name, kind, range(first, end), self.hashes[first:end], num_words, used_at_ns)]
