"""Tokenizes the texts that a model is to embed or score, and packs them into a few queue entries."""

import copy
from collections.abc import Callable, Collection, Iterator, Sequence
from dataclasses import dataclass
from itertools import chain
from typing import Any, Literal, NamedTuple

from api.errors import ApiError, invalid
from api.prompts.counting import PrefixCounter
from api.prompts.frames import Frame, template_frame, tokenizer_frame
from api.prompts.limits import TokenLimits
from common.checkpoints.pooling import PoolingConfig
from common.generation import GenerationRequest, PoolingInput

MAX_INPUTS = 2048
MAX_TOKENS = 2**20  # of a request. A query counts once for each document
# Each entry goes to one worker. So a large request spreads over a pool, and a small one costs Redis one entry.
NUM_SHARES = 16  # of its tokens
MIN_ENTRY_TOKENS = 1024
MAX_ENTRY_INPUTS = 256  # a worker's scheduler may compare each with all the others
FLOAT_BYTES = 4


class Pair(NamedTuple):
    first: str
    second: str


Text = str | list[int] | Pair


@dataclass(frozen=True)
class Texts:
    """What a request wants embedded or scored, in no protocol's words."""

    items: Sequence[Text]
    field_of: Callable[[int], str]  # names an item as the request has it, for an error
    truncates: bool
    truncation_side: Literal["left", "right"] = "right"
    max_tokens: int | None = None  # of an item, if the request wants fewer than the model takes
    max_second_tokens: int | None = None
    prompt_name: str | None = None


class PackedTexts(NamedTuple):
    requests: list[GenerationRequest]
    num_characters: int


class _Input(NamedTuple):
    ids: list[int]
    layout: PoolingInput


class TextEncoder:
    def __init__(self, config: PoolingConfig, tokenizer: Any, model_type: str, adds_eos: bool) -> None:
        self.config = config
        self._tokenizer = tokenizer.backend_tokenizer
        self._counter = PrefixCounter(self._tokenizer)
        self._single_frame = tokenizer_frame(tokenizer, is_pair=False, adds_eos=adds_eos)
        self._has_template = config.template is not None
        if template := config.template:
            prompts = {config.default_prompt, *config.prompts.values()}
            self._pair_frames = {prompt: template_frame(tokenizer, template, model_type, prompt) for prompt in prompts}
            self._tokenizer = copy.deepcopy(self._tokenizer)
            self._tokenizer.encode_special_tokens = True  # or a document could end the turn, and give its own verdict
        else:
            self._pair_frames = {"": tokenizer_frame(tokenizer, is_pair=True)}

    def encode(self, texts: Texts, limits: TokenLimits) -> PackedTexts:
        """Check, tokenize and pack some texts. It is slow for many, so not for the event loop."""
        prompt = self._prompt(texts.prompt_name)
        max_length = min(limits.max_input_tokens, texts.max_tokens or limits.max_input_tokens)
        self._check_forms(texts)
        first_parts: dict[str, str] = {}  # so that a long query is not copied for each of its documents
        parts = [self._parts(item, prompt, first_parts) for item in texts.items]
        first_uses: dict[str, int] = {}  # so that it is not checked and tokenized for each either
        for index, of_item in enumerate(parts):
            for part in of_item:
                first_uses.setdefault(part, index)
        if not texts.truncates:
            self._refuse_far_too_long(first_uses, texts, max_length)
        ids_by_text = self._tokenize(first_uses)
        first_pooled = 0
        if prompt and not self.config.pools_prompt:
            first_pooled = len(self._single_frame.before) + len(self._tokenize({prompt})[prompt])

        inputs = []
        num_tokens = 0
        for index, item in enumerate(texts.items):
            if isinstance(item, list):  # ids are taken as they are
                limits.check_token_ids(item, texts.field_of(index))
                frame, segments = Frame([], [], []), [item]
            else:
                frame, segments = self._frame(item, prompt), [ids_by_text[part] for part in parts[index]]
            segments = _fit(segments, max_length - frame.length, frame.length, texts, index)
            inputs.append(_assemble(frame, segments, 0 if isinstance(item, list) else first_pooled))
            num_tokens += inputs[-1].layout.length
            if num_tokens > MAX_TOKENS:
                raise invalid(f"the inputs have more than {MAX_TOKENS} tokens together: send them in several requests")
        requests = [self._request(entry) for entry in _into_entries(inputs, num_tokens)]
        return PackedTexts(requests, sum(map(len, ids_by_text)))

    def _prompt(self, name: str | None) -> str:
        if name is None:
            return self.config.default_prompt
        if name not in self.config.prompts:
            known = ", ".join(self.config.prompts) or "it has none"
            raise invalid(f"`prompt_name` is not one of the model's prompts: {known}")
        return self.config.prompts[name]

    def _check_forms(self, texts: Texts) -> None:
        for index, item in enumerate(texts.items):
            if not item or (isinstance(item, Pair) and not all(item)):
                raise invalid(f"`{texts.field_of(index)}` is empty", status=400)
            if self._has_template and not isinstance(item, Pair):
                raise invalid(f"`{texts.field_of(index)}` must be a pair: this model scores a document for a query")

    def _refuse_far_too_long(self, indices_by_part: dict[str, int], texts: Texts, max_length: int) -> None:
        for part, index in indices_by_part.items():
            if self._counter.surely_exceeds(part, max_length):
                raise _too_long(texts, index, f"more than {max_length}", max_length)

    def _frame(self, item: str | Pair, prompt: str) -> Frame:
        if isinstance(item, str):
            return self._single_frame
        return self._pair_frames[prompt if self._has_template else ""]

    def _parts(self, item: Text, prompt: str, first_parts: dict[str, str]) -> list[str]:
        """Return the strings whose tokens go into an item's frame."""
        if isinstance(item, list):
            return []
        if isinstance(item, str):
            return [prompt + item]
        frame = self._frame(item, prompt)
        if item.first not in first_parts:
            before_first = frame.before_first if self._has_template else prompt
            first_parts[item.first] = before_first + item.first + frame.after_first
        return [first_parts[item.first], frame.before_second + item.second]

    def _tokenize(self, texts: Collection[str]) -> dict[str, list[int]]:
        cased = [text.lower() if self.config.lowercases else text for text in texts]
        encodings = self._tokenizer.encode_batch_fast(cased, add_special_tokens=False)
        return {text: encoding.ids for text, encoding in zip(texts, encodings, strict=True)}

    def _request(self, inputs: list[_Input]) -> GenerationRequest:
        return GenerationRequest(
            prompt=list(chain.from_iterable(ids for ids, _ in inputs)),
            max_new_tokens=1,
            pooling=tuple(layout for _, layout in inputs),
            pooled_bytes=len(inputs) * self.config.width * FLOAT_BYTES,
        )


