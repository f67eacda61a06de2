"""All the LLVM that the kernels need: vectors of 16 floats, raw pointers and atomic counters.

The operations are portable. LLVM makes a vector one register with AVX-512, two with AVX2, four on Arm.
They exist only inside compiled code, where vectors also have `+ - * /` and pointers have `+`.
"""

import inspect
import operator
from collections.abc import Callable
from typing import Any, Concatenate, NamedTuple, ParamSpec, TypeAlias, TypeVar, cast

from llvmlite import ir
from numba import types
from numba.core import cgutils
from numba.extending import lower_builtin, models, register_model, type_callable

Vector: TypeAlias = Any
Pointer: TypeAlias = Any
P = ParamSpec("P")
R = TypeVar("R")

LANES = 16
# numba has no 16-bit floats on a CPU, so a pointer to one of these integer types stands for them.
BFLOAT16, FLOAT16 = types.uint16, types.int16

_I32, _I64, _F32 = ir.IntType(32), ir.IntType(64), ir.FloatType()
_FLOATS, _INTS = ir.VectorType(_F32, LANES), ir.VectorType(_I32, LANES)


class _VectorType(types.Type):  # type: ignore[misc]
    pass


_VECTOR = _VectorType("vector")
register_model(_VectorType)(lambda manager, type_: models.PrimitiveModel(manager, type_, _FLOATS))


class _Code(NamedTuple):
    """Where an instruction is emitted, and the numba types of its arguments."""

    context: Any
    builder: Any
    types: tuple[Any, ...]

    def call(self, name: str, returns: Any, *args: Any) -> Any:
        signature = ir.FunctionType(returns, [arg.type for arg in args])
        return self.builder.call(cgutils.get_or_insert_function(self.builder.module, signature, name), args)

    def read(self, pointer: Any, type_: Any) -> Any:
        return self.builder.load(self.builder.bitcast(pointer, type_.as_pointer()), align=1, typ=type_)

    def spread(self, value: Any, type_: Any) -> Any:
        """A vector as it is; a number in every lane."""
        if type_ == _VECTOR:
            return value
        number = self.context.cast(self.builder, value, type_, types.float32)
        first = self.builder.insert_element(_FLOATS(None), number, _I32(0))
        return self.builder.shuffle_vector(first, first, _INTS(None))

    def vectors(self, *values: Any) -> list[Any]:
        return [self.spread(value, type_) for value, type_ in zip(values, self.types, strict=True)]


def _instruction(returns: Any) -> Callable[[Callable[Concatenate[_Code, P], R]], Callable[P, R]]:
    """Make a function that emits LLVM callable from compiled code, without its first parameter."""

    def define(emit: Callable[Concatenate[_Code, P], R]) -> Callable[P, R]:
        def result_type(*args: Any) -> Any:
            return returns

        signature = inspect.signature(emit)
        result_type.__signature__ = signature.replace(parameters=[*signature.parameters.values()][1:])  # type: ignore[attr-defined]
        type_callable(emit)(lambda _: result_type)
        lower_builtin(emit, types.VarArg(types.Any))(_lowering(emit))
        return cast(Callable[P, R], emit)

    return define


