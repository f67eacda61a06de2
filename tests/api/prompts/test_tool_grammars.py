"""What the grammar of a turn with tools takes and forbids, and what becomes of schemas that it cannot follow."""

import json
import random

import jsonschema
import numpy as np
import pytest
from llguidance import LLMatcher

from api.errors import ApiError
from common.grammars import LIMITS
from tests.api.prompts.test_languages import FAMILIES, SPEAKERS, THINKING_ON, written
from tests.support.random_schemas import PLAIN, random_object
from tests.support.templates import call, end_ids, model_with, tool
from tests.support.turns import ASK, Chat, calls_in, new_constrainer

NOTATIONS = "qwen2_5", "qwen3_coder", "gemma4", "lfm2_v2"
STRING = {"type": "string"}
INTEGER = {"type": "integer"}
WEATHER = tool("weather", city=STRING, days=INTEGER)
CLOSED = {"properties": {"a": INTEGER}, "additionalProperties": False}
ANSWER = {"type": "json", "value": {"properties": {"name": STRING}, "required": ["name"]}}


@pytest.fixture(scope="module")
def constrainer():
    return new_constrainer()


@pytest.fixture
def prepare(tiny, constrainer):
    async def prepare(name, spelt=False, **fields):
        model = model_with(tiny, name, spelt)
        chat = await Chat.prepare(model, constrainer, **fields)

        def calling(*calls):
            message = {"role": "assistant", "content": None, "tool_calls": [call(*pair) for pair in calls]}
            return written(model, name, message, [WEATHER])

        chat.calling = calling
        return chat

    return prepare


def with_schema(schema, strict=False, name="f"):
    return {"type": "function", "function": {"name": name, "parameters": schema, "strict": strict}}


@pytest.mark.parametrize("name", NOTATIONS)
async def test_wrong_calls_are_forbidden(prepare, name):
    inner = {"properties": {"a": INTEGER, "b": INTEGER}, "required": ["b"]}
    properties = {"n": INTEGER | {"maximum": 9}, "s": STRING | {"maxLength": 2}, "l": {"items": inner, "maxItems": 1}}
    chat = await prepare(name, tools=[with_schema({"properties": properties, "required": ["n"]})])
    assert chat.takes(chat.calling(("f", {"l": [{"b": 1, "a": 2}], "s": "ab", "n": 9})))
    for wrong in {}, {"n": 10}, {"n": "x"}, {"n": 1, "s": "abc"}, {"n": 1, "x": 1}, {"n": 1, "l": [{"a": 1}]}:
        assert not chat.takes(chat.calling(("f", wrong))), wrong
    assert not chat.takes(chat.calling(("f", {"n": 1, "l": [{"b": 1}] * 2})))
    assert not chat.takes(chat.calling(("g", {"n": 1})))


@pytest.mark.parametrize("name", NOTATIONS)
async def test_an_added_tag_may_be_in_text_and_in_an_argument(prepare, name):
    chat = await prepare(name, tools=[WEATHER])
    chat.tokenizer.add_tokens(["<div>"])
    calling = chat.calling(("weather", {"city": "a<div>b"}))
    assert chat.takes("Use <div> here.")
    assert chat.takes(calling)
    assert calls_in(chat.message(calling)) == [("weather", {"city": "a<div>b"})]
    assert not chat.takes("Use <s> here.")


async def test_a_required_call_starts_with_its_marker_s_token_and_not_with_its_letters(prepare):
    chat = await prepare("qwen2_5", tools=[WEATHER], tool_choice="required")
    matcher = LLMatcher(chat.grammar_tokenizer(), chat.request.grammar, log_level=0, limits=LIMITS)
    assert matcher.validate_tokens(chat.tokenizer.convert_tokens_to_ids(["<tool_call>"])) == 1
    assert matcher.validate_tokens(chat.tokenizer.convert_tokens_to_ids(["<"])) == 0


async def test_no_argument_comes_twice(prepare):
    chat = await prepare("qwen2_5", tools=[WEATHER])
    assert not chat.takes(chat.calling(("weather", {"days": 1, "city": 2})).replace("city", "days"))


@pytest.mark.parametrize("name", ["qwen2_5", "qwen3_coder", "muse_spark"])
async def test_tool_choices(prepare, name):
    chat = await prepare(name, tools=[WEATHER], tool_choice="required", parallel_tool_calls=False)
    assert chat.takes(chat.calling(("weather", {})))
    assert not chat.takes(chat.calling(("weather", {}), ("weather", {})))
    assert not chat.takes(" to=user<|message|>Rain" if name == "muse_spark" else "Rain")


