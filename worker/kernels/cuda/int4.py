"""4-bit weights in the layout of torch's int4 product, tinygemm.

That product reads the weights again for every 16 rows. So for many rows, a Triton kernel unpacks them for cuBLAS.
"""

from dataclasses import dataclass
from functools import partial

import torch
import triton
import triton.language as tl
from torch import Tensor

from worker.kernels.reference.packed import PackedWeight, multiply_unpacked
from worker.weights.quantized import Quantized

GROUP_SIZES = 32, 64, 128, 256
INNER_K_TILES = 8  # of 16 columns each, which a thread reads in one load
TILE_ROWS = tl.constexpr(8)
TILE_COLUMNS = tl.constexpr(16 * INNER_K_TILES)
MIDPOINT = tl.constexpr(8)
MAX_ROWS = 64


@dataclass(frozen=True)
class TiledInt4(PackedWeight):
    """A weight is `(code - 8) * scale + offset`.

    `codes` is int32 `[outputs / 8, columns / 128, 32, 4]`. `scales` is `[groups, outputs, 2]`, with the offsets second.
    """


def suits(weight: Quantized) -> bool:
    num_outputs, num_columns = weight.codes.shape
    has_whole_tiles = num_outputs % TILE_ROWS.value == 0 and num_columns % TILE_COLUMNS.value == 0
    has_whole_groups = weight.group_size in GROUP_SIZES and num_columns % weight.group_size == 0
    return weight.bits == 4 and weight.table is None and has_whole_tiles and has_whole_groups


def pack(weight: Quantized, device: torch.device) -> TiledInt4:
    pairs = (weight.codes[:, ::2] << 4) | weight.codes[:, 1::2]
    scales = weight.scales.float()
    offsets = (MIDPOINT.value - weight.zeros.float()) * scales
    return TiledInt4(
        codes=torch._convert_weight_to_int4pack(pairs.to(device).contiguous(), INNER_K_TILES),
        scales=torch.stack([scales.T, offsets.T], dim=2).to(device, torch.bfloat16).contiguous(),
        bits=4,
        group_size=weight.group_size,
        order=None if weight.order is None else weight.order.to(device, copy=True),
        column_scales=None if weight.column_scales is None else weight.column_scales.to(device, torch.bfloat16),
    )


def multiply(x: Tensor, weight: TiledInt4, out: Tensor) -> Tensor:
    """Return `x @ weight.T`, which may or may not be in `out`."""
    assert weight.scales is not None
    x = weight.arrange(x)
    if len(x) <= MAX_ROWS:
        return torch._weight_int4pack_mm(x, weight.codes, weight.group_size, weight.scales)
    multiply_unpacked(x, partial(unpack, weight), slice(0, out.shape[1]), out)
    return out


def unpack(weight: TiledInt4, rows: slice, out: Tensor) -> None:
    assert weight.scales is not None
    num_rows, num_columns = out.shape
    grid = num_rows // TILE_ROWS.value, num_columns // TILE_COLUMNS.value
    first_tile = rows.start // TILE_ROWS.value
    _untile[grid](weight.codes, weight.scales, out, first_tile, weight.scales.shape[1], num_columns, weight.group_size)


@triton.jit(do_not_specialize=["first_tile"])
def _untile(
    codes: tl.tensor,
    scales: tl.tensor,
    out: tl.tensor,
    first_tile: tl.tensor,
    num_outputs: tl.constexpr,
    num_columns: tl.constexpr,
    group_size: tl.constexpr,
) -> None:
    """Dequantize one tile, which is laid out for the 32 threads of a tensor core's product.

    Four threads share a row, and take turns at its pairs of columns. A thread has a word for every 32 columns, with
    the first codes of its four pairs in the low half, and the second codes in the high half.
    """
    row = tl.arange(0, TILE_ROWS)[:, None]
    k = tl.arange(0, TILE_COLUMNS)[None, :]
    row_tile = first_tile + tl.program_id(0)
    tile = row_tile.to(tl.int64) * (num_columns // TILE_COLUMNS) + tl.program_id(1)
    thread = 4 * row + k % 8 // 2
    words = tl.load(codes + (tile * 32 + thread) * (TILE_COLUMNS // 32) + k // 32)
    code = (words >> (k % 2 * 16 + k % 32 // 8 * 4)) & 15

    column = tl.program_id(1) * TILE_COLUMNS + k
    group = scales + 2 * (column // group_size * num_outputs + row_tile * TILE_ROWS + row)
    weights = (code - MIDPOINT).to(tl.float32) * tl.load(group).to(tl.float32) + tl.load(group + 1).to(tl.float32)
    tl.store(out + (tl.program_id(0) * TILE_ROWS + row) * num_columns + column, weights)
