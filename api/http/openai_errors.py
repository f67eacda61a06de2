"""Errors as OpenAI's API gives them, which is how the routes under /v1 answer, but for Anthropic's."""

import re

from api.errors import ApiError, ContextExceeded, ModelNotFound, PreviousResponseNotFound
from api.http.json import Json

PATH_PREFIX = "/v1/"
CODES_BY_STATUS = {401: "invalid_api_key", 429: "rate_limit_exceeded"}
FIELD_AT_FAULT = re.compile(r"(?:Input validation error: )?`([a-z][^`\s]*)`")  # a message begins with it


def openai_status(error: ApiError) -> int:
    return 400 if error.status == 422 else error.status


def openai_body(error: ApiError) -> Json:
    """Word an error. TGI's clients choose their exception by the `error_type` beside it."""
    message = error.message
    code = CODES_BY_STATUS.get(error.status)
    match = FIELD_AT_FAULT.match(message)
    param = match[1] if match else None
    if isinstance(error, ModelNotFound):
        code = "model_not_found"
    elif isinstance(error, PreviousResponseNotFound):
        code = "previous_response_not_found"
    elif isinstance(error, ContextExceeded):  # agents look for these words or this code, and then compact their history
        message = (
            f"This model's maximum context length is {error.max_total_tokens} tokens. However, your `{error.field}` "
            f"resulted in {error.given} tokens, and a prompt may have at most {error.max_input_tokens}."
        )
        code = "context_length_exceeded"
        param = error.field
    details = {"message": message, "type": _type_of(error), "param": param, "code": code}
    return {"error": details, "error_type": error.error_type}


def _type_of(error: ApiError) -> str:
    if error.status == 429:
        return "rate_limit_error"
    if error.status == 424 or error.status >= 500:
        return "server_error"
    return "invalid_request_error"
