"""Quantized checkpoints that other tools wrote."""

import json
import shutil
from functools import partial

import pytest
import torch

from cli.flags import read_settings
from common.checkpoints.checkpoint import Checkpoint
from common.errors import StartupError
from common.generation import GenerationRequest
from common.settings import WorkerSettings
from tests.support.bare import run_all, source_of
from tests.support.checkpoints import edit_json, edit_tensors, oracle, save_tiny
from tests.support.engines import load_engine
from tests.support.logits import worst_error
from tests.support.quantizers import WIDE, by_auto_round, by_bitsandbytes, by_compressed_tensors, oracle_with
from tests.support.shards import in_shards
from worker.loading.sources import open_model
from worker.weights.matrices import TensorSlice, as_floats

IDS = [*range(402, 309, -1), *range(0, 372, 4)]
EIGHT_BITS = {"num_bits": 8, "strategy": "token", "dynamic": True}
WRITERS = {
    "gptq-4": by_auto_round,
    "gptq-8-symmetric": partial(by_auto_round, bits=8, sym=True),
    "gptq-falcon": partial(by_auto_round, sym=True),
    "awq": partial(by_auto_round, kind="auto_awq"),
    "compressed-w4-asymmetric": partial(by_compressed_tensors, num_bits=4, group_size=64, symmetric=False),
    "compressed-w8": partial(by_compressed_tensors, num_bits=8, strategy="channel"),
    "compressed-w8a8": partial(by_compressed_tensors, activations=EIGHT_BITS, num_bits=8, strategy="channel"),
    "fp8-tensor": partial(
        by_compressed_tensors, activations=EIGHT_BITS | {"type": "float"}, type="float", strategy="tensor"
    ),
    "fp8-blocks": partial(by_compressed_tensors, type="float", strategy="block", block_structure=[32, 64]),
    "bitsandbytes": partial(by_bitsandbytes, load_in_8bit=True),
    "bitsandbytes-nf4": partial(
        by_bitsandbytes, load_in_4bit=True, bnb_4bit_quant_type="nf4", bnb_4bit_use_double_quant=True
    ),
    "bitsandbytes-fp4": partial(by_bitsandbytes, load_in_4bit=True),
}


@pytest.fixture(scope="module")
def base(tmp_path_factory):
    return save_tiny(tmp_path_factory.mktemp("base"), **WIDE)


@pytest.fixture(scope="module")
def first_gptq(base, tmp_path_factory):
    return by_auto_round(base, tmp_path_factory.mktemp("gptq"))


@pytest.fixture
def gptq(first_gptq, tmp_path):
    return shutil.copytree(first_gptq[0], tmp_path / "gptq")


def opened(folder, **settings):
    return open_model(Checkpoint.find(str(folder)), read_settings(WorkerSettings, settings))


def assert_weights(folder, expected, **settings):
    """Compare the layers' weights to the last place of a float16, in which some of the tools work."""
    weights = opened(folder, **settings)
    assert len(expected) >= 8
    for name, reference in expected.items():
        matrix = weights.matrix(name, *reference.shape, TensorSlice(torch.arange(len(reference))))
        assert not isinstance(matrix, torch.Tensor)
        torch.testing.assert_close(as_floats(matrix), reference, atol=1e-6, rtol=1e-3)


@pytest.mark.parametrize("kind", WRITERS)
def test_weights_and_logits_are_those_of_the_tool_that_wrote_them(base, first_gptq, tmp_path, kind):
    if "falcon" in kind:
        base = save_tiny(tmp_path / "base", "falcon", **WIDE, new_decoder_architecture=True, num_kv_heads=2)
    folder, expected = first_gptq if kind == "gptq-4" else WRITERS[kind](base, tmp_path / "out")
    assert_weights(folder, expected)
    reference = oracle_with(base, expected)
    assert worst_error(load_engine(folder, dtype="float32", exact_arithmetic=True).model, reference, IDS) < 0.05
    assert (
        worst_error(
            in_shards(source_of(folder)._replace(weights=opened(folder)), 2, exact_arithmetic=True), reference, IDS
        )
        < 0.05
    )


def test_awq_divides_a_plain_mlp_s_activation(tmp_path):
    base = save_tiny(tmp_path / "base", "falcon", **WIDE, num_hidden_layers=1)
    divisors = torch.rand(512).half() + 0.5
    folder, expected = by_auto_round(base, tmp_path / "out", "auto_awq")
    edit_tensors(folder, lambda tensors: tensors.update({"transformer.h.0.mlp.act.scales": divisors}))
    expected["transformer.h.0.mlp.dense_4h_to_h"] /= divisors
    model = in_shards(source_of(folder)._replace(weights=opened(folder)), 2, exact_arithmetic=True)
    assert worst_error(model, oracle_with(base, expected), IDS) < 0.05


def test_by_default_the_head_is_rounded_too(base, first_gptq):
    assert (
        0.02
        < worst_error(load_engine(first_gptq[0], exact_arithmetic=True).model, oracle_with(base, first_gptq[1]), IDS)
        < 0.1
    )


