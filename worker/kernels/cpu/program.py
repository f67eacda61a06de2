"""A recorded forward pass, like a CUDA graph: a list of kernel calls that compiled code can walk with no Python."""

import struct
from collections.abc import Callable
from functools import cache
from typing import Any

import torch
from numba import types
from torch import Tensor

from worker.kernels.cpu.compiler import c_function
from worker.kernels.cpu.constants import Constants, ConstantsType
from worker.kernels.cpu.narrow import BFLOAT16, FLOAT16

# A call is this many 8-byte words: the kernel's address, its number of tasks, and its arguments as a C struct.
CALL_WORDS = 32
CALL_BYTES = 8 * CALL_WORDS
KERNEL = 0
NUM_TASKS = 1
ARGUMENTS = 2

_POINTERS = {
    torch.float32: types.CPointer(types.float32),
    torch.int32: types.CPointer(types.int32),
    torch.int16: types.CPointer(types.int16),
    torch.int8: types.CPointer(types.int8),
    torch.uint8: types.CPointer(types.uint8),
    torch.bfloat16: types.CPointer(BFLOAT16),
    torch.float16: types.CPointer(FLOAT16),
}
_pack_integer = struct.Struct("q").pack


class Program:
    """A list of kernel calls. It holds addresses only, so whoever records a tensor must keep it alive."""

    def __init__(self) -> None:
        self.code = bytearray()

    def __len__(self) -> int:
        return len(self.code) // CALL_BYTES

    def add(self, kernel: Callable[[Any, int], None], arguments: tuple[Any, ...], num_tasks: int) -> None:
        """Record `kernel(arguments, task)` for each task. The tasks may run in any order, and at once."""
        words: list[bytes] = []
        address = _address(kernel, _flatten(arguments, words))
        call = struct.pack("qq", address, num_tasks) + b"".join(words)
        assert len(call) <= CALL_BYTES
        self.code += call.ljust(CALL_BYTES, b"\0")


def _flatten(value: Any, words: list[bytes]) -> Any:
    """Lay a value out in `words` as a C struct, in which each pointer, float and integer has 8 bytes.

    Return a key that decides its numba type, and is cheaper to make than that type.
    """
    if isinstance(value, int):
        words.append(_pack_integer(value))
        return int
    if isinstance(value, tuple):
        return type(value), tuple([_flatten(field, words) for field in value])
    if isinstance(value, Tensor):
        assert value.is_contiguous()
        words.append(_pack_integer(value.data_ptr()))
        return value.dtype
    if isinstance(value, float):
        words.append(struct.pack("d", value))
        return float
    assert isinstance(value, Constants)
    words.append(bytes(8))
    return value


def _numba_type(layout: Any) -> Any:
    if isinstance(layout, tuple):
        cls, fields = layout
        return types.NamedTuple(tuple(map(_numba_type, fields)), cls)
    if isinstance(layout, torch.dtype):
        return _POINTERS[layout]
    if isinstance(layout, Constants):
        return ConstantsType(layout)
    return types.float64 if layout is float else types.int64


@cache
def _address(kernel: Callable[[Any, int], None], layout: Any) -> int:
    """Compile a kernel for arguments of this layout, and return the address of its machine code."""
    arguments_type = types.CPointer(_numba_type(layout))
    return int(c_function(kernel, arguments_type, types.int64).address)
