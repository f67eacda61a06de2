"""The engine's steps on a CUDA device: their graphs, and on the simulated one also their copies, waits and launches."""

import weakref
from contextlib import contextmanager

import pytest
import torch

from cli.bench.steps import bare_engine
from common.generation import GenerationRequest, SamplingParams
from tests.support.bare import build_model, run_all
from tests.support.checkpoints import save_tiny
from tests.support.devices import ON_GPU
from tests.support.families import VARIANTS
from tests.support.simulated_gpu import DEVICE
from worker.kernels.batch import Chunk

LIMITS = {"device": DEVICE, "max_batch_size": 4, "max_batch_prefill_tokens": 20}
# Between them, these have every kind of layer and cache.
FAMILIES = "gpt2", "gpt_oss", "llama4_text", "gemma4_text-per-layer", "deepseek_v3", "qwen3_5_moe_text", "lfm2"


@pytest.fixture
def gpu(request):
    """The simulated GPU, or None if there is a real one."""
    return None if ON_GPU else request.getfixturevalue("simulated")


@contextmanager
def only_counting(gpu):
    if gpu:
        gpu.computes = False
    yield
    if gpu:
        gpu.computes = True


def engine_on(gpu, folder, **options):
    with only_counting(gpu):  # what warming up computes is of no use
        return bare_engine(build_model(folder, **LIMITS | {"cuda_graphs": [1, 4]} | options))


def requests_of(*lengths, new_tokens=3, **options):
    return {str(n): GenerationRequest(list(range(n, 2 * n)), new_tokens, **options) for n in lengths}


def assert_as_on_a_cpu(engine, folder, requests):
    on_cpu = bare_engine(build_model(folder, device=torch.device("cpu"), kernels="reference"))
    actual = run_all(engine, requests)
    for id_, tokens in run_all(on_cpu, requests).items():
        assert [token.id for token in actual[id_]] == [token.id for token in tokens]
        assert [token.logprob for token in actual[id_]] == pytest.approx([token.logprob for token in tokens], abs=1e-3)


def test_the_simulation_catches_what_a_gpu_would(simulated):
    on_device = torch.ones(3, device=DEVICE)
    with pytest.raises(RuntimeError, match="same device"):
        on_device + torch.ones(3)

    graph = torch.cuda.CUDAGraph()
    graph.capture_begin()
    doubled = on_device * 2
    with pytest.raises(RuntimeError, match="not permitted when stream is capturing"):
        doubled[0].item()
    graph.capture_end()
    on_device.fill_(5)
    graph.replay()
    assert doubled.tolist() == [10, 10, 10]

    pinned = torch.ones(3).pin_memory()
    on_device.copy_(pinned, non_blocking=True)
    pinned[0] = 2
    with pytest.raises(AssertionError, match="still being sent"):
        torch.cuda.synchronize()


@pytest.mark.parametrize("variant", VARIANTS if ON_GPU else FAMILIES)
def test_replayed_steps_give_the_cpu_s_tokens(gpu, tmp_path, variant):
    """Prefills, mixed steps and decodes, all padded, and fed with tokens that the host has not read."""
    engine = engine_on(gpu, save_tiny(tmp_path, **VARIANTS[variant]))
    graphs = engine.model.kernels._graphs
    captured = dict(graphs._recordings)
    assert_as_on_a_cpu(engine, tmp_path, requests_of(5, 23))
    assert graphs._recordings == captured
    if gpu:
        assert gpu.events[::-1].index("waits") > 30  # none since the start


def test_drafts_are_verified_in_graphs(gpu, small):
    engine = engine_on(gpu, small, speculate=2)
    sampling = SamplingParams(temperature=1.0, logit_bias=((5, 50.0),))
    assert_as_on_a_cpu(engine, small, requests_of(3, new_tokens=8, sampling=sampling))
    assert engine.num_accepted_drafts > 0


def test_padding_writes_to_no_page_in_use(gpu, small):
    model = engine_on(gpu, small).model
    for cache in model.memory.caches.values():
        cache.zero_()
    model.forward([Chunk([1, 2, 3], 0, [5])])
    model.forward([Chunk([4], 3, [5]), Chunk([4], 0, [7])])
    for cache in model.memory.caches.values():
        written = cache.flatten(2).any(dim=2).nonzero().tolist()
        assert written == [[5, 0], [5, 1], [5, 2], [5, 3], [7, 0], [model.capacity.num_pages, 0]]


def test_no_graph_outlives_clearing_since_nccl_would_wait_for_it_at_exit(simulated, small, monkeypatch):
    alive = weakref.WeakSet()
    monkeypatch.setattr(torch.cuda.CUDAGraph, "__init__", lambda graph: alive.add(graph))
    graphs = engine_on(simulated, small).model.kernels._graphs
    assert alive
    graphs.clear()
    assert not alive


def test_torch_s_cached_memory_is_given_back_before_each_capture(simulated, small, monkeypatch):
    model = engine_on(simulated, small).model
    simulated.computes = False
    model.kernels._graphs.clear()
    captures_under_way = []
    monkeypatch.setattr(torch.cuda, "empty_cache", lambda: captures_under_way.append(simulated.capture))
    for _ in range(2):  # the second is a replay
        model.forward([Chunk([1, 2, 3], 0, [5])])
    assert captures_under_way == [None]


def events_of_a_step(gpu, engine):
    gpu.events.clear()
    engine.step()
    return list(gpu.events)


@pytest.fixture
def decoding(simulated, tmp_path):
    """An engine of a model with 6 layers, in the middle of four sequences. It only counts its kernels."""
    engine = engine_on(simulated, save_tiny(tmp_path, num_hidden_layers=6), max_batch_size=5)
    simulated.computes = False
    for id_, request in requests_of(2, 3, 4, 5, new_tokens=99).items():
        engine.add(id_, request)
    for _ in range(3):
        engine.step()
    return engine


def test_a_decode_step_has_one_copy_each_way_and_never_empties_the_device(simulated, decoding):
    events = events_of_a_step(simulated, decoding)
    assert [event for event in events if event != "launches"] == ["to host", "fences", "to device", "fences"]
    assert events[-2:] == ["launches", "fences"]  # the next step's graph is queued before the tokens are read
    assert events.count("launches") <= 25


def test_a_step_with_a_prefill_has_few_launches_for_each_layer(simulated, decoding):
    decoding.add("new", GenerationRequest(list(range(11)), 99))
    events = events_of_a_step(simulated, decoding)
    assert "waits" not in events
    assert events.count("launches") <= 30 + 6 * 4  # a piece of the graph, and three kernels of attention


def test_only_the_changes_of_page_tables_are_sent(simulated, small, monkeypatch):
    model = engine_on(simulated, small).model
    simulated.computes = False
    sizes = []
    copy = simulated.copy

    def noted_copy(target, source, non_blocking):
        sizes.append(len(source))
        copy(target, source, non_blocking)

    monkeypatch.setattr(simulated, "copy", noted_copy)
    for num_pages in 50, 50, 51:
        model.forward([Chunk([0], 0, list(range(1, 1 + num_pages)))])
    assert [size - sizes[1] for size in sizes] == [2 * 50, 0, 2 * 1]  # a place and a page for each
