"""The lines of a batch job: parsing them, and writing their answers."""

import re
from collections.abc import Mapping, Sequence
from typing import Any

import pydantic_core
from pydantic import ValidationError

from api.errors import ApiError, from_problems
from api.http.json import BadJson, Json, parse_json, to_json
from api.http.payload import fits_without_base64
from api.jobs.webhook_urls import MAX_URL_LENGTH, check_webhook
from api.prompts.names import choose_model
from api.protocols.base import Body
from api.protocols.endpoints import BODIES
from api.protocols.openai.responses.request import ResponsesBody
from common.errors import ErrorType
from common.queue.batches import EMBEDDINGS_ENDPOINT, ENDPOINTS, Answer, BatchLine, BatchSpec, BatchStatus, Outcome
from common.queue.jsonl import NOT_UNICODE, Line
from common.queue.keys import digest
from common.settings import ApiSettings

ERROR_PLACE = re.compile(r" at line (\d+) column (\d+)$")


class _BadLine(Exception):
    pass


class LineParser:
    """Finds out what the lines of one file ask for. Their requests are validated when they are run."""

    def __init__(self, spec: BatchSpec, ids_by_name: Mapping[str, str], settings: ApiSettings) -> None:
        self._endpoint = spec.endpoint
        self._settings = settings
        self._default_id = next(iter(spec.pools))
        self._ids = {id_: id_ for id_ in spec.pools}
        self._ids |= {name: id_ for name, id_ in ids_by_name.items() if id_ in spec.pools}
        self._first_uses: dict[str, int] = {}  # by a digest of the `custom_id`, which may be long

    def parse(self, line: Line) -> BatchLine:
        """Parse a line. One that cannot be run is kept, with its problem."""
        custom_id = None
        webhook_url = None
        try:
            request = _parse(line, self._settings.payload_limit)
            custom_id = _custom_id(request, self._settings.payload_limit)
            self._check_is_new(custom_id, line)
            body = _body(request, self._endpoint)
            webhook_url = self._webhook_url(body.get("webhook_url", request.get("webhook_url")))
            name = body.get("model")
            if not isinstance(name, str | None):
                raise _BadLine("its `model` is not a string")
            model_id = choose_model(name, self._ids)
        except (_BadLine, ApiError) as problem:
            return BatchLine(
                line.number,
                self._default_id,
                custom_id,
                "",
                str(problem),
                webhook_url=webhook_url,
                is_item=line.is_item,
            )
        is_named = name in self._ids
        return BatchLine(
            line.number,
            model_id,
            custom_id,
            line.text or "",
            is_named=is_named,
            webhook_url=webhook_url,
            is_item=line.is_item,
        )

    def _check_is_new(self, custom_id: str | None, line: Line) -> None:
        if custom_id is None:
            return
        first_use = self._first_uses.setdefault(digest(custom_id), line.number)
        if first_use != line.number:
            raise _BadLine(f"its `custom_id` is also that of {noun_for(line).lower()} {first_use}")

    def _webhook_url(self, url: object) -> str | None:
        if url is None:
            return None
        if not isinstance(url, str) or len(url) > MAX_URL_LENGTH:
            raise _BadLine(f"its `webhook_url` is not a string of at most {MAX_URL_LENGTH} characters")
        check_webhook(url, self._settings)
        return url


def body_of(line: BatchLine, endpoint: str, adapters: Sequence[str]) -> Body:
    """Validate a line's request. `adapters` are those of the line's model."""
    if line.problem:
        raise ApiError(ErrorType.VALIDATION, line.problem)
    try:
        body = _body(parse_json(line.text.encode()), endpoint)
        asks_for_default = not line.is_named and body.get("model") not in adapters
        if asks_for_default:  # the default may be another at this API
            body |= {"model": line.model_id}
        if BODIES[endpoint] is ResponsesBody:  # the batch's file has the response, and the line's job is erased
            body |= {"store": False, "background": False}
        return BODIES[endpoint].model_validate(body)
    except ValidationError as error:
        raise from_problems(error.errors()) from error


def succeeded(batch_id: str, line: BatchLine, job_id: str, result: object) -> Answer:
    response = {"status_code": 200, "request_id": job_id, "body": result}
    return Answer(line.number, Outcome.COMPLETED, _answer(batch_id, line, response, None), webhook_url=line.webhook_url)


