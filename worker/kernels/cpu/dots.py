"""Integer dot products, with VNNI or AVX2 where the CPU has them. They are exact, so all CPUs agree.

Inputs of 8 bits need AVX2. Without VNNI their products with 4-bit codes are summed in 16 bits, two sums to a lane.
These wrap around, but they start at `-CODE_MIDDLE * sum of inputs`, so that they end in range.
"""

from functools import partial
from typing import Any

from llvmlite import binding, ir
from numba import types

from worker.kernels.cpu.encodings import Encoding
from worker.kernels.cpu.llvm import FLOATS, I32, INTS, LANES, SHORTS, VECTOR, Emitter, cpu_has, instruction
from worker.kernels.cpu.narrow import narrow
from worker.kernels.cpu.vector import Pointer, Vector

CODE_MIDDLE = 8


@instruction(VECTOR)
def first_sums(emitter: Emitter, start: Pointer, encoding: Encoding) -> Vector:
    """Return what `dot` starts from. For 8-bit inputs, `start` has that for each half of a lane."""
    builder = emitter.builder
    if emitter.types[1].value.input_bits == 16:
        return FLOATS(0.0)
    sums = emitter.broadcast(emitter.read(start, I32))
    return builder.bitcast(_add_halves(emitter, sums) if _has_vnni() else sums, FLOATS)


@instruction(VECTOR)
def dot(emitter: Emitter, word: Pointer, weights: Vector, sums: Vector, encoding: Encoding) -> Vector:
    """Add to each of `sums` the dot product of a word of inputs with that lane of `weights`."""
    builder = emitter.builder
    input_bits = emitter.types[3].value.input_bits
    inputs = emitter.broadcast(emitter.read(word, I32))
    operands = builder.bitcast(sums, INTS), builder.bitcast(weights, INTS), inputs
    if not cpu_has("avx2"):
        return builder.bitcast(_dot_portable(emitter, *operands), FLOATS)
    dot_of_register = partial(_dot_vnni if _has_vnni() else _dot_avx2, emitter, input_bits)
    return builder.bitcast(emitter.by_register(dot_of_register, *operands), FLOATS)


@instruction(VECTOR)
def to_floats(emitter: Emitter, sums: Vector, encoding: Encoding) -> Vector:
    """Convert the sums of `dot` to floats."""
    sums = emitter.builder.bitcast(sums, INTS)
    if emitter.types[1].value.input_bits == 8 and not _has_vnni():
        sums = _add_halves(emitter, sums)
    return emitter.builder.sitofp(sums, FLOATS)


def _has_vnni() -> bool:
    return cpu_has("avx512vnni" if cpu_has("avx512bw") else "avxvnni")


def _add_halves(emitter: Emitter, words: Any) -> Any:
    def in_register(shorts: Any) -> Any:
        name = "avx512.pmaddw.d.512" if shorts.type == SHORTS else "avx2.pmadd.wd"
        return emitter.call(f"llvm.x86.{name}", ir.VectorType(I32, shorts.type.count // 2), shorts, shorts.type(1))

    return emitter.by_register(in_register, emitter.builder.bitcast(words, SHORTS))


def _dot_vnni(emitter: Emitter, input_bits: int, sums: Any, weights: Any, inputs: Any) -> Any:
    name = "vpdpwssd" if input_bits == 16 else "vpdpbusd"
    return emitter.call(f"llvm.x86.avx512.{name}.{32 * sums.type.count}", sums.type, sums, weights, inputs)


def _dot_avx2(emitter: Emitter, input_bits: int, sums: Any, weights: Any, inputs: Any) -> Any:
    # One piece of assembly: given the two instructions apart, LLVM puts the products first and runs out of registers.
    binding.initialize_native_asmparser()
    multiply, add = ("vpmaddwd", "vpaddd") if input_bits == 16 else ("vpmaddubsw", "vpaddw")
    assembly = f"{multiply} $4, $3, $1; {add} $1, $0, $0"
    signature = ir.FunctionType(ir.LiteralStructType([sums.type] * 2), [sums.type] * 3)
    outputs = emitter.builder.asm(signature, assembly, "=v,=&v,0,v,v", [sums, weights, inputs], side_effect=False)
    return emitter.builder.extract_value(outputs, 0)


def _dot_portable(emitter: Emitter, sums: Any, weights: Any, inputs: Any) -> Any:
    builder = emitter.builder
    wide = ir.VectorType(I32, 2 * LANES)
    products = builder.mul(*(builder.sext(builder.bitcast(words, SHORTS), wide) for words in (weights, inputs)))
    even = emitter.shuffle(products, products, range(0, 2 * LANES, 2))
    odd = emitter.shuffle(products, products, range(1, 2 * LANES, 2))
    return builder.add(sums, builder.add(even, odd))


@instruction(types.void)
def store_inputs(emitter: Emitter, words: Pointer, whole: Vector, encoding: Encoding) -> None:
    """Write 16 whole floats as integer inputs."""
    element = types.Integer.from_bitwidth(emitter.types[2].value.input_bits)
    emitter.write(words, narrow(emitter, whole, element))


@instruction(types.void)
def store_start(emitter: Emitter, start: Pointer, input_sums: Vector) -> None:
    """Write the word for `first_sums`. Lanes 0 and 2 have the sums of the inputs that go to each half of a lane."""
    starts = narrow(emitter, emitter.builder.fmul(input_sums, FLOATS(-float(CODE_MIDDLE))), types.int16)
    emitter.write(start, emitter.shuffle(starts, starts, [0, 2]))
