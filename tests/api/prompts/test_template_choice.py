"""Where a chat template is found, and how one that knows no tools is told of them."""

import json
import shutil

import pytest

from api.prompts.chat import render
from api.prompts.served_model import ServedModel
from api.protocols.openai.chat_request import ChatBody
from common.checkpoints.checkpoint import Checkpoint
from common.settings import ApiSettings

HISTORY = [
    {"role": "user", "content": "Hi"},
    {"role": "assistant", "tool_calls": [{"id": "1", "function": {"name": "say", "arguments": '{"text": "a"}'}}]},
    {"role": "tool", "tool_call_id": "1", "content": "said"},
]
TOOL_TEMPLATE = (
    "{{ tools[0].function.name }} {% for m in messages %}{{ m.content }} {{ m.tool_call_id }}"
    "{% for call in m.tool_calls %}<call>{{ call.function | tojson }}</call>{% endfor %}{% endfor %}"
)


def prompt_of(folder, **settings):
    body = ChatBody.model_validate({"messages": HISTORY, "tools": [{"function": {"name": "say"}}]})
    model = ServedModel.load(Checkpoint.find(str(folder)), ApiSettings(**settings))
    return render(body.translate_prompt(), model).text


@pytest.mark.parametrize("form", ["jinja", "named jinja", "config", "named list", "legacy", "processor", "flag"])
def test_a_template_is_found_in_every_stored_form_and_gets_tools_as_transformers_gives_them(tiny, tmp_path, form):
    folder = shutil.copytree(tiny, tmp_path / "model")
    settings = {}
    jinja = folder / "chat_template.jinja"
    config = folder / "tokenizer_config.json"
    named = [{"name": "default", "template": "wrong"}, {"name": "tool_use", "template": TOOL_TEMPLATE}]
    if form in ("config", "named list", "processor"):
        jinja.unlink()
    if form.endswith("jinja"):
        (folder / "additional_chat_templates").mkdir()
        (jinja if form == "jinja" else folder / "additional_chat_templates/tool_use.jinja").write_text(TOOL_TEMPLATE)
    else:
        names = {"legacy": "chat_template.json", "processor": "processor_config.json", "flag": "other.json"}
        path = folder / names.get(form, config.name)
        path.write_text(
            json.dumps(
                json.loads(config.read_text()) | {"chat_template": named if form == "named list" else TOOL_TEMPLATE}
            )
        )
        settings = {"tokenizer_config_path": path} if form == "flag" else {}
    assert prompt_of(folder, **settings) == 'say Hi  <call>{"name": "say", "arguments": {"text": "a"}}</call>said 1'


def test_a_template_that_knows_no_tools_is_told_in_plain_words(tiny):
    prompt = prompt_of(tiny)
    assert '{"name": "say", "parameters": ' in prompt
    assert 'assistant: <tool_call>\n{"name": "say", "arguments": {"text": "a"}}\n</tool_call></s>' in prompt
    assert prompt.endswith("user: <tool_response>\nsaid\n</tool_response></s>assistant: ")
