"""Workers that die, freeze, hang or are told to stop."""

import json
import signal

import pytest

from tests.support import faults
from tests.support.checkpoints import save_tiny
from tests.support.cluster import Cluster, eventually
from tests.support.families import VARIANTS
from tests.support.http import completion, events, native
from tests.support.reader import Reader, choices

LONG = completion(max_tokens=400, n=3, top_k=50, repetition_penalty=1.2, frequency_penalty=0.1, logprobs=1, stream=True)


def undisturbed(api, body=LONG):
    return choices(events(api.http.post("/v1/completions", json=body)))


def interrupted(cluster, faulty_api, body, number):
    """Start a stream, send its worker this signal, and return its reader."""
    with cluster.holding(steps=80):
        reader = Reader(faulty_api, "/v1/completions", body).wait_for(60)
        reader.worker = cluster.by_pid(faulty_api.holder(reader.job_id))
        reader.worker.signal(number)
    return reader


@pytest.fixture
def faulty_api(cluster):
    """An API with two workers."""
    for _ in range(2):
        cluster.worker(faults.paced)
    return cluster.api()


def test_a_killed_worker_s_stream_goes_on_unchanged(cluster, faulty_api, api):
    text = "".join(choice["text"] for choice in undisturbed(api) if choice["index"] == 0)
    body = LONG | {"stop": text[-40:-25]}
    reader = interrupted(cluster, faulty_api, body, signal.SIGKILL)
    assert choices(reader.finish()) == undisturbed(api, body)
    assert faulty_api.job(reader.job_id)["attempts"] == 2
    cluster.assert_clean()


def test_a_recurrent_model_s_stream_goes_on_unchanged_on_two_shards(tmp_path):
    with Cluster(tmp_path, save_tiny(tmp_path / "model", **VARIANTS["qwen3_5_moe_text"])) as cluster:
        for _ in range(2):
            cluster.worker(faults.paced, speculate=2, num_shard=2)
        api = cluster.api()
        assert {(worker["runner"], worker["shards"]) for worker in api.workers()} == {("decoder", 2)}
        body = LONG | {"max_tokens": 120, "n": 2, "logit_bias": {"5": 30, "6": 30}, "frequency_penalty": 0}
        reader = interrupted(cluster, api, body, signal.SIGKILL)
        assert choices(reader.finish()) == undisturbed(api, body)
        assert api.job(reader.job_id)["attempts"] == 2


def test_speculation_changes_no_stream_even_through_a_takeover(cluster, api):
    for _ in range(2):
        cluster.worker(faults.paced, speculate=3)
    faulty_api = cluster.api()
    body = LONG | {"n": 2, "logit_bias": {"5": 30, "6": 30}, "frequency_penalty": 0}
    reader = interrupted(cluster, faulty_api, body, signal.SIGKILL)
    assert choices(reader.finish()) == undisturbed(api, body)
    eventually(lambda: sum(worker["accepted_drafts"] for worker in faulty_api.workers()) > 10)
    assert float(faulty_api.http.get("/metrics").text.split("\ntgi_request_skipped_tokens_sum")[1].split()[0]) > 0
    cluster.assert_clean()


def test_a_grammar_survives_its_worker(cluster, faulty_api, api):
    schema = {
        "type": "array",
        "items": {"type": "integer", "minimum": 0, "maximum": 99},
        "minItems": 90,
        "maxItems": 90,
    }
    body = completion(max_tokens=900, response_format={"type": "json", "value": schema}, stream=True)
    reader = interrupted(cluster, faulty_api, body, signal.SIGKILL)
    assert choices(reader.finish()) == undisturbed(api, body)
    job = faulty_api.job(reader.job_id)
    assert (job["attempts"], len(json.loads(job["text"]))) == (2, 90)


def test_a_frozen_worker_loses_its_jobs_and_cannot_write_when_it_wakes(cluster, faulty_api, api):
    reader = interrupted(cluster, faulty_api, LONG, signal.SIGSTOP)
    eventually(lambda: faulty_api.job(reader.job_id)["attempts"] == 2)
    reader.worker.signal(signal.SIGCONT)
    assert choices(reader.finish()) == undisturbed(api)
    assert faulty_api.job(reader.job_id)["generated_tokens"] == 1200
    eventually(lambda: len(faulty_api.workers()) == 2)
    cluster.assert_clean()


def test_a_stuck_engine_loses_its_jobs_and_its_place(cluster):
    api = cluster.api()
    stuck = cluster.worker(faults.hangs_on_poison)
    job_id = api.submit(completion(faults.POISON))
    eventually(lambda: api.http.get("/health").status_code == 503)
    cluster.worker()
    assert api.job(job_id, wait=60)["status"] == "completed"
    assert stuck.wait() == 1


