"""Anthropic's Messages API, through the official client, which checks every reply against its own types."""

import json

import anthropic
import pytest

from tests.support.agents import CITY, MESSAGE_EVENT, anthropic_client, checked_events
from tests.support.http import chat
from tests.support.reciting import ANSWER, PREAMBLE, THOUGHT

WEATHER = {"name": "weather", "input_schema": CITY}
WEB_SEARCH = {"type": "web_search_20250305", "name": "web_search"}
GO = [{"role": "user", "content": "Go"}]
ASK = {"model": "claude-opus-9", "max_tokens": 100, "messages": GO}
RANDOM = ASK | {"max_tokens": 12, "extra_body": {"ignore_eos": True, "seed": 1}}


@pytest.fixture
def agent(agent_api):
    return anthropic_client(agent_api)


@pytest.fixture
def client(api):
    return anthropic_client(api)


def after_call(message, content="Rain"):
    result = {"type": "tool_result", "tool_use_id": message.content[-1].id, "content": content}
    said = [block.to_dict() for block in message.content]
    return [*GO, {"role": "assistant", "content": said}, {"role": "user", "content": [result]}]


def num_tokens(client, messages=GO, **request):
    return client.messages.count_tokens(model="tgi", messages=messages, **request).input_tokens


def with_file(type_):
    block = {"type": type_, "source": {"type": "base64", "media_type": "image/png", "data": "AAAA"}}
    return {"messages": [{"role": "user", "content": [block]}]}


def prompt_tokens(usage):
    return usage.input_tokens + usage.cache_read_input_tokens + usage.cache_creation_input_tokens


def test_a_stream_has_each_block_s_events(agent_api):
    body = ASK | {"tools": [WEATHER, {"type": "web_search_20260101", "name": "web_search"}], "stream": True}
    found = checked_events(agent_api.http.post("/v1/messages?beta=true", json=body), MESSAGE_EVENT)

    def block(index, *deltas):
        return [(name, index) for name in ("content_block_start", *deltas, "content_block_stop")]

    assert [(event.get("delta", {}).get("type", event["type"]), event.get("index")) for event in found] == [
        ("message_start", None),
        *block(0, "thinking_delta", "signature_delta"),
        *block(1, "text_delta"),
        *block(2, "input_json_delta", "input_json_delta"),
        ("message_delta", None),
        ("message_stop", None),
    ]
    assert found[0]["message"]["usage"]["input_tokens"] > 100


def test_a_round_with_a_tool_whole_and_streamed(agent):
    with agent.messages.stream(**ASK, tools=[WEATHER]) as stream:
        streamed = stream.get_final_message()
    for message in streamed, agent.messages.create(**ASK, tools=[WEATHER]):
        thought, text, called = message.content
        assert (thought.thinking, text.text, called.name, called.input) == (
            THOUGHT,
            PREAMBLE,
            "weather",
            {"city": "Oslo"},
        )
        assert (message.stop_reason, message.usage.output_tokens) == ("tool_use", 9)
        assert prompt_tokens(message.usage) == num_tokens(agent, tools=[WEATHER])
    answer = agent.messages.create(**ASK | {"messages": after_call(message)}, tools=[WEATHER])
    assert (answer.content[0].text, answer.stop_reason) == (ANSWER, "end_turn")


def test_an_omitted_thought_comes_back_in_its_signature(agent):
    shown = agent.messages.create(**ASK, tools=[WEATHER])
    omitted = agent.messages.create(**ASK, tools=[WEATHER], thinking={"type": "adaptive", "display": "omitted"})
    assert omitted.content[0].thinking == ""
    assert num_tokens(agent, after_call(omitted)) == num_tokens(agent, after_call(shown))


def test_a_budget_closes_the_thought(agent):
    message = agent.messages.create(**ASK, tools=[WEATHER], thinking={"type": "enabled", "budget_tokens": 0})
    assert [block.type for block in message.content] == ["text", "tool_use"]


