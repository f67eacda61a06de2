"""A pool's adapters: those of the workers' --lora-adapters, and the live ones that admins add and drop."""

import msgspec

from common.adapters import AdapterFiles, LiveAdapter
from common.queue.keys import Key
from common.queue.keyspace import Keyspace
from common.queue.messages import encode


class Adapters(Keyspace):
    async def describe_adapter(self, name: str) -> AdapterFiles | None:
        """Return the files of one of --lora-adapters, or None if no worker has published an adapter so named."""
        stored = await self._run("adapter_files", name=name)
        return msgspec.msgpack.decode(stored, type=AdapterFiles) if stored else None

    async def add(self, adapter: LiveAdapter) -> str:
        """List a live adapter, unless its name is taken. Return the key that the name now stands for."""
        key: bytes = await self._run(
            "adapter_add", name=adapter.name, key=adapter.key, record=encode(adapter), new_work=True
        )
        return key.decode()

    async def drop(self, name: str, key: str) -> None:
        """Take a live adapter off the list. Workers can still find it, for the jobs that are already queued."""
        await self._run("adapter_drop", name=name, key=key)

    async def find(self, key: str) -> LiveAdapter | None:
        stored = await self.redis.get(self.key(Key.ADAPTER, key))
        return msgspec.msgpack.decode(stored, type=LiveAdapter) if stored else None
