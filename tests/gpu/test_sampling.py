"""The fused sampling kernel against the plain sampler on a CPU."""

import math

import numpy as np
import pytest
import torch

from cli.bench.steps import bare_engine
from common.generation import GenerationRequest, SamplingParams
from tests.support import simulated_gpu
from tests.support.bare import build_model, run_all
from tests.support.devices import DEVICE, DTYPES
from worker.engine.sampling.kernel_check import load_sampling_kernel
from worker.engine.sampling.logits_processors import LogitBias, SamplingRow
from worker.engine.sampling.sampler import PendingSample, sample
from worker.kernels.cuda import sampling
from worker.models.interface import Placement

# The interpreter computes with numpy, which warns of the infinities that these tests are about.
pytestmark = pytest.mark.filterwarnings("ignore:overflow encountered")

VOCAB = 700
MIXED = [
    {"temperature": 0},
    {"temperature": 2.5},
    {"top_k": 5},
    {"top_k": 300, "temperature": 3},
    {"top_p": 0.9},
    {"min_p": 0.02},
    {"top_k": 40, "top_p": 0.8, "min_p": 0.1, "temperature": 2},
]


def rows_of(changes):
    return [
        SamplingRow(SamplingParams(**{"temperature": 1.0, "seed": seed} | change), [1, 2, 3])
        for seed, change in enumerate(changes)
    ]


def assert_as_plain(logits, rows):
    actual = sample(logits.to(DEVICE, copy=True), rows, sampling.sample)
    expected = sample(logits.clone(), rows)
    assert [token.id for token in actual] == [token.id for token in expected]
    assert [token.logprob for token in actual] == pytest.approx([token.logprob for token in expected], abs=1e-4)
    return actual


@pytest.mark.parametrize("dtype", DTYPES)
def test_a_mixed_batch_draws_the_plain_sampler_s_tokens(dtype):
    logits = (torch.randn(len(MIXED), VOCAB) * 2).to(dtype)
    tokens = assert_as_plain(logits, rows_of(MIXED))
    assert [token.id for token in tokens] != logits.argmax(dim=1).tolist()


@pytest.mark.parametrize("count", [63, 64])
def test_the_order_of_the_draw_changes_at_the_same_number_of_candidates(count):
    logits = torch.full((6, VOCAB), -math.inf)
    logits[:, :count] = torch.rand(6, count)
    assert_as_plain(logits, rows_of([{"top_k": count}, {"top_k": VOCAB}, {"min_p": 0.01}] * 2))


def test_ties_at_the_edge_of_the_nucleus_count_as_candidates():
    logits = torch.full((6, VOCAB), -9.0)
    logits[:, :10] = 0
    logits[:, 100:160] = 1  # with the ties, more than the plain sampler looks at first
    assert_as_plain(logits, rows_of([{"top_p": 0.945}] * 6))


