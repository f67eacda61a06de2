import pytest
import torch

from worker.kernels.cpu.backend import CpuKernels


@pytest.fixture(scope="session")
def cpu():
    return CpuKernels(num_threads=3)


@pytest.fixture(autouse=True)
def _seed():
    torch.manual_seed(0)
