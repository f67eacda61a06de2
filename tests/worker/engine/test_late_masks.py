"""A grammar whose masks are slow or stuck delays or fails only its own sequences, and changes nobody's text."""

import threading
from collections import defaultdict
from dataclasses import replace

import pytest
import torch
from llguidance import LLMatcher

from common.generation import GenerationRequest, SamplingParams
from tests.support.bare import run_all
from tests.support.engines import load_all
from tests.support.steps import before_each_step
from worker.engine import engine as engine_module
from worker.engine.sampling.sampler import PendingSample

GRAMMAR = LLMatcher.grammar_from_regex("(xyzzy[qj]){6}")
REQUEST = GenerationRequest([5, 6], 60, SamplingParams(3.0, seed=1), grammar=GRAMMAR)
PLAIN = GenerationRequest([7], 20, SamplingParams(1.0), ignore_eos=True)


class Gated:
    """A real constraint that makes a mask only when the test lets it."""

    def __init__(self, constraint, compilation=None):
        self.compilation = compilation or self
        self.allowed = constraint.allowed
        self.permits = threading.Semaphore(0)
        self.has_begun = threading.Event()
        self._constraint = constraint

    def push(self, token_id):
        self.has_begun.set()
        self.permits.acquire()
        self._constraint.push(token_id)

    def open(self):
        self.permits.release(1000)


class Bench:
    def __init__(self, tiny, **settings):
        loaded = load_all(tiny, **settings)
        self.engine = loaded.engine
        self.gates = []
        self.ids = defaultdict(list)
        self._grammars = loaded.grammars
        self.add("alone")
        self.expected = [token.id for token in run_all(self.engine, {}, also=["alone"])["alone"]]

    def add(self, id_):
        self.engine.add(id_, REQUEST, constraint=self._grammars.compile(GRAMMAR, []))

    def add_gated(self, id_, compilation=None):
        self.gates.append(Gated(self._grammars.compile(GRAMMAR, []), compilation))
        self.engine.add(id_, REQUEST, constraint=self.gates[-1])
        return self.gates[-1]

    def step(self, count=1):
        for _ in range(count):
            for id_, outcome in self.engine.step():
                self.ids[id_].append(getattr(outcome, "id", outcome))

    def run_until(self, num_left):
        while len(self.engine) > num_left:
            self.step()


@pytest.fixture
def make_bench(tiny):
    benches = []

    def make(**settings):
        benches.append(Bench(tiny, **settings))
        return benches[-1]

    yield make
    for bench in benches:
        for gate in bench.gates:
            gate.open()


@pytest.mark.parametrize("runs_ahead", [False, True])
def test_many_stuck_grammars_hold_up_nobody_and_then_go_on(make_bench, runs_ahead):
    bench = make_bench()
    bench.engine.model.runs_ahead = runs_ahead
    stuck = [f"stuck {index}" for index in range(12)]
    for id_ in stuck:
        bench.add_gated(id_)
    bench.add("quick")
    bench.engine.add("plain", PLAIN)
    bench.run_until(len(stuck))
    assert bench.ids["quick"] == bench.expected
    assert len(bench.ids["plain"]) == PLAIN.max_new_tokens
    assert all(bench.ids[id_] == bench.expected[:1] for id_ in stuck)

    for gate in bench.gates:
        gate.open()
    bench.run_until(0)
    assert all(bench.ids[id_] == bench.expected for id_ in stuck)


@pytest.mark.parametrize("speculate", [0, 4])
def test_masks_that_are_late_again_and_again_change_no_text(make_bench, speculate):
    bench = make_bench(speculate=speculate)
    gate = bench.add_gated("a")
    while len(bench.engine):
        bench.step(3)
        gate.permits.release(3)
    assert bench.ids["a"] == bench.expected


def test_steps_that_only_wait_compute_nothing_and_count_as_progress(make_bench, monkeypatch):
    bench = make_bench()
    bench.add_gated("a")
    bench.step(2)
    forward_passes = []
    before_each_step(monkeypatch, forward_passes.append)
    progress = bench.engine.progress()
    assert bench.engine.step() == []
    assert bench.engine.last_step is None
    assert forward_passes == []
    assert bench.engine.progress() != progress


@pytest.mark.parametrize("comes_while_preempted", [False, True])
def test_a_sequence_may_be_preempted_while_its_mask_is_late(make_bench, comes_while_preempted):
    bench = make_bench()
    gate = bench.add_gated("a")
    bench.step(2)
    scheduler = bench.engine.scheduler
    scheduler.restart(scheduler.running[0])
    if comes_while_preempted:
        scheduler.step_limit = 1  # so that it is computed again in several steps
    else:
        bench.step(2)
    gate.open()
    bench.run_until(0)
    assert bench.ids["a"] == bench.expected


def test_a_sequence_may_leave_and_come_back_while_its_mask_is_under_way(make_bench):
    bench = make_bench()
    gate = bench.add_gated("a")
    sibling = bench.add_gated("sibling", gate.compilation)
    bench.step(2)
    gate.has_begun.wait()
    bench.engine.remove("a")
    bench.engine.remove("sibling")
    allocator = bench.engine.scheduler.allocator
    assert allocator.num_free == allocator.num_pages

    bench.ids.clear()
    bench.add_gated("a", gate.compilation).open()
    gate.open()
    bench.run_until(0)
    assert bench.ids == {"a": bench.expected}
    assert not sibling.has_begun.is_set()


def test_running_out_of_memory_at_a_late_token_loses_nothing(make_bench, monkeypatch):
    bench = make_bench()
    gate = bench.add_gated("a")
    bench.step(2)

    def fail_once(*_):
        monkeypatch.setattr(engine_module, "PendingSample", PendingSample)
        raise torch.OutOfMemoryError

    monkeypatch.setattr(engine_module, "PendingSample", fail_once)
    gate.open()
    bench.run_until(0)
    assert bench.ids["a"] == bench.expected


def test_an_exception_on_a_mask_thread_fails_its_own_sequence(make_bench):
    bench = make_bench()
    bench.add_gated("broken").push = lambda _: 1 / 0
    bench.add("sound")
    bench.engine.add("plain", replace(PLAIN, max_new_tokens=3))
    bench.run_until(0)
    assert "division by zero" in bench.ids["broken"][-1].message
    assert bench.ids["sound"] == bench.expected
