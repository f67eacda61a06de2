"""Makes redis-py honour every cancellation.

It sends through `asyncio.wait_for`, which in Python 3.11 swallows a cancellation that comes just as the send
ends. The task then runs on, and whoever waits for it to stop waits for ever.
"""

import asyncio
from typing import Any

from redis.asyncio import Connection, ConnectionPool
from redis.exceptions import ConnectionError as ConnectionLost


def make_cancellable(pool: ConnectionPool) -> None:
    pool.connection_class = cancellable(pool.connection_class)  # type: ignore[arg-type]


def cancellable(base: type[Connection]) -> type[Connection]:
    """Derive a class of connections that raise any cancellation that a send has swallowed."""

    class Cancellable(base):  # type: ignore[valid-type,misc]
        async def send_packed_command(self, *arguments: Any, **options: Any) -> None:
            task = asyncio.current_task()
            assert task
            before = task.cancelling()
            try:
                await super().send_packed_command(*arguments, **options)
            except RuntimeError as error:  # how uvloop refuses to write to a connection that has just been lost
                raise ConnectionLost("the connection was closed") from error
            finally:
                if task.cancelling() > before:
                    await self.disconnect(nowait=True)  # or the reply would go to the next caller
                    raise asyncio.CancelledError

    return Cancellable
