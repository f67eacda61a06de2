"""Reads arguments that a model writes one by one, and gives them as one JSON object."""

from collections.abc import Callable

from api.outputs.buffer import Buffer
from api.outputs.values import ValueReader, in_json_string, may_start, typed_json
from api.syntax.calls import CallSyntax, PairSyntax, before_slot, shared_start
from api.syntax.turn import OTHER_KEYS, ParameterTypes

ANY_TYPE = ("string", "number", "boolean", "null", "array", "object")


class PairsReader:
    """A state machine. Each state is a method that takes what it can from the buffer, and may name the next state."""

    def __init__(self, buffer: Buffer, syntax: CallSyntax, pairs: PairSyntax, types: ParameterTypes) -> None:
        self.is_done = False
        self._buffer = buffer
        self._pairs = pairs
        self._quote = syntax.quote
        self._types_by_key = types
        self._after_last = before_slot(shared_start([*syntax.next_heads, *syntax.ends]))
        self._after_key = shared_start([pairs.before_value, pairs.before_text or pairs.before_value])
        self._state: Callable[[], str] = self._opening
        self._is_first = True
        self._types: tuple[str, ...] = ANY_TYPE  # of the current argument, as are the next two
        self._value = ValueReader(buffer, self._quote)
        self._undecided = ""  # its text, while that may still spell something other than a string

    def read(self) -> str:
        pieces = []
        while not self.is_done:
            state = self._state
            pieces.append(state())
            if self._state == state:
                break
        return "".join(pieces)

    def _opening(self) -> str:
        self._state = self._before_key
        return "{"

    def _before_key(self) -> str:
        buffer = self._buffer
        if self._is_first:
            buffer.skip(self._pairs.if_empty)
        if buffer.text.startswith(self._after_last):
            self.is_done = True
            return "}"
        separator = "" if self._is_first else self._pairs.separator
        if not buffer.may_become([self._after_last]) and buffer.skip(separator + self._pairs.before_key):
            self._state = self._in_key
        return ""

    def _in_key(self) -> str:
        key, found, _ = self._buffer.text.partition(self._after_key)
        if not found:
            return ""
        self._buffer.take(len(key))
        self._types = self._types_by_key.get(key) or self._types_by_key.get(OTHER_KEYS, ANY_TYPE)
        self._state = self._before_value
        comma = "" if self._is_first else ", "
        self._is_first = False
        return f'{comma}"{in_json_string(key)}": '

    def _before_value(self) -> str:
        pairs, buffer = self._pairs, self._buffer
        may_be_text = "string" in self._types or not pairs.hides_types
        if pairs.before_text is not None and may_be_text:
            if buffer.may_become([pairs.before_text]):
                return ""
            if buffer.skip(pairs.before_text):
                return self._begin_text()
        if buffer.skip(pairs.before_value):
            self._value = ValueReader(buffer, self._quote)
            self._state = self._in_value
        return ""

    def _begin_text(self) -> str:
        if self._pairs.hides_types and self._types != ("string",):
            self._undecided = ""
            self._state = self._in_text_or_value
            return ""
        self._state = self._in_text
        return '"'

    def _in_text(self) -> str:
        text, has_ended = self._take_text()
        return in_json_string(text) + ('"' if has_ended else "")

    def _in_text_or_value(self) -> str:
        text, has_ended = self._take_text()
        self._undecided += text
        if has_ended:
            return typed_json(self._undecided, self._types)
        if may_start(self._undecided, self._types):
            return ""
        self._state = self._in_text
        return '"' + in_json_string(self._undecided)

    def _take_text(self) -> tuple[str, bool]:
        text, closer = self._buffer.take_until([self._pairs.after_text])
        if closer:
            self._buffer.skip(closer)
            self._state = self._before_key
        return text, closer is not None

    def _in_value(self) -> str:
        piece = self._value.read()
        if self._value.is_done:
            self._state = self._after_value
        return piece

    def _after_value(self) -> str:
        if self._buffer.skip(self._pairs.after_value):
            self._state = self._before_key
        return ""
