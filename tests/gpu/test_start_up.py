"""What a worker chooses on a GPU, what it checks first, and what it does when a check fails."""

import logging
import sys
from importlib.machinery import ModuleSpec

import pytest
import torch

from tests.support import flash_attn, flash_attn_interface
from tests.support.bare import build_model
from tests.support.checkpoints import save_tiny
from tests.support.devices import ON_GPU
from tests.support.families import VARIANTS
from tests.support.simulated_gpu import DEVICE
from worker.kernels.batch import Chunk
from worker.kernels.choice import choose_kernels
from worker.kernels.cuda import experts, fused, int4, scaled_mm
from worker.kernels.cuda.fast_paths import FastPath
from worker.kernels.cuda.graphs import CudaGraphs
from worker.kernels.operands import AttentionConfig, Routing, Scoring
from worker.kernels.shard import UNSHARDED
from worker.kernels.workload import Workload
from worker.weights.formats.scaled import Scaled

ATTENTION = Workload(heads=[AttentionConfig(2, 1, 16, 0.25, window=4096)])
EXPERTS = Workload(mixtures=[(4, Routing(2, Scoring.SIGMOID))])
QUANTIZED = Workload(is_quantized=True, has_fp8_activations=True)
SHAPE = {"hidden_size": 128, "intermediate_size": 128, "num_attention_heads": 4, "head_dim": 32, "num_hidden_layers": 1}
LIMITS = {"device": DEVICE, "max_batch_size": 2, "max_batch_prefill_tokens": 8}


def choose(workload, dtype=torch.bfloat16, cache_dtype=None):
    return choose_kernels(None, DEVICE, dtype, workload, 1, [1], UNSHARDED, cache_dtype)


def install(monkeypatch, double):
    name = double.__name__.rpartition(".")[2]
    monkeypatch.setitem(sys.modules, name, double)
    monkeypatch.setattr(double, "__spec__", ModuleSpec(name, None))


def warnings_in(caplog):
    return [record.message for record in caplog.records if record.levelno >= logging.WARNING]


@pytest.mark.parametrize(
    ("workload", "cache_dtype"),
    [
        (ATTENTION, None),
        (ATTENTION, torch.float8_e5m2),
        (Workload(heads=[AttentionConfig(2, 1, 24, 0.2, latent_size=16)]), None),
        (Workload(is_recurrent=True), None),
        (EXPERTS, None),
        (QUANTIZED, None),
    ],
    ids=["attention", "fp8 cache", "latents", "recurrent", "experts", "quantized"],
)
def test_sound_kernels_pass_their_checks(workload, cache_dtype, request, caplog):
    if not ON_GPU:
        request.getfixturevalue("simulated_with_checks")
    kernels = choose(workload, cache_dtype=cache_dtype)
    assert (kernels.name, kernels.graph_sizes, warnings_in(caplog)) == ("cuda", [1], [])


@pytest.mark.parametrize(
    ("capability", "dtype", "expected"),
    [
        ((9, 0), torch.bfloat16, {FastPath.GROUPED_MM, FastPath.INT4_MM, FastPath.SCALED_MM, FastPath.FLASH_ATTN_3}),
        ((9, 0), torch.float16, {FastPath.SCALED_MM, FastPath.FLASH_ATTN_3}),
        ((9, 0), torch.float32, set()),
        ((8, 9), torch.bfloat16, {FastPath.INT4_MM, FastPath.SCALED_MM}),
        ((8, 0), torch.bfloat16, {FastPath.INT4_MM}),
    ],
)
def test_each_gpu_gets_the_library_kernels_that_it_has(simulated, monkeypatch, capability, dtype, expected):
    install(monkeypatch, flash_attn_interface)
    simulated.capability = capability
    workload = QUANTIZED._replace(heads=ATTENTION.heads, mixtures=EXPERTS.mixtures)
    assert choose(workload, dtype).fast_paths == expected | {FastPath.FUSED_ROUTING, FastPath.UNPACKED_MM}


@pytest.mark.usefixtures("simulated_with_checks")
def test_attention_falls_back_from_one_library_to_the_next(monkeypatch, caplog):
    install(monkeypatch, flash_attn_interface)
    install(monkeypatch, flash_attn)
    assert choose(ATTENTION).fast_paths == {FastPath.FLASH_ATTN_3}
    monkeypatch.setattr(flash_attn_interface, "flash_attn_with_kvcache", lambda q, *_, **__: q)
    assert choose(ATTENTION).fast_paths == {FastPath.FLASH_ATTN_2}
    assert "Not using FlashAttention 3, which fails its start-up check (its results differ" in caplog.text


@pytest.mark.usefixtures("simulated_with_checks")
@pytest.mark.parametrize("fault", ["called a synchronizing CUDA operation", "in a CUDA graph, its results differ"])
def test_a_flash_attn_that_a_graph_cannot_hold_is_dropped(monkeypatch, caplog, fault):
    install(monkeypatch, flash_attn)
    attend = flash_attn.flash_attn_with_kvcache

    def faulty(*args, cache_seqlens, **options):
        if "synchronizing" in fault:
            cache_seqlens.max().item()
        else:  # it fixes the lengths on the host
            cache_seqlens = type(cache_seqlens)(cache_seqlens.inner.clone())
        return attend(*args, cache_seqlens=cache_seqlens, **options)

    monkeypatch.setattr(flash_attn, "flash_attn_with_kvcache", faulty)
    kernels = choose(ATTENTION)
    assert (kernels.fast_paths, kernels.page_size, kernels.graph_sizes) == (set(), 32, [1])
    assert f"Not using flash-attn, which fails its start-up check ({fault}" in caplog.text


