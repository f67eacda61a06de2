"""What a GPU needs of the engine, as far as a CPU can show it."""

import random
from dataclasses import replace

import numpy as np
import pytest
import torch

from common.generation import GenerationRequest, SamplingParams
from tests.support.bare import run_all
from tests.support.engines import load_engine
from tests.support.steps import before_each_step, count_tokens, limit_steps
from worker.engine import engine as engine_module
from worker.engine.output import Output
from worker.engine.sampling import sampler
from worker.engine.sampling.logits_processors import LogitBias, SamplingRow

TIGHT = {"max_batch_total_tokens": 160, "max_batch_size": 4}


def traffic():
    rng = random.Random(0)
    bias = tuple((id_, 8.0) for id_ in (1, 5, 6, 7))
    return {
        str(seed): GenerationRequest(
            [rng.randrange(2, 8) for _ in range(rng.randint(1, 60))],
            rng.randint(1, 40),
            SamplingParams(1.0, seed=seed, logit_bias=bias),
            stop=rng.choice([(), ("$$",)]),
            ignore_eos=seed % 2,
            score_prompt=seed % 5 == 0,
        )
        for seed in range(30)
    }


def comparable(outputs):
    return {id_: [(*token[:4], token.prompt) for token in tokens] for id_, tokens in outputs.items()}


@pytest.mark.parametrize("settings", [{}, TIGHT, TIGHT | {"speculate": 3}])
def test_running_ahead_changes_no_output(tiny, settings):
    engine = load_engine(tiny, **settings)
    engine.model.runs_ahead = True
    assert comparable(run_all(engine, traffic())) == comparable(run_all(load_engine(tiny), traffic()))
    assert engine.scheduler.allocator.num_free == engine.scheduler.allocator.num_pages


def test_the_next_step_is_launched_before_the_tokens_become_text(tiny, monkeypatch):
    engine = load_engine(tiny)
    events = []
    push = Output.push
    engine.model.runs_ahead = True

    def noted_push(*arguments):
        events.append("text")
        return push(*arguments)

    before_each_step(monkeypatch, lambda _: events.append("launch"))
    monkeypatch.setattr(Output, "push", noted_push)
    run_all(engine, {"a": GenerationRequest([5], 3, ignore_eos=True)})
    assert events == ["launch", "launch", "text", "launch", "text", "text"]


def test_a_sequence_may_leave_and_come_back_while_a_step_is_pending(tiny):
    engine = load_engine(tiny)
    request = GenerationRequest([5, 6], 6, ignore_eos=True)
    expected = run_all(engine, {"a": request})
    engine.model.runs_ahead = True
    for id_ in "a", "other":
        engine.add(id_, replace(request, prompt=[9] * 20))
    engine.step()
    engine.remove("a")
    assert run_all(engine, {"a": request}, also=["other"])["a"] == expected["a"]


def test_a_step_that_everyone_has_left_is_forgotten(tiny):
    engine = load_engine(tiny)
    engine.model.runs_ahead = True
    for id_ in "ab":
        engine.add(id_, GenerationRequest([5], 9, ignore_eos=True))
        assert [owner for owner, _ in engine.step()] == [id_]
        engine.remove(id_)


@pytest.mark.parametrize(("runs_ahead", "speculate"), [(False, 2), (True, 2), (True, 0)])
def test_a_step_that_runs_out_of_memory_is_tried_smaller(tiny, monkeypatch, runs_ahead, speculate):
    expected = comparable(run_all(load_engine(tiny), traffic()))
    engine = load_engine(tiny, speculate=speculate)
    engine.model.runs_ahead = runs_ahead

    def sample(logits, rows, kernel):
        if len(rows) > 5:
            raise torch.OutOfMemoryError
        return sampler.PendingSample(logits, rows, kernel)

    def fits(chunks):
        has_huge_request = any(402 in chunk.tokens for chunk in chunks)
        return count_tokens(chunks) < 20 and not has_huge_request

    monkeypatch.setattr(engine_module, "PendingSample", sample)
    limit_steps(monkeypatch, fits)
    outputs = run_all(engine, {"huge": GenerationRequest([5, 402], 5)} | traffic())
    assert "too little memory" in outputs.pop("huge")[0].message
    assert comparable(outputs) == expected


def test_sampling_reads_nothing_back_from_a_device():
    """Any read of a meta tensor raises."""
    changes = {}, {"temperature": 0}, {"top_k": 5}, {"top_k": 500}, {"top_p": 0.9}, {"typical_p": 0.5}, {"min_p": 0.1}
    changes += {"frequency_penalty": 1, "repetition_penalty": 2}, {"watermark": (0.5, 2)}
    rows = [
        SamplingRow(SamplingParams(**{"temperature": 1} | change), [1, 2], 3, 1, np.ones(2000, bool))
        for change in changes
    ]
    for count in 1, 2000:
        rows.append(rows[0]._replace(bias=LogitBias(np.arange(count), np.ones(count, np.float32), 2000)))
    assert sampler.choose(torch.empty(len(rows), 2000, device="meta"), rows).shape == (len(rows), 2, 4)
