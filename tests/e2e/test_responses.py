"""OpenAI's Responses API, through the official client, which checks every reply against its own types."""

import json
import time
from typing import Literal

import openai
import pydantic
import pytest

from tests.support import batches
from tests.support.agents import CITY, RESPONSE_EVENT, checked_events, openai_client
from tests.support.cluster import eventually
from tests.support.http import chat, events
from tests.support.reciting import ANSWER, PREAMBLE, THOUGHT

WEATHER = {"type": "function", "name": "weather", "parameters": CITY}
RANDOM = {"model": "tgi", "max_output_tokens": 12, "extra_body": {"ignore_eos": True, "seed": 1}}


@pytest.fixture
def agent(agent_api):
    return openai_client(agent_api)


@pytest.fixture
def client(api):
    return openai_client(api)


def result_of(response, output="Rain"):
    called = response.output[-1]
    return {"type": f"{called.type}_output", "call_id": called.call_id, "output": output}


def num_tokens(client, **request):
    return client.responses.input_tokens.count(model="tgi", **request).input_tokens


def test_a_stream_has_each_item_s_events_and_ends_with_what_is_stored(agent_api, agent):
    body = {"input": "Go", "tools": [WEATHER, {"type": "web_search"}], "stream": True}
    found = checked_events(agent_api.http.post("/v1/responses", json=body), RESPONSE_EVENT)
    assert [event["sequence_number"] for event in found] == list(range(len(found)))

    def item(*inner):
        return ["output_item.added", *inner, "output_item.done"]

    def with_part(name):
        return item("content_part.added", f"{name}.delta", f"{name}.done", "content_part.done")

    arguments = ["function_call_arguments.delta"] * 2 + ["function_call_arguments.done"]
    assert [event["type"].removeprefix("response.") for event in found] == [
        *("created", "in_progress"),
        *with_part("reasoning_text"),
        *with_part("output_text"),
        *item(*arguments),
        "completed",
    ]
    response = found[-1]["response"]
    assert response["output"] == [event["item"] for event in found if event["type"] == "response.output_item.done"]
    assert agent.responses.retrieve(response["id"]).to_dict() == response
    assert events(agent_api.http.get(f"/v1/responses/{response['id']}?stream=true")) == found


def test_the_accumulator_gives_what_a_whole_request_does(agent):
    request = {"model": "tgi", "input": "Go", "tools": [WEATHER], "metadata": {"a": "b"}}
    with agent.responses.stream(**request) as stream:
        streamed = stream.get_final_response()
    for response in streamed, agent.responses.create(**request):
        thought, _, called = response.output
        assert (thought.content[0].text, response.output_text) == (THOUGHT, PREAMBLE)
        assert (called.name, json.loads(called.arguments)) == ("weather", {"city": "Oslo"})
        assert (response.usage.output_tokens, response.usage.output_tokens_details.reasoning_tokens) == (9, 1)
        assert (response.status, response.metadata) == ("completed", {"a": "b"})


def test_custom_tools_and_namespaces(agent):
    patch = {"type": "custom", "name": "patch", "format": {"type": "grammar", "syntax": "regex", "definition": ".*"}}
    route = {"type": "function", "name": "route", "parameters": {"properties": {"to": {"type": "string"}}}}
    maps = {"type": "namespace", "name": "maps", "description": "Maps.", "tools": [route]}
    with agent.responses.stream(model="tgi", input="Go", tools=[patch]) as stream:
        deltas = [event.delta for event in stream if event.type == "response.custom_tool_call_input.delta"]
        custom = stream.get_final_response()
    assert "".join(deltas) == custom.output[-1].input == 'a "b"\n'
    inner = agent.responses.create(model="tgi", input="Go", tools=[maps])
    assert (inner.output[-1].namespace, inner.output[-1].name) == ("maps", "route")
    for response, tool in (custom, patch), (inner, maps):
        request = {"previous_response_id": response.id, "input": [result_of(response)], "tools": [tool]}
        assert agent.responses.create(model="tgi", **request).output_text == ANSWER


