"""Weights in 8-bit floats, E4M3."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace

import torch
from torch import Tensor

from worker.weights.quantized import LEAST_GROUP

E4M3 = torch.float8_e4m3fn


@dataclass(frozen=True)
class Fp8:
    codes: Tensor  # [outputs, inputs], the floats' bytes
    scales: Tensor  # [outputs, groups], float32
    group_size: int  # as for `Quantized`

    @classmethod
    def round(cls, weight: Tensor) -> "Fp8":
        scales = weight.abs().amax(dim=1, keepdim=True).float().clamp(min=1e-30) / torch.finfo(E4M3).max
        return cls((weight / scales).to(E4M3).view(torch.uint8), scales, weight.shape[1])

    @classmethod
    def stack(cls, parts: Sequence["Fp8"]) -> "Fp8 | None":
        if len({part.group_size for part in parts}) > 1:
            return None
        return cls(
            torch.cat([part.codes for part in parts]), torch.cat([part.scales for part in parts]), parts[0].group_size
        )

    @property
    def shape(self) -> tuple[int, int]:
        return len(self.codes), self.codes.shape[1]

    def rows(self, indices: Tensor) -> "Fp8":
        return replace(self, codes=self.codes[indices], scales=self.scales[indices])

    def columns(self, own: range) -> "Fp8 | Tensor":
        codes = self.codes[:, own.start : own.stop]
        if self.scales.shape[1] == 1:
            return Fp8(codes, self.scales, len(own))
        if (size := math.gcd(own.start, self.group_size)) % LEAST_GROUP:
            return self.dequantize()[:, own.start : own.stop]
        return Fp8(codes, self.scales[:, torch.arange(own.start, own.stop, size) // self.group_size], size)

    def dequantize(self) -> Tensor:
        groups = torch.arange(self.shape[1], device=self.codes.device) // self.group_size
        return self.codes.view(E4M3).float() * self.scales[:, groups]
