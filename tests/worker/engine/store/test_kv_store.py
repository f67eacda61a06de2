"""Engines that share a KV store. Whatever the store does, each gives the very samples of an engine without one."""

import os
import threading
from dataclasses import replace

import pytest
import torch

from common.errors import StartupError
from common.generation import GenerationRequest, SamplingParams
from tests.support.adapters import save_adapter
from tests.support.bare import run_all
from tests.support.checkpoints import save_tiny
from tests.support.cluster import eventually
from tests.support.engines import load_engine
from tests.support.families import VARIANTS
from worker.engine.store import reader, writer
from worker.engine.store.folder import ChunkFolder

IDS = torch.randint(2, 400, (1400,), generator=torch.Generator().manual_seed(0)).tolist()
SAMPLING = SamplingParams(temperature=1.0, seed=3)
MODELS = {
    "pages": {},
    "latent": VARIANTS["deepseek_v3"],
    "only windows": VARIANTS["mistral"],
    "windows of several chunks": VARIANTS["gemma2"] | {"sliding_window": 300},
    "windows in the main pool": VARIANTS["gemma2"] | {"sliding_window": 5000},
    "chunked windows": VARIANTS["llama4_text-dense"],
    "shared layers": VARIANTS["gemma4_text-per-layer"],
    "delta states": VARIANTS["qwen3_5_text"],
    "mamba states": VARIANTS["nemotron_h"],
    "transformers": {"family": "olmo"},
}


def request_of(tokens, new_tokens=4, **options):
    return GenerationRequest(tokens, new_tokens, SAMPLING, ignore_eos=True, **options)


def samples(tokens):
    return [(token.id, token.logprob) for token in tokens]


def run(engine, request):
    """Return a request's samples, and how many of its tokens were not prefilled."""
    tokens = run_all(engine, {"a": request})["a"]
    if engine.store:
        engine.store.flush(30)
    return samples(tokens), tokens[-1].finish.cached_tokens


def by_depth(store, kind="pages"):
    return sorted(store.glob(f"*.{kind}"), key=lambda path: -path.stat().st_mtime_ns)


@pytest.fixture
def store(tmp_path):
    return tmp_path / "store"


@pytest.fixture
def start(store, tiny, monkeypatch):
    """Start engines on the store. They give it all the time that it takes, since a tiny model computes in none."""
    monkeypatch.setattr(reader, "GRACE_S", 60)
    monkeypatch.setattr(reader, "STUCK_S", 60)
    engines = []

    def start(model=tiny, **settings):
        engines.append(load_engine(model, **{"kv_store": store, "max_batch_size": 3} | settings))
        return engines[-1]

    yield start
    for engine in engines:
        engine.store.close()


@pytest.fixture(scope="module")
def hybrid(tmp_path_factory):
    return save_tiny(tmp_path_factory.mktemp("hybrid"), **MODELS["delta states"])


@pytest.mark.parametrize("name", MODELS)
def test_every_kind_of_cache_outlives_its_engine(start, tmp_path, name):
    model = save_tiny(tmp_path / "model", **MODELS[name])
    request = request_of(IDS[:800])
    expected, num_cached = run(start(model), request)
    assert num_cached == 0

    engine = start(model, max_batch_prefill_tokens=100)
    run(engine, request_of(IDS[:60]))  # so the first chunk is partly in memory
    assert run(engine, request) == (expected, 768)
    assert run(engine, request) == (expected, 784)
    assert engine.scheduler.cache.usage == 0


@pytest.mark.parametrize("name", ["pages", "windows of several chunks", "delta states"])
@pytest.mark.parametrize("runs_ahead", [False, True])
def test_a_sequence_that_moves_finds_its_output_too(start, tmp_path, name, runs_ahead):
    model = save_tiny(tmp_path / "model", **MODELS[name])
    first, second = start(model), start(model)
    first.model.runs_ahead = second.model.runs_ahead = runs_ahead
    request = request_of(IDS[:490], new_tokens=50)
    expected, _ = run(first, request)
    second.add("a", request, generated=[id_ for id_, _ in expected[:40]])
    assert samples(run_all(second, {}, also=["a"])["a"]) == expected[40:]
    assert second.store.num_read_tokens == 512


