"""Grammars and tools, on models that know nothing: whatever is valid is the grammar's doing."""

import json
import re
import time
from concurrent.futures import ThreadPoolExecutor
from typing import Literal

import jsonschema
import openai
import pydantic
import pytest

from common.queue.messages import LEASE_S
from tests.support import faults
from tests.support.cluster import eventually
from tests.support.http import chat, message_of, native

WORD = {"type": "string", "maxLength": 6}
SCHEMAS = [
    {"type": "integer"},
    {"type": "number"},
    {"enum": ["a", 1, None, "é"]},
    {"type": "string", "format": "date"},
    {"type": "string", "pattern": "^[a-c]{2}-[0-9]+$"},
    {"type": "array", "items": {"type": "boolean"}, "minItems": 1},
    {"properties": {"a": WORD, "b": {"type": "number", "minimum": 0, "maximum": 1}}, "required": ["b"]},
    {"anyOf": [WORD, {"type": "array", "prefixItems": [WORD, {"const": 3}], "items": False}]},
    {"$ref": "#/$defs/n", "$defs": {"n": {"type": "object", "properties": {"v": WORD, "next": {"$ref": "#/$defs/n"}}}}},
    {"type": "object", "additionalProperties": {"type": "integer"}},
]
ARGUMENTS = {"type": "object", "properties": {"unit": {"enum": ["C", "F"]}, "city": WORD}, "required": ["city"]}
TOOLS = [
    {"type": "function", "function": {"name": "weather", "parameters": ARGUMENTS}},
    {"type": "function", "function": {"name": "time"}},
]
ASK = {"model": "tgi", "messages": [{"role": "user", "content": "Hi"}], "max_tokens": 2500}


def client_of(api):
    return openai.OpenAI(base_url=f"{api.url}/v1", api_key="none", max_retries=0)


@pytest.mark.slow
def test_two_hundred_outputs_validate_or_say_length(api):
    def ask(seed):
        schema = SCHEMAS[seed % len(SCHEMAS)]
        body = chat(
            seed=seed, max_tokens=150, response_format={"type": "json_schema", "json_schema": {"schema": schema}}
        )
        (choice,) = api.http.post("/v1/chat/completions", json=body).json()["choices"]
        if choice["finish_reason"] == "stop":
            jsonschema.validate(json.loads(choice["message"]["content"]), schema)
        return choice["finish_reason"]

    with ThreadPoolExecutor(16) as threads:
        reasons = list(threads.map(ask, range(200)))
    assert set(reasons) <= {"stop", "length"}
    assert reasons.count("stop") > 150


def test_tgi_s_spellings(api):
    def generate(type_, value, **parameters):
        body = native(grammar={"type": type_, "value": value}, max_new_tokens=200, do_sample=True, seed=1, **parameters)
        return api.http.post("/generate", json=body).json()["generated_text"]

    assert re.fullmatch(r"(yes|no)/\d{50}\n", generate("regex", "(yes|no)/[0-9]{50}\n"))
    text = generate("json", ARGUMENTS)
    jsonschema.validate(json.loads(text), ARGUMENTS)
    assert text == generate("json_object", json.dumps(ARGUMENTS)) == generate("json_schema", {"schema": ARGUMENTS})


def test_a_number_cannot_go_on_for_ever(api):
    seven = api.http.post("/tokenize", json={"inputs": "7"}).json()[-1]["id"]
    body = chat(
        max_tokens=300, logit_bias={str(seven): 100}, response_format={"type": "json", "value": {"type": "integer"}}
    )
    assert api.http.post("/v1/chat/completions", json=body).json()["choices"][0]["message"]["content"] == "7" * 40


def test_awkward_schemas(api):
    def generate(**response_format):
        answer = api.http.post("/v1/chat/completions", json=chat(max_tokens=99, response_format=response_format))
        return json.loads(answer.json()["choices"][0]["message"]["content"])

    assert generate(type="json_schema", json_schema={"const": "a</s>b"}) == "a</s>b"
    assert generate(type="json_object", schema={"type": "string", "format": "path", "maxLength": 0}) == ""
    extended = {
        "$ref": "#/$defs/a",
        "properties": {"b": {"const": 1}},
        "required": ["b"],
        "additionalProperties": False,
    }
    assert generate(type="json", value=extended | {"$defs": {"a": {"properties": {}}}}) == {"b": 1}
    chain = {str(link): {"$ref": f"#/$defs/{link + 1}"} for link in range(3900)} | {"3900": {"const": 7}}
    assert generate(type="json", value={"$ref": "#/$defs/0", "$defs": chain}) == 7


