"""The worker's loop in the test's own process, between a real Redis and a real engine."""

import asyncio
import threading
from contextlib import asynccontextmanager
from dataclasses import replace

import pytest
from llguidance import LLMatcher

from common.errors import ErrorType
from common.generation import GenerationRequest, SamplingParams
from common.queue.claims import WorkerQueue
from common.queue.jobs import JobQueue, Limits, NewJob
from common.queue.keys import Key, new_job_id
from common.queue.messages import Aborted, Lane, Status
from common.redis.connection import connect
from tests.support import queues
from tests.support.bare import run_all
from tests.support.engines import load_all
from worker.engine.sampling.grammar import Grammars
from worker.serving import background_turns, preprocessor
from worker.serving.loop import Loop

POOL = "0" * 12


def request(new_tokens=10, first=5):
    return GenerationRequest([first, 6, 7], new_tokens, SamplingParams(1.0, seed=1), ignore_eos=True)


class Bench:
    """A queue, and loops whose engines take a step only when the test allows one."""

    def __init__(self, redis, tiny):
        self.jobs = JobQueue(redis, POOL)
        self.steps = []  # for each step, the ids of the jobs that got a token
        self._redis = redis
        self._tiny = tiny
        self._permits = asyncio.Semaphore(0)

    async def submit(self, request, lane=Lane.INTERACTIVE):
        job_id = new_job_id(POOL)
        await self.jobs.enqueue(NewJob(job_id, [request], b"", lane, ttl_s=600), Limits(100, 10**9))
        return job_id

    @asynccontextmanager
    async def running(self, **settings):
        loaded = load_all(self._tiny, **settings)
        self.engine = loaded.engine
        self._gate(loaded.engine)
        loop = Loop(loaded, WorkerQueue(self._redis, POOL, "worker"))
        publishing = asyncio.create_task(loop.partitions.all[0].publisher.run())
        self.serving = asyncio.create_task(loop.run())
        try:
            yield loop
        finally:
            loop.wind_down()
            loop.wind_down()
            self.allow()
            await self.serving
            publishing.cancel()
            self._permits = asyncio.Semaphore(0)

    def allow(self, num_steps=10_000):
        for _ in range(num_steps):
            self._permits.release()

    async def until(self, job_id, condition):
        while not condition(state := await self.jobs.read(job_id)):  # noqa: ASYNC110
            await asyncio.sleep(0.01)
        return state

    async def ended(self, job_id):
        return await self.until(job_id, lambda state: state.status.is_final)

    def _gate(self, engine):
        step = engine.step
        event_loop = asyncio.get_running_loop()

        def gated():
            asyncio.run_coroutine_threadsafe(self._permits.acquire(), event_loop).result()
            outcomes = step()
            self.steps.append({id_.partition("/")[0] for id_, _ in outcomes})
            return outcomes

        engine.step = gated


@pytest.fixture
async def bench(redis_server, tiny):
    async with await connect(redis_server.url) as redis:
        yield Bench(redis, tiny)


def ids_of(state):
    return [event.token.id for event in state.events]


async def test_it_logs_the_engines_tokens_and_fails_only_what_cannot_run(bench):
    good = await bench.submit(request())
    bad = await bench.submit(request(first=9999))
    async with bench.running():
        bench.allow()
        logged = ids_of(await bench.ended(good))
        (error,) = (await bench.ended(bad)).events
    assert "vocabulary" in error.message
    assert len(logged) == 10
    assert len(bench.engine) == 0


async def test_it_claims_only_what_it_can_start_and_interactive_work_first(bench):
    bulk = await bench.submit(request(), Lane.BACKGROUND)
    urgent = [await bench.submit(request()) for _ in range(2)]
    async with bench.running(max_batch_size=2) as loop:
        bench.allow(3)
        await bench.until(urgent[1], lambda state: len(state.events) == 3)
        assert (await bench.jobs.read(bulk)).status is Status.QUEUED
        assert not loop.is_accepting
        bench.allow()
        assert (await bench.ended(bulk)).status is Status.COMPLETED


