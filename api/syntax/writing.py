"""Writes calls as a model would, for a template that cannot."""

import json
from collections.abc import Sequence
from typing import Any

from api.http.json import Json
from api.syntax.calls import ANY_SLOT, ID, INDEX, JSON, NAME, PYTHON, CallSyntax, PairSyntax


def write_calls(calls: Sequence[Json], syntax: CallSyntax) -> str:
    """Write one turn's calls, which are in the form that templates take."""
    head, end = syntax.heads[0], syntax.ends[0]
    next_head = syntax.next_heads[0] if syntax.next_heads else f"{end}\n{head}"
    texts = []
    for index, call in enumerate(calls):
        function = call["function"]
        slots = {NAME: function["name"], ID: call.get("id") or "", INDEX: str(index)}
        texts.append(_fill(next_head if index else head, slots))
        texts.append(_write_arguments(function["arguments"], syntax))
    return "".join(texts) + _fill(end, slots)


def write_value(value: Any, quote: str) -> str:
    if quote in (JSON, PYTHON):
        return json.dumps(value, ensure_ascii=False)
    match value:
        case str():
            return quote + value + quote
        case list():
            return "[" + ",".join(write_value(item, quote) for item in value) + "]"
        case dict():
            return "{" + ",".join(f"{key}:{write_value(item, quote)}" for key, item in value.items()) + "}"
    return json.dumps(value)


def _fill(text: str, slots: dict[str, str]) -> str:
    return ANY_SLOT.sub(lambda slot: slots[slot[0]], text)


def _write_arguments(arguments: Any, syntax: CallSyntax) -> str:
    if not syntax.pairs:
        return write_value(arguments, syntax.quote)
    pairs = [_write_pair(key, value, syntax.pairs, syntax.quote) for key, value in arguments.items()]
    return syntax.pairs.separator.join(pairs)


def _write_pair(key: str, value: Any, pairs: PairSyntax, quote: str) -> str:
    if isinstance(value, str) and pairs.before_text is not None:
        return pairs.before_key + key + pairs.before_text + value + pairs.after_text
    return pairs.before_key + key + pairs.before_value + write_value(value, quote) + pairs.after_value
