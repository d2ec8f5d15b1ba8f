"""GEMM on tiles, and its register microkernel: the one matrix product of the CPU back end."""

from collections.abc import Iterator
from dataclasses import replace
from typing import Any

from anystride.jit.control import Var, loop, when
from anystride.jit.function import current
from anystride.jit.microkernel import TILE_ROWS, Microkernel
from anystride.jit.prefetch import Lines, Prefetcher
from anystride.jit.routine import Routine
from anystride.jit.values import Index, Number, Value, add_pair_products, constant, lift, maximum, minimum, where
from anystride.jit.views import View

DEPTH = 256
"""Terms that are summed in registers before they are added to `out`. A longer chain would lose digits."""


def gemm(
    out: View,
    left: View,
    right: View,
    rows: Index,
    columns: Index,
    depth: Index,
    *,
    add: Number = False,
    prefetch: Lines | None = None,
) -> None:
    """out[:rows, :columns] = left[:rows, :depth] @ right[:depth, :columns], plus what `out` held if `add`.

    ::

                        right
                      ┌──┬──┬──┐     A panel of `right`, a few vectors wide, stays in the first-level cache while
                      │  │▒▒│  │     the rows of `left` pass by it. The tile where they cross is summed in
            left      └──┴──┴──┘     registers.
        ┌──────────┐  ┌──┬──┬──┐
        │▒▒▒▒▒▒▒▒▒▒│  │  │██│  │     `left` is read one element at a time, so it may be transposed. `right` and
        │          │  │  │  │  │     `out` are read in whole vectors, so their rows must be padded to those.
        └──────────┘  └──┴──┴──┘

    Every element is summed in order, in blocks of DEPTH, so its bits don't depend on where in a tile it falls. The
    lines in `prefetch` are fetched a few at a time along the way.
    """
    lines = prefetch or Lines.none()
    for front in loop(0, maximum(depth, 1), DEPTH):
        block = left.at(0, front), right.at(front), lift(rows), lift(columns), minimum(depth - front, DEPTH)
        gemm_block(out, *block, lift(add) | (front > 0), replace(lines, runs=where(front > 0, 0, lines.runs)))


def gemm_block(
    out: View,
    left: View,
    right: View,
    rows: Value,
    columns: Value,
    depth: Value,
    add: Value,
    prefetch: Lines,
    *,
    paired: bool = False,
    streams: bool = False,
) -> None:
    """One block of `gemm`. If `paired`, both factors have that format, with two terms in a word.

    `streams` is for a left factor that comes from memory. The next rows are then fetched as these are read, and the
    block may be deeper than DEPTH, so that rows are read in long runs.
    """
    lines = prefetch.memory, lift(prefetch.runs), lift(prefetch.length)
    _gemm(
        out,
        left,
        right,
        rows,
        columns,
        depth + 1 >> 1 if paired else depth,
        add,
        *lines,
        paired=paired,
        streams=streams,
    )


@Routine
def _gemm(
    out: View,
    left: View,
    right: View,
    rows: Value,
    columns: Value,
    depth: Index,
    add: Value,
    *lines: Any,
    paired: bool,
    streams: bool,
) -> None:
    shapes, vectors = Microkernel.of(current().target).tiles, (columns + out.lanes - 1) // out.lanes
    prefetcher = Prefetcher(Lines(*lines), rows // TILE_ROWS * (vectors // shapes[TILE_ROWS][0]))
    top = lift(0)
    for height, widths in shapes.items():
        bottom = rows - (rows - top) % height
        first = lift(0)
        for width in widths:
            last = vectors - (vectors - first) % width
            for vector in loop(first, last, width):
                column = vector * out.lanes
                for row in loop(top, bottom, height):
                    if height == TILE_ROWS and width > 1:
                        prefetcher.advance()
                    tile, rows_of_left, panel = out.at(row, column), left.at(row), right.at(0, column)
                    for front, count, adds in _chains(depth, add, streams):
                        factors = rows_of_left.at(0, front), panel.at(front)
                        _microkernel(tile, *factors, height, width, count, adds, paired, streams)
            first = last
        top = bottom


def _chains(depth: Index, add: Value, deep: bool) -> Iterator[tuple[Index, Index, Value]]:
    """The start and the length of each run of terms that is summed in registers, and whether it adds to `out`."""
    if not deep:
        yield 0, depth, add
        return
    for front in loop(0, depth, DEPTH):
        yield front, minimum(depth - front, DEPTH), add | (front > 0)


def _microkernel(
    out: View, left: View, right: View, height: int, width: int, depth: Index, add: Value, paired: bool, streams: bool
) -> None:
    columns = range(0, width * out.lanes, out.lanes)
    sums = {(i, c): Var(constant(0, out.dtype, out.lanes)) for i in range(height) for c in columns}
    # Left to itself, LLVM walks from row to row with an addition for each, in every round.
    rows = [left.part(i).pinned() for i in range(height)]

    def add_products(p: Value) -> None:
        panel = {c: right[p, c] for c in columns}
        for i, row in enumerate(rows):
            factor = row.broadcast(p)
            for c in columns:
                total = sums[i, c].value
                sums[i, c].value = add_pair_products(total, factor, panel[c]) if paired else total + factor * panel[c]

    even: Index = 0
    if height == TILE_ROWS and (width > 1 or streams):  # the tiles that do the work take two rounds at a time
        even = lift(depth) & -2
        for p in loop(0, even, 2):
            if streams:  # Eight rounds cover a cache line of eight rows.
                left.prefetch(height + (p >> 1 & 7), p & -16)
            add_products(p)
            add_products(p + 1)
    for p in loop(even, depth):
        add_products(p)
    with when(add):
        for place, total in sums.items():
            total.value += out[place]
    for place, total in sums.items():
        out[place] = total.value
