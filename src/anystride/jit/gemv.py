"""The product of a few rows and a matrix that is dense along K, at the speed of memory."""

import torch

from anystride.jit.control import Var, loop, when
from anystride.jit.conversion import decode
from anystride.jit.function import current
from anystride.jit.lanes import sum_lanes
from anystride.jit.microkernel import Microkernel
from anystride.jit.routine import Routine
from anystride.jit.values import Index, Value, constant, lift, maximum, minimum, where
from anystride.jit.views import View

_HEIGHTS = 4, 2, 1
_AHEAD_BYTES = 4096  # by which prefetching leads, at least


@Routine
def gemv(
    out: View, left: View, lines: View, rows: Value, columns: Value, depth: Value, add: Value, *, stored: torch.dtype
) -> None:
    """out[r, c] = Σ left[r, :depth] · lines[c, :depth], plus what it held if `add`.

    K lies across the lanes. `left` is packed, and `lines` holds the bits of `stored`, which are read once, in place.
    """
    width = Microkernel.of(current().target).dot_columns
    ahead = (lift(_AHEAD_BYTES) // maximum(depth * lines.dtype.itemsize * width, 1) + 1) * width
    for column in loop(0, columns, width):
        picked = [minimum(column + n, columns - 1) for n in range(width)]  # Past the end, the last is repeated.
        sources, top = [lines.part(c) for c in picked], lift(0)
        for height in _HEIGHTS:
            bottom = rows - (rows - top) % height
            for row in loop(top, bottom, height):
                sums = _dots(left.at(row), sources, height, depth, ahead * lines.strides[0], stored)
                totals = {(r, n): total + where(add, out.get(row + r, picked[n]), 0) for (r, n), total in sums.items()}
                for (r, n), total in totals.items():
                    out.set((row + r, picked[n]), total)
            top = bottom


def _dots(
    left: View, sources: list[View], height: int, depth: Value, lead: Value, stored: torch.dtype
) -> dict[tuple[int, int], Value]:
    lanes, dtype = left.lanes, left.dtype
    sums = {(r, n): Var(constant(0, dtype, lanes)) for r in range(height) for n in range(len(sources))}

    def add_products(p: Value, count: Index | None = None) -> None:
        factors = [left[r, p] for r in range(height)]
        for n, source in enumerate(sources):
            source.moved(lead).prefetch(p)
            vector = decode(source.at(p).read(lanes, count), stored, dtype)
            for r, factor in enumerate(factors):
                sums[r, n].value += factor * vector

    whole = depth & -lanes
    for p in loop(0, whole, lanes):
        add_products(p)
    with when(whole < depth):
        add_products(whole, depth - whole)
    return {place: sum_lanes(total.value) for place, total in sums.items()}
