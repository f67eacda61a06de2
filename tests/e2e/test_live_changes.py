"""Changing a pool while it serves: adapters, and a model's revision."""

import shutil
import signal
import threading
from concurrent.futures import ThreadPoolExecutor

import pytest

from tests.support import faults
from tests.support.adapters import save_adapter
from tests.support.background import run_batch
from tests.support.checkpoints import oracle, save_tiny
from tests.support.cluster import eventually
from tests.support.http import completion, native
from tests.support.tenants import as_tenant, write_keys

PROMPT = [5, 9, 33, 7] * 10
LENGTH = 12


def greedy_ids(model):
    import torch

    ids = list(PROMPT)
    for _ in range(LENGTH):
        ids.append(model(torch.tensor([ids])).logits[0, -1].argmax().item())
    return ids[len(PROMPT) :]


def body(name):
    return completion(PROMPT, model=name, temperature=0, max_tokens=LENGTH)


def text_of(api, name):
    reply = api.http.post("/v1/completions", json=body(name))
    assert reply.is_success, reply.text
    return reply.json()["choices"][0]["text"]


@pytest.fixture
def texts(cluster, tiny, tmp_path):
    """Save three adapters in --adapter-dir, and return what peft writes with each."""
    from transformers import AutoTokenizer

    cluster.settings["adapter_dir"] = tmp_path / "adapters"
    options = {"poet": {}, "clerk": {"r": 8, "target_modules": ["v_proj"]}, "fixed": {"r": 2}}
    models = {
        name: save_adapter(tiny, tmp_path / "adapters" / name, seed, **fields)
        for seed, (name, fields) in enumerate(options.items())
    }
    decode = AutoTokenizer.from_pretrained(tiny).decode
    models["tgi"] = oracle(tiny)
    texts = {name: decode(greedy_ids(model), skip_special_tokens=True) for name, model in models.items()}
    return {name: text.rstrip("\ufffd") for name, text in texts.items()}  # an unfinished character is held back


@pytest.mark.parametrize("num_shards", [1, 2])
def test_adapters_come_and_go_beside_those_of_the_flag(cluster, tmp_path, texts, num_shards):
    cluster.worker(lora_adapters=f"fixed={tmp_path}/adapters/fixed", num_shard=num_shards, kv_store=tmp_path / "store")
    api = cluster.api()
    assert text_of(api, "fixed") == texts["fixed"]
    assert api.http.post("/adapters", json={"name": "mine", "source": "poet"}).is_success
    assert api.http.post("/adapters", json={"name": "clerk"}).is_success
    assert text_of(api, "mine") == texts["poet"]

    assert api.http.delete("/adapters/mine").json() == {"name": "mine", "deleted": True}
    assert api.http.post("/v1/completions", json=body("mine")).status_code == 404
    eventually(lambda: len(api.workers()[0]["live_adapters"]) == 1)
    assert api.http.post("/adapters", json={"name": "mine", "source": "clerk"}).is_success  # not from the old cache
    names = "mine", "clerk", "fixed", "tgi"
    with ThreadPoolExecutor(4) as threads:
        assert list(threads.map(text_of, [api] * 4, names)) == [texts["clerk"], *map(texts.get, names[1:])]
    assert api.http.delete("/adapters/fixed").status_code == 409
    cluster.assert_clean()


def test_a_later_worker_has_the_adapters_and_queued_jobs_outlive_a_drop(cluster, texts):
    first = cluster.worker()
    api = cluster.api()
    for name in "poet", "clerk", "poet":
        assert api.http.post("/adapters", json={"name": name}).is_success
    first.kill()
    job_id = api.submit(body("clerk"))
    api.http.delete("/adapters/clerk")
    cluster.worker()
    assert api.job(job_id, wait=60)["text"] == texts["clerk"]
    assert text_of(api, "poet") == texts["poet"]
    assert [model["id"] for model in api.http.get("/v1/models").json()["data"]][1:] == ["poet"]


