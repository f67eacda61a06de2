"""The items of a request's `input`. A stored response keeps them as JSON, and a later request reads them back."""

from collections.abc import Iterable
from typing import Annotated, Any, ClassVar, Literal

from pydantic import AliasChoices, BeforeValidator, Field, TypeAdapter, model_validator

from api.http.json import Json
from api.prompts.conversation import Call, Image, Turn
from api.protocols.agent_turns import TurnBuilder
from api.protocols.fields import Fields
from api.protocols.openai.responses.tools import CUSTOM_INPUT, ResponseTool, flat_name
from api.protocols.thoughts import unpack_thought
from api.protocols.unions import by_type, string_or


class TextPart(Fields):
    type: str
    text: str = Field(validation_alias=AliasChoices("text", "refusal"))

    def translate(self) -> str:
        return self.text


class ImagePart(Fields):
    unsupported: ClassVar = {"file_id": ()}

    type: Literal["input_image"]
    image_url: str
    detail: str = "auto"

    def translate(self) -> Image:
        return Image(self.image_url)


def _as_parts(content: Any) -> Any:
    if not isinstance(content, str | list):
        raise ValueError("should be a string or a list of parts")
    return [{"type": "input_text", "text": content}] if isinstance(content, str) else content


TEXT_TYPES: dict[str | None, type[Fields]] = dict.fromkeys(["input_text", "output_text", "text", "refusal"], TextPart)
Part = Annotated[TextPart | ImagePart, by_type(TEXT_TYPES | {"input_image": ImagePart})]
Parts = Annotated[list[Part], BeforeValidator(_as_parts, json_schema_input_type=str | list[Json])]


class BaseItem(Fields):
    id: str | None = None

    def add_to(self, turns: TurnBuilder) -> None:
        pass


class MessageItem(BaseItem):
    type: Literal["message"] = "message"
    role: Literal["user", "assistant", "system", "developer"]
    content: Parts

    def add_to(self, turns: TurnBuilder) -> None:
        add = {"user": turns.add_user, "assistant": turns.add_answer}.get(self.role, turns.add_instructions)
        add([part.translate() for part in self.content])


class ReasoningItem(BaseItem):
    type: Literal["reasoning"]
    summary: list[TextPart] = Field(default_factory=list)
    content: list[TextPart] = Field(default_factory=list)
    encrypted_content: str | None = None

    def add_to(self, turns: TurnBuilder) -> None:
        content, summary = ("\n\n".join(part.text for part in parts) for parts in (self.content, self.summary))
        turns.add_thought(content or unpack_thought(self.encrypted_content) or summary)


class FunctionCall(BaseItem):
    type: Literal["function_call"]
    call_id: str
    name: str
    namespace: str | None = None
    arguments: str

    def add_to(self, turns: TurnBuilder) -> None:
        turns.add_call(Call(self.call_id, flat_name(self.name, self.namespace), self.arguments))


class CustomCall(BaseItem):
    type: Literal["custom_tool_call"]
    call_id: str
    name: str
    namespace: str | None = None
    input: str

    def add_to(self, turns: TurnBuilder) -> None:
        turns.add_call(Call(self.call_id, flat_name(self.name, self.namespace), {CUSTOM_INPUT: self.input}))


class CallOutput(BaseItem):
    type: Literal["function_call_output", "custom_tool_call_output"]
    call_id: str | None = None
    output: Annotated[str | list[Part], string_or(str, list[Part])]

    def add_to(self, turns: TurnBuilder) -> None:
        parts = [self.output] if isinstance(self.output, str) else [part.translate() for part in self.output]
        turns.add_result(self.call_id, parts)


class AdditionalTools(BaseItem):
    type: Literal["additional_tools"]
    role: Literal["developer"] = "developer"
    tools: list[ResponseTool]


class ItemReference(BaseItem):
    """Stands for an item in the output of a stored response."""

    type: Literal["item_reference"]
    id: str


class HostedCall(BaseItem):
    """The work of a tool that is dropped, from a history that another server made."""

    @model_validator(mode="before")
    @classmethod
    def _keep_nothing(cls, data: object) -> object:
        return {}


def _hosted(type_: str) -> type[Fields] | None:
    return HostedCall if type_.endswith(("_call", "_output")) or type_.startswith("mcp_") else None


Item = Annotated[
    BaseItem,
    by_type(
        {
            None: MessageItem,
            "message": MessageItem,
            "reasoning": ReasoningItem,
            "function_call": FunctionCall,
            "function_call_output": CallOutput,
            "custom_tool_call": CustomCall,
            "custom_tool_call_output": CallOutput,
            "additional_tools": AdditionalTools,
            "item_reference": ItemReference,
            "web_search_call": HostedCall,
        },
        _hosted,
    ),
]
_ITEMS = TypeAdapter(list[Item])


def decode_items(items: list[Json]) -> list[BaseItem]:
    return _ITEMS.validate_python(items)


def as_json(item: BaseItem) -> Json:
    if isinstance(item, AdditionalTools):  # a dropped tool keeps no fields
        tools = [tool.model_dump(exclude_none=True) for tool in item.tools]
        return item.model_dump(exclude_none=True, exclude={"tools"}) | {"tools": list(filter(None, tools))}
    return item.model_dump(exclude_none=True)


def as_listed(item: Json) -> Json:
    """Give a stored item the status and the types of parts that OpenAI's types ask of a listed one."""
    listed = item | {"status": "completed"}
    if item["type"] == "reasoning":
        listed["summary"] = _retyped(item["summary"], {"type": "summary_text"})
        listed["content"] = _retyped(item["content"], {"type": "reasoning_text"})
    elif item.get("role") == "assistant":
        listed["content"] = _retyped(item["content"], {"type": "output_text", "annotations": []})
    elif item["type"] == "message":
        listed["content"] = _retyped(item["content"], {"type": "input_text"})
    elif isinstance(item.get("output"), list):
        listed["output"] = _retyped(item["output"], {"type": "input_text"})
    return listed


def _retyped(parts: list[Json], text_fields: Json) -> list[Json]:
    return [part | text_fields if "text" in part else part for part in parts]


def to_turns(instructions: str | None, items: Iterable[BaseItem]) -> list[Turn]:
    builder = TurnBuilder()
    builder.add_instructions([instructions or ""])
    for item in items:
        item.add_to(builder)
    return builder.turns()
