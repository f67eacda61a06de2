"""Whole models on the `cuda` kernels."""

import logging
import sys
from dataclasses import replace
from importlib.machinery import ModuleSpec

import pytest
import torch

from cli.bench.steps import bare_engine
from common.generation import GenerationRequest, SamplingParams
from tests.support import flash_attn
from tests.support.bare import build_model, run_all
from tests.support.checkpoints import edit_tensors, oracle, save_tiny
from tests.support.devices import ON_GPU
from tests.support.families import VARIANTS
from tests.support.logits import worst_error
from worker.kernels.batch import NO_SLOT, Chunk
from worker.kernels.batch_buffers import BatchBuffers
from worker.kernels.cuda import attention, flash, fused
from worker.kernels.operands import AttentionConfig

INTERPRETED = "gpt2", "gemma2", "bloom", "gpt_oss", "gemma4_text-per-layer", "deepseek_v3", "qwen3_5_text"
with_double = pytest.mark.skipif(ON_GPU, reason="the double waits for the device, which a graph cannot hold")


@pytest.fixture(autouse=True)
def _few_programs(monkeypatch):
    if not ON_GPU:
        monkeypatch.setattr(fused, "TILE_HEADS", 32)
        monkeypatch.setattr(attention, "WANTED_PROGRAMS", 4)


@pytest.mark.parametrize("variant", VARIANTS if ON_GPU else INTERPRETED)
def test_logits(tmp_path, variant):
    model = build_model(save_tiny(tmp_path, **VARIANTS[variant]), cuda_graphs=[4] if ON_GPU else [])
    if ON_GPU:
        assert worst_error(model, oracle(tmp_path), torch.randint(400, (186,)).tolist()) < 2e-4
    check_logits(model, tmp_path, 2e-4)


@pytest.mark.parametrize("kernels", ["cuda", "reference"])
def test_a_router_tells_apart_what_16_bits_cannot(tmp_path, kernels):
    def make_experts_nearly_tie(tensors):
        router = tensors["model.layers.0.block_sparse_moe.gate.weight"]
        router.copy_(router[0].half() * (1 + torch.tensor([[1], [2], [0]]) * 2**-15))

    save_tiny(tmp_path, **VARIANTS["mixtral"], num_hidden_layers=1, num_experts_per_tok=1)
    edit_tensors(tmp_path, make_experts_nearly_tie)
    ids = [*range(5, 13)]
    model = build_model(tmp_path, kernels=kernels, dtype="float16")
    logits = model.forward([Chunk(ids, 0, [0], num_logits=len(ids), window_pages=[0])]).float().cpu()
    torch.testing.assert_close(logits, oracle(tmp_path)(torch.tensor([ids])).logits[0], atol=0.02, rtol=0)


def test_the_tokens_are_those_of_transformers(small):
    engine = bare_engine(build_model(small, cuda_graphs=[1, 4], max_batch_prefill_tokens=24))
    engine.model.runs_ahead = True
    requests = {
        str(count): GenerationRequest(torch.randint(2, 400, (10 * count,)).tolist(), 8 - count) for count in (1, 2, 3)
    }
    for id_, tokens in run_all(engine, requests).items():
        prompt = requests[id_].prompt
        count = requests[id_].max_new_tokens
        expected = oracle(small).generate(torch.tensor([prompt]), max_new_tokens=count, eos_token_id=None)
        assert [token.id for token in tokens] == expected[0, len(prompt) :].tolist()


def test_every_way_of_sampling_draws_what_the_cpu_draws(small):
    """A draw depends only on the seed and the position, so the device must pick the same token, at the same odds."""
    samplings = {
        "greedy": SamplingParams(),
        "plain": SamplingParams(temperature=1.0),
        "top_k": SamplingParams(temperature=1.5, top_k=5),
        "top_p": SamplingParams(temperature=0.8, top_p=0.9),
        "min_p": SamplingParams(temperature=1.0, min_p=0.1),
        "typical_p": SamplingParams(temperature=1.0, typical_p=0.5),
        "penalties": SamplingParams(temperature=1.0, frequency_penalty=1.0, repetition_penalty=1.3),
        "biases": SamplingParams(temperature=1.0, watermark=(0.5, 2.0), logit_bias=((7, 3.0),)),
    }
    requests = {
        name: GenerationRequest([5, 6, 7], 2, replace(sampling, seed=seed), num_alternatives=1, score_prompt=True)
        for seed, (name, sampling) in enumerate(samplings.items())
    }
    on_cpu = build_model(small, device=torch.device("cpu"), kernels="reference")
    expected = run_all(bare_engine(on_cpu), requests)
    actual = run_all(bare_engine(build_model(small)), requests)

    for name in samplings:
        assert [token.id for token in actual[name]] == [token.id for token in expected[name]], name
        logprobs = [token.logprob for token in expected[name]]
        assert [token.logprob for token in actual[name]] == pytest.approx(logprobs, abs=1e-3), name
        # Or a sampler that always took the likeliest token would pass.
        drew_another = any(token.id != token.alternatives[0].id for token in actual[name])
        assert drew_another == (name != "greedy"), name