def _lowering(emit: Callable[..., Any]) -> Callable[..., Any]:
    def lower(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        result = emit(_Code(context, builder, signature.args), *args)
        return context.get_dummy_value() if signature.return_type == types.void else result

    return lower


def _define_arithmetic(function: Any, instruction: str) -> None:
    type_callable(function)(lambda _: lambda a, b: _VECTOR if _VECTOR in (a, b) else None)
    lower = _lowering(lambda code, a, b: getattr(code.builder, instruction)(*code.vectors(a, b)))
    for operands in (_VECTOR, _VECTOR), (_VECTOR, types.Number), (types.Number, _VECTOR):
        lower_builtin(function, *operands)(lower)


_define_arithmetic(operator.add, "fadd")
_define_arithmetic(operator.sub, "fsub")
_define_arithmetic(operator.mul, "fmul")
_define_arithmetic(operator.truediv, "fdiv")
type_callable(operator.add)(lambda _: lambda a, b: a if isinstance(a, types.CPointer) else None)
lower_builtin(operator.add, types.CPointer, types.Integer)(
    _lowering(lambda code, pointer, offset: code.builder.gep(pointer, [offset]))
)


@_instruction(_VECTOR)
def splat(code: _Code, number: float) -> Vector:
    return code.vectors(number)[0]


@_instruction(_VECTOR)
def load(code: _Code, pointer: Pointer) -> Vector:
    """Read 16 numbers as float32. bfloat16 must be stored with lane i beside lane i + 8."""
    builder, element = code.builder, code.types[0].dtype
    if element == FLOAT16:
        return builder.fpext(code.read(pointer, ir.VectorType(ir.HalfType(), LANES)), _FLOATS)
    if element == BFLOAT16:
        pairs = code.read(pointer, ir.VectorType(_I32, LANES // 2))
        low, high = builder.shl(pairs, pairs.type(16)), builder.and_(pairs, pairs.type(-1 << 16))
        return builder.bitcast(builder.shuffle_vector(low, high, _INTS(list(range(LANES)))), _FLOATS)
    return code.read(pointer, _FLOATS)


@_instruction(types.void)
def store(code: _Code, pointer: Pointer, vector: Vector) -> None:
    code.builder.store(vector, code.builder.bitcast(pointer, _FLOATS.as_pointer()), align=1)


@_instruction(types.void)
def prefetch(code: _Code, pointer: Pointer) -> None:
    """Start a read. Any address is safe."""
    address = code.builder.bitcast(pointer, cgutils.voidptr_t)
    code.call("llvm.prefetch.p0", ir.VoidType(), address, _I32(0), _I32(3), _I32(1))


@_instruction(types.CPointer(types.float32))
def scratch(code: _Code, count: int) -> Pointer:
    """Uninitialized floats that last until the calling function returns."""
    memory = code.builder.alloca(_F32, count)
    memory.align = 4 * LANES
    return memory


@_instruction(types.float32)
def lane(code: _Code, vector: Vector, index: int) -> Any:
    return code.builder.extract_element(vector, index)


@_instruction(_VECTOR)
def lane_numbers(code: _Code) -> Vector:
    return _FLOATS([float(index) for index in range(LANES)])


@_instruction(_VECTOR)
def fma(code: _Code, a: Vector, b: Vector, c: Vector) -> Vector:
    """`a * b + c`."""
    return code.call("llvm.fmuladd.v16f32", _FLOATS, *code.vectors(a, b, c))


@_instruction(_VECTOR)
def if_less(code: _Code, a: Vector, b: Vector, then: Vector, otherwise: Vector) -> Vector:
    a, b, then, otherwise = code.vectors(a, b, then, otherwise)
    return code.builder.select(code.builder.fcmp_ordered("<", a, b), then, otherwise)


@_instruction(_VECTOR)
def rotate(code: _Code, vector: Vector, distance: int) -> Vector:
    """Lane i gets lane i + distance, which must be a constant."""
    order = [(index + distance.constant) % LANES for index in range(LANES)]  # type: ignore[attr-defined]
    return code.builder.shuffle_vector(vector, vector, _INTS(order))


@_instruction(_VECTOR)
def to_exponent(code: _Code, vector: Vector) -> Vector:
    """Move the lowest bits of each number into its exponent."""
    return code.builder.bitcast(code.builder.shl(code.builder.bitcast(vector, _INTS), _INTS(23)), _FLOATS)


@_instruction(types.int64)
def atomic_read(code: _Code, counter: Pointer) -> Any:
    return code.builder.load_atomic(counter, "acquire", 8, typ=_I64)


@_instruction(types.int64)
def atomic_add(code: _Code, counter: Pointer, amount: int) -> Any:
    """Returns the count before the addition."""
    return code.builder.atomic_rmw("add", counter, amount, "acq_rel")


@_instruction(types.void)
def call_kernel(code: _Code, address: int, arguments: Pointer, task: int) -> None:
    kernel = ir.FunctionType(ir.VoidType(), [arguments.type, _I64])
    code.builder.call(code.builder.inttoptr(address, kernel.as_pointer()), [arguments, task])


@_instruction(types.void)
def sleep_us(code: _Code, duration: int) -> None:
    code.call("usleep", _I32, code.builder.trunc(duration, _I32))
