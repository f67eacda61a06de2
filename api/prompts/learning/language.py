"""All that is learnt from one chat template."""

from collections.abc import Collection
from dataclasses import dataclass
from typing import Literal, Self

from api.http.json import Json
from api.prompts.learning.calls import CallLearner
from api.prompts.learning.efforts import Efforts
from api.prompts.learning.probes import ANSWER, ASKED, IDS, NAMES, THOUGHT, CallForm, Probes
from api.prompts.learning.thinking import find_thinking_field, learn_text, learn_thinking, with_thinking
from api.syntax.calls import CallSyntax
from api.syntax.formats import CALL_FORMATS, HERMES, name_of
from api.syntax.turn import TextSyntax, ThinkingSyntax
from api.syntax.writing import write_calls
from common.setting_types import ToolCallFormat

Origin = Literal["template", "tokenizer", "flag", "taught"]
EXAMPLE_CALL = {"id": "abcdefghi", "function": {"name": "NAME", "arguments": {"KEY": "VALUE"}}}


@dataclass(frozen=True)
class CallHistory:
    """What a template needs of the earlier calls that it is given."""

    form: CallForm
    takes_several: bool  # in one message
    takes_any_id: bool
    needs_no_text: bool  # it would drop the calls of a message that has text
    takes_text_and_thinking: bool  # beside calls

    @classmethod
    def learn(cls, probes: Probes, form: CallForm, thinking_field: str | None) -> Self:
        with_long_id = probes.calling({})
        with_long_id["tool_calls"][0]["id"] = f"call_{IDS[0]}"
        with_text = probes.calling({}, content=ANSWER)
        with_both = with_thinking(with_text, THOUGHT, thinking_field) if thinking_field else with_text
        two_calls = probes.after_question(probes.calling({}, {}))
        return cls(
            form=form,
            takes_several=NAMES[1] in two_calls or IDS[1] in two_calls,
            takes_any_id=bool(probes.after_question(with_long_id)),
            needs_no_text=not any(word in probes.after_question(with_text) for word in (NAMES[0], IDS[0])),
            takes_text_and_thinking=bool(probes.after_question(with_both)),
        )


@dataclass(frozen=True)
class Language:
    thinking: ThinkingSyntax | None
    thinking_field: str | None  # of a message. None if the template shows no earlier thinking
    efforts: Efforts
    text: TextSyntax | None
    calls: CallSyntax
    origin: Origin  # of `calls`
    lists_tools: bool  # or else we describe them
    call_history: CallHistory | None  # None if we write earlier calls as text

    @classmethod
    def learn(
        cls,
        probes: Probes,
        added_tokens: Collection[str],
        end_tokens: Collection[str],
        override: ToolCallFormat | Literal["auto"],
    ) -> Self:
        """Learn from probes that pass tools. Only a template that shows nothing better is taught Hermes's syntax."""
        thinking_field = find_thinking_field(probes)
        thinking = learn_thinking(probes, thinking_field)
        text = learn_text(probes, thinking, end_tokens)
        tool_prompt = probes.render([ASKED])
        lists_tools = NAMES[0] in tool_prompt

        origin: Origin = "template"
        calls = CallLearner(probes, thinking, text, end_tokens).learn()
        if override != "auto" and (calls is None or name_of(calls) != override):
            origin, calls = "flag", CALL_FORMATS[override]
        if calls is None and lists_tools and not probes.call_form:
            origin, calls = "tokenizer", _known_by_trigger(tool_prompt, added_tokens)
        history = None
        if calls is None:
            origin, calls, lists_tools = "taught", HERMES, False
        elif probes.call_form:
            history = CallHistory.learn(probes, probes.call_form, thinking_field)
        return cls(thinking, thinking_field, Efforts.learn(probes), text, calls, origin, lists_tools, history)

    def describe(self) -> Json:
        """Describe it for an operator."""
        thinking = self.thinking
        return {
            "tool_call_format": name_of(self.calls) or "custom",
            "tool_call_origin": self.origin,
            "tool_call_example": write_calls([EXAMPLE_CALL], self.calls),
            "parallel_tool_calls": bool(self.calls.next_heads),
            "thinking_markers": [thinking.opener.strip(), thinking.closer.strip()] if thinking else None,
        }


def _known_by_trigger(tool_prompt: str, added_tokens: Collection[str]) -> CallSyntax | None:
    """Find the syntax of a template that lists tools and shows no calls, by a marker that its model knows."""
    for syntax in CALL_FORMATS.values():
        if syntax.trigger and (syntax.trigger in tool_prompt or syntax.trigger in added_tokens):
            return syntax
    return None
