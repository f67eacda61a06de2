"""Learns how a template writes thinking, and whether it marks the answer too."""

from collections.abc import Collection

from msgspec.structs import replace

from api.http.json import Json
from api.prompts.learning.markers import before_any, from_last_marker, through_first_marker
from api.prompts.learning.probes import ANSWER, THOUGHT, Probes
from api.syntax.formats import HARMONY_TEXT_OPENERS, THINKING_FORMATS
from api.syntax.turn import TextSyntax, ThinkingSyntax

AS_PART = "content"  # the thought is a part of the content
THINKING_FIELDS = "reasoning_content", "reasoning", "tool_plan", AS_PART
ANSWERING = {"role": "assistant", "content": ANSWER}


def with_thinking(message: Json, thought: str, field: str) -> Json:
    if field == "reasoning_content":  # transformers gives it under both names
        return message | {field: thought, "thinking": thought}
    if field != AS_PART:
        return message | {field: thought}
    texts = [{"type": "text", "text": message["content"]}] if message.get("content") else []
    return message | {"content": [{"type": "thinking", "thinking": thought}, *texts]}


def find_thinking_field(probes: Probes) -> str | None:
    """Find the field of a message in which the template looks for its thinking."""
    return next((field for field in THINKING_FIELDS if _thinking_turn(probes, field)), None)


def learn_thinking(probes: Probes, field: str | None) -> ThinkingSyntax | None:
    if field is None:
        return _named_in(probes.source)
    before, _, after = _thinking_turn(probes, field).partition(THOUGHT)
    opener = before.removeprefix(probes.generation_prompt)
    if opener == before or not opener.strip():  # the generation prompt has it already, or leaves thinking out
        opener = from_last_marker(before)
    closer = _closer_before_text_opener(probes, after) or through_first_marker(after.partition(ANSWER)[0])
    if not opener or not closer.strip():
        return None
    return ThinkingSyntax(opener.lstrip("\n"), closer)


def learn_text(probes: Probes, thinking: ThinkingSyntax | None, end_tokens: Collection[str]) -> TextSyntax | None:
    """Learn the markers of a template that opens an answer as it opens a thought. None for any other."""
    if thinking is None:
        return None
    opener, is_shown, end = after_thinking(probes.turn(ANSWERING), thinking).partition(ANSWER)
    if not is_shown or not from_last_marker(opener):
        return None
    text = TextSyntax((opener,), thinking.closer, before_any(end, end_tokens).strip())
    if opener == HARMONY_TEXT_OPENERS[0]:
        return replace(text, openers=HARMONY_TEXT_OPENERS)
    before_calls, is_shown, _ = probes.turn(probes.calling({}, content=ANSWER)).partition(ANSWER)
    if is_shown and before_calls.strip() and before_calls not in (opener, thinking.opener):
        return replace(text, openers=(opener, before_calls))
    return text


def after_thinking(turn: str, thinking: ThinkingSyntax | None) -> str:
    """Drop the empty thought with which some templates start every turn."""
    if thinking is None:
        return turn
    thought, is_closed, rest = turn.partition(thinking.closer.strip())
    is_empty = thought.strip() in ("", thinking.opener.strip())
    return rest if is_closed and is_empty else turn


def _thinking_turn(probes: Probes, field: str) -> str:
    """Render a message with a thought. Some templates keep it only before a call. Nothing if it is never shown."""
    for message in ANSWERING, probes.calling({}):
        text = probes.after_question(with_thinking(message, THOUGHT, field))
        if THOUGHT in text and repr(THOUGHT) not in text and f'"{THOUGHT}"' not in text:
            return text
    return ""


def _closer_before_text_opener(probes: Probes, after_thought: str) -> str:
    """Return all that parts a thought from the answer's own opener. Nothing if an answer has none."""
    between, is_answered, _ = after_thought.partition(ANSWER)
    text_opener = probes.turn(ANSWERING).partition(ANSWER)[0]
    if is_answered and text_opener.strip() and between.endswith(text_opener):
        closer = between.removesuffix(text_opener)
        return closer if closer.strip() else ""
    return ""


def _named_in(source: str) -> ThinkingSyntax | None:
    for known in THINKING_FORMATS:
        if known.closer.strip() in source or known.opener.strip() in source:
            return known
    return None
