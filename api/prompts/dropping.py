"""Drops the oldest turns of a conversation that does not fit, for a request that asks for that."""

from bisect import bisect_left
from collections.abc import Callable
from dataclasses import replace

from api.errors import ContextExceeded
from api.prompts.conversation import Conversation
from api.prompts.roles import INSTRUCTIONS

ROOM_SHARE = 8  # the answer keeps up to an eighth of the context


def without_old_turns(
    conversation: Conversation, count_tokens: Callable[[Conversation], int], max_tokens: int
) -> Conversation:
    """Keep the instructions, and as many of the latest turns as fit. What is kept starts with a user's message."""
    messages = conversation.messages
    instructions = [message for message in messages[:1] if message.role in INSTRUCTIONS]
    starts = [number for number, message in enumerate(messages) if message.role == "user"]
    room = min(conversation.sampling.max_new_tokens or max_tokens, max_tokens // ROOM_SHARE)

    def from_start(start: int) -> Conversation:
        return replace(conversation, messages=[*instructions, *messages[start:]])

    def fits(candidate: Conversation, num_tokens: int) -> bool:
        try:
            return count_tokens(candidate) <= num_tokens
        except ContextExceeded:
            return False

    if not starts or fits(conversation, max_tokens):
        return conversation
    first_that_fits = bisect_left(starts[:-1], True, key=lambda start: fits(from_start(start), max_tokens - room))
    return from_start(starts[first_that_fits])