@pytest.mark.parametrize("name", FAMILIES)
async def test_whatever_the_grammar_allows_is_parsed_as_a_valid_call(prepare, name):
    chance = random.Random(name)
    schema, _ = random_object(chance, PLAIN)
    tools = [with_schema(schema, strict=True)]
    chat = await prepare(name, tools=tools, tool_choice="required", chat_template_kwargs=THINKING_ON)
    ends = end_ids(chat.tokenizer)
    vocabulary = chat.grammar_tokenizer()
    closers = {"<", "/", '"', "'", "}", "]", ")", "\n", ",", *chat.tokenizer.get_added_vocab()}
    texts = [chat.tokenizer.decode([id_]) for id_ in range(len(chat.tokenizer))]
    weights = np.array([200.0 if text in closers else 1.0 for text in texts])
    markers = [marker for marker in chat.reply_format.turn.markers() if len(marker) > 1]
    for _ in range(3):
        matcher = LLMatcher(vocabulary, chat.request.grammar, log_level=0, limits=LIMITS)
        ids = []
        while not ids or ids[-1] not in ends:
            marker = chat.tokenizer.encode(chance.choice(markers), add_special_tokens=False)
            step = marker
            if chance.random() < 0.7 or matcher.validate_tokens(marker) < len(marker):
                bits = np.frombuffer(matcher.compute_bitmask(), np.uint8)
                allowed = np.unpackbits(bits, count=len(texts), bitorder="little")
                step = chance.choices(range(len(texts)), weights * allowed)
            assert step[-1] in ends or matcher.consume_tokens(step), matcher.get_error()
            ids += step
        text = chat.tokenizer.decode(ids)
        calls = calls_in(chat.message(text))
        assert calls, text
        for _, arguments in calls:
            jsonschema.validate(arguments, schema)


LOOPING = {"$defs": {"a": {"$ref": "#/$defs/a"}}, "properties": {"x": {"$ref": "#/$defs/a"}}}
TREE = {"properties": {"x": {"type": "array", "items": {"$ref": "#"}}}}
AWKWARD = [
    ({"properties": {"x": STRING | {"pattern": "^(?!no)a"}}}, "a"),
    ({"properties": {"x": STRING | {"pattern": "("}}}, "7"),
    ({"properties": {"x": INTEGER | {"minimum": 3, "maximum": 1}}}, 2),
    ({"properties": {"x": {"type": "array", "uniqueItems": True}}}, [1, "a"]),
    ({"properties": {"x": {"oneOf": [STRING, STRING | {"maxLength": 3}]}}}, "a"),
    ({"properties": {"x": {"not": {"type": "null"}}}}, {"a": [True]}),
    ({"properties": {"x": {"$ref": "elsewhere.json"}}}, 1),
    ({"properties": {"x": {"type": ["string", "null"]}}}, "a"),
    ({"properties": {"x": {"type": "any", "enum": "odd", "required": True}}}, "a"),
    ({"properties": {"x": {"enum": [2**60]}}}, 2**60),
    ({"properties": {"x": True}, "minProperties": 1}, 1),
    ({"properties": {"x": {"type": "object", "patternProperties": {"a": INTEGER, "ab": INTEGER}}}}, {"a": 1}),
    ({"allOf": [{"properties": {"x": STRING}}, {"required": ["x"]}]}, "7"),
    ({"anyOf": [{"properties": {"x": INTEGER}}, {"properties": {"y": STRING}}]}, 7),
    ({"properties": {f"k{number}": STRING for number in range(70)} | {"x": STRING}}, "7"),
    ({"properties": {"x": STRING | {"nullable": True}}}, None),
    ({"properties": {"x": {"type": "object", "properties": {}}}}, {"größe": 1, "*": "a"}),
    ({"additionalProperties": STRING}, "7"),
    ({"allOf": [CLOSED, CLOSED | {"properties": {"x": STRING}}]}, "7"),
    ({"properties": []}, 1),
    ({}, 1),
    (LOOPING, 1),
    (TREE, [{"x": []}, {}]),
]
AWKWARD_TOOLS = [with_schema(schema, name=f"f{number}") for number, (schema, _) in enumerate(AWKWARD)]


@pytest.mark.parametrize("name", NOTATIONS)
async def test_awkward_schemas_refuse_nothing_and_loosen_no_other_tool(prepare, name):
    chat = await prepare(name, tools=[with_schema({"properties": {"n": INTEGER | {"maximum": 5}}}), *AWKWARD_TOOLS])
    for number, (schema, value) in enumerate(AWKWARD):
        text = chat.calling((f"f{number}", {"x": value}))
        assert chat.refusal(text) is None, schema
        assert calls_in(chat.message(text)) == [(f"f{number}", {"x": value})]
    assert not chat.takes(chat.calling(("f", {"n": 6})))