@pytest.mark.parametrize("name", ["pages", "only windows", "delta states"])
def test_under_load_with_evictions_preemptions_and_cancels(start, tmp_path, name):
    model = save_tiny(tmp_path / "model", **MODELS[name])
    requests = {str(n): request_of(IDS[n % 3 : n % 3 + 540 + n], new_tokens=12) for n in range(7)}
    expected = run_all(load_engine(model, prefix_caching=False), requests)
    run_all(writing := start(model), requests)
    writing.store.flush(30)

    engine = start(model, max_batch_total_tokens=1200, speculate=2)
    engine.add("cancelled", requests["0"])
    engine.scheduler.plan()
    assert engine.store.is_loading
    engine.remove("cancelled")
    outputs = {id_: [] for id_ in requests}
    for id_, request in requests.items():
        engine.add(id_, request)
    restarted = set()
    while len(engine):
        for id_, token in engine.step():
            outputs[id_].append(token)
        for sequence in engine.scheduler.running[:]:
            moment = sequence.id, sequence.is_loading
            if moment not in restarted:
                restarted.add(moment)
                engine.scheduler.restart(sequence)
    assert {id_: samples(outputs[id_]) for id_ in requests} == {id_: samples(expected[id_]) for id_ in requests}
    assert engine.store.num_read_tokens >= 3 * 512
    assert engine.scheduler.cache.usage == 0


def test_choices_of_one_prompt_read_it_once(start, hybrid):
    request = request_of(IDS[:800])
    expected, _ = run(start(hybrid), request)
    engine = start(hybrid)
    assert [samples(tokens) for tokens in run_all(engine, dict.fromkeys("abc", request)).values()] == [expected] * 3
    assert engine.store.num_read_tokens == 768


def test_a_state_is_stored_where_prompts_part(start, hybrid):
    requests = [request_of(IDS[:600] + IDS[first : first + 300]) for first in (700, 800, 900)]
    assert [run(start(hybrid), request)[1] for request in requests] == [0, 0, 512]


@pytest.mark.parametrize(
    ("settings", "num_cached"),
    [
        ({"max_batch_size": 2, "max_batch_total_tokens": 1024, "speculate": 2, "kernels": "cpu"}, 256),
        ({"quantize": "int8"}, 0),
        ({"dtype": "bfloat16"}, 0),
        ({"kernels": "reference"}, 0),
        ({"rope_factor": 2}, 0),
    ],
)
def test_only_settings_that_keep_the_numbers_share_chunks(start, settings, num_cached):
    run(start(), request_of(IDS[:300]))
    assert run(start(**settings), request_of(IDS[:300]))[1] == num_cached


def test_other_weights_adapters_and_salts_have_their_own_chunks(start, tiny, tmp_path):
    for seed in 0, 1:
        save_adapter(tiny, tmp_path / str(seed), seed)
    plain = request_of(IDS[:300])
    requests = [plain, replace(plain, adapter="tuned"), replace(plain, cache_salt="theirs")]

    def num_cached(engine):
        return [run(engine, request)[1] for request in requests]

    assert num_cached(start(lora_adapters=f"tuned={tmp_path}/0")) == [0, 0, 0]
    assert num_cached(start(lora_adapters=f"tuned={tmp_path}/1")) == [256, 0, 256]
    assert num_cached(start(lora_adapters=f"other={tmp_path}/1,tuned={tmp_path}/0")) == [256, 256, 256]
    assert run(start(save_tiny(tmp_path / "other", seed=1)), plain)[1] == 0


def test_a_prompt_that_is_scored_is_computed(start):
    run(start(), request_of(IDS[:300]))
    tokens = run_all(start(), {"a": request_of(IDS[:300], score_prompt=True)})["a"]
    assert (len(tokens[0].prompt), tokens[-1].finish.cached_tokens) == (300, 0)


