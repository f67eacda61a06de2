"""What jobs take in Redis, and how that is counted."""

import random
from dataclasses import replace

import pytest

from common.generation import Alternative, Budget, GenerationRequest, PromptToken, SamplingParams, Token
from common.queue.jobs import Limits
from common.queue.keys import Key
from common.queue.logs import PAGE_BYTES, read_message
from common.queue.messages import Status
from common.queue.refusals import QueueFull
from tests.support.queues import (
    CANCELLED,
    claim,
    logged,
    logged_ids,
    submit,
    submit_requests,
    write,
)


async def counted(jobs):
    return sum(int(total or 0) for total in await jobs.redis.hmget(jobs.key(Key.POOL), "bytes", "direct_bytes"))


async def stored(jobs, job):
    fields = await jobs.redis.hvals(jobs.key(Key.JOB, job.id))
    return sum(map(len, fields + await jobs.redis.lrange(jobs.key(Key.LOG, job.id), 0, -1)))


def scored_token(length):
    alternatives = tuple(Alternative(30_000 + rank, " word", -1.5, False) for rank in range(5))
    prompt = [PromptToken(30_000, " word", " word", -2.5, False, alternatives)] * length
    return Token(0, 1, "x", -1.0, False, prompt=prompt)


async def test_submitted_jobs_are_bounded_in_bytes_until_they_are_erased_or_expire(jobs, worker):
    first = await submit(jobs, 3000, max_bytes=4700)
    await jobs.abort(first.id, Status.CANCELLED, CANCELLED)
    with pytest.raises(QueueFull):
        await submit(jobs, 3000, max_bytes=4700)
    await jobs.erase(first.id)
    second = await submit(jobs, 3000, max_bytes=4700)
    await jobs.abort(second.id, Status.CANCELLED, CANCELLED)
    await jobs.redis.zadd(jobs.key(Key.EXPIRIES), {second.id: 0})
    third = await submit(jobs, 3000, max_bytes=4700)
    assert list(await jobs.redis.hgetall(jobs.key(Key.CHARGES))) == [third.id.encode()]


@pytest.mark.parametrize("watched", [False, True])
async def test_a_prompt_s_scores_count_before_they_are_made(jobs, worker, watched):
    request = GenerationRequest([7] * 5000, 1, num_alternatives=5, score_prompt=True)
    job = await submit_requests(jobs, [request], watched=watched)
    reserved = await counted(jobs)
    (claimed,) = await claim(worker)
    claimed.add(scored_token(5000))
    await worker.store([claimed])
    assert await stored(jobs, job) < reserved < 3 * await stored(jobs, job)
    with pytest.raises(QueueFull):
        await submit_requests(jobs, [request], max_bytes=1.5 * reserved, watched=watched)


@pytest.mark.parametrize("watched", [False, True])
async def test_a_log_counts_as_it_outgrows_its_reservation(jobs, worker, watched):
    job = await submit(jobs, watched=watched)
    (claimed,) = await claim(worker)
    write(claimed, *range(5000))
    await worker.store([claimed], renew=True)
    assert await counted(jobs) >= await stored(jobs, job) > 100_000
    await jobs.abort(job.id, Status.CANCELLED, CANCELLED)
    await jobs.erase(job.id)
    assert await counted(jobs) == 0


async def test_direct_requests_have_a_share_of_a_full_store_and_no_more(jobs):
    await submit(jobs, 98_000, max_bytes=100_000)
    for _ in range(4):
        await submit(jobs, 3000, max_bytes=100_000, watched=True)
    with pytest.raises(QueueFull):
        await submit(jobs, 3000, max_bytes=100_000, watched=True)


async def test_an_ended_direct_request_makes_way_once_nobody_follows_it(jobs):
    running, ended = await submit(jobs, watched=True), await submit(jobs, watched=True)
    await jobs.abort(ended.id, Status.CANCELLED, CANCELLED)
    limit = await counted(jobs) + 1000
    with pytest.raises(QueueFull):
        await submit(jobs, max_bytes=limit, watched=True)
    for job in running, ended:
        await jobs.redis.hset(jobs.key(Key.JOB, job.id), "watched_until", 0)
    await submit(jobs, max_bytes=limit, watched=True)
    assert await jobs.statuses([running.id, ended.id]) == [Status.QUEUED, None]


async def test_as_many_ended_direct_requests_make_way_as_a_large_job_needs(jobs):
    for _ in range(350):
        ended = await submit(jobs, watched=True)
        await jobs.abort(ended.id, Status.CANCELLED, CANCELLED)
        await jobs.redis.hset(jobs.key(Key.JOB, ended.id), "watched_until", 0)
    limit = await counted(jobs)
    await submit(jobs, max_bytes=limit)
    await submit(jobs, int(0.9 * limit), max_bytes=limit)
    assert 0.95 * limit < await counted(jobs) <= limit


