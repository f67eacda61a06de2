"""The ways in which weights are stored for integer arithmetic, and the instruction that decodes them.

A *word* has 32 bits: two inputs of 16 bits or four of 8, or one output's weights for those inputs. A vector has a word
for each of a panel's 16 outputs. A *line* is the shortest run of stored bytes that decodes to whole vectors.
"""

from dataclasses import dataclass
from typing import Any

from llvmlite import ir

from worker.kernels.cpu.constants import Constants
from worker.kernels.cpu.llvm import (
    BYTES,
    FLOATS,
    I8,
    I16,
    I32,
    I64,
    LANES,
    SHORTS,
    VECTOR,
    Emitter,
    cpu_has,
    instruction,
)
from worker.kernels.cpu.vector import Pointer, Vector

VECTOR_BYTES = 4 * LANES
HEADER_WORDS = 4  # before each group of rounded inputs
# What the four bits beside a 12-bit weight's magnitude stand for. See `twelve_bits.py`.
MULTIPLIERS = 1, 2, 4, 8, 16, 32, 64, 0, -1, -2, -4, -8, -16, -32, -64, 0


@dataclass(frozen=True)
class Encoding(Constants):
    weight_bits: int
    input_bits: int = 16
    has_zeros: bool = False  # a zero point beside each group's scale
    has_table: bool = False  # of the 16-bit integers that the codes stand for

    @property
    def word_inputs(self) -> int:
        return 32 // self.input_bits

    @property
    def line_vectors(self) -> int:
        """The number of vectors that a line decodes to."""
        return 4 if self.weight_bits == 12 else self.input_bits // self.weight_bits

    @property
    def line_bytes(self) -> int:
        return self.line_vectors * self.word_inputs * LANES * self.weight_bits // 8

    @property
    def max_group_size(self) -> int:
        """The most inputs whose products can be summed without overflow."""
        return 128 if self.input_bits == 16 else 64

    @property
    def row_words(self) -> int:
        """The words that are set aside for one group of one row's inputs."""
        return HEADER_WORDS + self.max_group_size // self.word_inputs


BFLOAT16_IN_12_BITS = Encoding(12)
TABLE = Encoding(4, has_table=True)  # NF4, FP4 and MXFP4


@instruction(VECTOR)
def decode(emitter: Emitter, line: Pointer, index: int, table: Pointer, encoding: Encoding) -> Vector:
    """Return one of a line's vectors, as integers that are as wide as the inputs."""
    encoding = emitter.types[3].value
    if encoding.weight_bits == 12:
        weights = _decode_12_bits(emitter, line, index)
    elif encoding.has_table:
        weights = _look_up_codes(emitter, line, index, table)
    else:
        weights = _extract_codes(emitter, line, index, encoding)
    return emitter.builder.bitcast(weights, FLOATS)


def _extract_codes(emitter: Emitter, line: Any, index: Any, encoding: Encoding) -> Any:
    """The lowest bits of each integer in a line belong to its first vector, the next to its second, and so on."""
    builder = emitter.builder
    shift = builder.mul(index, I64(encoding.weight_bits))
    mask = 0x0F0F if encoding.input_bits == 8 else 2**encoding.weight_bits - 1
    return builder.and_(_shift_down(emitter, emitter.read(line, SHORTS), shift), SHORTS(mask))


def _look_up_codes(emitter: Emitter, line: Any, index: Any, table: Any) -> Any:
    """The codes lie as in `_extract_codes`. The table has its entries' 16 low bytes, and then their 16 high bytes."""
    builder = emitter.builder
    shift = builder.mul(index, I64(4))
    byte_shift = builder.and_(shift, I64(8))
    nibbles = _shift_down(emitter, emitter.read(line, SHORTS), builder.and_(shift, I64(4)))
    codes = builder.and_(nibbles, SHORTS(0x0F0F))  # of two vectors, which so share their lookups

    def bytes_from(offset: int) -> Any:
        entries = emitter.read(builder.gep(table, [I64(offset)]), ir.VectorType(I8, 16))
        return _shift_down(emitter, _look_up_bytes(emitter, entries, codes), byte_shift)

    low = builder.and_(bytes_from(0), SHORTS(0xFF))
    high = builder.shl(bytes_from(16), SHORTS(8))
    return builder.or_(low, high)


def _decode_12_bits(emitter: Emitter, line: Any, index: Any) -> Any:
    """A line has the magnitudes of vectors 0 and 1, byte by byte, those of 2 and 3, and then all their multipliers."""
    builder = emitter.builder
    half = builder.lshr(index, I64(1))
    magnitudes = emitter.read(builder.gep(line, [builder.mul(half, I64(VECTOR_BYTES))]), SHORTS)
    both_halves = emitter.read(builder.gep(line, [I64(2 * VECTOR_BYTES)]), SHORTS)
    codes = builder.and_(_shift_down(emitter, both_halves, builder.mul(half, I64(4))), SHORTS(0x0F0F))
    multipliers = _look_up_bytes(emitter, ir.VectorType(I8, 16)(MULTIPLIERS), codes)

    # The instruction adds neighbouring bytes' products, so the other vector's byte is cleared.
    is_odd = builder.trunc(index, ir.IntType(1))
    magnitudes = builder.and_(magnitudes, builder.select(is_odd, SHORTS(0xFF00), SHORTS(0x00FF)))
    return emitter.on_bytes("avx2.pmadd.ub.sw", "avx512.pmaddubs.w.512", I16, magnitudes, multipliers)


def _shift_down(emitter: Emitter, shorts: Any, bits: Any) -> Any:
    builder = emitter.builder
    return builder.lshr(shorts, emitter.broadcast(builder.trunc(bits, I16), 2 * LANES))


def _look_up_bytes(emitter: Emitter, entries: Any, indices: Any) -> Any:
    """Replace each byte of a vector with that one of 16 entries."""
    builder = emitter.builder
    if cpu_has("avx2"):
        repeated = emitter.shuffle(entries, entries, [index % 16 for index in range(VECTOR_BYTES)])
        return builder.bitcast(emitter.on_bytes("avx2.pshuf.b", "avx512.pshuf.b.512", I8, repeated, indices), SHORTS)
    indices = builder.bitcast(indices, BYTES)
    found = BYTES(None)
    for index in map(I32, range(VECTOR_BYTES)):
        entry = builder.extract_element(entries, builder.extract_element(indices, index))
        found = builder.insert_element(found, entry, index)
    return builder.bitcast(found, SHORTS)