def failed(batch_id: str, line: BatchLine, code: str, message: str) -> Answer:
    error = {"code": code, "message": f"{noun_for(line)} {line.number}: {message}", "line": line.number}
    return Answer(line.number, Outcome.FAILED, _answer(batch_id, line, None, error), webhook_url=line.webhook_url)


def not_run(batch_id: str, line: BatchLine, ending: BatchStatus) -> Answer:
    answer = failed(batch_id, line, f"batch_{ending}", f"the batch was {ending} before it ran")
    return answer._replace(not_run=True)


def cause_of(failed_answer: bytes) -> tuple[int, str]:
    """Return the number of a line that failed, and its error's message."""
    error = pydantic_core.from_json(failed_answer)["error"]
    return error["line"], error["message"]


def noun_for(line: Line | BatchLine) -> str:
    """Return the word that goes before a line's number in a message."""
    return "Item" if line.is_item else "Line"


def _answer(batch_id: str, line: BatchLine, response: Json | None, error: Json | None) -> bytes:
    head = {"id": f"{batch_id}_{line.number}", "custom_id": line.custom_id, "line": line.number}
    return to_json(head | {"response": response, "error": error}) + b"\n"


def _parse(line: Line, max_bytes: int) -> Json:
    if not line.is_unicode:
        raise _BadLine(NOT_UNICODE)
    if line.text is None:
        raise _BadLine(
            f"it is longer than {max_bytes} bytes (--payload-limit), "
            "beside any images that its model takes (--max-image-fetch-size)"
        )
    data = line.text.encode()
    if not fits_without_base64(data, max_bytes):
        raise _BadLine(f"apart from its images, it is longer than {max_bytes} bytes (--payload-limit)")
    try:
        request = parse_json(data)
    except BadJson as error:
        raise _BadLine(f"it {_with_place_in_file(str(error), line)}") from error
    if not isinstance(request, dict):
        raise _BadLine("it is not a JSON object")
    return request


def _with_place_in_file(problem: str, line: Line) -> str:
    """Reword the place of a syntax error, which the parser counts from the start of the text that it was given."""
    place = ERROR_PLACE.search(problem)
    if not place:
        return problem
    cause = problem[: place.start()]
    row, column = map(int, place.groups())
    if not line.is_item:
        return f"{cause} at column {column}"
    if row == 1:  # other items may come before it on that line
        return f"{cause} at column {column} of the item, which starts on line {line.first_line} of the file"
    return f"{cause} at line {line.first_line + row - 1} column {column} of the file"


def _custom_id(request: Json, max_length: int) -> str | None:
    custom_id = request.get("custom_id")
    if custom_id is None:
        return None
    if type(custom_id) not in (str, int):
        raise _BadLine("its `custom_id` is not a string")
    if len(str(custom_id)) > max_length:  # it has passed for an image
        raise _BadLine(f"its `custom_id` is longer than {max_length} bytes (--payload-limit)")
    return str(custom_id)


def _body(request: Json, endpoint: str) -> Json:
    """Return the request in a line. A line without OpenAI's wrapping is its own body."""
    if "body" not in request:
        return _check_endpoint(request, endpoint)
    if misplaced := request.keys() & BODIES[endpoint].model_fields.keys():
        raise _BadLine(f"its `{min(misplaced)}` belongs inside its `body`")
    if request.get("url") not in (None, endpoint):
        raise _BadLine(f"its `url` is not the batch's endpoint, {endpoint}")
    method = request.get("method")
    is_post = isinstance(method, str) and method.upper() == "POST"
    if method is not None and not is_post:
        raise _BadLine("its `method` is not POST")
    body: Any = request["body"]
    if not isinstance(body, dict):
        raise _BadLine("its `body` is not a JSON object")
    return _check_endpoint(body, endpoint)


def _check_endpoint(body: Json, endpoint: str) -> Json:
    endpoints = {ENDPOINTS[field] for field in body.keys() & ENDPOINTS.keys()}
    if "input" in body and endpoint == EMBEDDINGS_ENDPOINT:
        return body
    if endpoints and endpoint not in endpoints:
        raise _BadLine(f"it is a request for {min(endpoints)}, but all of this batch goes to {endpoint}")
    return body
