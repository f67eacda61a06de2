"""Keeps processes that start at different times on one commit, though a branch moves meanwhile."""

import asyncio
import logging
import threading
from typing import NoReturn

from redis.asyncio import Redis

from common.checkpoints.checkpoint import Checkpoint
from common.queue.keys import Key, digest
from common.queue.keyspace import Keyspace
from common.redis.cluster import client_for
from common.redis.connection import Outages, connect
from common.settings import Settings

KEPT_S = 120  # after the last process that serves it has gone

log = logging.getLogger(__name__)


async def agreed_checkpoint(redis: Redis, model_id: str, revision: str | None, settings: Settings) -> Checkpoint:
    """Find a model at the commit that other processes already serve, or else record its commit for them."""
    checkpoint = Checkpoint.find(model_id, revision, settings.trust_remote_code)
    is_fixed = checkpoint.commit in (None, revision)
    if is_fixed:
        return checkpoint

    key = Keyspace(redis).key(Key.COMMIT, digest(f"{model_id}@{revision or 'main'}"))
    stored = await client_for(redis, key).set(key, str(checkpoint.commit), nx=True, get=True, ex=KEPT_S)
    agreed_commit = stored.decode() if stored else checkpoint.commit
    if agreed_commit != checkpoint.commit:
        log.warning("%s has moved on, but others serve %s, so this process does too", model_id, agreed_commit)
        checkpoint = Checkpoint.find(model_id, agreed_commit, settings.trust_remote_code)

    # On a thread, since downloading and loading keep the event loop busy for long.
    renewal = _renew_commit(settings.redis_url, key, str(checkpoint.commit))
    threading.Thread(target=asyncio.run, args=(renewal,), name="revision", daemon=True).start()
    return checkpoint


async def _renew_commit(url: str | None, key: str, commit: str) -> NoReturn:
    redis = client_for(await connect(url), key)
    outages = Outages()
    while True:
        await asyncio.sleep(KEPT_S / 3)
        with outages.tolerated():
            await redis.set(key, commit, ex=KEPT_S)
