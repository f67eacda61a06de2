"""Templates run as they do in transformers, and reach nothing outside their sandbox."""

import pytest
from jinja2.exceptions import SecurityError, UndefinedError
from transformers.utils.chat_template_utils import render_jinja_template

from api.prompts.jinja import compile_template, run
from tests.support.templates import NAMES, TAKE_ONLY_PARTS, model_with
from tests.support.turns import ASK, Chat

MESSAGES = [{"role": "user", "content": " é<b> ", "items": 1}]


def ours(source):
    return run(compile_template(source), {"messages": MESSAGES}, 1000)


@pytest.mark.parametrize(
    "source",
    [
        "{{ messages | tojson }} {{ messages | tojson(indent=1, sort_keys=true) }} {{ strftime_now('%Y') }}",
        "{% for m in messages %}\n  {%- generation %}\n{{ m.content.strip() }}{% endgeneration -%} {% endfor %}",
        "{% for role in messages | map(attribute='role') %}{{ role }}{% break %}{% endfor %}",
        "{% set ns = namespace(a=1, values=2) %}{% set ns.a = 3 %}{{ ns.a }}{{ ns['values'] }}{{ ns.b is defined }}",
        "{{ messages[0]['items'] }} {{ messages[0].items() | list }} {{ messages[0].x is defined }} {{ messages[3] }}",
        "{{ dict(messages[0], a=1) }} {{ dict.fromkeys('ab') }} {{ '{}'.format(1) }}",
    ],
)
def test_it_renders_as_transformers_does(source):
    assert ours(source) == render_jinja_template([MESSAGES], chat_template=source)[0][0]


@pytest.mark.parametrize(
    "expression",
    [
        "messages.append(1)",
        "messages[0].clear()",
        "messages[0]['pop']('role')",
        "messages[0].__class__.__mro__",
        "messages[0].get.__self__.clear()",
        "namespace().__class__.__mro__",
        "namespace.__init__.__globals__",
        "dict.update(messages[0], a=1)",
        "dict.fromkeys.__self__.clear(messages[0])",
        "'{0.__class__.__mro__}'.format(1)",
    ],
)
def test_a_template_changes_nothing_and_reaches_nothing(expression):
    with pytest.raises((SecurityError, UndefinedError)):
        ours(f"{{{{ {expression} }}}}")


@pytest.mark.parametrize("name", [name for name in NAMES if not name.startswith(TAKE_ONLY_PARTS)])
async def test_a_message_is_continued_as_in_transformers(tiny, name):
    model = model_with(tiny, name)
    messages = [*ASK, {"role": "assistant", "content": "The mill "}]
    expected = model.tokenizer.apply_chat_template(messages, tokenize=False, continue_final_message=True)
    assert (await Chat.prepare(model, messages=messages)).prompt == expected
