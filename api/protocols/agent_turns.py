"""Gathers the items or blocks of an agent's history into turns."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from itertools import groupby

from api.prompts.conversation import Call, Image, Turn

BLANK_LINE = "\n\n"


@dataclass
class _OpenTurn:
    """A turn that later items may add to. Its texts are joined only at the end, since it may have thousands."""

    role: str
    parts: list[str | Image] = field(default_factory=list)
    thoughts: list[str] = field(default_factory=list)
    calls: list[Call] = field(default_factory=list)
    call_id: str | None = None
    num_instructions: int = 0  # the messages that a system prompt is made of

    def close(self) -> Turn:
        parts = _as_paragraphs(self.parts) if self.num_instructions > 1 else self.parts
        thinking = BLANK_LINE.join(self.thoughts) or None
        return Turn(self.role, parts, thinking=thinking, calls=self.calls, call_id=self.call_id)


class TurnBuilder:
    def __init__(self) -> None:
        self._turns: list[_OpenTurn] = []

    def turns(self) -> list[Turn]:
        return [turn.close() for turn in self._turns]

    def add_instructions(self, parts: Sequence[str | Image]) -> None:
        """Add to the system prompt, until the conversation has begun.

        Later instructions stay where they are, as a user's text: moving them up would change the cached prefix.
        """
        if not any(parts):
            return
        has_begun = bool(self._turns) and self._turns[-1].role != "system"
        if has_begun:
            self.add_user(parts)
            return
        system = self._open_turn("system")
        system.parts += parts
        system.num_instructions += 1

    def add_user(self, parts: Sequence[str | Image]) -> None:
        self._turns.append(_OpenTurn("user", list(parts)))

    def add_result(self, call_id: str | None, parts: Sequence[str | Image]) -> None:
        self._turns.append(_OpenTurn("tool", list(parts), call_id=call_id))

    def add_thought(self, text: str) -> None:
        if text:
            self._open_turn("assistant").thoughts.append(text)

    def add_answer(self, parts: Sequence[str | Image]) -> None:
        if any(parts):
            self._open_turn("assistant").parts += parts

    def add_call(self, call: Call) -> None:
        self._open_turn("assistant").calls.append(call)

    def _open_turn(self, role: str) -> _OpenTurn:
        """Return the last turn if it has this role, and else begin one."""
        if not self._turns or self._turns[-1].role != role:
            self._turns.append(_OpenTurn(role))
        return self._turns[-1]


def _as_paragraphs(parts: list[str | Image]) -> list[str | Image]:
    """Join adjacent texts with blank lines. Many templates would run one instruction into the next."""
    joined: list[str | Image] = []
    for is_text, run in groupby(filter(None, parts), key=lambda part: isinstance(part, str)):
        adjacent = list(run)
        joined += [BLANK_LINE.join(map(str, adjacent))] if is_text else adjacent
    return joined
