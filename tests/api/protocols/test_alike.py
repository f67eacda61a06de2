"""Chat, Responses and Messages give the same prompt for a conversation, and the same text and calls for a turn."""

import json
import random

import pytest

from api.http.json import to_json
from api.prompts import inputs
from api.protocols.anthropic.request import MessagesBody
from api.protocols.openai.chat_request import ChatBody
from api.protocols.openai.responses.output import CustomCallOutput
from api.protocols.openai.responses.request import ResponsesBody
from api.protocols.openai.responses.tools import Callee
from tests.api.prompts.test_languages import THINKING_ON, written
from tests.support.random_schemas import TRICKY, random_object
from tests.support.templates import call, model_with
from tests.support.translations import as_messages, as_responses
from tests.support.turns import Chat, calls_in, new_constrainer

TEXTS = ["Go on.", "a < b", "日本語 😀", 'Two\nlines and a "quote"']


def random_turn(chance, drawn, number, max_calls=2):
    names = chance.choices(list(drawn), k=chance.randint(0, max_calls))
    calls = [call(name, drawn[name][1](), f"call{number:04}{place}") for place, name in enumerate(names)]
    content = chance.choice([*TEXTS, ""] if calls else TEXTS)
    return {
        "role": "assistant",
        "content": content,
        "reasoning_content": chance.choice([*TEXTS, ""]),
        "tool_calls": calls,
    }


def random_chat(chance, drawn):
    messages = [{"role": "system", "content": "Help."}, {"role": "user", "content": chance.choice(TEXTS)}]
    for number in range(chance.randint(0, 3)):
        messages.append(random_turn(chance, drawn, number))
        calls = messages[-1]["tool_calls"]
        messages += [{"role": "tool", "content": chance.choice(TEXTS), "tool_call_id": each["id"]} for each in calls]
        if not calls or chance.random() < 0.3:
            messages.append({"role": "user", "content": chance.choice(TEXTS)})
    functions = [{"name": name, "description": "Does.", "parameters": schema} for name, (schema, _) in drawn.items()]
    return {"messages": messages, "tools": [{"type": "function", "function": function} for function in functions]}


def from_chat(reply):
    message = reply["choices"][0]["message"]
    return message.get("reasoning", ""), message["content"] or "", calls_in(message)


def from_responses(reply):
    def text(type_):
        return "".join(item["content"][0]["text"] for item in reply["output"] if item["type"] == type_)

    calls = [(item["name"], json.loads(item["arguments"])) for item in reply["output"] if "call_id" in item]
    return text("reasoning"), text("message"), calls


def from_messages(reply):
    thinking, text = ("".join(block.get(key, "") for block in reply["content"]) for key in ("thinking", "text"))
    return thinking, text, [(block["name"], block["input"]) for block in reply["content"] if "input" in block]


PROTOCOLS = (
    (ChatBody, dict, from_chat),
    (ResponsesBody, as_responses, from_responses),
    (MessagesBody, as_messages, from_messages),
)


@pytest.mark.parametrize("name", ["qwen3", "qwen3_6", "gemma4_v10", "glm5", "muse_spark", "mistral_large_4"])
async def test_three_protocols_one_conversation(tiny, name):
    model = model_with(tiny, name)
    constrainer = new_constrainer()
    for seed in range(10):
        chance = random.Random(f"{name} {seed}")
        drawn = {tool: random_object(chance, TRICKY) for tool in ("read", "write")}
        body = random_chat(chance, drawn)
        turn = random_turn(chance, drawn, 9)
        text = written(model, name, turn, body["tools"])
        seen = []
        for body_type, translated, read in PROTOCOLS:
            request = body_type.model_validate(translated(body) | {"chat_template_kwargs": THINKING_ON})
            conversation = request.translate(model)
            encoded = await constrainer.constrain(inputs.encode(conversation, model, {}), conversation, model)
            chat = Chat(model, encoded, request.reply_format(model, encoded))
            reply = json.loads(to_json(chat.reply_format.result("job", [chat.tokens(text, chance.random())])))
            seen.append((chat.prompt, chat.request.grammar, read(reply)))
        assert seen[1] == seen[0] == seen[2]
        if body["messages"][-1]["role"] == "user":  # as before the turn that was written
            assert seen[0][2][1:] == (turn["content"], calls_in(turn))


@pytest.mark.parametrize("text", ['a "b"\n\\', "é😀\x01", "\ud83d!", "\ud83d"])
def test_a_custom_tool_s_input_is_the_same_wherever_it_is_cut(text):
    arguments = json.dumps({"input": text})
    for cut in range(len(arguments)):
        item = CustomCallOutput("job", 0, Callee("patch", None, is_custom=True))
        deltas = [
            fields["delta"] for piece in (arguments[:cut], arguments[cut:]) for _, fields in item.extend(piece, ())
        ]
        assert "".join(deltas) == item.whole()["input"] == text.replace("\ud83d", "\ufffd")
