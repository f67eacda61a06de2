"""OpenAI's chat completions: the reply."""

from collections.abc import Sequence

from api.http.json import Json
from api.outputs.parser import Kind
from api.outputs.turn import TurnEvent, TurnReader
from api.protocols.openai.base_reply import ChoiceWriter, OpenAiReplyFormat, finish_reason
from api.protocols.openai.logprobs import with_alternatives
from api.syntax.turn import TurnSyntax
from common.generation import Finish, Token


class ChatReplyFormat(OpenAiReplyFormat, frozen=True, tag="chat_turn"):
    id_prefix = "chatcmpl"
    object_name = "chat.completion"
    chunk_name = "chat.completion.chunk"

    turn: TurnSyntax

    def writer(self, job_id: str, index: int) -> "ChatWriter":
        return ChatWriter(self._reader(f"{job_id} {index}"), index, with_logprobs=self.logprobs)

    def text(self, tokens: Sequence[Token]) -> str:
        reader = self._reader(id_seed="")
        return _joined([event for token in tokens for event in reader.push(token)], Kind.TEXT)

    def completion_details(self, writers: Sequence[ChoiceWriter]) -> Json:
        num_tokens = sum(writer.num_thinking_tokens for writer in writers if isinstance(writer, ChatWriter))
        return {"completion_tokens_details": {"reasoning_tokens": num_tokens}}

    def _reader(self, id_seed: str) -> TurnReader:
        return TurnReader(self.turn, self.hold_back(self.turn.markers()), id_seed)


class ChatWriter:
    def __init__(self, reader: TurnReader, index: int, *, with_logprobs: bool) -> None:
        self._reader = reader
        self._index = index
        self._with_logprobs = with_logprobs

    @property
    def num_thinking_tokens(self) -> int:
        return self._reader.num_thinking_tokens

    def write(self, tokens: Sequence[Token], *, streamed: bool) -> Json:
        num_earlier_calls = self._reader.num_calls
        events = [event for token in tokens for event in self._reader.push(token)]
        message: Json = {}
        if tokens[0].position == 0:  # clients join a stream's strings, so only its first delta has the role
            message["role"] = "assistant"
        message["content"] = _joined(events, Kind.TEXT) or (None if self._reader.num_calls else "")
        if thinking := _joined(events, Kind.THINKING):
            message["reasoning_content"] = message["reasoning"] = thinking
        if calls := _calls(events, num_earlier_calls):
            message["tool_calls"] = [call | {"index": index} if streamed else call for index, call in calls.items()]
        return {
            "index": self._index,
            "delta" if streamed else "message": message,
            "logprobs": _logprobs(events) if self._with_logprobs else None,
            "finish_reason": self._finish_reason(tokens[-1].finish),
        }

    def _finish_reason(self, finish: Finish | None) -> str | None:
        if self._reader.num_calls and finish and not finish.is_cut_short:
            return "tool_calls"
        return finish_reason(finish)


def _joined(events: Sequence[TurnEvent], kind: Kind) -> str:
    return "".join(event.text for event in events if event.kind is kind)


def _calls(events: Sequence[TurnEvent], num_earlier_calls: int) -> dict[int, Json]:
    """Word the pieces of calls, by index. One that began in an earlier chunk goes on with only its arguments."""
    calls: dict[int, Json] = {}
    index = num_earlier_calls - 1
    for event in events:
        if event.kind is Kind.CALL_BEGUN:
            index += 1
            calls[index] = {"id": event.call_id, "type": "function", "function": {"name": event.text, "arguments": ""}}
        elif event.kind is Kind.ARGUMENTS:
            calls.setdefault(index, {"function": {"arguments": ""}})["function"]["arguments"] += event.text
    return calls


def _logprobs(events: Sequence[TurnEvent]) -> Json:
    tokens = [token for event in events if event.kind is Kind.TEXT for token in event.tokens]
    return {"content": [with_alternatives(token) for token in tokens]}
