"""Each of the `cuda` kernels against `reference`."""

import sys
from importlib.util import find_spec

import pytest
import torch

from tests.support import flash_attn
from tests.support.devices import DEVICE, DTYPES, ON_GPU
from tests.support.kernels import (
    ACTIVATIONS,
    REFERENCE,
    apply_linear,
    attend_in_steps,
    copy_for,
    random_sequences,
    recur_in_steps,
)
from worker.kernels.cuda import attention, fused
from worker.kernels.cuda.backend import CudaKernels
from worker.kernels.cuda.fast_paths import FastPath
from worker.kernels.operands import Activation, AttentionConfig, Linear, Norm
from worker.kernels.reference.backend import ReferenceKernels
from worker.weights.fp8 import Fp8
from worker.weights.quantized import Quantized
from worker.weights.rounding import Scheme, quantize

TOLERANCES = {torch.float32: 2e-4, torch.float16: 2e-2, torch.bfloat16: 1.5e-1}
SLOPES = 2.0 ** -torch.arange(1.0, 7.0)
OPTIONS = {
    "plain": (AttentionConfig(6, 2, 24, 0.2), ()),
    "ungrouped-narrow": (AttentionConfig(2, 2, 10, 0.3), ()),
    "one-kv-head": (AttentionConfig(71, 1, 16, 0.25), ()),
    "widest": (AttentionConfig(2, 1, 256, 0.06), ()),
    "window": (AttentionConfig(6, 2, 24, 0.2, window=33), ()),
    "softcap": (AttentionConfig(6, 2, 24, 0.2, softcap=2.0), ()),
    "alibi": (AttentionConfig(6, 2, 24, 0.2, slopes=SLOPES), ()),
    "spans": (AttentionConfig(6, 2, 24, 0.2), (range(3, 20), range(25, 90))),
    "chunks": (AttentionConfig(6, 2, 24, 0.2, window=50, is_chunked=True), ()),
    "sinks": (AttentionConfig(6, 2, 24, 0.2, window=33, sinks=torch.arange(6.0) - 2), ()),
    "latent": (AttentionConfig(20, 1, 28, 0.2, latent_size=22), ()),
    "all": (AttentionConfig(6, 2, 80, 0.1, 40, 3.0, SLOPES), (range(30, 60),)),
}


def assert_close(actual, expected, dtype):
    torch.testing.assert_close(actual.float().cpu(), expected, atol=TOLERANCES[dtype], rtol=TOLERANCES[dtype])


