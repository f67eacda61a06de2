"""Errors as Anthropic's API gives them, which is how its routes answer."""

import re

from starlette.datastructures import Headers
from starlette.types import Scope

from api.errors import ApiError, ContextExceeded, RateLimited
from api.http.json import Json

IMAGE_AT_FAULT = re.compile(r"\bimage \d|takes no images|--max-images")
OVERLOADED = 529
STATUSES = {422: 400, 424: 500, 429: OVERLOADED, 503: OVERLOADED}  # where they differ from TGI's
TYPES = {
    401: "authentication_error",
    403: "permission_error",
    404: "not_found_error",
    413: "request_too_large",
    429: "rate_limit_error",
    500: "api_error",
    OVERLOADED: "overloaded_error",
}


def is_anthropic(scope: Scope) -> bool:
    """Say whether a request is to Anthropic's API. OpenAI's has `/v1/models` too, so there a header tells."""
    path: str = scope["path"]
    if path.startswith("/v1/models"):
        return "anthropic-version" in Headers(scope=scope)
    return path.startswith("/v1/messages")


def anthropic_status(error: ApiError) -> int:
    if isinstance(error, RateLimited):
        return error.status
    return STATUSES.get(error.status, error.status)


def anthropic_body(error: ApiError) -> Json:
    message = error.message
    if isinstance(error, ContextExceeded):  # Claude Code reads both numbers from these words, and then compacts
        num_tokens, _, _ = error.given.partition(" ")
        message = f"prompt is too long: {num_tokens} tokens > {error.max_input_tokens} maximum"
    elif IMAGE_AT_FAULT.search(message):  # Claude Code then removes it, and else would send it in every later turn
        message = f"Could not process image. {message}"
    type_ = TYPES.get(anthropic_status(error), "invalid_request_error")
    return {"type": "error", "error": {"type": type_, "message": message}}
