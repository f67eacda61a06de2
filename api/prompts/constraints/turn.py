"""One grammar for a whole turn: perhaps thinking, then text, tool calls or a formatted answer."""

import re
from collections.abc import Mapping

from api.prompts.constraints.lark import ANYTHING, Lark, Terminal, containing, regex, string
from api.syntax.calls import NAME, CallSyntax
from api.syntax.turn import Start, TurnSyntax

MAX_PARALLEL_CALLS = 32
NEWLINES = regex(r"\n{0,4}")  # models differ from their templates in these
LEAD_IN = regex(r"[ \n]{0,4}")  # before a turn's first words. SentencePiece's models like to start with a space
WHITESPACE = regex(r"\s*")
JSON_LEXEME = re.compile(r'\{|"[^"]*"|: |, ')


class TurnGrammar:
    def __init__(self, lark: Lark, turn: TurnSyntax) -> None:
        self._lark = lark
        self._turn = turn

    def write(
        self, arguments: Mapping[str, str], format_rule: str | None, *, required: bool = False, parallel: bool = True
    ) -> str:
        """Write the grammar. `arguments` has a rule for each tool that may be called, by the tool's name."""
        turn = self._turn
        if format_rule and not (arguments or turn.thinking or turn.text):
            return f"start: {format_rule}"
        answers = []
        if format_rule and not required:
            answers.append(self._formatted(format_rule))
        if arguments:
            assert turn.calls
            calls = CallRules(self._lark, turn.calls, arguments, parallel=parallel)
            answers += map(self._after_open_text, calls.without_text(beside_json=format_rule is not None))
            if not format_rule and not required:
                answers += self._marked_text(calls) if turn.text else self._plain_text(calls)
        return self._lark.grammar(f"{self._thought()} {self._lark.either(answers)}")

    def _thought(self) -> str:
        lark, thinking = self._lark, self._turn.thinking
        if thinking is None:
            return ""
        rest = f"{lark.until(thinking.closer.strip())} {lark.rule(NEWLINES)}"
        if self._turn.start is Start.IN_THINKING:
            return rest
        return f"({lark.sequence(LEAD_IN, *lark.pieces(thinking.opener.rstrip()))} {rest})?"

    def _after_open_text(self, calls: str) -> str:
        """Close the text of a continued message first, if the model marks its text."""
        turn = self._turn
        if turn.text and turn.start is Start.IN_TEXT:
            return f"{self._lark.literal(turn.text.closer)} {calls}"
        return calls

    def _formatted(self, format_rule: str) -> str:
        answer = self._lark.rule(format_rule)
        if text := self._turn.text:
            return f"{self._text_opener()} {answer} {self._lark.either(['', self._lark.literal(text.end)])}"
        return answer

    def _text_opener(self) -> str:
        assert self._turn.text
        if self._turn.start is Start.IN_TEXT:
            return ""
        return self._lark.either(map(self._lark.literal, self._turn.text.openers))

    def _marked_text(self, calls: "CallRules") -> list[str]:
        lark, text = self._lark, self._turn.text
        assert text
        last_words = lark.terminal(f"{ANYTHING} & ~{containing(text.closer)}")
        endings = [last_words, lark.sequence(last_words, *lark.pieces(text.end))]
        endings += [f"{lark.until(text.closer)} {option}" for option in calls.without_text(beside_json=False)]
        return [f"{self._text_opener()} {lark.either(endings)}"]

    def _plain_text(self, calls: "CallRules") -> list[str]:
        """Write text that may end in calls. It does not start as anything else does, or the lexer would not tell."""
        lark, turn = self._lark, self._turn
        assert turn.calls
        openers = turn.calls.bare_heads(list(turn.tools))
        if turn.thinking and turn.start is Start.NEW:
            openers.append(turn.thinking.opener)
        text = ANYTHING
        if openers:
            any_opener = " | ".join(string(opener.strip()) for opener in openers)
            text = lark.terminal(f"{ANYTHING} & ~({WHITESPACE} ({any_opener}) {ANYTHING})")
        after_trigger = calls.after_trigger()
        if after_trigger is None:
            return [text]
        trigger = turn.calls.trigger
        return [lark.terminal(f"{text} & ~{containing(trigger)}"), f"{lark.until(trigger, text)} {after_trigger}"]


class CallRules:
    def __init__(self, lark: Lark, syntax: CallSyntax, arguments: Mapping[str, str], *, parallel: bool) -> None:
        self._lark = lark
        self._syntax = syntax
        self._arguments = arguments
        self._after_first = lark.either(map(self._ending, syntax.ends))
        if parallel and syntax.next_heads:
            more_calls = f"{self._any_call(syntax.next_heads)}{{0,{MAX_PARALLEL_CALLS - 1}}}"
            self._after_first = f"{more_calls} {self._after_first}"

    def without_text(self, *, beside_json: bool) -> list[str]:
        """List the ways to write calls that no text comes before."""
        lark, syntax = self._lark, self._syntax
        options = []
        if after_trigger := self.after_trigger():
            gap = regex(rf"\n{{0,{len(syntax.gap)}}}")
            options.append(f"{lark.sequence(gap, *lark.pieces(syntax.trigger))} {after_trigger}")
        if bare_heads := tuple(head for head in syntax.heads if not syntax.follows_text(head)):
            options.append(f"{self._any_call(bare_heads, LEAD_IN, beside_json=beside_json)} {self._after_first}")
        return options

    def after_trigger(self) -> str | None:
        syntax = self._syntax
        heads = tuple(head.removeprefix(syntax.trigger) for head in syntax.heads if syntax.follows_text(head))
        return self._lark.rule(f"{self._any_call(heads)} {self._after_first}") if heads else None

    def _any_call(self, heads: tuple[str, ...], *lead_in: Terminal, beside_json: bool = False) -> str:
        calls = []
        for name, arguments in self._arguments.items():
            spellings = [self._head(head.replace(NAME, name), *lead_in, beside_json=beside_json) for head in heads]
            calls.append(f"({' | '.join(spellings)}) {arguments}")
        return self._lark.rule(" | ".join(calls))

    def _head(self, head: str, *lead_in: Terminal, beside_json: bool) -> str:
        lexemes = JSON_LEXEME.findall(head)
        if beside_json and "".join(lexemes) == head:  # a longer lexeme would cut off an answer that starts alike
            return " ".join(map(string, lexemes))
        return self._lark.sequence(*lead_in, *self._lark.pattern(head))

    def _ending(self, end: str) -> str:
        lark, syntax = self._lark, self._syntax
        after: Terminal = NEWLINES
        if syntax.text_may_follow:
            after = lark.terminal(f"{ANYTHING} & ~{containing(syntax.trigger)}")
        return lark.sequence(*lark.pattern(end), after)
