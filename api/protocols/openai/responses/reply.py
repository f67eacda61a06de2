"""OpenAI's Responses API: the reply."""

import secrets
import time
from collections.abc import Iterator, Sequence

from msgspec import Raw, field
from msgspec.json import Decoder

from api.errors import ApiError
from api.http.json import Json, to_json
from api.http.openai_errors import openai_body
from api.http.responses import NamedEvent, Payload
from api.outputs.blocks import Begun, Block, BlockEvent, BlockKind, BlockReader, Delta
from api.outputs.holdback import HoldBack
from api.outputs.turn import TurnReader
from api.protocols.base import ReplyFormat, Stream
from api.protocols.openai.responses.ids import response_id
from api.protocols.openai.responses.output import (
    CustomCallOutput,
    FunctionCallOutput,
    MessageOutput,
    OutputItem,
    ReasoningOutput,
)
from api.protocols.openai.responses.tools import Callee
from api.syntax.turn import TurnSyntax
from common.errors import ErrorType
from common.generation import Token

_split_fields = Decoder(dict[str, Raw]).decode


class ResponsesReplyFormat(ReplyFormat, frozen=True, tag="responses"):
    settings: bytes  # the fields that a response repeats from its request, in JSON
    background: bool = False
    prompt_length: int = 0
    stop: tuple[str, ...] = ()
    turn: TurnSyntax = TurnSyntax()
    callees: dict[str, Callee] = field(default_factory=dict)  # by the model's name, but for plain functions
    logprobs: bool = False
    packs_thoughts: bool = False

    def result(self, job_id: str, sequences: Sequence[Sequence[Token]]) -> Json:
        return self.folded(job_id, sequences[0]).response()

    def stream(self, job_id: str) -> "ResponsesStream":
        return ResponsesStream(self, job_id)

    def text(self, tokens: Sequence[Token]) -> str:
        return "".join(item.text for item in self.folded("", tokens).items if isinstance(item, MessageOutput))

    def folded(self, job_id: str, tokens: Sequence[Token], error: ApiError | None = None) -> "ResponsesStream":
        """Run a stream without sending it, so that a whole response cannot differ from a streamed one."""
        stream = self.stream(job_id)
        for token in tokens:
            list(stream.push(0, token))
        if error:
            list(stream.fail(error))
        return stream


class ResponsesStream(Stream):
    def __init__(self, reply_format: ResponsesReplyFormat, job_id: str) -> None:
        self.items: list[OutputItem] = []
        self.status = "queued" if reply_format.background else "in_progress"
        self._format = reply_format
        self._job_id = job_id
        hold_back = HoldBack(reply_format.stop, reply_format.turn.markers())
        self._reader = BlockReader(TurnReader(reply_format.turn, hold_back, job_id))
        self._num_events = 0
        self._usage: Json | None = None
        self._error: Json | None = None

    def start(self) -> Iterator[Payload]:
        yield self._event("created", response=self.response())
        yield self._event(self.status, response=self.response())

    def push(self, sequence: int, token: Token) -> Iterator[Payload]:
        if self.status == "queued":
            yield self._enter("in_progress")
        is_cut_short = token.finish is not None and token.finish.is_cut_short
        events = list(self._reader.push(token))
        for event in events:
            yield from self._word(event, is_cut_short=is_cut_short and event is events[-1])
        if token.finish:
            self._usage = self._count(token.position + 1, token.finish.cached_tokens)
            yield self._enter("incomplete" if is_cut_short else "completed")

    def fail(self, error: ApiError) -> Iterator[Payload]:
        if self.items and self.items[-1].status == "in_progress":
            self.items[-1].status = "incomplete"
        if error.error_type is ErrorType.CANCELLED:
            self.status = "cancelled"
            yield self._event("failed", response=self.response())  # there is no event of that name
            return
        self._error = error_of(error)
        yield self._enter("failed")

    def interrupt(self, error: ApiError) -> Iterator[Payload]:
        """The response goes on, so this repeats the last event's number: a client that resumes then misses nothing."""
        self._num_events -= 1
        if not self._format.background:
            yield from self.fail(error)
            return
        details = error_of(error)
        yield NamedEvent(details, type="error", sequence_number=self._num_events, error=details)

    def response(self) -> Json:
        return {
            "id": response_id(self._job_id),
            "object": "response",
            "status": self.status,
            "error": self._error,
            "incomplete_details": {"reason": "max_output_tokens"} if self.status == "incomplete" else None,
            "output": [item.whole() for item in self.items],
            "usage": self._usage,
            **_split_fields(self._format.settings),
        }

    def _word(self, event: BlockEvent, *, is_cut_short: bool) -> Iterator[Payload]:
        index = event.block.index
        if isinstance(event, Begun):
            self.items.append(self._new_item(event.block))
            yield self._event("output_item.added", output_index=index, item=self.items[index].whole())
        item = self.items[index]
        if isinstance(event, Begun):
            inner_events = item.begin()
        elif isinstance(event, Delta):
            inner_events = item.extend(event.text, event.tokens)
        else:
            item.status = "incomplete" if is_cut_short else "completed"
            inner_events = item.end()
        for name, fields in inner_events:
            yield self._event(name, item_id=item.id, output_index=index, **fields)
        if item.status != "in_progress":
            yield self._event("output_item.done", output_index=index, item=item.whole())

    def _new_item(self, block: Block) -> OutputItem:
        place = self._job_id, block.index
        match block.kind:
            case BlockKind.THINKING:
                return ReasoningOutput(*place, is_packed=self._format.packs_thoughts)
            case BlockKind.TEXT:
                return MessageOutput(*place, with_logprobs=self._format.logprobs)
        callee = self._format.callees.get(block.name) or Callee(block.name, namespace=None, is_custom=False)
        return (CustomCallOutput if callee.is_custom else FunctionCallOutput)(*place, callee)

    def _count(self, num_generated: int, num_cached: int) -> Json:
        return {
            "input_tokens": self._format.prompt_length,
            "input_tokens_details": {"cached_tokens": num_cached, "cache_write_tokens": 0},
            "output_tokens": num_generated,
            "output_tokens_details": {"reasoning_tokens": self._reader.turn.num_thinking_tokens},
            "total_tokens": self._format.prompt_length + num_generated,
        }

    def _enter(self, status: str) -> NamedEvent:
        self.status = status
        return self._event(status, response=self.response())

    def _event(self, name: str, /, **fields: object) -> NamedEvent:
        self._num_events += 1
        return NamedEvent(type=f"response.{name}", sequence_number=self._num_events - 1, **fields)


def error_of(error: ApiError) -> Json:
    details = openai_body(error)["error"]
    return {"code": details["code"] or "server_error", "message": details["message"], "param": details["param"]}


def refusal_events(error: ApiError, model: str | None) -> list[Payload]:
    """Word the stream of a request that was refused, and so has no job."""
    settings: Json = {"created_at": int(time.time()), "model": model or "", "store": False}
    settings |= {"tools": [], "tool_choice": "auto", "parallel_tool_calls": True}
    stream = ResponsesReplyFormat(to_json(settings)).stream(secrets.token_hex(16))
    return [*stream.start(), *stream.fail(error)]
