"""Files, as OpenAI's Files API has them."""

from collections.abc import AsyncIterable, AsyncIterator
from contextlib import suppress
from typing import NamedTuple

import msgspec
from msgspec import Struct
from redis.exceptions import RedisError

from common.queue.keys import Key, is_id
from common.queue.keyspace import BYTES_PER_CALL, Keyspace
from common.queue.listing import Index, walk
from common.queue.messages import encode
from common.queue.refusals import raise_if_refused
from common.tenants import DEFAULT_NAME, Tenant

ID_PREFIX = "file-"


class File(Struct, frozen=True):
    id: str
    filename: str
    purpose: str
    bytes: int
    created_at: int
    expires_at: int
    tenant: str = DEFAULT_NAME


class Staged(NamedTuple):
    """Content that is in Redis, but is not a file yet."""

    id: str
    num_bytes: int


_decode = msgspec.msgpack.Decoder(File).decode


class FileStore(Keyspace):
    async def upload(
        self, file: File, chunks: AsyncIterable[bytes], max_total_bytes: int, max_tenant_bytes: int | None = None
    ) -> None:
        """Store a user's file. If it would not fit, raise StoreFull or TooManyBytes before any of it is written."""
        outcome = await self._run(
            "file_reserve",
            file_id=file.id,
            tenant=file.tenant,
            file_bytes=file.bytes,
            max_total_bytes=float(max_total_bytes),
            max_tenant_bytes=max_tenant_bytes,
            new_work=True,
        )
        raise_if_refused(outcome)
        try:
            await self.add(file, await self.stage(chunks, new_work=True))
        except Exception:
            with suppress(RedisError):  # then the reservation is left to lapse
                await self.delete(file)
            raise

    async def stage(self, chunks: AsyncIterable[bytes], *, new_work: bool) -> Staged:
        """Write a file's content, from one chunk or more."""
        num_bytes = 0

        async def small_chunks() -> AsyncIterator[bytes]:
            nonlocal num_bytes
            async for chunk in chunks:
                num_bytes += len(chunk)
                for start in range(0, len(chunk), BYTES_PER_CALL):
                    yield chunk[start : start + BYTES_PER_CALL]

        staged_id = await self._stage(small_chunks(), new_work=new_work)
        return Staged(staged_id, num_bytes)

    async def add(self, file: File, content: Staged) -> None:
        """Make staged content a file, unless that is already there."""
        await self._run(
            "file_add",
            file_id=file.id,
            tenant=file.tenant,
            staged_id=content.id,
            record=encode(file),
            file_bytes=file.bytes,
            expires_at=str(file.expires_at),
        )

    async def get(self, file_id: str) -> File | None:
        if not is_id(file_id, ID_PREFIX):
            return None
        record = await self.redis.get(self.key(Key.FILE, file_id))
        return _decode(record) if record else None

    async def listed(
        self, tenant: Tenant, count: int, after: str | None, purpose: str | None, *, newest_first: bool
    ) -> list[File]:
        """List up to `count` files, from the one that follows `after`. A `purpose` of None stands for any."""
        files: list[File] = []
        indexes = [Index(self, self.index_key(Key.FILES, owner)) for owner in tenant.owners]
        async for ids in walk(indexes, after, newest_first=newest_first):
            records = await self.redis.mget([self.key(Key.FILE, id_) for id_ in ids])
            stored = [_decode(record) for record in records if record]
            files += [file for file in stored if purpose in (None, file.purpose)]
            if len(files) >= count:
                break
        return files[:count]

    async def chunks(self, file: File) -> AsyncIterator[bytes]:
        """Yield a file's content. It stops short if the file is deleted meanwhile."""
        index = 0
        while chunk := await self.redis.lindex(self.key(Key.FILE_CHUNKS, file.id), index):
            yield chunk
            index += 1

    async def sweep(self) -> None:
        """Stop counting expired files, which would keep their tenants from storing jobs."""
        await self._run("file_sweep")

    async def delete(self, file: File) -> None:
        await self._run("file_delete", file_id=file.id)