def test_only_admins_load_only_what_fits_from_where_they_may(cluster, tmp_path, texts):
    keys = write_keys(tmp_path / "keys.toml", admin={"admin": True}, user={}, poets={"models": ["poet"]})
    shutil.copytree(tmp_path / "adapters/poet", tmp_path / "outside")
    save_adapter(save_tiny(tmp_path / "wide", hidden_size=192), tmp_path / "adapters/wide")
    cluster.worker()
    api = cluster.api(keys_file=keys, served_model_name="mill")
    admin, user, poets = (as_tenant(api, name) for name in ("admin", "user", "poets"))
    assert user.http.post("/adapters", json={"name": "poet"}).status_code == 403
    for source in "../outside", str(tmp_path / "outside"), "missing", "a\0b":
        assert (
            "neither a folder in --adapter-dir"
            in admin.http.post("/adapters", json={"name": "a", "source": source}).text
        )
    assert "does not fit the model" in admin.http.post("/adapters", json={"name": "wide"}).json()["error"]
    assert "wide" not in admin.http.get("/v1/models").text

    for name in "poet", "clerk":
        assert admin.http.post("/adapters", json={"name": name}).is_success
    for name in "poet", "mill", "tgi":
        assert admin.http.post("/adapters", json={"name": name, "source": "fixed"}).status_code == 409
    assert user.http.delete("/adapters/poet").status_code == 403
    assert [model["id"] for model in poets.http.get("/v1/models").json()["data"]] == ["poet"]
    assert text_of(poets, "poet") == texts["poet"]
    for refused in body("mill"), body("clerk"), body(None):
        assert poets.http.post("/v1/completions", json=refused).status_code == 404
    assert poets.http.get("/usage").json()["tenants"]["poets"]["models"].keys() == {"poet"}


def test_a_revision_rolls_out_under_its_name_and_no_request_fails(cluster, tmp_path):
    new_model = str(save_tiny(tmp_path / "new", hidden_size=192))
    old_worker = cluster.worker(faults.paced, max_batch_size=4)
    old_api = cluster.api(faults.short_waits, served_model_name="chat")
    in_rotation = [old_api]
    stopping = threading.Event()

    def keep_asking():
        texts = []
        while not stopping.is_set():
            texts.append(text_of(in_rotation[0], "chat"))
        return texts

    with ThreadPoolExecutor() as threads:
        asking = threads.submit(keep_asking)
        try:
            cluster.worker(model_id=new_model)
            new_api = cluster.api(faults.short_waits, model_id=new_model, served_model_name="chat")
            lines = "\n".join(['{"model": "chat", "prompt": "a", "max_tokens": 100, "ignore_eos": true}'] * 60)
            file = old_api.http.post("/v1/files", data={"purpose": "batch"}, files={"file": lines.encode()}).json()
            batch = old_api.http.post("/v1/batches", json={"input_file_id": file["id"], "endpoint": "/v1/completions"})
            batch_path = f"/v1/batches/{batch.json()['id']}"
            eventually(lambda: old_api.http.get(batch_path).json()["request_counts"]["completed"])
            job_id = old_api.submit(native(max_new_tokens=300))
            in_rotation[0] = new_api
            assert eventually(lambda: new_api.http.get("/pool").json()["draining"])[0]["workers"] == 1
            old_api.signal(signal.SIGTERM)
            assert old_api.wait() == 0
            eventually(lambda: not new_api.http.get("/pool").json()["draining"])
            old_worker.signal(signal.SIGTERM)
            assert old_worker.wait() == 0
            eventually(lambda: new_api.http.get(batch_path).json()["status"] == "completed")
        finally:
            stopping.set()
    assert len(set(asking.result())) == 2
    assert new_api.job(job_id)["status"] == "completed"
    assert new_api.http.get(batch_path).json()["request_counts"]["completed"] == 60
    assert len(run_batch(new_api, 1)) == 1
    assert new_api.http.get("/usage").json()["tenants"]["default"]["models"].keys() == {"chat"}


def test_the_adapter_that_is_the_model_is_not_applied_twice(cluster, tmp_path, texts):
    cluster.settings["model_id"] = str(tmp_path / "adapters/poet")
    cluster.worker()
    api = cluster.api()
    response = api.http.post("/adapters", json={"name": "again", "source": "poet"})
    assert response.status_code == 422
    assert "already merged" in response.json()["error"]
    assert text_of(api, "tgi") == texts["poet"]
