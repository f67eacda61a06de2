"""Words each block of a turn as an output item, with the events that build it."""

import re
from collections.abc import Iterator, Sequence
from typing import ClassVar

from msgspec import Raw

from api.http.json import Json, parse_json
from api.protocols.openai.logprobs import with_alternatives
from api.protocols.openai.responses.ids import output_item_id
from api.protocols.openai.responses.tools import Callee
from api.protocols.thoughts import pack_thought
from common.generation import Token
from common.queue.keys import digest

Event = tuple[str, Json]  # its name without `response.`, and the fields that are particular to it

STRING_START = re.compile(r'[^:]*:\s*"')  # of an object's only value
HIGH_SURROGATE = r"\\u[dD][89abAB].."
# Whole characters of a JSON string. Half of a pair is whole only once it is clear what follows.
WHOLE_CHARACTERS = re.compile(
    rf'(?:[^"\\]+|\\[^u]|{HIGH_SURROGATE}(?:\\u[dD][c-fC-F]..|(?=[^\\]|\\[^u]|\\u....))|(?!{HIGH_SURROGATE})\\u....)*'
)


class OutputItem:
    id_prefix: ClassVar[str]

    def __init__(self, job_id: str, index: int) -> None:
        self.id = output_item_id(self.id_prefix, job_id, index)
        self.status = "in_progress"
        self._pieces: list[str] = []

    @property
    def text(self) -> str:
        return "".join(self._pieces)

    def whole(self) -> Json:
        """Word the item as it is now. Before its first piece, that is as it is announced."""
        raise NotImplementedError

    def begin(self) -> Iterator[Event]:
        yield from ()

    def extend(self, text: str, tokens: Sequence[Token]) -> Iterator[Event]:
        raise NotImplementedError

    def end(self) -> Iterator[Event]:
        raise NotImplementedError


class ItemWithPart(OutputItem):
    """An item whose content is one part."""

    def part(self) -> Json:
        raise NotImplementedError

    def content(self) -> list[Json]:
        return [self.part()] if self._pieces else []

    def begin(self) -> Iterator[Event]:
        yield "content_part.added", {"content_index": 0, "part": self.part()}

    def end(self) -> Iterator[Event]:
        part = self.part()
        fields: Json = {key: part[key] for key in ("text", "logprobs") if key in part}
        yield f"{part['type']}.done", {"content_index": 0, **fields}
        yield "content_part.done", {"content_index": 0, "part": part}


class MessageOutput(ItemWithPart):
    id_prefix = "msg"

    def __init__(self, job_id: str, index: int, *, with_logprobs: bool) -> None:
        super().__init__(job_id, index)
        self._with_logprobs = with_logprobs
        self._logprobs: list[Raw] = []

    def whole(self) -> Json:
        return {"id": self.id, "type": "message", "role": "assistant", "status": self.status, "content": self.content()}

    def part(self) -> Json:
        return {"type": "output_text", "text": self.text, "annotations": [], "logprobs": list(self._logprobs)}

    def extend(self, text: str, tokens: Sequence[Token]) -> Iterator[Event]:
        logprobs = list(map(with_alternatives, tokens)) if self._with_logprobs else []
        self._pieces.append(text)
        self._logprobs += logprobs
        yield "output_text.delta", {"content_index": 0, "delta": text, "logprobs": logprobs}


class ReasoningOutput(ItemWithPart):
    id_prefix = "rs"

    def __init__(self, job_id: str, index: int, *, is_packed: bool) -> None:
        super().__init__(job_id, index)
        self._is_packed = is_packed

    def whole(self) -> Json:
        item = {"id": self.id, "type": "reasoning", "status": self.status, "summary": [], "content": self.content()}
        if self._is_packed and self._pieces:
            return item | {"encrypted_content": pack_thought(self.text)}
        return item

    def part(self) -> Json:
        return {"type": "reasoning_text", "text": self.text}

    def extend(self, text: str, tokens: Sequence[Token]) -> Iterator[Event]:
        self._pieces.append(text)
        yield "reasoning_text.delta", {"content_index": 0, "delta": text}


class FunctionCallOutput(OutputItem):
    id_prefix = "fc"
    type = "function_call"
    field = "arguments"

    def __init__(self, job_id: str, index: int, callee: Callee) -> None:
        super().__init__(job_id, index)
        self._names = {"call_id": f"call_{digest(self.id)[:24]}", "name": callee.name}
        if callee.namespace:
            self._names["namespace"] = callee.namespace

    def whole(self) -> Json:
        return {"id": self.id, "type": self.type, "status": self.status, **self._names, self.field: self.text}

    def extend(self, text: str, tokens: Sequence[Token]) -> Iterator[Event]:
        self._pieces.append(text)
        yield f"{self.type}_{self.field}.delta", {"delta": text}

    def end(self) -> Iterator[Event]:
        yield f"{self.type}_{self.field}.done", {self.field: self.text, "name": self._names["name"]}


class CustomCallOutput(FunctionCallOutput):
    """The model calls a function of one string, and the client is given that string."""

    id_prefix = "ctc"
    type = "custom_tool_call"
    field = "input"

    def __init__(self, job_id: str, index: int, callee: Callee) -> None:
        super().__init__(job_id, index, callee)
        self._unread = ""  # of the arguments' JSON
        self._is_in_string = False

    def extend(self, text: str, tokens: Sequence[Token]) -> Iterator[Event]:
        self._unread += text
        if not self._is_in_string and (start := STRING_START.match(self._unread)):
            self._unread = self._unread[start.end() :]
            self._is_in_string = True
        whole = WHOLE_CHARACTERS.match(self._unread)
        if self._is_in_string and whole and whole[0]:
            self._unread = self._unread[whole.end() :]
            yield from super().extend(parse_json(f'"{whole[0]}"'.encode()), tokens)
