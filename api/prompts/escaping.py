"""Keeps text that spells one of the model's control tokens, such as `<|im_end|>`, from becoming that token.

Before a template sees the text, an invisible character is put into each such spelling, so that the tokenizer does
not find the token there. The tokenizer of `unescaping` then drops the character, and reads the rest as text.
"""

import re
from collections import defaultdict
from collections.abc import Collection
from typing import Any

from tokenizers import AddedToken, Tokenizer, normalizers

from api.http.json import to_json
from common.checkpoints.python_tokenizer import PythonTokenizer

BREAK = "\N{VARIATION SELECTOR-256}"  # it counts as printable, so a template's `repr` leaves it as it is
NOTHING = "(?!)"


class Escaper:
    def __init__(self, tokens: Collection[str]) -> None:
        breakable = [token for token in tokens if len(token) > 1]
        first_letters = [
            f"{re.escape(first)}(?={any_of(rests)})" for first, rests in _by_first_letter(breakable).items()
        ]
        self._first_letter = re.compile("|".join(first_letters) or NOTHING)
        self._in_json = re.compile(any_of([to_json(token)[1:-1].decode() for token in breakable]))

    def escape(self, value: Any) -> Any:
        """Escape a text, or every text in a piece of JSON."""
        if isinstance(value, str):
            return self._first_letter.sub(_with_break, value)
        return self._escape_within(value) if self._in_json.search(to_json(value).decode()) else value

    def _escape_within(self, value: Any) -> Any:
        if isinstance(value, dict):
            return {self.escape(key): self._escape_within(item) for key, item in value.items()}
        if isinstance(value, list | tuple):
            return [self._escape_within(item) for item in value]
        return self.escape(value) if isinstance(value, str) else value


def unescape(text: str) -> str:
    return text.replace(BREAK, "")


def unescaping(tokenizer: Tokenizer | PythonTokenizer) -> Tokenizer | PythonTokenizer:
    """Make a tokenizer for escaped text. It shares the vocabulary, and looks for added tokens before it drops BREAK."""
    if isinstance(tokenizer, PythonTokenizer):
        return tokenizer.splitting_at(BREAK)
    twin = Tokenizer(tokenizer.model)
    steps = [normalizers.Replace(BREAK, ""), tokenizer.normalizer]
    twin.normalizer = normalizers.Sequence([step for step in steps if step is not None])
    twin.pre_tokenizer = tokenizer.pre_tokenizer
    twin.post_processor = tokenizer.post_processor
    twin.decoder = tokenizer.decoder
    twin.add_tokens([_unnormalized(token) for _, token in sorted(tokenizer.get_added_tokens_decoder().items())])
    return twin


def _unnormalized(token: AddedToken) -> AddedToken:
    return AddedToken(
        token.content,
        single_word=token.single_word,
        lstrip=token.lstrip,
        rstrip=token.rstrip,
        special=token.special,
        normalized=False,
    )


def _with_break(first_letter: re.Match[str]) -> str:
    return first_letter[0] + BREAK


def any_of(words: Collection[str]) -> str:
    """Write a pattern that finds any of some words. It is a trie, so a thousand words cost no more than one."""
    if not words:
        return NOTHING
    if "" in words:
        return ""
    branches = [re.escape(first) + any_of(rests) for first, rests in _by_first_letter(words).items()]
    return branches[0] if len(branches) == 1 else f"(?:{'|'.join(branches)})"


def _by_first_letter(words: Collection[str]) -> dict[str, list[str]]:
    rests = defaultdict(list)
    for word in words:
        rests[word[0]].append(word[1:])
    return rests
