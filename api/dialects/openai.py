"""What OpenAI's completions and chat completions have in common."""

import time
from collections.abc import Iterator, Sequence
from dataclasses import replace
from typing import Annotated, Any, ClassVar, Protocol

from pydantic import BeforeValidator, Field

from api.dialects.base import (
    SEEDS,
    Body,
    Dialect,
    Fields,
    Json,
    Payload,
    Penalty,
    Positive,
    PositiveCount,
    Share,
    check_stops,
    draw_seed,
    nth_seed,
)
from api.errors import ApiError, invalid
from api.model import Model, Prompt
from common import VERSION
from common.errors import ErrorType
from common.generation import Finish, FinishReason, Request, Sampling, Token

DONE = "[DONE]"


def _listed(value: Any) -> Any:
    return [value] if isinstance(value, str) else value


def _no_list(value: Any) -> Any:
    """TGI takes a list of floats here, and ignores it."""
    if isinstance(value, list) and any(value):
        raise ValueError("should be an object from token ids to biases")
    return {} if isinstance(value, list) else value


Stops = Annotated[list[str], BeforeValidator(_listed, json_schema_input_type=str | list[str])]
TokenId = Annotated[str, Field(pattern="^[0-9]{1,9}$")]
Biases = Annotated[dict[TokenId, Annotated[float, Field(ge=-100, le=100)]], BeforeValidator(_no_list)]


class StreamOptions(Fields):
    include_usage: bool = False


