"""Reads a JSON schema as a list of plain alternatives, each with one type and no references or combiners."""

from itertools import product
from typing import Any
from urllib.parse import unquote

from api.http.json import Json

TYPES = ("string", "number", "boolean", "null", "array", "object")
TYPE_OF = {str: "string", int: "integer", float: "number", bool: "boolean", list: "array", dict: "object"}
IMPLIED_TYPES = {"properties": "object", "items": "array"}
COMBINERS = ("$ref", "allOf", "anyOf", "oneOf")
ANNOTATIONS = {"title", "description", "default", "examples", "deprecated", "discriminator", "$comment", "$schema"}
CONFLICT = "allOf"  # marks an alternative whose parts gave one keyword two values, of which it has only one
MAX_DEPTH = 50  # of references and combiners within one value
MAX_STEPS = 50_000


class TooComplex(Exception):
    pass


class Schema:
    """A tool's whole schema. Its parts may be anything that a client sends, and what makes no sense allows all."""

    def __init__(self, root: Json) -> None:
        self.root = root
        self._steps_left = MAX_STEPS

    def alternatives(self, node: Any) -> list[Json]:
        """List what a node allows. May raise TooComplex."""
        return [typed for flat in self._flatten(node, depth=0) for typed in _by_type(flat)]

    def _flatten(self, node: Any, depth: int) -> list[Json]:
        self._spend(1)
        if depth > MAX_DEPTH:
            raise TooComplex
        if not isinstance(node, dict):
            return [] if node is False else [{}]
        flat = [{key: value for key, value in node.items() if key not in COMBINERS and key not in ANNOTATIONS}]
        for choices in self._choices(node):
            options = [option for choice in choices for option in self._flatten(choice, depth + 1)]
            self._spend(sum(1 + len(properties_of(first)) for first in flat) * len(options))
            flat = [_merged(first, second) for first, second in product(flat, options)]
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


def _merged(first: Json, second: Json) -> Json:
    merged = first | second
    for keyword in first.keys() & second.keys():
        if keyword == "required":
            merged[keyword] = required_of(first) + required_of(second)
        elif keyword == "properties":
            ours, theirs = properties_of(first), properties_of(second)
            in_both = {name: {"allOf": [ours[name], theirs[name]]} for name in ours if name in theirs}
            merged[keyword] = ours | theirs | in_both
        elif keyword == "type":
            merged[keyword] = [type_ for type_ in _types(second) if _allows(_types(first), type_)] or False
        elif first[keyword] != second[keyword]:
            merged[CONFLICT] = [first, second]
    return merged


def _by_type(node: Json) -> list[Json]:
    types = _types(node)
    values = [node["const"]] if "const" in node else _listed(node.get("enum"))
    if not values:
        rest = {keyword: value for keyword, value in node.items() if keyword != "enum"}
        return [rest | {"type": type_} for type_ in types]
    by_type: dict[str, list[Any]] = {}
    for value in values:
        by_type.setdefault(TYPE_OF.get(type(value), "null"), []).append(value)
    return [{"type": type_, "enum": listed} for type_, listed in by_type.items() if _allows(types, type_)]


def _types(node: Json) -> list[str]:
    given = node.get("type")
    if given is False:  # two parts have no type in common
        return []
    named = [type_ for type_ in (*TYPES, "integer") if type_ == given or type_ in _listed(given)]
    implied = [type_ for keyword, type_ in IMPLIED_TYPES.items() if keyword in node]
    return named or implied or list(TYPES)


def _allows(types: list[str], type_: str) -> bool:
    return type_ in types or (type_ == "integer" and "number" in types)
