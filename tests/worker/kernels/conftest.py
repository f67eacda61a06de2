import pytest
import torch

from worker.kernels.cpu.backend import CpuKernels
from worker.kernels.cpu.llvm import cpu_has


@pytest.fixture(scope="session")
def cpu():
    return CpuKernels(num_threads=3)


@pytest.fixture(scope="session")
def rounding():
    if not cpu_has("avx2"):
        pytest.skip("only a CPU with AVX2 rounds")
    return CpuKernels(num_threads=3, rounds=True)


@pytest.fixture(autouse=True)
def _seed():
    torch.manual_seed(0)