def _fit(segments: list[list[int]], room: int, frame_length: int, texts: Texts, index: int) -> list[list[int]]:
    """Cut an item's one or two texts to fit in `room` tokens, or refuse it."""
    lengths = [len(ids) for ids in segments]
    if len(lengths) == 2 and texts.max_second_tokens:
        lengths[1] = min(lengths[1], texts.max_second_tokens)
    if sum(lengths) + frame_length == 0:
        raise invalid(f"`{texts.field_of(index)}` has no tokens", status=400)
    if sum(lengths) > room:
        if not texts.truncates or room < len(lengths):
            raise _too_long(texts, index, str(sum(lengths) + frame_length), room + frame_length)
        lengths = [room] if len(lengths) == 1 else _longest_first(*lengths, room=room)
    if texts.truncation_side == "left":
        return [ids[len(ids) - length :] for ids, length in zip(segments, lengths, strict=True)]
    return [ids[:length] for ids, length in zip(segments, lengths, strict=True)]


def _longest_first(first: int, second: int, *, room: int) -> list[int]:
    """Cut the longer of two lengths, and both once they are equal, as transformers does."""
    shorter = min(first, second, room // 2)
    return [room - shorter, shorter] if first > second else [shorter, room - shorter]


def _too_long(texts: Texts, index: int, given: str, limit: int) -> ApiError:
    return invalid(f"`{texts.field_of(index)}` has {given} tokens, and the most is {limit}: shorten or truncate it")


def _assemble(frame: Frame, segments: list[list[int]], first_pooled: int) -> _Input:
    ids = frame.before + segments[0] + frame.between
    second_segment = len(ids) if frame.marks_second else 0
    ids += [*chain(*segments[1:]), *frame.after]
    return _Input(ids, PoolingInput(len(ids), second_segment, first_pooled))


def _into_entries(inputs: list[_Input], num_tokens: int) -> Iterator[list[_Input]]:
    """Cut the inputs, in their order, into runs of about equally many tokens."""
    entry_tokens = max(MIN_ENTRY_TOKENS, num_tokens / NUM_SHARES)
    entry: list[_Input] = []
    num_in_entry = 0
    for input_ in inputs:
        entry.append(input_)
        num_in_entry += input_.layout.length
        if num_in_entry >= entry_tokens or len(entry) == MAX_ENTRY_INPUTS:
            yield entry
            entry = []
            num_in_entry = 0
    if entry:
        yield entry
