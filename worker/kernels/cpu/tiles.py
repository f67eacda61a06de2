"""Cuts rows into tiles, whose sums fit in registers."""

from collections.abc import Callable
from typing import Any, NamedTuple

from numba import int64

from worker.kernels.cpu.compiler import inlined
from worker.kernels.cpu.llvm import LANES

TILE_ROWS = 6  # their sums, a row of a panel and one factor fill AVX2's 16 registers
WIDE_PANELS = 3  # with a row or two, memory is the limit, and it is fastest when read in several places at once

# A micro-kernel. It takes the operands, its first row, its index among the tiles, and how many numbers to prefetch
# for each row of the panel that it reads. The index says which share of the upcoming panel it prefetches.
Tile = Callable[[Any, int, int, int], None]


class Tiling(NamedTuple):
    """Tiles of nearly even heights, since a short one would wait on its own sums."""

    num_tiles: int
    height: int
    num_taller: int  # by one row
    prefetch_step: int  # each tile prefetches its share, so that memory is busy for as long as the arithmetic is


@inlined
def cut_into_tiles(num_rows: int) -> Tiling:
    num_tiles = (num_rows + TILE_ROWS - 1) // TILE_ROWS
    height, num_taller = divmod(num_rows, num_tiles)
    return Tiling(num_tiles, height, num_taller, (LANES + num_tiles - 1) // num_tiles)


def in_tiles(tile_of_height: Callable[[int], Tile]) -> Callable[[Tiling, Any], None]:
    """Build a function that covers any number of rows with tiles.

    Each height has a micro-kernel of its own, in which it is a constant, so the compiler unrolls the loops over it.
    """
    tile_1, tile_2, tile_3, tile_4, tile_5, tile_6 = map(tile_of_height, range(1, TILE_ROWS + 1))

    @inlined
    def run(tiling: Tiling, operands: Any) -> None:
        num_tiles, least_height, num_taller, prefetch_step = tiling
        row = int64(0)  # with a plain 0, numba would compile every tile a second time, for that constant
        for index in range(num_tiles):
            height = least_height + (index < num_taller)
            if height == 6:
                tile_6(operands, row, index, prefetch_step)
            elif height == 5:
                tile_5(operands, row, index, prefetch_step)
            elif height == 4:
                tile_4(operands, row, index, prefetch_step)
            elif height == 3:
                tile_3(operands, row, index, prefetch_step)
            elif height == 2:
                tile_2(operands, row, index, prefetch_step)
            else:
                tile_1(operands, row, index, prefetch_step)
            row += height

    return run
