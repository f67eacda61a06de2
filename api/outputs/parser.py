"""Parses a turn's text into thinking, text and tool calls, however it is cut into pieces."""

import re
from collections.abc import Callable, Sequence
from enum import Enum, auto
from functools import lru_cache
from typing import NamedTuple

from api.outputs.buffer import Buffer
from api.outputs.pairs import PairsReader
from api.outputs.values import JsonObjectReader, ValueReader
from api.syntax.calls import ANY_SLOT, JSON, NAME, SLOT_PATTERNS, CallSyntax, before_slot
from api.syntax.turn import Start, TurnSyntax

NAME_LETTER = r"[\w.:/ -]"


class Kind(Enum):
    THINKING = auto()
    TEXT = auto()
    CALL_BEGUN = auto()  # its text is the tool's whole name
    ARGUMENTS = auto()  # more of the latest call's JSON


class ParsedText(NamedTuple):
    kind: Kind
    text: str


class Placed(NamedTuple):
    parsed: ParsedText
    offset: int  # in all that was pushed. Thinking and text are that very slice


State = Callable[[], ParsedText | None]


class TurnParser:
    """A state machine. Each state is a method that takes what it can from the buffer, and may name the next state."""

    def __init__(self, syntax: TurnSyntax) -> None:
        self._syntax = syntax
        self._buffer = Buffer()
        self._may_think = syntax.start is Start.NEW
        self._bare_heads = syntax.calls.bare_heads(list(syntax.tools)) if syntax.calls else []
        self._text_closers = _text_closers(syntax)
        self._heads: Sequence[str] = ()  # the spellings of the call's head that comes next
        self._arguments: JsonObjectReader | ValueReader | PairsReader | None = None
        first_states: dict[Start, State] = {
            Start.NEW: self._at_start,
            Start.IN_THINKING: self._before_thinking,
            Start.AFTER_THINKING: self._at_start,
            Start.IN_TEXT: self._in_text if syntax.text else self._at_start,  # a call may have no trigger
        }
        self._state = first_states[syntax.start]

    @property
    def num_parsed(self) -> int:
        return self._buffer.offset

    @property
    def current_kind(self) -> Kind | None:
        """What more text would be, if that is thinking or text."""
        kinds: dict[State, Kind] = {self._in_thinking: Kind.THINKING, self._in_text: Kind.TEXT}
        return kinds.get(self._state)

    def push(self, text: str, *, last: bool) -> list[Placed]:
        """Parse the turn's next piece. What may be the start of a marker is held back, unless the piece is the last."""
        self._buffer.text += text
        self._buffer.has_ended = last
        events = []
        while True:
            state = self._state
            offset = self._buffer.offset
            parsed = state()
            if parsed and parsed.text:
                events.append(Placed(parsed, offset))
            if self._state is state:
                return events

    def _at_start(self) -> None:
        """Tell what the turn's next part is by its first words. One that has no opener is text."""
        openers = self._openers()
        buffer = self._buffer
        start = buffer.text.lstrip()
        for opener, state in openers.items():
            if start.startswith(opener.strip()):
                buffer.take(len(buffer.text) - len(start))
                if opener not in self._bare_heads:
                    buffer.skip(opener.strip())
                self._state = state
                return
        may_be_opener = any(opener.strip().startswith(start) for opener in openers)
        if buffer.has_ended or not may_be_opener:
            self._state = self._in_text

    def _openers(self) -> dict[str, State]:
        syntax = self._syntax
        openers: dict[str, State] = dict.fromkeys(self._bare_heads, self._before_calls)
        if syntax.text:
            openers |= dict.fromkeys(syntax.text.openers, self._in_text)
        if syntax.thinking and self._may_think:
            openers[syntax.thinking.opener] = self._before_thinking
        return openers

    def _before_thinking(self) -> None:
        assert self._syntax.thinking
        opener = self._syntax.thinking.opener
        whitespace = opener.removeprefix(opener.rstrip())
        if not self._buffer.may_become([whitespace]):
            self._buffer.skip(whitespace)
            self._state = self._in_thinking

    def _in_thinking(self) -> ParsedText:
        assert self._syntax.thinking
        thought, closer = self._buffer.take_until(_with_less_whitespace(self._syntax.thinking.closer))
        if closer:
            self._buffer.skip(closer)
            self._may_think = self._syntax.text is not None  # a model with channels may go back to any
            self._state = self._after_thinking
        return ParsedText(Kind.THINKING, thought)

    def _after_thinking(self) -> None:
        while self._buffer.skip("\n"):
            pass
        if self._buffer.text:
            self._state = self._at_start

    def _in_text(self) -> ParsedText:
        syntax = self._syntax
        text, closer = self._buffer.take_until(self._text_closers)
        if syntax.text and closer == syntax.text.closer:
            self._buffer.skip(closer)
            self._state = self._at_start
        elif closer:
            self._buffer.take(len(closer) - len(closer.lstrip()))
            self._state = self._before_calls
        elif syntax.text and self._buffer.has_ended:
            text = text.removesuffix(syntax.text.end)
        return ParsedText(Kind.TEXT, text)

    def _before_calls(self) -> None:
        self._heads = [head.lstrip() for head in self._calls.heads]
        self._state = self._in_head

    def _in_head(self) -> ParsedText | None:
        for head in self._heads:
            if match := _pattern_of(head).match(self._buffer.text):
                self._buffer.take(match.end())
                self._arguments = self._reader_for(match["name"])
                self._state = self._in_arguments
                return ParsedText(Kind.CALL_BEGUN, match["name"])
        return None

    def _reader_for(self, name: str) -> JsonObjectReader | ValueReader | PairsReader:
        calls = self._calls
        if calls.pairs:
            return PairsReader(self._buffer, calls, calls.pairs, self._syntax.tools.get(name, {}))
        if calls.quote == JSON:
            return JsonObjectReader(self._buffer)
        return ValueReader(self._buffer, calls.quote)

    def _in_arguments(self) -> ParsedText:
        assert self._arguments
        piece = self._arguments.read()
        if self._arguments.is_done:
            self._state = self._after_call
        return ParsedText(Kind.ARGUMENTS, piece)

    def _after_call(self) -> None:
        calls, buffer = self._calls, self._buffer
        next_starts = tuple(map(before_slot, calls.next_heads))
        if buffer.text.startswith(next_starts):
            self._heads = calls.next_heads
            self._state = self._in_head
        elif calls.text_may_follow and not buffer.may_become(next_starts) and buffer.skip(calls.ends[0]):
            self._state = self._in_text

    @property
    def _calls(self) -> CallSyntax:
        assert self._syntax.calls
        return self._syntax.calls


def _text_closers(syntax: TurnSyntax) -> list[str]:
    closers = []
    if syntax.text:
        closers.append(syntax.text.closer)
    if syntax.calls and syntax.calls.trigger:
        closers += _with_less_whitespace(syntax.calls.gap + syntax.calls.trigger)
    return closers


def _with_less_whitespace(marker: str) -> list[str]:
    """List a marker with all of its leading whitespace, with less, and with none."""
    num_spaces = len(marker) - len(marker.lstrip())
    return [marker[start:] for start in range(num_spaces + 1)]


@lru_cache(maxsize=256)
def _pattern_of(head: str) -> re.Pattern[str]:
    parts = []
    name = f"(?P<name>{NAME_LETTER}+?)"
    for part in ANY_SLOT.split(head):
        if part == NAME:
            parts.append(name)
            name = "(?P=name)"
        else:
            parts.append(SLOT_PATTERNS.get(part) or re.escape(part))
    if head.endswith(NAME):
        parts.append(f"(?=(?!{NAME_LETTER})(?s:.))")  # only what follows shows that the name is whole
    return re.compile("".join(parts))
