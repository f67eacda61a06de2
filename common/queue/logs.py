"""Reads a job's log, a page at a time, so that a long one holds up neither Redis nor the reader's neighbours."""

from collections import defaultdict
from collections.abc import AsyncIterator, Sequence
from typing import Any, NamedTuple

from msgspec import Raw, Struct
from msgspec.msgpack import Decoder

from common.generation import PromptToken, Token
from common.queue.keyspace import Keyspace
from common.queue.messages import Aborted, Event, Generated, encode
from common.queue.scripts import by_name

PAGE_BYTES = 64 << 10
ARRAY_16 = b"\xdc"  # starts a msgpack array of several events. An event itself starts with another byte


class LogPage(NamedTuple):
    records: list[bytes]
    log_length: int


class _TokenHead(Struct, array_like=True):
    position: int
    id: int


class _GeneratedHead(Struct, array_like=True, tag="token"):
    """The start of a `Generated`. Decoding skips the rest."""

    sequence: int
    token: _TokenHead


class _GeneratedParts(Struct, array_like=True, tag="token"):
    sequence: int
    token: list[Raw]


_decode_event = Decoder[Event](Event).decode
_decode_head = Decoder[_GeneratedHead | Aborted](_GeneratedHead | Aborted).decode
_decode_parts = Decoder[_GeneratedParts | Aborted](_GeneratedParts | Aborted).decode
_decode_token = Decoder(Token).decode
_decode_list = Decoder(list[Raw]).decode
_decode_prompt_token = Decoder(PromptToken).decode


class LogReader(Keyspace):
    async def read_page(self, job_id: str, first_event: int) -> LogPage | None:
        """Read about PAGE_BYTES of a log. Return None if there is no such job."""
        reply = await self._run("read_log", job_id=job_id, first_event=first_event, page_bytes=PAGE_BYTES)
        return LogPage(**by_name(reply)) if reply else None

    async def read_events(self, job_id: str) -> list[Event]:
        return [decode_event(record) async for records in self._pages(job_id) for record in records]

    async def read_token_ids(self, job_id: str) -> dict[int, list[int]]:
        """Read the ids that each of a job's sequences has logged."""
        token_ids = defaultdict(list)
        async for records in self._pages(job_id):
            for event in map(_decode_head, records):
                if isinstance(event, _GeneratedHead):
                    token_ids[event.sequence].append(event.token.id)
        return token_ids

    async def _pages(self, job_id: str) -> AsyncIterator[list[bytes]]:
        """Yield a log's records, until they reach the length that it had at the first page, or the job is gone."""
        page = await self.read_page(job_id, 0)
        log_length = page.log_length if page else 0
        num_read = 0
        while page and page.records:
            yield page.records
            num_read += len(page.records)
            if num_read >= log_length:
                return
            page = await self.read_page(job_id, num_read)


def read_message(data: bytes) -> tuple[int, list[bytes]]:
    """Split a message on a job's channel into its first event's place in the log (from 1), and its records.

    It has none if they were too large to be published.
    """
    digits, _, body = data.partition(b" ")
    if not body:
        return 0, []
    records = list(map(bytes, _decode_list(body))) if body.startswith(ARRAY_16) else [body]
    return int(digits) - len(records) + 1, records


def decode_event(record: bytes) -> Event:
    """Decode an event. A large one has a prompt's scores, which are left to be decoded as they are used."""
    if len(record) <= PAGE_BYTES:
        return _decode_event(record)
    event = _decode_parts(record)
    if isinstance(event, Aborted):
        return event
    position = Token._fields.index("prompt")
    token = _decode_token(encode(event.token[:position]))
    return Generated(event.sequence, token._replace(prompt=_PromptScores(_decode_list(event.token[position]))))


class _PromptScores(Sequence[PromptToken]):
    """Decoded all at once, these would hold the GIL for up to seconds, and take ten times the memory."""

    def __init__(self, records: list[Raw]) -> None:
        self._records = records

    def __len__(self) -> int:
        return len(self._records)

    def __getitem__(self, index: Any) -> Any:
        return _decode_prompt_token(self._records[index])
