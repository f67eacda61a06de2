"""Gathers the items or blocks of an agent's history into turns."""

from collections.abc import Sequence

from api.prompts.conversation import Call, Image, Turn


class TurnBuilder:
    def __init__(self) -> None:
        self.turns: list[Turn] = []

    def add_instructions(self, parts: Sequence[str | Image]) -> None:
        """Add to the system prompt, until the conversation has begun.

        Later instructions stay where they are, as a user's text: moving them up would change the cached prefix.
        """
        if not any(parts):
            return
        if not self.turns:
            self.turns.append(Turn("system", parts))
        elif self.turns[-1].role == "system":
            self.turns[-1] = Turn("system", _with_blank_line(self.turns[-1].parts, parts))
        else:
            self.add_user(parts)

    def add_user(self, parts: Sequence[str | Image]) -> None:
        self.turns.append(Turn("user", parts))

    def add_result(self, call_id: str | None, parts: Sequence[str | Image]) -> None:
        self.turns.append(Turn("tool", parts, call_id=call_id))

    def add_thought(self, text: str) -> None:
        if text:
            turn = self._assistant_turn()
            self.turns[-1] = turn._replace(thinking=f"{turn.thinking}\n\n{text}" if turn.thinking else text)

    def add_answer(self, parts: Sequence[str | Image]) -> None:
        if any(parts):
            turn = self._assistant_turn()
            self.turns[-1] = turn._replace(parts=[*turn.parts, *parts])

    def add_call(self, call: Call) -> None:
        turn = self._assistant_turn()
        self.turns[-1] = turn._replace(calls=[*turn.calls, call])

    def _assistant_turn(self) -> Turn:
        """Return the assistant's turn that is being gathered, since its thinking, text and calls come apart."""
        if not self.turns or self.turns[-1].role != "assistant":
            self.turns.append(Turn("assistant", ()))
        return self.turns[-1]


def _with_blank_line(first: Sequence[str | Image], second: Sequence[str | Image]) -> list[str | Image]:
    *earlier, last = first
    following, *later = second
    if isinstance(last, str) and isinstance(following, str):
        return [*earlier, f"{last}\n\n{following}", *later]
    return [*first, *second]
