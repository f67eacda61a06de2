"""Writes the rules for one tool's arguments, in the model's notation, and with each object's keys in any order.

llguidance's own JSON has one notation and one order, so it is given only the numbers, JSON's strings, and the rare
schemas that these rules cannot hold.
"""

import json
from collections.abc import Callable
from enum import Enum, auto
from typing import Any

from api.http.json import Json
from api.prompts.constraints.lark import ANYTHING, Lark, Terminal, regex, string
from api.prompts.constraints.strings import MAX_MIN_LENGTH, python_string, raw_text
from api.prompts.grammars import json_rule
from api.prompts.json_schemas import CLOSED_PART, CONFLICT, Schema, count_of, properties_of, required_of
from api.syntax.calls import JSON, PYTHON, CallSyntax, PairSyntax
from api.syntax.turn import OTHER_KEYS, ParameterTypes
from api.syntax.writing import write_value

MAX_TRACKED_KEYS = 64  # the bits in a rule's parameter. Any further optional key could come twice
LIMITS = {
    "string": ("minLength", "maxLength", "pattern", "format"),
    "number": ("minimum", "maximum", "exclusiveMinimum", "exclusiveMaximum", "multipleOf"),
    "array": ("minItems", "maxItems"),
}
LIMITS["integer"] = LIMITS["number"]
LEFT_TO_LLGUIDANCE = CONFLICT, "prefixItems", "patternProperties"
LEFT_IF_STRICT = "minProperties", "maxProperties"  # else they are not worth a fixed order
WORDS = {"true": "True", "false": "False", "null": "None"}  # with Python's, which some templates write among JSON
BARE_KEY = regex(r"[\w\p{L}$@*][\w\p{L}$@* ./-]*")
NUMBER_START = regex(r"[-\d]")
VALUE_STARTS = {"array": string("["), "object": string("{"), "number": NUMBER_START, "integer": NUMBER_START}
JSON_KEY = regex(r'"([^"\\\x00-\x1f]|\\["\\/bfnrt])*"')
PYTHON_KEY = regex(r"'[^'\\]*'")
COMMA = regex(", ?")
COLON = regex(": ?")
JSON_SEPARATORS = {"whitespace_flexible": False, "item_separator": ", ?", "key_separator": ": ?"}

Pair = Callable[[list[str], Any], str]  # writes a key and its value, from the key's spellings and the value's schema


class Enforcement(Enum):
    STRICT = auto()
    LENIENT = auto()  # as much as can be
    SHAPE = auto()  # keys, types and enums, which always compile


class CannotEnforce(Exception):
    """Its message is the keyword."""


