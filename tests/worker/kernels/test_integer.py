"""Integer weights on the `cpu` kernels."""

import math
import os
import platform
import re
import subprocess
import sys
from dataclasses import replace
from pathlib import Path

import pytest
import torch

from tests.support.kernels import REFERENCE, apply_linear
from worker.kernels.operands import Activation, Linear
from worker.weights.quantized import Quantized

on_x86 = pytest.mark.skipif(platform.machine() != "x86_64", reason="names x86 CPUs")
ASSEMBLE = """
import numba
from worker.kernels.cpu.constants import ConstantsType
from worker.kernels.cpu.dots import dot, first_sums, to_floats
from worker.kernels.cpu.encodings import Encoding, decode
from worker.kernels.cpu.vector import store

def product(word, line, out, encoding):
    sums = dot(word, decode(line, 1, line, encoding), first_sums(word, encoding), encoding)
    store(out, to_floats(sums, encoding))

for encoding in Encoding(12), Encoding(4, 8):
    types = *map(numba.types.CPointer, (numba.float32, numba.uint8, numba.float32)), ConstantsType(encoding)
    print(numba.njit(numba.void(*types), no_cpython_wrapper=True)(product).inspect_asm(types))
"""


def random_weight(outputs, inputs, bits, group_size, permuted=False):
    shape = (outputs, math.ceil(inputs / group_size))
    codes = torch.randint(2**bits, (outputs, inputs), dtype=torch.uint8)
    scales = (0.5 + torch.rand(shape)) / 2**bits / inputs**0.5
    zeros = torch.rand(shape) * 2**bits
    weight = Quantized(codes, scales.half(), zeros.half(), bits, group_size)
    if permuted:
        return replace(weight, order=torch.randperm(inputs), column_scales=0.5 + torch.rand(inputs))
    return weight


@pytest.mark.parametrize("bits", [4, 8])
@pytest.mark.parametrize("permuted", [False, True])
@pytest.mark.parametrize(
    ("inputs", "group_size"), [(64, 32), (37, 32), (1, 32), (200, 128), (300, 96), (601, 601), (1100, 512), (70, 16)]
)
def test_any_grouping(cpu, bits, permuted, inputs, group_size):
    for rows, outputs, gated in (1, 32, False), (7, 19, True), (54, 33, False):
        width = 2 * outputs if gated else outputs
        weight = random_weight(width, inputs, bits, group_size, permuted)
        layer = Linear(weight, torch.randn(width), Activation.SILU, gated)
        x = torch.randn(rows, inputs)
        residual = torch.randn(rows, outputs)
        expected = apply_linear(REFERENCE, layer, x, residual)
        torch.testing.assert_close(apply_linear(cpu, layer, x, residual), expected, atol=5e-4, rtol=1e-4)


@pytest.mark.parametrize(("inputs", "group_size"), [(64, 32), (37, 32), (200, 64), (601, 601)])
def test_codes_with_a_table(cpu, inputs, group_size):
    table = torch.randint(-2040, 2041, (16,)) / 200
    table[3] = -2040 / 200  # so that the kernels' integers hold all of it exactly
    for rows in 1, 7:
        weight = random_weight(38, inputs, 4, group_size)
        layer = Linear(replace(weight, zeros=0 * weight.zeros, table=table), torch.randn(38), Activation.SILU, True)
        for x in torch.randn(rows, inputs), torch.ones(rows, inputs):
            expected = apply_linear(REFERENCE, layer, x)
            torch.testing.assert_close(apply_linear(cpu, layer, x), expected, atol=5e-4, rtol=1e-4)


def test_the_largest_sums_do_not_overflow(cpu):
    weight = random_weight(16, 4096, 8, 4096)
    layer = Linear(replace(weight, codes=weight.codes.fill_(255), zeros=weight.zeros * 0))
    x = torch.tensor([[3.0], [-3.0], [0.0], [1e-35], [1e30]]).expand(-1, 4096).contiguous()
    torch.testing.assert_close(apply_linear(cpu, layer, x), apply_linear(REFERENCE, layer, x), atol=1e-20, rtol=1e-4)


