"""Models with recurrent states or sliding windows: nothing that the engine does to a sequence changes its sample."""

from itertools import count

import pytest
import torch

from common.generation import GenerationRequest, SamplingParams
from tests.support.bare import run_all
from tests.support.checkpoints import save_tiny
from tests.support.engines import load_engine
from tests.support.families import VARIANTS

IDS = torch.randint(2, 400, (300,), generator=torch.Generator().manual_seed(0)).tolist()
# With two likely tokens, drafts by prompt lookup are often right, and often wrong.
SAMPLING = SamplingParams(temperature=1.0, seed=3, logit_bias=((5, 52.0), (6, 50.0)))
REQUESTS = {str(length): GenerationRequest(IDS[:length], 70, SAMPLING) for length in (130, 1, 67, 90)}


@pytest.fixture(scope="module", params=["qwen3_5_moe_text", "nemotron_h", "lfm2", "gpt_oss", "mistral"])
def folder(request, tmp_path_factory):
    return save_tiny(tmp_path_factory.mktemp("model"), **VARIANTS[request.param])


@pytest.fixture(scope="module")
def alone(folder):
    engine = load_engine(folder, prefix_caching=False)
    return {id_: samples(run_all(engine, {id_: request})[id_]) for id_, request in REQUESTS.items()}


def samples(tokens):
    return [(token.id, token.logprob) for token in tokens]


def small_engine(folder, **settings):
    engine = load_engine(folder, **{"max_batch_size": 3, "max_batch_prefill_tokens": 23} | settings)
    assert not engine.scheduler.cache.can_rewind
    return engine


@pytest.mark.parametrize("speculate", [0, 4])
def test_under_load_and_preemption(folder, alone, speculate):
    engine = small_engine(folder, speculate=speculate)
    for id_, request in REQUESTS.items():
        engine.add(id_, request)
    outputs = {id_: [] for id_ in REQUESTS}
    for step in count(1):
        for id_, token in engine.step():
            outputs[id_].append(token)
        if not len(engine):
            break
        if step % 13 == 0:
            engine.scheduler.restart(engine.scheduler.running[-1])
    assert {id_: samples(tokens) for id_, tokens in outputs.items()} == alone
    assert (engine.num_accepted_drafts > 0) == (speculate > 0)


def test_when_steps_are_launched_before_the_last_tokens_are_read(folder, alone):
    engine = small_engine(folder)
    engine.model.runs_ahead = True
    assert {id_: samples(tokens) for id_, tokens in run_all(engine, REQUESTS).items()} == alone


def test_a_sequence_may_lose_its_pages_while_its_step_is_pending(folder, alone, monkeypatch):
    engine = small_engine(folder, max_batch_prefill_tokens=64)
    engine.model.runs_ahead = True
    steps = count(1)

    def sample_late():
        if next(steps) == 1:
            raise torch.OutOfMemoryError

    monkeypatch.setattr(engine, "_sample_late", sample_late)
    outputs = run_all(engine, {id_: REQUESTS[id_] for id_ in ("1", "130")})
    assert all(samples(tokens) == alone[id_] for id_, tokens in outputs.items())


def test_on_another_worker(folder, alone):
    engine = small_engine(folder)
    engine.add("130", REQUESTS["130"], generated=[id_ for id_, _ in alone["130"][:33]])
    assert samples(run_all(engine, {}, also=["130"])["130"]) == alone["130"][33:]


def test_after_a_step_has_run_out_of_memory(folder, alone, monkeypatch):
    engine = small_engine(folder)
    forward = engine.model.forward
    steps = iter(range(10**6))

    def fail_now_and_then(chunks):
        logits = forward(chunks)
        if next(steps) in (3, 40):
            raise torch.OutOfMemoryError
        return logits

    monkeypatch.setattr(engine.model, "forward", fail_now_and_then)
    assert {id_: samples(tokens) for id_, tokens in run_all(engine, REQUESTS).items()} == alone


def test_a_second_turn_takes_most_of_its_prompt_from_the_cache(folder, alone):
    engine = small_engine(folder)
    run_all(engine, {"first": REQUESTS["130"]})
    reply = [id_ for id_, _ in alone["130"]]
    for history, num_cached in (IDS[:130] + reply, 192), (IDS[:127], 112):  # the second has dropped the thinking
        request = {"next": GenerationRequest(history + IDS[200:220], 5, SAMPLING)}
        tokens = run_all(engine, request)["next"]
        assert tokens[-1].finish.cached_tokens == num_cached
        assert samples(tokens) == samples(run_all(load_engine(folder), request)["next"])
