"""An API process, from start to exit."""

import logging
import signal
import socket

import uvicorn
import uvloop

from api.app import create_app
from api.model import Model
from api.service import Service
from common.checkpoint import Checkpoint
from common.listening import bind, url_of
from common.queue.connection import connect
from common.settings import ApiSettings

log = logging.getLogger(__name__)


def run_api(settings: ApiSettings) -> None:
    with bind(settings.hostname, settings.port) as listener:
        uvloop.run(_serve(settings, listener))


async def _serve(settings: ApiSettings, listener: socket.socket) -> None:
    async with await connect(settings.redis_url) as redis:
        model = Model.load(Checkpoint.find(settings.model_id, settings.revision), settings)
        await serve(Service(model, redis), settings, listener)


async def serve(service: Service, settings: ApiSettings, listener: socket.socket) -> None:
    config = uvicorn.Config(
        create_app(service),
        http="httptools",
        ws="none",
        log_config=None,
        access_log=False,
        server_header=False,
        timeout_graceful_shutdown=round(settings.graceful_termination_timeout),
    )
    # Once it has shut down, uvicorn raises the signal again. We would rather exit with 0.
    for number in signal.SIGTERM, signal.SIGINT:
        signal.signal(number, signal.SIG_IGN)
    log.info("Listening on %s", url_of(settings.hostname, settings.port))
    await uvicorn.Server(config).serve([listener])
