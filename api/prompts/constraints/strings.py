"""Writes a string's schema as a terminal, for notations other than JSON, whose strings llguidance does itself."""

import re
from itertools import accumulate

from api.http.json import Json
from api.prompts.constraints.lark import ANYTHING, Lark, Terminal, regex, string
from api.prompts.json_schemas import count_of

MAX_MIN_LENGTH = 1000  # a worker's lexer gives up on a string that must be much longer
DATE = r"\d{4}-((0[1-9]|1[0-2])-(0[1-9]|[12]\d)|(0[13-9]|1[0-2])-30|(0[13578]|1[02])-31)"
TIME = r"([01]\d|2[0-3]):[0-5]\d:[0-5]\d(\.\d{1,9})?(Z|[+-]([01]\d|2[0-3]):[0-5]\d)"
LABEL = r"[a-zA-Z0-9]([a-zA-Z0-9-]{0,61}[a-zA-Z0-9])?"
BYTE = r"(25[0-5]|2[0-4]\d|1\d\d|[1-9]?\d)"
HEX = "[0-9a-fA-F]"
GROUPS = [f"{HEX}{{1,4}}(:{HEX}{{1,4}}){{0,{count - 1}}}" if count else "" for count in range(8)]  # at most `count`
FORMATS = {
    "date": DATE,
    "time": TIME,
    "date-time": f"{DATE}T{TIME}",
    "duration": r"P(\d+W|(\d+[YMD]){1,3}(T(\d+[HMS]){1,3})?|T(\d+[HMS]){1,3})",
    "email": rf"[\w+-]+(\.[\w+-]+)*@{LABEL}(\.{LABEL})+",
    "hostname": rf"{LABEL}(\.{LABEL})*",
    "ipv4": rf"{BYTE}(\.{BYTE}){{3}}",
    "ipv6": "|".join([f"{HEX}{{1,4}}(:{HEX}{{1,4}}){{7}}", *(f"({GROUPS[n]})?::({GROUPS[7 - n]})?" for n in range(8))]),
    "uuid": f"{HEX}{{8}}(-{HEX}{{4}}){{3}}-{HEX}{{12}}",
    "uri": r"[a-zA-Z][a-zA-Z0-9+.-]*:[\w.~:/?#\[\]@!$&'()*+,;=%-]*",
}
PYTHON_ESCAPE = rf"\\(x{HEX}{{2}}|u{HEX}{{4}}|U000{HEX}{{5}}|[^xuU])"
PATTERN_SYMBOL = re.compile(r"\\.|\[(?:\\.|[^\]\\])*+\]|\(\?:|.", re.DOTALL)  # such as an escape or a class
GROUP_OPENERS = "(", "(?:"
MAX_GROUP_DEPTH = 8  # at which an anchor is looked for


def raw_text(node: Json, lark: Lark) -> Terminal:
    """Write a string in which nothing is escaped."""
    if "enum" in node:
        return lark.terminal(" | ".join(map(string, node["enum"])))
    conditions = _patterns(node)
    if (count := _length(node)) != "*":
        conditions.append(regex(f"(?s:.{count})"))
    return lark.terminal(" & ".join(conditions)) if conditions else ANYTHING


def python_string(node: Json, lark: Lark) -> Terminal:
    """Write a string in either of Python's quotes."""
    options = []
    for quote in "'\"":
        if patterns := _patterns(node):  # a pattern is about the text, not about its escapes
            body = lark.terminal(" & ".join([*patterns, regex(rf"[^{quote}\\]{_length(node)}")]))
        else:
            body = regex(rf"([^{quote}\\]|{PYTHON_ESCAPE}){_length(node)}")
        options.append(f"{string(quote)} {body} {string(quote)}")
    return lark.terminal(" | ".join(options))


def _patterns(node: Json) -> list[str]:
    patterns: list[str] = []
    if isinstance(node.get("pattern"), str):
        patterns.append(regex(_whole_match(PATTERN_SYMBOL.findall(node["pattern"]))))
    if isinstance(node.get("format"), str) and node["format"] in FORMATS:
        patterns.append(regex(FORMATS[node["format"]]))
    return patterns


def _whole_match(symbols: list[str], depth: int = 0) -> str:
    """Rewrite a schema's pattern, which may match anywhere unless it is anchored, as one that matches a whole text."""
    rewritten = []
    for branch in _branches(symbols):
        if _is_one_group(branch) and depth < MAX_GROUP_DEPTH:
            rewritten.append(_whole_match(branch[1:-1], depth + 1))
            continue
        start = branch[1:] if branch[:1] == ["^"] else ["(?s:.*)", *branch]
        whole = start[:-1] if start[-1:] == ["$"] else [*start, "(?s:.*)"]
        rewritten.append("".join(whole))
    return "|".join(rewritten)


def _branches(symbols: list[str]) -> list[list[str]]:
    """Split a pattern at each `|` that is in no group."""
    branches: list[list[str]] = [[]]
    for symbol, depth in zip(symbols, _depths(symbols), strict=True):
        if symbol == "|" and depth == 0:
            branches.append([])
        else:
            branches[-1].append(symbol)
    return branches


def _is_one_group(symbols: list[str]) -> bool:
    if len(symbols) < 2 or symbols[0] not in GROUP_OPENERS or symbols[1] == "?":  # which starts flags or a name
        return False
    *inside, last = _depths(symbols)
    return last == 0 and 0 not in inside


def _depths(symbols: list[str]) -> list[int]:
    """Count the groups that are open after each symbol."""
    return list(accumulate((symbol in GROUP_OPENERS) - (symbol == ")") for symbol in symbols))


def _length(node: Json) -> str:
    least, most = count_of(node, "minLength") or 0, count_of(node, "maxLength")
    if most is None:
        return f"{{{least},}}" if least else "*"
    return f"{{{least},{most}}}"
