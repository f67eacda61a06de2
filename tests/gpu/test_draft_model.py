"""A draft model on a CUDA device."""

import pytest
import torch

from cli.bench.steps import bare_engine
from common.generation import GenerationRequest
from tests.support.bare import build_model, run_all
from tests.support.checkpoints import save_tiny
from tests.support.devices import ON_GPU
from tests.support.simulated_gpu import DEVICE
from worker.engine.engine import Engine

LIMITS = {"device": DEVICE, "max_batch_size": 1, "max_batch_prefill_tokens": 8, "cuda_graphs": [1], "speculate": 2}


def test_its_drafts_are_accepted_and_change_no_token(request, tmp_path, monkeypatch):
    gpu = None if ON_GPU else request.getfixturevalue("simulated")
    monkeypatch.setattr("worker.engine.draft_policy.DraftCosts.of_one_draft", lambda *_, **__: -1)
    folder = save_tiny(tmp_path, num_hidden_layers=1)
    if gpu:
        gpu.computes = False  # what warming up computes is of no use
    served, draft = (build_model(folder, **LIMITS) for _ in range(2))
    if gpu:
        gpu.computes = True

    on_cpu = bare_engine(build_model(folder, device=torch.device("cpu"), kernels="reference"))
    engine = Engine(served, on_cpu.vocabulary, draft_model=draft)
    requests = {"a": GenerationRequest([5, 6, 7], 7)}
    actual, expected = run_all(engine, requests)["a"], run_all(on_cpu, requests)["a"]
    assert [token.id for token in actual] == [token.id for token in expected]
    assert [token.logprob for token in actual] == pytest.approx([token.logprob for token in expected], abs=1e-3)
    assert engine.num_accepted_drafts == 4
