"""Chooses a model's pool. Each pool is owned by one identity, so that no two models share one."""

import asyncio
import json
from collections.abc import Mapping, Sequence
from typing import NamedTuple, NoReturn

from redis.asyncio import Redis

from common.errors import StartupError
from common.queue.keys import Key, pool_id
from common.queue.keyspace import Keyspace
from common.redis.connection import Outages

RENEWAL_S = 1.0


class PoolLost(StartupError):
    def __init__(self, pool: str) -> None:
        super().__init__(f"pool {pool} now belongs to another model: start this process again, and it takes its own")


class PoolInfo(NamedTuple):
    """What changes while a pool runs. The limit and `adapters` are the last workers' while there are none."""

    max_total_tokens: int | None  # of a sequence. None before the first worker
    adapters: tuple[str, ...]  # the names in --lora-adapters
    live_adapters: dict[str, str]  # the key of each, by its name
    num_partitions: int


class Pool(Keyspace):
    """What belongs to a whole pool, and is kept in its first partition."""

    async def take(self, identity: str, *, only_if_used: bool = False, num_partitions: int = 1) -> bool:
        """Own the pool if nobody does, and return whether it now belongs to `identity`."""
        is_ours = await self._run(
            "take_pool", identity=identity, only_if_used=only_if_used, num_partitions=num_partitions
        )
        return bool(is_ours)

    async def read_info(self) -> PoolInfo:
        fields = "max_total_tokens", "adapters", "live_adapters", "partitions"
        limit, adapters, live_adapters, num_partitions = await self.redis.hmget(self.key(Key.POOL), *fields)
        return PoolInfo(
            max_total_tokens=int(limit) if limit else None,
            adapters=tuple(json.loads(adapters or "{}")),
            live_adapters=dict(sorted(json.loads(live_adapters or "{}").items())),
            num_partitions=int(num_partitions or 1),
        )


async def join_pool(redis: Redis, identity: str, former_identities: Sequence[str], num_partitions: int = 1) -> str:
    """Return the id of the pool that belongs to `identity`, after taking one if there is none."""
    usual = pool_id(identity)
    # A model with rope flags may have inherited the pool whose id is the usual one of that model without them.
    spare = pool_id(f"{identity} again")
    # A pool that is in use comes first, since it may hold jobs.
    for pool in *map(pool_id, former_identities), spare:
        if await Pool(redis, pool).take(identity, only_if_used=True, num_partitions=num_partitions):
            return pool
    for pool in usual, spare:
        if await Pool(redis, pool).take(identity, num_partitions=num_partitions):
            return pool
    raise StartupError(f"pools {usual} and {spare} both belong to other models: give --redis-url another database")


async def keep_pools(redis: Redis, identities: Mapping[str, str], num_partitions: int, outages: Outages) -> NoReturn:
    """Own these pools again whenever Redis has been emptied, so that processes that start later join the same ones."""
    while True:
        await asyncio.sleep(RENEWAL_S)
        with outages.tolerated():
            for pool, identity in identities.items():
                if not await Pool(redis, pool).take(identity, num_partitions=num_partitions):
                    raise PoolLost(pool)
