"""Finds markers, such as `<think>` or `[TOOL_CALLS]`, in rendered text."""

import re
from collections.abc import Collection

from api.syntax.calls import shared_start

MARKER = re.compile(r"<[^<>\n]+>|\[/?[A-Z][A-Z_ ]*\]")
UNIT = re.compile(r"<[^<>\n]*>?|\[/?[A-Z][A-Z_ ]*\]|(?s:.)")  # a marker, the start of one, or a letter


def common_start(first: str, second: str) -> str:
    """Return the start that two texts share, without cutting a marker."""
    return shared_start([UNIT.findall(first), UNIT.findall(second)])


def from_last_marker(text: str) -> str:
    """Return the end of a text from its last marker on, or nothing if it has none."""
    starts = [match.start() for match in MARKER.finditer(text)]
    return text[starts[-1] :] if starts else ""


def through_first_marker(text: str) -> str:
    match = MARKER.search(text)
    return text[: match.end()] if match else text


def before_any(text: str, tokens: Collection[str]) -> str:
    """Cut a text where the first of these tokens starts."""
    return text[: min((text.index(token) for token in tokens if token in text), default=None)]
