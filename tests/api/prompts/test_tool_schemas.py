"""A strict tool is held to what its schema means, and a schema's rules grow no faster than it does."""

import pytest

from api.prompts.constraints.tools import MAX_TOOL_BYTES, ToolSet
from api.prompts.conversation import ToolSpec
from api.syntax.formats import HERMES
from tests.api.prompts.test_tool_grammars import INTEGER, NOTATIONS, STRING, constrainer, prepare, with_schema
from tests.support.turns import calls_in

__all__ = ["constrainer", "prepare"]  # fixtures

DEFINITIONS = {"$defs": {"colour": {"enum": ["red", "green"]}}}
LIST_OF_STRINGS = {"type": "array", "items": STRING}
# Each has a schema, values that meet it, and values that do not.
CASES = [
    ({"allOf": [INTEGER, {"type": "number", "minimum": 1}]}, [2], [0, [1]]),
    ({"$ref": "#/$defs/colour", "enum": ["red", "blue"]}, ["red"], ["green", "blue"]),
    ({"enum": ["a", "b"], "anyOf": [{"const": "a"}, {"const": "c"}]}, ["a"], ["b", "c"]),
    (STRING | {"enum": ["a", "bbb"], "maxLength": 1}, ["a"], ["bbb"]),
    (INTEGER | {"enum": [1.0, 7], "exclusiveMaximum": 7}, [1.0], [7, [1]]),
    ({"type": "array", "items": False}, [[]], [[1]]),
    (STRING | {"pattern": "^a|b$"}, ["ax", "xb"], ["xa", "bx"]),
    (STRING | {"pattern": r"(^a$)|(?:^[|)]\$$)"}, ["a", "|$"], ["aa", "|"]),
    (STRING | {"pattern": "^(a|b)(c)"}, ["acx"], ["a", "xac"]),
    (STRING | {"format": "date"}, ["2024-02-29", "2024-12-31"], ["2024-02-30", "2024-04-31"]),
    (STRING | {"minLength": 1, "maxLength": 2000}, ["a</arg_value", '<|"|', "a\n</param"], [""]),
    ({"anyOf": [STRING, LIST_OF_STRINGS]}, ["a", ["a"]], [[1]]),
    ({"anyOf": [STRING, INTEGER | {"minimum": 5}]}, ["a", 7], [3]),
]


@pytest.mark.parametrize("name", [*NOTATIONS, "glm5"])
async def test_a_strict_tool_takes_what_meets_its_schema_and_nothing_else(prepare, name):
    schemas = [DEFINITIONS | {"properties": {"x": schema}} for schema, _, _ in CASES]
    tools = [with_schema(schema, strict=True, name=f"f{number}") for number, schema in enumerate(schemas)]
    chat = await prepare(name, tools=tools)
    for number, (schema, right, wrong) in enumerate(CASES):
        for value in right:
            text = chat.calling((f"f{number}", {"x": value}))
            assert chat.refusal(text) is None, schema
            assert calls_in(chat.message(text)) == [(f"f{number}", {"x": value})]
        for value in wrong:
            assert not chat.takes(chat.calling((f"f{number}", {"x": value}))), (schema, value)


async def test_a_string_ends_for_the_grammar_where_it_does_for_the_parser(prepare):
    chat = await prepare("qwen3_coder", tools=[with_schema({"properties": {"x": STRING | {"minLength": 1}}})])
    assert not chat.takes(chat.calling(("f", {"x": "\n</parameter>"})))


async def test_a_tool_with_no_properties_takes_no_arguments(prepare):
    chat = await prepare("qwen2_5", tools=[with_schema({"properties": {}})])
    assert chat.takes(chat.calling(("f", {})))
    assert not chat.takes(chat.calling(("f", {"x": 1})))


async def test_a_tuple_may_refer_to_any_part_of_the_schema(prepare):
    pair = {"type": "array", "prefixItems": [{"$ref": "#/properties/n"}, {"$ref": "#"}]}
    chat = await prepare("qwen2_5", tools=[with_schema({"properties": {"n": INTEGER, "x": pair}}, strict=True)])
    assert chat.takes(chat.calling(("f", {"x": [1, {"n": 2}]})))
    assert not chat.takes(chat.calling(("f", {"x": ["a"]})))


async def test_a_long_value_that_could_be_a_string_keeps_its_type(prepare):
    chat = await prepare("qwen3_coder", tools=[with_schema({"properties": {"x": {}}})])
    arguments = {"x": [[number, True, "a\\\n"] for number in range(300)]}
    assert calls_in(chat.message(chat.calling(("f", arguments)))) == [("f", arguments)]


def size_of_rules(count, parameter):
    wide = {"properties": {f"k{number}": dict(STRING) for number in range(count)}}
    schema = {"$defs": {"wide": wide}, "properties": {f"p{number}": parameter(number) for number in range(count)}}
    (written,) = ToolSet([ToolSpec("f", None, schema)], HERMES, {}).write_all()
    assert written.rules
    return sum(map(len, written.rules.values()))


@pytest.mark.parametrize(
    "parameter",
    [
        lambda number: {"$ref": "#/$defs/wide", "description": str(number)},
        lambda number: {"type": "array", "prefixItems": [{"const": number}]},
    ],
)
def test_twice_the_schema_has_at_most_twice_the_rules(parameter):
    assert size_of_rules(100, parameter) < size_of_rules(200, parameter) <= 2 * size_of_rules(100, parameter)


def test_a_tool_whose_rules_would_be_huge_gets_loose_ones():
    assert size_of_rules(140, lambda number: {"$ref": "#/$defs/wide", "required": [f"k{number}"]}) < MAX_TOOL_BYTES
