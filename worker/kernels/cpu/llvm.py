"""Gives compiled code a vector type, and a way to emit LLVM's instructions."""

import inspect
from collections.abc import Callable, Iterable
from typing import Any, Concatenate, NamedTuple, ParamSpec, TypeVar, cast

from llvmlite import ir
from numba import types
from numba.core import cgutils
from numba.extending import lower_builtin, models, register_model, type_callable

P = ParamSpec("P")
R = TypeVar("R")

LANES = 16

I16, I32, I64, F32 = ir.IntType(16), ir.IntType(32), ir.IntType(64), ir.FloatType()
FLOATS, INTS = ir.VectorType(F32, LANES), ir.VectorType(I32, LANES)


class _VectorType(types.Type):  # type: ignore[misc]
    pass


VECTOR = _VectorType("vector")
register_model(_VectorType)(lambda manager, type_: models.PrimitiveModel(manager, type_, FLOATS))


class Code(NamedTuple):
    """Where an instruction is emitted, and the numba types of its arguments."""

    context: Any
    builder: Any
    types: tuple[Any, ...]

    def call(self, name: str, returns: Any, *args: Any) -> Any:
        signature = ir.FunctionType(returns, [arg.type for arg in args])
        return self.builder.call(cgutils.get_or_insert_function(self.builder.module, signature, name), args)

    def has(self, feature: str) -> bool:
        """Whether the CPU that we compile for has it."""
        return f"+{feature}" in self.context.codegen().magic_tuple()[2].split(",")

    def pick(self, a: Any, b: Any, lanes: Iterable[int]) -> Any:
        """Some lanes of `a` and `b`, numbered through both."""
        order = list(lanes)
        return self.builder.shuffle_vector(a, b, ir.VectorType(I32, len(order))(order))

    def everywhere(self, number: Any, num_lanes: int = LANES) -> Any:
        first = self.builder.insert_element(ir.VectorType(number.type, num_lanes)(None), number, I32(0))
        return self.pick(first, first, [0] * num_lanes)

    def read(self, pointer: Any, type_: Any) -> Any:
        return self.builder.load(self.builder.bitcast(pointer, type_.as_pointer()), align=1, typ=type_)

    def spread(self, value: Any, type_: Any) -> Any:
        """A vector as it is; a number in every lane."""
        if type_ == VECTOR:
            return value
        return self.everywhere(self.context.cast(self.builder, value, type_, types.float32))

    def vectors(self, *values: Any) -> list[Any]:
        return [self.spread(value, type_) for value, type_ in zip(values, self.types, strict=True)]


def instruction(returns: Any) -> Callable[[Callable[Concatenate[Code, P], R]], Callable[P, R]]:
    """Make a function that emits LLVM callable from compiled code, without its first parameter."""

    def define(emit: Callable[Concatenate[Code, P], R]) -> Callable[P, R]:
        def result_type(*args: Any) -> Any:
            return returns

        signature = inspect.signature(emit)
        result_type.__signature__ = signature.replace(parameters=[*signature.parameters.values()][1:])  # type: ignore[attr-defined]
        type_callable(emit)(lambda _: result_type)
        lower_builtin(emit, types.VarArg(types.Any))(lowering(emit))
        return cast(Callable[P, R], emit)

    return define


def lowering(emit: Callable[..., Any]) -> Callable[..., Any]:
    def lower(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        result = emit(Code(context, builder, signature.args), *args)
        return context.get_dummy_value() if signature.return_type == types.void else result

    return lower
