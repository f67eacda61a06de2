"""A whole worker with `--device cuda`, on the simulated GPU, against one on the CPU."""

import signal
from concurrent.futures import ThreadPoolExecutor

import pytest

from tests.support.adapters import save_adapter
from tests.support.cluster import Cluster, eventually
from tests.support.devices import ON_GPU
from tests.support.http import completion
from tests.support.simulated_gpu import SimulatedGpu
from tests.support.vision import data_url, drawing, file_of, save_seeing

ON_CUDA = {
    "device": "cuda",
    "dtype": "float32",
    "cuda_graphs": [2],
    "max_batch_size": 2,
    "max_batch_prefill_tokens": 22,
}
ON_CUDA |= {"max_batch_total_tokens": 512}
IMAGE = f"![]({data_url(file_of(drawing(size=(24, 16))))})"
BODIES = [
    completion(prompt="the mill", max_tokens=3, top_p=0.9, repetition_penalty=1.3, logprobs=2, echo=True),
    completion(prompt="the river", max_tokens=4, guided_regex="[a-c]+", model="tuned"),
    completion(prompt=f"a {IMAGE} b", max_tokens=3, temperature=0),
]

pytestmark = pytest.mark.skipif(ON_GPU, reason="there is a real one")


def simulate_a_gpu():
    SimulatedGpu(pytest.MonkeyPatch())


def texts_from(cluster, adapter, prepare=None, **settings):
    worker = cluster.worker(prepare, lora_adapters=f"tuned={adapter}", **settings)
    api = cluster.api()
    with ThreadPoolExecutor() as threads:
        replies = list(threads.map(lambda body: api.http.post("/v1/completions", json=body).json(), BODIES))
    assert [reply.get("error") for reply in replies] == [None] * len(BODIES), worker.log
    (status,) = api.workers()
    return status["kernels"], [reply["choices"][0]["text"] for reply in replies]


def test_sampling_a_grammar_an_adapter_and_an_image(tmp_path):
    model = save_seeing(tmp_path / "model", "qwen2_vl", num_hidden_layers=1)
    adapter = tmp_path / "adapter"
    save_adapter(model, adapter, target_modules=["v_proj"])
    results = {}
    for name, prepare, settings in ("cpu", None, {}), ("cuda", simulate_a_gpu, ON_CUDA):
        (tmp_path / name).mkdir()
        with Cluster(tmp_path / name, model) as cluster:
            kernels, results[name] = texts_from(cluster, adapter, prepare, **settings)
            assert kernels == name
    assert results["cuda"] == results["cpu"]


def test_graphs_follow_the_adapters_that_come_and_go(cluster, tiny, tmp_path):
    for seed, name in enumerate(["poet", "clerk"]):
        save_adapter(tiny, tmp_path / name, seed, r=4 + seed, target_modules=["v_proj"])
    cluster.settings["adapter_dir"] = tmp_path
    api = cluster.api()

    def texts():
        replies = []
        for source in "poet", "clerk":
            assert api.http.post("/adapters", json={"name": "tuned", "source": source}).is_success
            body = completion("mill", model="tuned", max_tokens=4, temperature=0, logprobs=0)
            replies += api.http.post("/v1/completions", json=body).json()["choices"][0]["logprobs"]["token_logprobs"]
            api.http.delete("/adapters/tuned")
            eventually(lambda: not api.workers()[0]["live_adapters"])
        return replies

    on_cpu = cluster.worker()
    expected = texts()
    on_cpu.signal(signal.SIGTERM)
    on_cpu.wait()
    cluster.worker(simulate_a_gpu, **ON_CUDA)
    assert texts() == pytest.approx(expected, abs=1e-3)
    assert expected[:4] != pytest.approx(expected[4:], abs=1e-3)
