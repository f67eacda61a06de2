"""A server for the scripted agent, and its official clients."""

import anthropic
import openai
from pydantic import TypeAdapter

from tests.support.http import events

CITY = {"type": "object", "properties": {"city": {"type": "string"}}, "required": ["city"]}
RESPONSE_EVENT = TypeAdapter(openai.types.responses.ResponseStreamEvent)
MESSAGE_EVENT = TypeAdapter(anthropic.types.RawMessageStreamEvent)


def openai_client(api, key="none"):
    return openai.OpenAI(base_url=f"{api.url}/v1", api_key=key, max_retries=0, _strict_response_validation=True)


def anthropic_client(api, key="none"):
    return anthropic.Anthropic(base_url=api.url, api_key=key, max_retries=0, _strict_response_validation=True)


def checked_events(response, adapter):
    """Return a stream's events, each of which has the SDK's type, and that as its name too."""
    found = events(response)
    names = [line.removeprefix("event: ") for line in response.text.splitlines() if line.startswith("event: ")]
    assert names == [event["type"] for event in found]
    for event in found:
        adapter.validate_python(event)
    return found