def test_a_coding_agent_s_second_turn_finds_its_cache(agent):
    def system(turn):
        lines = [f"x-anthropic-billing-header: cc_version=2; cch={turn};", "You are an agent. " * 100]
        return [{"type": "text", "text": line, "cache_control": {"type": "ephemeral"}} for line in lines]

    first = agent.messages.create(**ASK, system=system(1), tools=[WEATHER])
    messages = [*after_call(first), {"role": "system", "content": "Be brief."}]
    with agent.messages.stream(**ASK | {"messages": messages}, system=system(2), tools=[WEATHER]) as stream:
        usage = stream.get_final_message().usage
    assert usage.cache_read_input_tokens > prompt_tokens(first.usage) - 64
    assert prompt_tokens(usage) == num_tokens(agent, messages, system=system(3), tools=[WEATHER])


def test_a_deferred_tool_is_shown_once_it_is_found(agent):
    search = {"name": "search", "input_schema": {"type": "object"}}
    tools = [search, WEATHER | {"defer_loading": True}]
    assert num_tokens(agent, tools=tools) == num_tokens(agent, tools=[search])
    called = agent.messages.create(**ASK, tools=[WEATHER])
    found = after_call(called, [{"type": "tool_reference", "tool_name": "weather"}])
    assert num_tokens(agent, found, tools=tools) == num_tokens(agent, found, tools=[search, WEATHER])


def test_a_deferred_tool_is_shown_from_the_start_if_it_is_chosen_or_its_search_is_dropped(agent):
    search = {"name": "search", "input_schema": {"type": "object"}}
    tools = [search, WEATHER | {"defer_loading": True}]
    chosen = agent.messages.create(**ASK, tools=tools, tool_choice={"type": "tool", "name": "weather"})
    assert chosen.content[-1].name == "weather"
    finder = {"type": "tool_search_tool_regex_20251119", "name": "tool_search_tool_regex"}
    assert num_tokens(agent, tools=[*tools, finder]) == num_tokens(agent, tools=[search, WEATHER])
    assert num_tokens(agent, tools=[*tools, WEB_SEARCH]) == num_tokens(agent, tools=[search])


def test_the_choice_of_a_dropped_tool_leaves_the_model_free(agent):
    choice = {"type": "tool", "name": "web_search"}
    message = agent.messages.create(**ASK, tools=[WEATHER, WEB_SEARCH], tool_choice=choice)
    assert [block.type for block in message.content] == ["thinking", "text", "tool_use"]


def test_models(api, client):
    (model,) = client.models.list()
    info = api.http.get("/info").json()
    assert (model.id, model.max_input_tokens) == (info["model_id"], info["max_input_tokens"])
    assert client.models.retrieve("claude-opus-9") == model
    with pytest.raises(anthropic.NotFoundError, match="not_found_error"):
        client.models.retrieve("gpt-9")


def test_stop_reasons(agent_cluster, agent):
    def ending(client=agent, **fields):
        message = client.messages.create(**ASK | fields)
        texts = [block.text for block in message.content]
        return texts, message.stop_reason, message.stop_sequence, message.usage.output_tokens

    assert ending(stop_sequences=["ne, a"]) == (["It is do"], "stop_sequence", "ne, a", 3)
    assert ending(max_tokens=1) == (["It is "], "max_tokens", None, 1)
    assert ending(max_tokens=4) == ([ANSWER], "end_turn", None, 4)
    assert ending(max_tokens=0) == ([], "max_tokens", None, 0)
    narrow = anthropic_client(agent_cluster.api(max_total_tokens=num_tokens(agent) + 1))
    assert ending(narrow) == (["It is "], "model_context_window_exceeded", None, 1)


def test_a_call_that_is_cut_short_keeps_what_is_whole(agent):
    message = agent.messages.create(**ASK | {"max_tokens": 6}, tools=[WEATHER])
    assert (message.content[-1].input, message.stop_reason) == ({}, "max_tokens")


