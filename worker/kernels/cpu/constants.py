"""Arguments whose values are compiled into a kernel, like Triton's `constexpr`."""

from typing import Any

from numba import types
from numba.core.typing.templates import AttributeTemplate
from numba.extending import infer_getattr, lower_getattr_generic, models, register_model

from worker.kernels.cpu.llvm import I64


class Constants:
    """The base of frozen dataclasses whose attributes are integer constants in compiled code.

    A kernel is compiled once for each such object that it is given.
    """


class ConstantsType(types.Type):  # type: ignore[misc]
    def __init__(self, value: Constants) -> None:
        self.value = value
        super().__init__(repr(value))


register_model(ConstantsType)(lambda manager, type_: models.PrimitiveModel(manager, type_, I64))


@infer_getattr
class _Attributes(AttributeTemplate):  # type: ignore[misc]
    key = ConstantsType

    def generic_resolve(self, type_: ConstantsType, name: str) -> Any:
        return types.int64


@lower_getattr_generic(ConstantsType)  # type: ignore[untyped-decorator]
def _attribute(context: Any, builder: Any, type_: ConstantsType, value: Any, name: str) -> Any:
    return I64(int(getattr(type_.value, name)))
