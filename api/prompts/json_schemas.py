"""Reads a JSON schema as a list of plain alternatives, each with one type and no references or combiners."""

import json
from itertools import product
from operator import ge, gt, le, lt
from typing import Any
from urllib.parse import unquote

from api.http.json import Json
from api.prompts.grammars import subschemas

TYPES = ("string", "number", "boolean", "null", "array", "object")
TYPE_OF = {str: "string", int: "integer", float: "number", bool: "boolean", list: "array", dict: "object"}
IMPLIED_TYPES = {"properties": "object", "items": "array"}
NUMBER_BOUNDS = {"minimum": ge, "maximum": le, "exclusiveMinimum": gt, "exclusiveMaximum": lt}
BOUNDS = {
    int: NUMBER_BOUNDS,
    float: NUMBER_BOUNDS,
    str: {"minLength": ge, "maxLength": le},
    list: {"minItems": ge, "maxItems": le},
}
COMBINERS = ("$ref", "allOf", "anyOf", "oneOf")
ANNOTATIONS = {"title", "description", "default", "examples", "deprecated", "discriminator", "$comment", "$schema"}
CONFLICT = "allOf"  # marks an alternative whose parts gave one keyword two values, of which it has only one
CLOSED_PART = "x-closed-part"  # marks one that has the keys of all its parts, though a part allows only its own
MAX_DEPTH = 50  # of references and combiners within one value
MAX_STEPS = 50_000
CHARACTERS_PER_STEP = 64  # of a schema that is copied


class TooComplex(Exception):
    pass


