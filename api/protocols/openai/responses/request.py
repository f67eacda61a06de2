"""OpenAI's Responses API: the request."""

import time
from dataclasses import replace
from functools import cached_property
from typing import Annotated, Any, ClassVar, Literal, Self

from pydantic import BeforeValidator, ConfigDict, Field, PrivateAttr, model_validator

from api.errors import invalid
from api.http.json import Json, to_json
from api.prompts.conversation import Conversation, ToolChoice, ToolMode, ToolSpec
from api.prompts.grammars import JsonFormat, OutputFormat
from api.prompts.inputs import EncodedInput
from api.prompts.served_model import ServedModel
from api.protocols.arguments import limit_arguments
from api.protocols.fields import Count, Fields, PositiveCount
from api.protocols.known_fields import KNOWN_FIELDS, NEVER
from api.protocols.openai.responses.items import AdditionalTools, BaseItem, Item, to_turns
from api.protocols.openai.responses.reply import ResponsesReplyFormat
from api.protocols.openai.responses.tools import Callee, HostedTool, ResponseTool, flat_name, flatten
from api.protocols.sampled_body import MAX_TOOLS, ConversationBody
from api.protocols.sampling import check_num_alternatives
from api.protocols.unions import string_or

Mode = Literal["none", "auto", "required"]
MODES = {"none": ToolMode.NONE, "auto": ToolMode.AUTO, "required": ToolMode.REQUIRED}
Metadata = Annotated[
    dict[Annotated[str, Field(max_length=64)], Annotated[str, Field(max_length=512)]], Field(max_length=16)
]


def _as_items(given: Any) -> Any:
    if isinstance(given, str):
        return [{"role": "user", "content": given}]
    if not isinstance(given, list):
        raise ValueError("should be a string or a list of items")
    limit_arguments(item.get("arguments") for item in given if isinstance(item, dict))
    return list(map(_with_reference_type, given))


def _with_reference_type(item: Any) -> Any:
    """Mark an item that has only an id as a reference. Any other without a `type` is a message."""
    match item:
        case {"id": str()} if item.get("type") is None and "role" not in item:
            return item | {"type": "item_reference"}
    return item


class ChosenTool(Fields):
    type: str
    name: str | None = None
    namespace: str | None = None

    @model_validator(mode="after")
    def _has_its_name(self) -> Self:
        if not self.is_hosted and not self.name:
            raise ValueError("should have the `name` of its tool")
        return self

    @property
    def is_hosted(self) -> bool:
        return self.type not in ("function", "custom")

    @property
    def flat_name(self) -> str:
        return flat_name(self.name or "", self.namespace)


class ChosenTools(ChosenTool):
    """One tool, or with the type `allowed_tools`, several."""

    mode: Literal["auto", "required"] = "auto"
    tools: Annotated[list[ChosenTool], Field(max_length=MAX_TOOLS)] = Field(default_factory=list)

    def echo(self) -> Json | str:
        """Repeat the choice as it is honoured, which is without hosted tools."""
        if self.type == "allowed_tools":
            tools = [tool.model_dump(exclude_none=True) for tool in self.tools if not tool.is_hosted]
            return {"type": self.type, "mode": self.mode, "tools": tools}
        if self.is_hosted:
            return "auto"
        return self.model_dump(exclude_none=True, exclude={"mode", "tools"})


class TextFormat(Fields):
    type: Literal["text", "json_object", "json_schema"] = "text"
    name: str = "output"
    schema_: Json | None = Field(default=None, alias="schema")
    strict: bool | None = None

    @model_validator(mode="after")
    def _has_its_schema(self) -> Self:
        if self.type == "json_schema" and self.schema_ is None:
            raise ValueError("should have a `schema`")
        return self

    def translate(self) -> OutputFormat | None:
        if self.type == "text":
            return None
        return JsonFormat("text.format", {"type": "object"} if self.schema_ is None else self.schema_)

    def echo(self) -> Json:
        return self.model_dump(by_alias=True) if self.type == "json_schema" else {"type": self.type}


class TextConfig(Fields):
    format: TextFormat = TextFormat()


class Reasoning(Fields):
    effort: Literal["none", "minimal", "low", "medium", "high", "xhigh", "max"] | None = None


