"""The order in which a worker claims from a pool's partitions."""

import signal

import pytest

from common.generation import Budget, GenerationRequest
from common.queue.claims import WorkerQueue
from common.queue.jobs import JobQueue, Limits, NewJob
from common.queue.keys import new_job_id
from common.queue.messages import Lane
from common.queue.partitions import own_partitions, partition_ids
from common.redis.connection import connect
from tests.support import faults
from tests.support.cluster import eventually
from tests.support.http import native
from tests.support.queues import PLENTY, POOL
from worker.serving.partitions import Partitions


@pytest.fixture
async def partitions(redis_server):
    async with await connect(redis_server.url) as redis:
        partitions = Partitions(WorkerQueue(redis, POOL, "worker"), lambda: None, lambda claim: None)
        partitions.grow(3)
        yield partitions


async def submit(partitions, number, length, lane=Lane.INTERACTIVE):
    id_ = partition_ids(POOL, 3)[number]
    job = NewJob(new_job_id(id_), [GenerationRequest([7] * length, 9)], b"", lane, 60)
    await JobQueue(partitions.all[0].queue.redis, id_).enqueue(job, Limits(100, 10**9))
    partitions.look_for_work()


async def lengths(partitions, budget):
    return [len(claim.request.prompt) for claim in await partitions.claim(budget, budget)]


async def test_one_budget_covers_all_and_interactive_work_comes_first(partitions):
    await submit(partitions, 0, 1, Lane.BACKGROUND)
    await submit(partitions, 0, 2, Lane.BACKGROUND)
    await submit(partitions, 1, 3)
    await submit(partitions, 2, 4)
    assert await lengths(partitions, Budget(3, 100, 100)) == [3, 4, 1]
    assert await lengths(partitions, PLENTY) == [2]
    assert not partitions.may_have_work


async def test_interactive_traffic_costs_a_partition_no_background_turns(partitions):
    for number in range(3):
        for _ in range(2):
            await submit(partitions, number, 1 + number, Lane.BACKGROUND)
    served = []
    for _ in range(3):
        await submit(partitions, 0, 9)
        served += await lengths(partitions, Budget(2, 100, 100))
    assert served == [9, 1, 9, 2, 9, 3]


async def test_short_prompts_do_not_keep_passing_a_long_one(partitions):
    await submit(partitions, 1, 800)
    assert await lengths(partitions, Budget(9, 100, 500)) == []
    await submit(partitions, 0, 10)
    assert await lengths(partitions, Budget(9, 100, 500)) == []
    assert await lengths(partitions, Budget(9, 100, 900)) == [800]
    assert await lengths(partitions, PLENTY) == [10]


@pytest.mark.parametrize("num_partitions", [3, 6, 48])
@pytest.mark.parametrize("num_workers", [1, 2, 5, 7, 100])
def test_every_partition_is_some_worker_s_own_and_none_has_many(num_partitions, num_workers):
    shares = [own_partitions(rank, num_workers, num_partitions) for rank in range(num_workers)]
    assert set().union(*shares) == set(range(num_partitions))
    assert max(map(len, shares)) <= max(3, num_partitions // num_workers + 1)


def test_a_worker_keeps_to_its_own_partitions_until_others_are_left_waiting(cluster):
    cluster.settings["queue_partitions"] = 6
    small = cluster.worker(faults.paced, max_batch_size=1)
    roomy = cluster.worker()
    api = cluster.api()
    client = cluster.redis.client
    eventually(lambda: [count for _, count in client.pubsub_numsub(*client.pubsub_channels("*:wake"))] == [1] * 6)

    def worker_of(job_id):
        return int(api.job(job_id, wait=60)["worker"].split("-")[-2])

    assert [worker_of(api.submit(native(max_new_tokens=2))) for _ in range(6)].count(roomy.pid) == 3
    with cluster.holding(steps=1):
        job_ids = [api.submit(native() | {"priority": "interactive"}) for _ in range(6)]
        eventually(lambda: [api.job(job_id)["status"] for job_id in job_ids].count("completed") == 5)
        small.signal(signal.SIGTERM)  # the other then listens to the partitions that it is draining from, too
        eventually(lambda: sum(count for _, count in client.pubsub_numsub(*client.pubsub_channels("*:wake"))) == 9)
