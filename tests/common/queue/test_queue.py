"""The scripts, on a real Redis."""

import asyncio

import pytest

from common.errors import ErrorType
from common.generation import Budget, GenerationRequest
from common.queue.jobs import Limits, NewJob
from common.queue.keys import Key, new_job_id, pool_of
from common.queue.messages import Aborted, Lane, Status
from common.queue.refusals import QueueFull
from tests.support.queues import (
    CANCELLED,
    POOL,
    assert_queue_empty,
    claim,
    lapse,
    logged,
    logged_ids,
    submit,
    write,
)


async def test_a_job_completes_with_its_last_sequence(jobs, worker):
    job = await submit(jobs, 3, 4)
    assert (await jobs.read(job.id)).status is Status.QUEUED
    first, second = await claim(worker)
    assert [first.request, second.request] == job.requests

    write(first, 1, 2, finish=True)
    write(second, 3)
    assert await worker.store([first, second]) == [first]
    assert (await jobs.read(job.id)).status is Status.RUNNING
    write(second, 4, finish=True)
    assert await worker.store([second]) == [second]

    state = await jobs.read(job.id)
    assert (state.status, state.attempts, state.worker) == (Status.COMPLETED, 1, "first")
    assert await logged_ids(jobs, job) == [1, 2, 3, 4]
    assert 0 < await jobs.redis.ttl(jobs.key(Key.JOB, job.id)) <= 60
    assert 0 < await jobs.redis.ttl(jobs.key(Key.LOG, job.id)) <= 60
    await assert_queue_empty(jobs)


async def test_a_worker_claims_only_what_its_next_step_can_prefill(jobs, worker, other):
    await submit(jobs, 60, 60, 60, 60)
    claims, more = await worker.claim(Budget(10, 100, 1000), Budget(10, 100, 1000))
    assert ([claim.index for claim in claims], more) == ([0, 1], {Lane.INTERACTIVE})
    assert await claim(worker, Budget(10, 100, 59)) == []
    assert [claim.index for claim in await claim(other)] == [2, 3]


async def test_interactive_work_is_claimed_first(jobs, worker):
    await submit(jobs, lane=Lane.BACKGROUND)
    urgent = await submit(jobs)
    assert [claim.job_id for claim in await claim(worker, Budget(1, 100, 100))] == [urgent.id]


async def test_the_queue_is_bounded_and_a_repeated_enqueue_is_harmless(jobs):
    job = await submit(jobs, 3, 3, limit=3)
    await jobs.enqueue(job, Limits(3, 10**9))
    with pytest.raises(QueueFull):
        await submit(jobs, 3, 3, limit=3)
    await submit(jobs, limit=3)
    assert await jobs.redis.xlen(jobs.key(Key.QUEUE, Lane.INTERACTIVE)) == 3


async def test_a_step_that_is_sent_twice_is_logged_once(jobs, worker):
    job = await submit(jobs)
    (claimed,) = await claim(worker)
    write(claimed, 1, 2)
    await worker.store([claimed])
    claimed.num_stored = 0  # as if the answer had been lost
    write(claimed, 3)
    await worker.store([claimed])
    assert await logged_ids(jobs, job) == [1, 2, 3]


async def test_a_worker_resends_what_the_log_has_lost(jobs, worker):
    job = await submit(jobs)
    (claimed,) = await claim(worker)
    write(claimed, 1, 2, 3)
    await worker.store([claimed])
    await jobs.redis.rpop(jobs.key(Key.LOG, job.id), 2)
    await jobs.redis.hset(jobs.key(Key.JOB, job.id), "logged:0", 1)
    write(claimed, 4, finish=True)
    assert await worker.store([claimed]) == []
    assert await worker.store([claimed]) == [claimed]
    assert await logged_ids(jobs, job) == [1, 2, 3, 4]


@pytest.mark.parametrize("how", ["released", "lapsed"])
async def test_a_sequence_moves_with_its_tokens_and_the_old_fence_is_refused(jobs, worker, other, how):
    job = await submit(jobs)
    (claimed,) = await claim(worker)
    write(claimed, 1, 2)
    await worker.store([claimed])
    assert await claim(other) == []
    await (worker.release([claimed]) if how == "released" else lapse(jobs))

    (taken_over,) = await claim(other)
    assert taken_over.inherited == [1, 2]
    write(claimed, 99)
    write(taken_over, 3)
    assert await worker.store([claimed]) == [claimed]
    await other.store([taken_over])
    assert await logged_ids(jobs, job) == [1, 2, 3]
    assert (await jobs.read(job.id)).attempts == 2


