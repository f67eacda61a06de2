"""Writes tools as templates take them. Some templates walk each schema, and fail at one that they did not expect."""

import json
from typing import Any

from api.http.json import Json
from api.prompts.conversation import ToolSpec
from api.prompts.json_schemas import TYPES, properties_of, required_of
from api.prompts.learning.probes import ASKED
from api.prompts.templates import Template, TemplateRefusal


def template_tool(tool: ToolSpec) -> Json:
    function: Json = {"name": tool.name}
    if tool.description is not None:
        function["description"] = tool.description
    function["parameters"] = tool.parameters
    return {"type": "function", "function": function}


def nearest_listable(tool: Json, template: Template) -> Json:
    """Return a tool as it is if the template can list it, or else with a description, or else with a flat schema."""
    described = {"description": "", **tool["function"]}
    for candidate in tool, tool | {"function": described}:
        try:
            template.render([ASKED], [candidate], {})
        except TemplateRefusal:
            continue
        return candidate
    schema = described["parameters"]
    properties = {key: _flat(part) for key, part in properties_of(schema).items()}
    flat = {"type": "object", "properties": properties, "required": required_of(schema)}
    return tool | {"function": described | {"parameters": flat}}


def _flat(schema: Any) -> Json:
    """Keep only a parameter's type, and show the model the rest as its description."""
    type_ = schema.get("type") if isinstance(schema, dict) else None
    return {
        "type": type_ if type_ in (*TYPES, "integer") else "string",
        "description": json.dumps(schema, ensure_ascii=False),
    }
