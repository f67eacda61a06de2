"""The KV store on a CUDA device."""

import pytest
import torch

from cli.bench.steps import bare_engine
from common.generation import GenerationRequest
from tests.support.bare import build_model, run_all
from tests.support.checkpoints import save_tiny
from tests.support.devices import ON_GPU
from tests.support.families import VARIANTS
from tests.support.simulated_gpu import DEVICE
from worker.models.cache_pools import pools_of

pytest.importorskip("xxhash")

from worker.engine.store.folder import ChunkFolder
from worker.engine.store.kv_store import KvStore

LIMITS = {"device": DEVICE, "max_batch_size": 2, "max_batch_prefill_tokens": 40, "cuda_graphs": [1]}
REQUEST = {"a": GenerationRequest(list(range(100, 135)), 2)}
MODELS = {
    "windows": (VARIANTS["gemma2"], {}),
    "states": (VARIANTS["lfm2"], {}),
    "fp8": ({"num_hidden_layers": 1}, {"kv_cache_dtype": "fp8_e5m2"}),
}


@pytest.mark.parametrize("name", MODELS)
def test_chunks_leave_and_reach_the_device_with_no_wait(request, tmp_path, monkeypatch, name):
    gpu = None if ON_GPU else request.getfixturevalue("simulated")
    monkeypatch.setattr("worker.engine.store.chunks.CHUNK_TOKENS", 32)  # the interpreter is slow
    monkeypatch.setattr("worker.engine.store.reader.STUCK_S", 60)
    config, options = MODELS[name]
    if gpu:
        gpu.computes = False  # what warming up computes is of no use
    model = build_model(save_tiny(tmp_path / "model", **config), **LIMITS | options)
    if gpu:
        gpu.computes = True
        gpu.counts.clear()

    results = []
    for _ in range(2):
        for cache in model.memory.caches.values():
            cache.view(torch.uint8).zero_()
        engine = bare_engine(model)
        waits_before = gpu and gpu.counts["waits"]
        engine.store = KvStore(engine.scheduler, pools_of(model), ChunkFolder(tmp_path / "store", 2**30), ["0" * 32])
        results.append(run_all(engine, REQUEST)["a"])
        engine.store.close()
        assert waits_before == (gpu and gpu.counts["waits"])

    computed, read = results
    assert read[-1].finish.cached_tokens == (32 if model.capacity.page_size <= 32 else 0)
    assert [token.id for token in read] == [token.id for token in computed]
    assert [token.logprob for token in read] == pytest.approx([token.logprob for token in computed], abs=1e-3)
