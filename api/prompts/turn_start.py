"""Tells from the end of a prompt what the model's turn may hold, and when its thinking must stop."""

from api.prompts.chat import RenderedChat
from api.prompts.conversation import Conversation
from api.prompts.ending import Ending
from api.prompts.learning.efforts import NO_EFFORT
from api.prompts.learning.language import Language
from api.prompts.tokenizing import PromptEncoder
from api.syntax.turn import Start, TurnSyntax
from common.generation import ThinkingBudget


def turn_after(rendered: RenderedChat, conversation: Conversation) -> TurnSyntax:
    """Describe the turn that follows a prompt, apart from its calls."""
    language = rendered.language
    start = _continued_start(rendered) if conversation.ending is Ending.CONTINUED else _new_start(rendered)
    may_think = start in (Start.NEW, Start.IN_THINKING)
    return TurnSyntax(
        start=start,
        thinking=language.thinking if may_think else None,
        text=language.text,
        num_earlier_calls=sum(len(message.calls) for message in conversation.messages),
    )


def answer_so_far(rendered: RenderedChat) -> str:
    """Return the text of the message that is continued, without its thinking."""
    thinking = rendered.language.thinking
    if _continued_start(rendered) is Start.IN_THINKING:
        return ""
    if thinking and thinking.closer.strip() in rendered.continued:
        return rendered.continued.rpartition(thinking.closer.strip())[2].lstrip("\n")
    return rendered.continued


def thinking_budget(
    turn: TurnSyntax, conversation: Conversation, language: Language, encoder: PromptEncoder
) -> ThinkingBudget | None:
    """Say when a worker must close the thought. A model that cannot be told not to think gets no tokens for it."""
    num_tokens = conversation.thinking_budget
    if conversation.reasoning_effort == NO_EFFORT and not language.efforts.can_turn_off:
        num_tokens = 0
    if num_tokens is None or turn.thinking is None:
        return None
    opener = "" if turn.start is Start.IN_THINKING else turn.thinking.opener.strip()
    closer = turn.thinking.closer
    forced = closer
    if turn.text and not turn.calls:  # or it could open another thought. With calls, the grammar forbids that
        forced += turn.text.openers[0]
    return ThinkingBudget(num_tokens, opener, closer.strip(), tuple(encoder.encode_ending(forced)))


def _new_start(rendered: RenderedChat) -> Start:
    """A template may leave thinking to the model, open it, or close it."""
    thinking = rendered.language.thinking
    ending = rendered.text[-256:].rstrip()
    if thinking and ending.endswith(thinking.opener.strip()):
        return Start.IN_THINKING
    closes_any_message = rendered.language.text is not None
    if thinking and ending.endswith(thinking.closer.strip()) and not closes_any_message:
        return Start.AFTER_THINKING
    return Start.NEW


def _continued_start(rendered: RenderedChat) -> Start:
    thinking = rendered.language.thinking
    content = rendered.continued.lstrip()
    if thinking and content.startswith(thinking.opener.strip()) and thinking.closer.strip() not in content:
        return Start.IN_THINKING
    return Start.IN_TEXT
