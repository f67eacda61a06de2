"""`tokenmill serve`: every role on one machine."""

import asyncio
import http.client
import json
import logging
import secrets
import shlex
from collections.abc import Collection
from contextlib import ExitStack, closing
from functools import partial
from typing import Any

from api.http.keyring import Keyring
from cli.flags import as_variables
from cli.serve.erasing import erase_from_disk, erasing_regularly
from cli.serve.placement import count_gpus, worker_settings
from cli.serve.private_redis import PrivateRedis, private_redis
from cli.serve.processes import TOKENMILL, ProcessGroup
from cli.serve.supervisor import Child, StopOrder, Supervisor
from cli.serve.tunnel import check_tunnel, open_tunnel
from common.checkpoints.checkpoint import Checkpoint
from common.generation import Task
from common.queue.revisions import agreed_checkpoint
from common.redis.connection import connect
from common.settings import ServeSettings
from common.system.listening import bind, local_host, url_of

# A route and a body to try, for the first of these tasks that is served.
EXAMPLES: dict[Task, tuple[str, object]] = {
    Task.GENERATE: ("/generate_stream", {"inputs": "Once upon a time", "parameters": {"max_new_tokens": 40}}),
    Task.EMBED: ("/embed", {"inputs": "Once upon a time"}),
    Task.SCORE: ("/predict", {"inputs": ["Where is the mill?", "It stands by the river."]}),
}

log = logging.getLogger(__name__)


def run_serve(settings: ServeSettings) -> None:
    """Start Redis, the workers and the API, and keep them running until a signal comes."""
    bind(settings.hostname, settings.port).close()  # the quick checks come before a long download
    Keyring(settings)  # refuses a bad keys file
    if settings.ngrok:
        check_tunnel(settings)
    with ExitStack() as stack:
        redis = None
        if not settings.redis_url:
            redis = stack.enter_context(private_redis(settings.data_dir))
        settings = _download_models(settings)
        if settings.keys_file and not settings.api_key:  # we must ask the API too, and the file may have only hashes
            settings = settings.model_copy(update={"api_key": (secrets.token_urlsafe(),)})

        group = stack.enter_context(ProcessGroup())
        supervisor = stack.enter_context(Supervisor(group, settings.graceful_termination_timeout))
        if redis:
            _start_redis(supervisor, redis)
            stack.enter_context(erasing_regularly(redis))
            settings = settings.model_copy(update={"redis_url": redis.url})
        worker_pids = _start_workers(supervisor, settings)
        supervisor.start(Child("The API", StopOrder.API, [*TOKENMILL, "api"], as_variables(settings)))
        supervisor.watch_until(lambda: worker_pids <= _ready_worker_pids(settings))

        if settings.ngrok:
            log.info("ngrok forwards from %s", open_tunnel(settings))
        message = ready_message(settings, _served_tasks(settings))
        print(json.dumps({"message": message}) if settings.json_output else message, flush=True)
        supervisor.keep_running()


def _download_models(settings: ServeSettings) -> ServeSettings:
    """Fetch each model, and return settings that pin its commit, so that children agree even if a branch moves."""
    if settings.redis_url:
        checkpoints = asyncio.run(_checkpoints_of_pools(settings))
    else:
        checkpoints = [
            Checkpoint.find(id_, revision, settings.for_model(id_).trust_remote_code)
            for id_, revision in settings.models
        ]
    for checkpoint in checkpoints:
        checkpoint.whole.fetch_weights(settings.for_model(checkpoint.model_id).weights_cache_override)
    return settings.model_copy(update={"model_id": tuple(map(_pinned_id, checkpoints))})


def _pinned_id(checkpoint: Checkpoint) -> str:
    return f"{checkpoint.model_id}@{checkpoint.commit}" if checkpoint.commit else checkpoint.model_id


async def _checkpoints_of_pools(settings: ServeSettings) -> list[Checkpoint]:
    """Find each model at the commit that the other users of this Redis have agreed on."""
    async with await connect(settings.redis_url) as redis:
        return [
            await agreed_checkpoint(redis, id_, revision, settings.for_model(id_)) for id_, revision in settings.models
        ]


def _start_redis(supervisor: Supervisor, redis: PrivateRedis) -> None:
    erase = partial(erase_from_disk, redis)
    supervisor.start(Child("Redis", StopOrder.REDIS, redis.command, log=str(redis.log), before_stop=erase))
    supervisor.watch_until(redis.is_ready)
    asyncio.run(_check_redis(redis.url))


async def _check_redis(url: str) -> None:
    """Connect once, so that a Redis that does not suit us is reported here and not by every child."""
    redis = await connect(url)
    await redis.aclose()


def _start_workers(supervisor: Supervisor, settings: ServeSettings) -> set[int]:
    """Start every worker, and return their process ids."""
    pids = set()
    for number, worker in enumerate(worker_settings(settings, count_gpus(settings)), start=1):
        child = Child(f"Worker {number}", StopOrder.WORKER, [*TOKENMILL, "worker"], as_variables(worker))
        pids.add(supervisor.start(child).pid)
    return pids


def _ready_worker_pids(settings: ServeSettings) -> set[int]:
    """Ask the API for its workers' process ids. There are none while it does not answer."""
    return {worker["pid"] for worker in _ask_api(settings, "/workers") or ()}


def _served_tasks(settings: ServeSettings) -> list[str]:
    listing = _ask_api(settings, "/v1/models")
    return [model["task"] for model in listing["data"]] if listing else []


def _ask_api(settings: ServeSettings, path: str) -> Any:
    """Return the API's reply, or None if it gives none or an error."""
    headers = {"authorization": f"Bearer {settings.api_key[0]}".encode()} if settings.api_key else {}
    try:
        with closing(http.client.HTTPConnection(local_host(settings.hostname), settings.port, timeout=1)) as connection:
            connection.request("GET", path, headers=headers)
            response = connection.getresponse()
            return json.load(response) if response.status == 200 else None
    except (OSError, http.client.HTTPException):
        return None


def ready_message(settings: ServeSettings, tasks: Collection[str] = ()) -> str:
    """Word the line that ends the start, with the URLs and a request to try."""
    url = url_of(local_host(settings.hostname), settings.port)
    model_ids = ", ".join(model_id for model_id, _ in settings.models)
    links = [f"OpenAI's API at {url}/v1"]
    if not settings.disable_ui:
        links.append(f"web page at {url}/ui")
    links.append(f"docs at {url}/docs")

    route, body = EXAMPLES[next((task for task in EXAMPLES if task in tasks), Task.GENERATE)]
    curl = shlex.join(["curl", "-N", url + route, "-H", "Content-Type: application/json", "-d", json.dumps(body)])
    if settings.needs_key:
        curl += ' -H "Authorization: Bearer $API_KEY"'
    return f"Ready: {model_ids} at {url} ({', '.join(links)}). Try: {curl}"
