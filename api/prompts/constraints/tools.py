"""Writes and checks the rules for a request's tools. One tool that cannot be enforced does not spoil the others."""

from collections.abc import Awaitable, Callable, Mapping, Sequence
from functools import partial
from typing import Any, NamedTuple

from api.errors import ApiError, invalid
from api.prompts.constraints.arguments import ArgumentRules, CannotEnforce, Enforcement
from api.prompts.constraints.lark import Lark
from api.prompts.conversation import ToolSpec
from api.prompts.grammar_checker import GrammarChecker
from api.prompts.grammars import as_grammar, json_rule
from api.prompts.json_schemas import TooComplex
from api.syntax.calls import CallSyntax
from api.syntax.turn import ParameterTypes

MAX_TOOL_BYTES = 1 << 20  # of one tool's rules

OffLoop = Callable[[Callable[[], Any]], Awaitable[Any]]


class ToolRules(NamedTuple):
    rules: dict[str, str]
    arguments: str  # the rule to start from
    types: ParameterTypes


class ToolSet(NamedTuple):
    tools: Sequence[ToolSpec]
    syntax: CallSyntax
    marker_ids: Mapping[str, int]

    def write(self, number: int, enforcement: Enforcement) -> ToolRules:
        """Write one tool's rules. One that is not strict gets looser ones if it must."""
        tool = self.tools[number]
        try:
            return self._write(number, tool.parameters, enforcement)
        except (CannotEnforce, TooComplex, ApiError) as error:
            if tool.strict:
                raise _refusal(tool, error) from error
        if enforcement is Enforcement.SHAPE:
            return self._write(number, {}, enforcement)
        return self.write(number, Enforcement.SHAPE)

    def write_all(self) -> list[ToolRules]:
        enforcements = [Enforcement.STRICT if tool.strict else Enforcement.LENIENT for tool in self.tools]
        return [self.write(number, enforcement) for number, enforcement in enumerate(enforcements)]

    def grammar_of(self, written: Sequence[ToolRules]) -> str:
        """Join some tools' rules into a grammar that serves only to check them."""
        lark = Lark(self.marker_ids)
        for tool in written:
            lark.rules |= tool.rules
        return as_grammar(lark.grammar(" | ".join(tool.arguments for tool in written)))

    def _write(self, number: int, parameters: dict[str, Any], enforcement: Enforcement) -> ToolRules:
        lark = Lark(self.marker_ids)
        writer = ArgumentRules(lark, self.syntax, parameters | {"type": "object"}, enforcement, f"tool_{number}")
        arguments = lark.rule(writer.write())
        if sum(len(name) + len(body) for name, body in lark.rules.items()) > MAX_TOOL_BYTES:
            raise TooComplex
        hides_types = self.syntax.pairs is not None and self.syntax.pairs.hides_types
        return ToolRules(lark.rules, arguments, writer.parameter_types() if hides_types else {})


class ToolRulesWriter:
    def __init__(self, checker: GrammarChecker, off_loop: OffLoop) -> None:
        self._checker = checker
        self._off_loop = off_loop

    async def write_and_check(self, tool_set: ToolSet) -> list[ToolRules]:
        for tool in tool_set.tools:
            if tool.strict:
                await self._check_strict(tool)
        written: list[ToolRules] = await self._off_loop(tool_set.write_all)
        if await self._compiles(tool_set, written):
            return written
        for number, tool in enumerate(tool_set.tools):
            if await self._compiles(tool_set, [written[number]]):
                continue
            if tool.strict:  # it may only be slow. If not, the error names it
                await self._checker.check(tool_set.grammar_of([written[number]]), f"tools.{tool.name}")
            else:
                written[number] = await self._off_loop(partial(tool_set.write, number, Enforcement.SHAPE))
        return written

    async def _check_strict(self, tool: ToolSpec) -> None:
        """Have llguidance refuse the keywords that nothing here can enforce."""
        rule = await self._off_loop(partial(json_rule, tool.parameters | {"type": "object"}))
        await self._checker.check(as_grammar(f"start: {rule}"), f"tools.{tool.name}")

    async def _compiles(self, tool_set: ToolSet, written: Sequence[ToolRules]) -> bool:
        return await self._checker.compiles_quickly(await self._off_loop(partial(tool_set.grammar_of, written)))


def _refusal(tool: ToolSpec, error: Exception) -> ApiError:
    if isinstance(error, CannotEnforce):
        return invalid(f"`tools.{tool.name}` is strict, but this model's syntax cannot be held to its `{error}`")
    if isinstance(error, TooComplex):
        return invalid(f"`tools.{tool.name}` is strict, but has too many references and alternatives to follow")
    return invalid(f"`tools.{tool.name}` is strict, but {error}")
