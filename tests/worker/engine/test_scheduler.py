"""Scheduler and page allocator under random traffic, with a stand-in for the KV cache that notices any wrong read."""

import random
from collections import Counter

import pytest

from worker.engine.cache.page_allocator import OutOfPages, PageAllocator
from worker.engine.scheduler import Scheduler, Work
from worker.engine.sequence import Priority, SequenceState
from worker.models.interface import Capacity

PAGE = 4


class Simulation:
    """A slot holds the whole prefix that it was computed from, as keys and values in effect do."""

    def __init__(self, num_pages=64, max_sequences=8, max_prefill_tokens=16, **more):
        self.capacity = Capacity(
            num_pages, PAGE, num_pages * PAGE, max_sequences, max_prefill_tokens, max_background_tokens=2, **more
        )
        self.scheduler = Scheduler(self.capacity)
        self.slots = {}
        self.window_slots = {}
        self.states = {}
        self.lengths = {}
        self.num_computed = 0

    def add(self, tokens, new_tokens, priority=Priority.INTERACTIVE):
        sequence = SequenceState(str(len(self.slots)), list(tokens), priority)
        self.lengths[sequence] = len(tokens) + new_tokens
        self.scheduler.add(sequence)
        return sequence

    def remove(self, sequence):
        self.scheduler.remove(sequence)
        del self.lengths[sequence]

    def step(self, fails=False):
        plan = self.scheduler.plan()
        assert plan or not self.lengths, "stuck"
        self.check_limits(plan)
        chunks = self.with_drafts(plan)
        holders = Counter(page for sequence in self.scheduler.running for page in sequence.pages)
        assert len(holders) == self.capacity.num_pages - self.scheduler.allocator.num_free
        for work, chunk in zip(plan, chunks, strict=True):
            assert all(holders[page] == 1 for page in chunk.pages[chunk.start // PAGE :]), "wrote to a shared page"
            self.compute(chunk, work.sequence.tokens[: chunk.start] + chunk.tokens)
            self.num_computed += work.num_tokens
        if fails:
            self.scheduler.rewind()
            return plan

        for work, chunk in zip(plan, chunks, strict=True):
            self.scheduler.record(work)
            if not work.sequence.num_pending:
                self.generate(work.sequence, drafts=chunk.tokens[work.num_tokens :])
        for sequence in self.scheduler.running:
            for position in range(sequence.num_computed):
                assert self.slots[sequence.pages[position // PAGE], position % PAGE] == sequence.tokens[: position + 1]
        return plan

    def with_drafts(self, plan):
        left = [self.lengths[sequence] - len(sequence.tokens) - 1 for sequence, _ in plan]
        proposed = [0 if work.sequence.is_prefilling else min(6, most) for work, most in zip(plan, left, strict=True)]
        counts = self.scheduler.schedule_drafts(plan, proposed)
        return [
            work.sequence.next_chunk(work.num_tokens, [0] * count) for work, count in zip(plan, counts, strict=True)
        ]

    def compute(self, chunk, tokens):
        """Write what a model would, and check what it would read of its window and its state."""
        for position in range(chunk.start, chunk.end):
            self.slots[chunk.pages[position // PAGE], position % PAGE] = tokens[: position + 1]
            if chunk.window_pages:
                self.window_slots[chunk.window_pages[position // PAGE], position % PAGE] = tokens[: position + 1]
        if self.capacity.num_window_pages:
            for position in range(max(0, chunk.start + 1 - self.capacity.window), chunk.end):
                assert chunk.window_pages[position // PAGE] < self.capacity.num_window_pages
                assert (
                    self.window_slots[chunk.window_pages[position // PAGE], position % PAGE] == tokens[: position + 1]
                )
        if self.capacity.num_states:
            assert self.states.get(chunk.state_slot, []) == tokens[: chunk.start]
            self.states |= {slot: tokens[:length] for length, slot in chunk.saved_states}

    def generate(self, sequence, drafts):
        if sequence.priority is Priority.ALONE:
            self.scheduler.reprioritize(sequence, Priority.INTERACTIVE)
        for draft in [*drafts, None]:
            sequence.tokens.append(int(hash(tuple(sequence.tokens)) % 3 == 0))
            if len(sequence.tokens) == self.lengths[sequence]:
                self.remove(sequence)
                return
            if sequence.tokens[-1] != draft:
                return
            self.scheduler.record(Work(sequence, 1))

    def check_limits(self, plan):
        decoding = [work.sequence.num_pending == 1 for work in plan]
        assert decoding == sorted(decoding, reverse=True)
        assert sum(work.num_tokens for work in plan) - sum(decoding) <= self.capacity.max_prefill_tokens
        assert len(plan) <= len(self.scheduler.running) <= self.capacity.max_sequences
        assert all(0 <= page < self.capacity.num_pages for work in plan for page in work.sequence.pages)

    def finish(self):
        for _ in range(20_000):
            if not self.lengths:
                return
            self.step()
        raise AssertionError("not every request ended")


def random_simulation(chance):
    """Choose small limits, for a model that may have windows, a recurrent state and drafts."""
    max_sequences = chance.randint(1, 8)
    limits = chance.randint(3, 30), max_sequences, chance.randint(1, 24)
    more = {"max_drafting_step": chance.choice([0, 12]), "window": chance.choice([0, 1, 7, 16])}
    if more["window"]:
        capacity = Simulation(*limits, **more).capacity
        least = capacity.window_pages_per_sequence + capacity.window_pages_per_step
        more["num_window_pages"] = least + chance.choice([0, 3, 20])
    if chance.random() < 0.5:
        more["num_states"] = 2 * max_sequences + chance.choice([0, 3, 20])
    return Simulation(*limits, **more)


@pytest.mark.parametrize("seed", range(120))
def test_random_traffic(seed):
    chance = random.Random(seed)
    simulation = random_simulation(chance)
    longest = simulation.capacity.max_length
    stems = [[chance.randrange(2) for _ in range(longest)] for _ in range(3)]
    for _ in range(150):
        if chance.random() < 0.3:
            length = chance.randint(1, longest - 1)
            shared = chance.randint(0, length)
            tokens = chance.choice(stems)[:shared] + [chance.randrange(2) for _ in range(length - shared)]
            simulation.add(tokens, chance.randint(1, longest - length), *chance.choices(list(Priority), [1, 10, 8]))
        if simulation.lengths and chance.random() < 0.08:
            simulation.remove(chance.choice(list(simulation.lengths)))
        simulation.step(fails=chance.random() < 0.02)
    simulation.finish()
    cache = simulation.scheduler.cache
    for pool in filter(None, [cache, cache.windows, cache.states]):
        assert sorted(pool.allocator.take(pool.allocator.num_pages)) == [*range(pool.allocator.num_pages)]


FORGETFUL = pytest.mark.parametrize("cache", [{"window": 8, "num_window_pages": 30}, {"num_states": 16}], ids=str)


@FORGETFUL
def test_a_second_turn_resumes_after_the_reply_or_before_it(cache):
    simulation = Simulation(**cache)
    first = simulation.add(range(60), 41)
    simulation.finish()
    # A template may repeat the reply, or drop its thinking and the tokens that opened it.
    for kept, num_cached in (101, 100), (57, 52):
        second = simulation.add([*first.tokens[:kept], 77, 78], 1)
        simulation.finish()
        assert second.num_cached >= num_cached


@FORGETFUL
def test_a_system_prompt_is_kept_once_two_prompts_have_parted_after_it(cache):
    simulation = Simulation(num_pages=128, **cache)
    for ending in 100, 200, 300:
        last = simulation.add([*range(42), *range(ending, ending + 99)], 1)
        simulation.finish()
    assert last.num_cached == 40


def test_a_long_sequence_holds_only_its_window():
    simulation = Simulation(window=8, num_window_pages=10)
    simulation.add(range(150), 90)
    simulation.finish()
    assert simulation.num_computed == 239


def test_a_long_prompt_is_read_in_chunks_beside_decodes():
    simulation = Simulation()
    first = simulation.add([1, 2], 20)
    simulation.step()
    second = simulation.add(range(40), 1)
    assert [simulation.step() for _ in range(3)] == [[(first, 1), (second, count)] for count in (16, 16, 8)]


@pytest.mark.parametrize(
    ("num_streams", "priority", "step_tokens", "expected"),
    [
        (2, Priority.INTERACTIVE, 48, 46),
        (2, Priority.INTERACTIVE, 0, 16),
        (20, Priority.INTERACTIVE, 24, 20),
        (2, Priority.INTERACTIVE, 999, 100),
        (2, Priority.BACKGROUND, 48, 100),
        (0, Priority.INTERACTIVE, 48, 100),
    ],
)
def test_prompts_are_paced_only_while_streams_wait(num_streams, priority, step_tokens, expected):
    simulation = Simulation(num_pages=200, max_sequences=32, max_prefill_tokens=100)
    for _ in range(num_streams):
        simulation.add([1, 2], 20, priority)
    simulation.step()
    simulation.scheduler.paced_step_tokens = step_tokens
    prompt = simulation.add(range(150), 1)
    assert dict(simulation.step())[prompt] == expected


def test_a_fully_cached_prompt_still_computes_its_last_token():
    simulation = Simulation()
    simulation.add(range(12), 1)
    simulation.finish()
    again = simulation.add(range(12), 1)
    assert simulation.step() == [(again, PAGE)]
    assert again.num_cached == 8


@pytest.mark.parametrize("cache", [{}, {"window": 8, "num_window_pages": 30}, {"num_states": 16}], ids=str)
def test_prompts_that_arrive_together_compute_their_prefix_once(cache):
    simulation = Simulation(**cache)
    for ending in range(5):
        simulation.add([*range(40), *[ending] * 22], 1)
    simulation.finish()
    assert simulation.num_computed == 40 + 5 * 22


def test_the_youngest_background_sequence_is_preempted_first():
    simulation = Simulation(num_pages=9)
    simulation.add([1] * 3, 30, Priority.BACKGROUND)
    young = simulation.add([2] * 3, 30, Priority.BACKGROUND)
    simulation.add([3] * 3, 30)
    while not simulation.scheduler.num_preemptions:
        simulation.step()
    assert simulation.scheduler.waiting == [young]
    simulation.finish()
    assert simulation.scheduler.num_preemptions <= 3, "it thrashed"


def test_background_work_makes_way_for_interactive():
    simulation = Simulation(num_pages=10, max_prefill_tokens=64)
    simulation.add([1] * 30, 9, Priority.BACKGROUND)
    simulation.step()
    assert (
        simulation.scheduler.budget(Priority.BACKGROUND).cache_tokens
        < 20
        < simulation.scheduler.budget(Priority.INTERACTIVE).cache_tokens
    )
    urgent = simulation.add([2] * 20, 5)
    assert simulation.step() == [(urgent, 20)]


def test_a_worker_whose_window_pages_are_taken_asks_for_no_more_work():
    simulation = Simulation(window=8, num_window_pages=16)
    simulation.add(range(12), 9)
    simulation.step()
    assert simulation.scheduler.budget(Priority.INTERACTIVE).sequences == 7
    simulation.add(range(50, 62), 9)
    simulation.step()
    assert len(simulation.scheduler.running) == 2
    assert simulation.scheduler.budget(Priority.INTERACTIVE).sequences == 0


def test_background_tokens_are_capped_only_beside_interactive_ones():
    simulation = Simulation()
    bulk = simulation.add(range(60), 5, Priority.BACKGROUND)
    assert simulation.step() == [(bulk, 16)]
    urgent = simulation.add([9], 2)
    assert [simulation.step() for _ in range(3)] == [[(urgent, 1), (bulk, 2)]] * 2 + [[(bulk, 16)]]


def test_a_suspect_runs_alone():
    simulation = Simulation()
    neighbour = simulation.add([1], 9)
    simulation.step()
    suspect = simulation.add(range(20), 5, Priority.ALONE)
    assert [simulation.step() for _ in range(2)] == [[(suspect, 16)], [(suspect, 4)]]
    assert set(simulation.step()) == {(neighbour, 1), (suspect, 1)}


def test_pages_are_evicted_least_recently_used_first():
    allocator = PageAllocator(3)
    for digest in b"a", b"b", b"c":
        (page,) = allocator.take(1)
        allocator.add_to_cache(page, digest)
        allocator.release([page])
    allocator.release(allocator.take(0, shared=allocator.find([b"a"])))
    allocator.take(1)
    assert [bool(allocator.find([digest])) for digest in (b"a", b"b", b"c")] == [True, False, True]


def test_a_refused_request_takes_no_pages():
    allocator = PageAllocator(2)
    with pytest.raises(OutOfPages):
        allocator.take(3)
    assert allocator.num_free == 2
