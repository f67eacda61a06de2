"""What OpenAI's completions and chat completions have in common."""

import time
from collections.abc import Iterator, Sequence
from dataclasses import replace
from typing import Annotated, Any, ClassVar

from pydantic import BeforeValidator, Field

from api.dialects.base import (
    SEEDS,
    Body,
    Dialect,
    Fields,
    Json,
    Order,
    Payload,
    Positive,
    PositiveCount,
    Share,
    check_stops,
    draw_seed,
)
from api.dialects.holdback import HoldBack
from api.errors import ApiError, invalid
from api.model import Model
from common import VERSION
from common.generation import Finish, FinishReason, Request, Sampling, Token

DONE = "[DONE]"
# Sequence i draws from seed + i * this. Being odd and large, it keeps jobs with nearby seeds apart.
SEED_STRIDE = 0x9E3779B97F4A7C15


def listed(value: Any) -> Any:
    return [value] if isinstance(value, str) else value


class StreamOptions(Fields):
    include_usage: bool = False


class OpenAiBody(Body):
    unsupported: ClassVar = {"frequency_penalty": (0,), "presence_penalty": (0,), "logit_bias": ({}, [])}

    max_tokens: PositiveCount | None = None
    """Unset: until the model ends its text or the context is full"""
    temperature: Annotated[float, Field(ge=0)] = 1.0
    """0 is greedy"""
    top_p: Share = 1.0
    top_k: Annotated[int, Field(ge=-1, lt=2**32)] = 0
    """0 and -1 turn it off"""
    min_p: Share = 0.0
    repetition_penalty: Positive = 1.0
    seed: Annotated[int, Field(ge=-SEEDS // 2, lt=SEEDS)] | None = None
    stop: Annotated[list[str], BeforeValidator(listed, json_schema_input_type=str | list[str])] = Field(
        default_factory=list
    )
    ignore_eos: bool = False
    n: PositiveCount = 1
    stream: bool = False
    stream_options: StreamOptions = StreamOptions()

    def _check_size(self, num_prompts: int, model: Model) -> None:
        if (size := num_prompts * self.n) > (limit := model.settings.max_client_batch_size):
            raise invalid(f"`n` times the number of prompts must be <= {limit}. Given: {size}")

    def _order(
        self, model: Model, dialect: type["OpenAi"], field: str, prompts: list[list[int]], num_alternatives: int | None
    ) -> Order:
        """`field` is where the prompts came from. `num_alternatives` is None if no logprobs are wanted at all."""
        stop = check_stops([stop for stop in self.stop if stop], model)
        sampling = Sampling(self.temperature, max(self.top_k, 0), self.top_p, self.min_p, self.repetition_penalty)
        seed = draw_seed(self.seed)
        requests = [
            Request(
                prompt=prompt,
                max_new_tokens=model.output_budget(prompt, self.max_tokens, field),
                sampling=replace(sampling, seed=(seed + index * SEED_STRIDE) % SEEDS),
                stop=stop,
                ignore_eos=self.ignore_eos,
                num_alternatives=num_alternatives or 0,
            )
            for index, prompt in enumerate(prompt for prompt in prompts for _ in range(self.n))
        ]
        reply = dialect(
            model=model.id,
            created=int(time.time()),
            prompt_lengths=[len(prompt) for prompt in prompts],
            choices_per_prompt=self.n,
            stop=stop,
            logprobs=num_alternatives is not None,
            include_usage=self.stream_options.include_usage,
        )
        return Order(requests, reply)


class OpenAi(Dialect, frozen=True):
    id_prefix: ClassVar[str]
    object_name: ClassVar[str]
    chunk_name: ClassVar[str]

    model: str
    created: int
    prompt_lengths: list[int]
    choices_per_prompt: int
    stop: tuple[str, ...]
    logprobs: bool
    include_usage: bool

    def content(self, text: str, *, streamed: bool) -> Json:
        """The part of a choice that holds its text."""
        raise AssertionError("each dialect has its own")

    def logprobs_of(self, tokens: Sequence[Token], text_offset: int) -> Json:
        raise AssertionError("each dialect has its own")

    def text(self, tokens: Sequence[Token]) -> str:
        return "".join(map(HoldBack(self.stop).push, tokens))

    def result(self, job_id: str, sequences: Sequence[Sequence[Token]]) -> Json:
        choices = [
            self.choice(index, self.content(self.text(tokens), streamed=False), tokens, text_offset=0)
            for index, tokens in enumerate(sequences)
        ]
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
            "system_fingerprint": f"tokenmill-{VERSION}",
        }

    def choice(self, index: int, content: Json, tokens: Sequence[Token], text_offset: int) -> Json:
        return {
            "index": index,
            **content,
            "logprobs": self.logprobs_of(tokens, text_offset) if self.logprobs else None,
            "finish_reason": _finish_reason(tokens[-1].finish),
        }

    def usage(self, last_tokens: dict[int, Token]) -> Json:
        prompt, completion = sum(self.prompt_lengths), sum(token.position + 1 for token in last_tokens.values())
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
        self._hold_backs = [HoldBack(dialect.stop) for _ in range(num_sequences)]
        self._text_offsets = [0] * num_sequences
        self._last_tokens: dict[int, Token] = {}

    def push(self, sequence: int, token: Token) -> Iterator[Payload]:
        dialect = self._dialect
        content = dialect.content(self._hold_backs[sequence].push(token), streamed=True)
        choice = dialect.choice(sequence, content, [token], self._text_offsets[sequence])
        self._text_offsets[sequence] += 0 if token.special else len(token.text)
        yield self._envelope | {"choices": [choice], "usage": None}
        if token.finish:
            self._last_tokens[sequence] = token
            if len(self._last_tokens) == len(self._hold_backs):
                if dialect.include_usage:
                    yield self._envelope | {"choices": [], "usage": dialect.usage(self._last_tokens)}
                yield DONE

    def fail(self, error: ApiError) -> Iterator[Payload]:
        yield {"error": {"message": error.message, "http_status_code": error.status}, "error_type": error.error_type}
        yield DONE


def _finish_reason(finish: Finish | None) -> str | None:
    if finish is None:
        return None
    return "length" if finish.reason is FinishReason.LENGTH and finish.stop is None else "stop"
