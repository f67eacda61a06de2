"""Vectors of 16 floats, raw pointers and atomic counters.

The operations are portable. LLVM makes a vector one register with AVX-512, two with AVX2, four on Arm.
They exist only inside compiled code, where vectors also have `+ - * /` and pointers have `+`.
"""

import operator
from typing import Any, TypeAlias

from llvmlite import ir
from numba import types
from numba.core import cgutils
from numba.extending import lower_builtin, type_callable

from worker.kernels.cpu.llvm import F32, FLOATS, I32, I64, INTS, LANES, VECTOR, Emitter, instruction, lowering
from worker.kernels.cpu.narrow import narrow, stored_type, widen

Vector: TypeAlias = Any
Pointer: TypeAlias = Any


def _define_arithmetic(function: Any, llvm_name: str) -> None:
    """Define an operator for two vectors, and for a vector and a number in either order."""

    def result_type(a: Any, b: Any) -> Any:
        return VECTOR if VECTOR in (a, b) else None

    def emit(emitter: Emitter, a: Any, b: Any) -> Any:
        return getattr(emitter.builder, llvm_name)(*emitter.vectors(a, b))

    type_callable(function)(lambda _: result_type)
    for operands in (VECTOR, VECTOR), (VECTOR, types.Number), (types.Number, VECTOR):
        lower_builtin(function, *operands)(lowering(emit))


def _define_pointer_addition() -> None:
    """Define `pointer + offset`, which counts in elements, as C does."""

    def result_type(a: Any, b: Any) -> Any:
        return a if isinstance(a, types.CPointer) else None

    def emit(emitter: Emitter, pointer: Any, offset: Any) -> Any:
        return emitter.builder.gep(pointer, [offset])

    type_callable(operator.add)(lambda _: result_type)
    lower_builtin(operator.add, types.CPointer, types.Integer)(lowering(emit))


_define_arithmetic(operator.add, "fadd")
_define_arithmetic(operator.sub, "fsub")
_define_arithmetic(operator.mul, "fmul")
_define_arithmetic(operator.truediv, "fdiv")
_define_pointer_addition()


@instruction(VECTOR)
def splat(emitter: Emitter, number: float) -> Vector:
    """Put a number in every lane."""
    return emitter.vectors(number)[0]


@instruction(VECTOR)
def load(emitter: Emitter, pointer: Pointer) -> Vector:
    """Read 16 numbers as float32."""
    element = emitter.types[0].dtype
    return widen(emitter, emitter.read(pointer, stored_type(element)), element)


@instruction(types.void)
def store(emitter: Emitter, pointer: Pointer, vector: Vector) -> None:
    """Write 16 numbers, rounded to the pointer's type."""
    emitter.write(pointer, narrow(emitter, vector, emitter.types[0].dtype))


@instruction(types.void)
def store_column(emitter: Emitter, pointer: Pointer, vector: Vector) -> None:
    """As `store`, but to the same lane of 16 consecutive vectors."""
    builder = emitter.builder
    numbers = narrow(emitter, vector, emitter.types[0].dtype)
    for row in range(LANES):
        emitter.write(builder.gep(pointer, [I64(row * LANES)]), builder.extract_element(numbers, I32(row)))


@instruction(types.int64)
def largest_integer(emitter: Emitter, pointer: Pointer) -> Any:
    """Return the largest number of a pointer's type, or 0 if that is float32."""
    element = emitter.types[0].dtype
    return I64(0 if element == types.float32 else element.maxval)


@instruction(types.CPointer(types.float32))
def as_floats(emitter: Emitter, pointer: Pointer) -> Pointer:
    return emitter.builder.bitcast(pointer, F32.as_pointer())


@instruction(types.void)
def prefetch(emitter: Emitter, pointer: Pointer) -> None:
    """Start to bring an address into the cache. Any address is safe."""
    address = emitter.builder.bitcast(pointer, cgutils.voidptr_t)
    emitter.call("llvm.prefetch.p0", ir.VoidType(), address, I32(0), I32(3), I32(1))


