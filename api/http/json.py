"""JSON as the API reads, holds and writes it."""

import re
from collections.abc import Iterator, Sequence
from typing import Any

import msgspec
import numpy as np
import pydantic_core

Json = dict[str, Any]

# Each costs far more to validate and to collect as garbage than the two bytes that spell it.
MAX_CONTAINERS = 20_000
MAX_VALUES = 1_100_000  # enough for the token ids of the longest context
# An escaped backslash, a pair of surrogates, or a lone one.
ESCAPES = re.compile(rb"\\(?:\\|u[dD][89abAB]\w\w\\u[dD][c-fC-F]\w\w|(?P<lone>u[dD][89a-fA-F][\da-fA-F]{2}))")
SLICE_BYTES = 1 << 20  # a call on bytes holds the GIL to its end, and a body with images may have 90 MB

to_json = msgspec.json.Encoder().encode


class BadJson(ValueError):
    """Its message goes after the name of what was read, as in "the body is not valid JSON"."""


def parse_json(data: bytes) -> Any:
    """Parse a caller's JSON strictly. Python's own parser lets NaN in, and overflows if deep."""
    check_structure([data])
    try:
        return pydantic_core.from_json(data, allow_inf_nan=False)
    except ValueError as error:
        mended = _replace_lone_surrogates(data)
        if mended == data:
            raise BadJson(f"is not valid JSON: {error}") from error
    return parse_json(mended)


def _replace_lone_surrogates(data: bytes) -> bytes:
    """Put U+FFFD for each half of a pair, such as JavaScript leaves when it cuts a string inside an emoji."""
    return ESCAPES.sub(lambda match: rb"\ufffd" if match["lone"] else match[0], data)


def check_structure(documents: Sequence[bytes]) -> None:
    """Refuse JSON documents that together have too many parts, without parsing them."""
    for letters, limit, noun in (b"[{", MAX_CONTAINERS, "arrays and objects"), (b",", MAX_VALUES, "values"):
        upper_bound = sum(piece.count(letter) for data in documents for piece in _slices(data) for letter in letters)
        if upper_bound > limit and sum(_count_outside_strings(letters, data) for data in documents) > limit:
            raise BadJson(f"has more than {limit} {noun}")


def _count_outside_strings(letters: bytes, data: bytes) -> int:
    marks = np.frombuffer(b"".join(_quotes_and(letters, data)), dtype=np.uint8)
    is_quote = marks == ord('"')
    is_in_string = np.logical_xor.accumulate(is_quote)
    return int(np.count_nonzero(~is_quote & ~is_in_string))


def _quotes_and(letters: bytes, data: bytes) -> Iterator[bytes]:
    """Yield what is left of each slice with only these letters, and its quotes that are not escaped."""
    others = bytes(byte for byte in range(256) if byte not in b'"' + letters)
    open_escape = b""  # a backslash that ended the last slice
    for piece in _slices(data):
        unpaired = (open_escape + piece).replace(b"\\\\", b"")
        open_escape = b"\\" if unpaired.endswith(b"\\") else b""
        yield unpaired.replace(b'\\"', b"").translate(None, others)


def _slices(data: bytes) -> Iterator[bytes]:
    for start in range(0, len(data), SLICE_BYTES):
        yield data[start : start + SLICE_BYTES]
