"""The application: its routes, its lifetime, and how its errors are told."""

import asyncio
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager

from fastapi import FastAPI, Request, Response
from fastapi.exceptions import RequestValidationError
from redis.exceptions import RedisError
from starlette.exceptions import HTTPException
from starlette.requests import ClientDisconnect

from api.errors import ApiError, from_problems, redis_unavailable
from api.replies import error_event_response, error_response
from api.routes import batches, files, generate, jobs, status
from api.service import Service
from api.tasks.runner import Tasks
from common import VERSION
from common.errors import ErrorType


def create_app(service: Service) -> FastAPI:
    @asynccontextmanager
    async def lifespan(_: FastAPI) -> AsyncIterator[None]:
        async with asyncio.TaskGroup() as tasks:
            running = [tasks.create_task(part.run()) for part in (service.relay, Tasks(service))]
            yield
            for task in running:
                task.cancel()

    app = FastAPI(
        title="tokenmill", version=VERSION, lifespan=lifespan, openapi_url="/api-doc/openapi.json", redoc_url=None
    )
    app.state.service, app.state.settings = service, service.settings
    for routes in generate, jobs, files, batches, status:
        app.include_router(routes.router)
    for kind in ApiError, RequestValidationError, HTTPException, RedisError, ClientDisconnect:
        app.add_exception_handler(kind, _tell)
    return app


async def _tell(request: Request, exception: Exception) -> Response:
    headers = None
    match exception:
        case ApiError():
            error = exception
        case RequestValidationError():
            error = from_problems(exception.errors())
        case HTTPException(status_code=status_code, detail=detail):
            error = ApiError(ErrorType.NOT_FOUND if status_code == 404 else ErrorType.VALIDATION, detail, status_code)
            headers = dict(exception.headers or {})
        case RedisError():
            request.app.state.service.outages.note(exception)
            error = redis_unavailable()
        case _:
            return Response(status_code=400)  # the client left in the middle of its body
    if error.status in (422, 429) and getattr(request.state, "streams_natively", False):
        return error_event_response(error)
    return error_response(error, headers)
