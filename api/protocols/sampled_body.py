"""What the requests of OpenAI's and Anthropic's protocols have in common."""

from abc import abstractmethod
from dataclasses import replace
from typing import Annotated, Any, Self

from pydantic import BeforeValidator, Field

from api.http.json import Json
from api.prompts.conversation import Conversation
from api.prompts.sequences import NUM_SEEDS, SamplingOptions
from api.prompts.served_model import ServedModel
from api.protocols.base import Body
from api.protocols.fields import Share
from api.protocols.sampling import SamplingFields

FIELDS_THAT_ASK_FOR_SAMPLING = {"temperature", "top_k", "top_p", "min_p", "typical_p"}
MAX_TOOLS = 512


def _as_stop_list(stops: Any) -> Any:
    """Put one stop string in a list, and drop the empty ones."""
    if isinstance(stops, str):
        stops = [stops]
    if isinstance(stops, list):
        return [stop for stop in stops if stop != ""]
    return stops


Stops = Annotated[list[str], BeforeValidator(_as_stop_list, json_schema_input_type=str | list[str])]
ToolName = Annotated[str, Field(pattern=r"^[\w.:/ -]{1,128}$")]


class SampledBody(Body, SamplingFields):
    temperature: Annotated[float, Field(ge=0)] = 1.0
    """0 is greedy"""
    do_sample: bool | None = None
    """False is greedy, at any temperature"""
    top_p: Share = 1.0
    top_k: Annotated[int, Field(ge=-1, lt=2**32)] = 0
    """0 and -1 turn it off"""
    seed: Annotated[int, Field(ge=-NUM_SEEDS // 2, lt=NUM_SEEDS)] | None = None
    stop: Stops = Field(default_factory=list)
    adapter_id: str | None = None
    """One of the LoRA adapters in /v1/models"""
    stream: bool = False

    def wanted_adapter(self) -> str | None:
        return self.adapter_id

    def with_defaults(self, model: ServedModel) -> Self:
        asks_for_sampling = self.do_sample or self.model_fields_set & FIELDS_THAT_ASK_FOR_SAMPLING
        body = super().with_defaults(model)
        if model.generation.samples is False and not asks_for_sampling:
            return body.model_copy(update={"temperature": 0.0})
        return body

    def _sampling(
        self,
        model: ServedModel,
        max_tokens: int | None,
        *,
        num_choices: int = 1,
        uses_model_defaults: bool = True,
        logprobs: bool = False,
        num_alternatives: int = 0,
        score_prompt: bool = False,
    ) -> SamplingOptions:
        fields = self.with_defaults(model) if uses_model_defaults else self
        params = replace(fields.sampling_params(self.seed), raw_logprobs=logprobs)
        if self.do_sample is False:
            params = replace(params, temperature=0.0)
        options = fields.sampling_options(
            params,
            uses_model_defaults=uses_model_defaults,
            sequences_per_prompt=num_choices,
            max_new_tokens=1 if max_tokens == 0 else max_tokens,  # a prompt is read only on the way to a token
            num_alternatives=num_alternatives,
            score_prompt=score_prompt,
        )
        return replace(options, needs_room=False)  # agents send a large `max_tokens`, whatever is left of the context


class ConversationBody(SampledBody):
    """A request whose prompt is a conversation."""

    chat_template_kwargs: Json = Field(default_factory=dict)
    """Variables for the template, such as `enable_thinking`"""

    @abstractmethod
    def translate(self, model: ServedModel) -> Conversation: ...

    @abstractmethod
    def translate_prompt(self) -> Conversation:
        """Translate only what the prompt is made of, which is all that tokenizing needs."""
