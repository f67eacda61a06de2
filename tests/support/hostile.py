"""The costliest requests that fit in the default --payload-limit, by name.

A body is made only on demand, since most have megabytes. Each asks for few tokens, so one that is accepted ends soon.
"""

import json
from collections.abc import Callable
from typing import NamedTuple

from api.http.json import MAX_CONTAINERS, MAX_VALUES
from tests.support.http import chat, completion, native

SIZE = 3_950_000
MOST_OBJECTS = MAX_CONTAINERS - 10
HEADERS = {"content-type": "application/json"}
CHAT = "/v1/chat/completions"
COMPLETIONS = "/v1/completions"
SENTENCE = "When winter came the wheel stood still, and the children skated on the pond. "


class Hostile(NamedTuple):
    path: str
    make: Callable  # from the size of the model's vocabulary to the body
    refusal: str | None = None  # words of the error that any model gives; None if it depends on the model, or is valid

    def content(self, vocab_size):
        return json.dumps(self.make(vocab_size), separators=(",", ":"), ensure_ascii=False).encode()

    def send(self, http, vocab_size):
        return http.post(self.path, content=self.content(vocab_size), headers=HEADERS)


def prose(size=SIZE):
    return SENTENCE * (size // len(SENTENCE))


def ones():
    return [1] * (MAX_VALUES - 1000)


def keys(value, count=240_000):
    return {f"k{number}": value for number in range(count)}


def nested(depth, innermost):
    for _ in range(depth):
        innermost = [innermost]
    return innermost


def messages(count, role="user"):
    return [{"role": role, "content": "a"}] * count


def call_with(arguments):
    return {
        "role": "assistant",
        "content": "",
        "tool_calls": [{"id": "abcdefghi", "function": {"name": "f", "arguments": arguments}}],
    }


def all_biases(vocab_size):
    return {str(id_): 1 for id_ in range(vocab_size)}


def bad_words(num_characters=32):
    return [f"{number:0{num_characters}}" for number in range(1024)]


def many_choices(**fields):
    """They are greedy, since the time to sample so large a batch would hide what the fields cost."""
    return completion(n=100, temperature=0, **fields)


def regex(pattern):
    return native(grammar={"type": "regex", "value": pattern}, max_new_tokens=4)


def nesting_forever():
    """Make a request that opens one array after another, under a schema that has two readings of each."""
    array = {"type": "array", "minItems": 1, "items": {"$ref": "#/$defs/node"}}
    schema = {"$defs": {"node": {"anyOf": [array, array | {"maxItems": 2}, {"const": 1}]}}, "$ref": "#/$defs/node"}
    return completion(max_tokens=300, guided_json=schema, bad_words=["1"], temperature=0)


def agent_chat():
    """Make an ordinary large request: a conversation of 400 kB, with 60 tools."""
    properties = {f"field_{number}": {"type": "string", "description": SENTENCE} for number in range(6)}
    function = {"description": prose(300), "parameters": {"type": "object", "properties": properties}}
    tools = [{"type": "function", "function": function | {"name": f"tool_{number}"}} for number in range(60)]
    round_ = [
        {"role": "user", "content": prose(400)},
        call_with(json.dumps({"field_0": SENTENCE})),
        {"role": "tool", "content": prose(1800), "tool_call_id": "abcdefghi"},
    ]
    return chat(messages=round_ * 140, tools=tools, max_tokens=1)


WRONG_ITEMS = {
    "messages-of-ones": Hostile(CHAT, lambda _: chat(messages=ones()), "`messages.0`"),
    "job-of-ones": Hostile("/jobs", lambda _: chat(messages=ones()), "`messages.0`"),
    "invocation-of-ones": Hostile("/invocations", lambda _: chat(messages=ones()), "`messages.0`"),
    "vertex-of-ones": Hostile("/vertex", lambda _: {"instances": [chat(messages=ones())]}, "`instances.0.messages.0`"),
    "instances-of-ones": Hostile("/vertex", lambda _: {"instances": ones()}, "`instances"),
    "items-of-ones": Hostile("/v1/responses", lambda _: {"input": ones()}, "`input.0`"),
    "blocks-of-ones": Hostile("/v1/messages", lambda _: chat(ones()), "`messages.0.content.0`"),
    "parts-of-ones": Hostile(CHAT, lambda _: chat(ones()), "`messages.0.content.0`"),
    "calls-of-ones": Hostile(
        "/chat_tokenize", lambda _: chat(messages=[{"role": "a", "tool_calls": ones()}]), "`messages.0.tool_calls.0`"
    ),
    "tools-of-ones": Hostile(CHAT, lambda _: chat(tools=ones()), "`tools"),
    "stops-of-ones": Hostile("/generate", lambda _: native(stop=ones()), "`parameters.stop.0`"),
    "bad-words-of-ones": Hostile(COMPLETIONS, lambda _: completion(bad_words=ones()), "`bad_words"),
    "biases-of-words": Hostile(COMPLETIONS, lambda _: completion(logit_bias=keys("a")), "`logit_bias.k0"),
    "metadata-of-ones": Hostile(
        "/v1/batches", lambda _: {"input_file_id": "a", "endpoint": CHAT, "metadata": keys(1)}, "`metadata.k0`"
    ),
}
LARGE_STRUCTURES = {
    "60000-messages": Hostile(CHAT, lambda _: chat(messages=messages(60_000)), "arrays and objects"),
    "empty-arrays": Hostile("/generate", lambda _: native() | {"x": [[]] * (SIZE // 3)}, "arrays and objects"),
    "many-values": Hostile("/generate", lambda _: native() | {"x": [1] * MAX_VALUES}, "values"),
    "deep-nesting": Hostile("/generate", lambda _: native() | {"x": nested(250, 1)}, "not valid JSON"),
    "most-messages": Hostile(CHAT, lambda _: chat(messages=messages(MOST_OBJECTS))),
    "most-tool-results": Hostile(CHAT, lambda _: chat(messages=messages(MOST_OBJECTS, "tool"))),
    "most-items": Hostile("/v1/responses", lambda _: {"input": messages(MOST_OBJECTS), "max_output_tokens": 1}),
    "most-blocks": Hostile("/v1/messages", lambda _: chat([{"type": "text", "text": ""}] * MOST_OBJECTS)),
    "most-parts": Hostile(CHAT, lambda _: chat([{"type": "text", "text": ""}] * MOST_OBJECTS)),
    "arrays-in-arguments": Hostile(
        CHAT, lambda _: chat(messages=[call_with("[" + "[]," * 600 + "1]")] * 1000), "arrays and objects"
    ),
    "arrays-in-schema": Hostile(
        COMPLETIONS, lambda _: completion(guided_json='{"enum":[' + "[]," * (SIZE // 3) + "1]}"), "arrays and objects"
    ),
    "deep-variables": Hostile(CHAT, lambda _: chat(chat_template_kwargs={"x": nested(190, ones())})),
    "unknown-fields": Hostile(CHAT, lambda _: chat() | keys(1.0)),
    "huge-numbers": Hostile(COMPLETIONS, lambda _: completion([10**4000] * 950), "outside the model's vocabulary"),
    "million-token-ids": Hostile(COMPLETIONS, lambda _: completion(ones()), "maximum context length"),
    "million-allowed-ids": Hostile(COMPLETIONS, lambda _: completion(allowed_token_ids=ones())),
    "all-biases": Hostile(COMPLETIONS, lambda size: completion(logit_bias=all_biases(size))),
    "long-instances": Hostile("/vertex", lambda _: {"instances": [native(prose(SIZE // 66), truncate=8)] * 64}),
}
LONG_TEXTS = {
    "long-message": Hostile(CHAT, lambda _: chat(prose()), "or more"),
    "long-word": Hostile("/generate", lambda _: native("7" * SIZE), "must be <="),
    "long-prompts": Hostile(COMPLETIONS, lambda _: completion(["7" * (SIZE // 8)] * 8), "maximum context length"),
    "long-truncated": Hostile("/generate", lambda _: native("7" * SIZE, truncate=8)),
    "long-bad-words": Hostile(COMPLETIONS, lambda _: completion(bad_words=bad_words(256)), "`bad_words`"),
    "most-bad-words": Hostile(COMPLETIONS, lambda _: completion(bad_words=bad_words())),
    "tokenize-prose": Hostile("/tokenize", lambda _: native(prose())),
    "tokenize-digits": Hostile("/tokenize", lambda _: native("7" * SIZE)),
    "chat-tokenize": Hostile("/chat_tokenize", lambda _: chat("7" * SIZE)),
}
MANY_CHOICES = {
    "plain-100-choices": Hostile(COMPLETIONS, lambda _: many_choices()),
    "all-biases-100-choices": Hostile(COMPLETIONS, lambda size: many_choices(logit_bias=all_biases(size))),
    "all-allowed-100-choices": Hostile(COMPLETIONS, lambda size: many_choices(allowed_token_ids=[*range(size)])),
    "bad-words-100-choices": Hostile(COMPLETIONS, lambda _: many_choices(bad_words=bad_words())),
}
GRAMMARS = {
    "nesting-schema": Hostile(COMPLETIONS, lambda _: nesting_forever()),
    "regex-of-letters": Hostile("/generate", lambda _: regex("(?i)" + r"\pL" * 60_000)),
    "regex-of-words": Hostile("/generate", lambda _: regex(r"\w" * 80_000)),
}
HOSTILE = WRONG_ITEMS | LARGE_STRUCTURES | LONG_TEXTS | MANY_CHOICES | GRAMMARS