async def test_a_cancelled_job_leaves_the_engine(bench):
    job_id = await bench.submit(request(4000))
    async with bench.running() as loop:
        bench.allow(2)
        await bench.until(job_id, lambda state: len(state.events) == 2)
        await bench.jobs.abort(job_id, Status.CANCELLED, Aborted(ErrorType.CANCELLED, "Enough"))
        await loop.partitions.all[0].publisher.store()
        loop.wind_down()
        bench.allow()
        await bench.serving
    assert len((await bench.jobs.read(job_id)).events) == 3
    assert len(bench.steps) <= 3


async def test_a_drain_finishes_interactive_work_and_hands_back_the_rest(bench, tiny):
    urgent = await bench.submit(request(20))
    bulk = await bench.submit(request(30), Lane.BACKGROUND)
    async with bench.running() as loop:
        bench.allow(5)
        await bench.until(bulk, lambda state: state.events)
        loop.wind_down()
        late = await bench.submit(request())
        loop.partitions.look_for_work()
        bench.allow()
        await bench.serving
    statuses = [(await bench.jobs.read(job_id)).status for job_id in (urgent, bulk, late)]
    assert statuses == [Status.COMPLETED, Status.RUNNING, Status.QUEUED]

    async with bench.running():
        bench.allow()
        state = await bench.ended(bulk)
    undisturbed = run_all(load_all(tiny).engine, {"a": request(30)})["a"]
    assert ids_of(state) == [token.id for token in undisturbed]
    assert state.attempts == 2


async def test_a_suspect_runs_alone_until_it_has_given_a_token(bench):
    neighbour = await bench.submit(request())
    suspect = await bench.submit(request())
    await bench.jobs.redis.hset(bench.jobs.key(Key.JOB, suspect), "strikes:0", 0)
    async with bench.running():
        bench.allow()
        await bench.ended(neighbour)
    assert bench.steps[:2] == [{suspect}, {suspect, neighbour}]


async def test_starving_background_work_is_promoted(bench, monkeypatch):
    monkeypatch.setattr(background_turns, "STARVATION_S", 0)
    urgent = [await bench.submit(request()) for _ in range(3)]
    bulk = await bench.submit(request(), Lane.BACKGROUND)
    async with bench.running(max_batch_size=1):
        bench.allow()
        await bench.ended(bulk)
    assert {urgent[2]} not in bench.steps[: bench.steps.index({bulk})]


async def test_a_suspect_of_several_deaths_runs_alone_for_its_whole_trial(bench):
    neighbour = await bench.submit(request())
    suspect = await bench.submit(request())
    await bench.jobs.redis.hset(bench.jobs.key(Key.JOB, suspect), mapping={"strikes:0": 0, "trial_end:0": 3})
    async with bench.running():
        bench.allow()
        await bench.ended(neighbour)
    assert bench.steps[:4] == [{suspect}] * 3 + [{suspect, neighbour}]


async def test_background_work_has_one_place_at_most_and_gives_it_back(bench, monkeypatch):
    monkeypatch.setattr(background_turns, "STARVATION_S", 0)
    monkeypatch.setattr(background_turns, "TURN_S", 0)
    urgent = [await bench.submit(request(6)) for _ in range(80)]
    bulk = {await bench.submit(request(2000), Lane.BACKGROUND) for _ in range(8)}
    async with bench.running(max_batch_size=4):
        bench.allow()
        await bench.ended(urgent[-1])
    last_start = next(number for number, step in enumerate(bench.steps) if urgent[-1] in step)
    shares = [len(step & bulk) for step in bench.steps[:last_start]]
    assert max(shares) == 1
    assert 1 < sum(shares) < len(shares) / 2


