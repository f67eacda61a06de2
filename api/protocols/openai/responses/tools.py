"""The tools of a request. To the model, all are functions in one flat list."""

from collections.abc import Iterator, Sequence
from typing import Annotated, Literal, NamedTuple

from pydantic import Field

from api.http.json import Json
from api.prompts.conversation import ToolSpec
from api.protocols.fields import Fields
from api.protocols.sampled_body import MAX_TOOLS, ToolName
from api.protocols.unions import by_type

CUSTOM_INPUT = "input"  # the one argument of the function that stands for a custom tool
CUSTOM_PARAMETERS = {
    "type": "object",
    "properties": {CUSTOM_INPUT: {"type": "string", "description": "The tool's whole input, as plain text."}},
    "required": [CUSTOM_INPUT],
}


class Callee(NamedTuple):
    """What a name in the flat list stands for."""

    name: str
    namespace: str | None
    is_custom: bool


def flat_name(name: str, namespace: str | None) -> str:
    return f"{namespace.rstrip('_')}__{name}" if namespace else name


class FunctionTool(Fields):
    type: Literal["function"]
    name: ToolName
    description: str | None = None
    parameters: Json = Field(default={"type": "object", "properties": {}})
    strict: bool = False

    def translate(self) -> ToolSpec:
        return ToolSpec(self.name, self.description, self.parameters, self.strict)


class CustomFormat(Fields):
    type: Literal["text", "grammar"]
    syntax: Literal["lark", "regex"] = "lark"
    definition: str = ""


class CustomTool(Fields):
    type: Literal["custom"]
    name: ToolName
    description: str | None = None
    format: CustomFormat | None = None
    """A grammar is shown to the model, but not enforced"""

    def translate(self) -> ToolSpec:
        description = self.description or ""
        if self.format and self.format.definition:
            description += f"\n\nThe input must match this {self.format.syntax} grammar:\n{self.format.definition}"
        return ToolSpec(self.name, description.strip(), CUSTOM_PARAMETERS)


class Namespace(Fields):
    type: Literal["namespace"]
    name: ToolName
    description: str = ""
    tools: Annotated[
        list[Annotated[FunctionTool | CustomTool, by_type({"function": FunctionTool, "custom": CustomTool})]],
        Field(max_length=MAX_TOOLS),
    ]


class HostedTool(Fields):
    """One that OpenAI runs or defines, such as `web_search`. It is dropped."""


ResponseTool = Annotated[
    FunctionTool | CustomTool | Namespace | HostedTool,
    by_type(
        {"function": FunctionTool, "custom": CustomTool, "namespace": Namespace, "web_search": HostedTool},
        lambda _: HostedTool,
    ),
]


def flatten(tools: Sequence[ResponseTool]) -> Iterator[tuple[ToolSpec, Callee]]:
    for tool in tools:
        if isinstance(tool, Namespace):
            yield from (_flat(inner, tool.name) for inner in tool.tools)
        elif not isinstance(tool, HostedTool):
            yield _flat(tool, None)


def _flat(tool: FunctionTool | CustomTool, namespace: str | None) -> tuple[ToolSpec, Callee]:
    spec = tool.translate()._replace(name=flat_name(tool.name, namespace))
    return spec, Callee(tool.name, namespace, is_custom=isinstance(tool, CustomTool))
