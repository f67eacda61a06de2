"""The order in which tenants' sequences are claimed, and what is counted for them."""

import random
from collections import Counter

import pytest
from redis.crc import key_slot

from common.generation import Budget, GenerationRequest
from common.queue.jobs import Limits, NewJob
from common.queue.keys import Key, new_job_id, pool_of
from common.queue.messages import Lane, Status, encode
from common.queue.partitions import partition_ids
from common.queue.rates import Bucket, Rates
from common.queue.refusals import QueueFull
from common.queue.usage import Ledger
from common.tenants import Tenant
from tests.support.queues import CANCELLED, POOL, assert_queue_empty, claim, lapse, write

ONE = Budget(1, 10_000, 10_000)


async def submit(jobs, tenant, length=10, choices=1, limit=10_000):
    requests = [GenerationRequest([7] * length, 100)] * choices
    job = NewJob(new_job_id(POOL), requests, b"", Lane.INTERACTIVE, 60, tenant=tenant, model="mill")
    await jobs.enqueue(job, Limits(limit, 10**9))
    return job


async def serve_one(worker, num_tokens):
    (claimed,) = await claim(worker, ONE)
    write(claimed, *range(num_tokens), finish=True)
    await worker.store([claimed])
    return claimed.tenant


async def usage(jobs, name):
    return {count.counter: count.amount for count in await Ledger(jobs.redis, POOL).counts([name])}


async def test_service_follows_the_weights_whatever_the_sizes(jobs, worker):
    lengths = {"heavy": (40, 5), "light": (4, 30)}
    for name, weight in ("light", 1), ("heavy", 3):
        for _ in range(100):
            await submit(jobs, Tenant(name=name, weight=weight), lengths[name][0])
    service = Counter()
    for _ in range(100):
        (claimed,) = await claim(worker, ONE)
        prompt_length, output_length = lengths[claimed.tenant]
        write(claimed, *range(output_length), finish=True)
        await worker.store([claimed])
        service[claimed.tenant] += prompt_length + 2 * output_length
    assert service["heavy"] / service["light"] == pytest.approx(3, rel=0.05)


async def test_a_newcomer_is_next_but_has_saved_up_nothing(jobs, worker):
    for _ in range(40):
        await submit(jobs, Tenant(name="flood"))
    for _ in range(20):
        await serve_one(worker, 10)
    for _ in range(10):
        await submit(jobs, Tenant(name="late"))
    assert [await serve_one(worker, 10) for _ in range(6)] == ["late", "flood"] * 3


async def test_what_was_used_while_nobody_waited_is_not_held_against_a_tenant(jobs, worker):
    await submit(jobs, Tenant(name="early"))
    await serve_one(worker, 5000)
    for name in "flood", "early":
        for _ in range(5):
            await submit(jobs, Tenant(name=name))
    assert Counter([await serve_one(worker, 10) for _ in range(4)]) == {"flood": 2, "early": 2}


async def test_a_full_queue_is_only_one_tenant_s(jobs):
    await submit(jobs, Tenant(name="flood"), choices=2, limit=2)
    with pytest.raises(QueueFull):
        await submit(jobs, Tenant(name="flood"), limit=2)
    await submit(jobs, Tenant(name="light"), limit=2)
    assert (await jobs.backlog())[Lane.INTERACTIVE][:2] == (3, 3)


async def test_a_claim_runs_as_many_commands_for_any_queue(jobs, worker):
    async def commands_of_a_claim():
        await jobs.redis.config_resetstat()
        await claim(worker, ONE)
        return (await jobs.redis.info("stats"))["total_commands_processed"]

    for _ in range(3):
        await submit(jobs, Tenant(name="first"))
    await claim(worker, ONE)
    few = await commands_of_a_claim()
    for number in range(1000):
        await submit(jobs, Tenant(name=f"team{number}"), choices=2)
    assert await commands_of_a_claim() == few


async def test_usage_is_exact_through_repeats_takeovers_and_cancels(jobs, worker, other):
    job = await submit(jobs, Tenant(name="mill"), choices=2)
    await jobs.enqueue(job, Limits(100, 10**9))
    first, second = await claim(worker)
    write(first, 1, 2, 3)
    await worker.store([first])
    first.num_stored = 0  # as if the answer was lost
    await worker.store([first])
    await lapse(jobs)
    taken_over, _ = await claim(other)
    write(second, 1, 2)
    await worker.store([second])  # fenced off
    write(taken_over, 4)
    await other.store([taken_over])
    await jobs.abort(job.id, Status.CANCELLED, CANCELLED)
    write(taken_over, 5)
    await other.store([taken_over])
    assert await usage(jobs, "mill") == {"requests": 1, "prompt_tokens": 10, "output_tokens": 4}


async def test_nothing_is_left_however_waiting_jobs_end(jobs, worker):
    rng = random.Random(0)
    submitted = [await submit(jobs, Tenant(name=rng.choice("abc")), choices=rng.randint(1, 3)) for _ in range(30)]
    rng.shuffle(submitted)
    for job in submitted[:10]:
        await jobs.abort(job.id, Status.CANCELLED, CANCELLED)
    await jobs.redis.delete(*(jobs.key(Key.JOB, job.id) for job in submitted[10:15]))
    claims = await claim(worker)
    assert {each.job_id for each in claims} == {job.id for job in submitted[15:]}
    for each in claims:
        write(each, 1, finish=True)
    await worker.store(claims)
    await jobs.erase(*(job.id for job in submitted))

    await assert_queue_empty(jobs)
    assert await jobs.redis.xlen(jobs.key(Key.WAITING, Lane.INTERACTIVE)) == 0
    for pattern in "line:*", "turns:*", "tenant-sequences:*", "owners", "jobs:*":
        assert not await jobs.redis.keys(f"*}}:{pattern}")
    assert [await Ledger(jobs.redis, POOL).stored_bytes(name) for name in "abc"] == [0, 0, 0]


@pytest.mark.parametrize(("num_partitions", "num_masters"), [(3, 3), (6, 3), (12, 4), (24, 8)])
def test_partitions_spread_evenly_and_keep_their_ids(num_partitions, num_masters):
    ids = partition_ids(POOL, num_partitions)
    masters = Counter(key_slot(id_.encode()) * num_masters // 16384 for id_ in ids)
    assert set(masters.values()) == {num_partitions // num_masters}
    assert ids[:3] == [POOL, *partition_ids(POOL, 3)[1:]]
    assert all(pool_of(new_job_id(id_)) == id_ for id_ in ids)


async def test_reservations_do_not_empty_a_line_ahead_of_its_turns(jobs, worker):
    await jobs.redis.set(jobs.key(Key.WORKER, "favourite"), encode({"accepting": True}))
    for _ in range(20):
        job = await submit(jobs, Tenant(name="flood"))
        await jobs.redis.hset(jobs.key(Key.JOB, job.id), "prefers:0", "favourite")
    await claim(worker, ONE)
    assert await jobs.redis.xlen(jobs.key(Key.WAITING, Lane.INTERACTIVE)) == 15


async def test_output_from_a_time_without_a_limit_is_not_owed(jobs):
    rates = Rates(jobs.redis)
    limited = {"requests": Bucket(100, 1), "tokens": Bucket(100, 0)}
    await rates.take("mill", limited, limited, {POOL: 0})
    await rates.forget_tokens(["mill"])
    assert (await rates.take("mill", limited, limited, {POOL: 50_000}))[0]
    is_taken, levels = await rates.take("mill", limited, limited, {POOL: 100_000})
    assert (is_taken, levels["tokens"]) == (False, pytest.approx(-49_900, abs=50))
