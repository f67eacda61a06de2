"""Joins tokenized prompts and a request's sampling options into one `GenerationRequest` for each sequence."""

from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from functools import partial

from api.errors import invalid
from api.prompts.served_model import ServedModel
from api.prompts.tokenizing import Prompt
from common.generation import GenerationRequest, SamplingParams, ThinkingBudget
from common.images.families import BidirectionalSpan

NUM_SEEDS = 2**64
SEED_STRIDE = 0x9E3779B97F4A7C15  # odd and large, which keeps the sequences of jobs with nearby seeds apart
MAX_STOP_CHARACTERS = 1024


@dataclass(frozen=True)
class SamplingOptions:
    """How a request's tokens are chosen and where they end, in no protocol's words."""

    params: SamplingParams = field(default_factory=SamplingParams)  # with the first sequence's seed
    sequences_per_prompt: int = 1
    max_new_tokens: int | None = None  # None for as many as fit
    needs_room: bool = True  # as in TGI, a prompt that leaves too little room for `max_new_tokens` is refused
    min_tokens: int = 0
    uses_model_min_length: bool = False  # the minimum in the model's generation config applies
    stop: Sequence[str] = ()
    stop_token_ids: Sequence[int] = ()
    ignore_eos: bool = False
    bad_words: Sequence[str] = ()
    allowed_token_ids: Sequence[int] = ()  # none for all
    no_repeat_ngram_size: int = 0
    cache_salt: str | None = None
    num_alternatives: int = 0
    score_prompt: bool = False

    @property
    def min_room(self) -> int | None:
        return self.max_new_tokens if self.needs_room else None


def build_requests(
    prompts: Sequence[Prompt],
    options: SamplingOptions,
    model: ServedModel,
    *,
    prompt_field: str,
    has_grammar: bool,
    thinking_budget: ThinkingBudget | None = None,
) -> list[GenerationRequest]:
    """Check the prompts and options against the model, and list each prompt's sequences in turn."""
    _check_options(options, model)
    generation = model.generation
    new_request = partial(
        GenerationRequest,
        adapter=model.adapter_key,
        stop=tuple(options.stop),
        thinking_budget=thinking_budget,
        stop_token_ids=_stop_token_ids(options, model, has_grammar=has_grammar),
        ignore_eos=options.ignore_eos,
        min_tokens=options.min_tokens,
        allowed_token_ids=tuple(set(options.allowed_token_ids)),
        bad_output_ids=_bad_word_ids(options.bad_words, model),
        bad_words_ids=tuple(tuple(word) for word in generation.forbidden if max(word) < model.vocab_size),
        begin_suppress_tokens=tuple(id_ for id_ in generation.begin_suppress_tokens if id_ < model.vocab_size),
        no_repeat_ngram_size=options.no_repeat_ngram_size,
        cache_salt=model.cache_salt(options.cache_salt),
        num_alternatives=options.num_alternatives,
        score_prompt=options.score_prompt,
    )
    requests: list[GenerationRequest] = []
    for prompt in prompts:
        max_new_tokens = _output_budget(prompt, options, model, prompt_field)
        min_length = _model_min_length(prompt, model) if options.uses_model_min_length else 0
        for _ in range(options.sequences_per_prompt):
            seed = (options.params.seed + len(requests) * SEED_STRIDE) % NUM_SEEDS
            request = new_request(
                prompt=prompt.ids,
                images=prompt.images,
                max_new_tokens=max_new_tokens,
                min_length=min_length,
                sampling=replace(options.params, seed=seed),
            )
            requests.append(request)
    _check_images(requests, model)
    return requests


def _check_options(options: SamplingOptions, model: ServedModel) -> None:
    model.limits.check_token_ids(dict(options.params.logit_bias), "logit_bias")
    model.limits.check_token_ids(options.stop_token_ids, "stop_token_ids")
    model.limits.check_token_ids(options.allowed_token_ids, "allowed_token_ids")
    stops = list(options.stop)
    limit = model.settings.max_stop_sequences
    is_model_default = stops == model.generation.sampling_defaults.get("stop")
    if len(stops) > limit and not is_model_default:
        raise invalid(f"`stop` supports up to {limit} stop sequences. Given: {len(stops)}")
    if any(len(stop) > MAX_STOP_CHARACTERS for stop in stops):
        raise invalid(f"`stop` sequences may have up to {MAX_STOP_CHARACTERS} characters")


def _stop_token_ids(options: SamplingOptions, model: ServedModel, *, has_grammar: bool) -> tuple[int, ...]:
    """Add the adapter's end tokens to the request's. A grammar needs them even with `ignore_eos`."""
    ids = set(options.stop_token_ids)
    if has_grammar or not options.ignore_eos:
        ids.update(model.adapter_files.eos_ids)
    return tuple(ids)


def _bad_word_ids(bad_words: Sequence[str], model: ServedModel) -> tuple[tuple[int, ...], ...]:
    """Tokenize each word both with and without a space before it."""
    spellings = []
    for word in bad_words:
        spellings += [word.lstrip(), " " + word.lstrip()]
    words = {tuple(ids) for ids in model.encoder.encode_words(spellings) if ids}
    for ids in words:
        model.limits.check_token_ids(ids, "bad_words")
    return tuple(words)


def _output_budget(prompt: Prompt, options: SamplingOptions, model: ServedModel, prompt_field: str) -> int:
    budget = model.limits.output_budget(prompt.ids, options.max_new_tokens, prompt_field)
    if options.min_tokens > budget:
        raise invalid(f"`min_tokens` must be <= {budget}, the most that may be generated. Given: {options.min_tokens}")
    return budget


def _model_min_length(prompt: Prompt, model: ServedModel) -> int:
    """Return the generation config's minimum, as a count of all the decoder's tokens."""
    generation = model.generation
    if generation.min_new_tokens is None:
        return generation.min_length
    num_tokens_before_output = 1 if model.is_encoder_decoder else len(prompt.ids)
    return num_tokens_before_output + generation.min_new_tokens


def _check_images(requests: Sequence[GenerationRequest], model: ServedModel) -> None:
    if model.expander is None:
        return
    limit = model.settings.max_image_fetch_size
    num_bytes = sum(len(image) for request in requests for image in request.images)
    if num_bytes > limit:
        raise invalid(
            f"the images have more than {limit} bytes, counted once for each sequence (--max-image-fetch-size)"
        )
    span = model.expander.vision.span
    if span is BidirectionalSpan.PROMPT and not all(request.images for request in requests):
        raise invalid(f"{model.id} needs an image in each prompt")
    if span and any(request.score_prompt and request.images for request in requests):
        raise invalid(f"{model.id} gives no logprobs for a prompt with images, whose tokens attend both ways")
