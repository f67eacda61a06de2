"""A grammar is limited by the time and memory that it takes, and its check costs no other request anything."""

import asyncio
import gc
import subprocess
import sys
from contextlib import suppress

import psutil
import pytest

from api.errors import ApiError
from api.prompts import grammar_checker, grammar_sandbox
from api.prompts.constraints.tools import ToolSet
from api.prompts.conversation import ToolSpec
from api.prompts.grammar_checker import GrammarChecker, Sandbox
from api.prompts.grammars import GrammarFormat, JsonFormat, RegexFormat, as_grammar
from api.syntax.formats import HERMES
from tests.support.cluster import eventually

pytestmark = pytest.mark.slow

ENDLESS = GrammarFormat("grammar", "\n" * 250_000)  # telling GBNF from Lark takes the square of this


def grammar_of(output_format):
    return as_grammar(f"start: {output_format.rule()}")


SMALL = grammar_of(RegexFormat("field", "[a-c]+"))


def processes():
    found = []
    for child in psutil.Process().children():
        with suppress(psutil.NoSuchProcess):
            if grammar_sandbox.__name__ in child.cmdline():
                found += [child, *child.children()]
    return found


def is_gone(process):
    try:
        return process.status() == psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return True


async def started(checker):
    """Start a task that never ends, and return it with its two processes."""
    task = asyncio.create_task(checker.to_lark(ENDLESS))
    while len(running := processes()) < 2:  # noqa: ASYNC110
        await asyncio.sleep(0.01)
    return task, running


@pytest.fixture
def checker():
    gc.collect()  # the processes of earlier tests' checkers
    return GrammarChecker()


@pytest.fixture
def patient(monkeypatch):
    monkeypatch.setattr(grammar_checker, "SHORT_TRY_S", 100)


@pytest.fixture
def tries(monkeypatch):
    noted = []
    ask = Sandbox.ask

    def note_and_ask(self, task, text, cpu_s):
        noted.append(cpu_s)
        return ask(self, task, text, cpu_s)

    monkeypatch.setattr(Sandbox, "ask", note_and_ask)
    return noted


@pytest.mark.parametrize(
    "output_format",
    [
        RegexFormat("field", "(?i)" + r"\pL" * 60_000),
        RegexFormat("field", r"\w" * 80_000),
        JsonFormat("field", {"type": "string", "pattern": "(?i)" + r"\pL" * 50_000}),
        GrammarFormat("field", "start: /" + r"\w" * 80_000 + "/"),
    ],
    ids=["letters", "words", "pattern", "Lark"],
)
async def test_a_short_grammar_that_is_costly_is_refused(checker, output_format):
    with pytest.raises(ApiError, match="`field` is too complex") as refusal:
        await checker.check(grammar_of(output_format), "field")
    assert refusal.value.status == 422
    await checker.check(SMALL, "field")


async def test_large_honest_grammars_pass(checker, tries):
    optional = {"properties": {f"property_{index}": {"type": "string"} for index in range(600)}}
    await checker.check(grammar_of(JsonFormat("field", optional)), "field")
    kinds = {"type": "string", "format": "uri"}, {"type": "integer", "minimum": 0}, {"pattern": r"^[\w-]{1,64}$"}
    tools = {f"tool_{tool}": {"properties": {f"p{tool}_{n}": kinds[n % 3] for n in range(12)}} for tool in range(60)}
    tool_set = ToolSet([ToolSpec(name, None, schema) for name, schema in tools.items()], HERMES, {})
    await checker.check(tool_set.grammar_of(tool_set.write_all()), "tools")
    assert len(tries) >= 2


async def test_a_grammar_is_checked_once(checker, tries, patient):
    for field in "first", "second":
        await checker.check(SMALL, field)
        with pytest.raises(ApiError, match=f"`{field}` is not a grammar.*unclosed group"):
            await checker.check(grammar_of(RegexFormat(field, "(")), field)
    assert len(tries) == 2


async def test_what_runs_out_of_time_gets_one_try_of_each_kind_however_many_ask(checker, tries, monkeypatch):
    monkeypatch.setattr(grammar_checker, "SHORT_TRY_S", 0.01)
    monkeypatch.setattr(grammar_checker, "LONG_TRY_S", 0.05)
    refusals = await asyncio.gather(*(checker.to_lark(ENDLESS) for _ in range(6)), return_exceptions=True)
    assert all("more than 0.05 s of CPU time" in refusal.message for refusal in refusals)
    assert tries == [0.01, 0.05]


async def test_a_grammar_that_needs_a_long_try_is_remembered_as_slow(checker, monkeypatch):
    monkeypatch.setattr(grammar_checker, "SHORT_TRY_S", 100)
    assert not await checker.check(SMALL, "field")
    monkeypatch.setattr(grammar_checker, "SHORT_TRY_S", 0.001)
    costly = grammar_of(RegexFormat("field", r"\w" * 3000))
    assert [await checker.check(costly, "field") for _ in range(2)] == [True, True]


async def test_long_tries_hold_up_no_short_one(checker, tries, monkeypatch):
    monkeypatch.setattr(grammar_checker, "LONG_TRY_S", 100)
    endless = [GrammarFormat("grammar", ENDLESS.text + "a" * index) for index in range(6)]
    tasks = [asyncio.create_task(checker.to_lark(grammar)) for grammar in endless]
    while 100 not in tries:  # noqa: ASYNC110
        await asyncio.sleep(0.01)
    await checker.check(SMALL, "field")
    assert not any(task.done() for task in tasks)
    for task in tasks:
        task.cancel()
    await asyncio.wait(tasks)


async def test_cancelling_ends_the_work(checker, patient):
    task, running = await started(checker)
    task.cancel()
    await asyncio.wait([task])
    eventually(lambda: all(map(is_gone, running)))
    await checker.check(SMALL, "field")


async def test_a_shared_check_goes_on_until_its_last_caller_leaves(checker, patient):
    first, running = await started(checker)
    second = asyncio.create_task(checker.to_lark(ENDLESS))
    await asyncio.sleep(0)
    first.cancel()
    await checker.check(SMALL, "field")
    assert not second.done()
    assert not any(map(is_gone, running))
    second.cancel()
    await asyncio.wait([second])
    eventually(lambda: all(map(is_gone, running)))


async def test_a_killed_check_says_nothing_about_the_grammar(checker, patient):
    task, (_, fork) = await started(checker)
    fork.kill()
    with pytest.raises(ApiError, match="could not be checked") as error:
        await task
    assert error.value.status == 503


async def test_an_idle_process_that_has_died_is_replaced(checker):
    await checker.check(SMALL, "field")
    (idle,) = processes()
    idle.kill()
    eventually(lambda: is_gone(idle))
    assert "start:" in (await checker.to_lark(GrammarFormat("grammar", 'root ::= "a"+'))).text


def test_the_process_ends_with_its_input():
    command = [sys.executable, "-m", grammar_sandbox.__name__]
    assert subprocess.run(command, stdin=subprocess.DEVNULL, timeout=60, check=False).returncode == 0
