"""Gives a tokenizer that is written in Python, as ByT5's and Marian's are, the methods that we use of a Rust one."""

from collections.abc import Sequence
from typing import Any, NamedTuple


class Encoding(NamedTuple):
    ids: list[int]

    def token_to_chars(self, index: int) -> None:
        """It does not know where a token is in the text, so replies have zeros for that, as in TGI."""


class PythonTokenizer:
    def __init__(self, tokenizer: Any, separator: str | None = None) -> None:
        self._tokenizer = tokenizer
        self._separator = separator

    def splitting_at(self, separator: str) -> "PythonTokenizer":
        """Return one that drops this character, and makes no token across it."""
        return PythonTokenizer(self._tokenizer, separator)

    def encode_batch(self, texts: list[str], add_special_tokens: bool = True) -> list[Encoding]:
        return [Encoding(self._encode(text, add_special_tokens=add_special_tokens)) for text in texts]

    encode_batch_fast = encode_batch

    def decode(self, ids: Sequence[int], skip_special_tokens: bool = True) -> str:
        size = self.get_vocab_size()  # a model's vocabulary is often padded beyond it
        known = [id_ for id_ in ids if id_ < size]
        return str(self._tokenizer.decode(known, skip_special_tokens, clean_up_tokenization_spaces=False))

    def decode_batch(self, sequences: list[list[int]], skip_special_tokens: bool = True) -> list[str]:
        return [self.decode(ids, skip_special_tokens) for ids in sequences]

    def id_to_token(self, id_: int) -> str:
        return str(self._tokenizer.convert_ids_to_tokens(id_))

    def get_vocab_size(self) -> int:
        return len(self._tokenizer)

    def to_str(self) -> str:
        raise ValueError("it has no tokenizer.json")

    def _encode(self, text: str, *, add_special_tokens: bool) -> list[int]:
        first, *others = text.split(self._separator) if self._separator else [text]
        ids: list[int] = self._tokenizer.encode(first, add_special_tokens=add_special_tokens)
        for other in others:
            ids += self._tokenizer.encode(other, add_special_tokens=False)
        return ids
