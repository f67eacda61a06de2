"""Turns text and images into a model's tokens, and tokens back into text."""

from collections.abc import Iterable, Mapping
from functools import cached_property
from typing import Any, NamedTuple

from tokenizers import Tokenizer

from api.prompts.counting import PrefixCounter
from api.prompts.escaping import BREAK, unescape, unescaping
from api.prompts.images.expanding import Expander
from api.prompts.images.marks import MARK, Marked
from api.prompts.pieces import Pieces
from api.prompts.segments import SegmentCache

ImageFiles = Mapping[str, bytes]  # by URL


class Prompt(NamedTuple):
    ids: list[int]
    images: tuple[bytes, ...] = ()


class PromptEncoder:
    """Uses the Rust tokenizer's calls for many texts even for one, since only those let go of the GIL."""

    def __init__(self, tokenizer: Any, expander: Expander | None) -> None:
        # A grammar names these by id. Text never matches a special token, and forced text would spell a tag in pieces.
        self._marker_ids = {
            token.content: id_
            for id_, token in tokenizer.added_tokens_decoder.items()
            if token.special or (token.content.startswith("<") and token.content.endswith(">"))
        }
        self._tokenizer = tokenizer.backend_tokenizer
        self._expander = expander
        is_rust = isinstance(self._tokenizer, Tokenizer)  # one in Python may do anything
        self._segments = SegmentCache(list(self._tokenizer.get_added_tokens_decoder().values()) if is_rust else [])
        self._counter = PrefixCounter(self._tokenizer)

    def check_text_beside_images(self, text: str) -> None:
        """Refuse a user's text that would pass for an image."""
        if self._expander:
            self._expander.check_text(text)

    def surely_exceeds(self, marked: Marked, max_tokens: int) -> bool:
        """Say whether the start of a text, without its images, shows that it has more than `max_tokens` tokens."""
        text = marked.text.replace(MARK, "") if marked.urls else marked.text
        # Without its escapes it has no more tokens than with them.
        return self._counter.surely_exceeds(unescape(text) if marked.is_escaped else text, max_tokens)

    def encode(self, marked: Marked, files: ImageFiles, max_tokens: int, *, add_special_tokens: bool) -> Prompt:
        """Tokenize a text with its images. It gives up on images that take more than `max_tokens`."""
        tokenizer = self._tokenizer_for(marked)
        if self._expander and marked.urls:
            images = tuple(files[url] for url in marked.urls)
            ids = self._expander.encode(
                tokenizer, marked.text, images, max_tokens, add_special_tokens=add_special_tokens
            )
            return Prompt(ids, images)
        if not marked.text:
            return Prompt([])  # not even a BOS, so that it is refused
        (encoding,) = tokenizer.encode_batch_fast([marked.text], add_special_tokens=add_special_tokens)
        return Prompt(encoding.ids)

    def encode_chat(self, text: str, cache_salt: str) -> Prompt:
        """Tokenize only those turns of a chat without images that no earlier request had."""
        return Prompt(self._segments.encode(text, cache_salt, self._encode_segment))

    def encode_words(self, words: list[str]) -> list[list[int]]:
        encodings = self._tokenizer.encode_batch_fast(words, add_special_tokens=False)
        return [encoding.ids for encoding in encodings]

    def encode_ending(self, text: str) -> list[int]:
        """Tokenize a text that goes on from another, so without the space that some tokenizers start with."""
        before, whole = self.encode_words(["0", f"0{text}"])
        return whole[len(before) :]

    def marker_ids(self, texts: Iterable[str]) -> dict[str, int]:
        """Find the markers in some texts that a model writes as one token."""
        joined = " ".join(texts)
        return {marker: id_ for marker, id_ in self._marker_ids.items() if marker in joined}

    def decode(self, ids: list[int], *, skip_special_tokens: bool) -> str:
        (text,) = self._tokenizer.decode_batch([ids], skip_special_tokens=skip_special_tokens)
        return str(text)

    def pieces(self, marked: Marked, *, add_special_tokens: bool) -> Pieces:
        (encoding,) = self._tokenizer_for(marked).encode_batch([marked.text], add_special_tokens=add_special_tokens)
        return Pieces(marked, encoding)

    def _encode_segment(self, text: str) -> list[int]:
        tokenizer = self._tokenizer_for(Marked(text, [], is_escaped=True))
        (encoding,) = tokenizer.encode_batch_fast([text], add_special_tokens=False)
        return list(encoding.ids)

    def _tokenizer_for(self, marked: Marked) -> Any:
        return self._unescaping if marked.is_escaped and BREAK in marked.text else self._tokenizer

    @cached_property
    def _unescaping(self) -> Any:
        return unescaping(self._tokenizer)
