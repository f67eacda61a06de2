"""Reads MXFP4, in which gpt-oss has its experts: 4-bit floats (E2M1), with a power of two for each block of 32."""

from dataclasses import dataclass

import torch

from worker.weights.quantized import Quantized
from worker.weights.reader import Weights

BLOCK_SIZE = 32
MAGNITUDES = torch.tensor([0, 0.5, 1, 1.5, 2, 3, 4, 6])
VALUES = torch.cat([MAGNITUDES, -MAGNITUDES])  # a code's highest bit is its sign
BFLOAT16_MANTISSA_BITS = 7


@dataclass(frozen=True)
class Mxfp4:
    name = "mxfp4"

    def read(self, weights: Weights, name: str, num_outputs: int, num_inputs: int) -> Quantized | None:
        if f"{name}.weight_blocks" not in weights:
            return None
        num_blocks = num_inputs // BLOCK_SIZE
        pairs = weights.read_shaped(f"{name}.weight_blocks", num_outputs, num_blocks, BLOCK_SIZE // 2)
        codes = torch.stack([pairs & 15, pairs >> 4], dim=3).flatten(1)
        exponents = weights.read_shaped(f"{name}.weight_scales", num_outputs, num_blocks)
        scales = (exponents.short() << BFLOAT16_MANTISSA_BITS).view(torch.bfloat16)  # which has the same exponent
        return Quantized(codes, scales, torch.zeros_like(scales), bits=4, group_size=BLOCK_SIZE, table=VALUES)
