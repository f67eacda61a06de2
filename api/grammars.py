"""Regular expressions and JSON schemas, as grammars that llguidance has checked."""

import json
from typing import Any, Literal

import pydantic_core
from llguidance import LLMatcher

from api.dialects.base import Fields, Json
from api.errors import invalid
from api.model import Model
from common.errors import first_line

MAX_GRAMMAR_BYTES = 256 * 1024
# Left to itself, JSON may hold whitespace for ever.
JSON_OPTIONS = {"whitespace_flexible": False, "item_separator": ", ", "key_separator": ": "}


class Format(Fields):
    """TGI's `{type, value}`, or one of OpenAI's response formats."""

    type: Literal["text", "regex", "json", "json_object", "json_schema"]
    value: Any = None
    json_schema: Json | None = None

    def rule(self, field: str) -> str | None:
        """What the output must be, in llguidance's Lark."""
        if self.type == "text":
            return None
        if self.type == "regex":
            if not isinstance(self.value, str):
                raise invalid(f"`{field}.value` should be a regular expression")
            return regex_rule(self.value)
        schema = self.json_schema if self.value is None else self.value
        if isinstance(schema, str):
            try:
                schema = pydantic_core.from_json(schema, allow_inf_nan=False)
            except ValueError as error:
                raise invalid(f"`{field}.value` is not valid JSON: {error}") from error
        if self.type == "json_schema":
            if not isinstance(schema, dict):
                raise invalid(f"`{field}.json_schema` is required")
            if "schema" in schema or self.value is None:
                schema = schema.get("schema")
        if not isinstance(schema, dict | None):
            raise invalid(f"`{field}` should hold a JSON schema, which is an object")
        return json_rule({"type": "object"} if schema is None else schema)


def regex_rule(pattern: str) -> str:
    # llguidance writes the pattern as a one-line grammar, escaped, and we take that line's right-hand side.
    (grammar,) = json.loads(LLMatcher.grammar_from_regex(pattern))["grammars"]
    return str(grammar["lark_grammar"]).partition(":")[2].strip()


def json_rule(schema: Json) -> str:
    closed = schema if '"allOf"' in json.dumps(schema) else _close(schema)
    return f"%json {json.dumps(closed | {'x-guidance': JSON_OPTIONS})}"


def checked(lark: str, model: Model, field: str) -> str:
    if model.settings.disable_grammar_support:
        raise invalid(f"`{field}` needs a grammar, and the server was started with --disable-grammar-support")
    if len(lark) > MAX_GRAMMAR_BYTES:
        raise invalid(f"`{field}` makes a grammar of more than {MAX_GRAMMAR_BYTES} bytes")
    grammar = LLMatcher.grammar_from_lark(lark)
    if problem := LLMatcher.validate_grammar(grammar):
        raise invalid(f"`{field}` is not a grammar that we can follow: {first_line(ValueError(problem))[:300]}")
    return grammar


def _close(schema: Any) -> Any:
    """Given a list of properties, write only those and not made-up ones, unless the schema asks for others."""
    if not isinstance(schema, dict):
        return schema
    schema = dict(schema)
    for key in "properties", "$defs", "definitions":
        if isinstance(schema.get(key), dict):
            schema[key] = {name: _close(part) for name, part in schema[key].items()}
    if "items" in schema:
        schema["items"] = _close(schema["items"])
    properties, required = schema.get("properties"), schema.get("required", [])
    if isinstance(properties, dict) and isinstance(required, list):
        extended = schema.keys() & {"anyOf", "oneOf", "$ref", "patternProperties", "minProperties"}
        if not extended and all(isinstance(name, str) and name in properties for name in required):
            schema.setdefault("additionalProperties", False)
        schema.setdefault("type", "object")
    return schema
