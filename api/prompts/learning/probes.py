"""Renders small conversations, to see what a chat template takes. It may drop a message without a word."""

import json
import re
from collections.abc import Callable, Sequence
from functools import cache, cached_property
from typing import Any, NamedTuple

from api.errors import ApiError
from api.http.json import Json
from api.prompts.ending import Ending
from api.prompts.learning.markers import common_start

# Words that no template has of its own, so that each can be found in what it renders.
QUESTION = "ProbeQuestion"
ANSWER = "ProbeAnswer"
THOUGHT = "ProbeThought"
NAMES = "probe_one", "probe_two"
IDS = "probeid01", "probeid02"  # Mistral's template takes only nine letters and digits
KEYS = "key_one", "key_two"
VALUE = "ProbeValue"

CALL = "assistant with a call"  # stands among the roles of a probe
STRANGE_ROLE = "narrator"  # stands for every role that the template does not name
THINKING_ON: Json = {"enable_thinking": True, "thinking": True}
ASKED = {"role": "user", "content": QUESTION}

PARAMETERS = {"type": "object", "properties": {key: {"type": "string", "description": "A key."} for key in KEYS}}
TOOLS = [
    {"type": "function", "function": {"name": name, "description": "A probe.", "parameters": PARAMETERS}}
    for name in NAMES
]


class CallForm(NamedTuple):
    """How a template must be given a message with calls."""

    arguments_as_text: bool = False
    omits_empty_content: bool = False

    def with_content(self, message: Json, content: str) -> Json:
        if content or not self.omits_empty_content:
            return message | {"content": content}
        return {key: value for key, value in message.items() if key != "content"}


class Probes:
    def __init__(self, source: str, render: Callable[..., str]) -> None:
        self.source = source
        self._quoted_words = set(re.findall(r"""(?<=['"])[\w-]+(?=['"])""", source))
        self._render = render
        self._shows_all = cache(self._try_roles)

    def render(self, messages: list[Json], ending: Ending = Ending.NEW_TURN, **variables: Any) -> str:
        """Render a conversation. It gives nothing if the template refuses."""
        try:
            return self._render(messages, variables=variables, ending=ending)
        except ApiError:
            return ""

    def after_question(self, message: Json) -> str:
        """Render an assistant's message as the last, and return all that follows the question that it answers."""
        return self.render([ASKED, message], Ending.CLOSED, **THINKING_ON).partition(QUESTION)[2]

    def turn(self, message: Json) -> str:
        """Render an assistant's message, and return what a model would have to write of it."""
        text = self.after_question(message)
        return text.removeprefix(common_start(text, self.generation_prompt))

    @cached_property
    def generation_prompt(self) -> str:
        """All that follows the question when the model is to answer it."""
        return self.render([ASKED], **THINKING_ON).partition(QUESTION)[2]

    def calling(self, *arguments: Json, content: str = "") -> Json:
        """Make an assistant's message that has a call with each of these arguments."""
        return _calling(arguments, content, self.call_form or CallForm())

    @cached_property
    def call_form(self) -> CallForm | None:
        """The form in which the template shows a call. None if it shows none."""
        arguments = {KEYS[0]: VALUE}
        for as_text in False, True:
            forms = CallForm(as_text), CallForm(as_text, omits_empty_content=True)
            texts = {form: self.after_question(_calling([arguments], "", form)) for form in forms}
            shown = [form for form, text in texts.items() if VALUE in text and repr(arguments) not in text]
            if shown:  # the longer has the markers of an empty text
                return min(shown, key=lambda form: len(texts[form]))
        return None

    def names(self, word: str) -> bool:
        return word in self._quoted_words

    def takes(self, *roles: str) -> bool:
        """Say whether the template shows every message of a conversation with these roles."""
        return self._shows_all(roles)

    def takes_other_role(self, role: str) -> bool:
        return self.takes("user", role if self.names(role) else STRANGE_ROLE)

    def join_texts(self, texts: list[str]) -> str:
        """Join a message's text parts as the template would, or with newlines if it takes no parts."""
        if len(texts) == 1:
            return texts[0]
        separator, trims = self._handling_of_parts
        return separator.join(text.strip() if trims else text for text in texts if text)

    @cached_property
    def _handling_of_parts(self) -> tuple[str, bool]:
        """Return what the template puts between two text parts, and whether it trims each."""
        parts = [{"type": "text", "text": "FIRST\t"}, {"type": "text", "text": "SECOND"}]
        text = self.render([{"role": "user", "content": parts}])
        if match := re.search(r"FIRST(\t?)(\s*)SECOND", text):
            return match[2], not match[1]
        return "\n", False

    def _try_roles(self, roles: tuple[str, ...]) -> bool:
        messages = [self._message(role, f"PROBE{number}") for number, role in enumerate(roles)]
        text = self.render(messages)
        return bool(text) and all(message.get("content", "") in text for message in messages)

    def _message(self, role: str, content: str) -> Json:
        if role == CALL:
            return self.calling({})
        if role == "tool":
            return {"role": role, "content": content, "tool_call_id": IDS[0]}
        return {"role": role, "content": content}


def _calling(arguments_by_call: Sequence[Json], content: str, form: CallForm) -> Json:
    calls = []
    for name, id_, arguments in zip(NAMES, IDS, arguments_by_call, strict=False):
        function = {"name": name, "arguments": json.dumps(arguments) if form.arguments_as_text else arguments}
        calls.append({"id": id_, "type": "function", "function": function})
    return form.with_content({"role": "assistant", "tool_calls": calls}, content)
