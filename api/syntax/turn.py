"""How a model writes a whole turn. These types are stored with a job, so a new field needs a default."""

from enum import StrEnum

from msgspec import Struct

from api.syntax.calls import CallSyntax

ParameterTypes = dict[str, tuple[str, ...]]  # the JSON types that each of a tool's parameters may have
OTHER_KEYS = ""  # stands in `ParameterTypes` for the parameters that are not listed


class ThinkingSyntax(Struct, frozen=True):
    """The markers around a thought, with the whitespace that the template puts on their inner sides."""

    opener: str
    closer: str


class TextSyntax(Struct, frozen=True):
    """For a model that opens its text with a marker too, such as gpt-oss with its channels."""

    openers: tuple[str, ...]  # the first is that of a final answer
    closer: str  # if calls follow
    end: str  # if nothing follows


class Start(StrEnum):
    """Where the prompt leaves the turn."""

    NEW = "new"
    IN_THINKING = "in_thinking"
    AFTER_THINKING = "after_thinking"
    IN_TEXT = "in_text"


class TurnSyntax(Struct, frozen=True, omit_defaults=True):
    """What one request's turn may hold. Its grammar and its parser both follow from this."""

    start: Start = Start.NEW
    thinking: ThinkingSyntax | None = None
    text: TextSyntax | None = None
    calls: CallSyntax | None = None
    tools: dict[str, ParameterTypes] = {}  # that may be called. The types are there only if the syntax hides them
    num_earlier_calls: int = 0

    def markers(self) -> list[str]:
        """List all the fixed text that the parser must see, even where it is made of special tokens."""
        markers: list[str] = []
        if self.thinking:
            markers += self.thinking.opener, self.thinking.closer
        if self.text:
            markers += *self.text.openers, self.text.closer, self.text.end
        if self.calls:
            markers += *self.calls.heads, *self.calls.next_heads, *self.calls.ends, self.calls.quote
        if self.calls and (pairs := self.calls.pairs):
            markers += pairs.before_key, pairs.before_value, pairs.after_value, pairs.separator
            markers += pairs.before_text or "", pairs.after_text
        return markers
