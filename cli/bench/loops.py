"""Bare loops that keep a CPU's memory or its arithmetic units as busy as they can be.

They are compiled and run like the `cpu` kernels, with the same instructions and none of the other work.
"""

from collections.abc import Callable
from typing import NamedTuple

import torch
from torch import Tensor

from worker.kernels.cpu.dots import dot
from worker.kernels.cpu.encodings import BFLOAT16_IN_12_BITS, Encoding
from worker.kernels.cpu.llvm import LANES
from worker.kernels.cpu.program import Program
from worker.kernels.cpu.vector import Pointer, fma, load, prefetch, scratch, splat, store

LINE_WORDS = 16  # 32-bit words in a cache line
MAX_TASK_WORDS = 2**18
MIN_READ_BYTES = 2**26  # a smaller buffer is read several times, so that starting the threads counts for little
MAX_PASSES = 1024
# Which of these is fastest depends on the CPU's own prefetcher.
STREAM_COUNTS = 1, 3, 6
PREFETCH_WORDS = 0, 256, 1024

# Independent sums hide an instruction's latency. AVX2 has registers for 6 vectors, and AVX-512 needs more than 6.
SUM_COUNTS = 6, 12
ROUNDS_PER_TASK = 20_000
TASKS_PER_THREAD = 64

Kernel = Callable[[Pointer, int], None]


class Loop(NamedTuple):
    program: Program
    amount: int  # the bytes that one run reads, or the operations that it does
    tensors: tuple[Tensor, ...]  # keeps alive the memory that the program points into


class ReadArgs(NamedTuple):
    words: Pointer
    out: Pointer
    num_streams: int  # the places that a task reads at once
    stream_words: int
    prefetch_words: int


class ArithmeticArgs(NamedTuple):
    factors: Pointer
    out: Pointer
    num_rounds: int
    encoding: Encoding = BFLOAT16_IN_12_BITS  # any whose inputs have 16 bits


def reading_loops(words: Tensor, num_threads: int) -> list[Loop]:
    """Build a loop for each way of streaming through a buffer of int32."""
    num_tasks = max(num_threads, len(words) // MAX_TASK_WORDS)
    num_passes = min(1 + MIN_READ_BYTES // words.nbytes, MAX_PASSES)
    out = torch.zeros(num_tasks * LINE_WORDS, dtype=torch.int32)
    loops = []
    for num_streams in STREAM_COUNTS:
        stream_lines = len(words) // (num_tasks * num_streams * LINE_WORDS)
        stream_words = stream_lines * LINE_WORDS
        pass_bytes = num_tasks * num_streams * stream_words * words.itemsize
        for prefetch_words in PREFETCH_WORDS:
            program = Program()
            for _ in range(num_passes):
                program.add(_read, ReadArgs(words, out, num_streams, stream_words, prefetch_words), num_tasks)
            loops.append(Loop(program, num_passes * pass_bytes, (words, out)))
    return loops


def _read(arguments: Pointer, task: int) -> None:
    """Sum one word of each cache line, which makes the CPU fetch the whole line."""
    op: ReadArgs = arguments[0]
    first = op.words + task * op.num_streams * op.stream_words
    total = 0
    for offset in range(0, op.stream_words, LINE_WORDS):
        for stream in range(op.num_streams):
            line = first + stream * op.stream_words + offset
            prefetch(line + op.prefetch_words)
            total += line[0]
    op.out[task * LINE_WORDS] = total


def arithmetic_loops(num_threads: int, *, integer: bool) -> list[Loop]:
    """Build loops of float32 fused multiply-adds, or of dot products of 16-bit integers."""
    num_tasks = TASKS_PER_THREAD * num_threads
    products_per_lane = 2 if integer else 1
    factors = torch.full((LANES,), 0.5)
    loops = []
    for num_sums in SUM_COUNTS:
        out = torch.zeros(num_tasks * num_sums * LANES)
        program = Program()
        program.add(_ARITHMETIC[num_sums, integer], ArithmeticArgs(factors, out, ROUNDS_PER_TASK), num_tasks)
        num_products = num_tasks * ROUNDS_PER_TASK * num_sums * LANES * products_per_lane
        loops.append(Loop(program, 2 * num_products, (factors, out)))  # a product counts with its addition
    return loops


def _make_arithmetic(num_sums: int, integer: bool) -> Kernel:
    """Build a kernel in which the number of sums is a constant, so that they stay in registers."""

    def arithmetic(arguments: Pointer, task: int) -> None:
        op: ArithmeticArgs = arguments[0]
        factor = load(op.factors)
        sums = scratch(num_sums * LANES)
        # Each sum starts differently and is its own next operand, so the compiler can neither merge nor hoist any work.
        for index in range(num_sums):
            store(sums + index * LANES, factor + splat(index))
        for _ in range(op.num_rounds):
            for index in range(num_sums):
                total = load(sums + index * LANES)
                total = dot(op.factors, total, total, op.encoding) if integer else fma(total, factor, factor)
                store(sums + index * LANES, total)
        for index in range(num_sums):
            store(op.out + (task * num_sums + index) * LANES, load(sums + index * LANES))

    return arithmetic


_ARITHMETIC = {(count, integer): _make_arithmetic(count, integer) for count in SUM_COUNTS for integer in (False, True)}
