import os
import subprocess
import sys

import pytest
import torch

from common.errors import StartupError
from tests.support.engines import load_engine
from worker.loading.gpus import claim_gpus

ENGINE_ONLY = """
import runpy, sys
sys.modules |= dict.fromkeys("pydantic fastapi redis msgspec llguidance psutil tabulate uvloop".split())
runpy.run_module(sys.argv.pop(1), run_name="__main__")
"""


def test_workers_take_different_gpus(tmp_path, monkeypatch):
    monkeypatch.setattr(torch.cuda, "device_count", lambda: 4)
    assert [claim_gpus(tmp_path / "locks", count) for count in (1, 2)] == ["cuda:0", "cuda:1"]
    with pytest.raises(StartupError, match="needs 2 of the 4 GPUs"):
        claim_gpus(tmp_path / "locks", 2)
    assert claim_gpus(tmp_path / "locks", 1) == "cuda:3"


def test_the_gpu_check_needs_none_of_the_server_s_dependencies(tiny):
    def run(*arguments):
        command = [sys.executable, "-c", ENGINE_ONLY, *map(str, arguments)]
        variables = os.environ | {"PYTEST_DISABLE_PLUGIN_AUTOLOAD": "1", "HF_HUB_OFFLINE": "1"}
        return subprocess.check_output(command, text=True, env=variables)

    assert "1 passed" in run("pytest", "--confcutdir", "tests/gpu", "tests/gpu", "-k", "tokens_are_those")
    assert "ratio" in run("benchmarks.against_transformers", tiny / "config.json", "--pairs", 1)


def test_a_mac_runs_on_the_cpu_kernels_by_default(tiny, monkeypatch):
    monkeypatch.setattr(torch.accelerator, "current_accelerator", lambda check_available=False: torch.device("mps"))
    placement = load_engine(tiny, device=None).model.placement
    assert placement[1:3] == (torch.device("cpu"), "cpu")
