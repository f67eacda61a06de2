"""A feed against a real log, with a subscription that misbehaves."""

import random

import pytest

from api.errors import ApiError
from api.jobs import feed as feed_module
from api.jobs.feed import Feed
from common.generation import Budget, Finish, FinishReason, GenerationRequest, Token
from common.queue.claims import WorkerQueue
from common.queue.jobs import JobQueue, Limits, NewJob
from common.queue.keys import Key, new_job_id
from common.queue.messages import Lane
from common.redis.connection import connect
from tests.support.queues import write

POOL = "0" * 12
LENGTH = 30


@pytest.fixture
async def claimed_job(redis_server, monkeypatch):
    """A new feed, and the worker's claim on its job."""
    monkeypatch.setattr(feed_module, "SILENCE_S", 0.01)
    async with await connect(redis_server.url) as redis:
        pool = JobQueue(redis, POOL)
        worker = WorkerQueue(redis, POOL, "worker")
        job = NewJob(new_job_id(POOL), [GenerationRequest([1], LENGTH)], b"", Lane.INTERACTIVE, 60, watched=False)
        await pool.enqueue(job, Limits(1, 1))
        (claim,), _ = await worker.claim(Budget(9, 9, 9), Budget(9, 9, 9))
        feed = Feed(pool, job.id, 1, is_new=True, queue_timeout_s=None)
        feed.on_subscribed()
        yield feed, worker, claim


@pytest.mark.parametrize("seed", range(10))
async def test_each_event_comes_once_and_in_order(claimed_job, seed):
    feed, worker, claim = claimed_job
    chance = random.Random(seed)
    updates = feed.updates()
    seen = []
    for position in range(LENGTH):
        finish = Finish(FinishReason.LENGTH) if position == LENGTH - 1 else None
        claim.add(Token(position, position, "x", 0.0, False, finish=finish))
        await worker.store([claim])
        for _ in range(0 if finish else chance.choice([0, 1, 1, 2])):  # the last event is always lost
            feed.on_message(b"%d %b" % (position + 1, claim.records[-1]))
        if chance.random() < 0.1:
            feed.on_subscribed()
        if chance.random() < 0.5:
            seen += await anext(updates)
    seen += [event async for update in updates for event in update]
    assert [event.token.id for event in seen] == list(range(LENGTH))


async def test_a_message_of_several_events_is_enough_even_if_the_log_gave_its_first(claimed_job, monkeypatch):
    monkeypatch.setattr(feed_module, "SILENCE_S", 3600)
    feed, worker, claim = claimed_job
    async with feed.pool.redis.pubsub() as channel:
        await channel.subscribe(feed.channel)
        await channel.get_message(timeout=60)
        write(claim, 5, 6, 7)
        await worker.store([claim])
        message = (await channel.get_message(timeout=60))["data"]
    await feed.pool.redis.ltrim(feed.pool.key(Key.LOG, feed.job_id), 0, 0)  # so that only the message has the rest
    updates = feed.updates()
    feed.on_subscribed()
    assert [event.token.id for event in await anext(updates)] == [5]
    feed.on_message(message)
    assert [event.token.id for event in await anext(updates)] == [6, 7]


async def test_a_job_that_vanishes_ends_its_feed(claimed_job):
    feed, *_ = claimed_job
    await feed.pool.redis.delete(feed.pool.key(Key.JOB, feed.job_id))
    with pytest.raises(ApiError, match="no longer in Redis"):
        await anext(feed.updates())


async def test_a_long_log_is_read_only_as_fast_as_the_reader_asks(claimed_job):
    feed, worker, claim = claimed_job
    for position in range(5000):
        finish = Finish(FinishReason.LENGTH) if position == 4999 else None
        claim.add(Token(position, 1, "x" * 100, 0.0, False, finish=finish))
        feed.on_message(b"%d %b" % (position + 1, claim.records[-1]))  # far more than its mailbox keeps
    await worker.store([claim])
    late = Feed(feed.pool, feed.job_id, 1, is_new=False, queue_timeout_s=None)
    for reader, most in (feed, 1700), (late, 700):
        updates = [[event.token.position for event in update] async for update in reader.updates()]
        assert [position for update in updates for position in update] == list(range(5000))
        assert max(map(len, updates)) < most


async def test_an_event_that_is_too_large_to_publish_is_read_at_once(claimed_job, monkeypatch):
    monkeypatch.setattr(feed_module, "SILENCE_S", 3600)
    feed, worker, claim = claimed_job
    claim.add(Token(0, 1, "x" * 100_000, 0.0, False))
    await worker.store([claim])
    feed.on_message(b"0 ")
    (event,) = await anext(feed.updates())
    assert len(event.token.text) == 100_000
