"""bitsandbytes' layouts: LLM.int8() weights, and the NF4 and FP4 weights of QLoRA.

The library quantizes to all three. Except on the `cpu` kernels, it also multiplies by the 4-bit ones.
"""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cache
from typing import Any

import torch
from torch import Tensor

from common.system.extras import import_extra
from worker.weights.quantized import Quantized, to_unsigned

BLOCK_SIZE = 64


def import_bitsandbytes() -> Any:
    """Import bitsandbytes, which is an optional dependency."""
    return import_extra("bitsandbytes", "bitsandbytes")


def from_int8(codes: Tensor, absmax: Tensor) -> Quantized:
    """Put signed codes, and each row's largest magnitude, in our integer layout."""
    scales = absmax.float()[:, None] / 127
    zeros = torch.full_like(scales, 128)
    return Quantized(to_unsigned(codes), scales, zeros, bits=8, group_size=codes.shape[1])


def round_to_int8(weight: Tensor) -> Quantized:
    codes, absmax, _ = import_bitsandbytes().functional.int8_vectorwise_quant(weight.half().contiguous())
    return from_int8(codes, absmax)


@dataclass(frozen=True)
class FourBit:
    """NF4 or FP4 weights, with a scale for each block of columns. Each row is a whole number of blocks."""

    codes: Tensor  # [outputs, inputs / 2]
    absmax: Tensor  # [outputs, blocks], float32
    quant_type: str  # nf4 or fp4

    @classmethod
    def round(cls, weight: Tensor, quant_type: str) -> "FourBit | Tensor":
        functional = import_bitsandbytes().functional
        codes, state = functional.quantize_4bit(weight.contiguous(), blocksize=BLOCK_SIZE, quant_type=quant_type)
        return cls.from_quant_state(codes, state)

    @classmethod
    def from_quant_state(cls, codes: Tensor, state: Any) -> "FourBit | Tensor":
        """Take over the library's codes and `QuantState`. If blocks run on from row to row, return floats."""
        functional = import_bitsandbytes().functional
        num_outputs, num_inputs = state.shape
        if num_inputs % state.blocksize:
            floats: Tensor = functional.dequantize_4bit(codes, state)
            return floats
        absmax = state.absmax
        if state.nested:  # double quantization: the scales are quantized too
            absmax = functional.dequantize_blockwise(absmax, state.state2) + state.offset
        codes = codes.view(torch.uint8).view(num_outputs, -1)
        return cls(codes, absmax.float().view(num_outputs, -1), state.quant_type)

    @classmethod
    def stack(cls, parts: Sequence["FourBit"]) -> "FourBit | None":
        """Join the parts' rows, or return None if their types or block sizes differ."""
        layouts = {(part.quant_type, part.absmax.shape[1]) for part in parts}
        if len(layouts) > 1:
            return None
        codes = torch.cat([part.codes for part in parts])
        absmax = torch.cat([part.absmax for part in parts])
        return cls(codes, absmax, parts[0].quant_type)

    @property
    def shape(self) -> tuple[int, int]:
        return len(self.codes), 2 * self.codes.shape[1]

    @property
    def block_size(self) -> int:
        return self.shape[1] // self.absmax.shape[1]

    @property
    def nbytes(self) -> int:
        return self.codes.nbytes + self.absmax.nbytes

    def to(self, device: torch.device) -> "FourBit":
        codes = self.codes.to(device, copy=True).contiguous()
        absmax = self.absmax.to(device, copy=True).contiguous()
        return replace(self, codes=codes, absmax=absmax)

    def rows(self, indices: Tensor | slice) -> "FourBit":
        return replace(self, codes=self.codes[indices], absmax=self.absmax[indices])

    def columns(self, inputs: range) -> "FourBit | Tensor":
        """Keep only these inputs. If that cuts through a block, return floats."""
        block_size = self.block_size
        if inputs.start % block_size or inputs.stop % block_size:
            return self.dequantize()[:, inputs.start : inputs.stop]
        codes = self.codes[:, inputs.start // 2 : inputs.stop // 2]
        absmax = self.absmax[:, inputs.start // block_size : inputs.stop // block_size]
        return replace(self, codes=codes.contiguous(), absmax=absmax.contiguous())

    def as_quantized(self) -> Quantized:
        codes = torch.stack([self.codes >> 4, self.codes & 15], dim=2).flatten(1)
        table = _codebook(self.quant_type, codes.device)
        return Quantized(codes, self.absmax, torch.zeros_like(self.absmax), 4, self.block_size, table=table)

    def dequantize(self) -> Tensor:
        floats: Tensor = import_bitsandbytes().functional.dequantize_4bit(
            self.codes.view(-1, 1), self._quant_state(torch.float32)
        )
        return floats

    def multiply(self, x: Tensor) -> Tensor:
        """Compute `x @ weight.T` with the library's kernels."""
        product: Tensor = import_bitsandbytes().matmul_4bit(x, self.codes.view(-1, 1), self._quant_state(x.dtype))
        return product

    def _quant_state(self, dtype: torch.dtype) -> Any:
        codebook = _codebook(self.quant_type, self.codes.device)
        return import_bitsandbytes().functional.QuantState(
            self.absmax.flatten(), torch.Size(self.shape), codebook, self.block_size, self.quant_type, dtype
        )


@cache
def _codebook(quant_type: str, device: torch.device) -> Any:
    """Return the 16 values that the codes stand for."""
    return import_bitsandbytes().functional.get_4bit_type(quant_type, device=device)