class OpenAiBody(Body):
    max_tokens: PositiveCount | None = None
    """Unset: until the model ends its text or the context is full"""
    temperature: Annotated[float, Field(ge=0)] = 1.0
    """0 is greedy"""
    top_p: Share = 1.0
    top_k: Annotated[int, Field(ge=-1, lt=2**32)] = 0
    """0 and -1 turn it off"""
    min_p: Share = 0.0
    repetition_penalty: Positive = 1.0
    frequency_penalty: Penalty = 0.0
    presence_penalty: Penalty = 0.0
    logit_bias: Biases = Field(default_factory=dict)
    seed: Annotated[int, Field(ge=-SEEDS // 2, lt=SEEDS)] | None = None
    stop: Stops = Field(default_factory=list)
    ignore_eos: bool = False
    n: PositiveCount = 1
    stream: bool = False
    stream_options: StreamOptions = StreamOptions()

    def _check_size(self, num_prompts: int, model: Model) -> None:
        if (size := num_prompts * self.n) > (limit := model.settings.max_client_batch_size):
            raise ApiError(ErrorType.BATCH_SIZE, f"`n` times the number of prompts must be <= {limit}. Given: {size}")

    def _requests(self, model: Model, field: str, prompts: list[Prompt], **options: Any) -> list[Request]:
        """`field` is where the prompts came from, and `options` are further fields of each request."""
        biases = {int(token_id): bias for token_id, bias in self.logit_bias.items()}
        if max(biases, default=0) >= model.vocab_size:
            raise invalid(f"`logit_bias` has a token id outside the model's vocabulary of {model.vocab_size}")
        sampling = Sampling(
            temperature=self.temperature,
            top_k=max(self.top_k, 0),
            top_p=self.top_p,
            min_p=self.min_p,
            repetition_penalty=self.repetition_penalty,
            frequency_penalty=self.frequency_penalty,
            presence_penalty=self.presence_penalty,
            logit_bias=tuple(biases.items()),
        )
        stop, seed = check_stops([stop for stop in self.stop if stop], model), draw_seed(self.seed)
        return [
            Request(
                prompt=prompt.ids,
                images=prompt.images,
                adapter=model.adapter,
                max_new_tokens=model.output_budget(prompt.ids, 1 if self.max_tokens == 0 else self.max_tokens, field),
                sampling=replace(sampling, seed=nth_seed(seed, index)),
                stop=stop,
                ignore_eos=self.ignore_eos,
                **options,
            )
            for index, prompt in enumerate(prompt for prompt in prompts for _ in range(self.n))
        ]

    def _shared_fields(self, model: Model, requests: list[Request]) -> Json:
        """Those of `OpenAi`."""
        return {
            "model": model.adapter or model.id,
            "created": int(time.time()),
            "prompt_lengths": [len(request.prompt) for request in requests[:: self.n]],
            "choices_per_prompt": self.n,
            "stop": requests[0].stop,
            "include_usage": self.stream_options.include_usage,
        }


class Writer(Protocol):
    """Words one choice. The whole is what all its tokens give at once, so a stream cannot differ from it."""

    def write(self, tokens: Sequence[Token], *, streamed: bool) -> Json: ...


class OpenAi(Dialect, frozen=True):
    id_prefix: ClassVar[str]
    object_name: ClassVar[str]
    chunk_name: ClassVar[str]

    model: str
    created: int
    prompt_lengths: list[int]
    choices_per_prompt: int
    stop: tuple[str, ...]
    include_usage: bool
    logprobs: bool

    def writer(self, job_id: str, index: int) -> Writer:
        raise AssertionError("each dialect has its own")

    def num_generated(self, last: Token) -> int:
        return last.position + 1

    def result(self, job_id: str, sequences: Sequence[Sequence[Token]]) -> Json:
        choices = [self.writer(job_id, index).write(tokens, streamed=False) for index, tokens in enumerate(sequences)]
        usage = self.usage({index: tokens[-1] for index, tokens in enumerate(sequences)})
        return self.envelope(job_id, self.object_name) | {"choices": choices, "usage": usage}

    def stream(self, job_id: str) -> "OpenAiStream":
        return OpenAiStream(self, job_id)

    def envelope(self, job_id: str, object_name: str) -> Json:
        return {
            "id": f"{self.id_prefix}-{job_id}",
            "object": object_name,
            "created": self.created,
            "model": self.model,
            "system_fingerprint": f"{VERSION}-{job_id.partition('-')[0]}",  # the pool: it changes with the weights
        }

    def usage(self, last_tokens: dict[int, Token]) -> Json:
        prompt, completion = sum(self.prompt_lengths), sum(map(self.num_generated, last_tokens.values()))
        # A prompt counts once, however many choices it has.
        firsts = (token.finish for index, token in last_tokens.items() if index % self.choices_per_prompt == 0)
        return {
            "prompt_tokens": prompt,
            "completion_tokens": completion,
            "total_tokens": prompt + completion,
            "prompt_tokens_details": {"cached_tokens": sum(finish.cached_tokens for finish in firsts if finish)},
        }


class OpenAiStream:
    """A chunk for each token, also while its text is held back."""

    def __init__(self, dialect: OpenAi, job_id: str) -> None:
        num_sequences = len(dialect.prompt_lengths) * dialect.choices_per_prompt
        self._dialect = dialect
        self._envelope = dialect.envelope(job_id, dialect.chunk_name)
        self._writers = [dialect.writer(job_id, index) for index in range(num_sequences)]
        self._last_tokens: dict[int, Token] = {}

    def push(self, sequence: int, token: Token) -> Iterator[Payload]:
        yield self._envelope | {"choices": [self._writers[sequence].write([token], streamed=True)], "usage": None}
        if token.finish:
            self._last_tokens[sequence] = token
            if len(self._last_tokens) == len(self._writers):
                if self._dialect.include_usage:
                    yield self._envelope | {"choices": [], "usage": self._dialect.usage(self._last_tokens)}
                yield DONE

    def fail(self, error: ApiError) -> Iterator[Payload]:
        yield {"error": {"message": error.message, "http_status_code": error.status}, "error_type": error.error_type}
        yield DONE


def finish_reason(finish: Finish | None) -> str | None:
    if finish is None:
        return None
    return "length" if finish.reason is FinishReason.LENGTH and finish.stop is None else "stop"
