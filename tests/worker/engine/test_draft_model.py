"""A draft model changes how many steps there are, and nothing else."""

import json

import pytest
import torch

from common.errors import StartupError
from common.generation import GenerationRequest, SamplingParams
from tests.support.bare import run_all
from tests.support.checkpoints import oracle, save_tiny
from tests.support.engines import load_engine
from tests.support.families import VARIANTS
from worker.engine import draft_policy
from worker.engine.draft_policy import DraftCosts, DraftRecord

IDS = torch.randint(2, 400, (1400,), generator=torch.Generator().manual_seed(0)).tolist()


def greedy(prompt, new_tokens):
    return GenerationRequest(prompt, new_tokens, ignore_eos=True)


def samples(outputs):
    return {id_: [(token.id, token.logprob) for token in tokens] for id_, tokens in outputs.items()}


def watch_passes(engine, monkeypatch):
    """Return a list that gets the chunks of each of the draft model's passes."""
    passes = []
    forward = engine.draft_model.model.forward
    monkeypatch.setattr(engine.draft_model.model, "forward", lambda chunks: passes.append(chunks) or forward(chunks))
    return passes


@pytest.fixture
def free_drafts(monkeypatch):
    """Have every draft made, however unlikely."""
    monkeypatch.setattr(DraftCosts, "of_one_draft", lambda *_, **__: -1)


@pytest.fixture(scope="module")
def unrelated(tmp_path_factory):
    return save_tiny(tmp_path_factory.mktemp("unrelated"), seed=1, num_hidden_layers=1)


@pytest.mark.parametrize("family", ["llama", "gemma2", "qwen3_5_text"])
@pytest.mark.usefixtures("free_drafts")
def test_drafts_are_the_draft_model_s_greedy_text_after_hits_and_misses(tmp_path, monkeypatch, family):
    folder = save_tiny(tmp_path, **VARIANTS[family])
    engine = load_engine(folder, draft_model_id=str(folder), speculate=3)
    proposals = []
    propose = engine.draft_model.propose

    def noted(states, room):
        drafts = propose(states, room)
        proposals.extend((list(state.sequence.tokens), list(drafts[state])) for state in drafts if drafts[state])
        return drafts

    monkeypatch.setattr(engine.draft_model, "propose", noted)
    sampled = SamplingParams(temperature=0.3, seed=1)
    requests = {str(n): GenerationRequest(IDS[:n], 40, sampled, ignore_eos=True) for n in (9, 90)}
    assert samples(run_all(engine, requests)) == samples(run_all(load_engine(folder), requests))
    assert 5 < engine.num_accepted_drafts < sum(len(drafts) for _, drafts in proposals) - 5
    model = oracle(folder)
    for tokens, drafts in proposals[::2]:
        logits = model(torch.tensor([tokens + drafts[:-1]])).logits[0]
        assert logits[-len(drafts) :].argmax(dim=1).tolist() == drafts
    assert engine.draft_model.scheduler.cache.usage == 0


@pytest.mark.parametrize("runs_ahead", [False, True])
@pytest.mark.usefixtures("free_drafts")
def test_the_output_is_the_same_under_load_cached_preempted_and_moved(tiny, runs_ahead):
    requests = {
        str(n): GenerationRequest(IDS[: 20 + 9 * n], 20 + 5 * n, SamplingParams(n % 2 * 0.5, seed=n), ignore_eos=True)
        for n in range(9)
    }
    expected = samples(run_all(load_engine(tiny), requests))
    engine = load_engine(tiny, draft_model_id=str(tiny), draft_quantize="int8", max_batch_total_tokens=224)
    engine.model.runs_ahead = runs_ahead
    assert samples(run_all(engine, requests)) == expected
    assert engine.scheduler.num_preemptions
    assert engine.num_accepted_drafts > 100

    engine.add("8", requests["8"], generated=[id_ for id_, _ in expected["8"][:25]])
    outputs = run_all(engine, {}, also=["8"])
    assert samples(outputs)["8"] == expected["8"][25:]
    assert outputs["8"][-1].finish.accepted_drafts > 15


def test_it_drafts_while_it_hits_and_backs_off_when_it_misses(tiny, unrelated, monkeypatch):
    request = {"a": GenerationRequest(IDS[:30], 300, ignore_eos=True, no_repeat_ngram_size=2)}
    monkeypatch.setattr(draft_policy, "NUM_TIMES", 10**6)  # so that the costs do not depend on the machine's load
    expected = samples(run_all(load_engine(tiny), request))

    hitting = load_engine(tiny, draft_model_id=str(tiny))
    assert samples(run_all(hitting, request)) == expected
    assert hitting.num_accepted_drafts > 150

    missing = load_engine(tiny, draft_model_id=str(unrelated))
    passes = watch_passes(missing, monkeypatch)
    assert samples(run_all(missing, request)) == expected
    assert 30 < len(passes) < 75


