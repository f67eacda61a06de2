"""Converts vectors to and from the narrower types in which weights and the KV cache are stored."""

from typing import Any

from llvmlite import ir
from numba import types

from worker.kernels.cpu.llvm import FLOATS, I32, INTS, LANES, Emitter, cpu_has

# numba has no 16-bit floats on a CPU, so a pointer to one of these integer types stands for them.
BFLOAT16 = types.uint16
FLOAT16 = types.Integer("float16_bits", bitwidth=16, signed=False)


def stored_type(element: Any) -> Any:
    """Return the LLVM type of 16 numbers in memory."""
    return FLOATS if element == types.float32 else ir.VectorType(ir.IntType(element.bitwidth), LANES)


def widen(emitter: Emitter, stored: Any, element: Any) -> Any:
    """Convert 16 numbers to float32. bfloat16 must be stored with lane i beside lane i + 8."""
    builder = emitter.builder
    if element == BFLOAT16:
        pairs = builder.bitcast(stored, ir.VectorType(I32, LANES // 2))
        low = builder.shl(pairs, pairs.type(16))
        high = builder.and_(pairs, pairs.type(-1 << 16))
        return builder.bitcast(emitter.shuffle(low, high, range(LANES)), FLOATS)
    if element == FLOAT16:
        return _widen_float16(emitter, stored)
    return stored if element == types.float32 else builder.sitofp(stored, FLOATS)


def _widen_float16(emitter: Emitter, halves: Any) -> Any:
    builder = emitter.builder
    if cpu_has("f16c") or cpu_has("neon"):
        return builder.fpext(builder.bitcast(halves, ir.VectorType(ir.HalfType(), LANES)), FLOATS)
    # Elsewhere LLVM would call a function that numba does not link. So move the bits, and correct the exponent's bias.
    shifted = builder.shl(builder.sext(halves, INTS), INTS(13))
    bits = builder.and_(shifted, INTS(~(0b111 << 28)))  # without the extra copies of the sign
    return builder.fmul(builder.bitcast(bits, FLOATS), FLOATS(2.0 ** (127 - 15)))


def narrow(emitter: Emitter, vector: Any, element: Any) -> Any:
    """Round to integers of this type, in whose range the numbers must be. float32 stays as it is."""
    if element == types.float32:
        return vector
    # The sum has the integers in its lowest bits. Unlike a conversion, that is defined for a NaN.
    bits = emitter.builder.bitcast(emitter.builder.fadd(vector, FLOATS(1.5 * 2**23)), INTS)
    return emitter.builder.trunc(bits, stored_type(element))