@pytest.mark.parametrize("dtype", ["float16", "bfloat16"] if ON_GPU else ["float16"])
def test_half_precision_with_whichever_attention_is_there(small, dtype):
    check_logits(build_model(small, dtype=dtype, cuda_graphs=[2]), small, 0.4 if dtype == "bfloat16" else 0.05)


def check_logits(model, folder, bound):
    ids = torch.randint(400, (40,)).tolist()
    expected = oracle(folder)(torch.tensor([ids])).logits[0]
    for start, end in (0, 30), (30, 38), (38, 39), (39, 40):
        chunk = Chunk(ids[start:end], start, [3, 1], window_pages=[0, 2] if model.capacity.num_window_pages else [])
        if model.capacity.num_states:
            chunk = chunk._replace(state_slot=1 if start else NO_SLOT, saved_states=[(end, 1)])
        logits = model.forward([chunk])
        assert (logits[0].float().cpu() - expected[end - 1]).abs().max() < bound


@pytest.fixture
def installed(monkeypatch, caplog):
    caplog.set_level(logging.INFO, "worker")
    monkeypatch.setitem(sys.modules, "flash_attn", flash_attn)
    monkeypatch.setattr(flash_attn, "__spec__", ModuleSpec("flash_attn", None))


@with_double
@pytest.mark.usefixtures("installed")
def test_flash_attn_is_used_where_it_suits(small, tmp_path, caplog):
    model = build_model(small, dtype="float16", cuda_graphs=[2])
    assert "Attention is by flash-attn" in caplog.text
    assert model.capacity.page_size == 256
    flash_attn.calls.clear()
    check_logits(model, small, 0.05)
    assert flash_attn.calls == ["varlen"] * 4 + ["kvcache"] * 4

    assert build_model(small).capacity.page_size == 32
    assert "does not take torch.float32" in caplog.text
    assert build_model(save_tiny(tmp_path), dtype="float16").capacity.page_size == 32
    assert "heads of size 10" in caplog.text


@pytest.mark.parametrize(
    ("source", "reason"),
    [
        ("raise ImportError('undefined symbol: _ZN3c10')", "undefined symbol: _ZN3c10"),
        (
            "def flash_attn_varlen_func(*_, **__): raise RuntimeError('no kernel image')\n"
            "flash_attn_with_kvcache = flash_attn_varlen_func",
            "no kernel image",
        ),
    ],
    ids=["on import", "on a call"],
)
def test_a_broken_flash_attn_is_explained_and_left_out(small, tmp_path, monkeypatch, caplog, source, reason):
    (tmp_path / "flash_attn.py").write_text(source)
    monkeypatch.syspath_prepend(tmp_path)
    monkeypatch.setitem(sys.modules, "flash_attn", None)  # so that it is put back afterwards
    del sys.modules["flash_attn"]
    model = build_model(small, dtype="float16")
    assert f"Not using flash-attn, which fails its start-up check ({reason}). Build it" in caplog.text
    assert model.capacity.page_size == 32


def test_few_decodes_of_a_long_context_are_left_to_our_kernels():
    def suits(count, max_pages, num_tokens=1):
        batch = BatchBuffers(99, count, max_pages, torch.device("cpu")).fill([Chunk([0] * num_tokens, 0, [0])] * count)
        return flash.suits(AttentionConfig(32, 8, 128, 0.1), batch)

    assert not suits(count=1, max_pages=512)
    assert not suits(count=15, max_pages=512)
    assert suits(count=16, max_pages=512)
    assert suits(count=1, max_pages=32)
    assert suits(count=1, max_pages=512, num_tokens=2)
