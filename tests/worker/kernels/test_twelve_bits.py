"""bfloat16 weights in 12 bits, on the `cpu` kernels."""

import pytest
import torch

from tests.support.kernels import REFERENCE, apply_linear, run
from worker.kernels.operands import Activation, Linear


def as_stored(kernels, weight):
    table = kernels.prepare(Linear(weight))
    ids = torch.arange(len(weight), dtype=torch.int32)
    out = torch.empty(weight.shape)
    run(kernels, lambda: kernels.embed(ids, table, out))
    return out


@pytest.mark.parametrize("size", [1e-20, 0.02, 1e20])
def test_large_weights_stay_exact_and_small_ones_move_by_a_trace_of_the_largest(rounding, size):
    weight = (torch.randn(50, 256) * size).bfloat16()
    weight[0] = 0
    weight[1, :128] = size  # the most that a group's norm can be
    weight[1, 7] = size / 1000
    stored = as_stored(rounding, weight).view(-1, 128)
    groups = weight.float().view(-1, 128)
    largest = groups.abs().amax(dim=1, keepdim=True)
    is_large = groups.abs() >= largest / 8
    assert torch.equal(stored[is_large], groups[is_large])
    assert ((stored - groups).abs() <= largest / 2048).all()
    assert (stored == groups).float().mean() > 0.9


def test_a_weight_takes_three_quarters_of_the_memory(rounding):
    weight = torch.randn(96, 1024).bfloat16()
    assert rounding.prepare(Linear(weight)).weight.nbytes < 0.76 * weight.nbytes


@pytest.mark.parametrize(
    ("rows", "inputs", "outputs"), [(1, 64, 32), (7, 37, 19), (101, 130, 70), (3, 1, 1), (50, 2100, 33)]
)
def test_a_layer_is_far_closer_than_bfloat16_arithmetic(rounding, rows, inputs, outputs):
    weight = (torch.randn(2 * outputs, inputs) / inputs**0.5).bfloat16()
    layer = Linear(weight, torch.randn(2 * outputs), Activation.SILU, gated=True)
    x = torch.randn(rows, inputs)
    residual = torch.randn(rows, outputs)
    expected = apply_linear(REFERENCE, layer, x, residual)
    torch.testing.assert_close(apply_linear(rounding, layer, x, residual), expected, atol=2e-3, rtol=1e-3)


def test_the_largest_sums_do_not_overflow(rounding):
    signs = torch.randn(16, 512).sign()
    layer = Linear((signs * torch.linspace(1, 1.99, 16)[:, None]).bfloat16())
    expected = apply_linear(REFERENCE, layer, signs)
    torch.testing.assert_close(apply_linear(rounding, layer, signs), expected, atol=1e-3, rtol=1e-4)


def test_a_row_is_the_same_in_any_batch_and_a_nan_spoils_only_its_row_or_output(rounding):
    weight = torch.randn(90, 300).bfloat16()
    weight[89, 0] = torch.nan
    x = torch.randn(110, 300)
    x[0, 5] = torch.nan
    x[1, 299] = torch.inf
    whole = apply_linear(rounding, Linear(weight), x)
    assert whole[:2].isnan().all()
    assert whole[:, 89].isnan().all()
    for size in (*range(1, 10), 48, 49, 108):
        assert torch.equal(apply_linear(rounding, Linear(weight), x[-size:])[:, :89], whole[-size:, :89])
