"""The `cpu` kernels against `reference`, and against themselves in other batches."""

import pytest
import torch

from tests.support.kernels import (
    ACTIVATIONS,
    REFERENCE,
    apply_linear,
    attend_in_steps,
    random_sequences,
    recur_in_steps,
    run,
)
from worker.kernels.cpu.backend import CpuKernels
from worker.kernels.operands import Activation, AttentionConfig, Linear, Norm, Routing, Scoring


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.float16])
@pytest.mark.parametrize(("activation", "gated"), ACTIVATIONS)
def test_linear(cpu, dtype, activation, gated):
    for rows, inputs, outputs in (1, 64, 32), (7, 37, 19), (101, 130, 70), (3, 1, 1), (50, 2100, 33):
        width = 2 * outputs if gated else outputs
        weight = torch.randn(width, inputs) * 2 / inputs**0.5
        layer = Linear(weight.to(dtype), torch.randn(width), activation, gated, limit=1.5)
        x = torch.randn(rows, inputs)
        for residual in None, torch.randn(rows, outputs):
            expected = apply_linear(REFERENCE, layer, x, residual)
            torch.testing.assert_close(apply_linear(cpu, layer, x, residual), expected, atol=1e-4, rtol=1e-5)


@pytest.mark.parametrize("activation", [activation for activation, gated in ACTIVATIONS if not gated])
def test_activations_hold_at_extremes(cpu, activation):
    x = torch.tensor([-1e30, -1e4, -100, -87.5, -20, -1e-30, 0, 1e-30, 20, 88.5, 1e4, 1e30, torch.nan])[:, None]
    layer = Linear(torch.ones(1, 1), activation=activation)
    expected = apply_linear(REFERENCE, layer, x)
    torch.testing.assert_close(apply_linear(cpu, layer, x), expected, atol=1e-6, rtol=1e-6, equal_nan=True)


def test_a_row_of_a_linear_layer_is_the_same_in_any_batch(cpu):
    layer = Linear(torch.randn(90, 1100).bfloat16(), torch.randn(90), Activation.SILU, gated=True)
    x = torch.randn(110, 1100)
    whole = apply_linear(cpu, layer, x)
    for size in (*range(1, 15), 47, 48, 49, 97):
        assert torch.equal(apply_linear(cpu, layer, x[-size:]), whole[-size:])


@pytest.mark.parametrize("width", [1, 16, 50])
@pytest.mark.parametrize(("centered", "biased"), [(False, False), (True, False), (True, True)])
def test_norm(cpu, width, centered, biased):
    norm = Norm(torch.randn(width), torch.randn(width) if biased else None, 1e-5, centered)
    x = torch.randn(5, width) + 3
    actual = torch.empty(5, width)
    expected = torch.empty(5, width)
    run(cpu, lambda: cpu.norm(x, norm, actual))
    REFERENCE.norm(x, norm, expected)
    torch.testing.assert_close(actual, expected, atol=1e-4, rtol=1e-5)


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.float16])
def test_embed(cpu, dtype):
    weight = torch.randn(41, 23).to(dtype)
    table = cpu.prepare(Linear(weight))
    ids = torch.arange(41, dtype=torch.int32).flip(0)
    out = torch.ones(41, 23)
    run(cpu, lambda: cpu.embed(ids, table, out, add=True))
    assert torch.equal(out, 1 + weight[ids].float())


@pytest.mark.parametrize("shape", [(9, 3, 64), (2, 2, 10), (71, 1, 24), (4, 1, 256)])
def test_attention_matches_and_does_not_depend_on_chunks(cpu, shape):
    heads = AttentionConfig(*shape, scale=shape[2] ** -0.5)
    sequences = [1.5 * qkv for qkv in random_sequences(heads, [1, 16, 129, 400])]
    first = attend_in_steps(cpu, heads, sequences, seed=0)
    torch.testing.assert_close(first, attend_in_steps(REFERENCE, heads, sequences, seed=0), atol=1e-4, rtol=1e-4)
    for seed in 1, 2:
        assert torch.equal(attend_in_steps(cpu, heads, sequences, seed), first)


