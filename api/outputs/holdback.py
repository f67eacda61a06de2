"""Keeps stop strings out of a reply, as OpenAI's API does."""

from collections.abc import Sequence

from common.generation import Token


class HoldBack:
    """Withholds text for as long as it could be the start of a stop string."""

    def __init__(
        self, stops: Sequence[str], markers: Sequence[str] = (), *, keeps_stop: bool = False, skips_special: bool = True
    ) -> None:
        self._markers = " ".join(markers)
        self._stops = () if keeps_stop else stops
        self._keeps_stop = keeps_stop
        self._skips_special = skips_special
        self._held = ""

    def hides(self, token: Token) -> bool:
        return token.special and self._skips_special

    def drops(self, token: Token) -> bool:
        """Say whether a token is left out at once. A hidden one that may be a marker is left for the parser."""
        return self.hides(token) and token.text not in self._markers

    def push(self, token: Token) -> str:
        """Add a token, and return the text that is now safe to show."""
        text = self._held if self.drops(token) else self._held + token.text
        if token.finish:  # the worker has cut the text off just after the stop string
            return text if self._keeps_stop else text.removesuffix(token.finish.stop or "")
        if not self._stops:
            return text
        num_safe = min(first_possible_start(text, stop) for stop in self._stops)
        self._held = text[num_safe:]
        return text[:num_safe]


def first_possible_start(text: str, stop: str) -> int:
    """Find the first index from which the rest of `text` could be the start of `stop`, or else the text's end."""
    start = text.find(stop[0])
    while start >= 0 and not stop.startswith(text[start:]):
        start = text.find(stop[0], start + 1)
    return len(text) if start < 0 else start
