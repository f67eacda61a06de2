"""Constrained decoding: writes regular expressions and JSON schemas in llguidance's Lark.

What is done here takes time in proportion to a grammar's size. The rest is left to `grammar_checker.py`.
"""

import json
import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any

from llguidance import LLMatcher

from api.errors import invalid
from api.http.json import Json

MAX_GRAMMAR_BYTES = 256 * 1024
MAX_GRAMMAR_OBJECTS = 4000
MAX_EXACT_INTEGER = 2**53
STRING_FORMATS = ("date-time", "time", "date", "duration", "email", "hostname", "ipv4", "ipv6", "uuid", "uri")
COMBINERS = {"$ref", "anyOf", "oneOf"}
KEYS_OF_NAMED_SCHEMAS = ("properties", "patternProperties", "$defs", "definitions")
KEYS_OF_SCHEMAS = ("items", "prefixItems", "additionalProperties", "allOf", "anyOf", "oneOf")
# Left to itself, JSON may hold whitespace for ever.
JSON_OPTIONS = {"whitespace_flexible": False, "item_separator": ", ", "key_separator": ": "}
OPTIONS_AFTER_A_START = {"whitespace_pattern": r"[ \n\t]{1,40}"}  # a caller may have laid it out in any way
JSON_START = re.compile(r"""^\s*([{\["].*)|(?:^|\s)(\{\s*(?:".*)?|\[\s*(?:["{].*)?)$""", re.DOTALL)


@dataclass(frozen=True)
class JsonFormat:
    field: str
    schema: Json

    def rule(self) -> str:
        check_size(json.dumps(self.schema), self.field)
        return json_rule(self.schema)

    def begun_in(self, text: str) -> str:
        """Return the JSON that a text ends with, which may come after some words."""
        match = JSON_START.search(text)
        return match[1] or match[2] if match else ""

    def rule_after(self, begun: str) -> str:
        """Write a rule that also takes the whitespace of some JSON that has begun, and its order of keys."""
        schema = json.loads(json.dumps(self.schema))  # a copy
        places: dict[str, int] = {}
        for key in re.findall(r'"([^"]*)"\s*:', begun):
            places.setdefault(key, len(places))
        for node in list(subschemas(schema)):
            if isinstance(node.get("properties"), dict):
                in_order = sorted(node["properties"].items(), key=lambda pair: places.get(pair[0], len(places)))
                node["properties"] = dict(in_order)
        return json_rule(schema, OPTIONS_AFTER_A_START)


@dataclass(frozen=True)
class RegexFormat:
    field: str
    pattern: str

    def rule(self) -> str:
        return regex_rule(self.pattern)


@dataclass(frozen=True)
class ChoiceFormat:
    field: str
    choices: Sequence[str]

    def rule(self) -> str:
        check_size(" | ".join(self.choices), self.field)
        return " | ".join(json.dumps(choice, ensure_ascii=False) for choice in self.choices)


@dataclass(frozen=True)
class GrammarFormat:
    field: str
    text: str  # a whole grammar in GBNF or Lark. `rule` needs Lark, which `GrammarChecker.to_lark` gives

    def rule(self) -> str:
        return f"%lark {{\n{self.text}\n}}"


# What the output must be. `field` is the request's field that asked for it, and `rule` writes it as one Lark rule.
OutputFormat = JsonFormat | RegexFormat | ChoiceFormat | GrammarFormat


def regex_rule(pattern: str) -> str:
    # llguidance writes the pattern as a one-line grammar, escaped, and we take that line's right-hand side.
    (grammar,) = json.loads(LLMatcher.grammar_from_regex(pattern))["grammars"]
    return str(grammar["lark_grammar"]).partition(":")[2].strip()


def json_rule(schema: Json, options: Json = JSON_OPTIONS) -> str:
    schema = json.loads(json.dumps(schema))  # a copy
    nodes = list(subschemas(schema))
    # Where one object's properties are spread over several nodes, no node knows them all.
    has_spread_properties = any(map(_spreads_properties, nodes))
    for node in nodes:
        if isinstance(node.get("format"), str) and node["format"] not in STRING_FORMATS:
            del node["format"]  # it is only an annotation
        _check_integers(node)
        if isinstance(node.get("properties"), dict):
            node.setdefault("type", "object")
        if not has_spread_properties:
            _forbid_other_properties(node)
    schema["x-guidance"] = options
    return f"%json {json.dumps(schema)}"


def as_grammar(lark: str) -> str:
    """Return a grammar in the form that workers take."""
    # Forcing would turn text that spells a special token into that token.
    return LLMatcher.grammar_from_lark(f'%llguidance {{"no_forcing": true}}\n{lark}')


def check_size(grammar: str, field: str) -> None:
    if len(grammar) > MAX_GRAMMAR_BYTES or grammar.count("{") > MAX_GRAMMAR_OBJECTS:
        raise invalid(f"`{field}` has more than {MAX_GRAMMAR_BYTES} bytes or {MAX_GRAMMAR_OBJECTS} objects")


def subschemas(schema: Any) -> Iterator[Json]:
    """Yield a schema and all those within it."""
    if isinstance(schema, list):
        for part in schema:
            yield from subschemas(part)
    elif isinstance(schema, dict):
        yield schema
        for key, part in schema.items():
            if key in KEYS_OF_NAMED_SCHEMAS and isinstance(part, dict):
                yield from subschemas(list(part.values()))
            elif key in KEYS_OF_SCHEMAS:
                yield from subschemas(part)


def _spreads_properties(node: Json) -> bool:
    if "allOf" in node:
        return True
    return "properties" in node and not COMBINERS.isdisjoint(node)


def _check_integers(node: Json) -> None:
    values = node["enum"] if isinstance(node.get("enum"), list) else [node.get("const")]
    if any(isinstance(value, int) and abs(value) > MAX_EXACT_INTEGER for value in values):
        raise invalid("a schema's `enum` or `const` has an integer above 2^53, which we cannot write exactly")


def _forbid_other_properties(node: Json) -> None:
    """Allow only the listed properties and no made-up ones, unless the schema asks for others."""
    properties = node.get("properties")
    required = node.get("required", [])
    if not (isinstance(properties, dict) and isinstance(required, list)):
        return
    wants_others = "patternProperties" in node or "minProperties" in node
    lists_all_required = all(isinstance(name, str) and name in properties for name in required)
    if lists_all_required and not wants_others:
        node.setdefault("additionalProperties", False)
