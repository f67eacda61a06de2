"""OpenAI's chat completions."""

from collections.abc import Sequence
from typing import Annotated, Any, ClassVar, Literal

from pydantic import AliasChoices, BeforeValidator, Field

from api.dialects.base import Count, Fields, Json, Order, PositiveCount, check_alternatives
from api.dialects.openai import OpenAi, OpenAiBody
from api.model import Model
from common.generation import Alternative, Token


class TextPart(Fields):
    unsupported: ClassVar = {"image_url": ()}

    type: Literal["text"]
    text: str


def _as_parts(content: Any) -> Any:
    if not isinstance(content, str | list):
        raise ValueError("should be a string or a list of parts")
    return [{"type": "text", "text": content}] if isinstance(content, str) else content


class Message(Fields):
    role: str
    content: Annotated[list[TextPart], BeforeValidator(_as_parts, json_schema_input_type=str | list[TextPart])] = Field(
        default_factory=list
    )
    name: str | None = None
    tool_calls: list[Json] | None = None
    tool_call_id: str | None = None

    def for_template(self) -> Json:
        return self.model_dump(exclude_none=True) | {"content": "".join(part.text for part in self.content)}


class ChatBody(OpenAiBody):
    unsupported: ClassVar = OpenAiBody.unsupported | {
        "response_format": ({"type": "text"},),
        "tool_choice": ("auto", "none"),
        "tools": ([],),
    }

    messages: Annotated[list[Message], Field(min_length=1)]
    max_tokens: PositiveCount | None = Field(
        default=None, validation_alias=AliasChoices("max_completion_tokens", "max_tokens")
    )
    logprobs: bool = False
    top_logprobs: Count = 0

    def translate(self, model: Model) -> Order:
        wanted = check_alternatives(self.top_logprobs, model, "top_logprobs")
        self._check_size(1, model)
        text = model.render_chat([message.for_template() for message in self.messages])
        prompt = model.encode(text, add_special_tokens=False)  # the template has put them in
        return self._order(model, Chat, "messages", [prompt], wanted if self.logprobs else None)


class Chat(OpenAi, frozen=True, tag="chat"):
    id_prefix = "chatcmpl"
    object_name = "chat.completion"
    chunk_name = "chat.completion.chunk"

    def content(self, text: str, *, streamed: bool) -> Json:
        return {"delta" if streamed else "message": {"role": "assistant", "content": text}}

    def logprobs_of(self, tokens: Sequence[Token], text_offset: int) -> Json:
        return {
            "content": [_logprob(token) | {"top_logprobs": [*map(_logprob, token.alternatives)]} for token in tokens]
        }


def _logprob(token: Token | Alternative) -> Json:
    return {"token": token.text, "logprob": token.logprob, "bytes": list(token.text.encode())}