async def test_a_direct_request_counts_for_as_long_as_it_is_there(jobs):
    running, expired = await submit(jobs, watched=True), await submit(jobs, watched=True)
    await jobs.redis.delete(jobs.key(Key.JOB, expired.id))
    await jobs.redis.zadd(jobs.key(Key.DIRECT_EXPIRIES), {running.id: 0, expired.id: 0})
    await submit(jobs)
    assert await jobs.redis.hkeys(jobs.key(Key.DIRECT_CHARGES)) == [running.id.encode()]


async def test_what_choices_share_is_stored_once_and_decoded_once(jobs, worker):
    params = SamplingParams(1.0, logit_bias=tuple((id_, 1.0) for id_ in range(5000)))
    prompts = [5] * 2000, [6] * 2000
    first = GenerationRequest(prompts[0], 9, grammar="g" * 50_000, images=(b"\xff" * 50_000,), stop=("a",))
    requests = [replace(first, prompt=prompts[seed // 50], sampling=replace(params, seed=seed)) for seed in range(100)]
    job = await submit_requests(jobs, requests)
    assert await stored(jobs, job) < 200_000

    claims = []
    while len(claims) < 100:
        claims += await claim(worker, Budget(30, 10**6, 10**6))
    assert [each.request for each in claims] == requests
    assert len({id(each.request.sampling.logit_bias) for each in claims}) == 1
    assert len({id(each.request.prompt) for each in claims}) == 2
    await jobs.abort(job.id, Status.CANCELLED, CANCELLED)
    assert await stored(jobs, job) < 2000


async def test_a_long_log_is_read_in_pages_by_readers_and_by_the_next_worker(jobs, worker, other):
    job = await submit(jobs, 3, 3)
    claims = await claim(worker)
    write(claims[0], *range(9000))
    write(claims[1], 4, 5)
    await worker.store(claims)
    page = await jobs.read_page(job.id, 10)
    assert page.log_length == 9002
    assert PAGE_BYTES <= sum(map(len, page.records)) < 1.1 * PAGE_BYTES
    assert await logged_ids(jobs, job) == [*range(9000), 4, 5]
    await worker.release(claims)
    assert [each.inherited for each in await claim(other)] == [list(range(9000)), [4, 5]]


async def test_large_events_come_one_a_page_and_are_not_published(jobs, worker):
    job = await submit_requests(jobs, [GenerationRequest([7], 9, score_prompt=True)] * 2)
    token = scored_token(2000)
    async with jobs.redis.pubsub() as channel:
        await channel.subscribe(jobs.key(Key.EVENTS, job.id))
        await channel.get_message(timeout=60)
        claims = await claim(worker)
        for each in claims:
            each.add(token)
        await worker.store(claims)
        assert (await channel.get_message(timeout=60))["data"] == b"0 "
    assert len((await jobs.read_page(job.id, 0)).records) == 1
    assert [read._replace(prompt=list(read.prompt)) for read in await logged(jobs, job)] == [token] * 2


async def test_a_sequence_s_new_tokens_take_one_push_and_one_message_and_are_all_counted(jobs, worker):
    job = await submit(jobs)
    (claimed,) = await claim(worker)
    bytes_before = (await jobs.read_state(job.id)).num_bytes
    async with jobs.redis.pubsub() as channel:
        await channel.subscribe(jobs.key(Key.EVENTS, job.id))
        await channel.get_message(timeout=60)
        await jobs.redis.config_resetstat()
        for ids in [1], [2, 3, 4]:
            write(claimed, *ids)
            await worker.store([claimed])
        single, several = [(await channel.get_message(timeout=60))["data"] for _ in range(2)]
    commands = await jobs.redis.info("commandstats")
    assert [commands[f"cmdstat_{name}"]["calls"] for name in ("rpush", "publish")] == [2, 2]
    assert read_message(several) == (2, claimed.records[1:])
    assert (await jobs.read_state(job.id)).num_bytes == bytes_before + sum(map(len, claimed.records))

    # An API of version 0.1 decodes a message that names the next place, and reads the log if it names a later one.
    assert single == b"1 " + claimed.records[0]
    assert several.startswith(b"4 ")


async def test_large_images_travel_in_pieces_and_count_until_the_job_ends(jobs, worker):
    large, other = random.Random(0).randbytes(3_000_001), b"small"
    requests = [GenerationRequest([7], 1, images=images) for images in [(other, large), (), (large, large)]]
    job = await submit_requests(jobs, requests)
    assert max(map(len, await jobs.redis.hvals(jobs.key(Key.JOB, job.id)))) < 2000
    assert await jobs.redis.ttl(jobs.key(Key.IMAGES, job.id)) == -1
    assert len(large) < await counted(jobs) < 1.01 * len(large)
    await jobs.enqueue(job, Limits(1000, 10**9))
    with pytest.raises(QueueFull):
        await submit_requests(jobs, requests, max_bytes=1.5 * len(large))

    assert [claimed.request for claimed in await claim(worker)] == requests
    await jobs.abort(job.id, Status.CANCELLED, CANCELLED)
    assert await counted(jobs) < 2000
    assert await jobs.redis.keys("*:images:*") == await jobs.redis.keys("*:draft:*") == []
