"""Rewrites the body of a chat that starts with a system message for the other two protocols."""

from tests.support.turns import calls_in


def as_responses(body):
    items = []
    for message in body["messages"][1:]:
        if thought := message.get("reasoning_content"):
            items.append({"type": "reasoning", "content": [{"type": "reasoning_text", "text": thought}]})
        if message["role"] == "tool":
            items.append(
                {"type": "function_call_output", "call_id": message["tool_call_id"], "output": message["content"]}
            )
        elif message["content"]:
            items.append({"role": message["role"], "content": message["content"]})
        for each in message.get("tool_calls", []):
            items.append({"type": "function_call", "call_id": each["id"], **each["function"]})
    tools = [{"type": "function", **tool["function"]} for tool in body["tools"]]
    return {"instructions": body["messages"][0]["content"], "input": items, "tools": tools}


def as_messages(body):
    messages = []
    for message in body["messages"][1:]:
        blocks = [
            {"type": "thinking", "thinking": thought} for thought in [message.get("reasoning_content")] if thought
        ]
        if message["role"] == "tool":
            blocks.append(
                {"type": "tool_result", "tool_use_id": message["tool_call_id"], "content": message["content"]}
            )
        elif message["content"]:
            blocks.append({"type": "text", "text": message["content"]})
        for each, (name, arguments) in zip(message.get("tool_calls", []), calls_in(message), strict=True):
            blocks.append({"type": "tool_use", "id": each["id"], "name": name, "input": arguments})
        messages.append({"role": "assistant" if message["role"] == "assistant" else "user", "content": blocks})
    functions = [tool["function"] for tool in body["tools"]]
    tools = [
        {"name": each["name"], "description": each["description"], "input_schema": each["parameters"]}
        for each in functions
    ]
    return {"system": body["messages"][0]["content"], "messages": messages, "tools": tools, "max_tokens": 100_000}
