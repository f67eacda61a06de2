"""Anthropic's Messages API: the reply."""

from collections.abc import Iterator, Sequence

import pydantic_core

from api.errors import ApiError
from api.http.anthropic_errors import anthropic_body
from api.http.json import Json
from api.http.responses import NamedEvent, Payload
from api.outputs.blocks import Begun, Block, BlockEvent, BlockKind, BlockReader, Delta
from api.outputs.holdback import HoldBack
from api.outputs.turn import TurnReader
from api.protocols.base import ReplyFormat, Stream
from api.protocols.thoughts import pack_thought
from api.syntax.turn import TurnSyntax
from common.generation import FinishReason, Token
from common.queue.keys import digest


class MessagesReplyFormat(ReplyFormat, frozen=True, tag="messages"):
    model: str
    prompt_length: int
    max_tokens: int  # as it was asked for. With 0, the one token that reads the prompt is not shown
    stop: tuple[str, ...]
    turn: TurnSyntax
    hides_thinking: bool

    def result(self, job_id: str, sequences: Sequence[Sequence[Token]]) -> Json:
        return self._folded(job_id, sequences[0]).message(sequences[0][-1])

    def stream(self, job_id: str) -> "MessagesStream":
        return MessagesStream(self, job_id)

    def text(self, tokens: Sequence[Token]) -> str:
        return "".join(block.text for block in self._folded("", tokens).blocks if block.kind is BlockKind.TEXT)

    def _folded(self, job_id: str, tokens: Sequence[Token]) -> "MessagesStream":
        stream = self.stream(job_id)
        for token in tokens:
            stream.read(token)
        return stream


class MessagesStream(Stream):
    def __init__(self, reply_format: MessagesReplyFormat, job_id: str) -> None:
        self._format = reply_format
        self._job_id = job_id
        hold_back = HoldBack(reply_format.stop, reply_format.turn.markers())
        self._reader = BlockReader(TurnReader(reply_format.turn, hold_back, job_id))
        self.blocks = self._reader.blocks

    def start(self) -> Iterator[Payload]:
        yield NamedEvent(type="message_start", message=self.message(last=None))

    def read(self, token: Token) -> list[BlockEvent]:
        return list(self._reader.push(token)) if self._format.max_tokens else []

    def push(self, sequence: int, token: Token) -> Iterator[Payload]:
        for event in self.read(token):
            yield from self._word(event)
        if token.finish:
            yield NamedEvent(type="message_delta", delta=self._ending(token), usage=self._usage(token))
            yield NamedEvent(type="message_stop")

    def fail(self, error: ApiError) -> Iterator[Payload]:
        yield NamedEvent(anthropic_body(error))

    def message(self, last: Token | None) -> Json:
        """Word the whole message, or with no token, its empty start."""
        return {
            "id": f"msg_{self._job_id}",
            "type": "message",
            "role": "assistant",
            "model": self._format.model,
            "content": [self._whole(block) for block in self.blocks],
            **self._ending(last),
            "usage": self._usage(last),
        }

    def _word(self, event: BlockEvent) -> Iterator[Payload]:
        block = event.block
        if isinstance(event, Begun):
            yield NamedEvent(type="content_block_start", index=block.index, content_block=self._empty(block))
            return
        delta = self._delta(event) if isinstance(event, Delta) else self._last_delta(block)
        if delta:
            yield NamedEvent(type="content_block_delta", index=block.index, delta=delta)
        if not isinstance(event, Delta):
            yield NamedEvent(type="content_block_stop", index=block.index)

    def _empty(self, block: Block) -> Json:
        match block.kind:
            case BlockKind.THINKING:
                return {"type": "thinking", "thinking": "", "signature": ""}
            case BlockKind.TEXT:
                return {"type": "text", "text": ""}
        call_id = digest(f"{self._job_id} {block.index}")[:24]
        return {"type": "tool_use", "id": f"toolu_{call_id}", "name": block.name, "input": {}}

    def _delta(self, event: Delta) -> Json | None:
        match event.block.kind:
            case BlockKind.THINKING:
                return None if self._format.hides_thinking else {"type": "thinking_delta", "thinking": event.text}
            case BlockKind.TEXT:
                return {"type": "text_delta", "text": event.text}
        return {"type": "input_json_delta", "partial_json": event.text}

    def _last_delta(self, block: Block) -> Json | None:
        if block.kind is BlockKind.THINKING:
            return {"type": "signature_delta", "signature": self._signature(block)}
        return None

    def _whole(self, block: Block) -> Json:
        match block.kind:
            case BlockKind.THINKING:
                thinking = "" if self._format.hides_thinking else block.text
                return {"type": "thinking", "thinking": thinking, "signature": self._signature(block)}
            case BlockKind.TEXT:
                return {"type": "text", "text": block.text}
        return self._empty(block) | {"input": _parsed(block.text)}

    def _signature(self, block: Block) -> str:
        return pack_thought(block.text if self._format.hides_thinking else "")

    def _ending(self, last: Token | None) -> Json:
        if last is None or last.finish is None:
            return {"stop_reason": None, "stop_sequence": None}
        finish, max_tokens = last.finish, self._format.max_tokens
        if max_tokens == 0:
            reason = "max_tokens"
        elif finish.reason is not FinishReason.EOS and finish.stop in self._format.stop:
            return {"stop_reason": "stop_sequence", "stop_sequence": finish.stop}
        elif finish.is_cut_short:
            reason = "max_tokens" if last.position + 1 == max_tokens else "model_context_window_exceeded"
        else:
            reason = "tool_use" if self._reader.turn.num_calls else "end_turn"
        return {"stop_reason": reason, "stop_sequence": None}

    def _usage(self, last: Token | None) -> Json:
        """Count the tokens. Those of the prompt that were cached are known only at the end."""
        num_cached = last.finish.cached_tokens if last and last.finish else 0
        return {
            "input_tokens": self._format.prompt_length - num_cached,
            "cache_read_input_tokens": num_cached,
            "cache_creation_input_tokens": 0,
            "output_tokens": min(last.position + 1, self._format.max_tokens) if last else 0,
            "output_tokens_details": {"thinking_tokens": self._reader.turn.num_thinking_tokens},
        }


def _parsed(arguments: str) -> Json:
    """Parse a call's arguments. Of those that a limit has cut short, it keeps what is whole, as the SDK does."""
    try:
        parsed: Json = pydantic_core.from_json(arguments, allow_partial=True)
    except ValueError:
        return {}
    return parsed
