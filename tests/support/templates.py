"""Chat templates of real families, and models that have a template's markers as their tokens.

The trl package ships most of them. The others are written here, after what their makers document.
"""

import json
import re
from dataclasses import replace
from functools import cache
from importlib.util import find_spec
from pathlib import Path

from tokenizers import AddedToken
from transformers import PreTrainedTokenizerFast

from api.prompts.served_model import ServedModel
from api.prompts.template_choice import ChatTemplates
from api.prompts.tokenizing import PromptEncoder
from common.checkpoints.checkpoint import Checkpoint
from common.checkpoints.context_length import ContextLength
from common.settings import ApiSettings
from tests.support.checkpoints import byte_level_tokenizer

FOLDER = Path(find_spec("trl").origin).with_name("chat_templates")
PUBLISHED = sorted(path.stem for path in FOLDER.glob("*.jinja") if not path.stem.endswith("_training"))
TAKE_ONLY_PARTS = "idefics", "llava", "smolvlm"


def _template(calls, thinking="", end="<|stop|>"):
    """Make a template from what it writes for a message's calls and its thinking. The message is `m`."""
    return (
        "{% if tools %}<|begin|>tools: {{ tools | tojson }}END{% endif %}"
        "{% for m in messages %}<|begin|>{{ m.role }}: {{ m.tool_call_id }}THINKING"
        "{{ m.content if m.content is string else m.content | selectattr('text') | map(attribute='text') | join }}"
        "{% if m.tool_calls %}CALLS{% endif %}END{% endfor %}"
        "{% if add_generation_prompt %}<|begin|>assistant: {% endif %}"
    ).replace("CALLS", calls).replace("THINKING", thinking).replace("END", end)  # fmt: skip


def _each_call(text, between=""):
    joiner = "{% if not loop.last %}" + between + "{% endif %}"
    return "{% for call in m.tool_calls %}{% set f = call.function %}" + text + joiner + "{% endfor %}"


THINK = "{% if m.reasoning_content %}<think>\n{{ m.reasoning_content }}\n</think>\n\n{% endif %}"
EACH_ARGUMENT = "{% for key, value in f.arguments.items() %}"
VALUE = "{{ value if value is string else value | tojson }}"
NINE_LETTERS = "{% if call.id | length != 9 %}{{ raise_exception('An id has nine letters') }}{% endif %}"
OWN = {
    "kimi": _template(
        "<|tool_calls_section_begin|>"
        + _each_call(
            "<|tool_call_begin|>{{ call.id }}<|tool_call_argument_begin|>{{ f.arguments | tojson }}<|tool_call_end|>"
        )
        + "<|tool_calls_section_end|>",
        THINK,
    ),
    "minimax": _template(
        "<minimax:tool_call>\n"
        + _each_call(
            '<invoke name="{{ f.name }}">{{ "\\n" }}'
            + EACH_ARGUMENT
            + '<parameter name="{{ key }}">'
            + VALUE
            + "</parameter>\n{% endfor %}</invoke>\n"
        )
        + "</minimax:tool_call>",
        THINK,
    ),
    "mistral_nemo": _template(
        "[TOOL_CALLS]["
        + _each_call(
            NINE_LETTERS + '{"name": "{{ f.name }}", "arguments": {{ f.arguments | tojson }}, "id": "{{ call.id }}"}',
            between=", ",
        )
        + "]"
    ),
    "magistral": _template(
        _each_call(NINE_LETTERS + "[TOOL_CALLS]{{ f.name }}[CALL_ID]{{ call.id }}[ARGS]{{ f.arguments | tojson }}"),
        "{% for part in m.content if part.type == 'thinking' %}[THINK]{{ part.thinking }}[/THINK]{% endfor %}",
    ),
    "counting": _template(  # it numbers its calls itself, as Command R7B's does
        "<do>"
        + _each_call('{"n": "{{ loop.index0 }}", "tool": "{{ f.name }}", "with": {{ f.arguments | tojson }}}', ", ")
        + "</do>"
    ),
    "made_up": _template(  # no code of ours knows any of its markers
        _each_call(
            "<do>{{ f.name }}<with>" + EACH_ARGUMENT + "<k>{{ key }}<v>" + VALUE + "</v>{% endfor %}</do>", between=" "
        ),
        "{% if m.reasoning %}<ponder>{{ m.reasoning }}</ponder>{% endif %}",
    ),
}
NAMES = [*PUBLISHED, *OWN]

MARKER = re.compile(
    r'<\|"\|>|<\|[\w]+\|?>|<\w+\|>|<｜[\w▁]+｜>|｜DSML｜|\[/?[A-Z_]{4,}\]'
    r"|</?(?:think|tool_call|tool_response|arg_key|arg_value|function_calls|assistant|minimax:tool_call|ponder|do)>"
)
END_TOKENS = {
    *("<|im_end|>", "<|eot_id|>", "<|eom_id|>", "<|eot|>", "<|return|>", "<|call|>", "<turn|>", "<|tool_response>"),
    *("<｜end▁of▁sentence｜>", "<|content_model_end_sampling|>", "</assistant>", "<|stop|>", "<|observation|>"),
}


def source_of(name):
    return OWN.get(name) or (FOLDER / f"{name}.jinja").read_text()


def markers_of(name, spelt=False):
    """List the template's markers that are tokens. If they are `spelt`, only those that end a turn are."""
    found = dict.fromkeys(MARKER.findall(source_of(name)))
    return [marker for marker in found if marker in END_TOKENS or not spelt]


def tokenizer_of(name, spelt=False):
    """As in Qwen's tokenizer, markers that look like XML are added tokens, but not special ones."""
    tokenizer = byte_level_tokenizer()
    is_xml = re.compile(r"</?[\w:]+>").fullmatch
    markers = markers_of(name, spelt)
    tokenizer.add_tokens([AddedToken(word, special=word in END_TOKENS or not is_xml(word)) for word in markers])
    names = {"bos_token": "<s>", "eos_token": "</s>"}
    return PreTrainedTokenizerFast(tokenizer_object=tokenizer, chat_template=source_of(name), **names)


def end_ids(tokenizer):
    return [tokenizer.eos_token_id, *(id_ for word, id_ in tokenizer.get_added_vocab().items() if word in END_TOKENS)]


@cache
def _base_model(folder):
    return ServedModel.load(Checkpoint.find(str(folder)), ApiSettings())


def model_with(folder, name, spelt=False, call_format="auto"):
    """Return the API's side of the tiny model in `folder`, with a template and a tokenizer for it."""
    model = _base_model(folder)
    tokenizer = tokenizer_of(name, spelt)
    ids = frozenset(end_ids(tokenizer))
    return replace(
        model,
        tokenizer=tokenizer,
        encoder=PromptEncoder(tokenizer, None),
        templates=ChatTemplates(name, tokenizer, name.startswith(TAKE_ONLY_PARTS), ids, call_format),
        limits=replace(model.limits, vocab_size=len(tokenizer), context=ContextLength(100_000, 100_000, 100_000)),
    )


def tool(name, **properties):
    parameters = {"type": "object", "properties": properties}
    return {"type": "function", "function": {"name": name, "description": "Does it.", "parameters": parameters}}


def call(name, arguments, id_="abcdefghi"):
    function = {"name": name, "arguments": json.dumps(arguments, ensure_ascii=False)}
    return {"id": id_, "type": "function", "function": function}
