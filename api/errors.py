"""Every way that a request can fail, in TGI's words. `api.http` puts them in OpenAI's and Anthropic's."""

import math
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

from common.errors import ErrorType

STATUSES = {
    ErrorType.VALIDATION: 422,
    ErrorType.TEMPLATE: 422,
    ErrorType.TOOL: 422,
    ErrorType.SUFFIX: 422,
    ErrorType.BATCH_SIZE: 422,
    ErrorType.UNAUTHORIZED: 401,
    ErrorType.FORBIDDEN: 403,
    ErrorType.NOT_FOUND: 404,
    ErrorType.CANCELLED: 410,
    ErrorType.GENERATION: 424,
    ErrorType.OVERLOADED: 429,
    ErrorType.INCOMPLETE: 500,
    ErrorType.UNAVAILABLE: 503,
    ErrorType.HEALTHCHECK: 503,
}
MAX_PROBLEMS = 3
MAX_STEP_CHARACTERS = 64  # a step in a field's path may be a key of the caller's


class ApiError(Exception):
    def __init__(self, error_type: ErrorType, message: str, status: int | None = None) -> None:
        super().__init__(message)
        self.error_type = error_type
        self.message = message
        self.status = status or STATUSES[error_type]

    @property
    def body(self) -> dict[str, str]:
        return {"error": self.message, "error_type": self.error_type}

    @property
    def headers(self) -> dict[str, str]:
        return {"retry-after": "1"} if self.status in (429, 503) else {}


class RateLimited(ApiError):
    """A tenant is over one of its own limits, which unlike an overloaded model is a 429 in every protocol."""

    def __init__(self, message: str, wait_s: float, limit_headers: Mapping[str, str]) -> None:
        super().__init__(ErrorType.OVERLOADED, message)
        self._headers = {**limit_headers, "retry-after": str(max(1, math.ceil(wait_s)))}

    @property
    def headers(self) -> dict[str, str]:
        return self._headers


class ModelNotFound(ApiError):
    def __init__(self, served_names: Iterable[str]) -> None:
        super().__init__(ErrorType.NOT_FOUND, f"`model` is not one of those served: {', '.join(served_names)}")


class PreviousResponseNotFound(ApiError):
    def __init__(self, predicate: str) -> None:
        super().__init__(ErrorType.VALIDATION, f"`previous_response_id` {predicate}")


class ContextExceeded(ApiError):
    """The prompt in `field` has too many tokens. `given` says how many, as far as they were counted."""

    def __init__(self, message: str, field: str, given: str, max_input_tokens: int, max_total_tokens: int) -> None:
        super().__init__(ErrorType.VALIDATION, invalid(message).message)
        self.field = field
        self.given = given
        self.max_input_tokens = max_input_tokens
        self.max_total_tokens = max_total_tokens


def invalid(message: str, status: int | None = None) -> ApiError:
    """Make a validation error. Clients match on its prefix."""
    return ApiError(ErrorType.VALIDATION, f"Input validation error: {message}", status)


def overloaded() -> ApiError:
    return ApiError(ErrorType.OVERLOADED, "Model is overloaded")


def hung_up() -> ApiError:
    return ApiError(ErrorType.CANCELLED, "The client hung up")


def redis_unavailable() -> ApiError:
    return ApiError(ErrorType.UNAVAILABLE, "The queue is unavailable: Redis is down or out of memory")


def not_found(what: str) -> ApiError:
    return ApiError(ErrorType.NOT_FOUND, f"There is no such {what}; it may have expired")


def from_problems(problems: Sequence[Mapping[str, Any]]) -> ApiError:
    """Make an error that names the fields that pydantic found fault with."""
    distinct = list(dict.fromkeys(map(_describe, problems)))
    return invalid("; ".join(distinct[:MAX_PROBLEMS]))


def _describe(problem: Mapping[str, Any]) -> str:
    message: str = problem["msg"].removeprefix("Value error, ")
    if problem["type"] == "missing":
        message = "is required"
    elif problem["type"] in ("model_type", "model_attributes_type"):
        message = "should be an object"
    elif message.startswith("`"):  # it names its field already
        return message
    predicate = message.removeprefix("Input ").removeprefix("List ")
    return f"{_subject(problem['loc'])} {predicate}"


def _subject(location: Sequence[str | int]) -> str:
    """Name the field at a problem's location."""
    steps = [str(step)[:MAX_STEP_CHARACTERS] for step in location]
    if steps and steps[0] in ("body", "query", "header"):  # FastAPI says first where it looked
        del steps[0]
    path = ".".join(step for step in steps if not step.startswith("<"))  # our unions add a step in angle brackets
    return f"`{path}`" if path else "the body"
