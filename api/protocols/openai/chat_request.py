"""OpenAI's chat completions: the request."""

from collections.abc import Iterator
from dataclasses import replace
from typing import Annotated, Any, ClassVar, Literal, Self

from pydantic import AliasChoices, BeforeValidator, ConfigDict, Field, model_validator

from api.errors import invalid
from api.http.json import Json
from api.prompts.conversation import Call, Conversation, Image, ToolChoice, ToolMode, ToolSpec, Turn
from api.prompts.ending import Ending
from api.prompts.inputs import EncodedInput
from api.prompts.served_model import ServedModel
from api.protocols.arguments import limit_arguments
from api.protocols.fields import Count, Fields
from api.protocols.openai.base_request import OpenAiBody
from api.protocols.openai.chat_reply import ChatReplyFormat
from api.protocols.sampled_body import MAX_TOOLS, ConversationBody, ToolName
from api.protocols.sampling import check_num_alternatives

TOOL_MODES = {"none": ToolMode.NONE, "auto": ToolMode.AUTO, "required": ToolMode.REQUIRED}


def _as_image_url(image_url: Any) -> Any:
    return {"url": image_url} if isinstance(image_url, str) else image_url


def _as_text(text: Any) -> Any:
    """Join the chunks in which Mistral's clients give a thought."""
    if isinstance(text, list) and all(isinstance(chunk, dict) and isinstance(chunk.get("text"), str) for chunk in text):
        return "".join(chunk["text"] for chunk in text)
    return text


class ImageUrl(Fields):
    url: str
    """http, https, or `data:<type>;base64,<data>`"""


class ContentPart(Fields):
    type: Literal["text", "refusal", "thinking", "image_url"]
    text: Annotated[str, BeforeValidator(_as_text)] | None = Field(
        default=None, validation_alias=AliasChoices("text", "refusal", "thinking")
    )
    image_url: Annotated[ImageUrl, BeforeValidator(_as_image_url)] | None = None

    @model_validator(mode="after")
    def _has_its_content(self) -> Self:
        if self.type == "image_url":
            field = "image_url"
            is_valid = self.image_url is not None
        else:
            field = "text"
            is_valid = self.text is not None and self.image_url is None
        if not is_valid:
            raise ValueError(f"a part of type {self.type} should have `{field}`, and nothing else")
        return self

    def translate(self) -> str | Image:
        if self.image_url:
            return Image(self.image_url.url)
        return self.text or ""


def _as_parts(content: Any) -> Any:
    if not isinstance(content, str | list):
        raise ValueError("should be a string or a list of parts")
    return [{"type": "text", "text": content}] if isinstance(content, str) else content


def _as_mode_and_tools(choice: Any) -> Any:
    """Turn each form of `tool_choice` into the fields of `AllowedTools`."""
    match choice:
        case str(mode) if mode in TOOL_MODES:
            return {"mode": mode}
        case str(name):  # as in TGI
            return {"mode": "required", "tools": [{"function": {"name": name}}], "is_single": True}
        case {"function": function}:
            return {"mode": "required", "tools": [{"function": function}], "is_single": True}
        case {"type": "allowed_tools"}:
            return choice.get("allowed_tools", choice)
    raise ValueError("should be `auto`, `none`, `required`, one tool, or an object of type `allowed_tools`")


def _limit_arguments(messages: Any) -> Any:
    if isinstance(messages, list):
        limit_arguments(_arguments_in(messages))
    return messages


def _arguments_in(messages: list[Any]) -> Iterator[str]:
    """Yield the arguments that are text, from messages that have not been validated yet."""
    for message in messages:
        match message:
            case {"tool_calls": list(calls)}:
                for call in calls:
                    match call:
                        case {"function": {"arguments": str(text)}}:
                            yield text


Content = Annotated[list[ContentPart], BeforeValidator(_as_parts, json_schema_input_type=str | list[ContentPart])]


class CalledFunction(Fields):
    name: str
    arguments: Any = Field(default_factory=dict)


class ToolCall(Fields):
    id: str | None = None
    type: str = "function"
    function: CalledFunction

    def translate(self) -> Call:
        return Call(self.id, self.function.name, self.function.arguments, self.type)


class Message(Fields):
    unsupported: ClassVar = {"function_call": (), "audio": (), "images": ([],)}

    role: str
    content: Content = Field(default_factory=list)
    reasoning_content: str | None = None
    reasoning: str | None = None
    name: str | None = None
    tool_calls: list[ToolCall] | None = None
    tool_call_id: str | None = None

    def translate(self) -> Turn:
        thoughts = [part.text or "" for part in self.content if part.type == "thinking"]
        return Turn(
            role=self.role,
            parts=[part.translate() for part in self.content if part.type != "thinking"],
            thinking=self.reasoning_content or self.reasoning or "\n".join(thoughts),
            name=self.name,
            calls=[call.translate() for call in self.tool_calls or ()],
            call_id=self.tool_call_id,
        )


