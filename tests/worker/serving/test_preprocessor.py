"""Claims on their way into a real engine, with no Redis."""

import asyncio
import threading
from dataclasses import replace

import pytest
from llguidance import LLMatcher

from common.generation import GenerationRequest
from common.queue.adapters import Adapters
from common.queue.claims import Claim
from common.queue.messages import Lane
from common.redis.connection import connect
from tests.support.bare import run_all
from tests.support.engines import load_all
from worker.engine.sequence import Priority
from worker.models.context import MultimodalInputs
from worker.serving import preprocessor as module
from worker.serving.live_adapters import LiveAdapters
from worker.serving.preprocessor import Preprocessor

GRAMMAR = LLMatcher.grammar_from_regex("qzq")


@pytest.fixture(scope="module")
def shared(tiny):
    return load_all(tiny)


@pytest.fixture
def loaded(shared):
    yield shared
    for sequence in shared.engine.scheduler.running + shared.engine.scheduler.waiting:
        shared.engine.remove(sequence.id)


def claim(name, lane=Lane.INTERACTIVE, inherited=(), trial_tokens=0, **fields):
    request = GenerationRequest(**{"prompt": [5, 6], "max_new_tokens": 8} | fields)
    return Claim(name, 0, "fence", lane, request, len(inherited), trial_tokens, 1, 0, "", inherited=list(inherited))


async def preprocess(loaded, slow_claim, store=None):
    """Put in a claim that needs a thread, wait for that, and return the failures."""
    ready = asyncio.Event()
    preprocessor = Preprocessor(loaded, None, LiveAdapters(loaded, store, None), ready.set)
    preprocessor.put(slow_claim)
    failures = []
    while preprocessor.claims:
        await ready.wait()
        ready.clear()
        failures += preprocessor.admit()
    return failures


async def test_plain_claims_enter_at_once_with_their_priority(loaded):
    preprocessor = Preprocessor(loaded, None, LiveAdapters(loaded, None, None), lambda: None)
    for each in claim("bulk", Lane.BACKGROUND), claim("urgent"), claim("suspect", Lane.BACKGROUND, trial_tokens=1):
        preprocessor.put(each)
    assert preprocessor.admit() == []
    assert [(sequence.id, sequence.priority) for sequence in loaded.engine.scheduler.waiting] == [
        ("suspect/0", Priority.ALONE),
        ("urgent/0", Priority.INTERACTIVE),
        ("bulk/0", Priority.BACKGROUND),
    ]
    preprocessor.remove("urgent/0")
    assert len(loaded.engine) == 2


async def test_a_grammar_goes_on_after_another_workers_tokens(loaded):
    inherited = [loaded.engine.vocabulary.tokenizer.token_to_id("q")]
    assert await preprocess(loaded, claim("a", grammar=GRAMMAR, inherited=inherited)) == []
    tokens = run_all(loaded.engine, {}, also=["a/0"])["a/0"]
    assert [(token.position, token.text) for token in tokens] == [(1, "z"), (2, "q"), (3, "</s>")]


def broken_tower(_):
    raise ValueError("too thin\nand a long explanation")


@pytest.mark.parametrize(
    ("worker", "fields", "cause"),
    [
        ({"grammars": None}, {"grammar": GRAMMAR}, "does not support grammars"),
        ({}, {"grammar": LLMatcher.grammar_from_regex("(")}, "the grammar cannot be followed"),
        ({"encode_images": broken_tower}, {"images": (b"",)}, "the images cannot be encoded: too thin"),
        ({"adapter_slots": None}, {"adapter": "poet"}, "adapters need a model that generates on our decoder"),
    ],
)
async def test_a_failure_names_its_cause(loaded, worker, fields, cause):
    ((id_, failure),) = await preprocess(replace(loaded, **worker), claim("a", **fields))
    assert id_ == "a/0"
    assert cause in failure.message
    assert len(loaded.engine) == 0


async def test_an_adapter_that_the_pool_does_not_know_fails_its_sequence(loaded, redis_server):
    async with await connect(redis_server.url) as redis:
        ((_, failure),) = await preprocess(loaded, claim("a", grammar=GRAMMAR, adapter="poet"), Adapters(redis))
    assert "does not have the adapter" in failure.message


async def test_slow_images_hold_up_no_other_claim_and_can_be_dropped(loaded, monkeypatch):
    monkeypatch.setattr(module, "BUSY_S", 0)
    may_finish = threading.Event()

    def slow_tower(_):
        may_finish.wait()
        return MultimodalInputs()

    ready = asyncio.Event()
    preprocessor = Preprocessor(
        replace(loaded, encode_images=slow_tower), None, LiveAdapters(loaded, None, None), ready.set
    )
    try:
        preprocessor.put(claim("first", images=(b"",)))
        preprocessor.put(claim("plain"))
        assert preprocessor.admit() == []
        assert len(loaded.engine) == 1
        await ready.wait()
        assert not preprocessor.is_busy
        ready.clear()
        preprocessor.put(claim("second", images=(b"",)))
        await ready.wait()
        assert preprocessor.is_busy
        preprocessor.remove("second/0")
        assert not preprocessor.is_busy
    finally:
        may_finish.set()
    while len(loaded.engine) < 2:
        await ready.wait()
        ready.clear()
        assert preprocessor.admit() == []
    assert [sequence.id for sequence in loaded.engine.scheduler.waiting] == ["plain/0", "first/0"]
