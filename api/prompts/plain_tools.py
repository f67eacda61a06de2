"""Writes tools, calls and results into the messages' text, for a template that would not show them."""

import json
from itertools import groupby

from api.http.json import Json
from api.prompts.roles import INSTRUCTIONS
from api.syntax.calls import CallSyntax
from api.syntax.writing import write_calls

TOOL_GUIDE = """You can call these functions:
{tools}

To call one, write:
{example}"""
EXAMPLE = {"id": "abcdefghi", "function": {"name": "the function's name", "arguments": {"an argument": "its value"}}}


def with_tool_guide(first: Json, tools: list[Json], syntax: CallSyntax) -> Json:
    """Add a guide to the first message, since not every template takes a system message."""
    listed = "\n".join(json.dumps(tool["function"], ensure_ascii=False) for tool in tools)
    guide = TOOL_GUIDE.format(tools=listed, example=write_calls([EXAMPLE], syntax))
    if first["role"] in INSTRUCTIONS:
        return first | {"content": f"{first['content']}\n\n{guide}"}
    return first | {"content": f"{guide}\n\n{first['content']}"}


def with_calls_as_text(message: Json, syntax: CallSyntax) -> Json:
    if "tool_calls" not in message:
        return message
    plain = dict(message)
    texts = plain["content"], write_calls(plain.pop("tool_calls"), syntax)
    return plain | {"content": syntax.gap.join(filter(None, texts))}


def with_results_as_text(messages: list[Json]) -> list[Json]:
    """Return messages in which a run of tools' results is one message from the user."""
    plain: list[Json] = []
    for are_results, run in groupby(messages, key=lambda message: message["role"] == "tool"):
        if are_results:
            plain.append({"role": "user", "content": "\n".join(map(_result_text, run))})
        else:
            plain += run
    return plain


def _result_text(message: Json) -> str:
    return f"<tool_response>\n{message['content']}\n</tool_response>"
