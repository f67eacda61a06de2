"""Failures that are told to a person, with no traceback."""

import errno
import os
from enum import StrEnum

STARTUP_FAILED = 2  # the exit code of a process that has printed its StartupError


class StartupError(Exception):
    """The process cannot start. The message is one line that names the cause and what to do about it."""


class ErrorType(StrEnum):
    """The `error_type` of a reply. Clients choose their exception by it."""

    VALIDATION = "validation"
    TEMPLATE = "template_error"
    TOOL = "tool_error"
    SUFFIX = "suffix not supported"
    BATCH_SIZE = "batch size exceeded"
    UNAUTHORIZED = "unauthorized"
    FORBIDDEN = "forbidden"
    NOT_FOUND = "not_found"
    GENERATION = "generation"
    INCOMPLETE = "incomplete_generation"
    CANCELLED = "cancelled"
    OVERLOADED = "overloaded"
    UNAVAILABLE = "unavailable"
    HEALTHCHECK = "healthcheck"


def first_line(error: BaseException) -> str:
    """Return the first line of an error's message. Libraries explain at length, but that usually has the cause."""
    lines = str(error).strip().splitlines()
    return lines[0].rstrip(". ") if lines else type(error).__name__


def is_out_of_memory(error: BaseException) -> bool:
    """Say whether an allocation failed. torch and Rust libraries tell that only in the message."""
    signs = os.strerror(errno.ENOMEM), "out of memory", "bad_alloc"
    return isinstance(error, MemoryError) or any(sign in str(error) for sign in signs)