def test_gptq_s_second_version_stores_its_zeros_plainly(gptq, first_gptq):
    def add_one_to_each_zero(tensors):
        for name, tensor in tensors.items():
            if "qzeros" in name:
                tensor.add_(0x11111111)

    edit_tensors(gptq, add_one_to_each_zero)
    edit_json(
        gptq / "config.json",
        quantization_config={"quant_method": "gptq", "bits": 4, "group_size": 32, "checkpoint_format": "gptq_v2"},
    )
    assert_weights(gptq, first_gptq[1])


def test_bits_and_group_size_come_from_files_tensors_or_variables(gptq, first_gptq, monkeypatch):
    edit_json(gptq / "config.json", quantization_config=None)
    (gptq / "quantize_config.json").write_text(json.dumps({"bits": 4, "group_size": 32}))
    assert_weights(gptq, first_gptq[1])
    (gptq / "quantize_config.json").unlink()
    with pytest.raises(StartupError, match="set GPTQ_BITS and GPTQ_GROUPSIZE"):
        opened(gptq)
    monkeypatch.setenv("GPTQ_BITS", "4")
    monkeypatch.setenv("GPTQ_GROUPSIZE", "32")
    assert_weights(gptq, first_gptq[1])
    monkeypatch.setenv("GPTQ_BITS", "8")
    edit_tensors(gptq, lambda tensors: tensors.update(gptq_bits=torch.tensor([4]), gptq_groupsize=torch.tensor([32])))
    assert_weights(gptq, first_gptq[1])


@pytest.mark.parametrize(
    ("config", "quantize", "cause"),
    [
        ({"quant_method": "exl2"}, None, "EXL2 checkpoints.*tokenmill quantize"),
        ({"quant_method": "gptq", "checkpoint_format": "marlin"}, None, "Marlin-packed"),
        ({"quant_method": "gptq", "checkpoint_format": "marlin_24"}, None, "2:4 sparse"),
        ({"quant_method": "compressed-tensors", "format": "nvfp4-pack-quantized"}, None, "nvfp4"),
        ({"quant_method": "gptq", "bits": 3, "group_size": 32}, None, "3 bits"),
        ({"quant_method": "gptq", "bits": 4, "group_size": 64}, None, "q_proj.qzeros"),
        ({"quant_method": "hqq"}, None, "method hqq"),
        ({"quant_method": "gptq", "bits": 4, "group_size": 32}, "int8", "already quantized, as gptq"),
    ],
)
def test_what_we_do_not_read_is_named(gptq, config, quantize, cause):
    edit_json(gptq / "config.json", quantization_config=config)
    with pytest.raises(StartupError, match=cause):
        load_engine(gptq, quantize=quantize)


def test_tgi_s_flag_may_say_what_a_checkpoint_is(base, gptq):
    assert load_engine(gptq, quantize="gptq").model
    with pytest.raises(StartupError, match="not in gptq"):
        load_engine(base, quantize="gptq")


@pytest.mark.parametrize("kind", ["bitsandbytes", "bitsandbytes-fp4"])
def test_rounding_while_loading_is_that_of_the_library(base, tmp_path, kind):
    reference = oracle_with(base, WRITERS[kind](base, tmp_path)[1])
    assert worst_error(load_engine(base, quantize=kind).model, reference, IDS) < 0.05


def test_fp8_and_eetq_while_loading(base):
    errors = {
        kind: worst_error(load_engine(base, quantize=kind).model, oracle(base), IDS) for kind in ("eetq", "int8", "fp8")
    }
    assert 0.01 < errors["eetq"] == errors["int8"] < errors["fp8"] < 3


@pytest.mark.parametrize("family", ["mixtral", "mistral"])
def test_bitsandbytes_with_experts_and_on_transformers_modules(tmp_path, family):
    save_tiny(tmp_path, family, **WIDE, num_local_experts=2, hidden_act="silu" if family == "mixtral" else "mish")
    request = {"a": GenerationRequest(IDS[:20], 1, score_prompt=True)}

    def prompt_logprobs(quantize):
        output = run_all(load_engine(tmp_path, quantize=quantize), request)["a"][0]
        return torch.tensor([token.logprob for token in output.prompt[1:]])

    exact = prompt_logprobs(None)
    rounded = prompt_logprobs("bitsandbytes-nf4")
    assert 0.01 < (exact - rounded).abs().mean() < 0.5 * exact.std()


def test_four_bits_take_under_35_percent(tmp_path):
    base = save_tiny(tmp_path / "base", **WIDE | {"hidden_size": 384, "intermediate_size": 768})
    folder, expected = by_compressed_tensors(base, tmp_path / "out", num_bits=4, group_size=32)
    held = sum(projection.linear.weight.nbytes for projection in load_engine(folder).model.parameters.projections)
    assert held < 0.35 * 2 * sum(weight.numel() for weight in expected.values())
