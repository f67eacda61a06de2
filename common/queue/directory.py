"""What spans the pools: the list of them, and idempotency keys."""

from common.queue.keys import Key, digest
from common.queue.keyspace import Keyspace


class Directory(Keyspace):
    async def register(self, pool: str) -> None:
        await self.redis.sadd(self.key(Key.POOLS), pool)

    async def pools(self) -> list[str]:
        """Those that may owe a webhook, even if no API serves them any more."""
        return [pool.decode() for pool in await self.redis.smembers(self.key(Key.POOLS))]

    async def first_use(self, key: str, id_: str, body: str, ttl_s: int) -> str | None:
        """The id that an idempotency key stands for: `id_`, if it is new. None if it came with another body."""
        ours = f"{id_} {digest(body)}".encode()
        first = await self.redis.set(self.key(Key.IDEMPOTENCY, digest(key)), ours, nx=True, get=True, ex=ttl_s)
        first_id, first_body = (first or ours).decode().split()
        return str(first_id) if first_body == digest(body) else None

    async def forget(self, key: str) -> None:
        await self.redis.delete(self.key(Key.IDEMPOTENCY, digest(key)))
