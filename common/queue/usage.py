"""Reads what tenants have used and what they hold. The scripts count both as they change a job."""

from collections.abc import Mapping, Sequence
from datetime import date, timedelta
from typing import NamedTuple

from common.queue.keys import Key
from common.queue.keyspace import ITEMS_PER_CALL, Keyspace
from common.queue.messages import Lane

COUNTERS = "requests", "prompt_tokens", "cached_tokens", "output_tokens"
EPOCH = date(1970, 1, 1)


class Count(NamedTuple):
    tenant: str
    day: date
    model: str
    counter: str
    amount: int


class Ledger(Keyspace):
    async def tenants(self) -> list[str]:
        """List those that have sent a request here."""
        return [name.decode() for name in await self.redis.smembers(self.key(Key.TENANTS))]

    async def counts(self, tenants: Sequence[str]) -> list[Count]:
        counts = []
        for start in range(0, len(tenants), ITEMS_PER_CALL):
            some = tenants[start : start + ITEMS_PER_CALL]
            async with self.redis.pipeline(transaction=False) as pipeline:
                for tenant in some:
                    pipeline.hgetall(self.key(Key.USAGE, tenant))
                hashes = await pipeline.execute()
            for tenant, fields in zip(some, hashes, strict=True):
                counts += [_decode_count(tenant, field, amount) for field, amount in fields.items()]
        return counts

    async def set_weights(self, weights: Mapping[str, float]) -> None:
        await self.redis.hset(self.key(Key.WEIGHTS), mapping=weights)

    async def output_tokens(self, tenant: str) -> int:
        return int(await self.redis.hget(self.key(Key.TENANT_OUTPUT), tenant) or 0)

    async def stored_bytes(self, tenant: str) -> int:
        return int(await self.redis.hget(self.key(Key.TENANT_BYTES), tenant) or 0)

    async def num_sequences(self, tenant: str, lane: Lane) -> int:
        """Count a tenant's sequences that are queued or running."""
        return int(await self.redis.hget(self.key(Key.TENANT_SEQUENCES, lane), tenant) or 0)

    async def sequences_by_tenant(self, lane: Lane) -> dict[str, int]:
        stored = await self.redis.hgetall(self.key(Key.TENANT_SEQUENCES, lane))
        return {tenant.decode(): int(count) for tenant, count in stored.items()}


def _decode_count(tenant: str, field: bytes, amount: bytes) -> Count:
    day, counter, model = field.decode().split(" ", 2)
    return Count(tenant, EPOCH + timedelta(days=int(day)), model, counter, int(amount))