def test_a_full_batch_runs_no_draft_model(tiny, monkeypatch):
    engine = load_engine(tiny, draft_model_id=str(tiny))
    passes = watch_passes(engine, monkeypatch)
    run_all(engine, {str(n): greedy(IDS[n : n + 5], 30) for n in range(7)})
    assert not passes


@pytest.mark.usefixtures("free_drafts")
def test_it_reads_only_the_ends_of_a_long_text_and_only_for_a_long_output(tiny, tmp_path, monkeypatch):
    short_sighted = save_tiny(tmp_path, max_position_embeddings=128)
    engine = load_engine(tiny, draft_model_id=str(short_sighted))
    passes = watch_passes(engine, monkeypatch)
    run_all(engine, {"a": greedy(IDS[:1000], 6)})
    assert not passes

    request = {"a": GenerationRequest(IDS[:1000], 150, SamplingParams(temperature=2.0, seed=1), ignore_eos=True)}
    assert samples(run_all(engine, request)) == samples(run_all(load_engine(tiny), request))
    assert passes[0][0].tokens[:-1] == IDS[:4] + IDS[964:1000]
    assert 120 < max(chunk.end for (chunk,) in passes) <= 128


@pytest.mark.usefixtures("free_drafts")
@pytest.mark.parametrize("draft_is_larger", [False, True])
def test_vocabularies_may_be_padded_differently(tiny, tmp_path, draft_is_larger):
    padded = save_tiny(tmp_path, vocab_size=800)
    served, draft = (tiny, padded) if draft_is_larger else (padded, tiny)
    request = {"a": greedy(IDS[:20], 40)}
    assert samples(run_all(load_engine(served, draft_model_id=str(draft)), request)) == samples(
        run_all(load_engine(served), request)
    )


@pytest.mark.usefixtures("free_drafts")
def test_a_draft_model_that_runs_out_of_memory_fails_nothing(tiny, monkeypatch):
    engine = load_engine(tiny, draft_model_id=str(tiny))
    forward = engine.draft_model.model.forward
    passes = iter(range(10**6))

    def fail_now_and_then(chunks):
        if next(passes) in (0, 6):
            raise torch.OutOfMemoryError
        return forward(chunks)

    monkeypatch.setattr(engine.draft_model.model, "forward", fail_now_and_then)
    request = {"a": greedy(IDS[:20], 40)}
    assert samples(run_all(engine, request)) == samples(run_all(load_engine(tiny), request))
    assert engine.num_accepted_drafts > 20


def test_a_doubtful_draft_is_the_last():
    record = DraftRecord()
    assert record.wants_another_draft([0.05, 0.1], cost=0.3)
    assert not record.wants_another_draft([0.05, 0.8], cost=0.3)
    for _ in range(30):  # as with a model's own copy, which is right even when it is unsure
        record.learn([0.8], num_hits=1)
    assert record.wants_another_draft([0.05, 0.8], cost=0.3)


def test_what_cannot_draft_is_refused(tiny, tmp_path):
    other = save_tiny(tmp_path / "other")
    tokenizer = json.loads((other / "tokenizer.json").read_text())
    vocabulary = tokenizer["model"]["vocab"]
    vocabulary["a"], vocabulary["b"] = vocabulary["b"], vocabulary["a"]
    (other / "tokenizer.json").write_text(json.dumps(tokenizer))
    olmo = save_tiny(tmp_path / "olmo", "olmo")
    for served, draft, message in (
        (tiny, other, r"--draft-model-id .* tokenizer is not the served model's \(token \d+ is 'b', and not 'a'\)"),
        (tiny, tmp_path / "missing", "give --draft-model-id one of those"),
        (tiny, olmo, "--draft-model-id .*olmo needs our decoder"),
        (olmo, tiny, "--draft-model-id needs our decoder"),
    ):
        with pytest.raises(StartupError, match=message):
            load_engine(served, draft_model_id=str(draft))
    with pytest.raises(ValueError, match="--draft-quantize needs --draft-model-id"):
        load_engine(tiny, draft_quantize="int4")
    with pytest.raises(ValueError, match="two sources of drafts"):
        load_engine(tiny, draft_model_id="a", draft_heads="b")
