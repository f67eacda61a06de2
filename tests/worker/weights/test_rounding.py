import re
from collections import defaultdict

import pytest
import torch

from tests.support.bare import build_model, source_of
from tests.support.checkpoints import oracle, save_tiny
from worker.kernels.batch import Chunk
from worker.quantizing.importance import MAX_IMPORTANCE, calibration_ids, measure_importance
from worker.weights.rounding import SCHEMES, Scheme, quantize

CPU = torch.device("cpu")


@pytest.mark.parametrize("scheme", SCHEMES.values())
@pytest.mark.parametrize("size", [1e-7, 1e-3, 1, 1e4])
def test_rounding_is_off_by_less_than_a_step(scheme, size):
    torch.manual_seed(0)
    weight = torch.randn(700, 300) * size
    weight[0] = 0
    weight[1] = size
    weight[2] = -weight[2].abs()
    quantized = quantize(weight, scheme)
    step = 2 * weight.abs().amax(dim=1, keepdim=True) / (2**scheme.bits - 1) + 1e-7
    assert ((quantized.dequantize() - weight).abs() < step).all()
    assert quantized.codes.max().item() < 2**scheme.bits


def test_large_columns_do_not_coarsen_the_others():
    torch.manual_seed(0)
    weight = torch.randn(2000, 256)
    weight[:, ::32] *= 30
    weight[:, 5] = 0
    assert (quantize(weight, SCHEMES["int4"]).dequantize() - weight)[:, 1].std() < 0.15


def test_the_search_beats_grids_that_span_their_groups():
    torch.manual_seed(0)
    weight = torch.randn(200, 300)
    searched, spanning = (quantize(weight, scheme).dequantize() - weight for scheme in (SCHEMES["int4"], Scheme(4, 64)))
    assert searched.square().mean() < 0.9 * spanning.square().mean()


def test_importance_cuts_the_error_of_the_outputs():
    torch.manual_seed(0)
    weight = torch.randn(200, 300)
    inputs = torch.randn(100, 300)
    inputs[:, ::50] *= 30

    def output_error(importance):
        return (inputs @ (quantize(weight, SCHEMES["int4"], importance).dequantize() - weight).T).square().mean()

    assert output_error(inputs.square().mean(dim=0)) < 0.2 * output_error(None)


@pytest.mark.parametrize("size", [0, 1e-3, 1])
def test_extreme_importance_and_empty_groups_ruin_no_weight(size):
    torch.manual_seed(0)
    weight = torch.randn(20, 200) * size
    weight[:, :70] = 0
    importance = torch.full([200], 0.125)
    importance[::40] = MAX_IMPORTANCE
    assert (quantize(weight, SCHEMES["int4"], importance).dequantize() - weight).abs().max() <= 2 * size


@pytest.mark.parametrize("family", ["llama", "gpt2"])
@pytest.mark.parametrize("kernels", ["cpu", "reference"])
@pytest.mark.parametrize("name", SCHEMES)
def test_logits_are_those_of_transformers_with_the_same_rounded_weights(tmp_path, family, kernels, name):
    reference = oracle(save_tiny(tmp_path, family))
    ids = list(range(100, 150))
    exact = reference(torch.tensor([ids])).logits[0]
    source = source_of(tmp_path)
    text = calibration_ids(None, source.spec.vocab_size, source.context)
    importance = measure_importance(source.spec, source.weights, text, CPU)
    head = quantize(reference.lm_head.weight, SCHEMES[name], importance["lm_head"])
    reference.lm_head.weight = torch.nn.Parameter(head.dequantize())
    fused = defaultdict(list)
    for path, weight in reference.named_parameters():
        if weight.dim() == 2 and (".layers." in path or ".h." in path):
            weight = weight.T if family == "gpt2" else weight
            fused[re.sub("[kv]_proj", "q_proj", path.replace("up_proj", "gate_proj"))].append(weight)
    for path, parts in fused.items():
        rounded = quantize(torch.cat(parts), SCHEMES[name], importance[path.removesuffix(".weight")]).dequantize()
        for part, values in zip(parts, rounded.split([len(part) for part in parts]), strict=True):
            part.copy_(values)
    expected = reference(torch.tensor([ids])).logits[0]

    model = build_model(tmp_path, device=CPU, kernels=kernels, quantize=name, exact_arithmetic=True)
    logits = model.forward([Chunk(ids, 0, range(4), 50)])
    assert (logits - expected).abs().max() < 3e-3 < (logits - exact).abs().max()
