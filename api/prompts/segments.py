"""Remembers the tokens of a chat's turns, since an agent sends them all again with each new one.

A tokenizer finds its added tokens first, and reads the text between two of them without regard to any other. So a
prompt that is cut just before such a token has the same tokens as the whole.
"""

import re
import threading
from array import array
from collections import OrderedDict
from collections.abc import Callable, Sequence
from hashlib import blake2b

from tokenizers import AddedToken

from api.prompts.escaping import any_of

MAX_TOKENS = 8_000_000  # 32 MB
ENTRY_TOKENS = 64  # what an entry costs beside its tokens
MIN_CHARACTERS = 256  # in a segment. A shorter one takes the next as well


class SegmentCache:
    def __init__(self, added_tokens: Sequence[AddedToken]) -> None:
        self._boundary = re.compile(any_of(_boundaries(added_tokens)))
        self._ids: OrderedDict[bytes, array[int]] = OrderedDict()  # the least recently used first
        self._size = 0
        self._lock = threading.Lock()

    def encode(self, text: str, salt: str, tokenize: Callable[[str], list[int]]) -> list[int]:
        """Tokenize those segments of a text that are new. As with the prefix cache, only equal salts share anything."""
        segments = self._split(text)
        salted = blake2b(salt.encode()).digest()
        keys = [blake2b(segment.encode(), digest_size=16, key=salted).digest() for segment in segments]
        known = self._recall(keys)
        missing = {key: segment for key, segment in zip(keys, segments, strict=True) if key not in known}
        new = {key: array("I", tokenize(segment)) for key, segment in missing.items()}
        self._remember(new)
        known |= new
        ids = array("I")
        for key in keys:
            ids += known[key]
        return ids.tolist()

    def _split(self, text: str) -> list[str]:
        segments = []
        start = 0
        while boundary := self._boundary.search(text, start + MIN_CHARACTERS):
            segments.append(text[start : boundary.start()])
            start = boundary.start()
        return [*segments, text[start:]]

    def _recall(self, keys: list[bytes]) -> dict[bytes, "array[int]"]:
        with self._lock:
            known = {key: self._ids[key] for key in keys if key in self._ids}
            for key in known:
                self._ids.move_to_end(key)
        return known

    def _remember(self, new: dict[bytes, "array[int]"]) -> None:
        with self._lock:
            for key in new.keys() - self._ids.keys():
                self._ids[key] = new[key]
                self._size += len(new[key]) + ENTRY_TOKENS
            while self._size > MAX_TOKENS:
                _, oldest = self._ids.popitem(last=False)
                self._size -= len(oldest) + ENTRY_TOKENS


def _boundaries(added_tokens: Sequence[AddedToken]) -> list[str]:
    """List the tokens that are found wherever they are spelt, and that take nothing from the text before them."""
    inner_letters = {letter for token in added_tokens for letter in token.content[1:]}
    reaches_back = {token.content[0] for token in added_tokens if token.lstrip or token.single_word}
    return [
        token.content
        for token in added_tokens
        if token.content[0] in set("<[") - inner_letters - reaches_back and not token.normalized
    ]
