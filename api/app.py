"""The application: its routes, its middleware, and how its errors become replies."""

from fastapi import FastAPI, Request, Response
from fastapi.exceptions import RequestValidationError
from redis.exceptions import RedisError
from starlette.exceptions import HTTPException
from starlette.middleware.cors import CORSMiddleware
from starlette.requests import ClientDisconnect

from api.errors import ApiError, RateLimited, from_problems, redis_unavailable
from api.http.acceptor import Capacity
from api.http.auth import OPEN_PATHS, RequireKey
from api.http.responses import error_response, events_response
from api.http.turns import TakeTurns
from api.jobs.services import Services
from api.routes import (
    adapters,
    batches,
    files,
    generate,
    jobs,
    messages,
    pool,
    pooling,
    responses,
    status,
    tokenize,
    usage,
    vertex,
)
from api.routes.route_classes import LoggedRoute
from common import VERSION
from common.errors import ErrorType


def create_app(services: Services) -> FastAPI:
    app = FastAPI(
        title="tokenmill",
        version=VERSION,
        openapi_url="/api-doc/openapi.json",
        redoc_url=None,
        telemetry={"tracing": False, "metrics": False, "logs": False},  # ours know of jobs
    )
    app.state.services = services
    app.state.settings = services.settings
    _add_routes(app, services)
    _add_middleware(app, services)
    for kind in ApiError, RequestValidationError, HTTPException, RedisError, ClientDisconnect:
        app.add_exception_handler(kind, _handle_error)
    return app


def _add_routes(app: FastAPI, services: Services) -> None:
    settings = services.settings
    if handler := pooling.root_handler(services.models.loaded):
        app.router.add_api_route(
            "/", handler, methods=["POST"], route_class_override=LoggedRoute, include_in_schema=False
        )
    for routes in (
        generate,
        pooling,
        responses,
        messages,
        vertex,
        tokenize,
        jobs,
        files,
        batches,
        adapters,
        usage,
        status,
    ):
        app.include_router(routes.router)
    if not settings.disable_ui:
        app.include_router(pool.router)
    if settings.aip_predict_route:
        path = settings.aip_predict_route
        app.router.add_api_route(path, vertex.vertex, methods=["POST"], route_class_override=LoggedRoute)
    if settings.aip_health_route:
        app.add_api_route(settings.aip_health_route, status.health)


def _add_middleware(app: FastAPI, services: Services) -> None:
    settings = services.settings
    probe_paths = set(status.PROBE_PATHS)
    if settings.aip_health_route:
        probe_paths.add(settings.aip_health_route)
    app.add_middleware(TakeTurns, {*probe_paths, "/metrics"}, Capacity.of_process().requests)
    if settings.needs_key:
        open_paths = {*OPEN_PATHS, *probe_paths, "/ui", "/ui/"}
        open_paths.update(f"/ui/{name}" for name in pool.page_files())
        app.add_middleware(RequireKey, services.keyring, open_paths)
    app.add_middleware(
        CORSMiddleware,
        settings.cors_allow_origin,
        allow_methods=["GET", "POST", "DELETE"],
        allow_headers=["*"],
        expose_headers=["*"],
    )


async def _handle_error(request: Request, exception: Exception) -> Response:
    """Log a request's failure, and answer with it."""
    if isinstance(exception, RedisError):
        request.app.state.services.outages.note(exception)
    error = _as_api_error(exception)
    headers: dict[str, str] = {}
    if isinstance(exception, HTTPException):
        headers.update(exception.headers or {})
    if request_log := getattr(request.state, "request_log", None):
        request_log.failed(error)
        headers |= request_log.headers
    is_refusal = error.status in (422, 429) and not isinstance(error, RateLimited)
    if is_refusal and getattr(request.state, "streams_natively", False):
        return events_response([error.body])  # TGI's streams answer 200 even to a request that they refuse
    return error_response(error, request.scope, headers)


def _as_api_error(exception: Exception) -> ApiError:
    match exception:
        case ApiError():
            return exception
        case RequestValidationError():
            return from_problems(exception.errors())
        case HTTPException(status_code=status_code, detail=detail):
            error_type = ErrorType.NOT_FOUND if status_code == 404 else ErrorType.VALIDATION
            return ApiError(error_type, detail, status_code)
        case RedisError():
            return redis_unavailable()
        case _:
            return ApiError(ErrorType.CANCELLED, "The client hung up in the middle of its body")
