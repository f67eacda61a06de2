"""Keeps the engine's adapters in step with the pool's list of live ones.

An adapter is also loaded when a sequence needs it: the job may be ahead of the list, or have been queued before a drop.
"""

import asyncio
import logging
from collections.abc import Callable, Collection, Iterable
from concurrent.futures import Executor
from typing import NamedTuple

from redis.exceptions import RedisError

from common.errors import StartupError, first_line
from common.queue.adapters import Adapters
from common.queue.claims import Claim
from common.redis.connection import RETRY_S
from worker.loading.engine import LoadedEngine
from worker.weights.lora import Adapter

log = logging.getLogger(__name__)


class _Opened(NamedTuple):
    key: str
    adapter: Adapter
    added: asyncio.Future[None]


class LiveAdapters:
    def __init__(self, loaded: LoadedEngine, store: Adapters, on_change: Callable[[], None]) -> None:
        """`on_change` is called whenever `apply_changes` has something to do."""
        self.loaded: set[str] = set()
        self.errors: dict[str, str] = {}
        self._fixed = loaded.adapters  # those of --lora-adapters
        self._slots = loaded.adapter_slots
        self._store = store
        self._on_change = on_change
        self._listed: set[str] = set()
        self._loading: dict[str, asyncio.Task[str | None]] = {}
        self._opened: list[_Opened] = []

    def follow(self, keys: Collection[str]) -> None:
        """Start to load what is new on the list. What has failed is tried again only for a sequence."""
        self._listed = set(keys)
        self.errors = {key: error for key, error in self.errors.items() if key in self._listed}
        for key in self._listed - self.loaded - self.errors.keys():
            self._start(key)
        if self.loaded - self._listed:
            self._on_change()

    def lacks(self, key: str | None) -> bool:
        return key is not None and key not in self._fixed and key not in self.loaded

    async def wait_for(self, key: str) -> str | None:
        """Load an adapter, and return why that failed, if it did."""
        return await asyncio.shield(self._start(key)) if self.lacks(key) else None

    async def apply_changes(self, claims: Iterable[Claim], engine_thread: Executor) -> None:
        """Add what has been opened, and drop what is neither listed nor in use. Call it between two steps."""
        if not self._slots:
            return
        event_loop = asyncio.get_running_loop()
        if unlisted := self.loaded - self._listed:
            for key in unlisted.difference(claim.request.adapter for claim in claims):
                self.loaded.remove(key)
                await event_loop.run_in_executor(engine_thread, self._slots.remove, key)
                log.info("Dropped the adapter %s", key)
        while self._opened:
            key, adapter, added = self._opened.pop()
            try:
                await event_loop.run_in_executor(engine_thread, self._slots.add, key, adapter)
            except StartupError as error:
                added.set_exception(error)
            else:
                self.loaded.add(key)
                added.set_result(None)

    def _start(self, key: str) -> asyncio.Task[str | None]:
        if key not in self._loading:
            self._loading[key] = asyncio.create_task(self._try_to_load(key))
        return self._loading[key]

    async def _try_to_load(self, key: str) -> str | None:
        try:
            await self._load(key)
        except Exception as error:  # the Hub's client and the files' readers raise anything
            cause = self.errors[key] = first_line(error)
            log.error("The adapter %s cannot be loaded: %s", key, cause)
            return cause
        finally:
            del self._loading[key]
        self.errors.pop(key, None)
        log.info("Loaded the adapter %s", key)
        return None

    async def _load(self, key: str) -> None:
        if not self._slots:
            raise StartupError("adapters need a model that generates on our decoder")
        while True:
            try:
                record = await self._store.find(key)
                break
            except RedisError:
                await asyncio.sleep(RETRY_S)
        if record is None:
            raise StartupError("this worker does not have the adapter")
        adapter = await asyncio.to_thread(self._slots.open, record)
        added = asyncio.get_running_loop().create_future()
        self._opened.append(_Opened(key, adapter, added))
        self._on_change()
        await added
