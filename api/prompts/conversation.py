"""A chat request in no protocol's words. Every protocol with messages translates its body into a `Conversation`."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from enum import Enum, auto
from typing import Any, NamedTuple

from api.errors import ApiError
from api.http.json import Json
from api.prompts.ending import Ending
from api.prompts.grammars import OutputFormat
from api.prompts.limits import Truncation
from api.prompts.sequences import SamplingOptions
from common.errors import ErrorType


class Image(NamedTuple):
    url: str


class Call(NamedTuple):
    """A tool call that the assistant made in an earlier turn."""

    id: str | None
    name: str
    arguments: Any  # JSON text, or what it spells
    type: str = "function"


class Turn(NamedTuple):
    """One message."""

    role: str
    parts: Sequence[str | Image]
    thinking: str | None = None
    name: str | None = None
    calls: Sequence[Call] = ()
    call_id: str | None = None  # of the call whose result this is


class ToolSpec(NamedTuple):
    name: str
    description: str | None
    parameters: Json  # the JSON schema of its arguments
    strict: bool = False  # the whole schema is enforced, or else the request is refused


class ToolMode(Enum):
    NONE = auto()  # the model is not told of the tools
    AUTO = auto()
    REQUIRED = auto()


@dataclass(frozen=True)
class ToolChoice:
    mode: ToolMode = ToolMode.AUTO
    names: Sequence[str] | None = None  # the only tools that may be called. The model is still told of all
    parallel: bool = True


@dataclass(frozen=True)
class Conversation:
    # What the prompt is made of.
    messages: Sequence[Turn]
    prompt_field: str = "messages"  # that holds them in the request
    tools: Sequence[ToolSpec] = ()
    tool_choice: ToolChoice = field(default_factory=ToolChoice)
    tool_prompt: str | None = None  # is added to the last message
    documents: Sequence[Json] = ()  # for a template that grounds its answers in them
    template_variables: Mapping[str, Any] = field(default_factory=dict)
    reasoning_effort: str | None = None
    ending: Ending = Ending.NEW_TURN
    add_special_tokens: bool = False  # beside those that the template writes

    # How it is answered.
    truncation: Truncation | None = None
    drops_old_turns: bool = False  # if it does not fit
    output_format: OutputFormat | None = None
    thinking_budget: int | None = None  # in tokens
    sampling: SamplingOptions = field(default_factory=SamplingOptions)

    def image_urls(self) -> list[str]:
        urls = []
        for message in self.messages:
            urls += [part.url for part in message.parts if isinstance(part, Image)]
        return urls

    def callable_tools(self) -> list[ToolSpec]:
        names = {tool.name for tool in self.tools}
        if len(names) < len(self.tools):
            raise ApiError(ErrorType.TOOL, "`tools` has two with the same name")
        choice = self.tool_choice
        if choice.mode is ToolMode.NONE:
            return []
        chosen = names if choice.names is None else set(choice.names)
        if not chosen <= names or (choice.mode is ToolMode.REQUIRED and not chosen):
            raise ApiError(ErrorType.TOOL, "`tool_choice` asks for a tool that is not in `tools`")
        return [tool for tool in self.tools if tool.name in chosen]
