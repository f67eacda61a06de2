"""Real workers that share a KV store."""

import random
import signal

from tests.support import faults
from tests.support.checkpoints import save_tiny
from tests.support.cluster import Cluster, eventually
from tests.support.families import VARIANTS
from tests.support.http import completion, events
from tests.support.reader import Reader, choices

PROMPT = random.Random(0).choices(range(2, 400), k=750)


def ask(api):
    """Return an answer with its logprobs, and how many of its prompt's tokens were not prefilled."""
    reply = api.http.post("/v1/completions", json=completion(PROMPT, max_tokens=5, logprobs=1)).json()
    return reply["choices"], reply["usage"]["prompt_tokens_details"]["cached_tokens"]


def read_tokens(api):
    _, _, rest = api.http.get("/metrics").text.partition("\ntokenmill_kv_store_read_tokens_total{")
    return float(rest.split()[1]) if rest else 0


def test_a_prompt_outlives_its_worker(cluster, tmp_path):
    worker = cluster.worker(kv_store=tmp_path / "store")
    api = cluster.api()
    expected, num_cached = ask(api)
    assert num_cached == 0
    worker.signal(signal.SIGTERM)
    assert worker.wait() == 0

    cluster.worker(kv_store=tmp_path / "store")
    assert ask(api) == (expected, 512)
    cluster.assert_clean()


def test_a_killed_worker_s_stream_goes_on_without_a_prefill(cluster, tmp_path, tiny):
    store = tmp_path / "store"
    for _ in range(2):
        cluster.worker(faults.paced, kv_store=store, draft_model_id=str(tiny), speculate=1)
    api = cluster.api()
    body = completion(PROMPT, max_tokens=200, temperature=0, logprobs=1, stream=True)
    with cluster.holding(steps=80):
        reader = Reader(api, "/v1/completions", body).wait_for(25)
        eventually(lambda: len(list(store.glob("*.pages"))) == 3)  # the last has generated tokens
        cluster.by_pid(api.holder(reader.job_id)).kill()
    moved = choices(reader.finish())
    assert api.job(reader.job_id)["attempts"] == 2
    assert eventually(lambda: read_tokens(api)) == 768
    assert moved == choices(events(api.http.post("/v1/completions", json=body)))
    eventually(lambda: sum(worker["accepted_drafts"] for worker in api.workers()))
    cluster.assert_clean()


def test_shards_store_their_pages_and_states_and_have_a_draft_model(tmp_path, tiny):
    model = save_tiny(tmp_path / "model", **VARIANTS["qwen3_5_text"])
    with Cluster(tmp_path, model) as cluster:
        api = cluster.api()
        answers = []
        for settings in {}, {"draft_model_id": str(tiny)}:
            worker = cluster.worker(kv_store=tmp_path / "store", num_shard=2, **settings)
            answers.append(ask(api))
            short = api.http.post("/v1/completions", json=completion(temperature=0)).json()
            answers.append(short["choices"])
            worker.signal(signal.SIGTERM)
            assert worker.wait() == 0
    (computed, _), plain, read, drafted = answers
    assert read == (computed, 512)
    assert drafted == plain
