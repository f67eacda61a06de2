"""What spans the pools: the list of them, and idempotency keys."""

from common.queue.keys import Key, digest, pool_of_key, prefix
from common.queue.keyspace import Keyspace
from common.tenants import DEFAULT_NAME

SCAN_KEYS = 5000


class Directory(Keyspace):
    async def register(self, pool: str) -> None:
        await self.redis.sadd(self.key(Key.POOLS), pool)

    async def unregister(self, pool: str) -> None:
        await self.redis.sadd(self.key(Key.RETIRED_POOLS), pool)
        await self.redis.srem(self.key(Key.POOLS), pool)

    async def retired_pools(self) -> list[str]:
        """List the pools in which only their tenants' usage was left."""
        return [pool.decode() for pool in await self.redis.smembers(self.key(Key.RETIRED_POOLS))]

    async def discover(self) -> None:
        """Register every pool that has a queue. Version 0.1 registered only those with webhooks."""
        async for key in self.redis.scan_iter(f"{prefix('*')}{Key.QUEUE}*", count=SCAN_KEYS):
            await self.register(pool_of_key(key.decode()))

    async def pools(self) -> list[str]:
        """List the pools that an API serves, and those in which something is left."""
        return sorted(pool.decode() for pool in await self.redis.smembers(self.key(Key.POOLS)))

    async def first_use(self, tenant: str, key: str, id_: str, body: str, ttl_s: int) -> str | None:
        """Return the id that an idempotency key stands for, which is `id_` if the key is new.

        Return None if the key first came with another body.
        """
        record = f"{id_} {digest(body)}"
        earlier = await self.redis.set(self._idempotency_key(tenant, key), record, nx=True, get=True, ex=ttl_s)
        return _id_if_same_body(earlier, body) if earlier else id_

    async def earlier_use(self, tenant: str, key: str, body: str) -> str | None:
        """Return the id that an idempotency key stands for, if it has come before with this body."""
        earlier = await self.redis.get(self._idempotency_key(tenant, key))
        return _id_if_same_body(earlier, body) if earlier else None

    async def forget(self, tenant: str, key: str) -> None:
        await self.redis.delete(self._idempotency_key(tenant, key))

    def _idempotency_key(self, tenant: str, key: str) -> str:
        return self.key(Key.IDEMPOTENCY, digest(key) if tenant == DEFAULT_NAME else f"{tenant}:{digest(key)}")


def _id_if_same_body(record: bytes, body: str) -> str | None:
    id_, body_digest = record.decode().split()
    return id_ if body_digest == digest(body) else None
