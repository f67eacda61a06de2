"""OpenAI's completions: the request."""

from typing import Annotated

from pydantic import AliasChoices, ConfigDict, Field, PlainValidator

from api.errors import ApiError, invalid
from api.prompts.inputs import EncodedInput, RawPrompt, RawPrompts, as_prompt_list
from api.prompts.served_model import ServedModel
from api.protocols.fields import Count
from api.protocols.openai.base_request import OpenAiBody
from api.protocols.openai.completion_reply import CompletionReplyFormat
from api.protocols.sampling import check_num_alternatives
from common.errors import ErrorType


class CompletionBody(OpenAiBody):
    model_config = ConfigDict(json_schema_extra={"examples": [{"prompt": "Once upon a time", "max_tokens": 20}]})

    prompt: Annotated[
        list[RawPrompt], PlainValidator(as_prompt_list, json_schema_input_type=RawPrompt | list[RawPrompt])
    ]
    max_tokens: Count | None = Field(
        default=None,
        validation_alias=AliasChoices("max_tokens", "max_completion_tokens", "max_new_tokens", "n_predict"),
    )
    """Unset: until the model ends its text or the context is full. 0, with `echo`, only scores the prompt"""
    logprobs: Count | None = None
    """How many alternatives to give with each logprob"""
    echo: bool = False
    add_special_tokens: bool = True
    suffix: str | None = None
    """Refused, unless it is empty"""

    def translate(self, model: ServedModel) -> RawPrompts:
        if self.suffix:
            raise ApiError(ErrorType.SUFFIX, "`suffix` is not supported: put all the text in `prompt`")
        if self.max_tokens == 0 and not self.echo:
            raise invalid("`max_tokens` may be 0 only with `echo`")
        self._check_num_sequences(len(self.prompt), model)
        wants_logprobs = self.logprobs is not None
        num_alternatives = self.logprobs or 0
        check_num_alternatives(num_alternatives, model, "logprobs")
        sampling = self._sampling(
            model,
            self.max_tokens,
            num_choices=self.n,
            uses_model_defaults=model.is_encoder_decoder,
            logprobs=wants_logprobs,
            num_alternatives=num_alternatives,
            score_prompt=self.echo and wants_logprobs,
        )
        return RawPrompts(
            prompts=self.prompt,
            prompt_field="prompt",
            add_special_tokens=self.add_special_tokens,
            truncation=self._truncation(model),
            output_format=self.output_format(),
            sampling=sampling,
            echo=self.echo,
            echo_special_tokens=not self.skip_special_tokens,
        )

    def reply_format(self, model: ServedModel, encoded: EncodedInput) -> CompletionReplyFormat:
        return CompletionReplyFormat(
            **self._common_reply_fields(model, encoded),
            logprobs=self.logprobs is not None,
            echoes=list(encoded.echoes),
            mute=self.max_tokens == 0,
        )
