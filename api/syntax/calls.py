"""How a model writes its tool calls. These types are stored with a job, so a new field needs a default."""

import re
from collections.abc import Sequence
from itertools import takewhile

from msgspec import Struct

# The slots in a call's fixed text.
NAME = "$name"
ID = "$id"
INDEX = "$index"  # among all the calls of the conversation
ANY_SLOT = re.compile(r"(\$name|\$id|\$index)")
SLOT_PATTERNS = {ID: "[a-zA-Z0-9]{9}", INDEX: "[0-9]{1,6}"}
NUMBERED_ID = f"functions.{NAME}:{INDEX}"  # Kimi's models write only an id, and are trained on ids of this form

# The notations of values, each known by its quote. Any other quote is a marker, as in Gemma 4: between two of them
# nothing is escaped, and an object's keys are bare.
JSON = '"'
PYTHON = "'"  # which takes JSON as well


class PairSyntax(Struct, frozen=True, omit_defaults=True):
    """Arguments that are written one by one, each as `before_key + KEY + before_value + VALUE + after_value`."""

    before_key: str
    before_value: str
    after_value: str
    separator: str = ""
    # These stand around a string that is written as it is. None if strings are quoted, like any other value.
    before_text: str | None = None
    after_text: str = ""
    if_empty: str = ""  # may stand for no arguments at all

    @property
    def hides_types(self) -> bool:
        """Whether a string looks like any other value, so that only the tool's schema tells 7 from "7"."""
        return self.before_text == self.before_value


class CallSyntax(Struct, frozen=True, omit_defaults=True):
    """A turn's calls are `head + ARGUMENTS + next_head + ARGUMENTS ... + end`.

    Each of the three has a list of spellings that the model may use. The template's own comes first.
    """

    heads: tuple[str, ...]
    next_heads: tuple[str, ...]  # none if a turn has at most one call
    ends: tuple[str, ...]
    trigger: str = ""  # the marker that ends the turn's text. A head that does not start with it cannot follow text
    gap: str = ""  # the whitespace between text and the trigger
    pairs: PairSyntax | None = None  # None if the arguments are one object
    quote: str = JSON
    text_may_follow: bool = False

    @property
    def has_numbered_ids(self) -> bool:
        return NUMBERED_ID in self.heads[0]

    def follows_text(self, head: str) -> bool:
        return bool(self.trigger) and head.startswith(self.trigger)

    def bare_heads(self, names: list[str]) -> list[str]:
        """List the ways in which a call to one of these tools starts, if it has no trigger."""
        heads = [head for head in self.heads if not self.follows_text(head)]
        return [before_slot(head.replace(NAME, name)) for head in heads for name in names]


def before_slot(text: str) -> str:
    return ANY_SLOT.split(text, maxsplit=1)[0]


def numbered_id(name: str, index: int) -> str:
    return NUMBERED_ID.replace(INDEX, str(index)).replace(NAME, name)


def shared_start(texts: Sequence[Sequence[str]]) -> str:
    """Return the start that some texts share. One that is given as a list of pieces is never cut inside a piece."""
    columns = takewhile(lambda pieces: len(set(pieces)) == 1, zip(*texts, strict=False))
    return "".join(pieces[0] for pieces in columns)
