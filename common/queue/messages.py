"""The values in Redis, all msgpack. A new field goes last and has a default."""

from enum import StrEnum

import msgspec
from msgspec import Struct

from common.errors import ErrorType
from common.generation import Token

LEASE_S = 3.0  # how long a silent worker keeps its sequences and its place in the list of workers
WATCH_S = 30.0  # how long a direct request outlives the last API that followed it


class Lane(StrEnum):
    INTERACTIVE = "interactive"
    BACKGROUND = "background"


class Status(StrEnum):
    QUEUED = "queued"
    RUNNING = "running"
    COMPLETED = "completed"
    FAILED = "failed"
    CANCELLED = "cancelled"

    @property
    def is_final(self) -> bool:
        return self not in (Status.QUEUED, Status.RUNNING)


class Generated(Struct, frozen=True, array_like=True, tag="token"):
    sequence: int
    token: Token


class Aborted(Struct, frozen=True, array_like=True, tag="error"):
    """The last event of a job that failed or was cancelled."""

    error_type: ErrorType
    message: str


Event = Generated | Aborted


class WorkerStatus(Struct, frozen=True):
    id: str
    pid: int
    model_id: str
    device: str
    dtype: str
    kernels: str
    runner: str
    shards: int
    max_total_tokens: int
    accepting: bool  # it can take more sequences, and is not draining
    running: int
    waiting: int
    cache_tokens: int
    cache_tokens_used: int
    cache_usage: float
    tokens_per_second: float
    preemptions: int
    accepted_drafts: int
    first_token_s: float | None = None  # the median wait of the interactive sequences that it has just begun
    live_adapters: tuple[str, ...] = ()  # the keys of those that it has loaded
    adapter_errors: dict[str, str] = {}  # why it could not load the others, by their keys


encode = msgspec.msgpack.Encoder().encode
decode_worker_status = msgspec.msgpack.Decoder(WorkerStatus).decode
