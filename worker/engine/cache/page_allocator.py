"""PagedAttention's allocator, with automatic prefix caching.

It hands out KV pages by number, and remembers what full ones hold so that sequences can share them. The slots
of recurrent states are handed out in the same way.
"""

from collections import OrderedDict
from collections.abc import Iterable, Sequence
from itertools import takewhile


class OutOfPages(Exception):
    pass


class PageAllocator:
    """A page is empty, held by sequences, or idle: held by none, but kept for what it contains."""

    def __init__(self, num_pages: int) -> None:
        self.num_pages = num_pages
        self._never_used = 0  # pages from here on have no memory behind them yet
        self._empty: list[int] = []
        self._holders: dict[int, int] = {}
        self._idle: OrderedDict[int, None] = OrderedDict()  # least recently used first
        self._page_of: dict[bytes, int] = {}
        self._hash_of: dict[int, bytes] = {}

    def __contains__(self, digest: bytes) -> bool:
        return digest in self._page_of

    @property
    def num_free(self) -> int:
        return self.num_pages - len(self._holders)

    def is_private(self, page: int) -> bool:
        """Say whether a page's one holder may overwrite it."""
        return self._holders[page] == 1 and page not in self._hash_of

    def find(self, hashes: Iterable[bytes]) -> list[int]:
        """Return the pages of the longest cached prefix."""
        return [self._page_of[digest] for digest in takewhile(self._page_of.__contains__, hashes)]

    def take(self, num_new: int, shared: Sequence[int] = (), spare: int = 0) -> list[int]:
        """Hold `shared` and `num_new` more pages if `spare` are then left. All or none are taken."""
        num_revived = sum(page in self._idle for page in shared)
        if num_new + num_revived + spare > self.num_free:
            raise OutOfPages
        for page in shared:
            self._hold(page)
        new = [self._hold(self._next_page()) for _ in range(num_new)]
        return [*shared, *new]

    def add_to_cache(self, page: int, digest: bytes) -> None:
        """Put a page in the prefix cache, for other sequences to share. It must be fully written."""
        if self._page_of.setdefault(digest, page) == page:
            self._hash_of[page] = digest

    def remove_from_cache(self, digest: bytes) -> None:
        page = self._page_of.pop(digest, None)
        if page is None:  # it has been evicted
            return
        del self._hash_of[page]
        if page in self._idle:
            del self._idle[page]
            self._empty.append(page)

    def release(self, pages: Sequence[int], evict_first: bool = False) -> None:
        for page in reversed(pages):  # a prefix's end is evicted before its start, which more prompts share
            self._holders[page] -= 1
            if self._holders[page] == 0:
                del self._holders[page]
                if page in self._hash_of:
                    self._idle[page] = None
                    self._idle.move_to_end(page, last=not evict_first)
                else:
                    self._empty.append(page)

    def _hold(self, page: int) -> int:
        self._idle.pop(page, None)
        self._holders[page] = self._holders.get(page, 0) + 1
        return page

    def _next_page(self) -> int:
        """Return an empty page, and evict an idle one only if there is none."""
        if self._empty:
            return self._empty.pop()
        if self._never_used < self.num_pages:
            self._never_used += 1
            return self._never_used - 1
        page, _ = self._idle.popitem(last=False)
        del self._page_of[self._hash_of.pop(page)]
        return page
