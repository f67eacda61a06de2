"""Quantized weights as an accelerator holds them, and their product by way of floats."""

from collections.abc import Callable
from dataclasses import dataclass

import torch
from torch import Tensor
from torch.nn.functional import pad

from worker.weights.fp8 import E4M3, Fp8
from worker.weights.quantized import Quantized

SLAB_WEIGHTS = 2**25  # the most that are floats at one time


@dataclass(frozen=True)
class PackedWeight:
    """A quantized weight on the device."""

    codes: Tensor  # [outputs, bytes]. Of two 4-bit codes, the first is in the low half
    scales: Tensor | None = None  # without them, the codes are plain floats
    zeros: Tensor | None = None  # without them or a table, the codes are FP8
    table: Tensor | None = None  # what each code stands for
    bits: int = 8
    group_size: int = 0  # 0 if a row is one group
    order: Tensor | None = None  # the input that each column takes, if they are permuted
    column_scales: Tensor | None = None

    @property
    def nbytes(self) -> int:
        return sum(part.nbytes for part in (self.codes, self.scales, self.zeros) if part is not None)

    def arrange(self, x: Tensor) -> Tensor:
        """Order and scale the inputs as the columns take them."""
        if self.order is not None:
            x = x.index_select(1, self.order)
        if self.column_scales is not None:
            x = x * self.column_scales
        return x


def pack(weight: Quantized | Fp8, device: torch.device, dtype: torch.dtype) -> PackedWeight:
    """Move a quantized weight to the device, with two 4-bit codes in each byte."""

    def to_device(tensor: Tensor) -> Tensor:
        return tensor.to(device, copy=True).contiguous()

    group_size = weight.group_size if weight.scales.shape[1] > 1 else 0
    if isinstance(weight, Fp8):
        return PackedWeight(to_device(weight.codes), to_device(weight.scales), group_size=group_size)

    codes = weight.codes
    if weight.bits == 4:
        codes = pad(codes, (0, codes.shape[1] % 2))
        codes = codes[:, ::2] | (codes[:, 1::2] << 4)
    return PackedWeight(
        codes=to_device(codes),
        scales=to_device(weight.scales),
        zeros=to_device(weight.zeros) if weight.table is None else None,
        table=None if weight.table is None else to_device(weight.table),
        bits=weight.bits,
        group_size=group_size,
        order=None if weight.order is None else to_device(weight.order),
        column_scales=None if weight.column_scales is None else weight.column_scales.to(device, dtype),
    )


def unpack(weight: PackedWeight, rows: slice, out: Tensor) -> None:
    """Dequantize some rows into `out`."""
    assert weight.scales is not None
    num_columns = out.shape[1]
    codes = weight.codes[rows]
    if weight.bits == 4:
        codes = torch.stack([codes & 15, codes >> 4], dim=2).flatten(1)[:, :num_columns]
    if num_missing := -num_columns % (weight.group_size or num_columns):  # the last group may be short
        codes = pad(codes, (0, num_missing))

    groups = codes.unflatten(1, (weight.scales.shape[1], -1))
    if weight.table is not None:
        values = weight.table[groups.int()]
    elif weight.zeros is None:
        values = groups.view(E4M3).float()
    else:
        values = groups - weight.zeros[rows, :, None].float()
    values *= weight.scales[rows, :, None]
    out.copy_(values.flatten(1)[:, :num_columns])


def multiply_unpacked(x: Tensor, unpack_rows: Callable[[slice, Tensor], None], rows: slice, out: Tensor) -> None:
    """Write `x @ weight[rows].T` to `out`. The weight is unpacked a slab at a time, so it is never held twice."""
    num_columns = x.shape[1]
    slab_rows = max(128, SLAB_WEIGHTS // num_columns // 128 * 128)  # which keeps cuBLAS's operands aligned
    slab = x.new_empty(min(slab_rows, out.shape[1]), num_columns)
    for first in range(0, out.shape[1], slab_rows):
        floats = slab[: out.shape[1] - first]
        unpack_rows(slice(rows.start + first, rows.start + first + len(floats)), floats)
        torch.mm(x, floats.T, out=out[:, first : first + len(floats)])
