"""All of a process's subscriptions, on one connection, or in a cluster on one for each hash slot.

redis-py's PubSub lets whichever task touches it reconnect, and does not say which subscription an
acknowledgement is for. Here one task owns the connection.
"""

import asyncio
from collections import Counter, deque
from contextlib import suppress
from typing import Any, NoReturn, Protocol

from redis.asyncio import Redis
from redis.exceptions import ConnectionError as ConnectionLost
from redis.exceptions import RedisError
from redis.exceptions import TimeoutError as RedisTimeout

from common.redis.cluster import client_for, is_cluster
from common.redis.connection import TIMEOUT_S, Outages

BACKLOG_BYTES = 4 << 20


class Listener(Protocol):
    def on_subscribed(self) -> None:
        """Learn that the subscription is in force, also after a reconnect. Earlier messages may have been missed."""

    def on_message(self, data: bytes) -> None:
        """Take a message, without blocking."""


class Subscriptions:
    def __init__(self, redis: Redis, outages: Outages) -> None:
        self._redis = redis
        self._outages = outages
        self._subscribers: dict[Redis, _Subscriber] = {}
        self._has_new_subscriber = asyncio.Event()

    def subscribe(self, channel: str, listener: Listener) -> None:
        client = client_for(self._redis, channel)
        if client not in self._subscribers:
            self._subscribers[client] = _Subscriber(client, self._outages)
            self._has_new_subscriber.set()
        self._subscribers[client].subscribe(channel, listener)

    def unsubscribe(self, channel: str, listener: Listener) -> None:
        self._subscribers[client_for(self._redis, channel)].unsubscribe(channel, listener)

    async def run(self) -> NoReturn:
        """Deliver the messages of every connection."""
        num_running = 0
        async with asyncio.TaskGroup() as tasks:
            while True:
                self._has_new_subscriber.clear()
                for subscriber in list(self._subscribers.values())[num_running:]:
                    tasks.create_task(subscriber.run())
                    num_running += 1
                await self._has_new_subscriber.wait()


class _Subscriber:
    """The subscriptions on one connection."""

    def __init__(self, redis: Redis, outages: Outages) -> None:
        self._redis = redis
        self._outages = outages
        self._listeners: dict[bytes, set[Listener]] = {}
        self._commands: list[tuple[bytes, ...]] = []
        self._has_commands = asyncio.Event()
        self._unconfirmed: deque[Listener] = deque()  # Redis acknowledges in order
        self._leaving: Counter[bytes] = Counter()  # the channels whose unsubscription is not acknowledged yet
        self._heard = False
        self._sharded = b"S" if is_cluster(redis) else b""  # starts the names of the commands

    def subscribe(self, channel: str, listener: Listener) -> None:
        self._listeners.setdefault(channel.encode(), set()).add(listener)
        self._ask(channel.encode(), listener)

    def unsubscribe(self, channel: str, listener: Listener) -> None:
        name = channel.encode()
        self._listeners[name].remove(listener)
        if not self._listeners[name]:
            del self._listeners[name]
            self._leaving[name] += 1
            self._send(self._sharded + b"UNSUBSCRIBE", name)

    async def run(self) -> NoReturn:
        """Deliver messages, and reconnect whenever the connection fails."""
        while True:
            self._subscribe_afresh()
            connection = self._redis.connection_pool.make_connection()
            try:
                with self._outages.tolerated():
                    await self._use(connection)
            finally:
                with suppress(RedisError):
                    await connection.disconnect(nowait=True)
            await self._outages.back_off()

    def _subscribe_afresh(self) -> None:
        """Drop what was meant for the last connection, and ask for every subscription again."""
        self._commands.clear()
        self._unconfirmed.clear()
        self._leaving.clear()
        for channel, listeners in self._listeners.items():
            for listener in listeners:
                self._ask(channel, listener)

    def _ask(self, channel: bytes, listener: Listener) -> None:
        self._unconfirmed.append(listener)
        self._send(self._sharded + b"SUBSCRIBE", channel)

    def _send(self, *command: bytes) -> None:
        self._commands.append(command)
        self._has_commands.set()

    async def _use(self, connection: Any) -> None:
        """Write, read and ping on a new connection, until one of those fails."""
        await connection.connect()
        connection.socket_timeout = None  # a timer for each message would cost too much: `_ping` stands in
        # When we fall behind, take in the whole backlog, so that each client's share of it goes out in one write.
        connection._reader._limit = BACKLOG_BYTES
        try:
            async with asyncio.TaskGroup() as tasks:
                tasks.create_task(self._write(connection))
                tasks.create_task(self._read(connection))
                tasks.create_task(self._ping())
        except* RedisError as errors:
            raise errors.exceptions[0] from None

    async def _write(self, connection: Any) -> NoReturn:
        while True:
            await self._has_commands.wait()
            self._has_commands.clear()
            commands = self._commands
            self._commands = []
            await connection.send_packed_command(connection.pack_commands(commands), check_health=False)

    async def _read(self, connection: Any) -> NoReturn:
        while True:
            reply = await connection.read_response()
            self._heard = True
            if reply[0] in (b"message", b"smessage"):
                _, channel, data = reply
                for listener in self._listeners.get(channel, ()):
                    listener.on_message(data)
            elif reply[0] in (b"subscribe", b"ssubscribe"):
                self._unconfirmed.popleft().on_subscribed()
            elif reply[0] in (b"unsubscribe", b"sunsubscribe"):
                self._note_unsubscribed(reply[1])

    def _note_unsubscribed(self, channel: bytes) -> None:
        if channel not in self._leaving:  # a node ends the subscriptions of a slot that it has given away
            raise ConnectionLost("a channel's slot has moved to another node")
        self._leaving[channel] -= 1
        if not self._leaving[channel]:
            del self._leaving[channel]

    async def _ping(self) -> NoReturn:
        while True:
            self._heard = False
            self._send(b"PING")
            await asyncio.sleep(TIMEOUT_S)
            if not self._heard:
                raise RedisTimeout("no answer to a ping")
