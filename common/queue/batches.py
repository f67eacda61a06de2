"""Batch jobs, as OpenAI's Batch API has them.

Each line waits in a list, moves into a window while it runs, and leaves that with its answer. Each move is atomic.
"""

import logging
from collections import Counter
from collections.abc import AsyncIterable, AsyncIterator, Iterable, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass
from enum import StrEnum
from functools import cache
from typing import NamedTuple

import msgspec
from msgspec import Struct

from common.queue.keys import Key, is_id
from common.queue.keyspace import BYTES_PER_CALL, ITEMS_PER_CALL, Keyspace
from common.queue.listing import Index, walk
from common.queue.messages import encode
from common.queue.refusals import raise_if_refused
from common.tenants import DEFAULT_NAME, Tenant

ID_PREFIX = "batch_"
# By prompt field.
ENDPOINTS = {
    "messages": "/v1/chat/completions",
    "prompt": "/v1/completions",
    "inputs": "/generate",
    "input": "/v1/responses",
}
EMBEDDINGS_ENDPOINT = "/v1/embeddings"  # its field is `input` too
DAMAGE = msgspec.DecodeError, KeyError, ValueError  # what a damaged record raises. It must not hide the others

log = logging.getLogger(__name__)


class BatchDataMissing(Exception):
    """Some of a batch job's lines or answers are gone. Either another API has ended it, or Redis has lost them."""


class BatchStatus(StrEnum):
    VALIDATING = "validating"
    IN_PROGRESS = "in_progress"
    FINALIZING = "finalizing"
    CANCELLING = "cancelling"
    COMPLETED = "completed"
    FAILED = "failed"
    EXPIRED = "expired"
    CANCELLED = "cancelled"

    @property
    def is_running(self) -> bool:
        return self in (BatchStatus.VALIDATING, BatchStatus.IN_PROGRESS)

    @property
    def is_final(self) -> bool:
        return self in (BatchStatus.COMPLETED, BatchStatus.FAILED, BatchStatus.EXPIRED, BatchStatus.CANCELLED)


class Outcome(StrEnum):
    COMPLETED = "completed"
    FAILED = "failed"


class BatchSpec(Struct, frozen=True):
    input_file_id: str
    endpoint: str
    completion_window: str
    metadata: dict[str, str] | None
    created_at: int
    expires_at: int
    pools: dict[str, str]  # by model id: what the API that took it served, the default first
    secret: str  # the ids of its jobs and files follow from this
    webhook_url: str | None = None
    tenant: str = DEFAULT_NAME
    served_names: dict[str, str] = {}  # by model id: the name under which another model may take its place


class BatchLine(Struct, frozen=True, array_like=True):
    number: int
    model_id: str
    custom_id: str | None
    text: str
    problem: str | None = None  # why it cannot be run
    is_named: bool = False  # its `model` is a name that was served when it was read, and does not stand for the default
    num_pieces: int = 0  # of a long line's text, which is kept apart, so that no call moves all of it
    webhook_url: str | None = None
    is_item: bool = False  # of a file that is not JSON Lines, so that its number is not the editor's


class Answer(NamedTuple):
    number: int
    outcome: Outcome
    line: bytes  # of the output or the error file
    not_run: bool = False  # it failed only because the batch job was cut short
    webhook_url: str | None = None


@dataclass(frozen=True)
class BatchJob:
    id: str
    spec: BatchSpec
    status: BatchStatus
    fields: Mapping[str, str]

    def count(self, field: str) -> int:
        return int(self.fields.get(field, 0))

    def time_of(self, status: BatchStatus) -> int | None:
        return self.count(f"time:{status}") or None

    @property
    def model_ids(self) -> list[str]:
        """The models that its lines ask for. Until those have been read, the default one."""
        asked_for = [model_id for model_id in self.spec.pools if f"waiting:{model_id}" in self.fields]
        return asked_for or list(self.spec.pools)[:1]

    def num_waiting(self, model_id: str) -> int:
        """Count a model's lines that have not been fed to the queue."""
        return self.count(f"waiting:{model_id}")


_decode_spec = msgspec.msgpack.Decoder(BatchSpec).decode
_decode_line = msgspec.msgpack.Decoder(BatchLine).decode


@cache  # once, though every sweep meets it
def _warn_of_damage(batch_id: str) -> None:
    log.warning("The record of %s cannot be read, so that batch job is left alone", batch_id)


