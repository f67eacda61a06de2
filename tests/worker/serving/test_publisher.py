"""What the publisher writes to a real Redis, and what it holds back."""

import asyncio
import math

import pytest

from common.generation import Finish, FinishReason, Token
from common.queue.claims import WorkerQueue
from common.queue.jobs import JobQueue
from common.queue.messages import Status
from common.redis.connection import Outages, connect
from tests.support.queues import CANCELLED, POOL, claim, logged_ids, submit
from worker.engine.failures import Failure
from worker.serving import publisher as publisher_module
from worker.serving.publisher import Publisher


class Bench:
    """A running publisher. It notes each call to Redis as the number of new tokens of each claim in it."""

    def __init__(self, redis):
        self.jobs = JobQueue(redis, POOL)
        self.queue = WorkerQueue(redis, POOL, "worker")
        self.ended = asyncio.Queue()
        self.publisher = Publisher(self.queue, Outages(), self.ended.put_nowait)
        self.writes = asyncio.Queue()
        store = self.queue.store

        async def noted_store(claims, *, renew):
            counts = {each: len(each.records) - each.num_stored for each in claims}
            ended = await store(claims, renew=renew)
            self.writes.put_nowait(counts)
            return ended

        self.queue.store = noted_store

    async def begin(self):
        """Claim a new job, and see that its first token is written without any other."""
        job = await submit(self.jobs)
        (claimed,) = await claim(self.queue)
        self.publisher.claims[claimed.id] = claimed
        await self.step(claimed)
        assert await self.writes.get() == {claimed: 1}
        return job, claimed

    async def step(self, *claims, finish=None):
        tokens = [Token(len(each.records), len(each.records), "x", -1.0, False, finish=finish) for each in claims]
        self.publisher.record([(each.id, token) for each, token in zip(claims, tokens, strict=True)])
        await asyncio.sleep(0)  # for the publisher to begin any write


@pytest.fixture
async def bench(redis_server, monkeypatch):
    """Every step counts as close to the last, and a hold does not end by itself."""
    monkeypatch.setattr(publisher_module, "COALESCE_BELOW_S", math.inf)
    monkeypatch.setattr(publisher_module, "MAX_HOLD_S", 3600)
    async with await connect(redis_server.url) as redis:
        bench = Bench(redis)
        publishing = asyncio.create_task(bench.publisher.run())
        yield bench
        publishing.cancel()


async def test_a_first_and_a_last_token_are_written_at_once_while_their_neighbour_s_wait(bench):
    _, neighbour = await bench.begin()
    await bench.step(neighbour)
    job, claimed = await bench.begin()
    await bench.step(neighbour, claimed)
    await bench.step(claimed, finish=Finish(FinishReason.LENGTH))
    assert await bench.writes.get() == {claimed: 2}
    assert await logged_ids(bench.jobs, job) == [0, 1, 2]
    assert (await bench.jobs.read(job.id)).status is Status.COMPLETED


async def test_a_failure_is_written_at_once(bench):
    job, claimed = await bench.begin()
    bench.publisher.record([(claimed.id, Failure("broken"))])
    assert await bench.ended.get() is claimed
    assert (await bench.jobs.read(job.id)).status is Status.FAILED


async def test_a_slow_step_is_written_at_once_with_those_that_were_held_back(bench, monkeypatch):
    _, claimed = await bench.begin()
    for _ in range(3):
        await bench.step(claimed)
    monkeypatch.setattr(publisher_module, "COALESCE_BELOW_S", 0)
    await bench.step(claimed)
    assert await bench.writes.get() == {claimed: 4}


async def test_each_hold_ends_without_another_step_and_finds_a_cancellation(bench, monkeypatch):
    job, claimed = await bench.begin()
    monkeypatch.setattr(publisher_module, "MAX_HOLD_S", 0.001)
    await bench.step(claimed)
    assert await bench.writes.get() == {claimed: 1}
    await bench.jobs.abort(job.id, Status.CANCELLED, CANCELLED)
    await bench.step(claimed)
    assert await bench.ended.get() is claimed


async def test_a_sequence_is_handed_over_with_the_tokens_that_were_held_back(bench):
    _, claimed = await bench.begin()
    await bench.step(claimed)
    await bench.publisher.release([claimed])
    (taken_over,) = await claim(WorkerQueue(bench.jobs.redis, POOL, "other"))
    assert taken_over.inherited == [0, 1]
