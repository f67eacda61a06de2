"""Syntaxes that have a name, for --tool-call-format and for what a template cannot show. No model has to be here."""

from api.syntax.calls import NAME, NUMBERED_ID, PYTHON, CallSyntax, PairSyntax
from api.syntax.turn import ThinkingSyntax
from common.setting_types import ToolCallFormat


def _calls(
    call: tuple[str, str],
    trigger: str,
    *,
    separator: str = "",
    section: tuple[str, str] = ("", ""),
    gap: str = "",
    pairs: PairSyntax | None = None,
    quote: str = '"',
) -> CallSyntax:
    """Describe a syntax by the text around each call's arguments, and that around the section of all calls."""
    head, tail = call
    opener, closer = section
    return CallSyntax((opener + head,), (tail + separator + head,), (tail + closer,), trigger, gap, pairs, quote)


def _tagged(before_key: str, before_value: str, after_value: str) -> PairSyntax:
    return PairSyntax(before_key, before_value, after_value, before_text=before_value, after_text=after_value)


HERMES = _calls(
    (f'<tool_call>\n{{"name": "{NAME}", "arguments": ', "}\n</tool_call>"), "<tool_call>", separator="\n", gap="\n"
)

# These two models do not write quite what their templates do.
LLAMA_3 = CallSyntax(
    heads=tuple(
        f'{tag}{{{type_}"name": "{NAME}", "{key}": '
        for tag in ("", "<|python_tag|>")
        for type_ in ("", '"type": "function", ')
        for key in ("parameters", "arguments")
    ),
    next_heads=(),
    ends=("}",),
    trigger="<|python_tag|>",
)
HARMONY = CallSyntax(
    heads=(
        f" to=functions.{NAME}<|channel|>commentary json<|message|>",
        f" to=functions.{NAME}<|channel|>commentary <|constrain|>json<|message|>",
        *(
            f"<|channel|>{channel} to=functions.{NAME}{content_type}<|message|>"
            for channel in ("commentary", "analysis")
            for content_type in (" <|constrain|>json", "<|constrain|>json", " json", " code", "")
        ),
    ),
    next_heads=(),
    ends=("",),
)
HARMONY_TEXT_OPENERS = (
    "<|channel|>final<|message|>",
    "<|channel|>final <|constrain|>json<|message|>",
    "<|channel|>commentary<|message|>",
)

# The names are vLLM's.
CALL_FORMATS: dict[ToolCallFormat, CallSyntax] = {
    "hermes": HERMES,
    "llama3_json": LLAMA_3,
    "openai": HARMONY,
    "mistral": _calls((f"[TOOL_CALLS]{NAME}[ARGS]", ""), "[TOOL_CALLS]"),
    "qwen3_coder": _calls(
        (f"<tool_call>\n<function={NAME}>\n", "</function>\n</tool_call>"),
        "<tool_call>",
        separator="\n",
        gap="\n\n",
        pairs=_tagged("<parameter=", ">\n", "\n</parameter>\n"),
    ),
    "glm47": _calls(
        (f"<tool_call>{NAME}", "</tool_call>"),
        "<tool_call>",
        pairs=_tagged("<arg_key>", "</arg_key><arg_value>", "</arg_value>"),
    ),
    "minimax_m2": _calls(
        (f'<invoke name="{NAME}">\n', "</invoke>\n"),
        "<minimax:tool_call>",
        section=("<minimax:tool_call>\n", "</minimax:tool_call>"),
        gap="\n",
        pairs=_tagged('<parameter name="', '">', "</parameter>\n"),
    ),
    "gemma4": _calls((f"<|tool_call>call:{NAME}", "<tool_call|>"), "<|tool_call>", quote='<|"|>'),
    "kimi_k2": _calls(
        (f"<|tool_call_begin|>{NUMBERED_ID}<|tool_call_argument_begin|>", "<|tool_call_end|>"),
        "<|tool_calls_section_begin|>",
        section=("<|tool_calls_section_begin|>", "<|tool_calls_section_end|>"),
    ),
    "deepseek_v31": _calls(
        (f"<｜tool▁call▁begin｜>{NAME}<｜tool▁sep｜>", "<｜tool▁call▁end｜>"),
        "<｜tool▁calls▁begin｜>",
        section=("<｜tool▁calls▁begin｜>", "<｜tool▁calls▁end｜>"),
    ),
    "lfm2": _calls(
        (f"{NAME}(", ")"),
        "<|tool_call_start|>",
        separator=", ",
        section=("<|tool_call_start|>[", "]<|tool_call_end|>"),
        pairs=PairSyntax("", "=", "", separator=", "),
        quote=PYTHON,
    ),
}

# For a template that drops all earlier thinking, and so never shows how it is written.
THINKING_FORMATS = (
    ThinkingSyntax("<think>\n", "\n</think>"),
    ThinkingSyntax("[THINK]", "[/THINK]"),
    ThinkingSyntax("<|channel>thought\n", "\n<channel|>"),
)


def name_of(syntax: CallSyntax) -> ToolCallFormat | None:
    for name, known in CALL_FORMATS.items():
        if (known.heads[0], known.pairs) == (syntax.heads[0], syntax.pairs):
            return name
    return None
