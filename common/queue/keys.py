"""Every name in Redis. The scripts get theirs from here too."""

import hashlib
import re
import secrets
from enum import StrEnum

FORMAT_VERSION = 1

_JOB_ID = re.compile(r"([0-9a-f]{12})-[0-9a-f]{32}")


class Key(StrEnum):
    """What follows a pool's prefix. One that ends in a colon is completed by an id or a lane."""

    POOL = "pool"  # string: the PoolRecord
    QUEUE = "queue:"  # stream: an entry for each unfinished sequence
    JOB = "job:"  # hash
    LOG = "log:"  # list: the job's events
    EVENTS = "events:"  # channel: the same events, numbered
    WAKE = "wake"  # channel: there may be work to claim
    WORKERS = "workers"  # sorted set: worker ids, scored by when their status expires
    WORKER = "worker:"  # expiring string: a WorkerStatus


def pool_id(model_identity: str) -> str:
    return hashlib.sha256(model_identity.encode()).hexdigest()[:12]


def prefix(pool: str) -> str:
    """The braces put all of a pool's keys in one cluster slot."""
    return f"tokenmill:{FORMAT_VERSION}:{{{pool}}}:"


def new_job_id(pool: str) -> str:
    return f"{pool}-{secrets.token_hex(16)}"


def pool_of(job_id: str) -> str | None:
    """None unless the text has the form of an id, so that nothing else from a URL gets into a key."""
    match = _JOB_ID.fullmatch(job_id)
    return match[1] if match else None
