"""W8A8: FP8 weights times FP8 activations, by torch's `_scaled_mm`. Each token gets its own scale as it is rounded."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from worker.kernels.cuda.fp8 import to_fp8
from worker.kernels.reference.packed import PackedWeight
from worker.weights.fp8 import E4M3

ALIGNMENT = 16
LARGEST = tl.constexpr(torch.finfo(E4M3).max)


def suits(weight: PackedWeight) -> bool:
    """Tell whether a weight is FP8 with one scale for each row, in a shape that torch takes."""
    is_fp8 = weight.zeros is None and weight.table is None
    return is_fp8 and not weight.group_size and all(size % ALIGNMENT == 0 for size in weight.codes.shape)


def multiply(x: Tensor, weight: PackedWeight, bias: Tensor | None, out: Tensor) -> None:
    assert weight.scales is not None
    num_rows, size = x.shape
    codes = x.new_empty(x.shape, dtype=torch.uint8)
    scales = x.new_empty(num_rows, 1, dtype=torch.float32)
    padded_size = triton.next_power_of_2(size)
    _round_rows[(num_rows,)](x, codes, scales, size, padded_size, num_warps=min(16, max(1, padded_size // 512)))
    weights = weight.codes.view(E4M3).T
    torch._scaled_mm(codes.view(E4M3), weights, scales, weight.scales.view(1, -1), bias, out_dtype=out.dtype, out=out)


@triton.jit
def _round_rows(
    x: tl.tensor, codes: tl.tensor, scales: tl.tensor, size: tl.constexpr, padded_size: tl.constexpr
) -> None:
    row = tl.program_id(0).to(tl.int64)
    column = tl.arange(0, padded_size)
    values = tl.load(x + row * size + column, column < size, 0.0).to(tl.float32)
    scale = tl.maximum(tl.max(tl.abs(values)), 1e-12) / LARGEST
    tl.store(scales + row, scale)
    tl.store(codes + row * size + column, to_fp8(values / scale, 4), column < size)
