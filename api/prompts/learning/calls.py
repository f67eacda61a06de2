"""Learns how a template writes tool calls, from the differences between turns with few and with more arguments."""

import re
from collections.abc import Collection
from typing import NamedTuple

from msgspec.structs import replace

from api.http.json import Json
from api.prompts.learning.markers import MARKER, before_any, common_start, from_last_marker
from api.prompts.learning.probes import ANSWER, IDS, KEYS, NAMES, VALUE, Probes
from api.prompts.learning.thinking import ANSWERING, after_thinking
from api.syntax.calls import ID, INDEX, JSON, NAME, NUMBERED_ID, PYTHON, CallSyntax, PairSyntax, before_slot
from api.syntax.formats import HARMONY, LLAMA_3
from api.syntax.turn import TextSyntax, ThinkingSyntax

KEY, OTHER_KEY = KEYS
NUMBER = 7001
ONE_STRING = {KEY: VALUE}
JSON_OBJECT = re.compile(rf'\{{\s*"{KEY}":\s*"{VALUE}"\s*\}}')
MARKED_OBJECT = re.compile(rf"\{{{KEY}:(<.+>){VALUE}\1\}}")
# Templates write the id that the server made up, but their models mostly leave it out.
OPTIONAL_ID = re.compile(rf', "id": "{re.escape(ID)}"|\[CALL_ID\]{re.escape(ID)}')
FIRST_NUMBER = re.compile(r'(?<=[":])0(?=["<])')  # that a template gives a call by itself
SECOND_NUMBER = re.compile(r'(?<=[":])1(?=["<])')


class Frame(NamedTuple):
    """The fixed text of calls, as in `CallSyntax`, and the syntax of their arguments."""

    head: str
    next_head: str | None
    end: str
    pairs: PairSyntax | None
    quote: str


class CallLearner:
    def __init__(
        self, probes: Probes, thinking: ThinkingSyntax | None, text: TextSyntax | None, end_tokens: Collection[str]
    ) -> None:
        self._probes = probes
        self._thinking = thinking
        self._text = text
        self._end_tokens = end_tokens

    def learn(self) -> CallSyntax | None:
        """Describe the template's calls. None if it shows none, or if they have a shape that we do not know."""
        frame = self._object_frame() or self._pairs_frame()
        if frame is None or NAME not in frame.head:
            return None
        frame = _with_index(frame)
        syntax = CallSyntax(
            heads=_spellings(frame.head),
            next_heads=_spellings(frame.next_head) if frame.next_head else (),
            ends=tuple(spelling for end in self._ends(frame.end) for spelling in _spellings(end)),
            trigger="" if self._text else _trigger(frame.head),
            pairs=frame.pairs,
            quote=frame.quote,
        )
        for known in LLAMA_3, HARMONY:
            if known.heads[0] == frame.head:
                return replace(syntax, heads=known.heads, trigger=known.trigger)
        return self._with_text(syntax)

    def _written(self, *arguments: Json, content: str = "") -> str:
        """Render a turn with calls, and put slots for their names and ids."""
        text = self._probes.turn(self._probes.calling(*arguments, content=content))
        text = after_thinking(text, self._thinking).lstrip("\n")
        text = re.sub("|".join(NAMES), NAME, text)
        return re.sub("|".join(IDS), ID if NAME in text else NUMBERED_ID, text)

    def _object_frame(self) -> Frame | None:
        one_call = self._written(ONE_STRING)
        match = JSON_OBJECT.search(one_call) or MARKED_OBJECT.search(one_call)
        if not match:
            return None
        head, _, end = one_call.partition(match[0])
        _, *between, _ = f"{self._written(ONE_STRING, ONE_STRING)}{match[0]}".split(match[0])
        next_head = between[0] if len(between) == len(NAMES) else None
        return Frame(head, next_head, end, pairs=None, quote=match[1] if match.groups() else JSON)

    def _pairs_frame(self) -> Frame | None:
        """Learn arguments that are written one by one. What comes before the first, and after the last, is fixed."""
        one_pair = self._written(ONE_STRING)
        if not re.search(f"{KEY}.+{VALUE}", one_pair, re.DOTALL):
            return None
        no_pair = self._written({})
        head = common_start(no_pair, one_pair.partition(KEY)[0])
        end = no_pair.removeprefix(head).lstrip("\n")
        if_empty = no_pair.removeprefix(head).removesuffix(end)

        def pairs_of(arguments: Json) -> str:
            return self._written(arguments).removeprefix(head).removesuffix(end)

        before_key, _, rest = pairs_of(ONE_STRING).partition(KEY)
        before_text, _, after_text = rest.partition(VALUE)
        before_value, _, after_value = pairs_of({KEY: NUMBER}).partition(KEY)[2].partition(str(NUMBER))
        between = pairs_of({KEY: VALUE, OTHER_KEY: VALUE}).partition(VALUE)[2].partition(OTHER_KEY)[0]
        separator = between.removeprefix(after_text).removesuffix(before_key)
        if not (one_pair.endswith(end) and end.strip() and before_value and after_text):
            return None

        pairs = PairSyntax(before_key, before_value, after_value, separator, if_empty=if_empty)
        quote = PYTHON
        strings_are_quoted = before_text in (before_value + JSON, before_value + PYTHON)
        if not strings_are_quoted:
            pairs = replace(pairs, before_text=before_text, after_text=after_text)
            quote = PYTHON if repr(VALUE) in pairs_of({KEY: [VALUE]}) else JSON
        two_calls = self._written(ONE_STRING, ONE_STRING).split(pairs_of(ONE_STRING))
        return Frame(head, two_calls[1] if len(two_calls) > len(NAMES) else None, end, pairs, quote)

    def _ends(self, rendered: str) -> tuple[str, ...]:
        """Cut off the token that ends the turn. If the model has not listed it as an end, it may be written or not."""
        end = before_any(rendered, self._end_tokens)
        turns_have_an_end = bool(self._probes.turn(ANSWERING).partition(ANSWER)[2].strip())
        if end != rendered or not turns_have_an_end:
            return (end.rstrip(),)
        return end.removesuffix(from_last_marker(end)).rstrip(), end.rstrip()

    def _with_text(self, syntax: CallSyntax) -> CallSyntax:
        """Add where the template puts the text of a message that has calls."""
        before, is_shown, after = self._written({}, content=ANSWER).partition(ANSWER)
        if not is_shown or not syntax.trigger:
            return syntax
        if syntax.trigger in before:
            return replace(syntax, text_may_follow=True)
        return replace(syntax, gap=after.removesuffix(after.lstrip()))


def _with_index(frame: Frame) -> Frame:
    """Put a slot for the number of each call, if the template counts them."""
    if not (frame.next_head and FIRST_NUMBER.search(frame.head) and SECOND_NUMBER.search(frame.next_head)):
        return frame
    return frame._replace(head=FIRST_NUMBER.sub(INDEX, frame.head), next_head=SECOND_NUMBER.sub(INDEX, frame.next_head))


def _trigger(head: str) -> str:
    """Find the marker that a head starts with. One that starts like ordinary text has none."""
    fixed = before_slot(head)
    if match := MARKER.match(fixed):
        return match[0]
    return fixed if fixed.startswith("<") else ""


def _spellings(text: str) -> tuple[str, ...]:
    without_id = OPTIONAL_ID.sub("", text)
    return (text,) if without_id == text else (text, without_id)
