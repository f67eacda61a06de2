"""The rest of TGI's interface, partly through the Hub's client."""

import json
import math
from itertools import pairwise

import pytest
import torch
from huggingface_hub import InferenceClient
from huggingface_hub.errors import ValidationError

from tests.support.checkpoints import VOCAB_SIZE, oracle
from tests.support.http import chat, completion, events, native


def test_the_hub_s_client(api):
    client = InferenceClient(base_url=api.url, token="none")
    options = {"max_new_tokens": 12, "seed": 1, "do_sample": True, "return_full_text": False}
    whole = client.text_generation("Once", details=True, decoder_input_details=True, **options)
    assert [token.logprob is None for token in whole.details.prefill] == [True, False]
    assert "".join(client.text_generation("Once", stream=True, **options)) == whole.generated_text
    for stream in False, True:
        with pytest.raises(ValidationError, match="temperature"):
            list(client.text_generation("Once", temperature=-1.0, stream=stream))

    ask = {"messages": [{"role": "user", "content": "Hi"}], "max_tokens": 60, "seed": 1}
    text = client.chat_completion(**ask).choices[0].message.content
    assert "".join(chunk.choices[0].delta.content for chunk in client.chat_completion(**ask, stream=True)) == text
    schema = {"type": "json_schema", "json_schema": {"name": "a", "schema": {"enum": [1, 2]}}}
    assert client.chat_completion(**ask, response_format=schema).choices[0].message.content in ("1", "2")
    tools = [{"type": "function", "function": {"name": "ping", "parameters": {"properties": {}}}}]
    (call,) = client.chat_completion(**ask, tools=tools, tool_choice="ping").choices[0].message.tool_calls
    assert (call.function.name, call.function.arguments) == ("ping", "{}")


def test_best_of(api):
    details = api.http.post("/generate", json=native(best_of=2, do_sample=True, details=True)).json()["details"]
    (loser,) = details["best_of_sequences"]
    assert sum(token["logprob"] for token in details["tokens"]) > sum(token["logprob"] for token in loser["tokens"])
    assert (
        api.http.post("/generate", json=native(do_sample=True, seed=loser["seed"])).json()["generated_text"]
        == loser["generated_text"]
    )
    assert api.http.post("/generate", json=native(best_of=2, top_p=1.0)).status_code == 200
    for bad in native(best_of=2), native(best_of=2, do_sample=True, seed=1), native(best_of=3, do_sample=True):
        assert "`best_of`" in api.http.post("/generate", json=bad).json()["error"]
    assert "streaming" in events(api.http.post("/generate_stream", json=native(best_of=2, do_sample=True)))[0]["error"]


def test_echo_scores_a_prompt_as_evaluation_harnesses_ask(api, tiny):
    ids = [piece["id"] for piece in api.http.post("/tokenize", json={"inputs": "the little mill"}).json()]
    answer = api.http.post("/v1/completions", json=completion(ids, echo=True, max_tokens=0, logprobs=1)).json()
    (choice,) = answer["choices"]
    expected = oracle(tiny)(torch.tensor([ids])).logits[0].log_softmax(1)
    assert (choice["text"], answer["usage"]["completion_tokens"]) == ("<s>the little mill", 0)
    assert choice["logprobs"]["token_logprobs"][1:] == pytest.approx(
        expected[range(len(ids) - 1), ids[1:]].tolist(), abs=1e-4
    )
    assert (choice["logprobs"]["token_logprobs"][0], choice["logprobs"]["top_logprobs"][0]) == (None, None)

    body = completion(echo=True, logprobs=0)
    whole = api.http.post("/v1/completions", json=body).json()["choices"][0]["text"]
    streamed = events(api.http.post("/v1/completions", json=body | {"stream": True}))[:-1]
    assert whole.startswith("Once upon a time")
    assert "".join(event["choices"][0]["text"] for event in streamed) == whole


@pytest.mark.parametrize("as_ids", [False, True])
def test_offsets_index_the_echoed_text(api, as_ids):
    text = "the</s> mill 🎉<s>é"
    ids = [piece["id"] for piece in api.http.post("/tokenize", json={"inputs": text}).json()]
    body = completion(ids if as_ids else text, echo=True, logprobs=0, response_format={"type": "regex", "value": "abc"})
    (choice,) = api.http.post("/v1/completions", json=body).json()["choices"]
    assert choice["text"] == ("<s>" if as_ids else "") + text + "abc"
    logprobs = choice["logprobs"]
    places = list(zip(logprobs["tokens"], logprobs["text_offset"], strict=True))
    shown = places[0 if as_ids else 1 : -1]  # neither the BOS that the tokenizer adds, nor the end token
    assert [token for token, _ in shown] == [choice["text"][offset:][: len(token)] for token, offset in shown]
    assert "".join(token for token, _ in shown) == choice["text"]


