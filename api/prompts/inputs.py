"""The way into this package: encodes a protocol's input as the sequences that workers generate."""

from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from typing import Any

from msgspec import structs

from api.prompts import chat
from api.prompts.conversation import Conversation, ToolMode
from api.prompts.escaping import unescape
from api.prompts.grammars import OutputFormat
from api.prompts.images.marks import Marked
from api.prompts.limits import Truncation
from api.prompts.pooling import Texts
from api.prompts.sequences import SamplingOptions, build_requests
from api.prompts.served_model import ServedModel
from api.prompts.tokenizing import ImageFiles, Prompt
from api.prompts.turn_start import answer_so_far, thinking_budget, turn_after
from api.syntax.turn import TurnSyntax
from common.generation import GenerationRequest

RawPrompt = str | list[int]


def _is_prompt(value: Any) -> bool:
    if isinstance(value, list):
        return all(type(id_) is int for id_ in value)
    return isinstance(value, str)


def as_prompt_list(value: Any) -> list[RawPrompt]:
    if _is_prompt(value):
        return [value]
    if isinstance(value, list) and all(map(_is_prompt, value)):
        return value
    raise ValueError("should be a string, a list of token ids, or a list of either")


@dataclass(frozen=True)
class RawPrompts:
    """Prompts that go through no template, as text or as token ids."""

    prompts: Sequence[RawPrompt]
    prompt_field: str  # that holds them in the request
    add_special_tokens: bool = True
    truncation: Truncation | None = None
    output_format: OutputFormat | None = None
    sampling: SamplingOptions = field(default_factory=SamplingOptions)
    echo: bool = False  # the reply repeats them
    echo_special_tokens: bool = False

    @property
    def texts(self) -> list[str]:
        return [prompt for prompt in self.prompts if isinstance(prompt, str)]


ModelInput = Conversation | RawPrompts


@dataclass(frozen=True)
class EncodedInput:
    """A job's sequences, and what its reply needs to know of their prompts."""

    requests: list[GenerationRequest]
    num_characters: int  # of the prompts' text
    echoes: Sequence[str] = ()  # one for each prompt, if they were asked for
    turn: TurnSyntax = field(default_factory=TurnSyntax)
    answer_so_far: str = ""  # in a message that is continued
    needs_grammar: bool = False  # which a `Constrainer` then adds

    @property
    def num_tokens(self) -> int:
        return sum(len(request.prompt) for request in self.requests)


def image_urls(model_input: ModelInput, model: ServedModel) -> list[str]:
    """List the images whose files `encode` needs."""
    if isinstance(model_input, Conversation):
        return model_input.image_urls()
    urls = []
    for text in model_input.texts:
        urls += model.mark(text).urls
    return urls


def encode(model_input: ModelInput, model: ServedModel, files: ImageFiles) -> EncodedInput:
    """Render, tokenize and check an input. It is slow for a long prompt, so not for the event loop."""
    if model_input.truncation:
        model.limits.check_truncation(model_input.truncation)
    if isinstance(model_input, Conversation):
        return _encode_conversation(model_input, model, files)
    return _encode_raw_prompts(model_input, model, files)


def encode_texts(texts: Texts, model: ServedModel) -> EncodedInput:
    """As `encode`, for a model that embeds or scores."""
    assert model.text_encoder
    requests, num_characters = model.text_encoder.encode(texts, model.limits)
    cache_salt = model.cache_salt()
    return EncodedInput([replace(request, cache_salt=cache_salt) for request in requests], num_characters)


def _encode_conversation(conversation: Conversation, model: ServedModel, files: ImageFiles) -> EncodedInput:
    may_call = bool(conversation.callable_tools())
    rendered = chat.render(conversation, model)
    text = unescape(rendered.text)
    _check_before_tokenizing(Marked(rendered.text, conversation.image_urls(), is_escaped=True), conversation, model)
    prompt = chat.tokenize(rendered.text, conversation, model, files)
    prompt = _fit(prompt, conversation, model)

    sampling = conversation.sampling
    if conversation.tool_choice.mode is ToolMode.REQUIRED:
        sampling = replace(sampling, stop=())  # a stop string must not cut the call short
    turn = turn_after(rendered, conversation)
    if may_call:
        turn = structs.replace(turn, calls=rendered.language.calls)
    needs_grammar = may_call or conversation.output_format is not None
    requests = build_requests(
        [prompt],
        sampling,
        model,
        prompt_field=conversation.prompt_field,
        has_grammar=needs_grammar,
        thinking_budget=thinking_budget(turn, conversation, rendered.language, model.encoder),
    )
    answer = unescape(answer_so_far(rendered))
    return EncodedInput(requests, len(text), turn=turn, answer_so_far=answer, needs_grammar=needs_grammar)


def _encode_raw_prompts(raw: RawPrompts, model: ServedModel, files: ImageFiles) -> EncodedInput:
    prompts = [_tokenize(given, raw, model, files) for given in raw.prompts]
    needs_grammar = raw.output_format is not None
    requests = build_requests(prompts, raw.sampling, model, prompt_field=raw.prompt_field, has_grammar=needs_grammar)
    echoes = []
    if raw.echo:
        echoes = [_echo(given, prompt, raw, model) for given, prompt in zip(raw.prompts, prompts, strict=True)]
    return EncodedInput(requests, sum(map(len, raw.texts)), echoes, needs_grammar=needs_grammar)


def _tokenize(given: RawPrompt, raw: RawPrompts, model: ServedModel, files: ImageFiles) -> Prompt:
    if not isinstance(given, str):
        return _fit(Prompt(given), raw, model)
    _check_before_tokenizing(model.mark(given), raw, model)
    return _fit(model.encode_raw(given, files, add_special_tokens=raw.add_special_tokens), raw, model)


def _check_before_tokenizing(marked: Marked, model_input: ModelInput, model: ServedModel) -> None:
    """Refuse a text that is far too long, unless it will be truncated."""
    limits = model.limits
    if not model_input.truncation and model.encoder.surely_exceeds(marked, limits.max_input_tokens):
        num_tokens = limits.max_input_tokens + 1
        raise limits.too_long(num_tokens, model_input.sampling.min_room, model_input.prompt_field, or_more=True)


def _fit(prompt: Prompt, model_input: ModelInput, model: ServedModel) -> Prompt:
    """Truncate a prompt or refuse it, before any work goes into the next one or into a grammar."""
    prompt = model.limits.truncate(prompt, model_input.truncation)
    model.limits.check_length(len(prompt.ids), model_input.sampling.min_room, model_input.prompt_field)
    return prompt


def _echo(given: RawPrompt, prompt: Prompt, raw: RawPrompts, model: ServedModel) -> str:
    """Return a prompt's text: as it was given if that is what the model reads, and else decoded from its tokens."""
    if isinstance(given, str) and raw.truncation is None and not raw.echo_special_tokens:
        return given
    return model.encoder.decode(prompt.ids, skip_special_tokens=False)
