"""OpenAI's chat completions: the request."""

from typing import Annotated, Any, ClassVar, Literal

from pydantic import AliasChoices, BeforeValidator, ConfigDict, Field

from api.chat.grammar import TurnGrammar
from api.chat.parser import Thinking
from api.chat.prompt import parsed_arguments, render
from api.chat.syntax import END_THINK, THINK, CallSyntax
from api.dialects.base import Count, Fields, Json, Order, PositiveCount, check_alternatives
from api.dialects.chat import Chat
from api.dialects.openai import OpenAiBody
from api.errors import ApiError
from api.grammars import Format, checked
from api.model import Model
from common.errors import ErrorType

MAX_TOOLS = 128


class TextPart(Fields):
    unsupported: ClassVar = {"image_url": ()}

    type: Literal["text", "refusal"]
    text: str = Field(validation_alias=AliasChoices("text", "refusal"))


def _as_parts(content: Any) -> Any:
    if not isinstance(content, str | list):
        raise ValueError("should be a string or a list of parts")
    return [{"type": "text", "text": content}] if isinstance(content, str) else content


def _as_name(choice: Any) -> Any:
    """OpenAI's object for one tool becomes that tool's name, marked so that a tool may be called `auto`."""
    if isinstance(choice, dict) and isinstance(function := choice.get("function"), dict):
        return f"={function.get('name')}"
    return choice


Content = Annotated[list[TextPart], BeforeValidator(_as_parts, json_schema_input_type=str | list[TextPart])]


class CalledFunction(Fields):
    name: str
    arguments: Annotated[Any, BeforeValidator(parsed_arguments)] = Field(default_factory=dict)


class ToolCall(Fields):
    id: str | None = None
    type: str = "function"
    function: CalledFunction


class Message(Fields):
    role: str
    content: Content = Field(default_factory=list)
    reasoning_content: str | None = None
    name: str | None = None
    tool_calls: list[ToolCall] | None = None
    tool_call_id: str | None = None

    def for_template(self) -> Json:
        given = {key: value for key, value in self.model_dump().items() if value}
        return given | {"role": self.role, "content": "".join(part.text for part in self.content)}


class Function(Fields):
    name: Annotated[str, Field(pattern=r"^[\w.:/ -]{1,128}$")]
    description: str | None = None
    parameters: Json = Field(
        default={"type": "object", "properties": {}}, validation_alias=AliasChoices("parameters", "arguments")
    )


class Tool(Fields):
    type: Literal["function"] = "function"
    function: Function


class ChatBody(OpenAiBody):
    model_config = ConfigDict(
        json_schema_extra={"examples": [{"messages": [{"role": "user", "content": "Name a river."}], "max_tokens": 20}]}
    )

    unsupported: ClassVar = {"functions": ([],), "function_call": ("auto", "none")}

    messages: Annotated[list[Message], Field(min_length=1)]
    max_tokens: PositiveCount | None = Field(
        default=None, validation_alias=AliasChoices("max_completion_tokens", "max_tokens")
    )
    """Also spelt `max_tokens`"""
    logprobs: bool = False
    top_logprobs: Count = 0
    response_format: Format | None = None
    tools: Annotated[list[Tool], Field(max_length=MAX_TOOLS)] = Field(default_factory=list)
    tool_choice: Annotated[str, BeforeValidator(_as_name, json_schema_input_type=str | Tool)] = "auto"
    """`auto`, `none`, `required`, or one tool"""
    parallel_tool_calls: bool = True
    tool_prompt: str | None = None
    """Is added to the last message"""
    chat_template_kwargs: Json = Field(default_factory=dict)
    """Variables for the template, such as `enable_thinking`"""

    def prompt(self, model: Model) -> tuple[str, CallSyntax]:
        tools = [] if self.tool_choice == "none" else [tool.model_dump(exclude_none=True) for tool in self.tools]
        messages = [message.for_template() for message in self.messages]
        return render(model, messages, tools, self.tool_prompt, self.chat_template_kwargs)

    def translate(self, model: Model) -> Order:
        self._check_size(1, model)
        schemas = self._callable()
        text, syntax = self.prompt(model)
        thinking = _thinking(model, text)
        wanted = check_alternatives(self.top_logprobs, model, "top_logprobs")
        forced = schemas and self.tool_choice != "auto"
        requests = (self.model_copy(update={"stop": []}) if forced else self)._requests(
            model,
            "messages",
            [model.encode(text, add_special_tokens=False)],  # the template has put them in
            num_alternatives=wanted if self.logprobs else 0,
            stop_until=syntax.opener if schemas else None,
            grammar=self._grammar(model, TurnGrammar(model.added_tokens, thinking), syntax, schemas),
        )
        shared = self._shared_fields(model, requests)
        dialect = Chat(**shared, logprobs=self.logprobs, thinking=thinking, syntax=syntax if schemas else None)
        return Order(requests, dialect, len(text))

    def _callable(self) -> dict[str, Json]:
        """The schemas of the arguments of the tools that may be called."""
        schemas = {tool.function.name: tool.function.parameters | {"type": "object"} for tool in self.tools}
        if len(schemas) < len(self.tools):
            raise ApiError(ErrorType.TOOL, "`tools` has two with the same name")
        if self.tool_choice in ("auto", "none") or (self.tool_choice == "required" and schemas):
            return {} if self.tool_choice == "none" else schemas
        if (name := self.tool_choice.removeprefix("=")) not in schemas:
            raise ApiError(ErrorType.TOOL, "`tool_choice` asks for a tool that is not in `tools`")
        return {name: schemas[name]}

    def _grammar(self, model: Model, turn: TurnGrammar, syntax: CallSyntax, schemas: dict[str, Json]) -> str | None:
        rule = self.response_format and self.response_format.rule("response_format")
        if rule and schemas:
            raise ApiError(ErrorType.TOOL, "`tools` and `response_format` cannot be used together")
        if rule:
            return checked(turn.formatted(rule), model, "response_format")
        if not schemas:
            return None
        parallel = self.parallel_tool_calls and self.tool_choice in ("auto", "required")
        return checked(
            turn.calling(syntax, schemas, required=self.tool_choice != "auto", parallel=parallel), model, "tools"
        )


def _thinking(model: Model, prompt: str) -> Thinking:
    """A template that knows of thinking may leave it to the model, open it, or close it at once."""
    ending = prompt.rstrip()
    if END_THINK not in model.chat_template(with_tools=False) or ending.endswith(END_THINK):
        return Thinking.NEVER
    return Thinking.BEGUN if ending.endswith(THINK) else Thinking.MAY_BEGIN
