"""The `cpu` kernels' sampler against the plain one."""

import math

import pytest
import torch

from common.generation import SamplingParams
from worker.engine.sampling.logits_processors import SamplingRow
from worker.engine.sampling.sampler import sample
from worker.kernels.cpu import sampling

SETTINGS = [
    {"temperature": 0},
    {},
    {"temperature": 2e-5},
    {"temperature": 1e300},
    {"top_k": 1},
    {"top_k": 5},
    {"top_k": 63},
    {"top_k": 64},
    {"top_k": 10**30},
    {"top_p": 0.0},
    {"top_p": 0.6},
    {"top_p": 0.99, "temperature": 3},
    {"min_p": 0.02},
    {"min_p": 1.0},
    {"top_k": 40, "top_p": 0.8, "min_p": 0.1, "temperature": 2},
]


def rows_of(changes):
    return [
        SamplingRow(SamplingParams(**{"temperature": 1.0, "seed": seed} | change), [1, 2, 3])
        for seed, change in enumerate(changes)
    ]


@pytest.mark.parametrize("vocab_size", [1, 7, 64, 701, 9001])
@pytest.mark.parametrize("kind", ["plain", "tied", "masked"])
def test_it_draws_the_plain_sampler_s_tokens(vocab_size, kind):
    rows = rows_of(SETTINGS * 4)
    padded = torch.randn(len(rows), vocab_size + 9) * 3
    padded[:, vocab_size:] = 99
    logits = padded[:, :vocab_size]
    if kind == "tied":
        logits.round_()
    if kind == "masked":
        logits[:, 1:][torch.rand(len(rows), vocab_size - 1) < 0.95] = -math.inf
    actual = sample(logits, rows, sampling.sample)
    expected = sample(logits.clone(), rows)
    assert [token.id for token in actual] == [token.id for token in expected]
    assert [token.logprob for token in actual] == pytest.approx([token.logprob for token in expected], abs=1e-4)
    assert actual == [sample(logits[index : index + 1], [row], sampling.sample)[0] for index, row in enumerate(rows)]


@pytest.mark.parametrize("change", [{"temperature": 0}, {}, {"top_k": 2}])
def test_logits_that_are_not_finite_fail_only_their_row(change):
    logits = torch.tensor([[0, 1, math.nan], [0, math.inf, 1], [-math.inf] * 3, [0, -math.inf, 50]])
    tokens = sample(logits, rows_of([change] * 4), sampling.sample)
    assert [token and token.id for token in tokens] == [None, None, None, 2]


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
def test_it_takes_the_16_bit_logits_of_the_transformers_back_end(dtype):
    rows = rows_of(SETTINGS)
    logits = (torch.randn(len(rows), 701) * 3).to(dtype)
    assert sample(logits, rows, sampling.sample) == sample(logits.float(), rows, sampling.sample)
