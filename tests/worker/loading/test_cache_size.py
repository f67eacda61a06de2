"""The profiling run that sizes a GPU's KV cache, as far as a CPU can show it."""

from dataclasses import replace

import pytest

from common.errors import StartupError
from tests.support.bare import options_of
from tests.support.engines import load_engine
from tests.support.steps import before_each_step, count_tokens, limit_steps
from worker.loading import cache_size
from worker.loading.cache_size import capacity_without_cache, divide_memory
from worker.models.cache import CacheCost


@pytest.mark.parametrize(
    ("max_tokens", "advice"),
    [(300, "use --max-batch-prefill-tokens 128$"), (100, "tokens 64 --max-batch-size 32$"), (10, "--num-shard")],
)
def test_a_profiling_run_that_does_not_fit_names_a_value_that_would(tiny, monkeypatch, max_tokens, advice):
    monkeypatch.setattr(cache_size, "needs_profiling", lambda _: True)
    limit_steps(monkeypatch, lambda chunks: count_tokens(chunks) <= max_tokens)
    with pytest.raises(StartupError, match=advice):
        load_engine(tiny, max_batch_prefill_tokens=1024)


def test_the_cache_gets_its_share_of_what_the_largest_step_leaves(tiny, monkeypatch):
    sizes = []
    monkeypatch.setattr(cache_size, "needs_profiling", lambda _: True)
    monkeypatch.setattr(cache_size, "free_bytes", lambda _: 1_000_000 - 1000 * max(sizes))
    before_each_step(monkeypatch, lambda chunks: sizes.append(count_tokens(chunks)))
    model = load_engine(tiny, kernels="reference", max_batch_total_tokens=None, cache_memory_fraction=0.5).model
    page_bytes = 2 * 16 * 2 * 2 * 10 * 4
    assert max(sizes) == 128 + 192
    assert model.capacity.num_pages == 680_000 // page_bytes // 2


def divided(num_bytes, cost, window=0, max_length=100_000, **options):
    options = options_of(**{"max_batch_size": 10, "max_batch_total_tokens": None} | options)
    capacity = replace(capacity_without_cache(options, 16, max_length), window=window)
    capacity = divide_memory(capacity, num_bytes, cost, options)
    window_pages = capacity.num_window_pages or capacity.num_pages
    used = capacity.num_pages * cost.page + window_pages * cost.window_page + capacity.num_states * cost.state
    assert used <= num_bytes * options.cache_memory_fraction
    return capacity


def test_windows_leave_their_memory_to_the_other_layers():
    cost = CacheCost(page=100, window_page=500, state=0)
    assert divided(2_400_000, cost, window=128, max_length=128).num_window_pages == 0
    assert divided(2_400_000, cost, window=100_000).num_pages == 2000
    assert divided(2_400_000, cost, window=128).num_pages == 12_000 - 5 * (2 * 10 * 10 + 10)
    # With too little for a full batch's windows, they get two thirds.
    assert divided(2_400_000, cost, window=4096).num_window_pages == 1600
    assert divided(240_000, cost, window=4096).num_window_pages == 0


def test_a_model_with_only_windows_has_its_whole_context():
    capacity = divided(600_000, CacheCost(page=0, window_page=1000, state=0), window=4096)
    assert (capacity.max_length, capacity.num_window_pages) == (100_000, 300)


def test_recurrent_states_take_at_most_half_and_may_limit_the_batch():
    cost = CacheCost(page=100, window_page=0, state=10_000)
    assert divided(4_000_000, cost).num_states == 38
    tight = divided(360_000, cost)
    assert (tight.num_states, tight.max_sequences, tight.num_pages) == (9, 4, 900)
    with pytest.raises(StartupError, match="no memory for a recurrent state"):
        divided(70_000, cost)
