"""Runs one Jinja chat template, and keeps what is learnt from it."""

import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property, partial
from typing import Any, Literal

import jinja2

from api.errors import ApiError, invalid
from api.http.json import Json
from api.prompts.ending import Ending
from api.prompts.escaping import Escaper
from api.prompts.images.marks import as_parts
from api.prompts.jinja import OutOfSteps, compile_template, run
from api.prompts.learning.language import Language
from api.prompts.learning.probes import ASKED, QUESTION, TOOLS, Probes
from api.syntax.turn import TurnSyntax
from common.errors import ErrorType, first_line
from common.setting_types import ToolCallFormat

MAX_STEPS = 10_000_000  # a few seconds' worth
STOPPING_PLACE = "TheModelGoesOnFromHere"
# What `apply_chat_template` takes for itself, and so gives to no template.
RESERVED_NAMES = {
    *("messages", "conversation", "tools", "documents", "chat_template"),
    *("add_generation_prompt", "continue_final_message", "tokenize"),
}

BETWEEN_BARS = re.compile(r"<?[|\uff5c][^|\uff5c]+[|\uff5c]>?")  # as only control tokens are, in either width

# A template that reads a `type` takes content as a list of parts. Any other is given the images' marks as text.
READS_PART_TYPE = re.compile(r"""\[['"]type['"]\]|\.type\b|\(['"]type['"]""")


class TemplateRefusal(ApiError):
    def __init__(self, cause: Exception) -> None:
        super().__init__(ErrorType.TEMPLATE, f"The chat template refused `messages`: {first_line(cause)}")


@dataclass(frozen=True)
class Template:
    source: str
    model_id: str
    tokenizer: Any
    takes_images: bool
    special_tokens: Mapping[str, str]  # by the name that templates use
    end_tokens: frozenset[str]
    call_format: ToolCallFormat | Literal["auto"]

    def render(
        self,
        messages: list[Json],
        tools: list[Json],
        variables: Mapping[str, Any],
        ending: Ending = Ending.NEW_TURN,
        documents: Sequence[Json] = (),
    ) -> str:
        if documents and "documents" not in self.source:
            raise invalid(f"`documents` is not read by the chat template of {self.model_id}: put them in a message")
        if reserved := variables.keys() & RESERVED_NAMES:
            raise invalid(f"`chat_template_kwargs` may not set {min(reserved)}")
        if ending is Ending.CONTINUED:
            messages = [*messages[:-1], _with_stopping_place(messages[-1])]
        if self._takes_parts:
            messages = list(map(_with_parts, messages))
        given = {
            "messages": messages,
            "tools": tools or None,
            "documents": list(documents) or None,
            "add_generation_prompt": ending is Ending.NEW_TURN,
        }
        try:
            text = run(self._compiled, {**self.special_tokens, **variables, **given}, MAX_STEPS)
        except OutOfSteps:
            message = f"The chat template takes more than {MAX_STEPS} steps: send fewer `messages` or smaller `tools`"
            raise ApiError(ErrorType.TEMPLATE, message) from None
        except Exception as error:  # a template is a program, and may raise anything
            raise TemplateRefusal(error) from error
        return _before_stopping_place(text) if ending is Ending.CONTINUED else text

    @cached_property
    def probes(self) -> Probes:
        return Probes(self.source, partial(self.render, tools=[]))

    @cached_property
    def probes_with_tools(self) -> Probes:
        return Probes(self.source, partial(self.render, tools=TOOLS))

    @cached_property
    def language(self) -> Language:
        return Language.learn(self.probes_with_tools, self._added_tokens, self.end_tokens, self.call_format)

    @cached_property
    def escaper(self) -> Escaper:
        """For all that comes from users and tools."""
        return Escaper(self._control_tokens)

    @cached_property
    def trusting_escaper(self) -> Escaper:
        """For the system's and the assistant's text, which may use the markers of thinking and calls, but no turn's."""
        language = self.language
        markers = " ".join(TurnSyntax(thinking=language.thinking, calls=language.calls).markers())
        between_turns = self.probes.render([ASKED, ASKED]).partition(QUESTION)[2].partition(QUESTION)[0]
        own = {token for token in self._control_tokens if token in markers and token not in between_turns}
        return Escaper(self._control_tokens - own)

    @cached_property
    def _control_tokens(self) -> set[str]:
        """The special tokens, and those other added ones that are markers, such as DeepSeek's roles."""
        added = self.tokenizer.added_tokens_decoder.values()
        return {token.content for token in added if token.special or self._is_marker(token.content)}

    def _is_marker(self, token: str) -> bool:
        is_written = token.startswith(("<", "[")) and token in self.source
        return is_written or BETWEEN_BARS.fullmatch(token) is not None

    @cached_property
    def _added_tokens(self) -> Mapping[str, int]:
        return dict(self.tokenizer.get_added_vocab())

    @cached_property
    def _compiled(self) -> jinja2.Template:
        return compile_template(self.source)

    @cached_property
    def _takes_parts(self) -> bool:
        return self.takes_images and READS_PART_TYPE.search(self.source) is not None


def _with_stopping_place(message: Json) -> Json:
    """Mark the end of a message's text. The space after the mark shows whether the template trims."""
    content = message.get("content") or ""
    if isinstance(content, str):
        return message | {"content": f"{content}{STOPPING_PLACE} "}
    *earlier, last = content if "text" in content[-1] else [*content, {"type": "text", "text": ""}]
    return message | {"content": [*earlier, last | {"text": f"{last['text']}{STOPPING_PLACE} "}]}


def _before_stopping_place(text: str) -> str:
    before, is_there, after = text.rpartition(STOPPING_PLACE)
    if not is_there:
        raise ApiError(ErrorType.TEMPLATE, "The chat template drops the last of `messages`, so it cannot be continued")
    return before if after.startswith(" ") else before.rstrip()


def _with_parts(message: Json) -> Json:
    content = message.get("content")
    return message | {"content": as_parts(content)} if isinstance(content, str) else message
