"""Floats of 8 bits, made and read with integer operations, since Triton has E4M3 only from sm_89 on.

Either kind is the top of a float16: E5M2 as it is, and E4M3 with one bit of exponent less, so 256 times smaller.
"""

import torch
import triton
import triton.language as tl

EXPONENT_BITS = {torch.float8_e4m3fn: 4, torch.float8_e5m2: 5}


def as_bytes(cache: torch.Tensor) -> tuple[torch.Tensor, int]:
    """With the bits of its exponent. One of wider floats stays as it is, with 0."""
    return (cache.view(torch.uint8), EXPONENT_BITS[cache.dtype]) if cache.dtype in EXPONENT_BITS else (cache, 0)


@triton.jit
def widen(codes: tl.tensor, exponent_bits: tl.constexpr) -> tl.tensor:
    bits = codes.to(tl.int32)
    halves = ((bits & 0x80) << 8 | (bits & 0x7F) << (3 + exponent_bits)).to(tl.uint16).to(tl.float16, bitcast=True)
    return halves.to(tl.float32) * (256.0 if exponent_bits == 4 else 1.0)


@triton.jit
def narrow(x: tl.tensor, exponent_bits: tl.constexpr) -> tl.tensor:
    """To the nearest, with ties to even. What is too large becomes the largest."""
    largest: tl.constexpr = 448.0 if exponent_bits == 4 else 57344.0
    size = tl.minimum(tl.abs(x), largest) * (1 / 256 if exponent_bits == 4 else 1.0)
    bits = size.to(tl.float16).to(tl.uint16, bitcast=True).to(tl.int32)
    dropped: tl.constexpr = 3 + exponent_bits
    rounded = (bits + (1 << dropped - 1) - 1 + (bits >> dropped & 1)) >> dropped
    return (rounded | tl.where(x < 0, 0x80, 0)).to(tl.uint8)