def test_a_chain_is_its_whole_history_at_any_api_and_finds_its_cache(agent_cluster, agent):
    question = {"role": "user", "content": "Go on. " * 100}
    include = ["reasoning.encrypted_content"]
    first = agent.responses.create(model="tgi", input=[question], tools=[WEATHER], include=include)
    other = openai_client(agent_cluster.api())
    second = other.responses.create(
        model="tgi", previous_response_id=first.id, input=[result_of(first)], tools=[WEATHER]
    )
    assert second.output_text == ANSWER
    assert second.usage.input_tokens_details.cached_tokens > first.usage.input_tokens - 64

    output = [item.to_dict() for item in first.output]
    as_codex_sends = [output[0] | {"content": None}, *output[1:]]
    references = [{"type": "item_reference", "id": item.id} for item in first.output]
    foreign = [*output, {"type": "web_search_call", "id": "ws_1"}, {"type": "reasoning", "encrypted_content": "gAAA"}]
    bare_references = [{"id": item.id} for item in first.output]
    for items in output, as_codex_sends, references, bare_references, foreign:
        history = [question, *items, result_of(first)]
        assert num_tokens(agent, input=history, tools=[WEATHER]) == second.usage.input_tokens

    listed = list(other.responses.input_items.list(second.id, limit=2, order="asc"))
    assert [item.type for item in listed] == [
        item.get("type", "message") for item in [question, *output, result_of(first)]
    ]
    assert list(other.responses.input_items.list(second.id)) == listed[::-1]


def test_listed_items_have_the_sdk_s_types_and_no_page_skips_one(client):
    text = [{"type": "text", "text": "Hi"}]
    items = [
        *[{"role": "user", "content": text, "id": "same"}] * 3,
        {"type": "reasoning", "summary": text, "content": text},
        {"type": "function_call", "call_id": "a", "name": "f", "arguments": "{}"},
        {"type": "function_call_output", "call_id": "a", "output": text},
    ]
    response = client.responses.create(**RANDOM, input=items)
    for order in "asc", "desc":
        listed = list(client.responses.input_items.list(response.id, limit=1, order=order))
        assert len({item.id for item in listed}) == len(listed) == len(items)


NAMED = {"type": "function", "name": "weather"}
HOSTED = {"type": "mcp", "server_label": "maps"}


@pytest.mark.parametrize(
    ("choice", "echoed"),
    [
        (NAMED, NAMED),
        (HOSTED, "auto"),
        (
            {"type": "allowed_tools", "tools": [NAMED, HOSTED]},
            {"type": "allowed_tools", "mode": "auto", "tools": [NAMED]},
        ),
    ],
)
def test_a_choice_of_tools_is_repeated_as_it_is_honoured(agent, choice, echoed):
    response = agent.responses.create(model="tgi", input="Go", tools=[WEATHER, HOSTED], tool_choice=choice)
    assert response.to_dict()["tool_choice"] == echoed


def test_instructions_are_not_inherited_and_late_ones_stay_in_place(api, client):
    first = client.responses.create(**RANDOM, instructions="Be brief.", input="Hi")
    said = [{"role": "user", "content": "Hi"}, {"role": "assistant", "content": first.output_text}]
    late = {"role": "developer", "content": "Stop."}
    in_chat = chat() | {"messages": [*said, late | {"role": "user"}]}
    expected = api.http.post("/v1/chat/completions", json=in_chat).json()["usage"]["prompt_tokens"]
    assert num_tokens(client, previous_response_id=first.id, input=[late]) == expected


def test_a_limit_makes_it_incomplete_and_logprobs_list_its_text(client):
    response = client.responses.create(**RANDOM, input="Hi", top_logprobs=2)
    (message,) = response.output
    assert (response.status, message.status) == ("incomplete", "incomplete")
    assert response.incomplete_details.reason == "max_output_tokens"
    logprobs = message.content[0].logprobs
    assert "".join(entry.token for entry in logprobs) == response.output_text
    assert {len(entry.top_logprobs) for entry in logprobs} == {2}


def test_a_format(client):
    class Pet(pydantic.BaseModel):
        kind: Literal["cat", "dog"]

    assert isinstance(client.responses.parse(model="tgi", input="Hi", text_format=Pet).output_parsed, Pet)


def test_a_background_stream_resumes_after_any_event(api, client):
    body = {"input": "Hi", "max_output_tokens": 6, "background": True, "stream": True}
    found = checked_events(api.http.post("/v1/responses", json=body), RESPONSE_EVENT)
    assert [event["response"]["status"] for event in found[:3]] == ["queued", "queued", "in_progress"]
    for number in range(len(found)):
        resumed = client.responses.retrieve(found[0]["response"]["id"], stream=True, starting_after=number)
        assert [event.to_dict() for event in resumed] == found[number + 1 :]