def test_a_damaged_chunk_is_computed_and_written_again(start, store):
    request = request_of(IDS[:800])
    expected, _ = run(start(), request)
    os.truncate(by_depth(store)[1], 1000)
    assert run(start(), request) == (expected, 256)
    assert run(start(), request) == (expected, 768)


def test_a_damaged_state_gives_way_to_an_earlier_one(start, store, hybrid):
    run(start(hybrid), request_of(IDS[:300]))
    earlier = by_depth(store, "state")
    request = request_of(IDS[:600])
    expected, _ = run(start(hybrid), request)
    (later,) = {*by_depth(store, "state")} - {*earlier}
    os.truncate(later, 10)
    assert run(start(hybrid), request) == (expected, 256)


def test_a_prefix_s_end_is_evicted_before_its_start(start, store):
    run(start(), request_of(IDS[:800]))
    chunk_bytes = by_depth(store)[0].stat().st_size
    run(start(kv_store_bytes=int(3.5 * chunk_bytes)), request_of(IDS[900:1200]))
    assert len(by_depth(store)) == 3
    assert run(start(), request_of(IDS[:800]))[1] == 512


def test_a_prefix_that_memory_serves_stays_in_the_store(start, store):
    engine = start()
    popular = request_of(IDS[:300])
    run(engine, popular)
    (chunk,) = by_depth(store)
    run(engine, request_of(IDS[900:1200]))
    run(engine, popular)
    assert by_depth(store)[0] == chunk
    chunk.unlink()
    run(engine, popular)
    assert chunk.exists()


def test_reading_stops_when_it_is_slower_than_computing(start, monkeypatch):
    request = request_of(IDS[:800])
    expected, _ = run(start(), request)
    engine = start()
    run(engine, request_of(IDS[900:1000]))  # shows the speed of a prefill
    monkeypatch.setattr(reader, "GRACE_S", -60)
    assert run(engine, request) == (expected, 256)


def test_a_disk_that_hangs_stops_no_step(start, store, monkeypatch):
    request = request_of(IDS[:800])
    expected, _ = run(start(), request)
    pipe = by_depth(store)[1]
    pipe.unlink()
    os.mkfifo(pipe)  # whose reader waits for a writer
    engine = start()
    engine.add("stuck", request)
    eventually(lambda: engine.step() == [] and engine.store.num_read_tokens)
    monkeypatch.setattr(reader, "STUCK_S", 0)
    assert samples(run_all(engine, {}, also=["stuck"])["stuck"]) == expected
    assert run(engine, request_of(IDS[900:1200]))[1] == 0
    assert engine.store.totals()["errors"] == 1
    pipe.write_bytes(b"")


def test_chunks_wait_in_the_prefix_cache_for_a_slow_writer(start, store, monkeypatch):
    may_write = threading.Event()
    write = ChunkFolder.write
    monkeypatch.setattr(ChunkFolder, "write", lambda *arguments: may_write.wait() and write(*arguments))
    monkeypatch.setattr(writer, "MAX_PENDING_BYTES", 1)
    engine = start()
    run_all(engine, {"a": request_of(IDS[:800])})
    assert not by_depth(store)
    may_write.set()
    engine.store.flush(30)
    assert run(start(), request_of(IDS[:800]))[1] == 768


def test_what_cannot_have_a_store_is_told(tiny, tmp_path, store, caplog):
    with pytest.raises(StartupError, match=r"--kv-store .*config\.json cannot be made"):
        load_engine(tiny, kv_store=tiny / "config.json")
    with pytest.raises(ValueError, match="leave out --prefix-caching false"):
        load_engine(tiny, kv_store=store, prefix_caching=False)
    assert not load_engine(save_tiny(tmp_path / "t5", "t5"), kv_store=store).store
    assert "--kv-store has no effect" in caplog.text


def test_a_cache_of_integers_comes_back_with_its_scales(start):
    request = request_of(IDS[:300])
    expected, _ = run(start(kv_cache_dtype="int16"), request)
    assert run(start(kv_cache_dtype="int16"), request) == (expected, 256)
