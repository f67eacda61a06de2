"""Reads one value as it arrives, and gives it as JSON."""

import json
import re
from contextlib import suppress

from api.http.json import BadJson, parse_json
from api.outputs.buffer import Buffer
from api.syntax.calls import JSON, PYTHON

WORDS = {"True": "true", "False": "false", "None": "null"}
WORD = re.compile(r"[\w.+-]+")
ESCAPE = re.compile(r"\\(?:x([0-9a-fA-F]{2})|U(000[0-9a-fA-F]{5}|0010[0-9a-fA-F]{4})|([^xU]))")
JSON_ESCAPES = '"\\/bfnrtu'
PIECE_CHARACTERS = 1024  # a buffer copies its text whenever some is taken, so it is given little at a time
UNESCAPED_RUNS = {JSON: re.compile(r'[^"\\]+'), PYTHON: re.compile(r"[^'\\]+")}


def in_json_string(text: str) -> str:
    """Escape a piece of a JSON string."""
    return json.dumps(text, ensure_ascii=False)[1:-1]


class JsonObjectReader:
    """Passes an object on as it is, up to its closing brace."""

    def __init__(self, buffer: Buffer) -> None:
        self.is_done = False
        self._buffer = buffer
        self._depth = 0
        self._in_string = False
        self._escaped = False

    def read(self) -> str:
        for index, letter in enumerate(self._buffer.text):
            self._scan(letter)
            if self._depth == 0:
                self.is_done = True
                return self._buffer.take(index + 1)
        return self._buffer.take(len(self._buffer.text))

    def _scan(self, letter: str) -> None:
        if self._escaped:
            self._escaped = False
        elif letter == '"':
            self._in_string = not self._in_string
        elif self._in_string:
            self._escaped = letter == "\\"
        elif letter == "{":
            self._depth += 1
        elif letter == "}":
            self._depth -= 1


class ValueReader:
    """Rewrites a value that is in JSON, in Python's notation, or in one whose quote is a marker."""

    def __init__(self, buffer: Buffer, quote: str) -> None:
        self.is_done = False
        self._buffer = buffer
        self._has_bare_keys = quote not in (JSON, PYTHON)
        self._quotes = (quote,) if self._has_bare_keys else (JSON, PYTHON)
        # A bare key may have a colon of its own, so it ends at the one that a value follows.
        self._bare_key = re.compile(rf"(.+?):(?={re.escape(quote)}|[-\d\[{{]|(?:true|false|null|None)[,}}])", re.DOTALL)
        self._open_brackets: list[str] = []
        self._open_quote: str | None = None
        self._is_at_bare_key = False

    def read(self) -> str:
        pieces = []
        while self._buffer.text and not self.is_done:
            piece = self._in_string(self._open_quote) if self._open_quote else self._outside_strings()
            if not piece:
                break
            pieces.append(piece)
        return "".join(pieces)

    def _outside_strings(self) -> str:
        """Take the next symbol, or nothing if it is not whole yet."""
        buffer = self._buffer
        if self._is_at_bare_key and not buffer.text.startswith("}"):
            return self._key()
        for quote in self._quotes:
            if buffer.skip(quote):
                self._open_quote = quote
                return '"'
        if buffer.may_become(self._quotes):
            return ""
        if word := WORD.match(buffer.text):
            return self._word(word[0])
        return self._punctuation(buffer.take(1))

    def _key(self) -> str:
        match = self._bare_key.match(self._buffer.text)
        if not match:
            return ""
        self._buffer.take(match.end())
        self._is_at_bare_key = False
        return f'"{in_json_string(match[1])}":'

    def _word(self, word: str) -> str:
        may_go_on = word == self._buffer.text and not self._buffer.has_ended
        if may_go_on:
            return ""
        self._buffer.take(len(word))
        self._end_value()
        return WORDS.get(word, word)

    def _punctuation(self, letter: str) -> str:
        if letter in "[{":
            self._open_brackets.append(letter)
        elif letter in "]}":
            del self._open_brackets[-1:]
            self._end_value()
        is_in_object = self._open_brackets[-1:] == ["{"]
        self._is_at_bare_key = self._has_bare_keys and is_in_object and letter in "{,"
        return letter

    def _in_string(self, quote: str) -> str:
        buffer = self._buffer
        if buffer.skip(quote):
            self._open_quote = None
            self._end_value()
            return '"'
        if self._has_bare_keys:
            text, _ = buffer.take_until([quote])
            return in_json_string(text)
        if run := UNESCAPED_RUNS[quote].match(buffer.text):
            return in_json_string(buffer.take(run.end()))
        if escape := ESCAPE.match(buffer.text):
            buffer.take(escape.end())
            return _as_json_escape(escape)
        return ""

    def _end_value(self) -> None:
        self.is_done = not self._open_brackets


def _as_json_escape(escape: re.Match[str]) -> str:
    if code := escape[1] or escape[2]:
        return json.dumps(chr(int(code, 16)))[1:-1]
    if escape[3] in JSON_ESCAPES:
        return escape[0]
    if escape[3] == PYTHON:
        return PYTHON
    return in_json_string(escape[0])  # as in Python, it is no escape


def typed_json(text: str, types: tuple[str, ...]) -> str:
    """Write a text as the value that it spells, if that has one of these JSON types, and else as a string."""
    buffer = Buffer()
    reader = ValueReader(buffer, PYTHON)
    pieces = []
    for start in range(0, len(text), PIECE_CHARACTERS):
        buffer.text += text[start : start + PIECE_CHARACTERS]
        buffer.has_ended = start + PIECE_CHARACTERS >= len(text)
        pieces.append(reader.read())
    rewritten = "".join(pieces)
    if not buffer.text:
        with suppress(BadJson):
            if _is_one_of(parse_json(rewritten.encode()), types):
                return rewritten
    return f'"{in_json_string(text)}"'


def _is_one_of(value: object, types: tuple[str, ...]) -> bool:
    """Say whether a value that is no string has one of these types."""
    names = {bool: ["boolean"], int: ["integer", "number"], float: ["number"], list: ["array"], dict: ["object"]}
    fitting = ["null"] if value is None else names.get(type(value), [])
    return any(name in types for name in fitting)


def may_start(text: str, types: tuple[str, ...]) -> bool:
    """Say whether a text could be the start of a value that is no string, and has one of these types."""
    if text.startswith("["):
        return "array" in types
    if text.startswith("{"):
        return "object" in types
    is_number = re.fullmatch(r"[-+.\deE]*", text) is not None
    return is_number or any(word.startswith(text) for word in (*WORDS, *WORDS.values()))