def test_cancelling_and_deleting(cluster):
    api = cluster.api()
    client = openai_client(api)
    queued = client.responses.create(model="tgi", input="Hi", background=True)
    assert client.responses.retrieve(queued.id).status == queued.status == "queued"
    with pytest.raises(openai.BadRequestError, match="has not ended yet"):
        client.responses.create(model="tgi", input="And?", previous_response_id=queued.id)
    assert client.responses.cancel(queued.id).status == "cancelled"
    last = checked_events(api.http.get(f"/v1/responses/{queued.id}?stream=true"), RESPONSE_EVENT)[-1]
    assert (last["type"], last["response"]["status"]) == ("response.failed", "cancelled")
    client.responses.delete(queued.id)
    assert not cluster.redis.client.keys(f"*{queued.id.removeprefix('resp_')}*")


def test_what_is_not_stored_is_not_found(client):
    unstored = client.responses.create(**RANDOM, input="Hi", store=False)
    first = client.responses.create(**RANDOM, input="Hi")
    second = client.responses.create(**RANDOM, input="And?", previous_response_id=first.id)
    with pytest.raises(openai.BadRequestError, match="only a `background` response"):
        client.responses.cancel(first.id)
    client.responses.delete(first.id)
    for missing in unstored.id, first.id, "resp_*", "x":
        for method in client.responses.retrieve, client.responses.cancel, client.responses.input_items.list:
            with pytest.raises(openai.NotFoundError):
                method(missing)
    for previous in unstored.id, first.id, second.id, "x":
        with pytest.raises(openai.BadRequestError) as error:
            client.responses.create(**RANDOM, input="So?", previous_response_id=previous)
        assert (error.value.code, error.value.param) == ("previous_response_not_found", "previous_response_id")


def test_a_chain_takes_linear_space_and_lives_as_long_as_its_last_link(cluster):
    cluster.worker()
    client = openai_client(cluster.api(job_ttl=1000))
    redis = cluster.redis.client
    ids = [None]
    for _ in range(12):
        ids.append(client.responses.create(**RANDOM, input="mill " * 50, previous_response_id=ids[-1]).id)
    (charges,) = redis.keys("*[0-9a-f]}:charges")
    sizes = sorted(map(int, redis.hvals(charges)))
    assert len(sizes) == 12
    assert sizes[-1] < 1.3 * sizes[0]

    oldest = redis.keys(f"*{ids[1].removeprefix('resp_')}")
    assert len(oldest) == 3
    for key in oldest:
        redis.expire(key, 100)
    num_tokens(client, input="More", previous_response_id=ids[-1])
    client.responses.create(**RANDOM, input="More", previous_response_id=ids[-1], store=False)
    assert all(0 < redis.ttl(key) <= 100 for key in oldest)
    client.responses.create(**RANDOM, input="More", previous_response_id=ids[-1])
    assert all(900 < redis.ttl(key) <= 1000 for key in oldest)


@pytest.mark.parametrize(
    ("items", "words"),
    [
        ([{"role": "user", "content": "q" * 600_000}], "--payload-limit"),
        ([{"type": "reasoning"}] * 4000, "20000 arrays and objects"),
        ([{"type": "function_call", "call_id": "a", "name": "f", "arguments": json.dumps([[]] * 12_000)}], "arguments"),
    ],
)
def test_a_chain_has_the_limits_of_a_body(shared_cluster, api, items, words):
    client = openai_client(shared_cluster.api(payload_limit=1_000_000))
    request = RANDOM | {"input": [*items, {"role": "user", "content": "So?"}], "truncation": "auto"}
    first = client.responses.create(**request)
    second = client.responses.create(**request, previous_response_id=first.id)
    with pytest.raises(openai.APIStatusError, match=words) as error:
        client.responses.create(**request, previous_response_id=second.id)
    assert (error.value.status_code, error.value.param) == (413, "previous_response_id")


def test_an_expired_chain_leaves_nothing(cluster):
    cluster.worker()
    client = openai_client(cluster.api(job_ttl=1))
    response = client.responses.create(**RANDOM, input="Hi")
    time.sleep(1.1)
    with pytest.raises(openai.BadRequestError, match="may have expired"):
        client.responses.create(**RANDOM, input="And?", previous_response_id=response.id)
    assert not cluster.redis.client.keys("*:input:*")


