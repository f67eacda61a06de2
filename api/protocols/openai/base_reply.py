"""What the replies of OpenAI's completions and chat completions have in common."""

from collections.abc import Iterator, Sequence
from typing import ClassVar, Protocol

from api.errors import ApiError
from api.http.json import Json
from api.http.openai_errors import openai_body, openai_status
from api.http.responses import Payload
from api.outputs.holdback import HoldBack
from api.protocols.base import ReplyFormat, Stream
from common import VERSION
from common.generation import Finish, Token

DONE = "[DONE]"


class ChoiceWriter(Protocol):
    """Words one choice. A whole reply is all its tokens written at once, so a stream cannot differ from it."""

    def write(self, tokens: Sequence[Token], *, streamed: bool) -> Json: ...


class OpenAiReplyFormat(ReplyFormat, frozen=True, kw_only=True):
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
    include_stop_str_in_output: bool = False
    skip_special_tokens: bool = True
    pool: str = ""  # it changes with the weights. In version 0.1, it is what the job's id starts with

    def hold_back(self, markers: Sequence[str] = ()) -> HoldBack:
        return HoldBack(
            self.stop, markers, keeps_stop=self.include_stop_str_in_output, skips_special=self.skip_special_tokens
        )

    def writer(self, job_id: str, index: int) -> ChoiceWriter:
        raise NotImplementedError

    def num_generated(self, last: Token) -> int:
        return last.position + 1 if self.has_output else 0

    def result(self, job_id: str, sequences: Sequence[Sequence[Token]]) -> Json:
        writers = [self.writer(job_id, index) for index in range(len(sequences))]
        choices = [writer.write(tokens, streamed=False) for writer, tokens in zip(writers, sequences, strict=True)]
        usage = self.usage({index: tokens[-1] for index, tokens in enumerate(sequences)}, writers)
        return self.envelope(job_id, self.object_name) | {"choices": choices, "usage": usage}

    def stream(self, job_id: str) -> "OpenAiStream":
        return OpenAiStream(self, job_id)

    def envelope(self, job_id: str, object_name: str) -> Json:
        pool_id = self.pool or job_id.partition("-")[0]
        return {
            "id": f"{self.id_prefix}-{job_id}",
            "object": object_name,
            "created": self.created,
            "model": self.model,
            "system_fingerprint": f"{VERSION}-{pool_id}",
        }

    def usage(self, last_tokens: dict[int, Token], writers: Sequence[ChoiceWriter]) -> Json:
        """Count the job's tokens, given each sequence's last. A prompt counts once, however many choices it has."""
        num_prompt = sum(self.prompt_lengths)
        num_completion = sum(self.num_generated(token) for token in last_tokens.values())
        num_cached = 0
        for index, token in last_tokens.items():
            is_first_choice = index % self.choices_per_prompt == 0
            if is_first_choice and token.finish:
                num_cached += token.finish.cached_tokens
        return {
            "prompt_tokens": num_prompt,
            "completion_tokens": num_completion,
            "total_tokens": num_prompt + num_completion,
            "prompt_tokens_details": {"cached_tokens": num_cached},
            **self.completion_details(writers),
        }

    def completion_details(self, writers: Sequence[ChoiceWriter]) -> Json:
        return {}


class OpenAiStream(Stream):
    """Gives a chunk for each token, also while its text is held back."""

    def __init__(self, reply_format: OpenAiReplyFormat, job_id: str) -> None:
        num_sequences = len(reply_format.prompt_lengths) * reply_format.choices_per_prompt
        self._reply_format = reply_format
        self._envelope = reply_format.envelope(job_id, reply_format.chunk_name)
        self._writers = [reply_format.writer(job_id, index) for index in range(num_sequences)]
        self._last_tokens: dict[int, Token] = {}

    def push(self, sequence: int, token: Token) -> Iterator[Payload]:
        choice = self._writers[sequence].write([token], streamed=True)
        yield self._envelope | {"choices": [choice], "usage": None}
        if not token.finish:
            return
        self._last_tokens[sequence] = token
        if len(self._last_tokens) == len(self._writers):
            if self._reply_format.include_usage:
                yield self._envelope | {
                    "choices": [],
                    "usage": self._reply_format.usage(self._last_tokens, self._writers),
                }
            yield DONE

    def fail(self, error: ApiError) -> Iterator[Payload]:
        body = openai_body(error)
        body["error"]["http_status_code"] = openai_status(error)  # as in TGI
        yield body
        yield DONE


def finish_reason(finish: Finish | None) -> str | None:
    if finish is None:
        return None
    return "length" if finish.is_cut_short else "stop"
