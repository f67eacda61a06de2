"""Frees a dead worker's sequences as soon as Redis has seen its connection close, long before its leases lapse."""

import asyncio
import time
from typing import NoReturn

from common.queue.claims import WorkerQueue
from common.queue.messages import LEASE_S
from common.redis.connection import Outages

INTERVAL_S = 0.15
ALONE_INTERVAL_S = 1.0  # while there is no other worker to watch
WORKERS_PER_INTERVAL = 4  # a look costs Redis as much as there are workers, so in a large pool each looks less often


class Reaper:
    """Listens on this worker's presence channel, by which the others know that it is connected."""

    def __init__(self, queue: WorkerQueue, outages: Outages) -> None:
        self._queue = queue
        self._outages = outages
        self._subscribed = asyncio.Event()
        self._paused_until = 0.0

    def on_subscribed(self) -> None:
        """Pause, since Redis may just have restarted, and the others need time to reconnect too."""
        self._paused_until = time.monotonic() + LEASE_S
        self._subscribed.set()

    def on_message(self, data: bytes) -> None:
        """Ignore a message. None is sent on this channel."""

    async def run(self) -> NoReturn:
        await self._subscribed.wait()
        while True:
            num_others = 0
            if time.monotonic() >= self._paused_until:
                with self._outages.tolerated():
                    num_others = await self._queue.reap()
            interval_s = INTERVAL_S * max(1, num_others / WORKERS_PER_INTERVAL)
            await asyncio.sleep(interval_s if num_others else ALONE_INTERVAL_S)