class ArgumentRules:
    def __init__(self, lark: Lark, syntax: CallSyntax, parameters: Json, enforcement: Enforcement, name: str) -> None:
        """`name` starts the names of its rules."""
        self._lark = lark
        self._syntax = syntax
        self._schema = Schema(parameters)
        self._enforcement = enforcement
        self._name = name
        self._has_bare_keys = syntax.quote not in (JSON, PYTHON)
        self._names: dict[int, str] = {}  # by the id of a schema, which may refer to itself
        self._nodes: list[Any] = []  # those that have a name, in its order
        self._num_objects = 0

    def write(self) -> str:
        """Write all its rules, and return the one for the arguments. May raise CannotEnforce or TooComplex."""
        arguments = self._lark.either(map(self._arguments, self._objects()))
        for node in self._nodes:  # the list grows meanwhile
            alternatives = self._schema.alternatives(node) or self._schema.alternatives(True)
            self._lark.rules[self._names[id(node)]] = " | ".join(map(self._alternative, alternatives))
        return arguments

    def parameter_types(self) -> ParameterTypes:
        types: dict[str, dict[str, None]] = {}
        for node in self._objects():
            for key, schema in {OTHER_KEYS: _other_properties(node), **properties_of(node)}.items():
                for alternative in self._schema.alternatives(schema):
                    types.setdefault(key, {})[alternative["type"]] = None
        return {key: tuple(names) for key, names in types.items()}

    def _objects(self) -> list[Json]:
        alternatives = self._schema.alternatives(self._schema.root)
        objects = [node for node in alternatives if node["type"] == "object"] or [{"type": "object"}]
        # Only here does an empty `properties` mean no keys. Further in, it is how many tools ask for any object.
        return [{"additionalProperties": False} | node if node.get("properties") == {} else node for node in objects]

    def _arguments(self, node: Json) -> str:
        pairs = self._syntax.pairs
        if pairs is None:
            return self._alternative(node)
        self._refuse_if_strict(node)
        members = self._members(node, self._tagged_pair, self._lark.literal(pairs.separator), _as_is, BARE_KEY)
        if pairs.if_empty and not required_of(node):
            return self._lark.either([members, string(pairs.if_empty)])
        return members

    def _value(self, schema: Any) -> str:
        schema = self._schema.target(schema)
        if id(schema) not in self._names:
            self._names[id(schema)] = f"{self._name}_{len(self._nodes)}"
            self._nodes.append(schema)
        return self._names[id(schema)]

    def _alternative(self, node: Json) -> str:
        if "enum" in node:
            return self._lark.either(map(self._constant, node["enum"]))
        if self._keyword_beyond_these_rules(node) and not self._has_bare_keys:
            return self._json(self._schema.standalone(node))
        self._refuse_if_strict(node)
        match node["type"]:
            case "object":
                return self._object(node)
            case "array":
                return self._array(node)
            case "string":
                return self._string(self._limits(node))
            case "boolean":
                return self._lark.either(map(self._constant, (True, False)))
            case "null":
                return self._constant(None)
        return self._json(self._limits(node))

    def _refuse_if_strict(self, node: Json) -> None:
        if self._enforcement is Enforcement.STRICT and (keyword := self._keyword_beyond_these_rules(node)):
            raise CannotEnforce(keyword)

    def _keyword_beyond_these_rules(self, node: Json) -> str | None:
        if self._enforcement is Enforcement.SHAPE:
            return None
        if len(set(required_of(node))) > MAX_TRACKED_KEYS:
            return "required"
        keywords = LEFT_TO_LLGUIDANCE + (LEFT_IF_STRICT if self._enforcement is Enforcement.STRICT else ())
        return next((keyword for keyword in keywords if keyword in node), None)

    def _limits(self, node: Json) -> Json:
        keywords = () if self._enforcement is Enforcement.SHAPE else LIMITS.get(node["type"], ())
        return {key: node[key] for key in ("type", "enum", *keywords) if key in node}

    def _json(self, schema: Json) -> str:
        return self._lark.rule(json_rule(schema, JSON_SEPARATORS | {"lenient": True}))

    def _constant(self, value: Any) -> str:
        quote = self._syntax.quote
        spellings = [write_value(value, quote)]
        if quote == PYTHON:
            spellings.append(repr(value))
        elif self._syntax.pairs or self._has_bare_keys:
            spellings.append(WORDS.get(spellings[0], spellings[0]))
        return self._lark.either(map(self._lark.literal, spellings))

    def _string(self, node: Json) -> str:
        lark, quote = self._lark, self._syntax.quote
        if quote == JSON:
            return self._json(node)
        if quote == PYTHON:
            return lark.rule(python_string(node, lark))
        return lark.rule(f"{lark.literal(quote)} {lark.until(quote, self._raw_text(node))}")

    def _array(self, node: Json) -> str:
        limits = self._limits(node)
        least, most = count_of(limits, "minItems") or 0, count_of(limits, "maxItems")
        if most == 0 or node.get("items") is False:
            return '"[" "]"'
        item = self._value(node.get("items"))
        more = f"({COMMA} {item}){{{max(least - 1, 0)},{most - 1 if most else ''}}}" if most != 1 else ""
        return f'"[" ({item} {more}){"" if least else "?"} "]"'

    def _object(self, node: Json) -> str:
        if self._has_bare_keys:
            members = self._members(node, self._object_pair, string(","), _as_is, BARE_KEY)
        elif self._syntax.quote == PYTHON:
            any_key = self._lark.terminal(f"{JSON_KEY} | {PYTHON_KEY}")
            members = self._members(node, self._object_pair, COMMA, lambda key: [_quoted(key), repr(key)], any_key)
        else:
            members = self._members(node, self._object_pair, COMMA, lambda key: [_quoted(key)], JSON_KEY)
        return f'"{{" {members} "}}"'

    def _members(
        self, node: Json, pair: Pair, separator: str, spell: Callable[[str], list[str]], any_key: Terminal
    ) -> str:
        """Write an object's pairs in any order. The rule's parameter has a bit for each key that has come."""
        if self._enforcement is Enforcement.STRICT and CLOSED_PART in node:
            raise CannotEnforce("additionalProperties")
        required = list(dict.fromkeys(required_of(node)))
        others = _other_properties(node)
        properties = {key: schema for key, schema in properties_of(node).items() if schema is not False}
        schemas = {key: properties.get(key, others or True) for key in (*required, *properties)}
        pairs = [self._lark.rule(pair(list(map(string, spell(key))), schema)) for key, schema in schemas.items()]
        repeatable = pairs[MAX_TRACKED_KEYS:]
        if others is not False:
            listed = " | ".join(string(spelling) for key in schemas for spelling in spell(key))
            other_key = self._lark.terminal(f"{any_key} & ~({listed})") if listed else any_key
            repeatable.append(self._lark.rule(pair([other_key], others)))
        return self._any_order(pairs[:MAX_TRACKED_KEYS], repeatable, min(len(required), MAX_TRACKED_KEYS), separator)

    def _any_order(self, once: list[str], repeatable: list[str], num_required: int, separator: str) -> str:
        """Write a list that has each of `once` at most once, and the first `num_required` of them for certain."""
        if not once:
            item = self._lark.either(repeatable) if repeatable else ""
            return f"({item} ({separator} {item})*)?" if item else '""'
        self._num_objects += 1
        rest = f"{self._name}_rest_{self._num_objects}"
        firsts = [] if num_required else ['""']
        rests = [f'"" %if is_ones([0:{num_required}])' if num_required else '""']
        for bit, item in enumerate(once):
            firsts.append(f"{item} {rest}::{1 << bit:#x}")
            rests.append(f"{separator} {item} {rest}::set_bit({bit}) %if bit_clear({bit})")
        for item in repeatable:
            firsts.append(f"{item} {rest}::0x0")
            rests.append(f"{separator} {item} {rest}::_")
        self._lark.rules[f"{rest}::_"] = " | ".join(rests)
        return self._lark.rule(" | ".join(firsts))

    def _object_pair(self, keys: list[str], schema: Any) -> str:
        if self._has_bare_keys:
            return f"{self._lark.sequence(*keys, string(':'))} {self._value(schema)}"
        return f"({' | '.join(keys)}) {COLON} {self._value(schema)}"

    def _tagged_pair(self, keys: list[str], schema: Any) -> str:
        lark, pairs = self._lark, self._syntax.pairs
        assert pairs

        def opening(after_key: str) -> str:
            return lark.sequence(*lark.pieces(pairs.before_key), *keys, *lark.pieces(after_key))

        texts, values = self._texts_and_values(schema, pairs)
        options = [f"{opening(pairs.before_text or '')} {lark.until(pairs.after_text, text)}" for text in texts]
        options += [f"{opening(pairs.before_value)} {value} {lark.literal(pairs.after_value)}" for value in values]
        return " | ".join(options)

    def _texts_and_values(self, schema: Any, pairs: PairSyntax) -> tuple[list[Terminal], list[str]]:
        """Write an argument's alternatives: the strings that stand as they are, and all others."""
        if pairs.before_text is None:
            return [], [self._value(schema)]
        alternatives = self._schema.alternatives(schema) or self._schema.alternatives(True)
        texts = [self._raw_text(node) for node in alternatives if node["type"] == "string"]
        others = [node for node in alternatives if node["type"] != "string"]
        if pairs.hides_types and self._enforcement is Enforcement.STRICT:
            texts = [self._unlike(text, others) for text in texts]
        if ANYTHING in texts and pairs.hides_types:
            return [ANYTHING], []  # which covers the others
        return texts, [self._lark.rule(self._alternative(node)) for node in others]

    def _raw_text(self, node: Json) -> Terminal:
        self._refuse_if_strict(node)
        limits = self._limits(node)
        if (count_of(limits, "minLength") or 0) > MAX_MIN_LENGTH:
            raise CannotEnforce("minLength")
        return raw_text(limits, self._lark)

    def _unlike(self, text: Terminal, others: list[Json]) -> Terminal:
        """Keep a string from starting like a value that has limits. It could be parsed as one, and break them."""
        limited = [node for node in others if node.keys() != {"type"} and node["type"] in VALUE_STARTS]
        if not limited:
            return text
        starts = " | ".join(VALUE_STARTS[node["type"]] for node in limited)
        return self._lark.terminal(f"{text} & ~(({starts}) {ANYTHING})")


def _other_properties(node: Json) -> Any:
    """Return the schema of keys that are not listed. As for a format, none is made up beside listed ones."""
    return node.get("additionalProperties", not properties_of(node))


def _as_is(key: str) -> list[str]:
    return [key]


def _quoted(key: str) -> str:
    return json.dumps(key, ensure_ascii=False)
