"""Background tasks of the API that fail."""

import asyncio
import pkgutil
from functools import partial
from unittest import mock

import pytest

from common.queue.keys import Key
from common.queue.keyspace import Keyspace
from common.redis.subscriber import Subscriptions
from tests.support import faults
from tests.support.background import run_batch
from tests.support.cluster import Api, eventually
from tests.support.http import events, native

# Something that each task calls.
STEPS = {
    "The subscriber": "api.jobs.relay:Subscriptions.run",
    "The renewal of watches": "common.queue.jobs:JobQueue.watch",
    "The runner of batches and webhooks": "arq:Worker._poll_iteration",
    "The keeper of pools": "api.main:keep_pools",
    "The presence for metrics": "api.telemetry.prometheus:Subscriptions.run",
    "The accepting of connections": "api.http.acceptor:Acceptor._next_clients",
}


class PresenceSubscriptions(Subscriptions):
    """Has a `run` of its own, so that it and the relay's subscriber can be spoiled apart."""

    run = Subscriptions.run


def failing(steps, times, error=ZeroDivisionError):
    """Have the first calls of each step raise."""
    faults.short_waits()
    mock.patch("common.system.tasks.FIRST_DELAY_S", 0.001).start()
    mock.patch("api.telemetry.prometheus.Subscriptions", PresenceSubscriptions).start()

    def spoil(step):
        real = pkgutil.resolve_name(step)
        calls = iter(range(times))

        async def spoiled(*arguments):
            if next(calls, None) is not None:
                raise error
            return await real(*arguments)

        mock.patch(step.replace(":", "."), spoiled).start()

    for step in steps:
        spoil(step)


@pytest.mark.parametrize("error", [ZeroDivisionError, asyncio.CancelledError])
def test_tasks_that_fail_are_started_again(cluster, error):
    # A task group takes a child's cancellation for its end, so the other tasks are tried with an exception only.
    names = list(STEPS) if error is ZeroDivisionError else ["The renewal of watches", "The keeper of pools"]
    cluster.worker()
    api = cluster.api(partial(failing, [STEPS[name] for name in names], 2, error))
    eventually(lambda: all(api.log.count(f"{name} has failed, and is started again") == 2 for name in names))
    assert len(events(api.http.post("/generate_stream", json=native()))) == 20
    assert len(run_batch(api, 2)) == 2


@pytest.mark.parametrize("name", ["The subscriber", "The runner of batches and webhooks"])
def test_an_api_whose_task_keeps_failing_exits(cluster, tmp_path, name):
    api = Api(cluster.settings, tmp_path / "api.log", partial(failing, [STEPS[name]], 1000))
    cluster.processes.append(api)
    assert api.wait() == 1
    assert f"{name} has failed 8 times in a row" in api.log
    assert "ZeroDivisionError" in api.log


def test_damaged_records_stop_no_other_batch_job(cluster):
    redis = cluster.redis.client
    shared = Keyspace(redis)
    for digit, record in enumerate([{"spec": b"\xc1"}, {"status": "in_progress"}]):
        batch_id = f"batch_{str(digit) * 32}"
        redis.hset(shared.key(Key.BATCH, batch_id), mapping=record)
        redis.sadd(shared.key(Key.OPEN_BATCHES), batch_id, b"\xff")
    cluster.worker()
    api = cluster.api(faults.short_waits)
    assert len(run_batch(api, 2)) == 2
    assert api.http.get("/metrics").status_code == 200
    assert api.log.count("cannot be read") == 2
    assert "Traceback" not in api.log
