"""The ACL that the manual shows."""

import re
import signal
from concurrent.futures import ThreadPoolExecutor

import pytest

from common.errors import StartupError
from common.redis.connection import connect
from tests.support import faults
from tests.support.background import WITH_WEBHOOKS, run_batch
from tests.support.cluster import eventually
from tests.support.commands import ACL, ROOT
from tests.support.http import events, native
from tests.support.receiver import Receiver

ALLOWED = {word[1:] for word in ACL if word.startswith("+")}
CONTAINERS = "xgroup", "xinfo", "pubsub"  # commands that are allowed by subcommand


def commands_in_scripts():
    commands = set()
    for script in ROOT.glob("common/queue/lua/*.lua"):
        for name, next_word in re.findall(r"redis\.p?call\('(\w+)'(?:, '(\w+)')?", script.read_text().lower()):
            commands.add(f"{name}|{next_word}" if name in CONTAINERS else name)
    return commands


def url_of(server):
    return f"{server.url.replace('unix://', 'unix://tokenmill:PASSWORD@')}?db=1"


def test_it_allows_every_command_in_the_scripts():
    assert {"hset", "xgroup|create"} <= commands_in_scripts() <= ALLOWED


def test_every_role_works_under_it_and_it_allows_no_more(cluster):
    admin = cluster.redis.client
    admin.execute_command(*ACL)
    admin.config_resetstat()
    cluster.settings["redis_url"] = url_of(cluster.redis)
    worker = cluster.worker(faults.paced)
    api = cluster.api(faults.short_waits, **WITH_WEBHOOKS)

    assert len(events(api.http.post("/generate_stream", json=native()))) == 20
    with Receiver(500) as receiver:
        body = native() | {"webhook_url": receiver.url}
        job_id = api.http.post("/jobs", json=body, headers={"idempotency-key": "a"}).json()["id"]
        eventually(lambda: len(receiver.requests) == 2)
    assert api.http.delete(f"/jobs/{job_id}").json()["status"] == "completed"
    with ThreadPoolExecutor() as threads, cluster.holding(steps=0):
        answers = threads.submit(run_batch, api, 3)
        eventually(lambda: "cmdstat_pexpire" in admin.info("commandstats"))  # a batch that lasts renews its lease
    assert len(answers.result()) == 3
    for path in "/live", "/health", "/metrics", "/pool", "/v1/files", "/v1/files?order=asc", "/v1/batches":
        assert api.http.get(path).status_code == 200, admin.acl_log()
    for file in api.http.get("/v1/files").json()["data"]:
        assert api.http.delete(f"/v1/files/{file['id']}").status_code == 200
    for process in worker, api:
        process.signal(signal.SIGTERM)
        assert process.wait() == 0
        assert "WARNING" not in process.log

    assert admin.acl_log() == []
    used = {name.removeprefix("cmdstat_") for name in admin.info("commandstats")}
    assert ALLOWED - used - commands_in_scripts() == set()


async def test_a_user_with_too_few_rights_is_told(redis_server):
    redis_server.client.execute_command(*ACL, "-info")
    with pytest.raises(StartupError, match=r"refused a command .*'info'.*the ACL in"):
        await connect(url_of(redis_server))
