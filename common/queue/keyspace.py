"""The keys under one prefix, and the scripts that work on them."""

import secrets
from collections.abc import AsyncIterable, Collection, Iterator
from functools import cache
from importlib.resources import files
from typing import Any

from redis.asyncio import Redis
from redis.commands.core import AsyncScript

from common.queue import keys, messages
from common.queue.keys import Key

Argument = bytes | str | int

# A Redis that is out of memory refuses these. The rest still run, so that what was begun can end.
ADDING_SCRIPTS = ("enqueue", "batch_create")
DRAFT_TTL_S = 600


class Keyspace:
    def __init__(self, redis: Redis, id_: str = keys.SHARED) -> None:
        self.redis: Any = redis  # redis-py's annotations do not say that its asyncio client is awaited
        self.id = id_
        self._prefix = keys.prefix(id_)

    def key(self, key: Key, suffix: str = "") -> str:
        return f"{self._prefix}{key}{suffix}"

    async def _run(self, script: str, *arguments: Argument) -> Any:
        return await _script(self.redis, script)(keys=[self._prefix], args=arguments)

    async def _draft(self, groups: AsyncIterable[list[bytes]]) -> str:
        """Write a long list a little at a time, for a script to rename. If we die first, it expires."""
        draft = secrets.token_hex(16)
        async for items in groups:
            async with self.redis.pipeline() as transaction:
                transaction.rpush(self.key(Key.DRAFT, draft), *items).expire(self.key(Key.DRAFT, draft), DRAFT_TTL_S)
                await transaction.execute()
        return draft


def counted(items: Collection[Argument]) -> Iterator[Argument]:
    """A list as a script's `next_list` reads it."""
    yield len(items)
    yield from items


@cache
def _script(redis: Redis, name: str) -> AsyncScript:
    """A script gets the constants, and the functions in shared.lua, put before it."""
    folder = files(__package__) / "lua"
    names = ", ".join(f"{key.name} = KEYS[1] .. '{key}'" for key in Key)
    lines = [
        "#!lua" if name in ADDING_SCRIPTS else "#!lua flags=allow-oom",
        f"local KEY = {{{names}}}",
        f"local LEASE_MS, WATCH_MS = {messages.LEASE_S * 1000:.0f}, {messages.WATCH_S * 1000:.0f}",
        f"local LANES = {{{', '.join(repr(lane.value) for lane in messages.Lane)}}}",
        (folder / "shared.lua").read_text(),
        (folder / f"{name}.lua").read_text(),
    ]
    return redis.register_script("\n".join(lines))
