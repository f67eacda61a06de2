import json
import os
import subprocess
import sys
from pathlib import Path

import pytest
import torch

from common.errors import StartupError
from tests.support.engines import load_engine
from worker.loading.gpus import claim_gpus

# As a `sitecustomize`, this reaches every process that the check starts.
ENGINE_ONLY = """
import sys
sys.modules |= dict.fromkeys("pydantic fastapi redis msgspec llguidance psutil tabulate uvloop".split())
"""


def test_workers_take_different_gpus(tmp_path, monkeypatch):
    monkeypatch.setattr(torch.cuda, "device_count", lambda: 4)
    assert [claim_gpus(tmp_path / "locks", count) for count in (1, 2)] == ["cuda:0", "cuda:1"]
    with pytest.raises(StartupError, match="needs 2 of the 4 GPUs"):
        claim_gpus(tmp_path / "locks", 2)
    assert claim_gpus(tmp_path / "locks", 1) == "cuda:3"


def test_the_gpu_check_needs_none_of_the_server_s_dependencies(tiny, tmp_path):
    (tmp_path / "sitecustomize.py").write_text(ENGINE_ONLY)
    (tmp_path / "llama-3.1-8b.json").write_bytes((tiny / "config.json").read_bytes())
    command = [sys.executable, "-m", "benchmarks.gpu_check", "--device=cpu", "--max-batch-size=2"]
    command += [f"--shapes={tmp_path}", f"--output={tmp_path}", "--tests=tokens_are_those", "--cases", "small", "dense"]
    path = os.pathsep.join([str(tmp_path), str(Path.cwd())])
    variables = os.environ | {"PYTEST_DISABLE_PLUGIN_AUTOLOAD": "1", "PYTHONPATH": path}
    done = subprocess.run(command, text=True, env=variables, capture_output=True, check=False)

    # The first case has no config here, and costs the others nothing.
    assert (done.returncode, done.stderr.splitlines()[-1]) == (1, "The case small failed")
    assert "tests-0.log: 1 passed" in done.stdout
    figures = [json.loads(line) for line in (tmp_path / "figures.jsonl").read_text().splitlines()]
    steps = "prefill", "decode", "decode with top-p", "decode beside a prompt", "decode by transformers"
    assert {figure["step"] for figure in figures if figure["tokens_per_s"] > 0} == set(steps)


def test_a_mac_runs_on_the_cpu_kernels_by_default(tiny, monkeypatch):
    monkeypatch.setattr(torch.accelerator, "current_accelerator", lambda check_available=False: torch.device("mps"))
    placement = load_engine(tiny, device=None).model.placement
    assert placement[1:3] == (torch.device("cpu"), "cpu")
