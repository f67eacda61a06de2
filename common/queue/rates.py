"""A tenant's limits a minute, as token buckets that all APIs share."""

from collections.abc import Collection, Iterable, Mapping
from typing import NamedTuple

from common.queue.keys import Key
from common.queue.keyspace import Keyspace
from common.queue.scripts import by_name


class Bucket(NamedTuple):
    limit: int  # what it holds, and gains in a minute
    cost: int  # of this call

    @property
    def needed(self) -> int:
        """The level from which it pays. A cost over the limit takes a full bucket into debt, or it could never run."""
        return max(1, min(self.cost, self.limit))

    def seconds_to_gain(self, amount: float) -> float:
        return max(0.0, 60 * amount / self.limit)


class Rates(Keyspace):
    async def take(
        self, tenant: str, buckets: Mapping[str, Bucket], deciding: Collection[str], outputs: Mapping[str, int]
    ) -> tuple[bool, dict[str, float]]:
        """Pay from all buckets, unless one of those `deciding` is too low. Return whether it did, and their levels.

        `outputs` has the tenant's total of output tokens in each partition. What they have grown by is paid first.
        """
        described = {
            name: bucket._asdict() | {"needed": bucket.needed if name in deciding else None}
            for name, bucket in buckets.items()
        }
        reply = by_name(await self._run("rate", tenant=tenant, buckets=described, outputs=outputs))
        return bool(reply["is_taken"]), {name: float(level) for name, level in by_name(reply["levels"]).items()}

    async def forget_tokens(self, tenants: Iterable[str]) -> None:
        """Drop the buckets of tenants that have no limit on tokens, so that a later one finds nothing owed."""
        async with self.redis.pipeline(transaction=False) as pipeline:
            for tenant in tenants:
                pipeline.hdel(self.key(Key.RATES, tenant), "tokens")
            await pipeline.execute()