def test_a_slow_grammar_holds_nobody_up(cluster):
    cluster.worker(faults.never_compiles)
    api = cluster.api()
    slow = api.submit(chat(n=4, response_format={"type": "json"}) | {"priority": "interactive"})
    eventually(lambda: api.job(slow)["status"] == "running")
    assert api.http.post("/generate", json=native()).status_code == 200
    assert api.job(slow)["generated_tokens"] == 0


def test_a_mask_that_outlasts_a_lease_holds_nobody_up_and_loses_nothing(cluster):
    cluster.worker(faults.masks_obey_holding)
    api = cluster.api()
    with cluster.holding():
        slow = api.submit(chat(response_format={"type": "regex", "value": "qzqj"}) | {"priority": "interactive"})
        api.holder(slow)
        time.sleep(LEASE_S * 1.5)
        assert api.http.post("/generate", json=native()).status_code == 200
        assert api.job(slow)["generated_tokens"] == 1
    job = api.job(slow, wait=30)
    assert (job["result"]["choices"][0]["message"]["content"], job["attempts"]) == ("qzqj", 1)


@pytest.mark.slow
def test_an_ambiguous_grammar_fails_its_own_request(api):
    body = chat(max_tokens=1500, n=3, guided_grammar='start: e "!" e\ne: e e e | e e | /[a-z]/', bad_words=["!"])
    answer = api.http.post("/v1/chat/completions", json=body)
    assert answer.status_code == 424
    assert "the grammar cannot be followed" in message_of(answer)
    assert api.http.post("/generate", json=native()).status_code == 200


def test_parse(api):
    class Pet(pydantic.BaseModel):
        kind: Literal["cat", "dog"]
        legs: int = pydantic.Field(ge=0, le=4)

    assert isinstance(client_of(api).chat.completions.parse(**ASK, response_format=Pet).choices[0].message.parsed, Pet)


def calls_of(message):
    return [(call.function.name, call.function.arguments) for call in message.tool_calls or []]


def check_turn(client, **request):
    """The whole answer, having seen that a stream gives the same."""
    (whole,) = client.chat.completions.create(**ASK, **request).choices
    with client.chat.completions.stream(**ASK, **request) as stream:
        (joined,) = stream.get_final_completion().choices
    assert calls_of(joined.message) == calls_of(whole.message)
    assert (joined.message.content or None, joined.finish_reason) == (
        whole.message.content or None,
        whole.finish_reason,
    )
    for name, arguments in calls_of(whole.message):
        jsonschema.validate(json.loads(arguments), {"weather": ARGUMENTS, "time": {"const": {}}}[name])
    return whole


@pytest.mark.slow
def test_tool_choices(api):
    client = client_of(api)
    counts = set()
    for seed in range(8):
        turn = check_turn(client, tools=TOOLS, tool_choice="required", seed=seed)
        assert (turn.finish_reason, turn.message.content) == ("tool_calls", None)
        assert len({call.id for call in turn.message.tool_calls}) == len(turn.message.tool_calls)
        counts.add(len(turn.message.tool_calls))
        assert (
            len(
                check_turn(
                    client, tools=TOOLS, tool_choice="required", seed=seed, parallel_tool_calls=False
                ).message.tool_calls
            )
            == 1
        )
    assert max(counts) > 1
    forced = check_turn(client, tools=TOOLS, tool_choice={"type": "function", "function": {"name": "time"}}, stop=[","])
    assert calls_of(forced.message) == [("time", "{}")]
    for tool in TOOLS:
        name = tool["function"]["name"]
        allowed = {"mode": "required", "tools": [{"type": "function", "function": {"name": name}}]}
        turn = check_turn(client, tools=TOOLS, tool_choice={"type": "allowed_tools", "allowed_tools": allowed}, seed=1)
        assert {call.function.name for call in turn.message.tool_calls} == {name}
    brief = {"seed": 1, "logit_bias": {1: 4}}
    assert check_turn(client, tools=TOOLS, tool_choice="none", **brief) == check_turn(client, **brief)
    assert check_turn(client, tools=TOOLS, **brief).finish_reason == "stop"
