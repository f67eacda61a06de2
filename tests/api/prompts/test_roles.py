"""Published chat templates, which the trl package ships, show every message in whatever role and order it comes."""

from functools import partial

import pytest

from api.errors import ApiError
from api.prompts import chat
from api.protocols.openai.chat_request import ChatBody
from tests.support.templates import NAMES, TAKE_ONLY_PARTS, model_with

TOOLS = [{"function": {"name": "mill", "description": "Grinds.", "parameters": {"type": "object", "properties": {}}}}]
CALL = {"id": "abcdefghi", "type": "function", "function": {"name": "mill", "arguments": "{}"}}
SYSTEM_LAST = (  # as Mistral Nemo's does
    "{{ tools | tojson }}{% for m in messages if m.role != 'system' %}"
    "{% if m.role == 'user' and loop.last and messages[0].role == 'system' %}{{ messages[0].content }}\n\n{% endif %}"
    "{{ m.content }}{% for call in m.tool_calls %}[TOOL_CALLS]{{ call.function | tojson }}{% endfor %}</s>{% endfor %}"
)
ORDERS = [
    "developer user",
    "System User Assistant User",
    "system developer system user",
    "developer system user",
    "user user",
    "user assistant assistant user",
    "system assistant user",
    "user system",
    "system user assistant system user",
    "developer user assistant developer user",
    "user call tool user",
    "user call function",
    "system user call tool system user",
]


@pytest.fixture(scope="module")
def with_template(tiny):
    return partial(model_with, tiny)


def conversation(order):
    messages = []
    for number, role in enumerate(order.split()):
        if role == "call":
            messages.append({"role": "assistant", "content": "", "tool_calls": [CALL]})
        else:
            messages.append({"role": role, "content": f"text {number}."})
        if role in ("tool", "function"):
            messages[-1]["tool_call_id"] = CALL["id"]
    return messages


def render(model, messages, **fields):
    return chat.render(ChatBody.model_validate({"messages": messages, **fields}).translate_prompt(), model).text


@pytest.mark.parametrize("name", NAMES)
def test_no_message_is_refused_or_dropped(with_template, name):
    model = with_template(name)
    for order in ORDERS:
        messages = conversation(order)
        text = render(model, messages, tools=TOOLS if "call" in order else [])
        assert [message for message in messages if message["content"] not in text] == [], order


@pytest.mark.parametrize("name", [name for name in NAMES if not name.startswith(TAKE_ONLY_PARTS)])
def test_what_a_template_shows_as_it_is_gives_the_prompt_of_transformers(with_template, name):
    model = with_template(name)
    messages = conversation("user assistant user")
    expected = model.tokenizer.apply_chat_template(messages, tokenize=False, add_generation_prompt=True)
    assert render(model, messages) == expected


def test_a_developer_is_one_only_to_a_template_that_knows_the_role(with_template):
    qwen = with_template("qwen3")
    assert render(qwen, conversation("developer user")) == render(qwen, conversation("system user"))
    assert "<|start|>developer<|message|>" in render(with_template("gptoss"), conversation("developer user"))


def test_an_unknown_role_is_shown_or_refused_by_name(with_template):
    assert "<|im_start|>critic\ntext 1." in render(with_template("smollm2"), conversation("user critic"))
    with pytest.raises(ApiError, match=r"`messages\.1\.role` is 'critic'"):
        render(with_template("qwen3"), conversation("user critic"))


@pytest.mark.parametrize(("name", "joined"), [("smollm2", "one \ntwo"), ("qwen3_vl", "one two"), ("gemma3", "onetwo")])
def test_text_parts_are_joined_as_the_template_does_or_else_by_a_newline(with_template, name, joined):
    parts = [{"type": "text", "text": text} for text in ("one ", "two")]
    assert joined in render(with_template(name), [{"role": "user", "content": parts}])


def test_a_template_s_own_refusal_gives_its_words(with_template):
    with pytest.raises(ApiError, match=r"The chat template refused `messages`: No user query"):
        render(with_template("qwen3_6"), conversation("system"))


def test_a_system_message_stays_in_a_tool_loop_though_the_template_shows_it_only_in_a_last_user_message(with_template):
    model = with_template("mistral_nemo")
    model.tokenizer.chat_template = SYSTEM_LAST
    asked = render(model, conversation("system user"), tools=TOOLS)
    assert "text 0.\n\ntext 1." in asked
    assert render(model, conversation("system user call tool"), tools=TOOLS).startswith(asked)
