"""Integer dot products, with VNNI or AVX2 where the CPU has them.

Here a vector's lane is two 16-bit integers, or one of 32 bits.
"""

from typing import Any

from llvmlite import binding, ir
from numba import types

from worker.kernels.cpu.llvm import FLOATS, I16, I32, I64, INTS, LANES, VECTOR, Emitter, instruction
from worker.kernels.cpu.vector import Pointer, Vector

# A pointer's type tells how many bits its codes have.
CODE_BITS = {types.uint8: 8, types.int8: 4}

I8 = ir.IntType(8)
PAIRS = ir.VectorType(I16, 2 * LANES)
BYTES = ir.VectorType(I8, 4 * LANES)


@instruction(types.int64)
def code_bits(emitter: Emitter, codes: Pointer) -> Any:
    return I64(CODE_BITS[emitter.types[0].dtype])


@instruction(VECTOR)
def load_codes(emitter: Emitter, codes: Pointer, shift: int) -> Vector:
    """Read 32 words of 16 bits, and take from each the code that starts at bit `shift`."""
    builder = emitter.builder
    shifts = emitter.broadcast(builder.trunc(shift, I16), 2 * LANES)
    mask = PAIRS(2 ** CODE_BITS[emitter.types[0].dtype] - 1)
    shifted = builder.lshr(emitter.read(codes, PAIRS), shifts)
    return builder.bitcast(builder.and_(shifted, mask), FLOATS)


@instruction(types.int64)
def has_table(emitter: Emitter, table: Pointer) -> Any:
    """Tell whether there is a table of what the codes stand for. A pointer to anything but bytes stands for none."""
    return I64(int(emitter.types[0].dtype == types.uint8))


@instruction(VECTOR)
def look_up_codes(emitter: Emitter, codes: Pointer, shift: int, table: Pointer) -> Vector:
    """As `load_codes`, but return the 16-bit integers that 4-bit codes stand for.

    The table has their 16 low bytes, and then their 16 high bytes. One lookup serves both bytes of each word.
    """
    builder = emitter.builder

    def in_each_word(number: Any) -> Any:
        return emitter.broadcast(builder.trunc(number, I16), 2 * LANES)

    byte_shift = in_each_word(builder.and_(shift, I64(8)))
    nibbles = builder.lshr(emitter.read(codes, PAIRS), in_each_word(builder.and_(shift, I64(4))))
    indices = builder.and_(nibbles, PAIRS(0x0F0F))
    low_bytes = _look_up_bytes(emitter, table, indices)
    high_bytes = _look_up_bytes(emitter, builder.gep(table, [I64(16)]), indices)
    low = builder.and_(builder.lshr(low_bytes, byte_shift), PAIRS(0xFF))
    high = builder.shl(builder.lshr(high_bytes, byte_shift), PAIRS(8))
    return builder.bitcast(builder.or_(low, high), FLOATS)


def _look_up_bytes(emitter: Emitter, table: Any, indices: Any) -> Any:
    """Replace each byte of some words with that entry of a table of 16."""
    builder = emitter.builder
    entries = emitter.read(table, ir.VectorType(I8, 16))
    indices = builder.bitcast(indices, BYTES)
    if emitter.has("avx2"):
        twice = emitter.shuffle(entries, entries, range(32))
        halves = [emitter.shuffle(indices, indices, range(first, first + 32)) for first in (0, 32)]
        low, high = (emitter.call("llvm.x86.avx2.pshuf.b", twice.type, twice, half) for half in halves)
        return builder.bitcast(emitter.shuffle(low, high, range(64)), PAIRS)
    found = BYTES(None)
    for index in map(I32, range(64)):
        entry = builder.extract_element(entries, builder.extract_element(indices, index))
        found = builder.insert_element(found, entry, index)
    return builder.bitcast(found, PAIRS)


@instruction(types.void)
def store_pairs(emitter: Emitter, pairs: Pointer, whole: Vector) -> None:
    """Write 16 whole floats as 16-bit integers."""
    builder = emitter.builder
    narrow = builder.trunc(builder.fptosi(whole, INTS), ir.VectorType(I16, LANES))
    builder.store(narrow, builder.bitcast(pairs, narrow.type.as_pointer()), align=1)


@instruction(VECTOR)
def to_floats(emitter: Emitter, sums: Vector) -> Vector:
    """Convert lanes of 32-bit integers to floats."""
    return emitter.builder.sitofp(emitter.builder.bitcast(sums, INTS), FLOATS)


@instruction(VECTOR)
def dot_pairs(emitter: Emitter, pair: Pointer, codes: Vector, sums: Vector) -> Vector:
    """Add to each of `sums` the dot product of `pair` with that lane of `codes`. It is exact on every CPU."""
    builder = emitter.builder
    sums = builder.bitcast(sums, INTS)
    inputs = emitter.broadcast(emitter.read(pair, I32))
    codes = builder.bitcast(codes, INTS)
    takes_two_registers = emitter.has("avx2") and not emitter.has("avx512bw")
    if not takes_two_registers:
        return builder.bitcast(_dot(emitter, sums, inputs, codes), FLOATS)

    def dot_of_half(lanes: range) -> Any:
        halves = [emitter.shuffle(vector, vector, lanes) for vector in (sums, inputs, codes)]
        return _dot(emitter, *halves)

    low = dot_of_half(range(LANES // 2))
    high = dot_of_half(range(LANES // 2, LANES))
    return builder.bitcast(emitter.shuffle(low, high, range(LANES)), FLOATS)


def _dot(emitter: Emitter, sums: Any, a: Any, b: Any) -> Any:
    """Emit `dot_pairs` for one register, with the best instruction that the CPU has."""
    num_lanes = sums.type.count
    if emitter.has("avx512vnni" if num_lanes == LANES else "avxvnni"):
        return emitter.call(f"llvm.x86.avx512.vpdpwssd.{32 * num_lanes}", sums.type, sums, a, b)
    if emitter.has("avx2"):
        return _dot_avx2(emitter, sums, a, b)
    return _dot_portable(emitter, sums, a, b)


def _dot_avx2(emitter: Emitter, sums: Any, a: Any, b: Any) -> Any:
    # One piece of assembly: given the two instructions apart, LLVM puts the products first and runs out of registers.
    binding.initialize_native_asmparser()
    signature = ir.FunctionType(ir.LiteralStructType([sums.type] * 2), [sums.type] * 3)
    assembly = "vpmaddwd $4, $3, $1; vpaddd $1, $0, $0"
    outputs = emitter.builder.asm(signature, assembly, "=v,=&v,0,v,v", [sums, a, b], side_effect=False)
    return emitter.builder.extract_value(outputs, 0)


def _dot_portable(emitter: Emitter, sums: Any, a: Any, b: Any) -> Any:
    builder = emitter.builder
    count = 2 * sums.type.count
    narrow = ir.VectorType(I16, count)
    wide = ir.VectorType(I32, count)
    a = builder.sext(builder.bitcast(a, narrow), wide)
    b = builder.sext(builder.bitcast(b, narrow), wide)
    products = builder.mul(a, b)
    even = emitter.shuffle(products, products, range(0, count, 2))
    odd = emitter.shuffle(products, products, range(1, count, 2))
    return builder.add(sums, builder.add(even, odd))
