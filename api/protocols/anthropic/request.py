"""Anthropic's Messages API: the request."""

import re
from collections.abc import Iterator
from dataclasses import replace
from itertools import groupby
from typing import Annotated, Any, ClassVar, Literal, Self

from pydantic import AliasChoices, ConfigDict, Field, model_validator

from api.errors import invalid
from api.http.json import Json
from api.prompts.conversation import Call, Conversation, ToolChoice, ToolMode, ToolSpec, Turn
from api.prompts.ending import Ending
from api.prompts.grammars import JsonFormat
from api.prompts.inputs import EncodedInput
from api.prompts.learning.efforts import NO_EFFORT
from api.prompts.served_model import ServedModel
from api.protocols.agent_turns import TurnBuilder
from api.protocols.anthropic import blocks
from api.protocols.anthropic.blocks import AS_BLOCKS, AnyTool, Block, Parts, TextBlock
from api.protocols.anthropic.reply import MessagesReplyFormat
from api.protocols.fields import Count, Fields
from api.protocols.sampled_body import MAX_TOOLS, ConversationBody, Stops

# Claude Code starts its system prompt with this line, which changes with each request and would defeat the cache.
BILLING_LINE = re.compile(r"x-anthropic-billing-header:.*\n?")
TOOL_MODES = {"auto": ToolMode.AUTO, "any": ToolMode.REQUIRED, "tool": ToolMode.REQUIRED, "none": ToolMode.NONE}
OWN_FIELDS = {"anthropic_version", "system", "stop_sequences", "output_config"}
OWN_BLOCKS = "image", "document", "tool_use", "tool_result"


class InputMessage(Fields):
    role: Literal["user", "assistant", "system"]
    content: Annotated[list[Block], AS_BLOCKS]


class ToolChoiceParam(Fields):
    type: Literal["auto", "any", "tool", "none"] = "auto"
    name: str | None = None
    disable_parallel_tool_use: bool = False

    @model_validator(mode="after")
    def _has_its_name(self) -> Self:
        if self.type == "tool" and self.name is None:
            raise ValueError("should have the `name` of its tool")
        return self


class Thinking(Fields):
    type: Literal["enabled", "adaptive", "between_tools", "disabled"]
    budget_tokens: Count | None = None
    display: str | None = None
    """With `omitted`, a thought is returned only inside its signature"""


class SchemaFormat(Fields):
    type: Literal["json_schema"]
    schema_: Json = Field(alias="schema")


class OutputConfig(Fields):
    effort: str | None = None
    format: SchemaFormat | None = None


