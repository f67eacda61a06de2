"""The content blocks and the tools of a request to Anthropic's Messages API."""

from typing import Annotated, Any, Literal

from pydantic import BeforeValidator, Field, field_validator

from api.http.json import Json
from api.prompts.conversation import Image, ToolSpec
from api.protocols.fields import Fields
from api.protocols.sampled_body import ToolName
from api.protocols.thoughts import unpack_thought
from api.protocols.unions import by_type

Parts = list[str | Image]


def _as_blocks(content: Any) -> Any:
    if not isinstance(content, str | list):
        raise ValueError("should be a string or a list of blocks")
    return [{"type": "text", "text": content}] if isinstance(content, str) else content


AS_BLOCKS = BeforeValidator(_as_blocks, json_schema_input_type=str | list[Json])


class TextBlock(Fields):
    text: str

    def parts(self) -> Parts:
        return [self.text]


class Base64Source(Fields):
    media_type: str
    data: str

    @property
    def url(self) -> str:
        return f"data:{self.media_type};base64,{self.data}"


class UrlSource(Fields):
    url: str


class ImageBlock(Fields):
    source: Annotated[Base64Source | UrlSource, by_type({"base64": Base64Source, "url": UrlSource})]

    def parts(self) -> Parts:
        return [Image(self.source.url)]


class TextSource(Fields):
    data: str

    def parts(self) -> Parts:
        return [self.data]


class ContentSource(Fields):
    content: Annotated[
        list[Annotated[TextBlock | ImageBlock, by_type({"text": TextBlock, "image": ImageBlock})]], AS_BLOCKS
    ]

    def parts(self) -> Parts:
        return [part for block in self.content for part in block.parts()]


class DocumentBlock(Fields):
    source: Annotated[TextSource | ContentSource, by_type({"text": TextSource, "content": ContentSource})]
    title: str | None = None
    context: str | None = None

    @field_validator("source", mode="before")
    @classmethod
    def _is_no_pdf(cls, source: Any) -> Any:
        """Refuse a PDF in the words at which Claude Code removes it from its history."""
        if isinstance(source, dict) and source.get("type") in ("base64", "url"):
            raise ValueError("should be text. Could not process PDF")
        return source

    def parts(self) -> Parts:
        return [*_heading(self.title, self.context), *self.source.parts()]


class SearchResultBlock(Fields):
    title: str
    source: str
    content: list[TextBlock]

    def parts(self) -> Parts:
        return [*_heading(self.title, self.source), *(block.text for block in self.content)]


class ToolReference(Fields):
    """A search's answer, which makes a deferred tool known."""

    tool_name: str

    def parts(self) -> Parts:
        return [f"The tool {self.tool_name} can now be called.\n"]


def _heading(*lines: str | None) -> Parts:
    return [f"{line}\n" for line in lines if line]


Shown = TextBlock | ImageBlock | DocumentBlock | SearchResultBlock | ToolReference
SHOWN_TYPES: dict[str | None, type[Fields]] = {
    "text": TextBlock,
    "image": ImageBlock,
    "document": DocumentBlock,
    "search_result": SearchResultBlock,
    "tool_reference": ToolReference,
}


class ThinkingBlock(Fields):
    thinking: str = ""
    signature: str | None = None

    @property
    def text(self) -> str:
        return self.thinking or unpack_thought(self.signature)


class ToolUseBlock(Fields):
    id: str
    name: str
    input: Json


class ToolResultBlock(Fields):
    tool_use_id: str
    content: Annotated[list[Annotated[Shown, by_type(SHOWN_TYPES)]], AS_BLOCKS] = Field(default_factory=list)
    is_error: bool = False

    def parts(self) -> Parts:
        parts = [part for block in self.content for part in block.parts()]
        if not self.is_error:
            return parts
        if parts and isinstance(parts[0], str):
            return [f"Error: {parts[0].removeprefix('Error: ')}", *parts[1:]]
        return ["Error", *parts]


class NamedTool(Fields):
    type: Literal["tool_reference"]
    name: str


class ToolChange(Fields):
    type: Literal["tool_addition", "tool_removal"]
    tool: NamedTool


class ForeignBlock(Fields):
    """What only Anthropic's own models can read: hidden thinking, and the work of its servers' tools."""


def _foreign(type_: str) -> type[Fields] | None:
    return ForeignBlock if type_.endswith(("_tool_use", "_tool_result")) else None


Block = Annotated[
    Shown | ThinkingBlock | ToolUseBlock | ToolResultBlock | ToolChange | ForeignBlock,
    by_type(
        SHOWN_TYPES
        | {"thinking": ThinkingBlock, "tool_use": ToolUseBlock, "tool_result": ToolResultBlock}
        | {"tool_addition": ToolChange, "tool_removal": ToolChange, "redacted_thinking": ForeignBlock},
        _foreign,
    ),
]


class ClientTool(Fields):
    name: ToolName
    description: str | None = None
    input_schema: Json
    strict: bool = False
    defer_loading: bool = False
    """The model is not told of it until a block refers to it"""

    def translate(self) -> ToolSpec:
        return ToolSpec(self.name, self.description, self.input_schema, self.strict)


class ServerTool(Fields):
    """One that Anthropic runs or defines, such as `web_search_20250305`. It is dropped."""

    type: str
    name: str | None = None

    @property
    def finds_tools(self) -> bool:
        return self.type.startswith("tool_search_")


AnyTool = Annotated[
    ClientTool | ServerTool,
    by_type({None: ClientTool, "custom": ClientTool, "web_search_20250305": ServerTool}, lambda _: ServerTool),
]
