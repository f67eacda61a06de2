"""A worker of several processes, and one whose device is lost."""

import signal

import psutil

from tests.support import faults
from tests.support.cluster import eventually
from tests.support.http import completion
from tests.support.reader import Reader, choices

BODY = completion(max_tokens=300, temperature=0, stream=True)


def test_a_killed_shard_is_reported_and_its_job_moves(cluster):
    worker, pool = cluster.worker(faults.paced, num_shard=3, kernels="reference"), cluster.api()
    followers = psutil.Process(worker.pid).children()
    assert [listed["shards"] for listed in pool.workers()] == [3]
    reader = Reader(pool, "/v1/completions", BODY).wait_for(10)
    followers[-1].kill()
    assert worker.wait(20) == 1
    assert f"(process {followers[-1].pid}) died, so this worker exits: it got SIGKILL" in worker.log
    cluster.worker()
    assert len(choices(reader.finish())) >= 300
    eventually(lambda: not followers[0].is_running() or followers[0].status() == psutil.STATUS_ZOMBIE)


def test_shards_drain_together_and_end_with_the_first(cluster):
    worker, pool = cluster.worker(faults.paced, num_shard=2), cluster.api()
    (follower,) = psutil.Process(worker.pid).children()
    reader = Reader(pool, "/v1/completions", BODY | {"max_tokens": 60}).wait_for(5)
    follower.terminate()
    worker.signal(signal.SIGTERM)
    reader.finish()
    assert (worker.wait(), pool.job(reader.job_id)["status"], "died" in worker.log) == (0, "completed", False)
    eventually(lambda: not follower.is_running() or follower.status() == psutil.STATUS_ZOMBIE)


def test_a_lost_device_ends_the_worker(cluster):
    worker, pool = cluster.worker(faults.loses_its_device), cluster.api()
    job_id = pool.submit(completion(prompt=faults.POISON))
    assert worker.wait(20) == 1
    assert "The engine failed, so this worker exits: CUDA error" in worker.log
    cluster.worker()
    assert pool.job(job_id, wait=30)["status"] == "completed"
