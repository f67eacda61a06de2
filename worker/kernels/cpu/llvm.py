"""Gives compiled code a vector type, and a way to emit LLVM's instructions."""

import inspect
from collections.abc import Callable, Iterable
from typing import Any, Concatenate, NamedTuple, ParamSpec, TypeVar, cast

from llvmlite import ir
from numba import types
from numba.core import cgutils
from numba.core.registry import cpu_target
from numba.extending import lower_builtin, models, register_model, type_callable

P = ParamSpec("P")
R = TypeVar("R")

LANES = 16  # the numbers in a vector

I8 = ir.IntType(8)
I16 = ir.IntType(16)
I32 = ir.IntType(32)
I64 = ir.IntType(64)
F32 = ir.FloatType()
FLOATS = ir.VectorType(F32, LANES)
INTS = ir.VectorType(I32, LANES)
SHORTS = ir.VectorType(I16, 2 * LANES)
BYTES = ir.VectorType(I8, 4 * LANES)


class _VectorType(types.Type):  # type: ignore[misc]
    pass


VECTOR = _VectorType("vector")
register_model(_VectorType)(lambda manager, type_: models.PrimitiveModel(manager, type_, FLOATS))


def cpu_has(feature: str) -> bool:
    """Say whether the CPU that we compile for has a feature, such as `avx2`."""
    _triple, _cpu_name, features = cpu_target.target_context.codegen().magic_tuple()
    return f"+{feature}" in features.split(",")


class Emitter(NamedTuple):
    """Emits LLVM at one call of an instruction. `types` are the numba types of that call's arguments."""

    context: Any
    builder: Any
    types: tuple[Any, ...]

    def call(self, name: str, returns: Any, *args: Any) -> Any:
        """Call an LLVM intrinsic or a C function."""
        signature = ir.FunctionType(returns, [arg.type for arg in args])
        return self.builder.call(cgutils.get_or_insert_function(self.builder.module, signature, name), args)

    def by_register(self, emit: Callable[..., Any], *vectors: Any) -> Any:
        """Apply an x86 instruction to whole vectors with AVX-512, and otherwise to each half."""
        if cpu_has("avx512bw"):
            return emit(*vectors)
        count = vectors[0].type.count
        halves = range(count // 2), range(count // 2, count)
        low, high = (emit(*(self.shuffle(vector, vector, lanes) for vector in vectors)) for lanes in halves)
        return self.shuffle(low, high, range(2 * low.type.count))

    def on_bytes(self, avx2_name: str, avx512_name: str, result_element: Any, a: Any, b: Any) -> Any:
        """Call an x86 intrinsic that takes two vectors of bytes."""
        name = avx512_name if cpu_has("avx512bw") else avx2_name

        def emit(a: Any, b: Any) -> Any:
            returns = ir.VectorType(result_element, 8 * a.type.count // result_element.width)
            return self.call(f"llvm.x86.{name}", returns, a, b)

        return self.by_register(emit, self.builder.bitcast(a, BYTES), self.builder.bitcast(b, BYTES))

    def shuffle(self, a: Any, b: Any, lanes: Iterable[int]) -> Any:
        """Make a vector of some lanes of `a` and `b`, which are numbered through both."""
        indices = list(lanes)
        return self.builder.shuffle_vector(a, b, ir.VectorType(I32, len(indices))(indices))

    def broadcast(self, number: Any, num_lanes: int = LANES) -> Any:
        first = self.builder.insert_element(ir.VectorType(number.type, num_lanes)(None), number, I32(0))
        return self.shuffle(first, first, [0] * num_lanes)

    def read(self, pointer: Any, type_: Any) -> Any:
        """Load a value of an LLVM type from a pointer of any type and alignment."""
        return self.builder.load(self.builder.bitcast(pointer, type_.as_pointer()), align=1, typ=type_)

    def write(self, pointer: Any, value: Any) -> None:
        self.builder.store(value, self.builder.bitcast(pointer, value.type.as_pointer()), align=1)

    def as_vector(self, value: Any, type_: Any) -> Any:
        """Return a vector as it is, or broadcast a number to every lane."""
        if type_ == VECTOR:
            return value
        return self.broadcast(self.context.cast(self.builder, value, type_, types.float32))

    def vectors(self, *values: Any) -> list[Any]:
        """Return all of the instruction's arguments as vectors."""
        return [self.as_vector(value, type_) for value, type_ in zip(values, self.types, strict=True)]


def instruction(returns: Any) -> Callable[[Callable[Concatenate[Emitter, P], R]], Callable[P, R]]:
    """Make a function that emits LLVM callable from compiled code, without its first parameter.

    `returns` is the numba type of its result, or a function from those of its arguments to that.
    """

    def define(emit: Callable[Concatenate[Emitter, P], R]) -> Callable[P, R]:
        def result_type(*args: Any) -> Any:
            return returns if isinstance(returns, types.Type) else returns(*args)

        signature = inspect.signature(emit)
        _emitter, *parameters = signature.parameters.values()
        result_type.__signature__ = signature.replace(parameters=parameters)  # type: ignore[attr-defined]
        type_callable(emit)(lambda _: result_type)
        lower_builtin(emit, types.VarArg(types.Any))(lowering(emit))
        return cast(Callable[P, R], emit)

    return define


def lowering(emit: Callable[..., Any]) -> Callable[..., Any]:
    """Adapt a function that emits LLVM to the form that numba's `lower_builtin` takes."""

    def lower(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        result = emit(Emitter(context, builder, signature.args), *args)
        return context.get_dummy_value() if signature.return_type == types.void else result

    return lower
