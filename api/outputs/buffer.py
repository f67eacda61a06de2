"""The text that a parser has been given and has not yet taken."""

from collections.abc import Iterable, Sequence

from api.outputs.holdback import first_possible_start


class Buffer:
    def __init__(self) -> None:
        self.text = ""
        self.offset = 0  # of `text`, in all that was given
        self.has_ended = False

    def take(self, length: int) -> str:
        taken = self.text[:length]
        self.text = self.text[length:]
        self.offset += len(taken)
        return taken

    def take_until(self, markers: Sequence[str]) -> tuple[str, str | None]:
        """Take the text before the first marker, and return that marker too, but leave it in the buffer.

        Until one comes, take all that cannot be the start of one.
        """
        starts = {marker: self.text.find(marker) for marker in markers if marker in self.text}
        if starts:
            first = min(starts, key=starts.__getitem__)
            return self.take(starts[first]), first
        if self.has_ended or not markers:
            return self.take(len(self.text)), None
        return self.take(min(first_possible_start(self.text, marker) for marker in markers)), None

    def skip(self, prefix: str) -> bool:
        """Take a prefix if it is there, and say whether it was."""
        is_there = self.text.startswith(prefix)
        if is_there:
            self.take(len(prefix))
        return is_there

    def may_become(self, prefixes: Iterable[str]) -> bool:
        """Say whether more text could make it start with one of these."""
        text = self.text
        return not self.has_ended and any(len(text) < len(prefix) and prefix.startswith(text) for prefix in prefixes)
