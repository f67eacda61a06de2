"""One pool over a Redis Cluster of three masters, each with a replica."""

import asyncio
import re
import signal
import time
from concurrent.futures import ThreadPoolExecutor
from functools import partial

import psutil
import pytest

from common.errors import StartupError
from common.generation import GenerationRequest
from common.queue.claims import WorkerQueue
from common.queue.jobs import JobQueue, Limits, NewJob
from common.queue.keys import new_job_id, pool_of
from common.queue.messages import Lane
from common.queue.partitions import partition_ids
from common.redis.connection import connect
from tests.support import faults
from tests.support.background import WITH_WEBHOOKS, run_batch
from tests.support.cluster import eventually
from tests.support.commands import ACL, ROOT
from tests.support.http import chat, completion, events, native
from tests.support.queues import PLENTY, POOL
from tests.support.receiver import Receiver
from tests.support.redis_cluster import RedisCluster
from tests.support.tenants import as_tenant, totals, write_keys
from worker.serving.partitions import Partitions

NUM_STREAMS = 6
LENGTH = 200


@pytest.fixture
def nodes(cluster):
    with RedisCluster() as nodes:
        cluster.settings |= {"redis_url": nodes.url, "queue_partitions": 3}
        yield nodes


def stream(api, number):
    body = completion(f"word {number}", max_tokens=LENGTH, stream=True)
    with api.http.stream("POST", "/v1/completions", json=body) as response:
        return [event["choices"] for event in events(response)[:-1]]


def wait_for_tokens(api):

    def running():
        jobs = api.http.get("/pool").json()["models"][0]["jobs"]
        return [job for job in jobs if job["status"] == "running" and job["generated_tokens"] >= 10]

    eventually(lambda: len(running()) == NUM_STREAMS)


def tags_in(node):
    return {key.split("{")[1].split("}")[0] for key in node.client.keys("*:queue:interactive")}


def test_streams_stay_whole_through_a_migration_and_a_failover(cluster, nodes):
    cluster.worker(faults.paced)
    api = cluster.api()
    with ThreadPoolExecutor(NUM_STREAMS) as threads:
        expected = list(threads.map(stream, [api] * NUM_STREAMS, range(NUM_STREAMS)))
        first, second, third = nodes.masters
        (tag,) = tags_in(first)

        def migrate():
            nodes.migrate(tag, second, between_keys=lambda: time.sleep(0.01))

        def fail_over():
            third.client.execute_command("WAIT", 1, 5000)
            third.kill()

        for fault in migrate, fail_over:
            with cluster.holding(steps=40):
                streams = [threads.submit(stream, api, number) for number in range(NUM_STREAMS)]
                wait_for_tokens(api)
            fault()
            assert [each.result() for each in streams] == expected

    assert nodes.master_of(tag) is second
    assert nodes.replicas[2].client.info()["role"] == "master"
    assert eventually(lambda: api.http.get("/usage").is_success)
    assert totals(api, "default")["output_tokens"] == 3 * NUM_STREAMS * LENGTH
    assert not [process.log for process in cluster.processes if "Traceback" in process.log]


def test_flowing_streams_survive_a_planned_failover_and_a_crash_under_the_least_acl(cluster, nodes):
    manual = (ROOT / "docs/redis-cluster.md").read_text()
    for node in nodes.nodes:
        node.client.execute_command(*ACL, *re.search(r"add `(\+cluster[^`]*)`", manual)[1].split())
    cluster.settings["redis_url"] = nodes.url.replace("://", "://tokenmill:PASSWORD@")
    for _ in range(2):
        cluster.worker(faults.paced)
    api = cluster.api()
    assert len(run_batch(api, 3)) == 3
    with ThreadPoolExecutor(NUM_STREAMS) as threads:
        expected = list(threads.map(stream, [api] * NUM_STREAMS, range(NUM_STREAMS)))
        for fault in partial(nodes.replicas[0].cluster, "FAILOVER"), nodes.masters[1].kill:
            total = totals(api, "default")["requests"]
            streams = [threads.submit(stream, api, number) for number in range(NUM_STREAMS)]
            eventually(lambda total=total: totals(api, "default")["requests"] == total + NUM_STREAMS)
            time.sleep(0.2)  # for the replicas to have the jobs
            fault()
            assert [each.result() for each in streams] == expected
    assert not [entry for node in nodes.live_nodes() for entry in node.client.acl_log()]


def test_each_master_carries_about_a_third(cluster, nodes):
    cluster.worker()
    api = cluster.api()
    for master in nodes.masters:
        master.client.config_resetstat()
    with ThreadPoolExecutor(NUM_STREAMS) as threads:
        list(threads.map(stream, [api] * 30, range(30)))
    counts = [master.client.info("stats")["total_commands_processed"] for master in nodes.masters]
    assert all(0.25 < count / sum(counts) < 0.42 for count in counts), counts


