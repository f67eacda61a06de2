"""A text's tokens with their places in it. There may be millions, so they are kept in arrays and listed in pages."""

from array import array
from collections.abc import Iterator
from typing import Any

import numpy as np

from api.http.json import Json
from api.prompts.escaping import BREAK, unescape
from api.prompts.images.marks import Marked

PAGE_TOKENS = 2048
FIRST_CODES_BY_SIZE = 0, 0x80, 0x800, 0x10000  # of one to four bytes
NO_PLACE = (0, 0)  # of a token that the tokenizer adds, such as BOS


class Pieces:
    def __init__(self, marked: Marked, encoding: Any) -> None:
        self._data = (unescape(marked.text) if marked.is_escaped else marked.text).encode()
        self._ids = np.array(encoding.ids, dtype=np.uint32)
        # `encoding.offsets` would hold the GIL until it had made a tuple for every token.
        character_offsets = array("q")
        for index in range(len(self._ids)):
            character_offsets.extend(encoding.token_to_chars(index) or NO_PLACE)
        self._byte_offsets = _character_starts(marked)[np.asarray(character_offsets)].reshape(-1, 2)

    def pages(self) -> Iterator[list[Json]]:
        """List each token with its part of the text, and where that is in bytes."""
        for first in range(0, len(self._ids), PAGE_TOKENS):
            page = slice(first, first + PAGE_TOKENS)
            yield [
                {"id": id_, "text": self._data[start:stop].decode(), "start": start, "stop": stop}
                for id_, (start, stop) in zip(self._ids[page].tolist(), self._byte_offsets[page].tolist(), strict=True)
            ]


def _character_starts(marked: Marked) -> np.ndarray:
    """Find the byte of UTF-8 at which each character starts, and that at which the last one ends."""
    codes = np.frombuffer(marked.text.encode("utf-32-le"), dtype=np.uint32)
    sizes = np.searchsorted(FIRST_CODES_BY_SIZE, codes, side="right")
    if marked.is_escaped:
        sizes[codes == ord(BREAK)] = 0
    return np.append(0, np.cumsum(sizes)).astype(np.uint32)
