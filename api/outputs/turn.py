"""Folds one sequence's tokens into the events of a turn, which every protocol with messages words in its own way."""

from collections import deque
from collections.abc import Sequence
from typing import NamedTuple

from api.outputs.holdback import HoldBack
from api.outputs.parser import Kind, ParsedText, Placed, TurnParser
from api.syntax.calls import numbered_id
from api.syntax.turn import TurnSyntax
from common.generation import Token
from common.queue.keys import digest

CALL_ID_LENGTH = 9  # Mistral's template takes only ids of nine letters and digits


class TurnEvent(NamedTuple):
    kind: Kind
    text: str
    tokens: Sequence[Token] = ()  # that begin in this piece of thinking or text
    call_id: str = ""  # of a call that begins


class _Span(NamedTuple):
    """Where a token is in the text that the parser is given."""

    token: Token
    start: int
    end: int

    @property
    def reach(self) -> int:
        """Its end, or for a token inside a character, the end of that character."""
        return max(self.end, self.start + 1)


class TurnReader:
    """Reads one token at a time, also for a whole reply, so that a stream cannot differ from that."""

    def __init__(self, syntax: TurnSyntax, hold_back: HoldBack, id_seed: str) -> None:
        """`id_seed` sets its calls' ids apart from those of any other sequence."""
        self.num_calls = 0
        self.num_thinking_tokens = 0
        self._syntax = syntax
        self._hold_back = hold_back
        self._id_seed = id_seed
        self._parser = TurnParser(syntax)
        self._spans: deque[_Span] = deque()  # of the tokens that the parser has not passed
        self._length = 0
        self._last_reported = -1  # the position of a token

    def push(self, token: Token) -> list[TurnEvent]:
        if not self._hold_back.drops(token):
            self._spans.append(_Span(token, self._length, self._length + len(token.text)))
            self._length += len(token.text)
        parsed = self._parser.push(self._hold_back.push(token), last=token.finish is not None)
        is_inside_character = not token.text and self._parser.num_parsed == self._length
        if is_inside_character and (kind := self._parser.current_kind):
            parsed.append(Placed(ParsedText(kind, ""), self._length))
        events = [event for event in map(self._event, parsed) if event.text or event.tokens]
        while self._spans and self._spans[0].reach <= self._parser.num_parsed:
            self._spans.popleft()
        return events

    def _event(self, placed: Placed) -> TurnEvent:
        kind, text = placed.parsed
        if kind is Kind.ARGUMENTS:
            return TurnEvent(kind, text)
        if kind is Kind.CALL_BEGUN:
            self.num_calls += 1
            return TurnEvent(kind, text, call_id=self._call_id(text))
        event = self._without_special_tokens(kind, text, placed.offset)
        if kind is Kind.THINKING:
            self.num_thinking_tokens += len(event.tokens)
        return event

    def _without_special_tokens(self, kind: Kind, text: str, offset: int) -> TurnEvent:
        """Find the tokens of a slice, and hide those special ones that were no marker after all."""
        pieces = []
        tokens = []
        for span in self._spans:
            is_inside = offset < span.reach and span.start < offset + max(len(text), 1)
            if not is_inside or self._hold_back.hides(span.token):
                continue
            pieces.append(text[max(span.start - offset, 0) : span.end - offset])
            if span.token.position > self._last_reported:
                self._last_reported = span.token.position
                tokens.append(span.token)
        return TurnEvent(kind, "".join(pieces), tokens)

    def _call_id(self, name: str) -> str:
        syntax = self._syntax
        if syntax.calls and syntax.calls.has_numbered_ids:
            return numbered_id(name, syntax.num_earlier_calls + self.num_calls - 1)
        return digest(f"{self._id_seed} {self.num_calls}")[:CALL_ID_LENGTH]
