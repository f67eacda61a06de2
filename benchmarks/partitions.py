"""Redis's CPU time on one node and on three, and a claim's among many tenants: python -m benchmarks.partitions

Synthetic workers publish tokens through the real partitions' code, and a subscriber stands for the APIs.
"""

import asyncio
import time
from itertools import cycle
from statistics import median

import uvloop

from common.generation import Budget, Finish, FinishReason, GenerationRequest, Token
from common.queue.claims import PoolSettings, WorkerQueue
from common.queue.jobs import JobQueue, Limits, NewJob
from common.queue.keys import Key, new_job_id
from common.queue.messages import Lane, WorkerStatus
from common.queue.partitions import partition_ids
from common.redis.connection import Outages, connect
from common.redis.subscriber import Subscriptions
from common.tenants import SOLE_TENANT, Tenant
from tests.support.cluster import RedisServer
from tests.support.queues import POOL
from tests.support.redis_cluster import RedisCluster
from worker.serving.heartbeat import INTERVAL_S
from worker.serving.partitions import Partitions

BATCH = 128
LENGTH = 300
STEP_S = 0.015
ROUNDS = 3
PLENTY = Budget(BATCH, 10**9, 10**9)
LIMITS = Limits(10**6, 10**10)


class Deaf:
    def on_subscribed(self):
        pass

    def on_message(self, data):
        pass


def cpu_seconds(clients):
    infos = [client.info("cpu") for client in clients]
    return [info["used_cpu_sys"] + info["used_cpu_user"] for info in infos]


def new_job(partition_id, tenant, choices=1):
    requests = [GenerationRequest([5] * 20, LENGTH)] * choices
    return NewJob(new_job_id(partition_id), requests, b"", Lane.INTERACTIVE, 60, tenant=tenant)


async def generate(partitions):
    """Give every claim its tokens, a step at a time, and renew the leases as a worker does."""
    for position in range(LENGTH):
        began_at = time.monotonic()
        finish = Finish(FinishReason.LENGTH) if position == LENGTH - 1 else None
        token = Token(position, 5, " word", -1.0, False, finish=finish)
        partitions.record([(id_, token) for id_ in partitions.claims])
        if position % round(INTERVAL_S / STEP_S) == 0 or finish:
            await asyncio.gather(*(partition.publisher.store(renew=True) for partition in partitions.all))
        await asyncio.sleep(began_at + STEP_S - time.monotonic())


async def start_worker(redis, worker_id, worker_ids, num_partitions):
    """Return a worker that has filled its batch, from its own partitions as far as they go."""
    worker = Partitions(WorkerQueue(redis, POOL, worker_id), lambda: None, lambda claim: None)
    worker.grow(num_partitions)
    worker.choose_own(worker_ids)
    one = PLENTY._replace(sequences=1)
    while len(worker.claims) < BATCH:
        for claim in await worker.claim(one, one):
            worker.hold(claim)
    return worker


async def one_batch(url, clients, num_partitions, tenants, num_workers=1):
    """Return each master's microseconds for each token of the pool, from the jobs' submission to their end."""
    async with await connect(url) as redis, asyncio.TaskGroup() as tasks:
        subscriptions = Subscriptions(redis, Outages())
        running = [tasks.create_task(subscriptions.run())]
        before = cpu_seconds(clients)
        for _, id_, tenant in zip(
            range(num_workers * BATCH), cycle(partition_ids(POOL, num_partitions)), cycle(tenants)
        ):
            queue = JobQueue(redis, id_)
            job = new_job(id_, tenant)
            subscriptions.subscribe(queue.key(Key.EVENTS, job.id), Deaf())
            await queue.enqueue(job, LIMITS)
        ids = [f"worker{number}" for number in range(num_workers)]
        workers = [await start_worker(redis, id_, ids, num_partitions) for id_ in ids]
        running += [tasks.create_task(worker.run()) for worker in workers]
        await asyncio.gather(*map(generate, workers))
        after = cpu_seconds(clients)
        for task in running:
            task.cancel()
    return [1e6 * (end - start) / (num_workers * BATCH * LENGTH) for start, end in zip(before, after, strict=True)]


async def tokens(single, cluster):
    masters = [master.client for master in cluster.masters]
    teams = [Tenant(name=f"team{number}") for number in range(16)]
    cases = {
        "One node": (single.url, [single.client], 1, [SOLE_TENANT]),
        "One node, 16 tenants": (single.url, [single.client], 1, teams),
        "Three masters": (cluster.url, masters, 3, [SOLE_TENANT]),
        "Three masters, 12 partitions": (cluster.url, masters, 12, [SOLE_TENANT]),
        "Three masters, 12 partitions, 4 workers": (cluster.url, masters, 12, [SOLE_TENANT], 4),
    }
    results = {name: [] for name in cases}
    for _ in range(ROUNDS):
        for name, case in cases.items():
            results[name].append(await one_batch(*case))
    for name, rounds in results.items():
        print(f"{name}: {median(map(sum, rounds)):.1f} µs a token, {median(map(max, rounds)):.1f} on the busiest")


async def script_microseconds(server, call, num_calls=100):
    server.client.config_resetstat()
    for _ in range(num_calls):
        await call()
    return server.client.info("commandstats")["cmdstat_evalsha"]["usec_per_call"]


async def claims(server):
    async with await connect(server.url) as redis:
        queue = JobQueue(redis, POOL)
        worker = WorkerQueue(redis, POOL, "worker")
        one = Budget(1, 10**9, 10**9)
        for num_tenants, num_jobs in (2, 2), (2, 1000), (1000, 1000):
            server.client.flushall()
            for number in range(num_jobs):
                await queue.enqueue(new_job(POOL, Tenant(name=f"team{number % num_tenants}"), choices=100), LIMITS)
            cost = await script_microseconds(server, lambda: worker.claim(one, one))
            print(f"A claim with {100 * num_jobs} sequences of {num_tenants} tenants waiting: {cost:.0f} µs")

        server.client.flushall()
        status = WorkerStatus("worker", 0, "", "", "", "", "", 1, 9, True, 0, 0, 0, 0, 0, 0, 0, 0)
        settings = PoolSettings("", "", {}, {})
        print(f"A claim that finds nothing: {await script_microseconds(server, lambda: worker.claim(one, one)):.0f} µs")
        print(f"A look for overdue work: {await script_microseconds(server, worker.has_overdue_work):.0f} µs")
        print(f"A heartbeat: {await script_microseconds(server, lambda: worker.announce(status, settings, {})):.0f} µs")


def wake_ups(server, num_workers=100, num_messages=500):
    listeners = [server.client.pubsub() for _ in range(num_workers)]
    for listener in listeners:
        listener.subscribe("wake")
    (before,) = cpu_seconds([server.client])
    for _ in range(num_messages):
        server.client.publish("wake", "")
    (after,) = cpu_seconds([server.client])
    print(f"Waking one worker: {1e6 * (after - before) / (num_workers * num_messages):.1f} µs")


if __name__ == "__main__":
    single = RedisServer()
    try:
        with RedisCluster("--appendonly", "yes", "--appendfsync", "no", replicas=False) as cluster:
            uvloop.run(tokens(single, cluster))
        uvloop.run(claims(single))
        wake_ups(single)
    finally:
        single.close()
