"""Measures a body against --payload-limit, in which its images do not count.

Before the JSON is parsed, all that may be an image is left out, which bounds the structure. Afterwards only the real
images are, which bounds the text. That takes the request's model, so `api.jobs.text_limit` does it.
"""

import re
from typing import Any

from api.errors import ApiError, invalid

BASE64_START = re.compile(rb';base64,|"data"\s*:\s*"')  # in a `data:` URL, or in an image block of Anthropic's


def too_much_text(limit: int) -> ApiError:
    return invalid(
        f"length limit exceeded: apart from images that its model takes, the body may have at most {limit} bytes "
        "(--payload-limit)",
        status=413,
    )


def fits_without_base64(data: bytes, limit: int) -> bool:
    """Say whether JSON, or the start of it, has at most `limit` bytes outside what may be an image's data."""
    counted = 0
    position = 0
    string_end = -1
    while True:
        marker = BASE64_START.search(data, position, position + limit - counted + 1)
        if marker is None:
            return counted + len(data) - position <= limit
        start = marker.end()
        counted += start - position
        if counted > limit:
            return False
        if string_end < start:  # one string may hold many URLs, and is searched only once
            string_end = _find(data, b'"', start, len(data))
        position = _find(data, b")", start, string_end)  # where a Markdown image ends


def count_text_bytes(value: Any) -> int:
    """Add up the sizes in UTF-8 of all strings in parsed JSON."""
    count = 0
    pending = [value]
    while pending:
        item = pending.pop()
        if isinstance(item, str):
            count += len(item) if item.isascii() else len(item.encode())
        elif isinstance(item, list):
            pending += item
        elif isinstance(item, dict):
            pending += item.keys()
            pending += item.values()
    return count


def _find(data: bytes, byte: bytes, start: int, stop: int) -> int:
    """Give the first place of `byte` in a range, or else the range's end."""
    place = data.find(byte, start, stop)
    return stop if place < 0 else place
