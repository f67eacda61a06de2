"""Checks callers' grammars in `grammar_sandbox.py`'s processes, so that a costly one takes nothing from the API."""

import asyncio
import json
import os
import signal
import socket
import subprocess
import sys
import weakref
from collections import OrderedDict
from contextlib import suppress
from dataclasses import dataclass
from hashlib import blake2b

from api.errors import ApiError, invalid
from api.prompts import grammar_sandbox
from api.prompts.grammar_sandbox import MAX_MEMORY_BYTES, Answer, Task, Verdict
from api.prompts.grammars import GrammarFormat, check_size
from api.prompts.shortest_first import LineFull, ShortestFirst
from common.errors import ErrorType

# A task gets a short try first. One that needs longer starts again in a queue of its own, and holds up no quick one.
SHORT_TRY_S = 0.2  # of CPU time, as is the next
LONG_TRY_S = 2.0
MAX_SHORT_TRIES = 4  # at once
MAX_LONG_TRIES = 1
MAX_SHORT_WAITERS = 256  # beyond these, the longest grammar in the line gets a 429
MAX_LONG_WAITERS = 16
MAX_ANSWERS = 256  # that are remembered
READ_BYTES = 1 << 16


@dataclass
class _SharedCheck:
    work: asyncio.Task[Answer]
    num_callers: int = 0


class GrammarChecker:
    """Cancelling a call stops its work, unless another waits for it too. A `field` is the one that an error names."""

    def __init__(self) -> None:
        self._short_tries = ShortestFirst(MAX_SHORT_TRIES, MAX_SHORT_WAITERS)
        self._long_tries = ShortestFirst(MAX_LONG_TRIES, MAX_LONG_WAITERS)
        self._in_flight: dict[bytes, _SharedCheck] = {}
        self._idle: list[Sandbox] = []
        self._answers: OrderedDict[bytes, Answer] = OrderedDict()  # the least recently used first

    async def to_lark(self, given: GrammarFormat) -> GrammarFormat:
        """Convert a grammar that may be in GBNF."""
        check_size(given.text, given.field)
        answer = await self._answer(Task.CONVERT, given.text, given.field)
        if answer.verdict is Verdict.INVALID:
            raise invalid(f"`{given.field}` is not a grammar in GBNF or Lark: {answer.text}")
        return GrammarFormat(given.field, answer.text)

    async def check(self, grammar: str, field: str) -> bool:
        """Check that llguidance can compile a grammar, and at a cost that a worker can bear. Say if that is slow."""
        answer = await self._answer(Task.COMPILE, grammar, field)
        if answer.verdict is Verdict.INVALID:
            raise invalid(f"`{field}` is not a grammar that we can follow: {answer.text}")
        return answer.is_slow

    async def compiles_quickly(self, grammar: str) -> bool:
        """Say whether a grammar passes a short try. It is for one that could be replaced by a simpler one."""
        try:
            async with self._short_tries.slot(len(grammar)):
                answer = await self._try(Task.COMPILE, grammar, SHORT_TRY_S)
        except LineFull:
            raise _overloaded() from None
        return answer.verdict is Verdict.GOOD

    async def may_start(self, grammar: str, text: str, field: str) -> bool:
        """Check a grammar of one rule, and say whether what it allows may start with a text."""
        await self.check(grammar, field)
        answer = await self._answer(Task.TRY_START, f"{grammar}\0{text}", field)
        return answer.verdict is Verdict.GOOD

    async def _answer(self, task: Task, text: str, field: str) -> Answer:
        """Return the answer to a task, from memory if it is there. Refuse one that is over a limit."""
        key = blake2b(f"{task} {text}".encode()).digest()
        answer = self._recall(key) or await self._share_check(key, task, text)
        if answer.verdict is Verdict.OUT_OF_TIME:
            raise invalid(f"`{field}` is too complex: it takes more than {LONG_TRY_S:g} s of CPU time to compile")
        if answer.verdict is Verdict.OUT_OF_MEMORY:
            raise invalid(f"`{field}` is too complex: it takes more than {MAX_MEMORY_BYTES >> 20} MB to compile")
        return answer

    async def _share_check(self, key: bytes, task: Task, text: str) -> Answer:
        """Wait for the check of an equal grammar, or else start one. The last caller to leave ends it."""
        if key not in self._in_flight:
            self._in_flight[key] = _SharedCheck(asyncio.create_task(self._work_out(key, task, text)))
        check = self._in_flight[key]
        check.num_callers += 1
        try:
            return await asyncio.shield(check.work)
        except LineFull:
            raise _overloaded() from None
        finally:
            check.num_callers -= 1
            if not check.num_callers:
                del self._in_flight[key]
                check.work.cancel()

    async def _work_out(self, key: bytes, task: Task, text: str) -> Answer:
        async with self._short_tries.slot(len(text)):
            answer = await self._try(task, text, SHORT_TRY_S)
        if answer.verdict is Verdict.OUT_OF_TIME:
            async with self._long_tries.slot(len(text)):
                answer = await self._try(task, text, LONG_TRY_S)
            answer = answer._replace(is_slow=True)
        self._answers[key] = answer
        if len(self._answers) > MAX_ANSWERS:
            self._answers.popitem(last=False)
        return answer

    def _recall(self, key: bytes) -> Answer | None:
        if key in self._answers:
            self._answers.move_to_end(key)
        return self._answers.get(key)

    async def _try(self, task: Task, text: str, cpu_s: float) -> Answer:
        self._idle = [sandbox for sandbox in self._idle if sandbox.is_alive]
        try:
            sandbox = self._idle.pop() if self._idle else Sandbox()
            answer = await sandbox.ask(task, text, cpu_s)
        except OSError as error:
            raise ApiError(ErrorType.UNAVAILABLE, f"The grammar could not be checked: {error}") from error
        self._idle.append(sandbox)
        return answer


