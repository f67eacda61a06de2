"""Connecting to Redis, and riding out the times when that fails."""

import asyncio
import logging
import re
import time
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any
from urllib.parse import parse_qs, urlsplit

from redis.asyncio import Redis
from redis.asyncio.retry import Retry
from redis.backoff import NoBackoff
from redis.exceptions import AuthenticationError, NoPermissionError, RedisError
from redis.exceptions import ConnectionError as ConnectionLost

from common.errors import StartupError, first_line
from common.redis.cancellable import make_cancellable
from common.redis.cluster import Cluster, SlotClient, is_cluster
from common.redis.failover import IsReplica, follow_master
from common.redis.pool import FairPool
from common.redis.sentinel import sentinel_pool

DEFAULT_URL = "redis://127.0.0.1:6379"
TIMEOUT_S = 5.0
RETRY_S = 0.25
MIN_MAJOR_VERSION = 7

log = logging.getLogger(__name__)


async def connect(url: str | None) -> Redis:
    """Open a client, and check that its Redis answers and is fit to hold jobs."""
    url = url or DEFAULT_URL
    options: dict[str, Any] = {
        "lib_name": None,  # to tell these would take one more right in an ACL
        "lib_version": None,
        "socket_timeout": TIMEOUT_S,
        "socket_connect_timeout": TIMEOUT_S,
        # A pooled connection may have died since its last use. A script may be sent twice: at worst, a claim
        # whose answer was lost waits for its lease to lapse.
        "retry": Retry(NoBackoff(), 1, (ConnectionLost,)),
        "retry_on_error": [ConnectionLost],
    }
    try:
        redis = _open(url, options | _tls_options(url))
        infos = [await redis.info()]
        if isinstance(redis, SlotClient):
            infos += await redis.owner.node_infos()
    except (ValueError, TypeError) as error:
        raise StartupError("--redis-url is malformed: write it like redis://:password@host:6379/0") from error
    except RedisError as error:
        raise StartupError(f"Redis at {_address(url)} {_explain(error)}") from error
    for info in infos:
        if problem := _why_unfit(info, is_cluster(redis)):
            await redis.aclose()
            raise StartupError(f"Redis at {_address(url)} {problem}")
    return redis


def _open(url: str, options: dict[str, Any]) -> Redis:
    scheme = urlsplit(url).scheme
    if scheme.endswith("+cluster"):
        return Cluster(url, **options).client_for(slot=0)
    open_pool = sentinel_pool if scheme.endswith("+sentinel") else FairPool.from_url
    redis = Redis.from_pool(open_pool(url, **options))
    follow_master(redis.connection_pool)
    make_cancellable(redis.connection_pool)
    return redis


def _tls_options(url: str) -> dict[str, bool]:
    """Have a certificate's host checked whenever the certificate is. By default, redis-py takes one for any host."""
    parts = urlsplit(url)
    if not parts.scheme.startswith("rediss"):
        return {}
    return {"ssl_check_hostname": parse_qs(parts.query).get("ssl_cert_reqs") != ["none"]}


def _explain(error: RedisError) -> str:
    """Say why the first command failed, and what to do about it."""
    if isinstance(error.__cause__, RedisError):  # on a Unix socket, redis-py wraps what its greeting met
        error = error.__cause__
    if isinstance(error, AuthenticationError):
        return "refused our password: put the right one in --redis-url"
    if isinstance(error, NoPermissionError):
        return f"refused a command ({first_line(error)}): give our user the ACL in docs/deployment.md"
    if isinstance(error, IsReplica):
        return "is a read-only replica: put its master, or a name that follows the master, in --redis-url"
    if "cluster support disabled" in str(error):
        return "is not a cluster: start --redis-url with redis://"
    # Sentinel's client keeps only the text of the errors that it met.
    if refusal := re.search(r"certificate verify failed: (.*?)\.? \(_ssl", str(error)):
        return (
            f"has a certificate that we refuse ({refusal[1]}): "
            "--redis-url must name a host that the certificate is for, and a private authority in ?ssl_ca_certs=FILE"
        )
    return f"does not answer ({first_line(error)}): start it, or correct --redis-url"


def _why_unfit(info: dict[str, Any], expects_cluster: bool) -> str | None:
    """Say why a Redis cannot hold jobs, if so. This reads INFO, since hosted ones often forbid CONFIG."""
    version = str(info["redis_version"])
    if int(version.partition(".")[0]) < MIN_MAJOR_VERSION:
        return f"is version {version}: use {MIN_MAJOR_VERSION}.0 or later"
    if info.get("cluster_enabled") and not expects_cluster:
        return "is part of a cluster: start --redis-url with redis+cluster://"
    # The volatile-* policies are no safer: results and files have expiries.
    policy = info.get("maxmemory_policy", "noeviction")
    is_unlimited = info.get("maxmemory") == 0  # a host may hide its limit
    if policy != "noeviction" and not is_unlimited:
        return f"would drop jobs and files when it is full: change its maxmemory-policy from {policy} to noeviction"
    return None


def _address(url: str) -> str:
    """Return a URL's host and port, or its socket's path, without the password."""
    parts = urlsplit(url)
    return parts.netloc.rpartition("@")[2] or parts.path


class Outages:
    """Logs when Redis stops working and when it works again, however many calls fail in between."""

    def __init__(self) -> None:
        self.last_failure = 0.0
        self.ongoing = False

    def note(self, error: RedisError) -> None:
        """Record that a call has failed."""
        if not self.ongoing:
            log.warning("Redis is failing (%s); we keep trying", first_line(error))
        self.ongoing = True
        self.last_failure = time.monotonic()

    @contextmanager
    def tolerated(self) -> Iterator[None]:
        """Record and swallow any Redis error in the block."""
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
        wait_s = self.last_failure + RETRY_S - time.monotonic()
        if self.ongoing and wait_s > 0:
            await asyncio.sleep(wait_s)
