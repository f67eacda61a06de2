"""The program that converts and compiles callers' grammars for `grammar_checker.py`, under limits of time and memory.

A short grammar can take minutes and gigabytes, and nothing can interrupt a thread. So each task runs in a fork of this
small process, which the kernel ends at a limit. Tasks come on stdin and answers go to stdout, one line of JSON each.
It exits at the end of its input, and so with the API.
"""

import json
import os
import re
import resource
import signal
import sys
import threading
from concurrent.futures import ThreadPoolExecutor
from enum import StrEnum, auto
from typing import NamedTuple

from llguidance import LLMatcher, LLTokenizer
from llguidance.gbnf_to_lark import any_to_lark

from common.errors import first_line
from common.grammars import LIMITS, STACK_BYTES

MAX_MEMORY_BYTES = 128 << 20
MAX_STACK_BYTES = STACK_BYTES // 4  # so that what fits here is far from overflowing a worker's
MAX_REASON_CHARACTERS = 400


class Task(StrEnum):
    CONVERT = auto()  # from GBNF or Lark, to Lark
    COMPILE = auto()
    TRY_START = auto()  # its text is a grammar of one rule, a null character, and a text to start with


class Verdict(StrEnum):
    GOOD = auto()
    INVALID = auto()
    OUT_OF_TIME = auto()
    OUT_OF_MEMORY = auto()


class Answer(NamedTuple):
    verdict: Verdict
    text: str = ""  # what was converted, or why it is invalid
    is_slow: bool = False  # a short try was not enough


def main() -> None:
    resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
    if sys.platform == "linux":  # macOS does not enforce it, so there only the time bounds the memory
        limit = MAX_MEMORY_BYTES + MAX_STACK_BYTES
        resource.setrlimit(resource.RLIMIT_DATA, (limit, limit))
    threading.stack_size(MAX_STACK_BYTES)
    tokenizer = LLTokenizer("byte")
    for line in sys.stdin:
        task, text, cpu_s = json.loads(line)
        print(_answer_in_fork(Task(task), text, cpu_s, tokenizer), flush=True)


def _answer_in_fork(task: Task, text: str, cpu_s: float, tokenizer: LLTokenizer) -> str:
    reading, writing = os.pipe()
    pid = os.fork()
    if pid == 0:
        exit_code = 1
        try:
            os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stderr.fileno())  # Rust's last words are not for the log
            signal.setitimer(signal.ITIMER_PROF, cpu_s)
            thread = ThreadPoolExecutor(1)  # for its deep stack
            work = thread.submit(_run, task, text, tokenizer)
            with os.fdopen(writing, "w") as pipe:
                json.dump(work.result(), pipe)
            exit_code = 0
        finally:
            os._exit(exit_code)

    os.close(writing)
    with os.fdopen(reading) as pipe:
        answer = pipe.read()
    exit_code = os.waitstatus_to_exitcode(os.waitpid(pid, 0)[1])
    if exit_code == 0:
        return answer
    if exit_code in (-signal.SIGKILL, -signal.SIGTERM):  # from outside, which says nothing about the grammar
        sys.exit(1)
    # When memory is refused, Rust aborts and Python raises. A full stack is a segmentation fault.
    return json.dumps(Answer(Verdict.OUT_OF_TIME if exit_code == -signal.SIGPROF else Verdict.OUT_OF_MEMORY))


def _run(task: Task, text: str, tokenizer: LLTokenizer) -> Answer:
    match task:
        case Task.CONVERT:
            return _convert(text)
        case Task.COMPILE:
            return _compile(text, tokenizer)
    grammar, _, start = text.partition("\0")
    matcher = LLMatcher(tokenizer, grammar, log_level=0, limits=LIMITS)
    return Answer(Verdict.GOOD if matcher.consume_tokens(list(start.encode())) else Verdict.INVALID)


def _convert(text: str) -> Answer:
    try:
        return Answer(Verdict.GOOD, any_to_lark(text))
    except MemoryError:
        return Answer(Verdict.OUT_OF_MEMORY)
    except Exception as error:  # the converter raises plain exceptions
        return Answer(Verdict.INVALID, first_line(error)[:MAX_REASON_CHARACTERS])


def _compile(grammar: str, tokenizer: LLTokenizer) -> Answer:
    _options, _, rules = grammar.partition("\n")
    is_one_rule = rules.startswith("start: ") and "\n" not in rules
    if is_one_rule:  # it names no tokens, so its first step can be tried without the model's tokenizer
        matcher = LLMatcher(tokenizer, grammar, log_level=0, limits=LIMITS)
        matcher.compute_bitmask()
        problem = matcher.get_error()
    else:
        problem = LLMatcher.validate_grammar(grammar, limits=LIMITS)
    if not problem:
        return Answer(Verdict.GOOD)
    before_listing = re.split(r"\n *\d+ \||\n<", problem)[0]
    return Answer(Verdict.INVALID, " ".join(before_listing.split())[:MAX_REASON_CHARACTERS])


if __name__ == "__main__":
    main()
