"""Converts vectors to and from the floats of 16 and 8 bits in which weights and the KV cache are stored."""

from typing import Any

from llvmlite import ir
from numba import types

from worker.kernels.cpu.llvm import F32, FLOATS, I8, I16, I32, INTS, LANES, Emitter, cpu_has

# numba has no such floats on a CPU, so a pointer to one of these types stands for each.
BFLOAT16 = types.uint16
FLOAT16 = types.int16
E4M3 = types.int8
E5M2 = types.uint8

SHORT_LANES = ir.VectorType(I16, LANES)
BYTE_LANES = ir.VectorType(I8, LANES)
HALVES = ir.VectorType(ir.HalfType(), LANES)
LARGEST = {FLOAT16: 65504.0, E4M3: 448.0, E5M2: 57344.0}
# E5M2 is the high byte of a float16. So is E4M3, but for its exponent's top bit, once it is divided by this.
E4M3_FACTOR = 256.0


def stored_type(element: Any) -> Any:
    """Return the LLVM type of 16 numbers in memory."""
    if element == types.float32:
        return ir.VectorType(F32, LANES)
    return SHORT_LANES if element in (BFLOAT16, FLOAT16) else BYTE_LANES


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
    if element == E5M2:
        return _widen_float16(emitter, builder.shl(builder.zext(stored, SHORT_LANES), SHORT_LANES(8)))
    if element == E4M3:
        shifted = builder.shl(builder.sext(stored, SHORT_LANES), SHORT_LANES(7))
        halves = builder.and_(shifted, SHORT_LANES(~(1 << 14)))  # without the second copy of the sign
        return builder.fmul(_widen_float16(emitter, halves), FLOATS(E4M3_FACTOR))
    return stored


def _widen_float16(emitter: Emitter, halves: Any) -> Any:
    builder = emitter.builder
    if cpu_has("f16c") or cpu_has("neon"):
        return builder.fpext(builder.bitcast(halves, HALVES), FLOATS)
    # Elsewhere LLVM would call a function that numba does not link. So move the bits, and correct the exponent's bias.
    shifted = builder.shl(builder.sext(halves, INTS), INTS(13))
    bits = builder.and_(shifted, INTS(~(0b111 << 28)))  # without the extra copies of the sign
    return builder.fmul(builder.bitcast(bits, FLOATS), FLOATS(2.0 ** (127 - 15)))


def narrow(emitter: Emitter, vector: Any, element: Any) -> Any:
    """Round float32 to one of the KV cache's types. What is too large for it becomes its largest number."""
    builder = emitter.builder
    if element == types.float32:
        return vector
    for comparison, limit in (">", LARGEST[element]), ("<", -LARGEST[element]):
        vector = builder.select(builder.fcmp_ordered(comparison, vector, FLOATS(limit)), FLOATS(limit), vector)

    # With the exponent's bias corrected, the wanted bits lie just below those of float32's exponent that are now 0.
    exponent_bits, fraction_bits = {FLOAT16: (5, 10), E4M3: (4, 3), E5M2: (5, 2)}[element]
    bias = 2 ** (exponent_bits - 1) - 1
    bits = builder.bitcast(builder.fmul(vector, FLOATS(2.0 ** (bias - 127))), INTS)
    lost_bits = 23 - fraction_bits
    is_odd = builder.and_(builder.lshr(bits, INTS(lost_bits)), INTS(1))
    rounded = builder.add(bits, builder.add(is_odd, INTS(2 ** (lost_bits - 1) - 1)))  # ties go to the even neighbour
    sign_bit = 2 ** (exponent_bits + fraction_bits)
    magnitudes = builder.and_(builder.lshr(rounded, INTS(lost_bits)), INTS(sign_bit - 1))
    signs = builder.select(builder.icmp_signed("<", bits, INTS(0)), INTS(sign_bit), INTS(0))
    return builder.trunc(builder.or_(signs, magnitudes), stored_type(element))
