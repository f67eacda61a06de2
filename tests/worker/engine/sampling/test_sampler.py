import math
import random
from dataclasses import replace

import pytest
import torch
from transformers import (
    MinPLogitsWarper,
    RepetitionPenaltyLogitsProcessor,
    SequenceBiasLogitsProcessor,
    TemperatureLogitsWarper,
    TopKLogitsWarper,
    TopPLogitsWarper,
    TypicalLogitsWarper,
    WatermarkLogitsProcessor,
)

from common.generation import GenerationRequest, SamplingParams
from worker.engine.sampling.logits_processors import SamplingRow
from worker.engine.sampling.sampler import sample
from worker.engine.sampling.token_rules import TokenRules

VOCAB = 3000
WATERMARK = WatermarkLogitsProcessor(VOCAB, "cpu", greenlist_ratio=0.5, bias=2.0)


def random_row(chance, num_alternatives=0):
    sampling = SamplingParams(
        temperature=chance.choice([0, 0.3, 1, 2.5]),
        top_k=chance.choice([0, 0, 1, 40, 64, 500, 2000, 10**6]),
        top_p=chance.choice([1, 1, 0.1, 0.9, 0.99]),
        min_p=chance.choice([0, 0, 0.001, 0.2]),
        repetition_penalty=chance.choice([1, 1, 0.7, 1.5]),
        seed=chance.getrandbits(64),
        typical_p=chance.choice([1, 1, 1, 0.3, 0.9]),
        logit_bias=chance.choice([(), ((5, 9.0), (77, -100.0))]),
        watermark=chance.choice([None] * 9 + [(0.5, 2.0)]),
    )
    history = [chance.randrange(VOCAB) for _ in range(chance.randint(1, 600))]
    bias = TokenRules(GenerationRequest(history, 1, sampling), (), VOCAB).bias
    return SamplingRow(sampling, history, num_alternatives, bias=bias)


def expected_logprobs(logits, row):
    sampling = row.sampling
    steps = [WATERMARK] if sampling.watermark else []
    steps += [RepetitionPenaltyLogitsProcessor(float(sampling.repetition_penalty))]
    steps += (
        [SequenceBiasLogitsProcessor([[[id_], bias] for id_, bias in sampling.logit_bias])]
        if sampling.logit_bias
        else []
    )
    if sampling.temperature:
        steps += [TemperatureLogitsWarper(float(sampling.temperature)), TopKLogitsWarper(sampling.top_k or VOCAB)]
        steps += [TopPLogitsWarper(sampling.top_p)] if sampling.top_p < 1 else []
        steps += [MinPLogitsWarper(sampling.min_p)]
        steps += [TypicalLogitsWarper(sampling.typical_p)] if sampling.typical_p < 1 else []
    scores = logits[None].double()
    for step in steps:
        scores = step(torch.tensor([row.history]), scores)
    return scores[0].log_softmax(0)


def test_the_distribution_is_that_of_transformers_processors():
    chance = random.Random(0)
    logits = torch.randn(200, VOCAB, generator=torch.manual_seed(0)) * 3
    rows = [random_row(chance, num_alternatives=20) for _ in logits]
    for own, row, choice in zip(logits, rows, sample(logits.clone(), rows), strict=True):
        expected = expected_logprobs(own, row)
        assert choice.logprob == pytest.approx(expected[choice.id].item(), abs=1e-4)
        best = [(id_, pytest.approx(expected[id_].item(), abs=1e-4)) for id_ in expected.topk(20).indices.tolist()]
        assert choice.alternatives == [pair for pair in best if expected[pair[0]] > -math.inf]
        assert row.sampling.temperature or choice.id == expected.argmax()


def test_raw_logprobs_change_no_choice():
    chance = random.Random(2)
    logits = torch.randn(100, VOCAB, generator=torch.manual_seed(2)) * 3
    rows = [random_row(chance, chance.choice([0, 3, 20])) for _ in logits]
    mixed = [row._replace(sampling=replace(row.sampling, raw_logprobs=chance.random() < 0.5)) for row in rows]
    outcomes = zip(mixed, logits.log_softmax(1), sample(logits.clone(), mixed), sample(logits, rows), strict=True)
    for row, raw, choice, usual in outcomes:
        if row.sampling.raw_logprobs:
            best = raw.topk(row.num_alternatives).indices.tolist()
            assert choice == (usual.id, raw[usual.id].item(), [(id_, raw[id_].item()) for id_ in best])
        else:
            assert choice == usual


