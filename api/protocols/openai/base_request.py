"""What the requests of OpenAI's completions and chat completions have in common."""

import time
from typing import Annotated, Literal

from pydantic import AliasChoices, Field, model_validator

from api.errors import ApiError, invalid
from api.http.json import Json
from api.prompts.inputs import EncodedInput
from api.prompts.limits import Truncation
from api.prompts.served_model import ServedModel
from api.protocols.fields import Fields, PositiveCount
from api.protocols.openai.format_fields import FormatFields
from api.protocols.sampled_body import SampledBody
from common.errors import ErrorType

MAX_TOKENS = AliasChoices("max_completion_tokens", "max_tokens", "max_new_tokens", "n_predict")


class StreamOptions(Fields):
    include_usage: bool = False


class OpenAiBody(SampledBody, FormatFields):
    max_tokens: PositiveCount | None = Field(default=None, validation_alias=MAX_TOKENS)
    """Also spelt `max_tokens`. Unset: until the model ends its text or the context is full"""
    include_stop_str_in_output: bool = False
    skip_special_tokens: bool = True
    truncate_prompt_tokens: Annotated[int, Field(ge=-1, lt=2**32)] | None = None
    """Keep only this many of the prompt's tokens; -1 for as many as fit"""
    truncation_side: Literal["left", "right"] = "left"
    """The side that is cut off"""
    n: PositiveCount = 1
    stream_options: StreamOptions = StreamOptions()

    @model_validator(mode="before")
    @classmethod
    def _drop_unlimited(cls, data: object) -> object:
        """Drop an `n_predict` of -1, by which llama.cpp's clients mean no limit."""
        if isinstance(data, dict) and data.get("n_predict") == -1:
            return {name: value for name, value in data.items() if name != "n_predict"}
        return data

    @model_validator(mode="before")
    @classmethod
    def _prefer_newer_limit(cls, data: object) -> object:
        """Drop `max_tokens` where `max_completion_tokens` is given, as vLLM does."""
        if isinstance(data, dict) and data.get("max_completion_tokens") is not None:
            return {name: value for name, value in data.items() if name != "max_tokens"}
        return data

    def _check_num_sequences(self, num_prompts: int, model: ServedModel) -> None:
        count = num_prompts * self.n
        limit = model.settings.max_client_batch_size
        if count > limit:
            raise ApiError(ErrorType.BATCH_SIZE, f"`n` times the number of prompts must be <= {limit}. Given: {count}")

    def _truncation(self, model: ServedModel) -> Truncation | None:
        count = self.truncate_prompt_tokens
        if count is None:
            return None
        if count == -1:
            limits = model.limits
            count = min(limits.max_input_tokens, limits.max_total_tokens - (self.max_tokens or 1))
        if count < 1:
            raise invalid("`truncate_prompt_tokens` would leave nothing of the prompt")
        return Truncation(count, "truncate_prompt_tokens", self.truncation_side)

    def _common_reply_fields(self, model: ServedModel, encoded: EncodedInput) -> Json:
        """Return the fields of `OpenAiReplyFormat`, but for `logprobs`."""
        first_choices = encoded.requests[:: self.n]
        return {
            "model": model.name_in_reply(self.model),
            "pool": model.pool,
            "created": int(time.time()),
            "prompt_lengths": [len(request.prompt) for request in first_choices],
            "choices_per_prompt": self.n,
            "stop": encoded.requests[0].stop,
            "include_usage": self.stream_options.include_usage,
            "include_stop_str_in_output": self.include_stop_str_in_output,
            "skip_special_tokens": self.skip_special_tokens,
        }