def test_jobs_batches_webhooks_and_limits_span_the_partitions(cluster, nodes, tmp_path):
    keys = write_keys(tmp_path / "keys.toml", mill={}, small={"max_concurrent_sequences": 2})
    api = cluster.api(faults.short_waits, keys_file=keys, **WITH_WEBHOOKS)
    mill, small = as_tenant(api, "mill"), as_tenant(api, "small")
    assert [small.http.post("/jobs", json=native()).status_code for _ in range(3)] == [202, 202, 429]
    job_ids = [mill.submit(native()) for _ in range(6)]
    assert len({job_id.partition("-")[0] for job_id in job_ids}) == 3
    assert {job["id"] for job in mill.http.get("/jobs").json()["data"]} == set(job_ids)
    assert mill.http.get("/pool").json()["models"][0]["queues"]["background"]["depth"] == 8

    cluster.worker(queue_partitions=1)  # it learns of the others from the pool
    assert len({mill.job(job_id, wait=60)["text"] for job_id in job_ids}) == 1
    assert len(run_batch(mill, 7)) == 7
    with Receiver() as receiver:
        body = native() | {"webhook_url": receiver.url}
        repeats = {mill.http.post("/jobs", json=body, headers={"idempotency-key": "a"}).json()["id"] for _ in range(3)}
        eventually(lambda: receiver.requests)
    assert len(repeats) == 1
    assert totals(mill, "mill")["output_tokens"] == 14 * 20

    first_turn = chat("The mill by the river. " * 9)
    replies = [mill.http.post("/v1/chat/completions", json=first_turn)]
    for _ in range(2):
        first_turn["messages"] += [{"role": "assistant", "content": "Yes. " * 20}, {"role": "user", "content": "Go on"}]
        replies.append(mill.http.post("/v1/chat/completions", json=first_turn))
    assert len({reply.headers["x-job-id"].partition("-")[0] for reply in replies}) == 1
    prints = {mill.http.post("/v1/completions", json=completion()).json()["system_fingerprint"] for _ in range(3)}
    assert len(prints) == 1
    assert not [process.log for process in cluster.processes if "WARNING" in process.log]


async def test_a_node_that_hangs_keeps_no_worker_from_the_others(nodes):
    async with await connect(nodes.url) as redis:
        partitions = Partitions(WorkerQueue(redis, POOL, "worker"), lambda: None, lambda claim: None)
        partitions.grow(3)
        hung, *healthy = partition_ids(POOL, 3)
        assert await partitions.claim(PLENTY, PLENTY) == []
        for id_ in hung, *healthy:
            job = NewJob(new_job_id(id_), [GenerationRequest([7], 9)], b"", Lane.INTERACTIVE, 60)
            await JobQueue(redis, id_).enqueue(job, Limits(9, 10**9))
        partitions.look_for_work()
        process = nodes.master_of(hung).process
        process.send_signal(signal.SIGSTOP)
        claims = [claim for _ in range(2) for claim in await partitions.claim(PLENTY, PLENTY)]
        assert {pool_of(claim.job_id) for claim in claims} == set(healthy)
        process.send_signal(signal.SIGCONT)
        claims = []
        while not claims:  # the late claim is given back
            await asyncio.sleep(0.05)
            partitions.look_for_work()
            claims = await partitions.claim(PLENTY, PLENTY)
        assert [pool_of(claim.job_id) for claim in claims] == [hung]


def test_made_up_ids_open_no_connections(cluster, nodes):
    api = cluster.api()
    process = psutil.Process(api.pid)
    before = process.num_fds()
    for number in range(150):
        job_id = new_job_id(f"{number:012x}")
        assert api.http.get(f"/jobs/{job_id}").status_code == 404
        assert api.http.get("/pool", params={"follow": job_id}).is_success
    assert process.num_fds() < before + 50


async def test_the_wrong_scheme_is_named():
    with RedisCluster(replicas=False) as nodes, pytest.raises(StartupError, match=r"part of a cluster.*redis\+cluster"):
        await connect(f"redis://127.0.0.1:{nodes.masters[0].port}")


async def test_any_node_that_evicts_is_refused_but_a_dead_one_is_not(nodes):
    def lists_all_replicas():  # Redis hides one until it has replicated something
        return all(replicas for _, _, _, *replicas in nodes.masters[0].cluster("SLOTS"))

    eventually(lists_all_replicas)
    for node in nodes.nodes:
        node.client.config_set("maxmemory", "1gb", "maxmemory-policy", "allkeys-lru")
        with pytest.raises(StartupError, match="maxmemory-policy from allkeys-lru to noeviction"):
            await connect(nodes.url)
        node.client.config_set("maxmemory-policy", "noeviction")
    nodes.replicas[0].kill()
    async with await connect(nodes.url) as redis:
        assert await redis.ping()
