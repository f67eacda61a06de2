"""OpenAI's completions."""

from collections.abc import Sequence
from itertools import accumulate
from typing import Annotated, Any, ClassVar

from pydantic import Field, PlainValidator

from api.dialects.base import Count, Json, Order, check_alternatives
from api.dialects.openai import OpenAi, OpenAiBody
from api.model import Model
from common.generation import Token

Prompt = str | list[int]


def _prompt_list(value: Any) -> list[Prompt]:
    def is_prompt(item: Any) -> bool:
        return isinstance(item, str) or (isinstance(item, list) and all(type(id_) is int for id_ in item))

    prompts = [value] if is_prompt(value) else value
    if not (isinstance(prompts, list) and all(map(is_prompt, prompts))):
        raise ValueError("should be a string, a list of token ids, or a list of either")
    return prompts


class CompletionBody(OpenAiBody):
    unsupported: ClassVar = OpenAiBody.unsupported | {"best_of": (1,), "echo": (False,), "suffix": ()}

    prompt: Annotated[list[Prompt], PlainValidator(_prompt_list, json_schema_input_type=Prompt | list[Prompt])]
    logprobs: Count | None = Field(default=None, description="How many alternatives to give with each logprob")

    def translate(self, model: Model) -> Order:
        wanted = None if self.logprobs is None else check_alternatives(self.logprobs, model, "logprobs")
        self._check_size(len(self.prompt), model)
        prompts = [model.encode(prompt) if isinstance(prompt, str) else prompt for prompt in self.prompt]
        return self._order(model, Completion, "prompt", prompts, wanted)


class Completion(OpenAi, frozen=True, tag="completion"):
    id_prefix = "cmpl"
    object_name = chunk_name = "text_completion"

    def content(self, text: str, *, streamed: bool) -> Json:
        return {"text": text}

    def logprobs_of(self, tokens: Sequence[Token], text_offset: int) -> Json:
        lengths = (0 if token.special else len(token.text) for token in tokens[:-1])
        return {
            "tokens": [token.text for token in tokens],
            "token_logprobs": [token.logprob for token in tokens],
            "top_logprobs": [
                {other.text: other.logprob for other in reversed(token.alternatives)} | {token.text: token.logprob}
                for token in tokens
            ],
            "text_offset": list(accumulate(lengths, initial=text_offset)),
        }
