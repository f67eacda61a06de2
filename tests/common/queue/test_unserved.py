"""Jobs in a pool that has no worker."""

import time

import pytest

from common.errors import ErrorType
from common.queue.directory import Directory
from common.queue.keys import Key
from common.queue.messages import Lane, Status
from common.queue.unserved import UnservedPool
from tests.support.queues import (
    POOL,
    logged,
    submit,
)

DAY_S = 86_400


@pytest.fixture
def pool(jobs):
    return UnservedPool(jobs.redis, POOL)


async def go_back(jobs, job, seconds, *pool_fields):
    await jobs.redis.hincrby(jobs.key(Key.JOB, job.id), "created", -1000 * seconds)
    for field in pool_fields:
        await jobs.redis.hincrby(jobs.key(Key.POOL), field, -1000 * seconds)


async def test_a_job_fails_after_its_ttl_once_no_api_serves_its_model(jobs, pool):
    job = await submit(jobs, 3, 3, lane=Lane.BACKGROUND)
    await pool.sweep("old-model")
    await go_back(jobs, job, 10, "unserved_since", "served_at")
    assert not await pool.sweep(None)
    waiting = await pool.waiting_jobs()
    assert waiting == ("old-model", 2, 0, pytest.approx(time.time() + 50, abs=30))
    assert (await jobs.read(job.id)).unserved == ("old-model", waiting.fails_at)

    await go_back(jobs, job, 60, "unserved_since", "served_at")
    assert not await pool.sweep(None)
    assert [event.error_type for event in await logged(jobs, job)] == [ErrorType.UNAVAILABLE]
    assert await pool.waiting_jobs() is None
    await jobs.erase(job.id)
    assert await pool.sweep(None)


async def test_a_job_waits_a_day_while_an_api_serves_its_model(jobs, pool):
    job = await submit(jobs)
    await pool.sweep("model")
    for seconds, status in (DAY_S - 600, Status.QUEUED), (600, Status.FAILED):
        await go_back(jobs, job, seconds, "unserved_since")
        await pool.sweep(None)  # another API, with another model
        assert await jobs.statuses([job.id]) == [status]


async def test_time_in_which_nothing_ran_does_not_count(jobs, pool):
    job = await submit(jobs)
    await pool.sweep("model")
    await go_back(jobs, job, 3 * DAY_S, "unserved_since", "served_at", "swept_at")
    await pool.sweep(None)
    await pool.sweep("model")
    assert await jobs.statuses([job.id]) == [Status.QUEUED]


async def test_nor_does_it_for_a_job_that_came_long_after_the_workers_left(jobs, pool):
    job = await submit(jobs)
    await pool.sweep("model")
    await jobs.redis.hincrby(jobs.key(Key.POOL), "unserved_since", -1000 * 5 * DAY_S)
    await go_back(jobs, job, 3 * DAY_S, "unserved_since", "served_at", "swept_at")
    await pool.sweep("model")
    assert await jobs.statuses([job.id]) == [Status.QUEUED]


@pytest.mark.parametrize("num_ahead", [1, 700])
async def test_a_job_that_may_wait_longer_holds_back_no_other_s_expiry(jobs, pool, num_ahead):
    patient = await submit(jobs, *[3] * num_ahead, limit=1000)
    await jobs.redis.hset(jobs.key(Key.JOB, patient.id), "ttl", DAY_S)
    job = await submit(jobs, limit=1000)
    await pool.sweep(None)
    await go_back(jobs, job, 70, "unserved_since")
    for _ in range(2):
        await pool.sweep(None)
    assert await jobs.statuses([patient.id, job.id]) == [Status.QUEUED, Status.FAILED]


async def test_the_first_job_to_expire_need_not_be_the_oldest(jobs, pool):
    patient, job = await submit(jobs), await submit(jobs)
    await jobs.redis.hset(jobs.key(Key.JOB, patient.id), "ttl", DAY_S)
    await pool.sweep(None)
    assert (await pool.waiting_jobs()).fails_at == (await jobs.read(job.id)).unserved.fails_at


async def test_a_pool_that_never_registered_is_found(jobs):
    await submit(jobs)
    directory = Directory(jobs.redis)
    await directory.discover()
    assert await directory.pools() == [POOL]
