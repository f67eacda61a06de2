"""All of a process's subscriptions, on one connection.

redis-py's PubSub lets whichever task touches it reconnect, and does not say which subscription an
acknowledgement is for. Here one task owns the connection.
"""

import asyncio
from collections import deque
from contextlib import suppress
from typing import Any, NoReturn, Protocol

from redis.asyncio import Redis
from redis.exceptions import RedisError

from common.queue.connection import TIMEOUT_S, Outages


class Listener(Protocol):
    def on_subscribed(self) -> None:
        """Called again after each reconnect. Whatever was published before this call may have been missed."""

    def on_message(self, data: bytes) -> None:
        """Must not block."""


class Subscriber:
    def __init__(self, redis: Redis, outages: Outages) -> None:
        self._redis = redis
        self._outages = outages
        self._listeners: dict[bytes, set[Listener]] = {}
        self._commands: list[tuple[bytes, ...]] = []
        self._has_commands = asyncio.Event()
        self._unconfirmed: deque[Listener] = deque()  # Redis acknowledges in order

    def subscribe(self, channel: str, listener: Listener) -> None:
        self._listeners.setdefault(channel.encode(), set()).add(listener)
        self._ask(channel.encode(), listener)

    def unsubscribe(self, channel: str, listener: Listener) -> None:
        name = channel.encode()
        self._listeners[name].remove(listener)
        if not self._listeners[name]:
            del self._listeners[name]
            self._send(b"UNSUBSCRIBE", name)

    async def run(self) -> NoReturn:
        while True:
            self._commands.clear()
            self._unconfirmed.clear()
            for channel, listeners in self._listeners.items():
                for listener in listeners:
                    self._ask(channel, listener)
            connection = self._redis.connection_pool.make_connection()
            try:
                with self._outages.tolerated():
                    await self._use(connection)
            finally:
                with suppress(RedisError):
                    await connection.disconnect(nowait=True)
            await self._outages.back_off()

    def _ask(self, channel: bytes, listener: Listener) -> None:
        self._unconfirmed.append(listener)
        self._send(b"SUBSCRIBE", channel)

    def _send(self, *command: bytes) -> None:
        self._commands.append(command)
        self._has_commands.set()

    async def _use(self, connection: Any) -> None:
        await connection.connect()
        try:
            async with asyncio.TaskGroup() as tasks:
                tasks.create_task(self._write(connection))
                tasks.create_task(self._read(connection))
        except* RedisError as errors:
            raise errors.exceptions[0] from None

    async def _write(self, connection: Any) -> NoReturn:
        while True:
            with suppress(TimeoutError):
                async with asyncio.timeout(TIMEOUT_S / 2):
                    await self._has_commands.wait()
            self._has_commands.clear()
            # With a ping to answer, a connection is silent only if it is dead, and then the read times out.
            commands, self._commands = self._commands or [(b"PING",)], []
            await connection.send_packed_command(connection.pack_commands(commands), check_health=False)

    async def _read(self, connection: Any) -> NoReturn:
        while True:
            match await connection.read_response():
                case [b"message", channel, data]:
                    for listener in self._listeners.get(channel, ()):
                        listener.on_message(data)
                case [b"subscribe", *_]:
                    self._unconfirmed.popleft().on_subscribed()
