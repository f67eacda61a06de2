"""The matrix product under both linear layers and attention.

The right-hand matrix is cut into panels of 16 columns, each stored as `[depth][16]`. A result is summed along
the depth from first to last, whichever tile it falls in, so it is the same bit for bit in any batch.
"""

from collections.abc import Callable
from typing import Any, NamedTuple, TypeVar

from worker.kernels.cpu.compiler import compiled, inlined
from worker.kernels.cpu.llvm import LANES
from worker.kernels.cpu.tiles import WIDE_PANELS, Tile, in_tiles
from worker.kernels.cpu.vector import Pointer, fma, load, prefetch, scratch, splat, store

Panel = TypeVar("Panel")

WIDE_ROWS = 2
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


class Product(NamedTuple):
    x: Rows
    panel: Any
    spacing: int  # in numbers, to the next panel that a wide tile reads
    depth: int
    out: Rows
    add: bool
    upcoming: Any


def _tile(num_rows: int, num_panels: int, locate: Callable[[Panel, int], Pointer], piece: int) -> Tile:
    @inlined
    def multiply_tile(product: Product, first_row: int, share: int, pace: int) -> None:
        x, panel, spacing, depth, out, add, ahead = product
        x, out = Rows(x.first + first_row * x.stride, x.stride), Rows(out.first + first_row * out.stride, out.stride)
        sums = scratch(num_rows * num_panels * LANES)
        for start in range(0, depth, RUN):
            for index in range(num_rows * num_panels):
                store(sums + index * LANES, splat(0.0))
            for first in range(start, min(start + RUN, depth), piece):
                count = min(piece, depth - first)
                numbers, upcoming = locate(panel, first), locate(ahead, first) + share * pace * count
                for k in range(count):
                    for column in range(num_panels):
                        prefetch(upcoming + column * spacing + k * pace)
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
    run = in_tiles(lambda height: _tile(height, 1, locate, piece))

    @compiled
    def multiply(x: Rows, num_rows: int, panel: Panel, depth: int, out: Rows, add: bool, upcoming: Panel) -> None:
        """Write or add `x @ panel` to 16 columns of `out`, and meanwhile fetch `upcoming`."""
        run(num_rows, Product(x, panel, 0, depth, out, add, upcoming))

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
    product = Product(x, panel, spacing, depth, out, False, panel + FETCH_AHEAD)
    if num_rows == 2:
        _wide_2(product, 0, 0, LANES)
    else:
        _wide_1(product, 0, 0, LANES)
