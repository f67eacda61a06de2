"""Why Redis takes no more."""


class QueueFull(Exception):
    pass


class StoreFull(QueueFull):
    """It is the server's limit on bytes that would be exceeded."""


class TooManySequences(Exception):
    """It is the tenant's own limit that would be exceeded."""


class TooManyBytes(Exception):
    """It is the tenant's own limit that would be exceeded."""


class TooLarge(Exception):
    """The job alone would exceed its tenant's limit on bytes."""


_REFUSALS: dict[bytes, type[Exception]] = {
    b"full": QueueFull,
    b"no space": StoreFull,
    b"tenant sequences": TooManySequences,
    b"tenant bytes": TooManyBytes,
    b"too large": TooLarge,
}


def raise_if_refused(outcome: bytes) -> None:
    """Read the answer of a script that adds a job, a file or a batch job."""
    if outcome != b"added":
        raise _REFUSALS[outcome]
