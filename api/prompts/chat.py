"""Renders a conversation with the model's chat template, and tokenizes it."""

from collections.abc import Callable, Sequence
from itertools import groupby
from typing import Any, NamedTuple

from api.errors import invalid
from api.http.json import Json
from api.prompts.conversation import Call, Conversation, Image, ToolMode, Turn
from api.prompts.ending import Ending
from api.prompts.history import THINKING, fit_calls, place_thinking, template_arguments
from api.prompts.images.marks import MARK, Marked, without_marks
from api.prompts.learning.language import Language
from api.prompts.learning.probes import Probes
from api.prompts.listing_tools import nearest_listable, template_tool
from api.prompts.plain_tools import with_calls_as_text, with_results_as_text, with_tool_guide
from api.prompts.roles import fit_order, nearest_role
from api.prompts.served_model import ServedModel
from api.prompts.templates import Template, TemplateRefusal
from api.prompts.tokenizing import ImageFiles, Prompt

TRUSTED_ROLES = "system", "developer", "assistant"


class RenderedChat(NamedTuple):
    text: str  # escaped
    language: Language
    continued: str  # the end of `text` that is the last message's own, if the model is to go on with that


def render(conversation: Conversation, model: ServedModel) -> RenderedChat:
    if conversation.image_urls() and not model.takes_images:
        raise invalid(f"`{conversation.prompt_field}` has an image, but {model.id} takes no images")
    tools = []
    if conversation.tool_choice.mode is not ToolMode.NONE:
        tools = [template_tool(tool) for tool in conversation.tools]
    template = model.templates.choose(with_tools=bool(tools))
    language = template.language
    has_images = bool(conversation.image_urls())

    def escape(value: Any) -> Any:
        return template.escaper.escape(without_marks(value) if has_images else value)

    tools = escape(tools)
    probes = template.probes_with_tools if tools and language.lists_tools else template.probes

    messages = [
        _template_message(turn, nearest_role(turn.role, number, probes), model, template, escape)
        for number, turn in enumerate(conversation.messages)
    ]
    if has_images:
        model.encoder.check_text_beside_images("\n".join(message["content"] for message in messages))
    if tools and conversation.tool_prompt:
        messages[-1]["content"] += f"\n---\n{escape(conversation.tool_prompt)}"
    last_content = messages[-1]["content"]
    if tools and not language.lists_tools:
        messages[0] = with_tool_guide(messages[0], tools, language.calls)
        tools = []

    messages = _fit(messages, language, probes)
    variables = escape(_template_variables(conversation, language))
    documents = escape(conversation.documents)
    try:
        text = template.render(messages, tools, variables, conversation.ending, documents)
    except TemplateRefusal:
        listable = [nearest_listable(tool, template) for tool in tools]
        if listable == tools:
            raise
        text = template.render(messages, listable, variables, conversation.ending, documents)
    continued = _shown_end(text, last_content) if conversation.ending is Ending.CONTINUED else ""
    return RenderedChat(text, language, continued)


def tokenize(text: str, conversation: Conversation, model: ServedModel, files: ImageFiles) -> Prompt:
    """Tokenize the rendered text of a conversation, with its images."""
    marked = Marked(text, conversation.image_urls(), is_escaped=True)
    if not marked.urls and not conversation.add_special_tokens:
        return model.encoder.encode_chat(text, model.cache_salt(conversation.sampling.cache_salt) or "")
    return model.encode(
        marked, files, add_special_tokens=conversation.add_special_tokens, field=conversation.prompt_field
    )


def _fit(messages: list[Json], language: Language, probes: Probes) -> list[Json]:
    """Put the messages in the nearest form in which the template shows them all."""
    history = language.call_history
    if history is None:
        messages = [with_calls_as_text(message, language.calls) for message in messages]
    shows_results = history is not None or (language.lists_tools and probes.takes("user", "assistant", "tool"))
    if not shows_results:
        messages = with_results_as_text(messages)
    messages = fit_order(messages, probes)
    if history:
        messages = fit_calls(messages, language, history)
    return [place_thinking(message, language) for message in messages]


def _template_message(
    turn: Turn, role: str, model: ServedModel, template: Template, escape: Callable[[Any], Any]
) -> Json:
    """Write a message as transformers' templates take it. They test for keys, so empty ones are left out."""
    optional = {
        THINKING: turn.thinking,
        "name": turn.name,
        "tool_calls": [_template_call(call, template.language) for call in turn.calls],
        "tool_call_id": turn.call_id,
    }
    given = {key: value for key, value in optional.items() if value}
    content_escaper = template.trusting_escaper if role in TRUSTED_ROLES else template.escaper
    content = content_escaper.escape(_content(turn.parts, model, template.probes))
    return {**escape({"role": role, **given}), "content": content}


def _content(parts: Sequence[str | Image], model: ServedModel, probes: Probes) -> str:
    """Write a message's parts as one text, with a mark for each image."""
    pieces = []
    for is_image, run in groupby(parts, key=lambda part: isinstance(part, Image)):
        if is_image:
            pieces += [MARK for _ in run]
        else:
            text = probes.join_texts(list(map(str, run)))
            pieces.append(model.mark(text, markdown=False).text)
    return "".join(pieces)


def _template_call(call: Call, language: Language) -> Json:
    function = {"name": call.name, "arguments": template_arguments(call.arguments, language)}
    return {"id": call.id, "type": call.type, "function": function}


def _template_variables(conversation: Conversation, language: Language) -> dict[str, Any]:
    effort = conversation.reasoning_effort
    from_effort = language.efforts.variables(effort) if effort else {}
    return {**from_effort, **conversation.template_variables}


def _shown_end(text: str, content: str) -> str:
    """Return a continued message's content as the prompt ends with it, since a template may have trimmed it."""
    return content if text.endswith(content.lstrip()) else content.rstrip()
