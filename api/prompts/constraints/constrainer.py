"""Gives an encoded input its grammar, and has that checked."""

from collections import OrderedDict
from collections.abc import Mapping
from dataclasses import replace
from difflib import SequenceMatcher
from functools import partial, reduce
from hashlib import blake2b
from typing import Any, NamedTuple

from msgspec import structs

from api.errors import invalid
from api.http.json import to_json
from api.prompts.constraints.lark import Lark
from api.prompts.constraints.tools import OffLoop, ToolRules, ToolRulesWriter, ToolSet
from api.prompts.constraints.turn import TurnGrammar
from api.prompts.conversation import Conversation, ToolMode
from api.prompts.grammar_checker import GrammarChecker
from api.prompts.grammars import GrammarFormat, JsonFormat, OutputFormat, as_grammar, check_size
from api.prompts.inputs import EncodedInput, ModelInput
from api.prompts.served_model import ServedModel
from api.syntax.calls import ANY_SLOT, CallSyntax
from api.syntax.turn import ParameterTypes, TurnSyntax

MAX_TOOLS_GRAMMAR_BYTES = 2 << 20
MAX_TOOL_GRAMMARS = 64  # that are remembered, since an agent sends the same tools with every turn


class Constraint(NamedTuple):
    request_fields: dict[str, Any]  # of `GenerationRequest`
    calls: CallSyntax | None  # these two are of `TurnSyntax`
    tools: dict[str, ParameterTypes]


class Constrainer:
    def __init__(self, off_loop: OffLoop) -> None:
        self._off_loop = off_loop
        self._checker = GrammarChecker()
        self._tools = ToolRulesWriter(self._checker, off_loop)
        self._recent: OrderedDict[bytes, Constraint] = OrderedDict()  # the least recently used first

    async def constrain(self, encoded: EncodedInput, model_input: ModelInput, model: ServedModel) -> EncodedInput:
        """Add the grammar that all of an input's sequences share."""
        if model.settings.disable_grammar_support:
            message = "needs a grammar, and the server was started with --disable-grammar-support"
            raise invalid(f"`{_field(model_input)}` {message}")
        marker_ids = model.encoder.marker_ids(encoded.turn.markers())
        if encoded.turn.calls and isinstance(model_input, Conversation):
            key = await self._off_loop(partial(_key, encoded, model_input, marker_ids))
            constraint = self._recent.get(key) or await self._constraint(encoded, model_input, marker_ids)
            self._remember(key, constraint)
        else:
            constraint = await self._constraint(encoded, model_input, marker_ids)
        return replace(
            encoded,
            requests=[replace(request, **constraint.request_fields) for request in encoded.requests],
            turn=structs.replace(encoded.turn, calls=constraint.calls, tools=constraint.tools),
        )

    def _remember(self, key: bytes, constraint: Constraint) -> None:
        self._recent[key] = constraint
        self._recent.move_to_end(key)
        if len(self._recent) > MAX_TOOL_GRAMMARS:
            self._recent.popitem(last=False)

    async def _constraint(
        self, encoded: EncodedInput, model_input: ModelInput, marker_ids: Mapping[str, int]
    ) -> Constraint:
        format_rule, prefix = await self._format_rule(model_input.output_format, encoded.answer_so_far)
        calls = None if prefix else encoded.turn.calls  # an answer that has begun is no call
        written: dict[str, ToolRules] = {}
        if calls and isinstance(model_input, Conversation):
            tools = model_input.callable_tools()
            rules = await self._tools.write_and_check(ToolSet(tools, calls, marker_ids))
            written = {tool.name: tool_rules for tool, tool_rules in zip(tools, rules, strict=True)}
        turn = structs.replace(encoded.turn, calls=calls, tools={name: tool.types for name, tool in written.items()})

        grammar = await self._off_loop(partial(_write, turn, model_input, written, format_rule, marker_ids))
        request_fields = {
            "grammar": grammar,
            "grammar_prefix": prefix,
            "grammar_is_slow": await self._checker.check(grammar, _field(model_input)),
            "stop_until": _signature(calls) if calls else None,
        }
        if calls and format_rule:  # a trigger inside the formatted answer is only text
            calls = structs.replace(calls, trigger="")
        return Constraint(request_fields, calls, turn.tools)

    async def _format_rule(self, output_format: OutputFormat | None, answer_so_far: str) -> tuple[str | None, str]:
        """Write a format's rule, and return with it the text from which it goes on.

        A continued message that is not the start of the format, such as "Answer: ", only leads up to it.
        """
        if output_format is None:
            return None, ""
        if isinstance(output_format, GrammarFormat):
            output_format = await self._checker.to_lark(output_format)
        rule = await self._off_loop(output_format.rule)
        check_size(rule, output_format.field)
        prefix = answer_so_far
        going_on = rule
        if isinstance(output_format, JsonFormat):
            prefix = output_format.begun_in(answer_so_far)
            going_on = await self._off_loop(partial(output_format.rule_after, prefix)) if prefix else rule
        if not prefix:
            return rule, ""
        if await self._checker.may_start(as_grammar(f"start: {going_on}"), prefix, output_format.field):
            return going_on, prefix
        if isinstance(output_format, JsonFormat):
            raise invalid(f"the JSON that the last of `messages` begins does not fit `{output_format.field}`")
        return rule, ""


def _field(model_input: ModelInput) -> str:
    return model_input.output_format.field if model_input.output_format else "tools"


def _key(encoded: EncodedInput, conversation: Conversation, marker_ids: Mapping[str, int]) -> bytes:
    """Hash all that a grammar with tools follows from."""
    tools = [(tool.name, tool.parameters, tool.strict) for tool in conversation.tools]
    turn = structs.replace(encoded.turn, num_earlier_calls=0)
    answer = conversation.output_format, encoded.answer_so_far if conversation.output_format else ""
    return blake2b(to_json([tools, conversation.tool_choice, answer, turn, marker_ids])).digest()


def _write(
    turn: TurnSyntax,
    model_input: ModelInput,
    tools: Mapping[str, ToolRules],
    format_rule: str | None,
    marker_ids: Mapping[str, int],
) -> str:
    lark = Lark(marker_ids)
    if not (tools and isinstance(model_input, Conversation)):
        return as_grammar(TurnGrammar(lark, turn).write({}, format_rule))
    for tool in tools.values():
        lark.rules |= tool.rules
    choice = model_input.tool_choice
    arguments = {name: tool.arguments for name, tool in tools.items()}
    required = choice.mode is ToolMode.REQUIRED
    text = TurnGrammar(lark, turn).write(arguments, format_rule, required=required, parallel=choice.parallel)
    if len(text) > MAX_TOOLS_GRAMMAR_BYTES:
        raise invalid(f"`tools` need a grammar of more than {MAX_TOOLS_GRAMMAR_BYTES} bytes")
    return as_grammar(text)


def _signature(syntax: CallSyntax) -> str:
    """Find text that every call starts with, or has early on. From there on, no stop string counts."""
    if all(map(syntax.follows_text, syntax.heads)):
        return syntax.trigger
    return max(ANY_SLOT.split(reduce(_longest_common, syntax.heads))[::2], key=len)


def _longest_common(first: str, second: str) -> str:
    start, _, length = SequenceMatcher(None, first, second, autojunk=False).find_longest_match()
    return first[start : start + length]
