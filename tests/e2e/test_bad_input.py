import pytest

from tests.support.http import chat, completion, events, is_refused, message_of, native

JSON = {"content-type": "application/json"}
NATIVE = [
    ({}, "`inputs`"),
    (native(""), "`inputs`"),
    (native(5), "`inputs`"),
    ({"inputs": "a", "parameters": []}, "`parameters`"),
    (native(max_new_tokens=0), "max_new_tokens"),
    (native(max_new_tokens=True), "max_new_tokens"),
    (native(max_new_tokens="5"), "max_new_tokens"),
    (native(max_new_tokens=10**30), "max_new_tokens"),
    (native(temperature=0), "temperature"),
    (native(top_p=1.5), "top_p"),
    (native(top_k=0), "top_k"),
    (native(min_p=-1), "min_p"),
    (native(repetition_penalty=0), "repetition_penalty"),
    (native(seed=2**64), "seed"),
    (native(stop=list(map(str, range(65)))), "`stop`"),
    (native(stop=["a" * 2000]), "`stop`"),
    (native(top_n_tokens=21), "top_n_tokens"),
    (native(truncate=9000), "truncate"),
    (native(typical_p=0), "typical_p"),
    (native(frequency_penalty=3), "frequency_penalty"),
    (native(grammar={"type": "regex", "value": "(a"}), "unclosed group"),
    (native(grammar={"type": "json", "value": "{"}), "`grammar.value`"),
    (native(grammar={"type": "json", "value": {"type": "array", "uniqueItems": True}}), "uniqueItems"),
    (native(grammar={"type": "json", "value": {"enum": ["a" * 300_000]}}), "more than 262144 bytes"),
    (native(grammar={"type": "json", "value": {"$ref": "#"}}), "`grammar`"),
    (native(grammar={"type": "json", "value": {"const": 2**53 + 1}}), "2^53"),
    (native(grammar={"type": "regex", "value": "a\\"}), "backslash"),
    (native(adapter_id="x"), "adapter_id"),
    (native("\0" * 8180), "`inputs` tokens + `max_new_tokens` must be <= 8192. Given: 8181 `inputs` tokens and 20"),
    (native("\0" * 9000, max_new_tokens=None), "`inputs` must have less than 8191 tokens. Given: 9001"),
]
OPENAI = [
    ("/v1/completions", completion(""), "`prompt`"),
    ("/v1/completions", completion([]), "`prompt`"),
    ("/v1/completions", completion([403]), "`prompt`"),
    ("/v1/completions", completion([-1]), "`prompt`"),
    ("/v1/completions", completion(["a", 1]), "`prompt`"),
    ("/v1/completions", completion(n=2**31), "`n`"),
    ("/v1/completions", completion(suffix="x"), "`suffix`"),
    ("/v1/completions", completion(stop=[1]), "`stop.0`"),
    ("/v1/chat/completions", chat(messages=[]), "`messages`"),
    ("/v1/chat/completions", chat(messages=[{"content": "a"}]), "`messages.0.role`"),
    ("/v1/chat/completions", chat(messages=[{"role": "intruder", "content": "a"}]), "`messages.0.role` is 'intruder'"),
    (
        "/v1/chat/completions",
        chat([{"type": "image_url", "image_url": {"url": "data:,"}}]),
        "`messages` has an image",
    ),
    ("/v1/chat/completions", chat(top_logprobs=99), "`top_logprobs`"),
    ("/v1/chat/completions", chat(logit_bias={"403": 1}), "`logit_bias`"),
    ("/v1/chat/completions", chat(tool_choice="required"), "`tool_choice`"),
    ("/v1/chat/completions", chat(response_format={"type": "json_schema"}), "`response_format.json_schema`"),
    ("/v1/chat/completions", chat(chat_template_kwargs={"chat_template": "x"}), "`chat_template_kwargs`"),
    ("/v1/completions", completion(max_tokens=0), "`echo`"),
    ("/jobs", native() | {"priority": "urgent"}, "`priority`"),
    ("/jobs", {"text": "a"}, "`inputs`, `messages`, `prompt`"),
    ("/jobs", completion(max_tokens=-1), "`max_tokens`"),
]


@pytest.fixture(autouse=True)
def _nothing_is_queued(api, shared_cluster):
    before = set(shared_cluster.redis.client.keys("*:job:*"))
    yield
    assert set(shared_cluster.redis.client.keys("*:job:*")) <= before


@pytest.mark.parametrize(("body", "named"), NATIVE, ids=range(len(NATIVE)))
def test_native_routes_name_the_field(api, body, named):
    response = api.http.post("/generate", json=body)
    assert (response.status_code, response.json()["error_type"]) == (422, "validation")
    assert response.json()["error"].startswith("Input validation error: ")
    assert named in response.json()["error"]
    for streamed in api.http.post("/generate_stream", json=body), api.http.post("/", json=body | {"stream": True}):
        assert (streamed.status_code, events(streamed)) == (200, [response.json()])


@pytest.mark.parametrize(("path", "body", "named"), OPENAI, ids=range(len(OPENAI)))
def test_other_routes_give_a_real_status_even_for_streams(api, path, body, named):
    for stream in False, True:
        response = api.http.post(path, json=body | {"stream": stream})
        assert is_refused(response)
        assert named in message_of(response)


@pytest.mark.parametrize(
    ("content", "headers", "status", "cause"),
    [
        (b"{", JSON, 400, "not valid JSON"),
        (b"", JSON, 400, "not valid JSON"),
        (b'{"inputs": "\xff"}', JSON, 400, "not valid JSON"),
        (b'{"inputs": "a", "parameters": {"temperature": NaN}}', JSON, 400, "not valid JSON"),
        (b"[" * 10_000, JSON, 400, "not valid JSON"),
        (b'{"inputs": "a", "parameters": {"temperature": 1e999}}', JSON, 422, "temperature"),
        (b"[]", JSON, 422, "the body"),
        (b"null", JSON, 422, "the body"),
        (b" " * 8_000_001, JSON, 413, "length limit exceeded"),
        (b'{"inputs": "![](data:image/png;base64,%s)"}' % (b"A" * 8_000_000), JSON, 413, "--payload-limit"),
        (b'{"inputs": "a"}', {"content-type": "text/plain"}, 415, "Content-Type"),
    ],
    ids=range(11),
)
def test_a_body_that_cannot_be_read_gets_a_json_error(api, content, headers, status, cause):
    response = api.http.post("/generate", content=content, headers=headers)
    assert response.status_code == status
    assert cause in response.json()["error"]


@pytest.mark.parametrize("path", ["/nowhere", "/jobs/*", f"/jobs/{'0' * 12}-{'0' * 32}", "/jobs/x/stream"])
def test_what_does_not_exist_is_a_json_404(api, path):
    response = api.http.get(path)
    assert (response.status_code, response.json()["error_type"]) == (404, "not_found")


@pytest.mark.parametrize(
    ("escaped", "text"),
    [
        (r"cut \ud83d", "cut \ufffd"),
        (r"\uDE00\uD83D\uD83D\uDE00", "\ufffd\ufffd\N{GRINNING FACE}"),
        (r"\\ud83d \\\ud83d", "\\ud83d \\\ufffd"),
    ],
)
def test_half_a_surrogate_pair_is_a_replacement_character(api, escaped, text):
    content = '{"messages": [{"role": "user", "content": "' + escaped + '"}]}'
    assert text in api.http.post("/chat_tokenize", content=content, headers=JSON).json()["templated_text"]
