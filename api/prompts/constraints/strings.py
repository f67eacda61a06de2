"""Writes a string's schema as a terminal, for notations other than JSON, whose strings llguidance does itself."""

from api.http.json import Json
from api.prompts.constraints.lark import ANYTHING, Lark, Terminal, regex, string
from api.prompts.json_schemas import count_of

DATE = r"\d{4}-(0[1-9]|1[0-2])-(0[1-9]|[12]\d|3[01])"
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
        patterns.append(regex(_whole_match(node["pattern"])))
    if isinstance(node.get("format"), str) and node["format"] in FORMATS:
        patterns.append(regex(FORMATS[node["format"]]))
    return patterns


def _whole_match(pattern: str) -> str:
    """A schema's pattern may match anywhere, unless it is anchored. A terminal matches the whole text."""
    is_anchored_at_end = pattern.endswith("$") and not pattern.endswith(r"\$")
    before = "" if pattern.startswith("^") else "(?s:.*)"
    after = "" if is_anchored_at_end else "(?s:.*)"
    inner = (pattern[:-1] if is_anchored_at_end else pattern).removeprefix("^").replace("$|^", "|")
    return f"{before}(?:{inner}){after}"


def _length(node: Json) -> str:
    least, most = count_of(node, "minLength") or 0, count_of(node, "maxLength")
    if most is None:
        return f"{{{least},}}" if least else "*"
    return f"{{{least},{most}}}"
