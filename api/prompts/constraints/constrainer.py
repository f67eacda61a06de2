"""Gives an encoded input its grammar, and has that checked."""

from collections.abc import Mapping
from dataclasses import replace
from difflib import SequenceMatcher
from functools import lru_cache, partial, reduce

from msgspec import structs

from api.errors import invalid
from api.prompts.constraints.lark import Lark
from api.prompts.constraints.tools import OffLoop, ToolRules, ToolRulesCache, ToolSet
from api.prompts.constraints.turn import TurnGrammar
from api.prompts.conversation import Conversation, ToolMode
from api.prompts.grammar_checker import GrammarChecker
from api.prompts.grammars import GrammarFormat, JsonFormat, OutputFormat, as_grammar, check_size
from api.prompts.inputs import EncodedInput, ModelInput
from api.prompts.served_model import ServedModel
from api.syntax.calls import ANY_SLOT, CallSyntax
from api.syntax.turn import TurnSyntax

MAX_TOOLS_GRAMMAR_BYTES = 2 << 20


class Constrainer:
    def __init__(self, off_loop: OffLoop) -> None:
        self._off_loop = off_loop
        self._checker = GrammarChecker()
        self._tools = ToolRulesCache(self._checker, off_loop)

    async def constrain(self, encoded: EncodedInput, model_input: ModelInput, model: ServedModel) -> EncodedInput:
        """Add the grammar that all of an input's sequences share."""
        output_format = model_input.output_format
        field = output_format.field if output_format else "tools"
        if model.settings.disable_grammar_support:
            raise invalid(f"`{field}` needs a grammar, and the server was started with --disable-grammar-support")
        format_rule, prefix = await self._format_rule(output_format, encoded.answer_so_far)

        turn = encoded.turn
        if prefix:  # the answer has begun, so it is no call
            turn = structs.replace(turn, calls=None)
        marker_ids = model.encoder.marker_ids(turn.markers())
        written: dict[str, ToolRules] = {}
        if turn.calls and isinstance(model_input, Conversation):
            tools = model_input.callable_tools()
            rules = await self._tools.rules_for(ToolSet(tools, turn.calls, marker_ids))
            written = {tool.name: tool_rules for tool, tool_rules in zip(tools, rules, strict=True)}
            turn = structs.replace(turn, tools={name: tool.types for name, tool in written.items()})

        grammar = await self._off_loop(partial(_write, turn, model_input, written, format_rule, marker_ids))
        is_slow = await self._checker.check(grammar, field)
        stop_until = _signature(turn.calls) if turn.calls else None
        requests = [
            replace(request, grammar=grammar, grammar_prefix=prefix, grammar_is_slow=is_slow, stop_until=stop_until)
            for request in encoded.requests
        ]
        if turn.calls and format_rule:  # a trigger inside the formatted answer is only text
            turn = structs.replace(turn, calls=structs.replace(turn.calls, trigger=""))
        return replace(encoded, requests=requests, turn=turn)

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


@lru_cache(maxsize=32)
def _signature(syntax: CallSyntax) -> str:
    """Find text that every call starts with, or has early on. From there on, no stop string counts."""
    if all(map(syntax.follows_text, syntax.heads)):
        return syntax.trigger
    return max(ANY_SLOT.split(reduce(_longest_common, syntax.heads))[::2], key=len)


def _longest_common(first: str, second: str) -> str:
    start, _, length = SequenceMatcher(None, first, second, autojunk=False).find_longest_match()
    return first[start : start + length]
