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

from worker.kernels.cpu.llvm import F32, FLOATS, I16, I32, I64, INTS, LANES, VECTOR, Code, instruction, lowering

Vector: TypeAlias = Any
Pointer: TypeAlias = Any

# numba has no 16-bit floats on a CPU, so a pointer to one of these integer types stands for them.
BFLOAT16, FLOAT16 = types.uint16, types.int16


def _define_arithmetic(function: Any, name: str) -> None:
    type_callable(function)(lambda _: lambda a, b: VECTOR if VECTOR in (a, b) else None)
    lower = lowering(lambda code, a, b: getattr(code.builder, name)(*code.vectors(a, b)))
    for operands in (VECTOR, VECTOR), (VECTOR, types.Number), (types.Number, VECTOR):
        lower_builtin(function, *operands)(lower)


_define_arithmetic(operator.add, "fadd")
_define_arithmetic(operator.sub, "fsub")
_define_arithmetic(operator.mul, "fmul")
_define_arithmetic(operator.truediv, "fdiv")
type_callable(operator.add)(lambda _: lambda a, b: a if isinstance(a, types.CPointer) else None)
lower_builtin(operator.add, types.CPointer, types.Integer)(
    lowering(lambda code, pointer, offset: code.builder.gep(pointer, [offset]))
)


@instruction(VECTOR)
def splat(code: Code, number: float) -> Vector:
    return code.vectors(number)[0]


@instruction(VECTOR)
def load(code: Code, pointer: Pointer) -> Vector:
    """Read 16 numbers as float32. bfloat16 must be stored with lane i beside lane i + 8."""
    builder, element = code.builder, code.types[0].dtype
    if element == FLOAT16:
        return _widen(code, code.read(pointer, ir.VectorType(I16, LANES)))
    if element == BFLOAT16:
        pairs = code.read(pointer, ir.VectorType(I32, LANES // 2))
        low, high = builder.shl(pairs, pairs.type(16)), builder.and_(pairs, pairs.type(-1 << 16))
        return builder.bitcast(code.pick(low, high, range(LANES)), FLOATS)
    return code.read(pointer, FLOATS)


def _widen(code: Code, halves: Any) -> Any:
    builder = code.builder
    if code.has("f16c") or code.has("neon"):
        return builder.fpext(builder.bitcast(halves, ir.VectorType(ir.HalfType(), LANES)), FLOATS)
    # Elsewhere LLVM would call a function that numba does not link. So move the bits, and mend the exponent's bias.
    bits = builder.and_(builder.shl(builder.sext(halves, INTS), INTS(13)), INTS(~(0b111 << 28)))
    return builder.fmul(builder.bitcast(bits, FLOATS), FLOATS(2.0 ** (127 - 15)))


@instruction(types.void)
def store(code: Code, pointer: Pointer, vector: Vector) -> None:
    code.builder.store(vector, code.builder.bitcast(pointer, FLOATS.as_pointer()), align=1)


@instruction(types.void)
def prefetch(code: Code, pointer: Pointer) -> None:
    """Start a read. Any address is safe."""
    address = code.builder.bitcast(pointer, cgutils.voidptr_t)
    code.call("llvm.prefetch.p0", ir.VoidType(), address, I32(0), I32(3), I32(1))


@instruction(types.CPointer(types.float32))
def scratch(code: Code, count: int) -> Pointer:
    """Uninitialized floats that last until the calling function returns."""
    memory = code.builder.alloca(F32, count)
    memory.align = 4 * LANES
    return memory


@instruction(types.float32)
def lane(code: Code, vector: Vector, index: int) -> Any:
    return code.builder.extract_element(vector, index)


@instruction(VECTOR)
def lane_numbers(code: Code) -> Vector:
    return FLOATS([float(index) for index in range(LANES)])


@instruction(VECTOR)
def fma(code: Code, a: Vector, b: Vector, c: Vector) -> Vector:
    """`a * b + c`."""
    return code.call("llvm.fmuladd.v16f32", FLOATS, *code.vectors(a, b, c))


@instruction(VECTOR)
def if_less(code: Code, a: Vector, b: Vector, then: Vector, otherwise: Vector) -> Vector:
    a, b, then, otherwise = code.vectors(a, b, then, otherwise)
    return code.builder.select(code.builder.fcmp_ordered("<", a, b), then, otherwise)


@instruction(VECTOR)
def rotate(code: Code, vector: Vector, distance: int) -> Vector:
    """Lane i gets lane i + distance, which must be a constant."""
    return code.pick(vector, vector, ((index + distance.constant) % LANES for index in range(LANES)))  # type: ignore[attr-defined]


@instruction(VECTOR)
def to_exponent(code: Code, vector: Vector) -> Vector:
    """Move the lowest bits of each number into its exponent."""
    return code.builder.bitcast(code.builder.shl(code.builder.bitcast(vector, INTS), INTS(23)), FLOATS)


@instruction(types.int64)
def atomic_read(code: Code, counter: Pointer) -> Any:
    return code.builder.load_atomic(counter, "acquire", 8, typ=I64)


@instruction(types.int64)
def atomic_add(code: Code, counter: Pointer, amount: int) -> Any:
    """Returns the count before the addition."""
    return code.builder.atomic_rmw("add", counter, amount, "acq_rel")


@instruction(types.void)
def call_kernel(code: Code, address: int, arguments: Pointer, task: int) -> None:
    kernel = ir.FunctionType(ir.VoidType(), [arguments.type, I64])
    code.builder.call(code.builder.inttoptr(address, kernel.as_pointer()), [arguments, task])


@instruction(types.void)
def sleep_us(code: Code, duration: int) -> None:
    code.call("usleep", I32, code.builder.trunc(duration, I32))