class BatchStore(Keyspace):
    async def create(
        self,
        batch_id: str,
        spec: BatchSpec,
        ttl_s: int,
        size: int,
        max_total_bytes: int,
        max_tenant_bytes: int | None = None,
    ) -> None:
        """Create a batch job. Until it ends, its input's `size` and its answers count towards the files' bytes."""
        outcome = await self._run(
            "batch_create",
            batch_id=batch_id,
            tenant=spec.tenant,
            spec=encode(spec),
            ttl_s=str(ttl_s),
            input_bytes=size,
            max_total_bytes=float(max_total_bytes),
            max_tenant_bytes=max_tenant_bytes,
            new_work=True,
        )
        raise_if_refused(outcome)

    async def may_work_on(self, batch: BatchJob, pools: Mapping[str, str]) -> bool:
        """Say whether an API that serves these `pools` may work on a batch job, for now."""
        has_all_models = batch.spec.pools.keys() <= pools.keys()
        if not has_all_models:
            return False
        has_same_revisions = batch.spec.pools.items() <= pools.items()
        return bool(await self._run("batch_keep", batch_id=batch.id, has_same_revisions=has_same_revisions))

    async def get(self, batch_id: str) -> BatchJob | None:
        if not is_id(batch_id, ID_PREFIX):
            return None
        stored = await self.redis.hgetall(self.key(Key.BATCH, batch_id))
        if not stored:
            return None
        spec = _decode_spec(stored.pop(b"spec"))
        fields = {name.decode(): value.decode() for name, value in stored.items()}
        return BatchJob(batch_id, spec, BatchStatus(fields["status"]), fields)

    async def newest(self, tenant: Tenant, count: int, after: str | None = None) -> list[BatchJob]:
        """List up to `count` batch jobs, newest first, from the one that follows `after`. Forget any that expired."""
        indexes = [Index(self, self.index_key(Key.BATCHES, owner)) for owner in tenant.owners]
        ids = (id_ async for page in walk(indexes, after, newest_first=True) for id_ in page)
        batches: list[BatchJob] = []
        gone = []
        async for batch_id in ids:
            with suppress(*DAMAGE):
                if batch := await self.get(batch_id):
                    batches.append(batch)
                else:
                    gone.append(batch_id)
            if len(batches) == count:
                break
        if gone:
            for index in indexes:
                await self.redis.zrem(index.key, *gone)
        return batches

    async def unfinished(self) -> list[BatchJob]:
        ids = await self.redis.smembers(self.key(Key.OPEN_BATCHES))
        batches = [await self._get_if_readable(id_.decode(errors="replace")) for id_ in ids]
        return [batch for batch in batches if batch]

    async def _get_if_readable(self, batch_id: str) -> BatchJob | None:
        """Pass over a damaged record, so that it stops no other batch job."""
        try:
            return await self.get(batch_id)
        except DAMAGE:
            _warn_of_damage(batch_id)
            return None

    async def move(
        self,
        batch_id: str,
        old: Sequence[BatchStatus],
        new: BatchStatus,
        fields: Mapping[str, bytes | str | int],
        staged_id: str | None = None,
    ) -> None:
        """Change a batch job's status and set some fields. A staged list, if one is given, becomes its waiting lines.

        This does nothing unless the status is one of `old`: another API may have got there first.
        """
        names_and_values = []
        for name, value in fields.items():
            names_and_values.append(name.encode())
            names_and_values.append(value if isinstance(value, bytes) else str(value).encode())
        await self._run(
            "batch_move",
            batch_id=batch_id,
            old_statuses=old,
            new_status=new,
            is_final=new.is_final,
            fields=names_and_values,
            staged_id=staged_id,
        )

    async def begin(self, batch_id: str, lines: AsyncIterable[BatchLine]) -> None:
        """Store a batch job's lines as they come, and then put it in progress."""
        counts: Counter[str] = Counter()

        async def records() -> AsyncIterator[bytes]:
            async for line in lines:
                counts.update(["total", f"waiting:{line.model_id}"])
                is_long = len(line.text) > BYTES_PER_CALL
                yield encode(await self._store_pieces(batch_id, line) if is_long else line)

        staged_id = await self._stage(records(), new_work=True)
        await self.move(batch_id, [BatchStatus.VALIDATING], BatchStatus.IN_PROGRESS, counts, staged_id)

    async def _store_pieces(self, batch_id: str, line: BatchLine) -> BatchLine:
        """Store a line's text apart, and return the line without it."""
        starts = range(0, len(line.text), BYTES_PER_CALL)
        for index, start in enumerate(starts):
            name = f"{line.number}:{index}"
            piece = line.text[start : start + BYTES_PER_CALL].encode()
            await self._run_bulk("batch_piece", batch_id=batch_id, name=name, piece=piece, new_work=True)
        return msgspec.structs.replace(line, text="", num_pieces=len(starts))

    async def with_text(self, batch_id: str, line: BatchLine) -> BatchLine:
        """Return a line with its whole text, even if that is kept apart."""
        names = [f"{line.number}:{index}" for index in range(line.num_pieces)]
        pieces = [line.text]
        async for page in self._read_all(self.key(Key.BATCH_PIECES, batch_id), names):
            pieces += [piece.decode() for piece in page]
        return msgspec.structs.replace(line, text="".join(pieces), num_pieces=0)

    async def window(self, batch_id: str, size: int) -> dict[int, str | None]:
        """Top the window up to `size` lines, and return their numbers in order, each with its job if it has one."""
        pairs = None
        while pairs is None:
            pairs = await self._run_bulk("batch_window", batch_id=batch_id, size=size, max_bytes=BYTES_PER_CALL)
        job_ids = {int(number): job_id.decode() or None for number, job_id in pairs}
        return dict(sorted(job_ids.items()))

    async def lines(self, batch_id: str, numbers: Iterable[int]) -> AsyncIterator[list[BatchLine]]:
        """Read those of these lines that are still in the window, in pages."""
        async for page in self._read(self.key(Key.BATCH_WINDOW, batch_id), list(map(str, numbers))):
            yield [_decode_line(record) for record in page if record]

    async def assign(self, batch_id: str, number: int, job_id: str) -> bool:
        """Record which job runs a line. Return False if the line has already been answered."""
        return bool(await self._run("batch_assign", batch_id=batch_id, line_number=str(number), job_id=job_id))

    async def answer(self, batch_id: str, answers: Iterable[Answer]) -> None:
        """Store these answers, and take their lines out of the window. A line keeps its first answer."""
        answers = list(answers)
        lines = [
            {
                "number": str(each.number),
                "outcome": each.outcome,
                "not_run": each.not_run,
                "webhook_url": each.webhook_url,
            }
            for each in answers
        ]
        await self._run_bulk("batch_answer", batch_id=batch_id, lines=lines, answers=[each.line for each in answers])

    async def answers(self, batch: BatchJob, outcome: Outcome) -> AsyncIterator[bytes]:
        """Yield the text of the answers that have one outcome, in the order of their lines."""
        names = await self._answer_names(batch, outcome)
        async for page in self._read_all(self.key(Key.BATCH_ANSWERS, batch.id), names):
            yield b"".join(page)

    async def first_answer(self, batch: BatchJob, outcome: Outcome) -> bytes:
        """Return the answer of the first line that has this outcome. The batch job must have counted one."""
        names = await self._answer_names(batch, outcome)
        answer: bytes | None = await self.redis.hget(self.key(Key.BATCH_ANSWERS, batch.id), names[0])
        if answer is None:
            raise BatchDataMissing
        return answer

    async def _answer_names(self, batch: BatchJob, outcome: Outcome) -> list[str]:
        """List the fields that hold the answers with one outcome, in the order of their lines."""
        stored = await self.redis.hkeys(self.key(Key.BATCH_ANSWERS, batch.id))
        prefix = f"{outcome}:".encode()
        numbers = sorted(int(name.removeprefix(prefix)) for name in stored if name.startswith(prefix))
        if len(numbers) < batch.count(outcome):
            raise BatchDataMissing
        return [f"{outcome}:{number}" for number in numbers]

    async def _read(self, key: str, fields: Sequence[str]) -> AsyncIterator[list[bytes | None]]:
        """Yield the values of a hash's fields in pages, with None for one that is missing."""
        start = 0
        while wanted := fields[start : start + ITEMS_PER_CALL]:
            values = await self._run_bulk("batch_read", key=key, fields=wanted, max_bytes=BYTES_PER_CALL)
            start += len(values)
            yield values

    async def _read_all(self, key: str, fields: Sequence[str]) -> AsyncIterator[list[bytes]]:
        """Yield the values of fields that are there until the batch job ends."""
        async for page in self._read(key, fields):
            if None in page:
                raise BatchDataMissing
            yield [value for value in page if value]
