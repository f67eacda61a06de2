"""Every name in Redis. The scripts get theirs from here too."""

import hashlib
import re
import secrets
from enum import StrEnum

FORMAT_VERSION = 1
SHARED = "shared"  # stands where a pool's id would, for what belongs to no pool

_JOB_ID = re.compile(r"([0-9a-f]{12})-[0-9a-f]{32}")


class Key(StrEnum):
    """What follows the prefix. One that ends in a colon is completed by an id. See docs/redis-format.md."""

    POOL = "pool"
    ADAPTER_FILES = "adapter-files"
    QUEUE = "queue:"
    JOB = "job:"
    LOG = "log:"
    IMAGES = "images:"
    INPUT = "input:"
    EVENTS = "events:"
    ENDED = "ended:"
    RECENT = "recent"
    WAKE = "wake"
    WORKERS = "workers"
    WORKER = "worker:"
    PRESENCE = "presence:"
    CONNECTED = "connected"
    DRAINING = "draining"
    HINT = "hint:"
    WEBHOOKS = "webhooks"
    METRICS = "metrics"
    REPORTER = "reporter"
    API = "api:"
    CHARGES = "charges"
    EXPIRIES = "expiries"
    DIRECT_CHARGES = "direct-charges"
    DIRECT_EXPIRIES = "direct-expiries"
    JOBS = "jobs"
    ROUTE = "route:"
    ADAPTER = "adapter:"

    WAITING = "waiting:"
    LINE = "line:"
    TURNS = "turns:"
    SERVICE = "service:"
    WEIGHTS = "weights"
    OWNERS = "owners"
    TENANTS = "tenants"
    USAGE = "usage:"
    TENANT_SEQUENCES = "tenant-sequences:"
    TENANT_BYTES = "tenant-bytes"
    TENANT_OUTPUT = "tenant-output"

    POOLS = "pools"
    RETIRED_POOLS = "retired-pools"
    RATES = "rates:"
    COMMIT = "commit:"
    IDEMPOTENCY = "idempotency:"
    TASKS = "tasks:"
    STAGED = "draft:"  # a list that is still being uploaded
    FILES = "files"
    FILE = "file:"
    FILE_CHUNKS = "file-chunks:"
    BATCHES = "batches"
    OPEN_BATCHES = "open-batches"
    BATCH = "batch:"
    BATCH_LINES = "batch-lines:"
    BATCH_WINDOW = "batch-window:"
    BATCH_JOBS = "batch-jobs:"
    BATCH_ANSWERS = "batch-answers:"
    BATCH_PIECES = "batch-pieces:"
    LINE_WEBHOOKS = "line-webhooks"
    LINE_WEBHOOK = "line-webhook:"


def digest(text: str) -> str:
    """Hash text for use in an id or a key, where users' own words must not go."""
    return hashlib.sha256(text.encode()).hexdigest()[:32]


def pool_id(model_identity: str) -> str:
    return digest(model_identity)[:12]


def prefix(pool: str) -> str:
    """Return what all of a pool's keys start with. The braces put them in one cluster slot."""
    return f"tokenmill:{FORMAT_VERSION}:{{{pool}}}:"


def pool_of_key(key: str) -> str:
    return key.partition("{")[2].partition("}")[0]


def new_job_id(pool: str, secret: str | None = None) -> str:
    """Make a job's id. The same secret gives the same id, so that a job that is added twice runs once."""
    return f"{pool}-{digest(secret or secrets.token_hex())}"


def brief(job_id: str) -> str:
    """Shorten a job's id to what tells it from others in a log or a list, but is not enough to read the job."""
    return job_id.partition("-")[2][:7]


def pool_of(job_id: str) -> str | None:
    """Return a job's partition, or None if this is not a job's id, so that nothing else from a URL gets into a key."""
    match = _JOB_ID.fullmatch(job_id)
    return match[1] if match else None


def is_id(text: str, kind: str) -> bool:
    """Say whether text has the form of a file's or a batch job's id, which starts with `kind`."""
    return bool(re.fullmatch(f"{kind}[0-9a-f]{{32}}", text))