class ResponsesBody(ConversationBody):
    model_config = ConfigDict(json_schema_extra={"examples": [{"input": "Name a river.", "max_output_tokens": 20}]})
    unsupported: ClassVar = KNOWN_FIELDS | {"conversation": NEVER, "prompt": NEVER, "messages": NEVER}

    input: Annotated[list[Item], BeforeValidator(_as_items, json_schema_input_type=str | list[Json])] = Field(
        default_factory=list
    )
    instructions: str | None = None
    previous_response_id: str | None = None
    """Goes on from a stored response's input and output, but not from its instructions or its tools"""
    store: bool = True
    background: bool = False
    """Run as a job, which outlives its connection and can be cancelled"""
    max_output_tokens: PositiveCount | None = None
    tools: Annotated[list[ResponseTool], Field(max_length=MAX_TOOLS)] = Field(default_factory=list)
    tool_choice: Annotated[Mode | ChosenTools, string_or(Mode, ChosenTools)] = "auto"
    parallel_tool_calls: bool = True
    text: TextConfig = TextConfig()
    reasoning: Reasoning = Reasoning()
    thinking_token_budget: Count | None = None
    """The thought is closed after this many tokens"""
    truncation: Literal["auto", "disabled"] = "disabled"
    """With `auto`, the oldest turns are dropped from a conversation that does not fit"""
    include: list[str] = Field(default_factory=list)
    top_logprobs: Count = 0
    metadata: Metadata = Field(default_factory=dict)

    _history: list[BaseItem] = PrivateAttr(default_factory=list)

    @model_validator(mode="after")
    def _can_be_found_again(self) -> Self:
        if self.background and not self.store:
            raise ValueError("`background` needs `store`, since nothing else could fetch the response")
        return self

    def resolved(self, history: list[BaseItem], items: list[BaseItem]) -> Self:
        """Return a copy that has its chain's items, and an input without references."""
        body = self.model_copy(update={"input": items})
        body._history = history
        return body

    def translate(self, model: ServedModel) -> Conversation:
        check_num_alternatives(self.top_logprobs, model, "top_logprobs")
        return replace(
            self.translate_prompt(),
            drops_old_turns=self.truncation == "auto",
            output_format=self.text.format.translate(),
            thinking_budget=self.thinking_token_budget,
            sampling=self._sampling(
                model, self.max_output_tokens, logprobs=self._wants_logprobs, num_alternatives=self.top_logprobs
            ),
        )

    def translate_prompt(self) -> Conversation:
        turns = to_turns(self.instructions, [*self._history, *self.input])
        if not turns:
            raise invalid("`input` is required")
        tools = [spec for spec, _ in self._flat_tools]
        return Conversation(
            messages=turns,
            prompt_field="input",
            tools=tools,
            tool_choice=self._tool_choice(tools),
            template_variables=self.chat_template_kwargs,
            reasoning_effort=self.reasoning.effort,
        )

    def reply_format(self, model: ServedModel, encoded: EncodedInput) -> ResponsesReplyFormat:
        (request,) = encoded.requests
        return ResponsesReplyFormat(
            settings=to_json(self._echo(model)),
            background=self.background,
            prompt_length=len(request.prompt),
            stop=request.stop,
            turn=encoded.turn,
            callees={spec.name: callee for spec, callee in self._flat_tools if callee.namespace or callee.is_custom},
            logprobs=self._wants_logprobs,
            packs_thoughts="reasoning.encrypted_content" in self.include,
        )

    @property
    def _wants_logprobs(self) -> bool:
        return self.top_logprobs > 0 or "message.output_text.logprobs" in self.include

    @cached_property
    def _flat_tools(self) -> list[tuple[ToolSpec, Callee]]:
        """List `tools`, and then those that items add. An added tool replaces an earlier one of its name."""
        added: dict[str, tuple[ToolSpec, Callee]] = {}
        for item in *self._history, *self.input:
            if isinstance(item, AdditionalTools):
                added |= {spec.name: (spec, callee) for spec, callee in flatten(item.tools)}
        tools = [(spec, callee) for spec, callee in flatten(self.tools) if spec.name not in added]
        tools += added.values()
        if len(tools) > MAX_TOOLS:
            raise invalid(f"`tools` may have at most {MAX_TOOLS}, with those in its namespaces")
        return tools

    def _tool_choice(self, tools: list[ToolSpec]) -> ToolChoice:
        """Translate the choice. One that asks only for hosted tools leaves the model free."""
        choice, parallel = self.tool_choice, self.parallel_tool_calls
        if isinstance(choice, str):
            are_all_hosted = bool(self.tools) and not tools
            return ToolChoice(ToolMode.AUTO if are_all_hosted else MODES[choice], parallel=parallel)
        if choice.type == "allowed_tools":
            names = [tool.flat_name for tool in choice.tools if not tool.is_hosted]
            return ToolChoice(MODES[choice.mode] if names else ToolMode.AUTO, names, parallel=parallel)
        if choice.is_hosted:
            return ToolChoice(parallel=parallel)
        return ToolChoice(ToolMode.REQUIRED, [choice.flat_name], parallel=False)

    def _echo(self, model: ServedModel) -> Json:
        """List the fields of a response that do not depend on its output."""
        sampling = self.with_defaults(model)
        choice = self.tool_choice
        return {
            "created_at": int(time.time()),
            "model": model.name_in_reply(self.model),
            "instructions": self.instructions,
            "previous_response_id": self.previous_response_id,
            "store": self.store,
            "background": self.background,
            "max_output_tokens": self.max_output_tokens,
            "temperature": sampling.temperature,
            "top_p": sampling.top_p,
            "top_logprobs": self.top_logprobs,
            "tools": [tool.model_dump(exclude_none=True) for tool in self.tools if not isinstance(tool, HostedTool)],
            "tool_choice": choice if isinstance(choice, str) else choice.echo(),
            "parallel_tool_calls": self.parallel_tool_calls,
            "text": {"format": self.text.format.echo()},
            "reasoning": {"effort": self.reasoning.effort, "summary": None},
            "truncation": self.truncation,
            "metadata": self.metadata,
        }
