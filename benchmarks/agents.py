"""Measures the API's own time for an agent's requests: from a body's bytes to a job that is ready for the queue.

python -m benchmarks.agents
"""

import asyncio
import gc
import json
import statistics
import time
from dataclasses import replace

from api.http.json import parse_json
from api.prompts import inputs
from api.prompts.served_model import ServedModel
from api.protocols.anthropic.request import MessagesBody
from api.protocols.openai.chat_request import ChatBody
from api.protocols.openai.responses.request import ResponsesBody
from common.checkpoints.checkpoint import Checkpoint
from common.checkpoints.context_length import ContextLength
from common.queue.messages import encode
from common.queue.requests import encode_requests
from common.settings import ApiSettings
from tests.support.checkpoints import SMOLLM
from tests.support.hostile import agent_chat
from tests.support.templates import NAMES, markers_of, source_of
from tests.support.translations import as_messages, as_responses
from tests.support.turns import ASK, new_constrainer

FAMILIES = "qwen3", "qwen3_coder", "glm5", "mistral_large_4", "gptoss", "gemma4_v10"
NUM_RUNS = 15
CHAT = ChatBody, dict
PROTOCOLS = CHAT, (ResponsesBody, as_responses), (MessagesBody, as_messages)
SYSTEM = {"role": "system", "content": "Help."}


def model_for(name):
    """Return SmolLM2's side of the API, with a family's template and markers, and a context that holds any chat."""
    model = ServedModel.load(Checkpoint.find(SMOLLM), ApiSettings())
    model.tokenizer.add_tokens(markers_of(name), special_tokens=True)
    model.tokenizer.chat_template = source_of(name)
    limits = replace(model.limits, context=ContextLength(10**6, 10**6, 10**6), vocab_size=len(model.tokenizer))
    return replace(model, encoder=type(model.encoder)(model.tokenizer, None), limits=limits)


async def preparing_ms(model, constrainer, body, protocol=CHAT):
    body_type, translated = protocol
    data = json.dumps(translated(body)).encode()
    began_at = time.perf_counter()
    request = body_type.model_validate(parse_json(data))
    conversation = request.translate(model)
    encoded = inputs.encode(conversation, model, {})
    if encoded.needs_grammar:
        encoded = await constrainer.constrain(encoded, conversation, model)
    encode_requests(encoded.requests)
    encode(request.reply_format(model, encoded))
    return (time.perf_counter() - began_at) * 1000


async def measure(name, constrainer):
    model = model_for(name)
    gc.freeze()  # as the API does once it has started
    agent = agent_chat()

    async def median_ms(messages, tools, protocol=CHAT):
        """Each run ends with a message that no earlier one had."""
        bodies = [
            {"messages": [SYSTEM, *messages, {"role": "user", "content": f"{run}"}], "tools": tools} for run in runs
        ]
        return statistics.median([await preparing_ms(model, constrainer, body, protocol) for body in bodies])

    runs = range(NUM_RUNS)
    first = await preparing_ms(model, constrainer, agent)
    turns = [await median_ms(agent["messages"], agent["tools"], protocol) for protocol in PROTOCOLS]
    short = [*ASK, {"role": "assistant", "content": "Yes."}]
    plain = await median_ms(short, [])
    added = [await median_ms(short, agent["tools"][:count]) - plain for count in (20, 60)]
    print(f"{name:16} {added[0]:8.1f} {added[1]:8.1f} {first:10.0f}", *(f"{turn:9.0f}" for turn in turns))


def learning_ms():
    model = model_for("qwen3")
    gc.freeze()
    times = {}
    for name in NAMES:
        model.tokenizer.chat_template = source_of(name)
        began_at = time.perf_counter()
        model.describe_language()
        times[name] = (time.perf_counter() - began_at) * 1000
    slowest = max(times, key=times.get)
    median = statistics.median(times.values())
    print(f"Learning {len(times)} templates: median {median:.0f} ms, most {times[slowest]:.0f} ms ({slowest})")


async def main():
    learning_ms()
    print("ms               20 tools 60 tools first turn      chat responses  messages")
    constrainer = new_constrainer()
    for name in FAMILIES:
        await measure(name, constrainer)


if __name__ == "__main__":
    asyncio.run(main())