class Sandbox:
    """One process, which takes one task at a time. It ends with this object."""

    def __init__(self) -> None:
        self._socket, theirs = socket.socketpair()
        self._socket.setblocking(False)
        with theirs:
            # Popen does not copy the API's memory, as the event loop's way to start a process would.
            self._process = subprocess.Popen(
                [sys.executable, "-P", "-m", grammar_sandbox.__name__],
                stdin=theirs.fileno(),
                stdout=theirs.fileno(),
                env=os.environ | {"PYTHONPATH": os.pathsep.join(sys.path)},
                process_group=0,
            )
        self._end = weakref.finalize(self, _end, self._process, self._socket)

    @property
    def is_alive(self) -> bool:
        return self._process.poll() is None

    async def ask(self, task: Task, text: str, cpu_s: float) -> Answer:
        """Run a task. If that fails or is cancelled, the process is ended."""
        loop = asyncio.get_running_loop()
        line = bytearray()
        try:
            await loop.sock_sendall(self._socket, json.dumps([task, text, cpu_s]).encode() + b"\n")
            while not line.endswith(b"\n"):
                received = await loop.sock_recv(self._socket, READ_BYTES)
                if not received:
                    raise ConnectionError("its process has died")
                line += received
        except BaseException:
            self._end()
            raise
        verdict, answer_text, _ = json.loads(line)
        return Answer(Verdict(verdict), answer_text)


def _overloaded() -> ApiError:
    return ApiError(ErrorType.OVERLOADED, "Too many grammars are waiting to be checked")


def _end(process: subprocess.Popen[bytes], connection: socket.socket) -> None:
    if process.returncode is None:  # or else its id may be another's by now
        with suppress(ProcessLookupError, PermissionError):  # macOS raises the second for a group of zombies
            os.killpg(process.pid, signal.SIGKILL)
        process.wait()
    connection.close()
