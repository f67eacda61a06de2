"""While a prompt is put together, one character stands for each of its images."""

import re
from typing import Any, NamedTuple

MARK = "\N{OBJECT REPLACEMENT CHARACTER}"
OPENER = "![]("  # of an image in Markdown


class Marked(NamedTuple):
    text: str
    urls: list[str]
    is_escaped: bool = False  # as a rendered chat is


def without_marks(value: Any) -> Any:
    """Replace the character wherever a user's text, or piece of JSON, has it."""
    if isinstance(value, dict):
        return {without_marks(key): without_marks(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return list(map(without_marks, value))
    return value.replace(MARK, "\N{REPLACEMENT CHARACTER}") if isinstance(value, str) else value


def mark(text: str, *, markdown: bool = True) -> Marked:
    """Replace each image in a text by the mark. With `markdown`, each `![](url)` is an image, as in TGI."""
    text = without_marks(text)
    if not markdown:
        return Marked(text, [])
    texts = []
    urls = []
    position = 0
    # A regular expression would hold the GIL many times as long over a `data:` URL.
    while (start := text.find(OPENER, position)) >= 0 and (end := text.find(")", start)) >= 0:
        texts.append(text[position:start])
        urls.append(text[start + len(OPENER) : end])
        position = end + 1
    return Marked(MARK.join([*texts, text[position:]]), urls)


def as_parts(text: str) -> list[dict[str, str]]:
    """Split a message's marked content into the parts that a vision model's template takes."""
    parts = []
    for piece in re.split(f"({MARK})", text):
        if piece == MARK:
            parts.append({"type": "image"})
        elif piece:
            parts.append({"type": "text", "text": piece})
    return parts or [{"type": "text", "text": ""}]
