"""The keys under one prefix, on which the scripts run."""

import asyncio
import secrets
from collections.abc import AsyncIterable, AsyncIterator
from contextlib import suppress
from typing import Any

from redis.asyncio import Redis
from redis.exceptions import RedisError

from common.queue import keys
from common.queue.keys import Key
from common.queue.scripts import load_script, pack_arguments
from common.redis.cluster import client_for
from common.tenants import DEFAULT_NAME

# Redis serves nobody else while it runs a call and syncs it to disk, so bulk goes in calls of about this size.
BYTES_PER_CALL = 256 * 1024
ITEMS_PER_CALL = 256


class Keyspace:
    def __init__(self, redis: Redis, id_: str = keys.SHARED) -> None:
        self.id = id_
        self._prefix = keys.prefix(id_)
        self.redis: Any = client_for(redis, self._prefix)  # redis-py's annotations do not say that it is awaited
        self._bulk_lock = asyncio.Lock()

    def key(self, key: Key, suffix: str = "") -> str:
        return f"{self._prefix}{key}{suffix}"

    def index_key(self, key: Key, tenant: str) -> str:
        """Name a tenant's own list of something."""
        return self.key(key) if tenant == DEFAULT_NAME else self.key(key, f":{tenant}")

    async def _run(self, script_name: str, /, *, new_work: bool = False, **arguments: object) -> Any:
        """Run a script from lua/ with named arguments.

        A Redis that is out of memory refuses `new_work`. The rest still runs, so that what was begun can end.
        """
        script = load_script(self.redis, script_name, new_work)
        return await script(keys=[self._prefix], args=pack_arguments(arguments))

    async def _run_bulk(self, script_name: str, /, *, new_work: bool = False, **arguments: object) -> Any:
        """Run a script that moves bulk. These take turns, or many at once would fill Redis's time and our pool."""
        async with self._bulk_lock:
            return await self._run(script_name, new_work=new_work, **arguments)

    async def _stage(self, items: AsyncIterable[bytes], *, new_work: bool) -> str:
        """Write a long list a little at a time under a temporary key, and return its id, for a script to rename it."""
        staged_id = secrets.token_hex(16)
        length = 0
        try:
            async for group in _in_groups(items):
                await self._run_bulk("stage", staged_id=staged_id, offset=length, items=group, new_work=new_work)
                length += len(group)
        except BaseException:  # a caller that hangs up cancels it
            await self._discard_staged(staged_id)
            raise
        return staged_id

    async def _discard_staged(self, staged_id: str) -> None:
        with suppress(RedisError):  # then it is left to expire
            await self.redis.unlink(self.key(Key.STAGED, staged_id))


async def _in_groups(items: AsyncIterable[bytes]) -> AsyncIterator[list[bytes]]:
    """Gather items into groups that each fill a call."""
    group = []
    num_bytes = 0
    async for item in items:
        group.append(item)
        num_bytes += len(item)
        if num_bytes >= BYTES_PER_CALL or len(group) == ITEMS_PER_CALL:
            yield group
            group = []
            num_bytes = 0
    if group:
        yield group
