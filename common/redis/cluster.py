"""Redis Cluster: `redis+cluster://:password@host:6379,host:6379`.

All the keys of a call are in one hash slot. So each slot in use gets a plain client, which connects to its master.
"""

import asyncio
import time
from collections import deque
from collections.abc import Awaitable, Callable
from typing import Any, TypeVar
from urllib.parse import urlsplit
from weakref import WeakSet

from redis.asyncio import Connection, Redis, SSLConnection
from redis.asyncio.connection import parse_url
from redis.asyncio.retry import Retry
from redis.backoff import NoBackoff
from redis.crc import key_slot
from redis.exceptions import AuthenticationError, RedisError, ResponseError
from redis.exceptions import ConnectionError as ConnectionLost
from redis.exceptions import TimeoutError as RedisTimeout

from common.redis.cancellable import cancellable
from common.redis.failover import follow_master
from common.redis.pool import FairPool

DEFAULT_PORT = 6379
LOOKUP_TIMEOUT_S = 1.0  # then the next node is asked
MIGRATION_WAIT_S = 5.0
MIGRATION_POLL_S = 0.05

Address = tuple[str, int]
T = TypeVar("T")


class SlotMoving(ConnectionLost):
    """The node has not run the command, since its slot has left or is leaving."""


class SlotClient(Redis):
    owner: "Cluster"

    async def aclose(self, close_connection_pool: bool | None = None) -> None:
        """Close the connections of all slots."""
        for client in self.owner.clients.values():
            await client.connection_pool.disconnect()


def client_for(redis: Redis, key: str) -> Redis:
    """Return the client that reaches a key or a channel. Without a cluster, that is `redis` itself."""
    return redis.owner.client_for(key_slot(key.encode())) if isinstance(redis, SlotClient) else redis


def is_cluster(redis: Redis) -> bool:
    return isinstance(redis, SlotClient)


class Cluster:
    def __init__(self, url: str, **options: Any) -> None:
        """`rediss+cluster` is with TLS. The URL names some of the nodes, and its query may have redis-py's options."""
        parts = urlsplit(url)
        credentials, _, hosts = parts.netloc.rpartition("@")
        if not hosts or parts.path.strip("/") not in ("", "0"):
            raise ValueError("a cluster needs a host, and has only database 0")
        seeds = [urlsplit(f"//{host}") for host in hosts.split(",")]
        self.clients: dict[int, SlotClient] = {}
        self._seeds = [(seed.hostname or "", seed.port or DEFAULT_PORT) for seed in seeds]
        self._nodes = deque(self._seeds)  # in the order in which they are asked
        self._options: dict[str, Any] = options | dict(parse_url(f"redis://{credentials}@/?{parts.query}"))
        self._connection_class = cancellable(SSLConnection if parts.scheme.startswith("rediss") else Connection)

    def client_for(self, slot: int) -> SlotClient:
        if slot not in self.clients:
            retry = _WaitForMigration(NoBackoff(), 1, (ConnectionLost,))
            pool = FairPool(connection_class=self._connection_class_for(slot), **self._options | {"retry": retry})
            follow_master(pool)
            self.clients[slot] = SlotClient(connection_pool=pool)
            self.clients[slot].owner = self
        return self.clients[slot]

    async def node_infos(self) -> list[dict[str, Any]]:
        """Read the INFO of each known node that answers. Replicas count, since any may become a master."""
        replies = await asyncio.gather(*(self._ask(address, "INFO") for address in self._nodes), return_exceptions=True)
        parse: Any = self.client_for(slot=0).response_callbacks["INFO"]
        return [parse(reply) for reply in replies if not isinstance(reply, BaseException)]

    def _connection_class_for(self, slot: int) -> type[Connection]:
        cluster = self
        connections: WeakSet[Connection] = WeakSet()

        class ToSlot(self._connection_class):  # type: ignore[name-defined,misc]
            async def connect(self) -> None:
                if not self.is_connected:
                    self.host, self.port = await cluster._find_master(slot)
                    connections.add(self)
                await super().connect()

            async def read_response(self, *arguments: Any, **options: Any) -> Any:
                try:
                    return await super().read_response(*arguments, **options)
                except ResponseError as error:
                    code, _, _ = str(error).partition(" ")
                    # ASK is not followed: a script would run on a node that has only some of its keys so far.
                    if code not in ("MOVED", "ASK", "TRYAGAIN", "CLUSTERDOWN"):
                        raise
                    await self.disconnect(nowait=True)
                    cluster._nodes.rotate(-1)  # the node that led here may be out of date
                    if code == "CLUSTERDOWN":
                        raise ConnectionLost("the cluster is down") from error
                    if code == "MOVED":
                        _close_all_to((self.host, self.port), connections)
                    raise SlotMoving(f"slot {slot} is moving to another node") from error

        return ToSlot

    async def _find_master(self, slot: int) -> Address:
        """Ask one node after another where a slot is."""
        failure: RedisError = ConnectionLost(f"no node serves slot {slot}")
        for address in list(self._nodes):
            try:
                ranges = await self._ask(address, "CLUSTER", "SLOTS")
            except AuthenticationError:
                raise
            except (ConnectionLost, RedisTimeout) as error:
                failure = error
                ranges = []
            for first, last, master, *_ in ranges:
                if first <= slot <= last:
                    self._remember([_address_of(node, address) for _, _, *nodes in ranges for node in nodes])
                    return _address_of(master, address)
            if self._nodes[0] == address:
                self._nodes.rotate(-1)
        raise failure

    async def _ask(self, address: Address, *command: str) -> Any:
        host, port = address
        timeouts = {"socket_timeout": LOOKUP_TIMEOUT_S, "socket_connect_timeout": LOOKUP_TIMEOUT_S}
        options: dict[str, Any] = self._options | timeouts | {"host": host, "port": port}
        connection = self._connection_class(**options)
        try:
            await connection.send_command(*command)
            return await connection.read_response()
        finally:
            await connection.disconnect(nowait=True)

    def _remember(self, addresses: list[Address]) -> None:
        """Keep the cluster's present nodes to ask, and those of the URL."""
        wanted = {*self._seeds, *addresses}
        kept = [address for address in self._nodes if address in wanted]
        self._nodes = deque([*kept, *wanted.difference(kept)])


def _address_of(node: list[Any], asked: Address) -> Address:
    """Read a node of CLUSTER SLOTS. One without a host is on that of the node that was asked."""
    host, port, *_ = node
    return host.decode() if host else asked[0], port


def _close_all_to(address: Address, connections: WeakSet[Connection]) -> None:
    """Close the connections to a slot's old master. A subscriber there would never be told."""
    for connection in connections:
        if connection._writer and (connection.host, connection.port) == address:
            connection._writer.close()


class _WaitForMigration(Retry):
    async def call_with_retry(self, do: Callable[[], Awaitable[T]], fail: Callable[[RedisError], Any]) -> T:
        deadline = time.monotonic() + MIGRATION_WAIT_S
        while True:
            try:
                return await super().call_with_retry(do, fail)
            except SlotMoving:
                if time.monotonic() > deadline:
                    raise
            await asyncio.sleep(MIGRATION_POLL_S)