def test_logprobs_have_the_bytes_of_partial_characters(api):
    body = chat(logprobs=True, response_format={"type": "regex", "value": "🎉"})
    content = api.http.post("/v1/chat/completions", json=body).json()["choices"][0]["logprobs"]["content"]
    assert b"".join(bytes(token["bytes"]) for token in content) == "🎉".encode()


@pytest.mark.parametrize("watermark", [True, False])
def test_the_paper_s_z_test_finds_a_watermark_and_only_that(api, watermark):
    body = native(max_new_tokens=200, do_sample=True, seed=1, details=True, watermark=watermark)
    ids = [token["id"] for token in api.http.post("/generate", json=body).json()["details"]["tokens"]]
    pairs = set(pairwise(ids))
    green = sum(
        after
        in torch.randperm(VOCAB_SIZE, generator=torch.Generator().manual_seed(15485863 * before))[: VOCAB_SIZE // 2]
        for before, after in pairs
    )
    assert ((green - len(pairs) / 2) / math.sqrt(len(pairs) / 4) > 4) == watermark


def test_tokenizing(api):
    bos, *pieces = api.http.post("/tokenize", json={"inputs": "naïve mill"}).json()
    assert bos == {"id": 0, "text": "", "start": 0, "stop": 0}
    assert all("naïve mill".encode()[piece["start"] : piece["stop"]].decode() == piece["text"] for piece in pieces)
    assert pieces[-1]["stop"] == 11
    chatted = api.http.post("/chat_tokenize", json=chat("Hi")).json()
    assert chatted["templated_text"] == "<s>user: Hi</s>assistant: "
    assert "".join(piece["text"] for piece in chatted["tokenize_response"]) == chatted["templated_text"]


def test_sagemaker_and_vertex(api):
    assert api.http.post("/invocations", json=native()).json() == api.http.post("/", json=native()).json()
    for path, body in ("/v1/chat/completions", chat()), ("/v1/completions", completion()):
        assert (
            api.http.post("/invocations", json=body).json()["choices"]
            == api.http.post(path, json=body).json()["choices"]
        )

    body = {"inputs": "a", "parameters": {"max_new_tokens": 9, "seed": 1, "do_sample": True}}
    assert api.http.post("/vertex", json={"instances": [body, chat()]}).json()["predictions"] == [
        api.http.post("/generate", json=body).json()["generated_text"],
        api.http.post("/v1/chat/completions", json=chat()).json()["choices"][0]["message"]["content"],
    ]
    for instances in [], [body, {"inputs": ""}]:
        assert api.http.post("/vertex", json={"instances": instances}).status_code == 422


@pytest.mark.parametrize("others", [[], [chat()]])
def test_vertex_names_the_job_of_its_first_instance(api, others):
    response = api.http.post("/vertex", json={"instances": [native(), *others]})
    assert api.job(response.headers["x-job-id"])["result"]["generated_text"] == response.json()["predictions"][0]
    assert response.headers.get("x-generated-tokens") == (None if others else "20")


def test_headers(api):
    content = b"\xef\xbb\xbf" + json.dumps(native("é😀")).encode()
    headers = api.http.post("/generate", content=content, headers={"content-type": "application/json"}).headers
    assert (headers["x-compute-characters"], headers["x-generated-tokens"], headers["x-compute-type"]) == (
        "2",
        "20",
        "gpu+optimized",
    )
    parts = sum(int(headers[f"x-{name}-time"]) for name in ("validation", "queue", "inference"))
    assert (
        int(headers["x-total-time"])
        == pytest.approx(parts, abs=4)
        == pytest.approx(1000 * float(headers["x-compute-time"]), abs=4)
    )
    assert int(headers["x-prompt-tokens"]) == len(api.http.post("/tokenize", json={"inputs": "é😀"}).json())
    assert int(headers["x-inference-time"]) >= 1
    assert int(headers["x-time-per-token"]) == pytest.approx(int(headers["x-inference-time"]) / 20, abs=1)


def test_the_key_and_cors(cluster):
    api = cluster.api(
        api_key="Sesame", cors_allow_origin=("https://a.example",), aip_health_route="/up", aip_predict_route="/p"
    )
    for method, path in (
        ("POST", "/"),
        ("POST", "/p"),
        ("POST", "/chat_tokenize"),
        ("GET", "/info"),
        ("GET", "/v1/files"),
    ):
        for key in "", "Bearer sesame", "Basic Sesame":
            response = api.http.request(method, path, headers={"authorization": key})
            assert (response.status_code, response.json()["error_type"]) == (401, "unauthorized")
        response = api.http.request(method, path, headers={"authorization": "Bearer Sesame"})
        assert response.status_code == (200 if method == "GET" else 415)  # a POST gets as far as its missing body
    assert [api.http.get(path).status_code for path in ("/live", "/metrics", "/docs", "/up")] == [200, 200, 200, 503]

    asking = {"access-control-request-method": "POST", "access-control-request-headers": "authorization"}
    statuses = [
        api.http.options("/", headers=asking | {"origin": f"https://{name}.example"}).status_code for name in "ab"
    ]
    assert statuses == [200, 400]
    assert "Sesame" not in api.log
