"""The queue path alone: API, Redis and SSE, with a source of tokens where a worker's engine would be.

python -m benchmarks.queue_path
"""

import asyncio
import json
import re
import resource
import statistics
import tempfile
import time
from pathlib import Path

import psutil
import uvloop

from common.checkpoints.checkpoint import Checkpoint
from common.generation import Budget, Finish, FinishReason, GenerationRequest, Token
from common.queue import keys
from common.queue.claims import WorkerQueue
from common.queue.jobs import JobQueue, Limits, NewJob
from common.queue.messages import Lane
from common.redis.connection import Outages, connect
from tests.support.checkpoints import save_tiny
from tests.support.cluster import Cluster
from tests.support.fork_server import FORK_SERVER
from tests.support.http import completion, native
from worker.serving.heartbeat import INTERVAL_S
from worker.serving.publisher import Publisher

BATCH = 128  # sequences in a step of one busy worker


async def source(url, pool, num_sequences, step_s):
    """Share the sequences among workers, a batch for each, and spread their steps evenly in time."""
    async with await connect(url) as redis:
        publishers = []
        for start in range(0, num_sequences, BATCH):
            queue = WorkerQueue(redis, pool, f"source-{start}")
            publisher = Publisher(queue, Outages(), on_ended=lambda claim: None)
            budget = Budget(BATCH, 10**9, 10**9)
            claims, _ = await queue.claim(budget, budget)
            publisher.claims = {claim.id: claim for claim in claims}
            publishers.append(publisher)
        assert sum(len(publisher.claims) for publisher in publishers) == num_sequences
        async with asyncio.TaskGroup() as workers:
            for publisher in publishers:
                workers.create_task(work(publisher, step_s))
                await asyncio.sleep(step_s / len(publishers))


async def work(publisher, step_s):
    """Give a worker's publisher tokens whose text is the time at which they were made, and renew its leases."""
    publishing = asyncio.create_task(publisher.run())
    renewing = asyncio.create_task(renew(publisher))
    length = next(iter(publisher.claims.values())).request.max_new_tokens
    for position in range(length):
        made_at = time.monotonic()
        finish = Finish(FinishReason.LENGTH) if position == length - 1 else None
        token = Token(position, 5, f"@{made_at:.6f}", -1.0, False, finish=finish)
        publisher.record([(id_, token) for id_ in publisher.claims])
        await asyncio.sleep(made_at + step_s - time.monotonic())  # a late step is not made up for, as on a GPU
    await publisher.store()
    publishing.cancel()
    renewing.cancel()


async def renew(publisher):
    while True:
        await asyncio.sleep(INTERVAL_S)
        await publisher.store(renew=True)


def run_source(*arguments):
    uvloop.run(source(*arguments))


class Stream(asyncio.Protocol):
    """A client that is cheap enough to share the cores."""

    def __init__(self, request, arrivals):
        self.begun = asyncio.Event()
        self.done = asyncio.get_running_loop().create_future()
        self._request = request
        self._arrivals = arrivals

    def connection_made(self, transport):
        self._transport = transport
        transport.write(self._request)

    def data_received(self, data):
        self._arrivals.append((time.monotonic(), data))
        self.begun.set()
        if data.endswith(b"0\r\n\r\n"):
            self._transport.close()
            self.done.set_result(None)


def cpu_seconds(pid):
    times = psutil.Process(pid).cpu_times()
    return times.user + times.system


async def relay(cluster, api, pool, num_streams, length, step_ms):
    body = json.dumps(completion(max_tokens=length, stream=True))
    head = f"POST /v1/completions HTTP/1.1\r\nHost: a\r\nContent-Type: application/json\r\nContent-Length: {len(body)}"
    request = f"{head}\r\n\r\n{body}".encode()
    arrivals = []
    streams = []
    for _ in range(num_streams):
        connecting = asyncio.get_running_loop().create_connection(
            lambda: Stream(request, arrivals), "127.0.0.1", api.port
        )
        streams.append((await connecting)[1])
    await asyncio.gather(*(stream.begun.wait() for stream in streams))
    connections = len(cluster.redis.client.client_list()) - 1
    redis_pid = cluster.redis.process.pid
    api_before_s = cpu_seconds(api.pid)
    redis_before_s = cpu_seconds(redis_pid)
    FORK_SERVER.launch(run_source, cluster.redis.url, pool, num_streams, step_ms / 1000)
    await asyncio.gather(*(stream.done for stream in streams))

    times = [(float(made), seen) for seen, data in arrivals for made in re.findall(rb'"@([\d.]+)"', data)]
    assert len(times) == num_streams * length
    api_us = 1e6 * (cpu_seconds(api.pid) - api_before_s) / len(times)
    redis_us = 1e6 * (cpu_seconds(redis_pid) - redis_before_s) / len(times)
    delays = sorted(1000 * (seen - made) for made, seen in times)
    print(
        f"{num_streams} streams, a step every {step_ms} ms: "
        f"relayed {len(times) / (times[-1][1] - times[0][0]):.0f} tokens/s; "
        f"delay {statistics.median(delays):.2f} ms at the median, {delays[len(delays) * 99 // 100]:.1f} at 99%; "
        f"CPU a token {api_us:.0f} us in the API, {redis_us:.1f} in Redis; {connections} connections to Redis"
    )


async def submit_and_poll(cluster, api, pool):
    def median_ms(call):
        times = []
        for _ in range(300):
            start = time.perf_counter()
            call()
            times.append(time.perf_counter() - start)
        return 1000 * statistics.median(times)

    async with await connect(cluster.redis.url) as redis:
        jobs = JobQueue(redis, pool)
        first = api.submit(native())
        for waiting in 100, 100_000:
            for _ in range(waiting - (await jobs.backlog())[Lane.BACKGROUND].depth):
                job = NewJob(keys.new_job_id(pool), [GenerationRequest([5] * 20, 20)], b"", Lane.BACKGROUND, 60)
                await jobs.enqueue(job, Limits(10**6, 10**10))
            poll = median_ms(lambda: api.job(first))
            submit = median_ms(lambda: api.submit(native()))
            memory = cluster.redis.client.info("memory")["used_memory"]
            print(
                f"{waiting} jobs waiting: submit {submit:.2f} ms, poll {poll:.2f} ms; Redis uses {memory / 1e6:.0f} MB"
            )


async def main(folder):
    model = save_tiny(folder / "model")
    pool = keys.pool_id(Checkpoint.find(str(model)).identity())
    with Cluster(folder, model) as cluster:
        api = cluster.api(max_concurrent_requests=10_000)
        for num_streams, step_ms in (1, 5), (1, 15), (BATCH, 5), (BATCH, 8), (BATCH, 15):
            await relay(cluster, api, pool, num_streams, 500, step_ms)
        await relay(cluster, api, pool, 16 * BATCH, 75, 125)
        await submit_and_poll(cluster, api, pool)


if __name__ == "__main__":
    resource.setrlimit(resource.RLIMIT_NOFILE, (10_000, resource.getrlimit(resource.RLIMIT_NOFILE)[1]))
    with tempfile.TemporaryDirectory() as scratch:
        uvloop.run(main(Path(scratch)))
