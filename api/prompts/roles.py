"""Puts messages in the nearest roles and order that a template takes. What it takes already is left as it is."""

from itertools import takewhile

from api.errors import invalid
from api.http.json import Json
from api.prompts.learning.probes import CALL, Probes

SYNONYMS = {
    "system": "system",
    "developer": "system",
    "user": "user",
    "human": "user",
    "assistant": "assistant",
    "model": "assistant",
    "tool": "tool",
    "function": "tool",
    "ipython": "tool",
}
INSTRUCTIONS = "system", "developer"
# For a template that insists on turns about, where the other side has said nothing.
USER_S_FILLER = {"role": "user", "content": "Hello."}
ASSISTANT_S_FILLER = {"role": "assistant", "content": "OK."}


def nearest_role(role: str, number: int, probes: Probes) -> str:
    """Return the role under which the template shows a message. `number` is the message's, for an error."""
    spelling = role.strip().lower()
    if spelling == "developer" and probes.names(spelling) and probes.takes(spelling, "user"):
        return spelling
    if spelling in SYNONYMS:
        return SYNONYMS[spelling]
    if not probes.takes_other_role(role):
        raise invalid(f"`messages.{number}.role` is {role[:64]!r}, for which the chat template has no place")
    return role


def fit_order(messages: list[Json], probes: Probes) -> list[Json]:
    """Merge, recast or part the messages that the template would refuse or drop where they stand."""
    opening = list(takewhile(lambda message: message["role"] in INSTRUCTIONS, messages))
    fitted: list[Json] = []
    for message in _fit_opening(opening, probes):
        _append(fitted, message, probes)
    for message in messages[len(opening) :]:
        if message["role"] in INSTRUCTIONS:
            message = _fit_late_instruction(message, fitted[-1]["role"], probes)
        _append(fitted, message, probes)
    if opening and _drops_opening(fitted, probes):
        return _with_opening_in_last_question(fitted)
    return fitted


def _drops_opening(messages: list[Json], probes: Probes) -> bool:
    """Say whether the template shows the instructions only if a user speaks last, as Mistral Nemo's does."""
    first_role = messages[0]["role"]
    ending = {"assistant": ["user", "assistant"], "tool": ["user", CALL, "tool"]}.get(messages[-1]["role"])
    if first_role not in INSTRUCTIONS or not ending:
        return False
    has_question = any(message["role"] == "user" for message in messages)
    return has_question and probes.takes(*ending) and not probes.takes(first_role, *ending)


def _with_opening_in_last_question(messages: list[Json]) -> list[Json]:
    opening, *rest = messages
    place = max(place for place, message in enumerate(rest) if message["role"] == "user")
    rest[place] = _merged(opening, rest[place])
    return rest


def _fit_opening(instructions: list[Json], probes: Probes) -> list[Json]:
    if not instructions:
        return []
    first, *others = instructions
    other_roles = {other["role"] for other in others}
    if all(probes.takes(first["role"], role, role, "user") for role in other_roles):
        fitted = instructions
    else:
        fitted = [first | {"content": "\n\n".join(message["content"] for message in instructions)}]
    if probes.takes(first["role"], "user"):
        return fitted
    return [message | {"role": "user"} for message in fitted]


def _fit_late_instruction(message: Json, previous_role: str, probes: Probes) -> Json:
    before = {"assistant": ["user", "assistant"], "tool": ["user", CALL, "tool"]}.get(previous_role, ["user"])
    after = [message["role"], "user"]
    if probes.takes(*before, *after) and probes.takes("system", *before, *after):
        return message
    return message | {"role": "user"}


def _append(fitted: list[Json], message: Json, probes: Probes) -> None:
    previous_role = fitted[-1]["role"] if fitted else "system"
    match previous_role, message["role"]:
        case "user", "user" if not probes.takes("user", "user"):
            fitted[-1] = _merged(fitted[-1], message)
        case "assistant", "assistant" if not probes.takes("user", "assistant", "assistant", "user"):
            fitted[-1] = _merged(fitted[-1], message)
        case "tool", "user" if not probes.takes("user", CALL, "tool", "user"):
            fitted += ASSISTANT_S_FILLER, message
        case "system" | "developer", "assistant" if not probes.takes("assistant", "user"):
            fitted += USER_S_FILLER, message
        case _:
            fitted.append(message)


def _merged(earlier: Json, later: Json) -> Json:
    merged = earlier | later
    for key in "content", "reasoning_content":
        if earlier.get(key) and key in later:
            merged[key] = "\n\n".join(filter(None, (earlier[key], later[key])))
    if "tool_calls" in earlier and "tool_calls" in later:
        merged["tool_calls"] = earlier["tool_calls"] + later["tool_calls"]
    return merged
