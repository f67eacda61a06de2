"""Puts a conversation's earlier calls and thinking in the form that the template reads."""

import json
import re
from collections import deque
from collections.abc import Callable
from contextlib import suppress
from typing import Any

from api.http.json import BadJson, Json, parse_json
from api.prompts.learning.language import CallHistory, Language
from api.prompts.learning.thinking import with_thinking
from api.syntax.calls import numbered_id
from common.queue.keys import digest

THINKING = "reasoning_content"  # where a message has its thinking, until `place_thinking` moves it
SHORT_ID = re.compile("[a-zA-Z0-9]{9}")
NUMBERED = re.compile(r"functions\..+:\d+")


def template_arguments(arguments: Any, language: Language) -> Any:
    """Clients send a call's arguments as text. Most templates take an object, and some take nothing else."""
    history = language.call_history
    if history and history.form.arguments_as_text:
        return arguments if isinstance(arguments, str) else json.dumps(arguments, ensure_ascii=False)
    if isinstance(arguments, str):
        with suppress(BadJson):  # as when a token limit has cut the call short
            arguments = parse_json((arguments or "{}").encode())
    return arguments if isinstance(arguments, dict) else {"arguments": arguments}


def fit_calls(messages: list[Json], language: Language, history: CallHistory) -> list[Json]:
    """Rewrite the calls that the template would refuse or drop."""
    if language.calls.has_numbered_ids:
        messages = _with_ids(messages, _numbered_id)
    elif not history.takes_any_id:
        messages = _with_ids(messages, _short_id)
    if not history.takes_several:
        messages = _one_call_each(messages)
    fitted = []
    for message in messages:
        fitted += _fit_text(message, history) if "tool_calls" in message else [message]
    return fitted


def place_thinking(message: Json, language: Language) -> Json:
    if THINKING not in message or language.thinking_field is None:
        return message
    message = dict(message)
    thought = message.pop(THINKING)
    return with_thinking(message, thought, language.thinking_field)


def _fit_text(message: Json, history: CallHistory) -> list[Json]:
    if not message["content"]:
        return [history.form.with_content(message, "")]
    if history.needs_no_text:
        text_only = {key: value for key, value in message.items() if key != "tool_calls"}
        calls_only = history.form.with_content({"role": "assistant", "tool_calls": message["tool_calls"]}, "")
        return [text_only, calls_only]
    if THINKING in message and not history.takes_text_and_thinking:
        return [message | {"content": "", THINKING: f"{message[THINKING]}\n\n{message['content']}"}]
    return [message]


def _one_call_each(messages: list[Json]) -> list[Json]:
    """Give each call a message of its own, followed by its result."""
    split = []
    left = deque(messages)
    while left:
        message = left.popleft()
        calls = message.get("tool_calls", [])
        if len(calls) <= 1:
            split.append(message)
            continue
        results = []
        while left and left[0]["role"] == "tool":
            results.append(left.popleft())
        places = {call["id"]: place for place, call in enumerate(calls)}
        if len(places) == len(calls):
            results.sort(key=lambda result: places.get(result.get("tool_call_id"), len(calls)))
        for place, call in enumerate(calls):
            split.append(message | {"tool_calls": [call]})
            split += results[place : place + 1]
            message = {"role": "assistant", "content": ""}
        split += results[len(calls) :]
    return split


def _with_ids(messages: list[Json], new_id: Callable[[Json, int], str]) -> list[Json]:
    """Give each call the id that `new_id` makes of it and its number, and each result that of its call."""
    renamed = []
    new_ids: dict[str | None, str] = {}
    num_calls = 0
    for message in messages:
        if "tool_calls" in message:
            calls = []
            for call in message["tool_calls"]:
                new_ids[call["id"]] = new_id(call, num_calls)
                calls.append(call | {"id": new_ids[call["id"]]})
                num_calls += 1
            message = message | {"tool_calls": calls}
        elif message["role"] == "tool" and message.get("tool_call_id") in new_ids:
            message = message | {"tool_call_id": new_ids[message.get("tool_call_id")]}
        renamed.append(message)
    return renamed


def _numbered_id(call: Json, number: int) -> str:
    given = call["id"] or ""
    return given if NUMBERED.fullmatch(given) else numbered_id(call["function"]["name"], number)


def _short_id(call: Json, number: int) -> str:
    given = call["id"] or ""
    return given if SHORT_ID.fullmatch(given) else digest(f"{number} {given}")[:9]
