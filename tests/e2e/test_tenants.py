"""Several teams on one pool."""

import json
from concurrent.futures import ThreadPoolExecutor
from datetime import UTC, datetime

import anthropic
import openai
import pytest

from tests.support import faults
from tests.support.background import run_batch
from tests.support.cluster import Cluster, eventually
from tests.support.http import chat, completion, events, native
from tests.support.tenants import as_tenant, totals, write_keys

TENANTS = {
    **{name: {} for name in ("owner", "other", "cached", "counted", "lister")},
    "admin": {"admin": True},
    "few_requests": {"requests_per_minute": 2},
    "few_tokens": {"tokens_per_minute": 60},
    "few_bytes": {"max_stored_bytes": 8000},
    "no_models": {"models": ["another"]},
}


@pytest.fixture(scope="module")
def pool(tmp_path_factory, tiny):
    folder = tmp_path_factory.mktemp("tenants")
    with Cluster(folder, tiny) as cluster:
        cluster.worker()
        keys = write_keys(folder / "keys.toml", **TENANTS)
        yield cluster.api(
            faults.short_waits, keys_file=keys, api_key=["root-key", "spare-key"], served_model_name="mill"
        )


def client_of(api, name):
    return openai.OpenAI(base_url=f"{api.url}/v1", api_key=f"{name}-key", max_retries=0)


def store_everything(api):
    """Make one of each thing that is kept, and return their ids."""
    job_id = api.submit(native())
    api.job(job_id, wait=60)
    response = api.http.post("/v1/responses", json={"input": "Hi", "max_output_tokens": 16, "ignore_eos": True}).json()
    run_batch(api, 1)
    batch = api.http.get("/v1/batches").json()["data"][0]
    return job_id, response, batch


def test_what_is_stored_belongs_to_its_tenant(pool):
    owner = as_tenant(pool, "owner")
    job_id, response, batch = store_everything(owner)
    response_id, batch_id = response["id"], batch["id"]
    reads = [f"/jobs/{job_id}", f"/jobs/{job_id}/stream", f"/v1/batches/{batch_id}"]
    reads += [f"/v1/responses/{response_id}{ending}" for ending in ("", "?stream=true", "/input_items")]
    reads += [
        f"/v1/files/{batch[name]}{end}" for name in ("input_file_id", "output_file_id") for end in ("", "/content")
    ]
    cancels = [f"/jobs/{job_id}/cancel", f"/v1/responses/{response_id}/cancel", f"/v1/batches/{batch_id}/cancel"]
    deletes = [f"/jobs/{job_id}", f"/v1/responses/{response_id}", f"/v1/files/{batch['input_file_id']}"]
    borrowing = [
        ("/v1/responses", {"input": "More", "previous_response_id": response_id, "max_output_tokens": 16}),
        ("/v1/responses/input_tokens", {"input": [{"type": "item_reference", "id": response["output"][0]["id"]}]}),
        ("/v1/batches", {"input_file_id": batch["input_file_id"], "endpoint": "/generate"}),
    ]
    for name in "other", "admin", "root":
        http = as_tenant(pool, name).http
        for method, paths in ("GET", reads), ("POST", cancels), ("DELETE", deletes):
            assert {path: http.request(method, path).status_code for path in paths} == dict.fromkeys(paths, 404)
        assert [http.post(path, json=body).status_code for path, body in borrowing] == [400, 404, 400]
        lists = [http.get(path).text for path in ("/jobs", "/v1/files", "/v1/batches")]
        lists.append(http.get("/pool", params={"follow": [job_id, batch_id]}).text)
        assert not [text for text in lists for id_ in (job_id, batch_id, batch["input_file_id"]) if id_ in text]
    assert all(owner.http.get(path).is_success for path in reads)
    assert all(owner.http.post(path, json=body).is_success for path, body in borrowing)
    assert job_id in owner.http.get("/pool").text
    assert pool.http.get("/jobs").status_code == 401


def test_what_has_no_tenant_is_for_api_keys_and_admins(pool):
    job_id, response, batch = store_everything(as_tenant(pool, "root"))
    paths = f"/jobs/{job_id}", f"/v1/responses/{response['id']}", f"/v1/files/{batch['output_file_id']}"
    for name, status in ("spare", 200), ("admin", 200), ("other", 404):
        http = as_tenant(pool, name).http
        assert [http.get(path).status_code for path in paths] == [status] * 3
        assert (batch["id"] in http.get("/v1/batches").text) == (status == 200)


def test_idempotency_keys_and_the_prefix_cache_are_kept_apart(pool):
    def submit(name):
        return as_tenant(pool, name).http.post("/jobs", json=native(), headers={"idempotency-key": "1"}).json()["id"]

    def num_cached(name, **fields):
        reply = as_tenant(pool, name).http.post("/v1/completions", json=completion("The mill. " * 20, **fields))
        return reply.json()["usage"]["prompt_tokens_details"]["cached_tokens"]

    assert submit("cached") == submit("cached") != submit("other")
    assert num_cached("cached") == num_cached("other") == num_cached("root", cache_salt="cached\n") == 0
    assert num_cached("cached") == totals(as_tenant(pool, "cached"), "cached")["cached_tokens"] > 0


