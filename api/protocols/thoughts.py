"""Packs a thought into the opaque field that clients send back even when they drop its text. It is not encrypted."""

from base64 import b64decode, b64encode

PREFIX = b64encode(b"tokenmill:1:").decode()


def pack_thought(text: str) -> str:
    return PREFIX + b64encode(text.encode()).decode()


def unpack_thought(packed: str | None) -> str:
    """Return the thought in a field. One that another server wrote, or that is damaged, has none for us."""
    if not packed or not packed.startswith(PREFIX):
        return ""
    try:
        return b64decode(packed.removeprefix(PREFIX)).decode()
    except ValueError:
        return ""
