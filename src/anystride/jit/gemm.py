"""GEMM on tiles, and its register microkernel: the one matrix product of the CPU back end."""

from typing import Any

from anystride.jit.control import Var, loop, when
from anystride.jit.function import current
from anystride.jit.prefetch import Lines, Prefetcher
from anystride.jit.routine import Routine
from anystride.jit.values import Index, Number, Value, constant, lift, maximum, minimum, where
from anystride.jit.views import View

# For each number of registers, the heights of a register tile, and for each height its widths in vectors. The first
# does nearly all the work. The others finish edges and serve thin products, with enough independent sums to hide
# the latency of a multiply-add.
_TALLEST = 6
_TILES = {
    16: {_TALLEST: (2, 1), 4: (3, 2, 1), 2: (4, 1), 1: (8, 2, 1)},
    32: {_TALLEST: (4, 3, 2, 1), 4: (4, 2, 1), 2: (4, 1), 1: (8, 4, 1)},
}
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
        _gemm(out, *block, lift(add) | (front > 0), lines.memory, where(front > 0, 0, lines.runs), lines.length)


@Routine
def _gemm(
    out: View, left: View, right: View, rows: Value, columns: Value, depth: Index, add: Value, *lines: Any
) -> None:
    shapes, vectors = _TILES[current().target.registers], (columns + out.lanes - 1) // out.lanes
    prefetcher = Prefetcher(Lines(*lines), rows // _TALLEST * (vectors // shapes[_TALLEST][0]))
    top = lift(0)
    for height, widths in shapes.items():
        bottom = rows - (rows - top) % height
        first = lift(0)
        for width in widths:
            last = vectors - (vectors - first) % width
            for vector in loop(first, last, width):
                column = vector * out.lanes
                for row in loop(top, bottom, height):
                    if height == _TALLEST and width > 1:
                        prefetcher.advance()
                    _microkernel(out.at(row, column), left.at(row), right.at(0, column), height, width, depth, add)
            first = last
        top = bottom


def _microkernel(out: View, left: View, right: View, height: int, width: int, depth: Index, add: Value) -> None:
    columns = range(0, width * out.lanes, out.lanes)
    sums = {(i, c): Var(constant(0, out.dtype, out.lanes)) for i in range(height) for c in columns}
    # Left to itself, LLVM walks from row to row with an addition for each, in every round.
    rows = [left.part(i).pinned() for i in range(height)]

    def add_products(p: Value) -> None:
        panel = {c: right[p, c] for c in columns}
        for i, row in enumerate(rows):
            factor = row.broadcast(p)
            for c in columns:
                sums[i, c].value += factor * panel[c]

    paired: Index = 0
    if height == _TALLEST and width > 1:  # the tiles that do the work take two rounds at a time
        paired = lift(depth) & -2
        for p in loop(0, paired, 2):
            add_products(p)
            add_products(p + 1)
    for p in loop(paired, depth):
        add_products(p)
    with when(add):
        for place, total in sums.items():
            total.value += out[place]
    for place, total in sums.items():
        out[place] = total.value