def test_usage_is_what_the_replies_said(pool, tiny):
    api = as_tenant(pool, "counted")
    bodies = [completion(["a b", "c d e"], n=2), completion(max_tokens=0, echo=True), chat()]
    paths = "/v1/completions", "/v1/completions", "/v1/chat/completions"
    said = [api.http.post(path, json=body).json()["usage"] for path, body in zip(paths, bodies, strict=True)]
    expected = {
        "requests": 3,
        "prompt_tokens": sum(usage["prompt_tokens"] for usage in said),
        "cached_tokens": sum(usage["prompt_tokens_details"]["cached_tokens"] for usage in said),
        "output_tokens": 100,
    }
    today = datetime.now(UTC).date().isoformat()
    of_day = expected | {"models": {"mill": expected}}
    assert api.http.get("/usage").json() == {"tenants": {"counted": of_day | {"days": {today: of_day}}}}
    assert api.http.get("/usage?end=2020-01-01").json()["tenants"]["counted"]["requests"] == 0
    assert api.http.get("/usage?tenant=other").status_code == 403
    assert as_tenant(pool, "admin").http.get("/usage").json()["tenants"].keys() == {*TENANTS, "default"}

    def metrics(caller, **headers):
        return caller.http.get("/metrics", headers=headers).text

    assert f'tokenmill_tenant_requests_total{{tenant="counted",model="{tiny}",status="200"}} 3' in metrics(pool)
    assert 'tenant="counted"' in metrics(as_tenant(pool, "admin"), via="proxy")
    assert "tenant=" not in metrics(pool, via="proxy") + metrics(as_tenant(pool, "other"))


def test_the_log_line_names_the_request(pool):
    reply = as_tenant(pool, "owner").http.post("/generate", json=native(), headers={"x-request-id": 'a "b'})
    assert reply.headers["x-request-id"] == 'a "b'
    line = next(line for line in pool.log.splitlines() if json.dumps('a "b') in line)
    for field in 'tenant="owner"', 'model="mill"', "queue_time=", "time_to_first_token=", "generated_tokens=20":
        assert field in line
    assert "-key" not in pool.log


def test_jobs_are_listed_in_pages_and_filtered(pool):
    api = as_tenant(pool, "lister")
    ids = [api.submit(native() | {"priority": ("background", "interactive")[number % 2]}) for number in range(5)]
    for job_id in ids:
        api.job(job_id, wait=60)
    api.http.post("/generate", json=native())

    def listed(**params):
        page = api.http.get("/jobs", params=params).json()
        return [job["id"] for job in page["data"]], page["has_more"]

    assert listed(limit=2) == (ids[:2:-1], True)
    assert listed(after=ids[3]) == (ids[2::-1], False)
    assert listed(order="asc", priority="interactive", status="completed", model="mill") == (ids[1::2], False)
    assert listed(status="queued") == listed(model="another") == ([], False)
    api.http.delete(f"/jobs/{ids[0]}")
    assert listed(order="asc")[0] == ids[1:]


def test_a_limit_on_requests_is_a_429_in_every_protocol(pool):
    api = as_tenant(pool, "few_requests")
    remaining = [api.http.post("/generate", json=native()).headers["x-ratelimit-remaining-requests"] for _ in range(2)]
    assert remaining == ["1", "0"]
    for path in "/generate_stream", "/jobs":
        refusal = api.http.post(path, json=native())
        assert (refusal.status_code, refusal.headers["x-ratelimit-limit-requests"]) == (429, "2")
        assert 1 <= int(refusal.headers["retry-after"]) <= 30
    with pytest.raises(openai.RateLimitError, match="2 requests a minute"):
        client_of(pool, "few_requests").chat.completions.create(model="mill", messages=chat()["messages"])
    client = anthropic.Anthropic(base_url=pool.url, api_key="few_requests-key", max_retries=0)
    with pytest.raises(anthropic.RateLimitError):
        client.messages.create(model="mill", max_tokens=5, messages=chat()["messages"])
    assert totals(api, "few_requests")["requests"] == 2


def test_output_counts_against_the_limit_on_tokens(pool):
    api = as_tenant(pool, "few_tokens")
    assert api.http.post("/generate", json=native(max_new_tokens=300)).headers["x-ratelimit-limit-tokens"] == "60"
    refusal = api.http.post("/generate", json=native())
    assert (refusal.status_code, refusal.headers["x-ratelimit-remaining-tokens"]) == (429, "0")
    assert int(refusal.headers["retry-after"]) > 180