async def test_a_renewed_lease_is_kept_and_none_is_taken_just_after_an_outage(jobs, worker, other):
    await submit(jobs)
    (claimed,) = await claim(worker)
    await lapse(jobs)
    assert await claim(other, beating_since=10**14) == []
    await worker.store([claimed], renew=True)
    assert await claim(other) == []


async def test_cancelling_ends_queued_and_running_sequences_alike(jobs, worker):
    job = await submit(jobs, 3, 3)
    (claimed,) = await claim(worker, Budget(1, 100, 100))
    for _ in range(2):
        await jobs.abort(job.id, Status.CANCELLED, CANCELLED)
    write(claimed, 1)
    assert await worker.store([claimed]) == [claimed]
    assert await logged(jobs, job) == [CANCELLED]
    await assert_queue_empty(jobs)


async def test_one_failed_sequence_fails_its_job(jobs, worker):
    job = await submit(jobs, 3, 3)
    claims = await claim(worker)
    claims[0].fail("broken")
    assert await worker.store(claims) == claims
    assert (await jobs.read(job.id)).status is Status.FAILED
    assert await logged(jobs, job) == [Aborted(ErrorType.GENERATION, "broken")]
    await assert_queue_empty(jobs)


async def test_a_direct_request_lives_while_it_is_watched(jobs, worker):
    kept = await submit(jobs, watched=True)
    running = await submit(jobs, watched=True)
    claims = await claim(worker)
    queued = await submit(jobs, watched=True)
    for job in kept, running, queued:
        await jobs.redis.hset(jobs.key(Key.JOB, job.id), "watched_until", 0)
    await jobs.watch([kept.id])

    assert await worker.store(claims, renew=True) == claims[1:]
    assert await claim(worker) == []
    for job in running, queued:
        assert [event.error_type for event in await logged(jobs, job)] == [ErrorType.CANCELLED]


async def test_a_lost_group_is_made_again_and_an_evicted_job_is_skipped(jobs, worker):
    await claim(worker)
    evicted = await submit(jobs)
    kept = await submit(jobs)
    await jobs.redis.xgroup_destroy(jobs.key(Key.QUEUE, Lane.INTERACTIVE), "workers")
    await jobs.redis.delete(jobs.key(Key.JOB, evicted.id))
    assert [claim.job_id for claim in await claim(worker)] == [kept.id]


@pytest.mark.parametrize("turns", range(12))
async def test_a_call_can_be_cancelled_at_any_point_and_leaves_no_reply_behind(jobs, turns):
    async def ping_for_ever():
        while True:
            await jobs.redis.ping()

    task = asyncio.create_task(ping_for_ever())
    for _ in range(turns):
        await asyncio.sleep(0)
    task.cancel()
    await asyncio.wait([task], timeout=5)
    assert task.cancelled()
    assert await jobs.redis.echo("ours") == b"ours"


async def test_a_piece_of_a_file_that_is_sent_twice_is_stored_once(jobs):
    for offset, piece in (0, b"a"), (0, b"a"), (1, b"b"):
        await jobs._run("stage", staged_id="d", offset=offset, items=[piece])
    assert await jobs.redis.lrange(jobs.key(Key.STAGED, "d"), 0, -1) == [b"a", b"b"]


async def test_binary_values_and_large_numbers_are_stored_as_they_were_given(jobs, worker):
    every_byte = bytes(range(256))
    requests = [GenerationRequest([7], 9, images=(every_byte,)), GenerationRequest([8], 9)]
    job = NewJob(new_job_id(POOL), requests, every_byte, Lane.BACKGROUND, ttl_s=10**18)
    await jobs.enqueue(job, Limits(10**30, 10**30))
    stored = await jobs.redis.hmget(jobs.key(Key.JOB, job.id), "dialect", "ttl")
    assert stored == [every_byte, b"1000000000000000000"]
    assert [claim.request for claim in await claim(worker)] == requests


def test_only_an_id_names_a_pool():
    job_id = new_job_id(POOL)
    assert pool_of(job_id) == POOL
    assert {pool_of(text) for text in ("", "*", job_id + "\n", job_id[:-1] + "}")} == {None}
