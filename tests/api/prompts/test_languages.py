"""Each family's template is the oracle: what it writes for a turn, the grammar takes and the parser reads back."""

import json
import random
from os.path import commonprefix

import pytest

from tests.support.random_schemas import PLAIN, TRICKY, random_object
from tests.support.templates import NAMES, call, model_with, tool
from tests.support.turns import ASK, Chat, calls_in, joined, new_constrainer

SHOW_NO_CALLS = (
    *("cohere", "deepseek_r1", "deepseekv3_v3", "gemma3", "idefics", "lfm2_v3", "llama3_1_v2", "llava", "mistral_v"),
    *("olmo3_think", "phi", "qwen2_5_vl", "qwen2_base", "smol"),
)
SPEAKERS = [
    name
    for name in NAMES
    if not name.startswith(SHOW_NO_CALLS) and name not in ("gemma", "lfm2", "llama3", "mistral", "qwen2")
]
# One for each shape and set of markers.
FAMILIES = [
    *("qwen3", "qwen3_coder", "qwen3_coder_v2", "qwen3_6", "nemotron_3_nano", "gptoss", "gemma4_v10", "glm4moe"),
    *("glm5", "deepseekv3_v2", "deepseekv3_v5", "deepseekv4_1_flash", "llama3_1", "mistral_large_4", "lfm2_2_5_v4"),
    *("olmo3_instruct", "muse_spark", "inkling", "laguna", "kimi", "minimax", "mistral_nemo", "magistral", "made_up"),
    "counting",
]
TAKE_TEXT_ARGUMENTS = "deepseekv3"
ESCAPE_NOTHING = "lfm2_2_5", "lfm2_2_5_vl_v2"  # so their own strings can be read in two ways
THINKING_ON = {"enable_thinking": True, "thinking": True}
THOUGHT = "Hm, a < b.\n\nSo"


@pytest.fixture(scope="module")
def constrainer():
    return new_constrainer()


def as_transformers_takes(name, message):
    message = json.loads(json.dumps(message))
    for called in message.get("tool_calls", []):
        if not name.startswith(TAKE_TEXT_ARGUMENTS):
            called["function"]["arguments"] = json.loads(called["function"]["arguments"])
    if message["content"] is None and name != "inkling":
        message["content"] = ""
    thought = message.get("reasoning_content")
    if thought and name == "magistral":
        message["content"] = [{"type": "thinking", "thinking": thought}, {"type": "text", "text": message["content"]}]
    return message | ({"reasoning": thought} if thought else {})


def rendered(model, name, messages, tools, **options):
    messages = [as_transformers_takes(name, message) for message in messages]
    return model.tokenizer.apply_chat_template(messages, tools=tools, tokenize=False, **THINKING_ON, **options)


def written(model, name, message, tools):
    """Return what the model would write after its prompt to make this message."""
    prompt = rendered(model, name, ASK, tools, add_generation_prompt=True)
    whole = rendered(model, name, [*ASK, message], tools)
    if whole.startswith(prompt):
        return whole.removeprefix(prompt)
    # The prompt opens a thought that the template leaves out of earlier turns.
    turn = whole[len(commonprefix([prompt, whole]).removesuffix("<")) :]  # noqa: RUF071
    return turn if "</think>" in turn else f"</think>{turn}"


def test_only_templates_that_show_no_calls_are_taught(tiny):
    origins = {name: model_with(tiny, name).describe_language()["tool_call_origin"] for name in NAMES}
    assert [name for name, origin in origins.items() if origin == "template"] == SPEAKERS


CASES = [(name, False) for name in SPEAKERS] + [(name, True) for name in FAMILIES]


@pytest.mark.parametrize(("name", "spelt"), CASES)
async def test_random_calls_come_back(tiny, constrainer, name, spelt):
    model = model_with(tiny, name, spelt)
    language = model.describe_language()
    for seed in range(6 if name in FAMILIES else 1):
        chance = random.Random(f"{name} {spelt} {seed}")
        strings = PLAIN if name in ESCAPE_NOTHING else TRICKY
        drawn = {tool_name: random_object(chance, strings) for tool_name in ("edit", "edit_all", "mcp.run-it")}
        tools = [tool(tool_name) for tool_name in drawn]
        for listed, (schema, _) in zip(tools, drawn.values(), strict=True):
            listed["function"]["parameters"] = schema
        names = chance.choices(list(drawn), k=chance.randint(1, 3) if language["parallel_tool_calls"] else 1)
        expected = [(tool_name, drawn[tool_name][1]()) for tool_name in names]
        ids = [f"functions.{n}:{i}" if name == "kimi" else f"abcdefgh{i}" for i, n in enumerate(names)]
        calls = [call(*pair, id_) for pair, id_ in zip(expected, ids, strict=True)]
        message = {"role": "assistant", "content": None, "reasoning_content": THOUGHT, "tool_calls": calls}
        text = written(model, name, message, tools)

        choice = chance.choice(["auto", "required"])
        chat = await Chat.prepare(model, constrainer, tools=tools, tool_choice=choice, chat_template_kwargs=THINKING_ON)
        assert chat.refusal(text, seed) is None
        answer = chat.message(text, seed)
        assert json.dumps(calls_in(answer), sort_keys=True) == json.dumps(expected, sort_keys=True), text
        assert answer.get("reasoning_content") == (THOUGHT if THOUGHT in text else None)
        assert answer["content"] is None
        assert joined(chat.deltas(text, seed + 1)) == joined([{**answer, "tool_calls": []}]) | {
            "tool_calls": answer["tool_calls"]
        }


@pytest.mark.parametrize("name", SPEAKERS)
@pytest.mark.parametrize("with_call", [False, True], ids=["text", "call"])
async def test_our_reply_sent_back_gives_the_prompt_of_transformers(tiny, constrainer, name, with_call):
    model = model_with(tiny, name)
    tools = [tool("look", city={"type": "string", "description": "Where."})]
    said = {"role": "assistant", "content": "Let me see.", "reasoning_content": THOUGHT}
    if with_call:
        said["tool_calls"] = [call("look", {"city": "Oslo"}, "functions.look:0" if name == "kimi" else "abcdefghi")]
        said["content"] = None if name == "gptoss" else said["content"]  # its template takes only one of the two
    text = written(model, name, said, tools)
    first = await Chat.prepare(model, constrainer, tools=tools, chat_template_kwargs=THINKING_ON)
    assert first.refusal(text) is None
    reply = first.message(text)
    content = reply["content"].removesuffix("\n") if name.startswith("laguna") else reply["content"]  # as it writes
    assert content == (said["content"] if "Let me see." in text else None)
    assert reply.get("reasoning_content") == (THOUGHT if THOUGHT in text else None)

    after = {"role": "user", "content": "And?"}
    if with_call:
        after = {"role": "tool", "content": "Rain", "tool_call_id": reply["tool_calls"][0]["id"]}
    messages = [*ASK, reply, after]
    second = await Chat.prepare(model, constrainer, messages, tools=tools, chat_template_kwargs=THINKING_ON)
    for chat, history in (first, ASK), (second, messages):
        expected = rendered(model, name, history, tools, add_generation_prompt=True)
        if name.startswith(TAKE_TEXT_ARGUMENTS):  # they list no tools, so the first message has our guide
            assert chat.prompt.partition("Go on.")[2] == expected.partition("Go on.")[2]
        else:
            assert chat.request.prompt == model.tokenizer.encode(expected, add_special_tokens=False)