def test_files_and_jobs_share_the_limit_on_bytes(pool):
    api = as_tenant(pool, "few_bytes")

    def upload():
        return api.http.post("/v1/files", data={"purpose": "batch"}, files={"file": b"x" * 7000})

    assert api.http.post("/jobs", json=native(max_new_tokens=500)).status_code == 413
    file_id = upload().json()["id"]
    assert upload().status_code == api.http.post("/jobs", json=native()).status_code == 429
    assert api.http.post("/generate", json=native()).is_success
    api.http.delete(f"/v1/files/{file_id}")
    job_id = api.submit(native())
    api.job(job_id, wait=60)
    assert upload().status_code == 429
    api.http.delete(f"/jobs/{job_id}")
    assert upload().is_success


def test_an_expired_file_frees_its_bytes_and_a_batch_s_lines_keep_to_them(cluster, tmp_path):
    keys = write_keys(tmp_path / "keys.toml", small={"max_stored_bytes": 8000})
    api = as_tenant(cluster.api(faults.short_waits, keys_file=keys), "small")
    file_id = api.http.post("/v1/files", data={"purpose": "batch"}, files={"file": b"x" * 7000}).json()["id"]
    cluster.redis.client.zadd("tokenmill:1:{shared}:expiries", {file_id: 0})
    job_id = eventually(lambda: api.http.post("/jobs", json=native()).json().get("id"))
    for _ in "cancel", "erase":
        api.http.delete(f"/jobs/{job_id}")

    def depth():
        return api.http.get("/pool").json()["models"][0]["queues"]["background"]["depth"]

    with ThreadPoolExecutor() as threads:
        answers = threads.submit(run_batch, api, 10)
        assert eventually(depth) <= 3
        cluster.worker()
    assert len(answers.result()) == 10


def test_a_model_that_is_not_allowed_is_not_there(pool):
    http = as_tenant(pool, "no_models").http
    assert http.get("/v1/models").json()["data"] == http.get("/pool").json()["models"] == []
    for path, body in ("/generate", native()), ("/jobs", native()), ("/v1/completions", completion(model="mill")):
        assert http.post(path, json=body).status_code == 404


def test_the_keys_file_is_followed_and_a_broken_one_is_not(cluster, tmp_path):
    path = write_keys(tmp_path / "keys.toml", old={})
    api = cluster.api(keys_file=path)

    def is_let_in(name):
        return as_tenant(api, name).http.get("/v1/models").is_success

    assert is_let_in("old")
    write_keys(path, new={})
    eventually(lambda: is_let_in("new") and not is_let_in("old"))
    path.write_text("[tenants.new")
    api.wait_for_log("last good one holds: it is not TOML")
    path.unlink()
    api.wait_for_log("last good one holds: No such file")
    assert is_let_in("new")
    assert api.http.get("/v1/models").status_code == 401


def test_a_tenant_at_its_limit_fills_nobody_s_queue(cluster, tmp_path):
    keys = write_keys(tmp_path / "keys.toml", flood={}, light={}, small={"max_concurrent_sequences": 2})
    api = cluster.api(keys_file=keys, max_concurrent_requests=5)

    def statuses(name, count):
        http = as_tenant(api, name).http
        with ThreadPoolExecutor(count) as threads:
            replies = threads.map(
                lambda _: http.post("/jobs", json=native() | {"priority": "interactive"}), range(count)
            )
            return sorted(reply.status_code for reply in replies)

    assert statuses("flood", 8) == [202] * 5 + [429] * 3
    assert statuses("small", 8) == [202] * 2 + [429] * 6
    assert statuses("light", 1) == [202]
    assert "may have 2 at once" in as_tenant(api, "small").http.post("/v1/completions", json=completion(n=3)).text
    cluster.worker()
    eventually(lambda: statuses("small", 1) == [202])
    cluster.assert_clean()


@pytest.mark.parametrize("num_partitions", [1, 3])
def test_a_busy_worker_gives_tokens_by_weight_and_a_light_tenant_the_next_place(cluster, tmp_path, num_partitions):
    cluster.settings["queue_partitions"] = num_partitions
    api = cluster.api(keys_file=write_keys(tmp_path / "keys.toml", three={"weight": 3}, one={}, light={}))
    callers = {name: as_tenant(api, name) for name in ("one", "three", "light")}
    ids = {name: [callers[name].submit(native()) for _ in range(100)] for name in ("one", "three")}
    with cluster.holding(steps=400):
        cluster.worker(faults.paced, max_batch_size=4)
        eventually(lambda: sum(totals(callers[name], name)["output_tokens"] for name in ids) >= 1400)
        three, one = (totals(callers[name], name)["output_tokens"] for name in ("three", "one"))
        light_id = callers["light"].submit(native())
    assert three / one == pytest.approx(3, rel=0.15)

    light = callers["light"].job(light_id, wait=60)
    starts = [job["started_at"] for name in ids for job in callers[name].http.get("/jobs?limit=100").json()["data"]]
    passed_by = [start for start in starts if start and light["created_at"] < start < light["started_at"]]
    assert len(passed_by) <= 4 * (num_partitions - 1)  # a batch from each other partition
    assert len(events(callers["light"].http.post("/generate_stream", json=native()))) == 20
