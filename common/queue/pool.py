"""One pool's keys and scripts: the base of the API's side of the queue and the worker's."""

from functools import cache
from importlib.resources import files
from typing import Any

from redis.asyncio import Redis

from common.queue import keys
from common.queue.keys import Key
from common.queue.messages import (
    LEASE_S,
    WATCH_S,
    PoolRecord,
    WorkerStatus,
    decode_pool_record,
    decode_worker_status,
)


class Pool:
    def __init__(self, redis: Redis, pool_id: str) -> None:
        self.redis = redis
        self.id = pool_id
        self._prefix = keys.prefix(pool_id)
        self._script = cache(lambda name: redis.register_script(_source(name)))

    def key(self, key: Key, suffix: str = "") -> str:
        return f"{self._prefix}{key}{suffix}"

    async def record(self) -> PoolRecord | None:
        """None until the pool's first worker has started."""
        data = await self.redis.get(self.key(Key.POOL))
        return decode_pool_record(data) if data else None

    async def workers(self) -> list[WorkerStatus]:
        return sorted((decode_worker_status(data) for data in await self._run("workers")), key=lambda w: w.id)

    async def _run(self, script: str, *arguments: bytes | str | int) -> Any:
        return await self._script(script)(keys=[self._prefix], args=arguments)


def _source(name: str) -> str:
    """A script gets the constants, and the functions in shared.lua, put before it."""
    folder = files(__package__) / "lua"
    names = ", ".join(f"{key.name} = KEYS[1] .. '{key}'" for key in Key)
    constants = f"local KEY, LEASE_MS, WATCH_MS = {{{names}}}, {LEASE_S * 1000:.0f}, {WATCH_S * 1000:.0f}"
    return "\n".join([constants, (folder / "shared.lua").read_text(), (folder / f"{name}.lua").read_text()])
