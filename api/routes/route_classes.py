"""What happens to a request before its handler: its log is opened, and its body is read and validated within limits."""

from collections.abc import Callable, Coroutine
from functools import partial
from typing import Any, TypeVar

from fastapi import Request, Response
from fastapi.routing import APIRoute

from api.errors import from_problems
from api.http.auth import tenant_of
from api.http.body import ValidatedRequest, limit_body, parse_body, read_body
from api.jobs.services import Services
from api.jobs.text_limit import check_text, requests_in
from api.jobs.threads import classify_request, is_small_request
from api.telemetry.request_log import RequestLog

MAX_UPLOAD_BYTES = 200 * 2**20  # as OpenAI's

T = TypeVar("T")
Handler = Callable[[Request], Coroutine[Any, Any, Response]]


async def _run_by_size(work: Callable[[], T], services: Services) -> T:
    """Do a small request's work at once, which is quicker than handing it over, and any other's on a thread.

    The size comes from the task's context, where `classify_request` must have put it.
    """
    if is_small_request():
        return work()
    return await services.preparer.off_loop(work)


class JsonRoute(APIRoute):
    """Parses and validates its body, strictly and within --payload-limit. FastAPI would do it on the event loop."""

    takes_images = True  # if a model does

    def get_route_handler(self) -> Handler:
        handle = super().get_route_handler()

        async def validate_and_handle(request: Request) -> Response:
            return await handle(await self._validated(request))

        return validate_and_handle if self.body_field else handle

    def note_body(self, request: Request, parsed: Any) -> None:
        """Let a subclass see a body that may yet be refused."""

    async def _validated(self, request: Request) -> ValidatedRequest:
        services: Services = request.app.state.services
        takes_images = self.takes_images and services.models.any_takes_images
        data = await read_body(request, services.settings, takes_images=takes_images)
        classify_request(data)  # sets a context variable, by which all later steps choose their threads
        parsed = await _run_by_size(partial(parse_body, data), services)
        if len(data) > services.settings.payload_limit:
            await check_text(parsed, requests_in(parsed), services, tenant_of(request))
        self.note_body(request, parsed)
        return ValidatedRequest(request, data, await _run_by_size(partial(self._validate, parsed), services))

    def _validate(self, parsed: Any) -> Any:
        assert self.body_field
        body, problems = self.body_field.validate(parsed, loc=("body",))
        if problems:
            raise from_problems(problems)
        return body


class LoggedRoute(JsonRoute):
    """Opens the request's log before anything can go wrong with it."""

    def get_route_handler(self) -> Handler:
        handle = super().get_route_handler()

        async def log_and_handle(request: Request) -> Response:
            services: Services = request.app.state.services
            request.state.request_log = RequestLog(self.name, request.headers, tenant_of(request), services.metrics)
            return await handle(request)

        return log_and_handle


class TextRoute(LoggedRoute):
    """Counts all of its body against --payload-limit, since it would tokenize an image's data as text."""

    takes_images = False


class NativeStreamRoute(LoggedRoute):
    """Has a refusal sent as an event if the request is for a stream in TGI's format, as TGI does."""

    def note_body(self, request: Request, parsed: Any) -> None:
        is_native = isinstance(parsed, dict) and parsed.keys().isdisjoint({"messages", "prompt"})
        asks_for_stream = is_native and parsed.get("stream") is True
        request.state.streams_natively = asks_for_stream or request.url.path.endswith("/generate_stream")


class JobRoute(JsonRoute):
    """Marks a body whose fields leave its protocol open, by Anthropic's header or by its model's task."""

    def note_body(self, request: Request, parsed: Any) -> None:
        if not isinstance(parsed, dict):
            return
        if version := request.headers.get("anthropic-version"):
            parsed.setdefault("anthropic_version", version)
        services: Services = request.app.state.services
        if "input" in parsed and services.models.only_embeds(parsed.get("model")):
            parsed["encoding_format"] = parsed.get("encoding_format") or "float"


class UploadRoute(APIRoute):
    """Limits the size of an uploaded file."""

    def get_route_handler(self) -> Handler:
        handle = super().get_route_handler()

        async def limit_and_handle(request: Request) -> Response:
            return await handle(limit_body(request, MAX_UPLOAD_BYTES))

        return limit_and_handle
