"""An API process, from start to exit."""

import asyncio
import logging
import signal
import socket
import sys
from collections.abc import Awaitable, Callable, Mapping
from dataclasses import replace
from functools import partial
from types import FrameType
from typing import NoReturn, cast

import uvicorn
import uvloop

from api.app import create_app
from api.background.pools import sweep_pools
from api.background.runner import TaskRunner
from api.http.acceptor import Acceptor, Capacity
from api.http.deadlines import TimedConnection
from api.http.json import to_json
from api.jobs.services import Services
from api.prompts.served_model import ServedModel
from common.checkpoints.identity import former_identities, model_identity
from common.queue.pools import join_pool, keep_pools
from common.queue.revisions import agreed_checkpoint
from common.redis.connection import connect
from common.settings import ApiSettings
from common.system.listening import bind, listen, url_of
from common.system.resources import settle_memory
from common.system.tasks import keep_running
from common.telemetry.tracing import export_traces

HAND_OVER_S = 2  # for the replies that send clients elsewhere
# The event loop gives up the GIL dozens of times in a request, and each time waits this long for a busy thread.
SWITCH_INTERVAL_S = 0.0005

log = logging.getLogger(__name__)


def run_api(settings: ApiSettings) -> None:
    sys.setswitchinterval(SWITCH_INTERVAL_S)
    if settings.otlp_endpoint:
        export_traces(settings.otlp_endpoint, settings.otlp_service_name)
    with bind(settings.hostname, settings.port) as listener:
        uvloop.run(_serve(settings, listener))


async def _serve(settings: ApiSettings, listener: socket.socket) -> None:
    async with await connect(settings.redis_url) as redis:
        models = []
        identities = {}
        for model_id, revision in settings.models:
            own_settings = settings.for_model(model_id)
            checkpoint = await agreed_checkpoint(redis, model_id, revision, own_settings)
            model = ServedModel.load(checkpoint, own_settings)  # first, so that a model that is refused takes no pool
            identity = model_identity(checkpoint, own_settings)
            pool = await join_pool(redis, identity, former_identities(checkpoint), settings.queue_partitions)
            log.info("Requests for %s go to the workers of pool %s", model_id, pool)
            if language := model.describe_language():
                log.info("The chat syntax of %s is %s", model_id, to_json(language).decode())
            models.append(replace(model, pool=pool))
            identities[pool] = identity
        services = Services(settings, models, redis)
        server = _Server(services, listener)
        settle_memory()
        listen(listener)
        log.info("Listening on %s", url_of(settings.hostname, settings.port))
        await server.serve_with(_background_tasks(services, identities))


def _background_tasks(services: Services, identities: Mapping[str, str]) -> dict[str, Callable[[], Awaitable[object]]]:
    settings = services.settings
    outages = services.outages
    tasks: dict[str, Callable[[], Awaitable[object]]] = {
        "The subscriber": services.relay.deliver,
        "The renewal of watches": services.relay.renew_watches,
        "The runner of batches and webhooks": TaskRunner(services).run,
        "The keeper of pools": partial(keep_pools, services.redis, identities, settings.queue_partitions, outages),
        "The sweeper of pools": partial(sweep_pools, services),
        "The presence for metrics": partial(services.exporter.stay_present, outages, until=services.relay.draining),
    }
    if settings.keys_file:
        tasks["The reader of --keys-file"] = partial(services.keyring.follow, settings.keys_file)
    return tasks


class _Server(uvicorn.Server):
    """Shuts down gracefully: a signal closes the port, and requests get the grace period or until a second signal."""

    def __init__(self, services: Services, listener: socket.socket) -> None:
        self._relay = services.relay
        self._grace_s = services.settings.graceful_termination_timeout
        self._loop = asyncio.get_running_loop()
        config = uvicorn.Config(
            create_app(services),
            http=TimedConnection,
            ws="none",
            lifespan="off",
            log_config=None,
            access_log=False,
            server_header=False,
        )
        super().__init__(config)
        self._listener = listener
        make_connection = partial(TimedConnection, config, self.server_state, app_state={})
        connections = cast(set[TimedConnection], self.server_state.connections)
        self._acceptor = Acceptor(listener, make_connection, connections, Capacity.of_process())
        self._tasks: list[asyncio.Task[NoReturn]] = []
        self._failure: BaseException | None = None

    async def serve_with(self, background: Mapping[str, Callable[[], Awaitable[object]]]) -> None:
        """Serve, beside these tasks by their names. If one cannot be kept running, shut down and raise why."""
        for name, run in background.items():
            self._start(name, run)
        self._start("The closing of silent connections", self._acceptor.close_overdue)
        try:
            await self.serve(sockets=[])  # the acceptor stands in for uvicorn's
        finally:
            for task in self._tasks:
                task.cancel()
            await asyncio.wait(self._tasks)
        if self._failure:
            raise self._failure

    async def startup(self, sockets: list[socket.socket] | None = None) -> None:
        await super().startup(sockets)
        self._accepting = self._start("The accepting of connections", self._acceptor.accept)

    async def shutdown(self, sockets: list[socket.socket] | None = None) -> None:
        self._accepting.cancel()
        await asyncio.wait([self._accepting])
        await super().shutdown([self._listener])

    def handle_exit(self, sig: int, frame: FrameType | None) -> None:
        is_second_signal = self.should_exit
        self._loop.call_soon_threadsafe(self._hand_over if is_second_signal else self._drain)
        self.should_exit = True

    def _start(self, name: str, run: Callable[[], Awaitable[object]]) -> asyncio.Task[NoReturn]:
        task = asyncio.create_task(keep_running(name, run))
        task.add_done_callback(self._stop_if_failed)
        self._tasks.append(task)
        return task

    def _stop_if_failed(self, task: asyncio.Task[NoReturn]) -> None:
        if not task.cancelled() and not self._failure:
            self._failure = task.exception()
            self.handle_exit(signal.SIGTERM, None)

    def _drain(self) -> None:
        self._relay.draining.set()
        self._loop.call_later(self._grace_s, self._hand_over)

    def _hand_over(self) -> None:
        self._relay.hand_over()
        self._loop.call_later(HAND_OVER_S, self._hang_up)

    def _hang_up(self) -> None:
        """Close the connections of clients that neither read nor finish sending."""
        for connection in list(self.server_state.connections):
            connection.transport.abort()