class CountTokensBody(ConversationBody):
    model_config = ConfigDict(
        json_schema_extra={"examples": [{"messages": [{"role": "user", "content": "Name a river."}], "max_tokens": 20}]}
    )
    default_model_prefixes: ClassVar = ("claude-",)

    messages: Annotated[list[InputMessage], Field(min_length=1)]
    system: Annotated[list[TextBlock], AS_BLOCKS] = Field(default_factory=list)
    max_tokens: Count | None = None
    stop: Stops = Field(default_factory=list, validation_alias=AliasChoices("stop_sequences", "stop"))
    tools: Annotated[list[AnyTool], Field(max_length=MAX_TOOLS)] = Field(default_factory=list)
    tool_choice: ToolChoiceParam = ToolChoiceParam()
    thinking: Thinking | None = None
    """Unset: as the model's template has it"""
    output_config: OutputConfig = OutputConfig()
    output_format: SchemaFormat | None = None
    """The older place of `output_config.format`"""

    @classmethod
    def claims(cls, given: Json) -> bool:
        """Tell it from a chat, which has `messages` too."""
        has_own_tool = any("input_schema" in tool for tool in _objects(given, "tools"))
        all_blocks = (block for message in _objects(given, "messages") for block in _objects(message, "content"))
        has_own_block = any(block.get("type") in OWN_BLOCKS for block in all_blocks)
        has_own_field = any(given.get(field) for field in OWN_FIELDS)
        return has_own_field or has_own_tool or has_own_block or str(given.get("model")).startswith("claude-")

    def translate(self, model: ServedModel) -> Conversation:
        schema_format = self.output_config.format or self.output_format
        return replace(
            self.translate_prompt(),
            output_format=JsonFormat("output_config.format", schema_format.schema_) if schema_format else None,
            thinking_budget=self.thinking.budget_tokens if self.thinking else None,
            sampling=self._sampling(model, self.max_tokens),
        )

    def translate_prompt(self) -> Conversation:
        turns = self._turns()
        if not turns:
            raise invalid("`messages` has no content")
        is_prefill = turns[-1].role == "assistant" and any(turns[-1].parts) and not turns[-1].calls
        tools = self._known_tools()
        return Conversation(
            messages=turns,
            tools=tools,
            tool_choice=self._tool_choice(tools),
            template_variables=self.chat_template_kwargs,
            reasoning_effort=self._effort(),
            ending=Ending.CONTINUED if is_prefill else Ending.NEW_TURN,
        )

    def reply_format(self, model: ServedModel, encoded: EncodedInput) -> MessagesReplyFormat:
        (request,) = encoded.requests
        return MessagesReplyFormat(
            model=model.name_in_reply(self.model),
            prompt_length=len(request.prompt),
            max_tokens=request.max_new_tokens if self.max_tokens is None else self.max_tokens,
            stop=request.stop,
            turn=encoded.turn,
            hides_thinking=self.thinking is not None and self.thinking.display == "omitted",
        )

    def _turns(self) -> list[Turn]:
        builder = TurnBuilder()
        builder.add_instructions(self._system_parts())
        for role, messages in groupby(self.messages, key=lambda message: message.role):
            content = [block for message in messages for block in message.content]
            if role == "assistant":
                _add_assistant_blocks(content, builder)
            else:
                _add_user_blocks(content, builder, is_instructions=role == "system")
        return builder.turns()

    def _system_parts(self) -> Parts:
        texts = [block.text for block in self.system]
        if texts and (line := BILLING_LINE.match(texts[0])):
            texts[0] = texts[0][line.end() :]
        return [text for text in texts if text]

    def _known_tools(self) -> list[ToolSpec]:
        """List the tools that the model is told of. Deferred ones come last, in the order in which they were found."""
        client_tools = [tool for tool in self.tools if isinstance(tool, blocks.ClientTool)]
        by_name = {tool.name: tool for tool in client_tools}
        if len(by_name) < len(client_tools):
            raise invalid("`tools` has two with the same name")
        known = {tool.name: tool for tool in client_tools if not tool.defer_loading}
        if not known or any(isinstance(tool, blocks.ServerTool) and tool.finds_tools for tool in self.tools):
            known |= by_name  # no tool is left that could find the deferred ones
        for name, is_added in self._tool_changes():
            if not is_added:
                known.pop(name, None)
            elif name in by_name:
                known[name] = by_name[name]
        return [tool.translate() for tool in known.values()]

    def _tool_changes(self) -> Iterator[tuple[str, bool]]:
        """Yield the name of each tool that the request adds or removes, in order, and whether it is added."""
        for message in self.messages:
            for block in message.content:
                if isinstance(block, blocks.ToolChange):
                    yield block.tool.name, block.type == "tool_addition"
                elif isinstance(block, blocks.ToolResultBlock):
                    found = [inner for inner in block.content if isinstance(inner, blocks.ToolReference)]
                    yield from ((reference.tool_name, True) for reference in found)
        if self.tool_choice.type == "tool" and self.tool_choice.name:
            yield self.tool_choice.name, True

    def _tool_choice(self, tools: list[ToolSpec]) -> ToolChoice:
        choice = self.tool_choice
        dropped_names = [tool.name for tool in self.tools if isinstance(tool, blocks.ServerTool)]
        are_all_dropped = bool(self.tools) and not tools
        asks_for_dropped = choice.type == "tool" and choice.name in dropped_names
        if are_all_dropped or asks_for_dropped:
            return ToolChoice()
        if choice.type == "tool" and choice.name:
            return ToolChoice(ToolMode.REQUIRED, [choice.name], parallel=False)
        return ToolChoice(TOOL_MODES[choice.type], parallel=not choice.disable_parallel_tool_use)

    def _effort(self) -> str | None:
        if self.thinking is None:
            return self.output_config.effort
        if self.thinking.type == "disabled":
            return NO_EFFORT
        return self.output_config.effort or "medium"


class MessagesBody(CountTokensBody):
    max_tokens: Count
    """No more is generated than fits in the context. 0 only reads the prompt into the cache"""


def _add_assistant_blocks(content: list[Block], builder: TurnBuilder) -> None:
    for block in content:
        if isinstance(block, blocks.ThinkingBlock):
            builder.add_thought(block.text)
        elif isinstance(block, blocks.ToolUseBlock):
            builder.add_call(Call(block.id, block.name, block.input))
        elif isinstance(block, blocks.ToolResultBlock):
            raise invalid("`messages` has a `tool_result` in an assistant's message")
        elif isinstance(block, blocks.Shown):
            builder.add_answer(block.parts())


def _add_user_blocks(content: list[Block], builder: TurnBuilder, *, is_instructions: bool) -> None:
    """Add the tools' results, which must follow their calls, and then all the rest as one turn."""
    parts: Parts = []
    for block in content:
        if isinstance(block, blocks.ToolResultBlock):
            builder.add_result(block.tool_use_id, block.parts())
        elif isinstance(block, blocks.ToolUseBlock | blocks.ThinkingBlock):
            raise invalid("`messages` has a `tool_use` or `thinking` block outside an assistant's message")
        elif isinstance(block, blocks.Shown):
            parts += block.parts()
    if is_instructions:
        builder.add_instructions(parts)
    elif parts:
        builder.add_user(parts)


def _objects(parent: Json, field: str) -> list[Json]:
    """List the objects in a field of a body that has not been validated yet."""
    value: Any = parent.get(field)
    return [item for item in value if isinstance(item, dict)] if isinstance(value, list) else []
