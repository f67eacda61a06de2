"""Connecting to Redis, and riding out the times when that fails."""

import asyncio
import logging
import time
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any
from urllib.parse import urlsplit

from redis.asyncio import BlockingConnectionPool, Redis
from redis.asyncio.retry import Retry
from redis.backoff import NoBackoff
from redis.exceptions import AuthenticationError, RedisError
from redis.exceptions import ConnectionError as ConnectionLost

from common.errors import StartupError, first_line
from common.queue.cancellable import make_cancellable
from common.queue.sentinel import sentinel_pool

DEFAULT_URL = "redis://127.0.0.1:6379"
TIMEOUT_S = 5.0
RETRY_S = 0.25
MAX_CONNECTIONS = 16
MIN_MAJOR_VERSION = 7

log = logging.getLogger(__name__)


async def connect(url: str | None) -> Redis:
    """A client that has been seen to work."""
    url = url or DEFAULT_URL
    options: dict[str, Any] = {
        "max_connections": MAX_CONNECTIONS,
        "timeout": TIMEOUT_S,
        "socket_timeout": TIMEOUT_S,
        "socket_connect_timeout": TIMEOUT_S,
        # A pooled connection may have died since its last use. A script may be sent twice: at worst, a claim
        # whose answer was lost waits for its lease to lapse.
        "retry": Retry(NoBackoff(), 1, (ConnectionLost,)),
        "retry_on_error": [ConnectionLost],
    }
    try:
        open_pool = sentinel_pool if urlsplit(url).scheme.endswith("+sentinel") else BlockingConnectionPool.from_url
        redis = Redis.from_pool(open_pool(url, **options))
        make_cancellable(redis.connection_pool)
        version = str((await redis.info("server"))["redis_version"])
    except (ValueError, TypeError) as error:
        raise StartupError("--redis-url is malformed: write it like redis://:password@host:6379/0") from error
    except AuthenticationError as error:
        raise StartupError(
            f"Redis at {_address(url)} refused our password: put the right one in --redis-url"
        ) from error
    except RedisError as error:
        raise StartupError(
            f"Redis at {_address(url)} does not answer ({first_line(error)}): start it, or correct --redis-url"
        ) from error
    if int(version.partition(".")[0]) < MIN_MAJOR_VERSION:
        raise StartupError(f"Redis at {_address(url)} is version {version}: use {MIN_MAJOR_VERSION}.0 or later")
    return redis


def _address(url: str) -> str:
    """Without the password."""
    parts = urlsplit(url)
    return parts.netloc.rpartition("@")[2] or parts.path


class Outages:
    """Logs when Redis stops working and when it works again, however many calls fail in between."""

    def __init__(self) -> None:
        self.last_failure = 0.0
        self.ongoing = False

    def note(self, error: RedisError) -> None:
        if not self.ongoing:
            log.warning("Redis is failing (%s); we keep trying", first_line(error))
        self.ongoing, self.last_failure = True, time.monotonic()

    @contextmanager
    def tolerated(self) -> Iterator[None]:
        try:
            yield
        except RedisError as error:
            self.note(error)
        else:
            # Some commands may work while others do not, as when Redis is out of memory.
            if self.ongoing and time.monotonic() - self.last_failure > 2 * TIMEOUT_S:
                log.info("Redis works again")
                self.ongoing = False

    async def back_off(self) -> None:
        """Wait a moment if a call has just failed."""
        if (left := self.last_failure + RETRY_S - time.monotonic()) > 0 and self.ongoing:
            await asyncio.sleep(left)
