"""The matrix product under both linear layers and attention.

The right-hand matrix is cut into panels of 16 columns, each stored as `[depth][16]`. A result is summed along
the depth from first to last, whichever tile it falls in, so it is the same bit for bit in any batch.
"""

from collections.abc import Callable
from typing import Any, NamedTuple, TypeVar

from worker.kernels.cpu.compiler import compiled, inlined
from worker.kernels.cpu.llvm import LANES
from worker.kernels.cpu.vector import Pointer, fma, load, prefetch, scratch, splat, store

Panel = TypeVar("Panel")

TILE_ROWS = 6  # their sums, a row of the panel and one factor fill AVX2's 16 registers
WIDE_ROWS, WIDE_PANELS = 2, 3  # so few rows wait for memory, which is fastest when read in several places at once
FETCH_AHEAD = 512  # numbers, for a single tile: it reads a panel once, and a whole one would crowd the first cache
RUN = 128  # terms that are summed apart: one long sum would round several times worse


class Rows(NamedTuple):
    """A matrix of float32 with `stride` numbers from one row to the next."""

    first: Pointer
    stride: int


class Paged(NamedTuple):
    """A panel with 16 of its rows in each of `pages`."""

    first: Pointer
    pages: Pointer
    page_stride: int


class Ahead(NamedTuple):
    """What a tile fetches: `pace` numbers for each row that it reads, which make up one share of `panel`."""

    panel: Any
    share: int
    pace: int


def _tile(
    num_rows: int, num_panels: int, locate: Callable[[Panel, int], Pointer], piece: int
) -> Callable[[Rows, Panel, int, int, Rows, bool, Ahead], None]:
    """The sizes are constants, so the compiler unrolls the loops over them and keeps `sums` in registers."""

    @inlined
    def multiply_tile(x: Rows, panel: Panel, spacing: int, depth: int, out: Rows, add: bool, ahead: Ahead) -> None:
        sums = scratch(num_rows * num_panels * LANES)
        for start in range(0, depth, RUN):
            for index in range(num_rows * num_panels):
                store(sums + index * LANES, splat(0.0))
            for first in range(start, min(start + RUN, depth), piece):
                count = min(piece, depth - first)
                numbers, upcoming = locate(panel, first), locate(ahead.panel, first) + ahead.share * ahead.pace * count
                for k in range(count):
                    for column in range(num_panels):
                        prefetch(upcoming + column * spacing + k * ahead.pace)
                        weights = load(numbers + column * spacing + k * LANES)
                        for row in range(num_rows):
                            total = sums + (row * num_panels + column) * LANES
                            store(total, fma(x.first[row * x.stride + first + k], weights, load(total)))
            for index in range(num_rows * num_panels):
                result = out.first + index // num_panels * out.stride + index % num_panels * LANES
                total = load(sums + index * LANES)
                store(result, load(result) + total if add or start else total)

    return multiply_tile


def _product(
    locate: Callable[[Panel, int], Pointer], piece: int
) -> Callable[[Rows, int, Panel, int, Rows, bool, Panel], None]:
    """For panels that lie in pieces of `piece` rows, which `locate` finds."""
    tile_1, tile_2, tile_3, tile_4, tile_5, tile_6 = (_tile(rows + 1, 1, locate, piece) for rows in range(TILE_ROWS))

    @compiled
    def multiply(x: Rows, num_rows: int, panel: Panel, depth: int, out: Rows, add: bool, upcoming: Panel) -> None:
        """Write or add `x @ panel` to 16 columns of `out`, and meanwhile fetch `upcoming`."""
        num_tiles = (num_rows + TILE_ROWS - 1) // TILE_ROWS
        # Each tile fetches its share, so that memory is busy for as long as the arithmetic is.
        pace = (LANES + num_tiles - 1) // num_tiles
        row = 0
        for tile in range(num_tiles):
            height = (num_rows + tile) // num_tiles  # even heights: a low tile waits on its own sums
            x_tile = Rows(x.first + row * x.stride, x.stride)
            out_tile = Rows(out.first + row * out.stride, out.stride)
            arguments = x_tile, panel, 0, depth, out_tile, add, Ahead(upcoming, tile, pace)
            if height == 6:
                tile_6(*arguments)
            elif height == 5:
                tile_5(*arguments)
            elif height == 4:
                tile_4(*arguments)
            elif height == 3:
                tile_3(*arguments)
            elif height == 2:
                tile_2(*arguments)
            else:
                tile_1(*arguments)
            row += height

    return multiply


@inlined
def _in_one_piece(panel: Pointer, row: int) -> Pointer:
    return panel + row * LANES


@inlined
def _in_pages(panel: Paged, row: int) -> Pointer:
    return panel.first + panel.pages[row // LANES] * panel.page_stride


multiply = _product(_in_one_piece, RUN)
multiply_paged = _product(_in_pages, LANES)
_wide_1, _wide_2 = (_tile(rows + 1, WIDE_PANELS, _in_one_piece, RUN) for rows in range(WIDE_ROWS))


@compiled
def multiply_wide(x: Rows, num_rows: int, panel: Pointer, spacing: int, depth: int, out: Rows) -> None:
    """Write the products with several panels, which are `spacing` apart, side by side."""
    arguments = x, panel, spacing, depth, out, False, Ahead(panel + FETCH_AHEAD, 0, LANES)
    if num_rows == 2:
        _wide_2(*arguments)
    else:
        _wide_1(*arguments)