def test_a_row_gets_the_same_in_any_batch():
    chance = random.Random(1)
    logits = (torch.randn(150, VOCAB + 1, generator=torch.manual_seed(1)) * 3).bfloat16().float()  # with ties
    rows = [random_row(chance) for _ in logits]
    alone = [sample(own[None].clone(), [row])[0] for own, row in zip(logits, rows, strict=True)]
    assert sample(logits.clone(), rows) == alone


@pytest.mark.parametrize("filters", [{"top_k": 10}, {"top_p": 1 - 1e-6}, {"min_p": 1e-6}])
def test_few_candidates_are_drawn_likeliest_first_as_stored_jobs_expect(filters):
    values = torch.randn(10, generator=torch.manual_seed(3))

    def drawn_values(values, **settings):
        logits = torch.full((50, VOCAB), -math.inf)
        logits[:, ::300] = values
        rows = [SamplingRow(SamplingParams(1.0, seed=seed, **settings), [1]) for seed in range(50)]
        return [values[choice.id // 300] for choice in sample(logits, rows)]

    assert drawn_values(values, **filters) == drawn_values(values.sort(descending=True).values)


@pytest.mark.parametrize("filters", [{}, {"top_k": 4}, {"top_p": 0.8}])
@pytest.mark.parametrize("vary", ["seed", "position"])
def test_frequencies_follow_the_distribution(filters, vary):
    logits = torch.tensor([0.5, 2.0, -1.0, 1.5, 0.0, 1.0])
    count = 6000
    rows = [
        SamplingRow(
            SamplingParams(0.9, seed=draw if vary == "seed" else 7, **filters), range(draw if vary == "position" else 1)
        )
        for draw in range(1, count + 1)
    ]
    ids = torch.tensor([choice.id for choice in sample(logits.repeat(count, 1), rows)])
    expected = expected_logprobs(logits, rows[0]).exp() * count
    observed = ids.bincount(minlength=6)
    assert observed[expected == 0].sum() == 0
    assert ((observed - expected) ** 2 / expected)[expected > 0].sum() < 21  # chi-squared, p = 0.001


@pytest.mark.parametrize(
    "settings",
    [{"temperature": 1e-300}, {"temperature": 2e-5}, {"top_p": 0.0}, {"top_p": 1e-300}, {"min_p": 1.0}, {"top_k": 1}],
)
def test_extreme_settings_are_greedy(settings):
    logits = torch.randn(1, VOCAB, generator=torch.manual_seed(2)) * 1e4
    (choice,) = sample(logits.clone(), [SamplingRow(SamplingParams(**{"temperature": 1.0} | settings), [1])])
    assert choice.id == logits.argmax()
    assert math.isfinite(choice.logprob)


@pytest.mark.parametrize("temperature", [0, 1e-4, 1, 1e300])
@pytest.mark.parametrize("penalty", [1e-300, 1e300])
@pytest.mark.parametrize("top_p", [0.5, 1])
def test_huge_settings_still_give_a_token(temperature, penalty, top_p):
    row = SamplingRow(SamplingParams(temperature, top_p=top_p, repetition_penalty=penalty), [0, 1, 2])
    (choice,) = sample(torch.tensor([[5.0, -5.0, 0.0, 1.0]]), [row])
    assert 0 <= choice.id < 4
    assert math.isfinite(choice.logprob)


@pytest.mark.parametrize("poison", [math.nan, math.inf])
def test_logits_that_are_not_finite_fail_their_row_only(poison):
    logits = torch.tensor([[0.0, 9.0], [poison, 0.0], [9.0, 0.0]])
    first, second, third = sample(
        logits,
        [
            SamplingRow(SamplingParams(), [0]),
            SamplingRow(SamplingParams(1.0), [0]),
            SamplingRow(SamplingParams(1.0), [0]),
        ],
    )
    assert (first.id, second, third.id) == (1, None, 0)


def test_frequency_and_presence_penalties_count_the_output_only():
    row = SamplingRow(
        SamplingParams(frequency_penalty=0.5, presence_penalty=0.25), [0, 0, 1, 1, 1, 2], 4, prompt_length=2
    )
    (choice,) = sample(torch.zeros(1, 4), [row])
    expected = torch.tensor([0, -1.75, -0.75, 0]).log_softmax(0).tolist()
    assert [dict(choice.alternatives)[id_] for id_ in range(4)] == pytest.approx(expected)


def test_tied_alternatives_do_not_depend_on_what_others_ask_for():
    logits = torch.randint(3, (8, VOCAB), generator=torch.Generator().manual_seed(0)).float()
    rows = [SamplingRow(SamplingParams(), [1], count) for count in (1, 2, 3, 5, 8, 13, 20, 70)]
    assert sample(logits, rows) == [sample(own[None], [row])[0] for own, row in zip(logits, rows, strict=True)]