@pytest.mark.parametrize("name", SPEAKERS)
async def test_no_template_refuses_an_awkward_schema(prepare, name):
    chat = await prepare(name, tools=AWKWARD_TOOLS)
    assert all(listed["function"]["name"] in chat.prompt for listed in AWKWARD_TOOLS)


@pytest.mark.parametrize(
    ("name", "schema", "cause"),
    [
        ("qwen2_5", {"type": "array", "uniqueItems": True}, "uniqueItems"),
        ("qwen3_coder", STRING | {"pattern": "^(?!no)a"}, "look-around"),
        ("gemma4", {"type": "object", "minProperties": 1}, "minProperties"),
        ("gemma4", STRING | {"minLength": 5000}, "minLength"),
        ("gemma4", STRING | {"pattern": "a(b$|c)"}, "regex"),
        ("qwen3_coder", {"allOf": [STRING | {"maxLength": 1}, {"maxLength": 2}]}, "allOf"),
        ("qwen2_5", {"allOf": [CLOSED, {"properties": {"b": INTEGER}}]}, "additionalProperties"),
    ],
)
async def test_a_strict_tool_that_cannot_be_enforced_is_refused_by_name(prepare, name, schema, cause):
    with pytest.raises(ApiError, match=f"`tools.f`.*{cause}"):
        await prepare(name, tools=[WEATHER, with_schema({"properties": {"x": schema}}, strict=True)])


@pytest.mark.parametrize("spelt", [False, True])
@pytest.mark.parametrize(
    ("name", "text"),
    [
        ("llama3_1", '{"name": "weather", "parameters": {"days":1}}'),
        ("llama3_1", ' \n{"name": "weather", "parameters": {"days":1}}'),
        ("qwen3", ' <think>Hm</think><tool_call>\n{"name": "weather", "arguments": {"days": 1}}\n</tool_call>'),
        ("llama3_1", '<|python_tag|>{"name": "weather", "parameters": {"days": 1}}<|eom_id|>'),
        ("llama3_1", '{"type": "function", "name": "weather", "parameters": {"days": 1}}'),
        ("gptoss", '<|channel|>commentary to=functions.weather <|constrain|>json<|message|>{"days":1}<|call|>'),
        ("gptoss", '<|channel|>analysis to=functions.weather<|message|>{"days":1}<|call|>'),
        ("mistral_nemo", '[TOOL_CALLS][{"name": "weather", "arguments": {"days": 1}}]'),
        ("magistral", '[TOOL_CALLS]weather[ARGS]{"days": 1}'),
        ("lfm2_v2", "<|tool_call_start|>[weather(days=1)]<|tool_call_end|>"),
    ],
)
async def test_a_model_s_own_spellings(prepare, name, text, spelt):
    chat = await prepare(name, spelt, tools=[WEATHER])
    assert chat.refusal(text) is None
    assert (chat.message(text)["content"], calls_in(chat.message(text))) == (None, [("weather", {"days": 1})])


async def test_gpt_oss_may_say_something_before_its_call(prepare):
    chat = await prepare("gptoss", tools=[WEATHER])
    parts = "analysis<|message|>Hm", "commentary<|message|>Wait.", "commentary to=functions.weather<|message|>{}"
    text = "<|end|><|start|>assistant".join(f"<|channel|>{part}" for part in parts)
    assert chat.takes(text)
    reply = chat.message(text)
    assert (reply["reasoning"], reply["content"], calls_in(reply)) == ("Hm", "Wait.", [("weather", {})])
    after = [*ASK, reply, {"role": "tool", "content": "Rain", "tool_call_id": reply["tool_calls"][0]["id"]}]
    assert "<|message|>Hm\n\nWait.<|end|>" in (await prepare("gptoss", messages=after, tools=[WEATHER])).prompt


@pytest.mark.parametrize("text", ['{"name": "Alice"}', 'Like this: {"name": "weather", "parameters": {}}'])
async def test_llama_3_may_write_json_that_is_no_call(prepare, text):
    chat = await prepare("llama3_1", tools=[WEATHER])
    assert chat.takes(text)
    assert chat.message(text) == {"role": "assistant", "content": text}


@pytest.mark.parametrize("name", ["llama3_1", "gptoss"])
async def test_a_template_for_single_calls_gets_no_parallel_ones_and_loses_none(prepare, name):
    calls = [call("weather", {"days": days}, f"id{days}") for days in (1, 2)]
    results = [{"role": "tool", "content": f"Rain {days}", "tool_call_id": f"id{days}"} for days in (2, 1)]
    chat = await prepare(name, messages=[*ASK, {"role": "assistant", "tool_calls": calls}, *results], tools=[WEATHER])
    places = [chat.prompt.index(text) for text in ('"days": 1', "Rain 1", '"days": 2', "Rain 2")]
    assert places == sorted(places)
    assert chat.reply_format.turn.calls.next_heads == ()


