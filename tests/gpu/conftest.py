"""These tests run on a GPU if there is one, and else under Triton's interpreter. They need only the engine."""

from importlib.util import find_spec

import pytest
import torch

from tests.support import cuda_operators
from tests.support.checkpoints import save_tiny
from tests.support.devices import ON_GPU
from tests.support.simulated_gpu import SimulatedGpu

collect_ignore_glob = [] if find_spec("triton") else ["test_*.py"]  # it has no build for macOS


@pytest.fixture(autouse=True)
def _seed():
    torch.manual_seed(0)
    torch.set_num_threads(1)  # the tensors are tiny


@pytest.fixture(scope="session")
def small(tmp_path_factory):
    """A tiny Llama whose heads suit flash-attn."""
    return save_tiny(tmp_path_factory.mktemp("small"), head_dim=24)


@pytest.fixture
def simulated(simulated_with_checks, monkeypatch):
    """The simulated GPU, on which all kernels pass their start-up checks unrun. Those are slow to interpret."""
    monkeypatch.setattr("worker.kernels.cuda.checks.find_fault", lambda *_: None)
    return simulated_with_checks


@pytest.fixture
def simulated_with_checks(monkeypatch):
    """Put a simulated GPU in the place of `cuda:0`."""
    if ON_GPU:
        pytest.skip("there is a real one")
    gpu = SimulatedGpu(monkeypatch)
    cuda_operators.install(monkeypatch)
    yield gpu
    gpu.close()