def by_definition(heads, qkv, spans):
    """Compute attention over one whole sequence, with no cache and no rotation."""
    queries, keys, *values = (x.unflatten(1, (-1, heads.size)).transpose(0, 1) for x in qkv.split(heads.widths, dim=1))
    values = values[0] if values else keys[..., : heads.latent_size]
    keys = keys.repeat_interleave(heads.num_query_heads // heads.num_kv_heads, 0)
    values = values.repeat_interleave(heads.num_query_heads // heads.num_kv_heads, 0)
    positions = torch.arange(len(qkv))
    distance = positions[:, None] - positions

    visible = distance >= 0
    for span in spans:
        visible[span.start : span.stop, span.start : span.stop] = True
    if heads.is_chunked:
        visible &= positions[:, None] // heads.window == positions // heads.window
    elif heads.window:
        visible &= distance < heads.window

    scores = queries @ keys.mT * heads.scale
    if heads.softcap:
        scores = heads.softcap * (scores / heads.softcap).tanh()
    if heads.slopes is not None:
        scores = scores - heads.slopes[:, None, None] * distance.abs()
    scores = scores.masked_fill(~visible, -torch.inf)
    if heads.sinks is not None:
        scores = torch.cat([scores, heads.sinks[:, None, None].expand(-1, len(qkv), 1)], dim=2)
    weights = scores.softmax(2)[..., : len(qkv)]
    return (weights @ values).transpose(0, 1).flatten(1)


@pytest.mark.parametrize("option", OPTIONS)
def test_the_reference_follows_the_definition(option):
    heads, spans = OPTIONS[option]
    sequences = random_sequences(heads, [90, 130, 200])
    expected = torch.cat([by_definition(heads, qkv, spans) for qkv in sequences])
    kernels = ReferenceKernels(DEVICE, torch.float32)
    assert_close(attend_in_steps(kernels, heads, sequences, 0, spans, rotates=False), expected, torch.float32)


def spare_the_interpreter(monkeypatch, *, tiles_heads, checks_rotation):
    """Launch fewer programs, since the interpreter runs them one at a time."""
    if ON_GPU:
        return
    monkeypatch.setattr(attention, "WANTED_PROGRAMS", 6)
    if not tiles_heads:
        monkeypatch.setattr(fused, "TILE_HEADS", 32)
    if not checks_rotation:
        monkeypatch.setattr(CudaKernels, "rotate_and_cache", ReferenceKernels.rotate_and_cache)


@pytest.mark.parametrize(
    ("option", "dtype"), [(option, torch.float32) for option in OPTIONS] + [("all", dtype) for dtype in DTYPES[1:]]
)
def test_attention(option, dtype, monkeypatch):
    rotates_as_plain_does = option in ("window", "softcap", "spans", "chunks", "sinks")
    spare_the_interpreter(monkeypatch, tiles_heads=option == "plain", checks_rotation=not rotates_as_plain_does)
    heads, spans = OPTIONS[option]
    rotates = option != "alibi"
    sequences = random_sequences(heads, [1, 9] if option in ("one-kv-head", "latent") else [1, 32, 33, 140])
    actual = attend_in_steps(CudaKernels(DEVICE, dtype), heads, sequences, 4, spans, rotates)
    assert_close(actual, attend_in_steps(REFERENCE, heads, sequences, 0, spans, rotates), dtype)


@pytest.mark.parametrize("option", ["plain", "window", "softcap", "alibi", "all"])
def test_attention_through_flash_attn(option, monkeypatch):
    if not (ON_GPU and find_spec("flash_attn")):
        monkeypatch.setitem(sys.modules, "flash_attn", flash_attn)
    # To the rotation, only the size of a page is new here, and one option shows that.
    spare_the_interpreter(monkeypatch, tiles_heads=False, checks_rotation=option == "plain")
    heads, spans = OPTIONS[option]
    sequences = [qkv.half().float() for qkv in random_sequences(heads, [1, 256, 257, 300])]
    actual = attend_in_steps(
        CudaKernels(DEVICE, torch.float16, fast_paths={FastPath.FLASH_ATTN_2}), heads, sequences, 1, spans
    )
    assert_close(actual, attend_in_steps(REFERENCE, heads, sequences, 0, spans), torch.float16)


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize(("activation", "gated"), ACTIVATIONS)
def test_linear(dtype, activation, gated):
    num_parts = 2 if gated else 1
    for outputs, bias, residual in (19, torch.randn(19 * num_parts), None), (1100, None, torch.randn(3, 1100)):
        layer = Linear(torch.randn(outputs * num_parts, 37) / 4, bias, activation, gated, limit=1.5)
        x = torch.randn(3, 37)
        actual = apply_linear(CudaKernels(DEVICE, dtype), layer, x, residual)
        assert_close(actual, apply_linear(REFERENCE, layer, x, residual), dtype)


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize("width", [16, 50, 2100])
@pytest.mark.parametrize(("centered", "biased"), [(False, False), (True, False), (True, True)])
def test_add_and_norm(dtype, width, centered, biased):
    x = torch.randn(3, 8)
    residual = torch.randn(3, width) + 3
    weight = torch.randn(width)
    bias = torch.randn(width) if biased else None
    layer = Linear(torch.randn(width, 8))

    def run_on(kernels):
        norm = Norm(weight.to(kernels.device), bias.to(kernels.device) if biased else None, 1e-5, centered)
        hidden = copy_for(kernels, residual)
        before = torch.empty_like(hidden)
        after = torch.empty_like(hidden)
        kernels.norm(hidden, norm, before)
        kernels.finish_residual_branch(copy_for(kernels, x), kernels.prepare(layer), hidden, norm, after)
        return torch.stack([before, hidden, after])

    assert_close(run_on(CudaKernels(DEVICE, dtype)), run_on(REFERENCE), dtype)


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize("kind", ["4 bits", "8 bits", "sorted", "one group", "table", "fp8", "fp8 blocks"])
def test_packed_weights(dtype, kind):
    floats = torch.randn(38, 111) / 9
    codes = torch.randint(16, (38, 111), dtype=torch.uint8)
    scales = torch.rand(38, 3).half() * 0.03
    zeros = torch.rand(38, 3).half() * 15
    weight = {
        "4 bits": quantize(floats, Scheme(4, 32)),
        "8 bits": quantize(floats, Scheme(8, 48)),
        "sorted": Quantized.from_groups(codes, scales, zeros, 4, torch.randint(3, (111,))),
        "one group": Quantized(codes, scales[:, :1], zeros[:, :1], 4, 111),
        "table": Quantized(codes, scales, 0 * zeros, 4, 48, table=torch.randn(16) * 4),
        "fp8": Fp8.round(floats),
        "fp8 blocks": Fp8(Fp8.round(floats).codes, torch.rand(38, 2) / 999, 64),
    }[kind]
    for rows in 3, 70:
        layer = Linear(weight, torch.randn(38), Activation.SILU, gated=True)
        x = torch.randn(rows, 111)
        assert_close(apply_linear(CudaKernels(DEVICE, dtype), layer, x), apply_linear(REFERENCE, layer, x), dtype)


@pytest.mark.parametrize("cache_dtype", [torch.float8_e4m3fn, torch.float8_e5m2])
def test_a_cache_of_8_bits(cache_dtype, monkeypatch):
    monkeypatch.setattr(attention, "WANTED_PROGRAMS", 2)
    heads = AttentionConfig(2, 1, 24, 0.2)
    magnitudes = torch.logspace(-3, 0.5, 96)[torch.randperm(96)]  # some are subnormal in 8 bits
    qkv = (torch.randn(40, 96) * magnitudes).half().float()
    rounded = torch.cat([qkv[:, :48], qkv[:, 48:].to(cache_dtype).float()], dim=1)
    kernels = CudaKernels(DEVICE, torch.float32, cache_dtype=cache_dtype)
    actual = attend_in_steps(kernels, heads, [qkv], 4, rotates=False)
    assert_close(actual, by_definition(heads, rounded, ()), torch.float32)


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize("delta_rule", [False, True])
def test_recurrences(dtype, delta_rule):
    actual = recur_in_steps(CudaKernels(DEVICE, dtype), [1, 3, 22], seed=0, delta_rule=delta_rule)
    assert_close(actual, recur_in_steps(REFERENCE, [1, 3, 22], seed=1, delta_rule=delta_rule), dtype)
