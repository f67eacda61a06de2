"""The register-tiled matrix product (GEMM) under both linear layers and attention.

The right-hand matrix is cut into panels of 16 columns, each stored as `[depth][16]`. A result is summed along
the depth from first to last, whichever tile it falls in, so it is the same bit for bit in any batch.
"""

from collections.abc import Callable
from typing import Any, NamedTuple, TypeVar

from worker.kernels.cpu.compiler import compiled, inlined
from worker.kernels.cpu.llvm import LANES
from worker.kernels.cpu.tiles import WIDE_PANELS, Tile, cut_into_tiles, in_tiles
from worker.kernels.cpu.vector import Pointer, fma, load, prefetch, scratch, splat, store

Panel = TypeVar("Panel")

WIDE_ROWS = 2  # up to this many rows are multiplied by several panels at once
# How many numbers ahead a lone tile prefetches. It reads a panel only once, and a whole one would crowd the L1 cache.
PREFETCH_DISTANCE = 512
SUM_DEPTH = 128  # the terms in each partial sum: one long sum would round several times worse


class Rows(NamedTuple):
    """A matrix of float32 with `stride` numbers from one row to the next."""

    first: Pointer
    stride: int


class PagedPanel(NamedTuple):
    """A panel with 16 of its rows in each of `pages`."""

    first: Pointer
    pages: Pointer
    page_stride: int


class Operands(NamedTuple):
    """What a tile needs to write `x @ panel` to `out`, or to add it."""

    x: Rows
    panel: Any
    spacing: int  # in numbers, to the next panel that a wide tile reads
    depth: int
    out: Rows
    add: bool
    upcoming: Any  # the panel to prefetch meanwhile


def _make_tile(num_rows: int, num_panels: int, locate: Callable[[Panel, int], Pointer], piece_rows: int) -> Tile:
    """Build the micro-kernel for a tile of this size.

    A panel lies in contiguous pieces of `piece_rows` rows, and `locate` finds the piece that starts at a given row.
    """

    @inlined
    def multiply_tile(operands: Operands, first_row: int, tile_index: int, prefetch_step: int) -> None:
        x, panel, spacing, depth, out, add, upcoming = operands
        x = Rows(x.first + first_row * x.stride, x.stride)
        out = Rows(out.first + first_row * out.stride, out.stride)
        sums = scratch(num_rows * num_panels * LANES)
        for start in range(0, depth, SUM_DEPTH):
            for index in range(num_rows * num_panels):
                store(sums + index * LANES, splat(0.0))

            for piece_start in range(start, min(start + SUM_DEPTH, depth), piece_rows):
                count = min(piece_rows, depth - piece_start)
                piece = locate(panel, piece_start)
                ahead = locate(upcoming, piece_start) + tile_index * prefetch_step * count
                for k in range(count):
                    for column in range(num_panels):
                        prefetch(ahead + column * spacing + k * prefetch_step)
                        weights = load(piece + column * spacing + k * LANES)
                        for row in range(num_rows):
                            total = sums + (row * num_panels + column) * LANES
                            store(total, fma(x.first[row * x.stride + piece_start + k], weights, load(total)))

            for index in range(num_rows * num_panels):
                result = out.first + index // num_panels * out.stride + index % num_panels * LANES
                partial_sum = load(sums + index * LANES)
                store(result, load(result) + partial_sum if add or start > 0 else partial_sum)

    return multiply_tile


def _make_multiply(
    locate: Callable[[Panel, int], Pointer], piece_rows: int
) -> Callable[[Rows, int, Panel, int, Rows, bool, Panel], None]:
    """Build the product of any number of rows with one kind of panel. The parameters are those of `_make_tile`."""
    run_tiles = in_tiles(lambda height: _make_tile(height, 1, locate, piece_rows))

    @compiled
    def multiply(x: Rows, num_rows: int, panel: Panel, depth: int, out: Rows, add: bool, upcoming: Panel) -> None:
        """Write or add `x @ panel` to 16 columns of `out`, and meanwhile prefetch `upcoming`."""
        run_tiles(cut_into_tiles(num_rows), Operands(x, panel, 0, depth, out, add, upcoming))

    return multiply


@inlined
def _locate_contiguous(panel: Pointer, row: int) -> Pointer:
    return panel + row * LANES


@inlined
def _locate_paged(panel: PagedPanel, row: int) -> Pointer:
    return panel.first + panel.pages[row // LANES] * panel.page_stride


multiply = _make_multiply(_locate_contiguous, SUM_DEPTH)
multiply_paged = _make_multiply(_locate_paged, LANES)
_wide_one_row = _make_tile(1, WIDE_PANELS, _locate_contiguous, SUM_DEPTH)
_wide_two_rows = _make_tile(2, WIDE_PANELS, _locate_contiguous, SUM_DEPTH)


@compiled
def multiply_wide(x: Rows, num_rows: int, panel: Pointer, spacing: int, depth: int, out: Rows) -> None:
    """Multiply one or two rows by several panels that are `spacing` apart, and write the results side by side."""
    operands = Operands(x, panel, spacing, depth, out, False, panel + PREFETCH_DISTANCE)
    if num_rows == 2:
        _wide_two_rows(operands, 0, 0, LANES)
    else:
        _wide_one_row(operands, 0, 0, LANES)