@pytest.mark.parametrize("bits", [4, 8])
def test_a_row_is_the_same_in_any_batch_and_only_its_own_nan_spoils_it(cpu, bits):
    layer = Linear(random_weight(90, 300, bits, 32))
    x = torch.randn(110, 300)
    x[0, 5] = torch.nan
    x[1, 299] = torch.inf
    whole = apply_linear(cpu, layer, x)
    assert whole[:2].isnan().all()
    for size in (*range(1, 10), 48, 49, 108):
        assert torch.equal(apply_linear(cpu, layer, x[-size:]), whole[-size:])


@pytest.mark.parametrize(("inputs", "group_size"), [(64, 64), (37, 32), (200, 128), (601, 601), (70, 16)])
def test_inputs_of_8_bits(rounding, inputs, group_size):
    layer = Linear(random_weight(38, inputs, 4, group_size), torch.randn(38), gated=True)
    x = torch.randint(-127, 128, (54, inputs)) / 64
    x[:, ::16] = 127 / 64  # so that each group's scale is 1/64, and rounding loses nothing
    whole = apply_linear(rounding, layer, x)
    torch.testing.assert_close(whole, apply_linear(REFERENCE, layer, x), atol=1e-5, rtol=1e-5)
    for size in 1, 2, 7:
        assert torch.equal(apply_linear(rounding, layer, x[-size:]), whole[-size:])

    x = torch.randn(9, inputs)
    expected = apply_linear(REFERENCE, layer, x)
    assert 0 < (apply_linear(rounding, layer, x) - expected).norm() < 0.015 * expected.norm()


@pytest.mark.parametrize("code", [0, 15])
def test_the_largest_sums_of_8_bit_inputs_end_in_range(rounding, code):
    weight = random_weight(16, 256, 4, 64)
    layer = Linear(replace(weight, codes=weight.codes.fill_(code)))
    x = torch.tensor([[3.0, 3, 3, 3], [-3, -3, -3, -3], [3, 3, -3, -3], [0, 0, 0, 0], [0, 0, 0, torch.nan]]).repeat(
        1, 64
    )
    expected = apply_linear(REFERENCE, layer, x)
    torch.testing.assert_close(apply_linear(rounding, layer, x), expected, atol=1e-5, rtol=1e-5, equal_nan=True)


def test_a_cpu_with_no_special_instructions():
    test = f"{__file__}::test_any_grouping[37-32-False-4]"
    # The fixtures above this folder would import transformers, which takes seconds.
    command = [sys.executable, "-m", "pytest", "-q", "--confcutdir", Path(__file__).parent, test]
    result = subprocess.run(command, env=os.environ | {"NUMBA_CPU_NAME": "generic"}, capture_output=True, text=True)
    assert "1 passed" in result.stdout


@on_x86
@pytest.mark.parametrize(
    ("name", "features", "instructions"),
    [
        ("haswell", "+avx2", {"vpmaddwd", "vpmaddubsw", "vpaddw"}),
        ("alderlake", "+avx2,+avxvnni", {"vpdpwssd", "vpdpbusd"}),
        ("skylake-avx512", "+avx2,+avx512bw", {"vpmaddwd", "vpaddw", "zmm0"}),
        ("znver4", "+avx2,+avx512bw,+avx512vnni", {"vpdpwssd", "vpdpbusd", "zmm0"}),
    ],
)
def test_each_cpu_gets_its_best_instructions(name, features, instructions):
    variables = os.environ | {"NUMBA_CPU_NAME": name, "NUMBA_CPU_FEATURES": features}
    assembly = subprocess.check_output([sys.executable, "-c", ASSEMBLE], env=variables, text=True)
    assert instructions <= set(re.findall(r"\w+", assembly))