@pytest.mark.parametrize(
    ("options", "spans"),
    [
        ({"window": 33}, ()),
        ({"softcap": 2.0}, ()),
        ({"slopes": 2.0 ** -torch.arange(6.0)}, ()),
        ({"window": 140}, [range(100, 290)]),
        ({"window": 150, "is_chunked": True}, ()),
        ({"window": 33, "sinks": torch.arange(6.0) - 2}, ()),
        ({"latent_size": 18}, ()),
    ],
)
def test_attention_s_options(cpu, options, spans):
    heads = AttentionConfig(6, 2, 24, 0.2, **options)
    sequences = [1.5 * qkv for qkv in random_sequences(heads, [1, 99, 400])]
    first = attend_in_steps(cpu, heads, sequences, 0, spans)
    torch.testing.assert_close(first, attend_in_steps(REFERENCE, heads, sequences, 0, spans), atol=1e-4, rtol=1e-4)
    assert torch.equal(attend_in_steps(cpu, heads, sequences, 1, spans), first)


@pytest.mark.parametrize("dtype", [torch.int16, torch.int8])
@pytest.mark.parametrize("options", [{}, {"latent_size": 18}, {"window": 33, "softcap": 2.0}])
def test_a_cache_of_integers_rounds_each_key_and_value_on_its_own_scale(dtype, options):
    heads = AttentionConfig(6, 2, 24, 0.2, **options)
    [qkv] = random_sequences(heads, [150])
    queries, cached = qkv.tensor_split([heads.widths[0]], dim=1)
    cached *= torch.rand(150, 1) * 2
    cached[7] = 0
    by_head = cached.unflatten(1, (-1, 24))
    scales = by_head.abs().amax(dim=2, keepdim=True).clamp(min=1e-9) / torch.iinfo(dtype).max
    rounded = torch.cat([queries, ((by_head / scales).round() * scales).flatten(1)], dim=1)

    kernels = CpuKernels(2, cache_dtype=dtype)
    actual = attend_in_steps(kernels, heads, [qkv], 0, rotates=False)
    expected = attend_in_steps(REFERENCE, heads, [rounded], 0, rotates=False)
    torch.testing.assert_close(actual, expected, atol=2e-4, rtol=0)
    assert torch.equal(attend_in_steps(kernels, heads, [qkv], 1, rotates=False), actual)


@pytest.mark.parametrize("delta_rule", [False, True])
def test_recurrences_match_and_do_not_depend_on_chunks(cpu, delta_rule):
    options = {"lengths": [1, 3, 200], "delta_rule": delta_rule, "value_size": 150}
    first = recur_in_steps(cpu, seed=0, **options)
    torch.testing.assert_close(first, recur_in_steps(REFERENCE, seed=1, **options), atol=1e-4, rtol=1e-4)
    assert torch.equal(recur_in_steps(cpu, seed=2, **options), first)


@pytest.mark.parametrize("scoring", Scoring)
def test_a_token_of_nans_gets_distinct_experts(cpu, scoring):
    """Or one expert's block would have more rows than there are tokens, and spoil the others'."""
    logits = torch.full((1, 12), torch.nan)
    experts = torch.empty(1, 4, dtype=torch.int32)
    weights = torch.empty(1, 4)
    run(cpu, lambda: cpu.route(logits, Routing(4, scoring, num_groups=3, top_groups=2), experts, weights))
    assert len(set(experts[0].tolist()) & set(range(12))) == 4


@pytest.mark.parametrize("column", [32, 48], ids=["key", "value"])
def test_a_cache_of_integers_does_not_hide_a_nan(column):
    heads = AttentionConfig(2, 1, 16, 0.2)
    [qkv] = random_sequences(heads, [20])
    qkv[3, column] = torch.nan
    actual = attend_in_steps(CpuKernels(1, cache_dtype=torch.int16), heads, [qkv], 0, rotates=False)
    assert actual[3:].isnan().any(dim=1).all()