def test_a_slow_step_is_not_mistaken_for_a_stuck_one(cluster):
    api = cluster.api(queue_timeout=1)
    for _ in range(2):
        cluster.worker(faults.labours_on_poison)
    response = api.http.post("/v1/completions", json=completion(faults.POISON))
    job = api.job(response.headers["x-job-id"])
    assert (job["status"], job["attempts"]) == ("completed", 1)


def test_sigterm_releases_background_work_and_finishes_the_rest_in_place(cluster, api):
    faulty_api = cluster.api()
    leaving = cluster.worker(faults.paced)
    background = faulty_api.submit(native(max_new_tokens=3000))
    faulty_api.holder(background)
    reader = Reader(faulty_api, "/v1/completions", LONG).wait_for(3)
    leaving.signal(signal.SIGTERM)
    leaving.wait_for_log("Stopping")
    late = faulty_api.submit(native() | {"priority": "interactive"})

    assert choices(reader.finish()) == undisturbed(api)
    assert leaving.wait() == 0
    assert (faulty_api.job(reader.job_id)["attempts"], faulty_api.job(late)["status"], faulty_api.workers()) == (
        1,
        "queued",
        [],
    )
    assert faulty_api.job(background)["generated_tokens"] < 3000
    cluster.worker()
    assert (
        faulty_api.job(background, wait=60)["result"]
        == api.http.post("/generate", json=native(max_new_tokens=3000)).json()
    )
    cluster.assert_clean()


@pytest.mark.parametrize("cue", ["timeout", "second signal"])
def test_what_is_left_after_sigterm_is_handed_over(cluster, api, cue):
    faulty_api = cluster.api()
    leaving = cluster.worker(faults.paced, graceful_termination_timeout=0.1 if cue == "timeout" else 90)
    with cluster.holding():
        reader = Reader(faulty_api, "/v1/completions", LONG).wait_for(30)
        leaving.signal(signal.SIGTERM)
        if cue == "second signal":
            leaving.wait_for_log("Stopping")
            leaving.signal(signal.SIGTERM)
    assert leaving.wait() == 0
    assert not any(b"fence" in field for field in cluster.redis.client.hkeys(*cluster.redis.client.keys("*:job:*")))
    cluster.worker()
    assert choices(reader.finish()) == undisturbed(api)
    assert faulty_api.job(reader.job_id)["attempts"] == 2


def test_a_job_that_kills_workers_fails_after_three_strikes_and_its_neighbours_do_not(cluster, api):
    faulty_api = cluster.api()
    neighbours = [faulty_api.submit(completion(max_tokens=100)) for _ in range(2)]
    poison = faulty_api.submit(completion(faults.POISON))
    workers = [cluster.worker(faults.dies_of_poison, wait=False) for _ in range(5)]

    job = faulty_api.job(poison, wait=60)
    assert (job["status"], job["attempts"], job["error"]["error_type"]) == ("failed", 4, "generation")
    assert "3 workers died while running it alone" in job["error"]["error"]
    assert sum(worker.alive for worker in workers) == 1
    expected = api.http.post("/v1/completions", json=completion(max_tokens=100)).json()["choices"]
    assert [faulty_api.job(job_id, wait=60)["result"]["choices"] for job_id in neighbours] == [expected] * 2
    cluster.assert_clean()


def test_a_job_that_kills_workers_after_each_first_token_is_stopped_and_its_neighbours_finish(cluster, api):
    faulty_api = cluster.api()
    neighbours = [faulty_api.submit(completion(max_tokens=100)) for _ in range(2)]
    poison = faulty_api.submit(completion(faults.POISON, max_tokens=1000))
    for _ in range(6):
        assert cluster.worker(faults.dies_after_poison_s_first_token, wait=False).wait() == -signal.SIGKILL
    cluster.worker(faults.dies_after_poison_s_first_token)

    job = faulty_api.job(poison, wait=60)
    assert (job["status"], job["attempts"]) == ("failed", 6)
    assert job["generated_tokens"] > 0
    expected = api.http.post("/v1/completions", json=completion(max_tokens=100)).json()["choices"]
    assert [faulty_api.job(job_id, wait=60)["result"]["choices"] for job_id in neighbours] == [expected] * 2
    cluster.assert_clean()


def test_a_killed_worker_s_stream_does_not_wait_for_its_lease(cluster, api):
    for _ in range(2):
        cluster.worker(faults.endless_leases)
    faulty_api = cluster.api()
    eventually(lambda: [cluster.redis.client.scard(key) for key in cluster.redis.client.keys("*:connected")] == [2])
    reader = interrupted(cluster, faulty_api, LONG, signal.SIGKILL)
    assert choices(reader.finish()) == undisturbed(api)
    assert len(faulty_api.workers()) == 1