@pytest.mark.parametrize(("name", "shown"), [("kimi", "functions.weather:0"), ("mistral_nemo", '"id": "')])
async def test_another_server_s_call_ids_are_put_in_the_model_s_form(prepare, name, shown):
    history = [{"role": "assistant", "tool_calls": [call("weather", {}, "toolu_0123456789")]}]
    history += [{"role": "tool", "content": "Rain", "tool_call_id": "toolu_0123456789"}]
    chat = await prepare(name, messages=ASK + history, tools=[WEATHER])
    assert shown in chat.prompt
    assert "toolu" not in chat.prompt


@pytest.mark.parametrize("name", FAMILIES)
@pytest.mark.parametrize("arguments", ['{"city": "Os', '{"city": "\\ud83d"}', "", "[1]"])
async def test_broken_arguments_in_the_history_refuse_nothing(prepare, name, arguments):
    broken = {"id": "abcdefghi", "function": {"name": "weather", "arguments": arguments}}
    history = [
        {"role": "assistant", "tool_calls": [broken]},
        {"role": "tool", "content": "Bad", "tool_call_id": "abcdefghi"},
    ]
    assert "Bad" in (await prepare(name, messages=ASK + history, tools=[WEATHER])).prompt


@pytest.mark.parametrize("name", ["qwen2_5", "llama3_1", "qwen3_coder", "gptoss"])
async def test_tools_with_a_format_give_a_call_or_an_answer_in_it(prepare, name):
    chat = await prepare(name, tools=[WEATHER], response_format=ANSWER)
    opener = "<|channel|>final<|message|>" if name == "gptoss" else ""
    for answer in {"name": "weather"}, {"name": "<tool_" + "call"}:
        assert chat.takes(opener + json.dumps(answer))
        assert chat.message(opener + json.dumps(answer)) == {"role": "assistant", "content": json.dumps(answer)}
    calling = chat.calling(("weather", {"days": 2}))
    assert chat.takes(calling)
    assert calls_in(chat.message(calling)) == [("weather", {"days": 2})]
    assert not chat.takes(opener + "Rain")


@pytest.mark.parametrize("name", NOTATIONS)
async def test_arguments_stream_as_they_are_made(prepare, name):
    chat = await prepare(name, tools=[tool("f", text={"type": ["string", "null"]}, lines={"items": STRING})])
    deltas = chat.deltas(chat.calling(("f", {"text": "word " * 40, "lines": ["line " * 40]})))
    pieces = [piece["function"]["arguments"] for delta in deltas for piece in delta.get("tool_calls", [])]
    assert max(map(len, pieces)) < 20


@pytest.mark.parametrize("name", ["qwen2_5", "llama3_1", "gptoss", "muse_spark"])
async def test_no_stop_string_cuts_a_call(prepare, name):
    chat = await prepare(name, tools=[WEATHER], stop=["Oslo"])
    assert calls_in(chat.message(chat.calling(("weather", {"city": "Oslo"})))) == [("weather", {"city": "Oslo"})]


@pytest.mark.parametrize("call_format", ["hermes", "qwen3_coder", "gemma4", "kimi_k2", "lfm2", "llama3_json"])
async def test_the_flag_chooses_the_syntax_that_a_model_is_taught(tiny, constrainer, call_format):
    model = model_with(tiny, "smollm2", call_format=call_format)
    described = model.describe_language()
    assert (described["tool_call_format"], described["tool_call_origin"]) == (call_format, "flag")
    example = described["tool_call_example"]
    history = [{"role": "assistant", "tool_calls": [call("NAME", {"KEY": "VALUE"})]}, {"role": "tool", "content": "."}]
    chat = await Chat.prepare(model, constrainer, ASK + history, tools=[tool("NAME", KEY=STRING)])
    assert example in chat.prompt
    assert chat.takes(example)
    assert calls_in(chat.message(example)) == [("NAME", {"KEY": "VALUE"})]


@pytest.mark.parametrize("name", ["qwen2_5", "llama3_1", "gptoss"])
@pytest.mark.parametrize("fields", [{"tool_choice": "required"}, {"response_format": ANSWER}, {}])
async def test_a_call_may_follow_a_continued_message(prepare, name, fields):
    messages = [*ASK, {"role": "assistant", "content": "Well:"}]
    chat = await prepare(name, messages=messages, tools=[WEATHER], **fields)
    text = chat.calling(("weather", {"days": 2}))
    if name == "gptoss":  # it has to leave the channel of its text
        assert not (fields and chat.takes(text))
        text = f"<|end|><|start|>assistant{text}"
    assert chat.refusal(text) is None
    assert (chat.message(text)["content"], calls_in(chat.message(text))) == (None, [("weather", {"days": 2})])
