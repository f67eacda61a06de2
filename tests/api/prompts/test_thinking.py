"""Thinking: how it is asked for, parsed, counted and sent back. And a message that the model is to go on with."""

import pytest

from api.errors import ApiError
from tests.support.templates import model_with, tool
from tests.support.turns import ASK, Chat, joined

CITY = {"type": "json", "value": {"properties": {"size": {"type": "integer"}, "city": {"type": "string"}}}}
TURNS = {
    "qwen3": "<think>\n{}\n</think>\n\n{}",
    "qwen3_6": "{}\n</think>\n\n{}",
    "deepseek_r1_distill": "{}\n</think>\n\n{}",
    "glm4moe": "\n<think>{}</think>\n{}",
    "gemma4": "<|channel>thought\n{}\n<channel|>{}",
    "mistral_large_4": "[THINK]{}[/THINK]{}",
    "gptoss": "<|channel|>analysis<|message|>{}<|end|><|start|>assistant<|channel|>final<|message|>{}<|return|>",
    "inkling": "<|content_thinking|>{}<|end_message|><|message_model|><|content_text|>{}<|end_message|>",
}


@pytest.mark.parametrize("name", TURNS)
@pytest.mark.parametrize("spelt", [False, True])
async def test_a_thought_is_parted_from_the_answer_and_a_format_applies_after_it(tiny, name, spelt):
    model = model_with(tiny, name, spelt)
    text = TURNS[name].format("A <b\n\nc", '{"size": 1}')
    for fields in {}, {"response_format": CITY}:
        chat = await Chat.prepare(model, **fields)
        expected = {"content": '{"size": 1}', "reasoning_content": "A <b\n\nc"}
        assert chat.message(text) == expected | {"role": "assistant", "reasoning": "A <b\n\nc"}
        assert all(joined(chat.deltas(text, seed)) == expected for seed in range(5))
    assert chat.refusal(text) is None
    assert not chat.takes(TURNS[name].format("Hm", "Oslo"))


@pytest.mark.parametrize("name", TURNS)
async def test_usage_counts_the_thought_and_logprobs_list_the_content(tiny, name):
    chat = await Chat.prepare(model_with(tiny, name), logprobs=True)
    reply = chat.reply(TURNS[name].format("QZXJ", "Q😀<s>Z"))
    assert reply["usage"]["completion_tokens_details"] == {"reasoning_tokens": 4}
    (choice,) = reply["choices"]
    assert choice["message"]["content"] == "Q😀Z"
    assert b"".join(bytes(entry["bytes"]) for entry in choice["logprobs"]["content"]) == "Q😀Z".encode()


async def test_a_special_token_that_is_no_marker_where_it_stands_is_hidden(tiny):
    chat = await Chat.prepare(model_with(tiny, "gptoss"))
    assert chat.message("<|channel|>final<|message|>a<|channel|>b<|end|>")["content"] == "ab"


@pytest.mark.parametrize("name", ["qwen3", "gptoss", "magistral", "made_up"])
@pytest.mark.parametrize(
    "fields",
    [
        {"reasoning_content": "Hmm"},
        {"reasoning": "Hmm"},
        {"content": [{"type": "thinking", "thinking": "Hmm"}, {"type": "text", "text": "Yes"}]},
        {
            "content": [
                {"type": "thinking", "thinking": [{"type": "text", "text": "Hmm"}]},
                {"type": "text", "text": "Yes"},
            ]
        },
    ],
)
async def test_thinking_is_read_back_from_each_field(tiny, name, fields):
    model = model_with(tiny, name)
    chat = await Chat.prepare(
        model, messages=[*ASK, {"role": "assistant", "content": "Yes"} | fields], add_generation_prompt=False
    )
    thinking = model.templates.choose(with_tools=False).language.thinking
    assert f"{thinking.opener}Hmm{thinking.closer}" in chat.prompt
    assert "Yes" in chat.prompt


@pytest.mark.parametrize(
    ("name", "effort", "variables"),
    [
        ("qwen3", "none", {"enable_thinking": False}),
        ("qwen3_5_nothink", "low", {"enable_thinking": True}),
        ("deepseekv3_v5", "high", {"thinking": True}),
        ("gptoss", "high", {"reasoning_effort": "high"}),
        ("gptoss", "minimal", {"reasoning_effort": "low"}),
        ("gptoss", "none", {"reasoning_effort": "low"}),
        ("qwen3_8", "high", {"reasoning_effort": "xhigh"}),
        ("qwen3_8", "none", {"enable_thinking": False}),
        ("mistral_medium_3_5", "none", {"reasoning_effort": "none"}),
        ("mistral_medium_3_5", "low", {"reasoning_effort": "high"}),
        ("muse_glimmer", "low", {"reasoning_strength": "low"}),
        ("nemotron_3_super", "low", {"low_effort": True}),
        ("smollm2", "high", {}),
    ],
)
async def test_an_effort_reaches_the_template_in_its_own_words(tiny, name, effort, variables):
    model = model_with(tiny, name)
    chat = await Chat.prepare(model, reasoning_effort=effort)
    assert chat.prompt == model.tokenizer.apply_chat_template(
        ASK, tokenize=False, add_generation_prompt=True, **variables
    )
    has_no_switch = (name, effort) == ("gptoss", "none")
    assert (chat.request.thinking_budget is not None) == has_no_switch


def going_on(text):
    return [*ASK, {"role": "assistant", "content": text}]


@pytest.mark.parametrize("name", ["smollm2", "qwen3", "gptoss"])
@pytest.mark.parametrize(
    ("begun", "rest"),
    [
        ('{"city": "', 'Oslo"}'),
        ('{\n  "city":"O', 'slo",\n  "size": 1\n}'),
        ('Here: {"size": 1', "2}"),
        ("Here:", "{}"),
    ],
)
async def test_a_schema_goes_on_from_a_continued_message(tiny, name, begun, rest):
    chat = await Chat.prepare(model_with(tiny, name), messages=going_on(begun), response_format=CITY)
    assert chat.prompt.endswith(begun)
    assert chat.refusal(rest) is None
    assert chat.message(rest)["content"] == rest
    assert not chat.takes("{}" if "{" in begun else "}")


async def test_a_pattern_goes_on_from_a_continued_message_that_starts_it(tiny):
    model = model_with(tiny, "smollm2")
    digits = {"type": "regex", "value": "[0-9]{4}"}
    assert (await Chat.prepare(model, messages=going_on("19"), response_format=digits)).takes("84")
    assert (await Chat.prepare(model, messages=going_on("In "), response_format=digits)).takes("1984")


async def test_json_that_cannot_become_valid_is_refused(tiny):
    with pytest.raises(ApiError, match="does not fit `response_format`"):
        await Chat.prepare(model_with(tiny, "smollm2"), messages=going_on('{"town": "'), response_format=CITY)


@pytest.mark.parametrize(("tools", "opener"), [([], "<|channel|>final<|message|>"), ([tool("f")], "")])
async def test_a_model_with_channels_cannot_think_again_once_its_budget_is_spent(tiny, tools, opener):
    chat = await Chat.prepare(model_with(tiny, "gptoss"), thinking_token_budget=1, tools=tools)
    closer = "<|end|><|start|>assistant"
    assert chat.tokenizer.decode(chat.request.thinking_budget.closer_ids) == closer + opener
    thought = "<|channel|>analysis<|message|>Hm"
    assert not tools or not chat.takes(thought + closer + thought)