@instruction(types.CPointer(types.float32))
def scratch(emitter: Emitter, count: int) -> Pointer:
    """Allocate uninitialized floats on the stack. They last until the calling function returns."""
    memory = emitter.builder.alloca(F32, count)
    memory.align = 4 * LANES
    return memory


@instruction(lambda pointer, count: pointer)
def scratch_like(emitter: Emitter, pointer: Pointer, count: int) -> Pointer:
    """As `scratch`, for numbers of a pointer's type."""
    memory = emitter.builder.alloca(stored_type(emitter.types[0].dtype).element, count)
    memory.align = 4 * LANES
    return memory


@instruction(types.CPointer(types.int64))
def integer_scratch(emitter: Emitter, count: int) -> Pointer:
    return emitter.builder.alloca(I64, count)


@instruction(types.void)
def transpose(emitter: Emitter, source: Pointer, out: Pointer) -> None:
    """Write the transpose of 16 consecutive vectors. Four perfect shuffles swap a number's row and column."""
    builder = emitter.builder
    half = LANES // 2
    row_type = stored_type(emitter.types[0].dtype)
    rows = [emitter.read(builder.gep(source, [I64(row * LANES)]), row_type) for row in range(LANES)]
    interleavings = [[first + index // 2 + index % 2 * LANES for index in range(LANES)] for first in (0, half)]
    for _ in range(4):
        rows = [emitter.shuffle(rows[row], rows[row + half], lanes) for row in range(half) for lanes in interleavings]
    for row, vector in enumerate(rows):
        emitter.write(builder.gep(out, [I64(row * LANES)]), vector)


@instruction(types.float32)
def lane(emitter: Emitter, vector: Vector, index: int) -> Any:
    return emitter.builder.extract_element(vector, index)


@instruction(VECTOR)
def lane_numbers(emitter: Emitter) -> Vector:
    return FLOATS([float(index) for index in range(LANES)])


@instruction(VECTOR)
def fma(emitter: Emitter, a: Vector, b: Vector, c: Vector) -> Vector:
    """Compute `a * b + c`."""
    return emitter.call("llvm.fmuladd.v16f32", FLOATS, *emitter.vectors(a, b, c))


@instruction(VECTOR)
def if_less(emitter: Emitter, a: Vector, b: Vector, then: Vector, otherwise: Vector) -> Vector:
    """Take `then` in the lanes where `a < b`, and `otherwise` in the rest, which include those with a NaN."""
    a, b, then, otherwise = emitter.vectors(a, b, then, otherwise)
    return emitter.builder.select(emitter.builder.fcmp_ordered("<", a, b), then, otherwise)


@instruction(VECTOR)
def rotate(emitter: Emitter, vector: Vector, distance: int) -> Vector:
    """Move lane `i + distance` to lane `i`, wrapping around. The distance must be a constant."""
    shift = distance.constant  # type: ignore[attr-defined]
    return emitter.shuffle(vector, vector, [(index + shift) % LANES for index in range(LANES)])


@instruction(VECTOR)
def to_exponent(emitter: Emitter, vector: Vector) -> Vector:
    """Move the lowest bits of each number into its exponent."""
    return emitter.builder.bitcast(emitter.builder.shl(emitter.builder.bitcast(vector, INTS), INTS(23)), FLOATS)


@instruction(types.int64)
def atomic_read(emitter: Emitter, counter: Pointer) -> Any:
    return emitter.builder.load_atomic(counter, "acquire", 8, typ=I64)


@instruction(types.int64)
def atomic_add(emitter: Emitter, counter: Pointer, amount: int) -> Any:
    """Add to a counter, and return its count from before the addition."""
    return emitter.builder.atomic_rmw("add", counter, amount, "acq_rel")


@instruction(types.void)
def call_kernel(emitter: Emitter, address: int, arguments: Pointer, task: int) -> None:
    kernel = ir.FunctionType(ir.VoidType(), [arguments.type, I64])
    emitter.builder.call(emitter.builder.inttoptr(address, kernel.as_pointer()), [arguments, task])


@instruction(types.void)
def sleep_us(emitter: Emitter, duration: int) -> None:
    emitter.call("usleep", I32, emitter.builder.trunc(duration, I32))