async def test_sequences_whose_grammars_are_compiling_count_against_the_budget(bench, monkeypatch):
    monkeypatch.setattr(preprocessor, "BUSY_S", 0)
    may_compile = threading.Event()
    compile_grammar = Grammars.compile
    monkeypatch.setattr(Grammars, "compile", lambda *args: may_compile.wait() and compile_grammar(*args))
    constrained = replace(request(), grammar=LLMatcher.grammar_from_regex("qzq"))
    job_ids = [await bench.submit(constrained, Lane.BACKGROUND) for _ in range(40)]
    async with bench.running(max_batch_size=4) as loop:
        try:
            for _ in range(20):
                loop.partitions.look_for_work()
                await bench.until(job_ids[3], lambda state: state.status is Status.RUNNING)
            assert len(loop.partitions.claims) == 4
        finally:
            may_compile.set()
        bench.allow()
        await bench.ended(job_ids[-1])


async def test_neighbours_get_as_many_steps_as_each_trial_took(bench):
    neighbour = await bench.submit(request(100))
    suspects = [await bench.submit(request(4)) for _ in range(3)]
    for suspect in suspects:
        await bench.jobs.redis.hset(bench.jobs.key(Key.JOB, suspect), mapping={"strikes:0": 0, "trial_end:0": 4})
    async with bench.running():
        bench.allow()
        await bench.ended(neighbour)
    assert bench.steps[:24] == [{job_id} for suspect in suspects for job_id in [suspect] * 4 + [neighbour] * 4]


@pytest.mark.parametrize(("lane", "is_slow"), [(Lane.BACKGROUND, False), (Lane.INTERACTIVE, True)])
async def test_a_quick_interactive_grammar_does_not_wait_for_others_to_compile(bench, monkeypatch, lane, is_slow):
    monkeypatch.setattr(preprocessor, "BUSY_S", 0)
    held = LLMatcher.grammar_from_regex("zqz")
    may_compile = threading.Event()
    compile_grammar = Grammars.compile

    def compile_when_allowed(grammars, grammar, *rest):
        if grammar == held:
            may_compile.wait()
        return compile_grammar(grammars, grammar, *rest)

    monkeypatch.setattr(Grammars, "compile", compile_when_allowed)
    others = [await bench.submit(replace(request(), grammar=held, grammar_is_slow=is_slow), lane) for _ in range(8)]
    async with bench.running() as loop:
        try:
            bench.allow()
            await bench.until(others[-1], lambda state: state.status is Status.RUNNING)
            quick = await bench.submit(replace(request(), grammar=LLMatcher.grammar_from_regex("qzq")))
            loop.partitions.look_for_work()
            assert (await bench.ended(quick)).status is Status.COMPLETED
        finally:
            may_compile.set()


async def test_a_moved_job_s_log_is_read_once_while_the_engine_steps_on(bench, monkeypatch):
    monkeypatch.setattr(preprocessor, "BUSY_S", 0)
    moved = await queues.submit(bench.jobs, *[3] * 6)
    earlier_worker = WorkerQueue(bench.jobs.redis, POOL, "earlier")
    claims = await queues.claim(earlier_worker)
    for claim in claims:
        queues.write(claim, 5, 6)
    await earlier_worker.store(claims)
    await earlier_worker.release(claims)

    may_read = asyncio.Event()
    reads = []
    read_token_ids = WorkerQueue.read_token_ids

    async def read_when_allowed(queue, job_id):
        reads.append(job_id)
        await may_read.wait()
        return await read_token_ids(queue, job_id)

    monkeypatch.setattr(WorkerQueue, "read_token_ids", read_when_allowed)
    neighbour = await bench.submit(request())
    async with bench.running(max_batch_prefill_tokens=8):
        bench.allow()
        await bench.ended(neighbour)
        may_read.set()
        assert (await bench.ended(moved.id)).status is Status.COMPLETED
    assert reads == [moved.id]