def test_rows_of_several_tiles_whose_padding_is_not_read():
    vocab_size = 2 * sampling.TILE_SIZE + 77
    padded = (torch.randn(len(MIXED), vocab_size + 9) * 4).bfloat16().float()
    padded[:, vocab_size:] = 99
    rows = rows_of(MIXED)
    ids = [token.id for token in sample(padded.to(DEVICE)[:, :vocab_size], rows, sampling.sample)]
    assert ids == [token.id for token in sample(padded[:, :vocab_size], rows)]
    assert len({id_ // sampling.TILE_SIZE for id_ in ids}) > 1


@pytest.mark.parametrize("shift", [0, -9])
def test_ties_stay_together_and_the_first_best_token_is_greedy_s(shift):
    logits = torch.tensor([-1.0, 2.0, 0.0, 2.0, -0.0, -3.0, 0.0, 1.0])
    logits = logits + shift if shift else logits  # adding 0 would lose the sign of -0
    changes = [{"temperature": 0}, {"top_k": 1}, {"top_k": 4}, {"top_p": 0.1}, {"top_p": 0.87}]
    assert_as_plain(logits.repeat(len(changes), 1), rows_of(changes))


def test_extreme_settings():
    changes = [{"temperature": temperature} for temperature in (1e-300, 2e-5, 1e300)]
    changes += [{"top_p": 0.0}, {"top_p": 1 - 1e-7}, {"min_p": 1.0}, {"top_k": 10**30}, {"top_k": 600}]
    logits = torch.randn(len(changes), VOCAB).bfloat16().float()
    logits[:, ::2] = -math.inf  # which leaves fewer tokens than the last top-k
    assert_as_plain(logits, rows_of(changes))


@pytest.mark.parametrize("temperature", [0, 1])
def test_logits_that_are_not_finite_fail_their_row_and_feed_a_valid_token(temperature):
    logits = torch.tensor([[0, 1, math.nan], [0, math.inf, 1], [-math.inf] * 3, [0, 0, 50]], device=DEVICE)
    pending = PendingSample(logits, rows_of([{"temperature": temperature}] * 4), sampling.sample)
    assert [token and token.id for token in pending.result()] == [None, None, None, 2]
    assert set(pending.ids.tolist()) <= {0, 1, 2}


@pytest.mark.parametrize(
    "extra",
    [
        {"sampling": SamplingParams(1.0, **{name: value})}
        for name, value in [
            ("typical_p", 0.5),
            ("repetition_penalty", 2.0),
            ("frequency_penalty", 2.0),
            ("presence_penalty", 2.0),
            ("watermark", (0.5, 2.0)),
        ]
    ]
    + [
        {"sampling": SamplingParams(2.0, raw_logprobs=True)},
        {"num_alternatives": 2},
        {"allowed": np.arange(8) > 3},
        {"bias": LogitBias(np.array([4]), np.array([3], np.float32), 8)},
    ],
)
def test_a_row_that_needs_more_than_the_kernel_gets_it_and_changes_no_other(extra):
    logits = torch.randn(2, 8)
    usual, special = rows_of([{"min_p": 0.2}, {}])
    special = special._replace(**extra)
    beside, token = assert_as_plain(logits, [usual, special])
    assert len(token.alternatives) == special.num_alternatives
    assert [beside] == sample(logits[:1].to(DEVICE), [usual], sampling.sample)


def test_a_mixed_batch_takes_one_copy_each_way_one_launch_and_no_wait(simulated):
    logits = torch.randn(len(MIXED), VOCAB).bfloat16().float().to(simulated_gpu.DEVICE)
    simulated.events.clear()
    pending = PendingSample(logits, rows_of(MIXED), sampling.sample)
    assert simulated.events == ["to device", "launches", "to host"]
    assert None not in pending.result()


def test_the_engine_samples_with_the_kernel_on_the_cuda_kernels_only(small, monkeypatch):
    batch_sizes = []
    kernel = sampling.sample

    def noted_kernel(logits, settings):
        batch_sizes.append(len(logits))
        return kernel(logits, settings)

    monkeypatch.setattr(sampling, "sample", noted_kernel)
    request = GenerationRequest([5, 6], 1, SamplingParams(1.0, top_p=0.9))
    plain = run_all(bare_engine(build_model(small, kernels="reference")), {"a": request})
    assert batch_sizes == []
    engine = bare_engine(build_model(small))
    batch_sizes.clear()
    assert run_all(engine, {"a": request})["a"][0].id == plain["a"][0].id
    assert batch_sizes == [1]


def wrong_tokens(logits, settings):
    return logits.new_zeros(len(logits), 2, 1, dtype=torch.float32)


def no_compiler(logits, settings):
    raise RuntimeError("ptxas failed")


@pytest.mark.parametrize(("kernel", "reason"), [(wrong_tokens, "in place of"), (no_compiler, "ptxas failed")])
def test_a_kernel_that_fails_its_check_is_dropped_with_the_reason(monkeypatch, caplog, kernel, reason):
    monkeypatch.setattr(sampling, "sample", kernel)
    assert load_sampling_kernel(Placement("decoder", DEVICE, "cuda"), VOCAB) is None
    assert reason in caplog.text
