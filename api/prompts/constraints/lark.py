"""Collects a grammar's rules, and writes fixed text so that a model can give its markers as their tokens."""

import json
import re
from collections.abc import Iterable, Mapping
from itertools import groupby

from llguidance import regex_to_lark

from api.syntax.calls import ANY_SLOT, SLOT_PATTERNS
from common.queue.keys import digest


class Terminal(str):
    """Lark that matches text alone. The lexer never backs up, so terminals in a row must be made one."""

    __slots__ = ()


def regex(pattern: str) -> Terminal:
    return Terminal(f"/{regex_to_lark(pattern, 'dw')}/")


def string(text: str) -> Terminal:
    return Terminal(json.dumps(text, ensure_ascii=False))


def containing(text: str) -> str:
    return f"({ANY_BYTES} {string(text)} {ANY_BYTES})"


ANYTHING = regex("(?s:.*)")
# llguidance sees at once that nothing is outside this. Of ANYTHING, it would try each length that a string may have.
ANY_BYTES = '("" | ~"")'


class Lark:
    def __init__(self, marker_ids: Mapping[str, int]) -> None:
        """`marker_ids` has the tokens to name by id. Only those that the syntax uses are needed."""
        self.rules: dict[str, str] = {}
        self._marker_ids = marker_ids
        longest_first = sorted(marker_ids, key=len, reverse=True)
        self._any_marker = re.compile(f"({'|'.join(map(re.escape, longest_first)) or '(?!)'})")

    def grammar(self, start: str) -> str:
        return "\n".join([f"start: {start}", *(f"{name}: {body}" for name, body in self.rules.items())])

    def rule(self, body: str, *, lazy: bool = False) -> str:
        """Define a rule, and return its name. Equal rules share one."""
        name = f"r{digest(f'{lazy} {body}')[:12]}"
        self.rules[f"{name}[lazy]" if lazy else name] = body
        return name

    def terminal(self, body: str) -> Terminal:
        name = f"T{digest(body)[:12].upper()}"
        self.rules[name] = body
        return Terminal(name)

    def either(self, options: Iterable[str]) -> str:
        distinct = list(dict.fromkeys(options))
        return distinct[0] if len(distinct) == 1 else self.rule(" | ".join(option or '""' for option in distinct))

    def pieces(self, text: str) -> list[str]:
        """Split fixed text into terminals and the tokens of its markers."""
        pieces: list[str] = []
        for part in self._any_marker.split(text):
            if part in self._marker_ids:
                pieces.append(f"<[{self._marker_ids[part]}]>")
            elif part:
                pieces.append(string(part))
        return pieces

    def pattern(self, text: str) -> list[str]:
        """Split a part of a call's syntax, which may have a slot for an id."""
        pieces: list[str] = []
        for part in ANY_SLOT.split(text):
            pieces += [regex(SLOT_PATTERNS[part])] if part in SLOT_PATTERNS else self.pieces(part)
        return pieces

    def sequence(self, *pieces: str) -> str:
        symbols: list[str] = []
        for are_terminals, group in groupby(pieces, key=lambda piece: isinstance(piece, Terminal)):
            run = list(group)
            symbols += [self.terminal(" ".join(run))] if are_terminals and len(run) > 1 else run
        return " ".join(symbols)

    def literal(self, text: str) -> str:
        return self.sequence(*self.pieces(text))

    def until(self, marker: str, text: Terminal = ANYTHING) -> str:
        """Write `text`, and then the marker. As for the parser, the text ends where the marker first appears."""
        pieces = self.pieces(marker)
        is_spelt = all(isinstance(piece, Terminal) for piece in pieces)
        if text != ANYTHING or not is_spelt:
            # Without its last newline too, since that could be the first of the marker that follows.
            text = self.terminal(f"{text} & ~{containing(marker.rstrip() or marker)}")
        if is_spelt:
            return self.rule(f"{text} {string(marker)}", lazy=True)
        return self.sequence(text, *pieces)
