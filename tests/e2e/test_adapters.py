"""Adapters over HTTP."""

import json

from openai import OpenAI

from tests.support.adapters import save_adapter
from tests.support.cluster import eventually
from tests.support.http import completion, native


def test_a_request_picks_an_adapter_that_the_workers_have(cluster, tiny, tmp_path):
    save_adapter(tiny, tmp_path / "poet")
    cluster.worker(lora_adapters=f"poet={tmp_path}/poet")
    api, other = cluster.api(), cluster.worker(wait=False)
    client = OpenAI(base_url=f"{api.url}/v1", api_key="none")
    assert [model.id for model in client.models.list()] == [str(tiny), "poet"]

    plain, adapted = (
        api.http.post("/generate", json=native(adapter_id=name)).json()["generated_text"] for name in (None, "poet")
    )
    reply = api.http.post("/v1/completions", json=completion(model="poet", temperature=0)).json()
    assert plain != adapted == reply["choices"][0]["text"]
    assert reply["model"] == "poet"
    assert "served: poet" in api.http.post("/generate", json=native(adapter_id="clerk")).json()["error"]

    line = json.dumps(completion(model="poet", temperature=0)).encode()
    batch = client.batches.create(
        input_file_id=client.files.create(file=line, purpose="batch").id,
        endpoint="/v1/completions",
        completion_window="24h",
    )
    output = client.files.content(eventually(lambda: client.batches.retrieve(batch.id).output_file_id)).json()
    assert output["response"]["body"]["choices"][0]["text"] == adapted
    assert (other.wait() != 0, "have other adapters (poet)" in other.log) == (True, True)
