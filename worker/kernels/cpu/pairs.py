"""Integer dot products. Here a vector's lane is two 16-bit integers, or one of 32 bits."""

from typing import Any

from llvmlite import binding, ir
from numba import types

from worker.kernels.cpu.llvm import FLOATS, I16, I32, I64, INTS, LANES, VECTOR, Code, instruction
from worker.kernels.cpu.vector import Pointer, Vector

# A pointer's type tells how many bits its codes have.
CODE_BITS = {types.uint8: 8, types.int8: 4}

PAIRS = ir.VectorType(I16, 2 * LANES)


@instruction(types.int64)
def code_bits(code: Code, codes: Pointer) -> Any:
    return I64(CODE_BITS[code.types[0].dtype])


@instruction(VECTOR)
def load_codes(code: Code, codes: Pointer, shift: int) -> Vector:
    """Read 32 words of 16 bits, and take from each the code that starts at bit `shift`."""
    builder = code.builder
    shifts = code.everywhere(builder.trunc(shift, I16), 2 * LANES)
    mask = PAIRS(2 ** CODE_BITS[code.types[0].dtype] - 1)
    return builder.bitcast(builder.and_(builder.lshr(code.read(codes, PAIRS), shifts), mask), FLOATS)


@instruction(types.void)
def store_pairs(code: Code, pairs: Pointer, whole: Vector) -> None:
    """Write 16 whole floats as 16-bit integers."""
    builder = code.builder
    narrow = builder.trunc(builder.fptosi(whole, INTS), ir.VectorType(I16, LANES))
    builder.store(narrow, builder.bitcast(pairs, narrow.type.as_pointer()), align=1)


@instruction(VECTOR)
def to_floats(code: Code, sums: Vector) -> Vector:
    return code.builder.sitofp(code.builder.bitcast(sums, INTS), FLOATS)


@instruction(VECTOR)
def dot_pairs(code: Code, pair: Pointer, codes: Vector, sums: Vector) -> Vector:
    """Add to each of `sums` the dot product of `pair` with that lane of `codes`. It is exact on every CPU."""
    builder = code.builder
    vectors = builder.bitcast(sums, INTS), code.everywhere(code.read(pair, I32)), builder.bitcast(codes, INTS)
    if code.has("avx2") and not code.has("avx512bw"):
        halves = range(LANES // 2), range(LANES // 2, LANES)
        low, high = (_dot(code, *(code.pick(vector, vector, half) for vector in vectors)) for half in halves)
        return builder.bitcast(code.pick(low, high, range(LANES)), FLOATS)
    return builder.bitcast(_dot(code, *vectors), FLOATS)


def _dot(code: Code, sums: Any, a: Any, b: Any) -> Any:
    """On one register."""
    builder, count = code.builder, sums.type.count
    if code.has("avx512vnni" if count == LANES else "avxvnni"):
        return code.call(f"llvm.x86.avx512.vpdpwssd.{32 * count}", sums.type, sums, a, b)
    if code.has("avx2"):  # given the two apart, LLVM puts the products first and runs out of registers
        binding.initialize_native_asmparser()
        signature = ir.FunctionType(ir.LiteralStructType([sums.type] * 2), [sums.type] * 3)
        both = builder.asm(signature, "vpmaddwd $4, $3, $1; vpaddd $1, $0, $0", "=v,=&v,0,v,v", [sums, a, b], False)
        return builder.extract_value(both, 0)
    a, b = (builder.bitcast(vector, ir.VectorType(I16, 2 * count)) for vector in (a, b))
    wide = ir.VectorType(I32, 2 * count)
    products = builder.mul(builder.sext(a, wide), builder.sext(b, wide))
    return builder.add(sums, builder.add(*(code.pick(products, products, range(at, 2 * count, 2)) for at in (0, 1))))
