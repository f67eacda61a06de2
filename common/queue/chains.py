"""Jobs that keep their input, so that a later one can go on from them. Each has only what it added to its chain."""

from collections.abc import AsyncIterator
from typing import NamedTuple

from common.queue.keys import Key
from common.queue.keyspace import BYTES_PER_CALL, Keyspace


class KeptInput(NamedTuple):
    data: bytes
    previous_id: str | None  # of the job that it goes on from, which may be in another pool


class Link(NamedTuple):
    job_id: str
    previous_id: str | None
    input: bytes
    output: bytes | None  # is there once a later job has gone on from it


async def pieces_of(data: bytes) -> AsyncIterator[bytes]:
    for offset in range(0, len(data), BYTES_PER_CALL):
        yield data[offset : offset + BYTES_PER_CALL]


class ChainReader(Keyspace):
    async def read_links(self, job_id: str, keep_s: int | None) -> list[Link]:
        """Read a job and some of those before it, the latest first. None if it is gone or has kept no input.

        With `keep_s`, each is kept for at least that long from now.
        """
        rows = await self._run("chain_read", job_id=job_id, keep_s=keep_s and str(keep_s), page_bytes=BYTES_PER_CALL)
        links = []
        for id_, previous_id, output, num_pieces, first_piece in rows:
            pieces = [first_piece]
            for number in range(1, num_pieces):
                pieces += await self.redis.lrange(self.key(Key.INPUT, id_.decode()), number, number)
            if len(pieces) < num_pieces:  # it was erased meanwhile
                break
            links.append(Link(id_.decode(), previous_id and previous_id.decode(), b"".join(pieces), output))
        return links

    async def keeps_input(self, job_id: str) -> bool:
        return bool(await self.redis.exists(self.key(Key.INPUT, job_id)))

    async def read_output(self, job_id: str) -> bytes | None:
        output: bytes | None = await self.redis.hget(self.key(Key.JOB, job_id), "output")
        return output

    async def save_output(self, job_id: str, output: bytes) -> None:
        """Store what an ended job's log says, so that its chain is read without folding every log again."""
        await self._run("chain_output", job_id=job_id, output=output, new_work=True)