class Function(Fields):
    name: ToolName
    description: str | None = None
    parameters: Json = Field(
        default={"type": "object", "properties": {}}, validation_alias=AliasChoices("parameters", "arguments")
    )
    strict: bool = False
    """Hold calls to the whole schema, and refuse one that cannot be enforced"""


class Tool(Fields):
    type: Literal["function"] = "function"
    function: Function

    def translate(self) -> ToolSpec:
        function = self.function
        return ToolSpec(function.name, function.description, function.parameters, function.strict)


class AllowedTools(Fields):
    mode: Literal["none", "auto", "required"] = "auto"
    tools: Annotated[list[Tool], Field(max_length=MAX_TOOLS)] | None = None
    is_single: bool = False  # exactly one call is wanted

    def translate(self, *, parallel: bool) -> ToolChoice:
        names = None if self.tools is None else [tool.function.name for tool in self.tools]
        return ToolChoice(TOOL_MODES[self.mode], names, parallel=parallel and not self.is_single)


class ChatBody(OpenAiBody, ConversationBody):
    model_config = ConfigDict(
        json_schema_extra={"examples": [{"messages": [{"role": "user", "content": "Name a river."}], "max_tokens": 20}]}
    )

    messages: Annotated[list[Message], Field(min_length=1), BeforeValidator(_limit_arguments)]
    logprobs: bool = False
    top_logprobs: Count = 0
    tools: Annotated[list[Tool], Field(max_length=MAX_TOOLS)] = Field(default_factory=list)
    tool_choice: Annotated[
        AllowedTools, BeforeValidator(_as_mode_and_tools, json_schema_input_type=str | Tool | Json)
    ] = AllowedTools()
    """`auto`, `none`, `required`, one tool, or `allowed_tools`"""
    parallel_tool_calls: bool = True
    tool_prompt: str | None = None
    """Is added to the last message"""
    documents: list[Json] = Field(default_factory=list)
    """For a template that takes them, each usually with a `title` and a `text`"""
    reasoning_effort: str | None = None
    """`none`, `minimal`, `low`, `medium`, `high`, `xhigh` or `max`. The template gets the nearest that it knows"""
    thinking_token_budget: Annotated[int, Field(ge=-1, lt=2**32)] = -1
    """The thought is closed after this many tokens. -1 is no limit"""
    add_generation_prompt: bool | None = None
    """Open the assistant's turn. Unset: unless the last message is continued"""
    continue_final_message: bool | None = None
    """Unset: if it is the assistant's, and `add_generation_prompt` is not given"""
    add_special_tokens: bool = False
    """Add the tokenizer's, beside those that the template writes"""

    def translate(self, model: ServedModel) -> Conversation:
        self._check_num_sequences(1, model)
        check_num_alternatives(self.top_logprobs, model, "top_logprobs")
        num_alternatives = self.top_logprobs if self.logprobs else 0
        return replace(
            self.translate_prompt(),
            truncation=self._truncation(model),
            output_format=self.output_format(),
            thinking_budget=None if self.thinking_token_budget < 0 else self.thinking_token_budget,
            sampling=self._sampling(
                model, self.max_tokens, num_choices=self.n, logprobs=self.logprobs, num_alternatives=num_alternatives
            ),
        )

    def translate_prompt(self) -> Conversation:
        messages = [message.translate() for message in self.messages]
        return Conversation(
            messages=messages,
            tools=[tool.translate() for tool in self.tools],
            tool_choice=self.tool_choice.translate(parallel=self.parallel_tool_calls),
            tool_prompt=self.tool_prompt,
            documents=self.documents,
            template_variables=self.chat_template_kwargs,
            reasoning_effort=self.reasoning_effort,
            ending=self._ending(messages[-1]),
            add_special_tokens=self.add_special_tokens,
        )

    def reply_format(self, model: ServedModel, encoded: EncodedInput) -> ChatReplyFormat:
        return ChatReplyFormat(
            **self._common_reply_fields(model, encoded),
            logprobs=self.logprobs,
            turn=encoded.turn,
        )

    def _ending(self, last: Turn) -> Ending:
        opens = self.add_generation_prompt
        continues = self.continue_final_message
        if opens and continues:
            raise invalid("`add_generation_prompt` and `continue_final_message` cannot both be true")
        if opens is None and continues is None:
            has_content = any(isinstance(part, Image) or part.strip() for part in last.parts)
            continues = last.role.lower() == "assistant" and has_content and not last.calls
        if continues:
            return Ending.CONTINUED
        if opens is False:
            return Ending.CLOSED
        return Ending.NEW_TURN
