import os
import subprocess
import sys

import pytest

from tests.support.devices import ON_GPU

KERNELS = {"_attend", "_merge", "_add_and_norm", "_activate", "_rotate_and_cache", "_multiply", "_convolve", "_scan"}
KERNELS |= {"_sample"}
KERNELS |= {"_unpack", "_untile", "_round_rows", "_route", "_count", "_place", "_scatter", "_combine"}
SHARED_BYTES = 99 * 1024  # of sm_86 and sm_89; sm_80 has 163 KiB, and sm_90 227


@pytest.mark.skipif(ON_GPU, reason="the other tests compile for the GPU that is there")
def test_every_kernel_compiles_for_ampere_and_hopper_within_shared_memory():
    command = [sys.executable, "-m", "tests.gpu.compile_for"]
    variables = os.environ | {"TRITON_INTERPRET": "0"}
    compilers = [
        subprocess.Popen([*command, arch], env=variables, stdout=subprocess.PIPE, text=True) for arch in ("80", "90")
    ]
    for compiler in compilers:
        kernels = [line.split() for line in compiler.communicate()[0].splitlines()]
        assert compiler.returncode == 0
        assert {name for name, _ in kernels} == KERNELS
        assert max(int(shared) for _, shared in kernels) <= SHARED_BYTES