class Schema:
    """A tool's whole schema. Its parts may be anything that a client sends, and what makes no sense allows all."""

    def __init__(self, root: Json) -> None:
        self.root = root
        self._steps_left = MAX_STEPS

    def alternatives(self, node: Any) -> list[Json]:
        """List what a node allows. May raise TooComplex."""
        alternatives = [typed for flat in self._flatten(node, depth=0) for typed in _by_type(flat)]
        self._spend(sum(map(_num_members, alternatives)))
        return alternatives

    def target(self, node: Any) -> Any:
        """Return what a node refers to if it says nothing else, so that all who refer to that can share its rules."""
        is_only_a_reference = isinstance(node, dict) and node.keys() - ANNOTATIONS == {"$ref"}
        if is_only_a_reference and isinstance(node["$ref"], str):
            return self._resolve(node["$ref"])
        return node

    def standalone(self, node: Json) -> Json:
        """Copy a node with all that it refers to, as a schema of its own. May raise TooComplex."""
        names: dict[str, str] = {}  # by reference
        definitions: Json = {}
        whole = self._copy(node)
        copies = [whole]
        for copy in copies:  # the list grows meanwhile
            for part in subschemas(copy):
                part.pop("$defs", None)
                part.pop("definitions", None)
                reference = part.get("$ref")
                if not isinstance(reference, str):
                    continue
                if reference not in names:
                    names[reference] = f"d{len(names)}"
                    copies.append(self._copy(self._resolve(reference)))
                    definitions[names[reference]] = copies[-1]
                part["$ref"] = f"#/$defs/{names[reference]}"
        return {**whole, "$defs": definitions}

    def _copy(self, node: Any) -> Any:
        text = json.dumps(node)
        self._spend(len(text) // CHARACTERS_PER_STEP)
        return json.loads(text)

    def _flatten(self, node: Any, depth: int) -> list[Json]:
        self._spend(1)
        if depth > MAX_DEPTH:
            raise TooComplex
        if not isinstance(node, dict):
            return [] if node is False else [{}]
        flat = [{key: value for key, value in node.items() if key not in COMBINERS and key not in ANNOTATIONS}]
        if "const" in node:
            flat[0]["enum"] = [flat[0].pop("const")]
        for choices in self._choices(node):
            options = [option for choice in choices for option in self._flatten(choice, depth + 1)]
            self._spend(sum(1 + _num_members(first) for first in flat) * len(options))
            self._spend(sum(map(_num_members, options)) * len(flat))
            flat = [_merged(first, second) for first, second in product(flat, options)]
        if node.get("nullable") is True:  # OpenAPI's way to say it
            flat.append({"type": "null"})
        return flat

    def _choices(self, node: Json) -> list[list[Any]]:
        """List the groups of schemas, of which a value must meet one in each."""
        groups = [[part] for part in _listed(node.get("allOf"))]
        groups += filter(None, [_listed(node.get("anyOf")), _listed(node.get("oneOf"))])
        if isinstance(node.get("$ref"), str):
            groups.append([self._resolve(node["$ref"])])
        return groups

    def _resolve(self, reference: str) -> Any:
        if not reference.startswith("#"):
            return True
        node: Any = self.root
        for step in unquote(reference).split("/")[1:]:
            key = step.replace("~1", "/").replace("~0", "~")
            if isinstance(node, list):
                node = {str(index): item for index, item in enumerate(node)}
            node = node.get(key) if isinstance(node, dict) else None
        return node

    def _spend(self, num_steps: int) -> None:
        self._steps_left -= num_steps
        if self._steps_left < 0:
            raise TooComplex


def properties_of(node: Json) -> Json:
    properties = node.get("properties")
    return properties if isinstance(properties, dict) else {}


def required_of(node: Json) -> list[str]:
    return [name for name in _listed(node.get("required")) if isinstance(name, str)]


def count_of(node: Json, keyword: str) -> int | None:
    count = node.get(keyword)
    return count if type(count) is int and count >= 0 else None


def _listed(value: Any) -> list[Any]:
    return value if isinstance(value, list) else []


def _num_members(node: Json) -> int:
    return len(properties_of(node)) + len(required_of(node)) + len(_listed(node.get("enum")))


def _merged(first: Json, second: Json) -> Json:
    merged = first | second
    if _limits_keys_of(first, second) or _limits_keys_of(second, first):
        merged[CLOSED_PART] = True
    for keyword in first.keys() & second.keys():
        if keyword == "required":
            merged[keyword] = required_of(first) + required_of(second)
        elif keyword == "properties":
            ours, theirs = properties_of(first), properties_of(second)
            in_both = {name: {"allOf": [ours[name], theirs[name]]} for name in ours if name in theirs}
            merged[keyword] = ours | theirs | in_both
        elif keyword == "type":
            merged[keyword] = _shared_types(_types(first), _types(second)) or False
        elif keyword == "enum":
            allowed = set(map(json.dumps, _listed(second[keyword])))
            merged[keyword] = [value for value in _listed(first[keyword]) if json.dumps(value) in allowed]
        elif first[keyword] != second[keyword]:
            merged[CONFLICT] = [first, second]
    if first.get("enum") and not merged["enum"]:
        merged["type"] = False
    return merged


def _limits_keys_of(node: Json, other: Json) -> bool:
    """Say whether a node's `additionalProperties` applies to a key that the other lists."""
    limits_others = node.get("additionalProperties", True) not in (True, {})
    return limits_others and not properties_of(other).keys() <= properties_of(node).keys()


def _shared_types(first: list[str], second: list[str]) -> list[str]:
    return [type_ for type_ in dict.fromkeys(first + second) if _allows(first, type_) and _allows(second, type_)]


def _by_type(node: Json) -> list[Json]:
    types = _types(node)
    values = _listed(node.get("enum"))
    rest = {keyword: value for keyword, value in node.items() if keyword != "enum"}
    if not values:
        return [rest | {"type": type_} for type_ in types]
    by_type: dict[str, list[Any]] = {}
    within_bounds = [value for value in values if _is_within_bounds(value, node)]
    for value in within_bounds or values:
        by_type.setdefault(_type_of(value), []).append(value)
    return [rest | {"type": type_, "enum": listed} for type_, listed in by_type.items() if _allows(types, type_)]


def _is_within_bounds(value: Any, node: Json) -> bool:
    """Say whether a value of an `enum` meets the bounds that stand beside that."""
    bounds = BOUNDS.get(type(value), {})
    given = [keyword for keyword in bounds if type(node.get(keyword)) in (int, float)]
    size = len(value) if isinstance(value, str | list) else value
    return all(bounds[keyword](size, node[keyword]) for keyword in given)


def _type_of(value: Any) -> str:
    if isinstance(value, float) and value.is_integer():
        return "integer"
    return TYPE_OF.get(type(value), "null")


def _types(node: Json) -> list[str]:
    given = node.get("type")
    if given is False:  # two parts have no value in common
        return []
    named = [type_ for type_ in (*TYPES, "integer") if type_ == given or type_ in _listed(given)]
    implied = [type_ for keyword, type_ in IMPLIED_TYPES.items() if keyword in node]
    return named or implied or list(TYPES)


def _allows(types: list[str], type_: str) -> bool:
    return type_ in types or (type_ == "integer" and "number" in types)