@pytest.mark.usefixtures("simulated_with_checks")
def test_only_the_paths_that_fail_are_dropped(monkeypatch, caplog):
    monkeypatch.setattr(experts, "combine", lambda *_: None)
    assert choose(EXPERTS).fast_paths == {FastPath.GROUPED_MM}
    monkeypatch.setattr("worker.kernels.cuda.matmul.MAX_ROWS", 4)
    monkeypatch.setattr(int4, "unpack", lambda _weight, _rows, out: out.fill_(torch.nan))
    monkeypatch.setattr(scaled_mm, "multiply", lambda *_: 1 / 0)
    assert choose(QUANTIZED).fast_paths == {FastPath.UNPACKED_MM}
    assert [message.partition(",")[0] for message in warnings_in(caplog)] == [
        f"Not using {path.value}" for path in (FastPath.FUSED_ROUTING, FastPath.INT4_MM, FastPath.SCALED_MM)
    ]


@pytest.mark.usefixtures("simulated_with_checks")
def test_faulty_graphs_and_faulty_triton_kernels_are_dropped(monkeypatch, caplog):
    monkeypatch.setattr(torch.cuda.CUDAGraph, "replay", lambda _: None)
    kernels = choose(Workload())
    assert (kernels.name, kernels.graph_sizes, kernels.padded_sizes) == ("cuda", (), ())
    assert "Not using capture in CUDA graphs" in caplog.text

    monkeypatch.setattr(fused, "activate", lambda *_: None)
    assert choose(Workload()).name == "reference"
    assert "The slower reference kernels are used" in caplog.text


@pytest.mark.usefixtures("simulated_with_checks")
def test_graphs_are_dropped_if_their_pieces_are_replayed_wrongly(monkeypatch, caplog):
    monkeypatch.setattr(CudaGraphs, "between_pieces", lambda _, operations, batch: operations(batch))
    assert choose(Workload()).padded_sizes == ()
    assert "Not using capture in CUDA graphs" in caplog.text


def assert_as_on_a_cpu(model, folder, bound, **options):
    on_cpu = build_model(folder, device=torch.device("cpu"), kernels="reference", **options)
    for chunk in Chunk(list(range(5, 12)), 0, [1]), Chunk([12], 7, [1]):
        expected = on_cpu.forward([chunk])
        assert (model.forward([chunk]).float().cpu() - expected).norm() < bound * expected.norm()


@pytest.mark.parametrize(("quantize", "path"), [("fp8", FastPath.SCALED_MM), ("int4", FastPath.INT4_MM)])
def test_a_quantized_model_is_replayed_on_library_kernels(simulated, tmp_path, monkeypatch, quantize, path):
    install(monkeypatch, flash_attn_interface)
    save_tiny(tmp_path, **SHAPE)
    simulated.computes = False
    model = build_model(tmp_path, **LIMITS, dtype="bfloat16", quantize=quantize, cuda_graphs=[1])
    simulated.computes = True
    assert {path, FastPath.FLASH_ATTN_3} <= model.kernels.fast_paths
    assert (FastPath.SCALED_MM in model.kernels.fast_paths) == (quantize == "fp8")
    bound = 0.2 if quantize == "fp8" else 0.05  # the CPU does not round activations
    assert_as_on_a_cpu(model, tmp_path, bound, dtype="bfloat16", quantize=quantize)


def test_only_a_checkpoint_that_was_made_for_fp8_activations_gets_them():
    def compressed(activations):
        return {"config_groups": {"all": {"weights": {"type": "float"}, "input_activations": activations}}}

    assert Scaled.from_config({"quant_method": "fp8"}).has_fp8_activations
    assert Scaled.from_config(compressed({"type": "float", "num_bits": 8})).has_fp8_activations
    assert not Scaled.from_config(compressed(None)).has_fp8_activations


def test_a_t4_keeps_int4_packed_and_computes_in_float16(simulated, tmp_path):
    simulated.capability = 7, 5
    options = LIMITS | {"kernels": None, "dtype": None}
    llama = save_tiny(tmp_path / "llama", **SHAPE)
    model = build_model(llama, **options, quantize="int4")
    assert (model.kernels.name, model.kernels.dtype) == ("reference", torch.float16)
    for projection in model.parameters.projections:
        num_weights = sum(piece.shape[0] * piece.shape[1] for piece in projection.pieces)
        assert projection.linear.weight.nbytes < 0.7 * num_weights
    assert_as_on_a_cpu(model, llama, 0.01, dtype="float16", quantize="int4")
    assert build_model(save_tiny(tmp_path / "gemma", **VARIANTS["gemma2"]), **options).kernels.dtype == torch.float32