def test_a_prefill_is_continued_and_a_format_goes_on_from_it(api, client):
    messages = [*GO, {"role": "assistant", "content": '{"city": "'}]
    in_chat = api.http.post("/v1/chat/completions", json=chat(max_tokens=12) | {"messages": messages}).json()
    text = client.messages.create(**RANDOM | {"messages": messages}).content[0].text
    assert text == in_chat["choices"][0]["message"]["content"]
    schema = {"properties": {"city": {"const": "Oslo"}}, "required": ["city"]}
    formatted = client.messages.create(
        **ASK | {"messages": messages}, output_config={"format": {"type": "json_schema", "schema": schema}}
    )
    assert json.loads(messages[-1]["content"] + formatted.content[0].text) == {"city": "Oslo"}


def test_documents_and_errors_of_tools_are_shown_as_text(client):
    document = {"type": "document", "title": "Mills", "source": {"type": "text", "data": "They grind."}}
    failed = {"type": "tool_result", "tool_use_id": "a", "content": "No file", "is_error": True}
    for block, alike in (
        (document, "Mills\n\nThey grind."),
        (failed, [failed | {"content": "Error: No file", "is_error": False}]),
    ):
        as_given, as_text = ([{"role": "user", "content": content}] for content in ([block], alike))
        assert num_tokens(client, as_given) == num_tokens(client, as_text)


@pytest.mark.parametrize("stream", [False, True])
@pytest.mark.parametrize(
    ("fields", "status", "type_", "words"),
    [
        (
            {"messages": [{"role": "user", "content": "q" * 9000}]},
            400,
            "invalid_request_error",
            "tokens > 8191 maximum",
        ),
        ({"max_tokens": None}, 400, "invalid_request_error", "`max_tokens` is required"),
        ({"messages": [{"role": "user", "content": [{"type": "odd"}]}]}, 400, "invalid_request_error", "content.0`"),
        ({"tool_choice": {"type": "tool"}}, 400, "invalid_request_error", "`tool_choice`"),
        ({"tools": [WEATHER, WEATHER]}, 400, "invalid_request_error", "two with the same name"),
        (with_file("image"), 400, "invalid_request_error", "Could not process image"),
        (with_file("document"), 400, "invalid_request_error", "Could not process PDF"),
        ({"model": "gpt-9"}, 404, "not_found_error", "`model`"),
    ],
)
def test_errors(api, stream, fields, status, type_, words):
    response = api.http.post("/v1/messages", json=ASK | {"stream": stream} | fields)
    error = anthropic.types.ErrorResponse.model_validate(response.json() | {"request_id": None}).error
    assert (response.status_code, error.type) == (status, type_)
    assert words in error.message


def test_keys_and_a_pool_without_workers(cluster):
    api = cluster.api(api_key="secret", queue_timeout=0.2)
    with pytest.raises(anthropic.AuthenticationError, match="authentication_error"):
        num_tokens(anthropic_client(api, "wrong"))
    counted = api.http.post("/v1/messages/count_tokens", json=ASK, headers={"x-api-key": "secret"})
    client = anthropic_client(api, "secret")
    assert counted.json() == {"input_tokens": num_tokens(client)}
    with pytest.raises(anthropic.APIStatusError, match="overloaded_error") as error:
        client.messages.create(**ASK)
    assert error.value.status_code == 529
    with pytest.raises(anthropic.APIStatusError, match="overloaded_error"):
        list(client.messages.create(**ASK, stream=True))


@pytest.mark.parametrize(
    ("fields", "headers", "kind"),
    [
        ({}, {}, "chat.completion"),
        ({}, {"anthropic-version": "2023-06-01"}, "message"),
        ({"model": "claude-haiku"}, {}, "message"),
        ({"system": "Help."}, {}, "message"),
    ],
)
def test_a_job_is_told_from_a_chat(agent_api, fields, headers, kind):
    job_id = agent_api.http.post("/jobs", json={"messages": GO, "max_tokens": 9} | fields, headers=headers).json()["id"]
    job = agent_api.job(job_id, wait=30)
    assert (job["result"].get("object") or job["result"]["type"], job["text"]) == (kind, ANSWER)
    assert ANSWER in json.dumps(job["result"])
