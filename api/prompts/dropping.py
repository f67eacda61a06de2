"""Drops the oldest turns of a conversation that does not fit, for a request that asks for that."""

from bisect import bisect_left
from collections.abc import Callable, Sequence
from dataclasses import replace

from api.errors import ContextExceeded
from api.prompts.conversation import Conversation, Turn
from api.prompts.roles import INSTRUCTIONS

ROOM_SHARE = 8  # the answer keeps up to an eighth of the context


def without_old_turns(
    conversation: Conversation, count_tokens: Callable[[Conversation], int], max_tokens: int
) -> Conversation:
    """Keep the instructions, the user's last message, and as many of the latest turns as fit."""
    messages = conversation.messages
    questions = [number for number, message in enumerate(messages) if message.role == "user"]

    def fits(candidate: Conversation, num_tokens: int) -> bool:
        try:
            return count_tokens(candidate) <= num_tokens
        except ContextExceeded:
            return False

    if not questions or fits(conversation, max_tokens):
        return conversation

    last_question = questions[-1]
    instructions = [message for message in messages[:1] if message.role in INSTRUCTIONS]

    def from_start(start: int) -> Conversation:
        task = [messages[last_question]] if start > last_question else []
        return replace(conversation, messages=[*instructions, *task, *messages[start:]])

    starts = [*questions, *_rounds_after(last_question, messages)]
    room = min(conversation.sampling.max_new_tokens or max_tokens, max_tokens // ROOM_SHARE)
    first_that_fits = bisect_left(starts[:-1], True, key=lambda start: fits(from_start(start), max_tokens - room))
    return from_start(starts[first_that_fits])


def _rounds_after(question: int, messages: Sequence[Turn]) -> list[int]:
    """List where each round of calls and results begins. An agent may fill its context in answering one message."""
    return [number for number in range(question + 1, len(messages)) if messages[number].role == "assistant"]