def test_a_full_store_refuses_only_what_would_be_stored(cluster):
    cluster.worker()
    client = openai_client(cluster.api(max_job_bytes=400_000))
    large = [{"role": "user", "content": "Hi", "id": "x" * 300_000}]
    kept = client.responses.create(**RANDOM, input=large)
    with pytest.raises(openai.RateLimitError, match="store: false"):
        client.responses.create(**RANDOM, input=large)
    client.responses.create(**RANDOM, input=large, store=False)
    assert [item.id for item in client.responses.input_items.list(kept.id)] == ["x" * 300_000]
    assert not cluster.redis.client.keys("*:draft:*")


def test_overflow_is_reported_where_each_client_looks_or_old_turns_are_dropped(api, client):
    turn = [{"role": "user", "content": "q" * 1000}, {"role": "assistant", "content": "OK"}]
    request = {"instructions": "Help.", "input": [*turn * 9, {"role": "user", "content": "So?"}]}
    with pytest.raises(openai.BadRequestError) as error:
        client.responses.create(**RANDOM, **request)
    assert (error.value.code, error.value.param) == ("context_length_exceeded", "input")
    last = events(api.http.post("/v1/responses", json=request | {"stream": True}))[-1]
    assert (last["type"], last["response"]["error"]["code"]) == ("response.failed", "context_length_exceeded")

    fitted = client.responses.create(**RANDOM, **request, truncation="auto")
    assert fitted.usage.input_tokens == num_tokens(client, instructions="Help.", input=request["input"][2:])
    with_room_for_any_answer = num_tokens(client, instructions="Help.", input=request["input"][4:])
    assert num_tokens(client, **request, truncation="auto") == with_room_for_any_answer


def test_the_oldest_rounds_of_calls_are_dropped_but_not_their_task(client):
    task = {"role": "user", "content": "Go"}
    one_round = [
        {"type": "function_call", "call_id": "a", "name": "f", "arguments": "{}"},
        {"type": "function_call_output", "call_id": "a", "output": "q" * 1500},
    ]
    fitted = client.responses.create(**RANDOM, input=[task, *one_round * 9], truncation="auto")
    assert fitted.usage.input_tokens == num_tokens(client, input=[task, *one_round * 5])


@pytest.mark.parametrize(
    ("fields", "named"),
    [
        ({"input": []}, "`input` is required"),
        ({"input": [{"role": "user", "content": [{"type": "input_file"}]}]}, "`input.0.content.0`"),
        ({"input": [{"type": "compaction"}]}, "`input.0`"),
        ({"input": [{"type": "function_call", "name": "f", "arguments": ""}]}, "`input.0.call_id` is required"),
        ({"input": [{"type": "function_call_output", "output": [{"type": "input_file"}]}]}, "`input.0.output.0`"),
        ({"input": [{"role": "user", "content": [{"type": "input_image", "image_url": ""}]}]}, "`input` has an image"),
        ({"tool_choice": "any"}, "`tool_choice` should be 'none', 'auto' or 'required'"),
        ({"tool_choice": {"type": "function"}}, "`tool_choice` should have the `name`"),
        ({"background": True, "store": False}, "`background` needs `store`"),
        ({"conversation": "conv_1"}, "`conversation`"),
        ({"text": {"format": {"type": "json_schema"}}}, "`text.format`"),
        ({"tools": [{"type": "function"}]}, "`tools.0.name` is required"),
        ({"tools": [WEATHER], "tool_choice": {"type": "function", "name": "other"}}, "`tool_choice`"),
    ],
)
def test_bad_input_is_named(api, fields, named):
    response = api.http.post("/v1/responses", json={"input": "Hi", "stream": True} | fields)
    assert response.status_code == 400
    assert named in response.json()["error"]["message"]


def test_as_a_job_and_in_a_batch(api, client):
    body = {"input": "Hi", "max_output_tokens": 12, "ignore_eos": True, "seed": 1}
    expected = client.responses.create(**RANDOM, input="Hi").output_text
    job = api.job(api.submit(body), wait=30)
    assert job["text"] == client.responses.retrieve(job["result"]["id"]).output_text == expected

    client = batches.client_of(api)
    line = json.dumps({"custom_id": "a", "method": "POST", "url": "/v1/responses", "body": body})
    file = client.files.create(file=("in.jsonl", line.encode()), purpose="batch")
    batch = client.batches.create(input_file_id=file.id, endpoint="/v1/responses", completion_window="24h")
    (answer,) = batches.read(client, eventually(lambda: client.batches.retrieve(batch.id).output_file_id))
    assert openai.types.responses.Response.model_validate(answer["response"]["body"]).output_text == expected
