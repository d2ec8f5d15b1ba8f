"""What the contraction kernel computes on one box. Tables of offsets make any number of axes look like one.

Every routine takes the same arguments, and gives out = Σ left · right; or out + factor · Σ left · right, if `add`.
"""

import enum
import functools
from collections.abc import Iterator

import torch

from anystride.jit import (
    Index,
    Routine,
    Value,
    Var,
    View,
    accumulators,
    compiler,
    first_lanes,
    loop,
    sum_lanes,
    when,
    where,
)
from anystride.jit.fetching import Queue
from anystride.jit.gemm import gemm_indirect
from anystride.jit.routine import ArgumentType, view_type
from anystride.jit.target import Target

STREAMED_SUMS = 4  # vectors that are summed side by side

Offsets = enum.IntEnum("Offsets", "OUTER_LEFT OUTER_RIGHT OUTER_OUT ROWS DEPTH_LEFT DEPTH_RIGHT", start=0)
"""The tables, in bytes."""
Count = enum.IntEnum("Count", "OUTER ROWS DEPTH COLUMNS RIGHT_STEP OUT_STEP", start=0)
"""The sizes of the four groups of axes, and the bytes from one row of a tile to the next."""


def _matrices(left: View, right: View, out: View, offsets: View, counts: View) -> Iterator[list[View]]:
    for n in loop(0, counts.get(Count.OUTER)):
        yield [x.moved(offsets.get(table, n)) for table, x in enumerate((left, right, out))]


@Routine
def product(
    left: View, right: View, out: View, offsets: View, counts: View, queue: View, factor: Value, add: Value
) -> None:
    """The left factor has a table for its rows and one for the depth. The other two are matrices in scratch."""
    in_rows, in_depth = map(offsets.part, (Offsets.ROWS, Offsets.DEPTH_LEFT))
    rows, columns, depth = map(counts.get, (Count.ROWS, Count.COLUMNS, Count.DEPTH))
    for a, b, c in _matrices(left, right, out, offsets, counts):
        b, c = b.as_rows(counts.get(Count.RIGHT_STEP)), c.as_rows(counts.get(Count.OUT_STEP))
        gemm_indirect(c, a, in_rows, in_depth, b, rows, columns, depth, factor, add, Queue(queue))


@Routine
def stream(
    left: View,
    right: View,
    out: View,
    offsets: View,
    counts: View,
    queue: View,
    factor: Value,
    add: Value,
    *,
    summed: bool,
    repeated: bool,
    padded: bool,
) -> None:
    """Lane by lane along the columns, which may be `summed`. The right factor may be `repeated` along them.

    Unless `out` is `padded`, nothing is written past its last column.
    """
    lanes, depth, columns = out.lanes, counts.get(Count.DEPTH), counts.get(Count.COLUMNS)
    together, whole = columns & -(STREAMED_SUMS * lanes), columns & -lanes

    def add_terms(sums: list[Var], a: View, b: View, c: Index, count: Index | None = None) -> None:
        for n, total in enumerate(sums):
            x, y = a.at(c + n * lanes), b if repeated else b.at(c + n * lanes)
            term = total.value + x.read(lanes, count) * (y.broadcast(0) if repeated else y.read(lanes, count))
            total.value = term if count is None else where(first_lanes(count, lanes), term, total.value)

    def terms(a: View, b: View) -> Iterator[tuple[View, View]]:
        for k in loop(0, depth):
            yield a.moved(offsets.get(Offsets.DEPTH_LEFT, k)), b.moved(offsets.get(Offsets.DEPTH_RIGHT, k))

    def sum_row(a: View, b: View, total: View) -> None:
        sums = accumulators(out, STREAMED_SUMS)
        for x, y in terms(a, b):
            for c in loop(0, together, STREAMED_SUMS * lanes):
                Queue(queue).advance(2 * STREAMED_SUMS)
                add_terms(sums, x, y, c)
            for c in loop(together, whole, lanes):
                add_terms(sums[:1], x, y, c)
            with when(whole < columns):
                add_terms(sums[1:2], x, y, whole, columns - whole)
        found = sum_lanes((sums[0].value + sums[1].value) + (sums[2].value + sums[3].value))
        total.set(0, where(add, total.get(0) + factor * found, found))

    def sum_vectors(a: View, b: View, row: View, c: Value, width: int, count: Value | None = None) -> None:
        sums, stored = accumulators(out, width), None if padded else count
        for x, y in terms(a, b):
            add_terms(sums, x, y, c, count)
        with when(add):
            for n, total in enumerate(sums):
                total.value = row.at(c + n * lanes).read(lanes, stored) + factor * total.value
        for n, total in enumerate(sums):
            row.at(c + n * lanes).write(total.value, stored)

    for a, b, row in _matrices(left, right, out, offsets, counts):
        if summed:
            sum_row(a, b, row)
            continue
        for c in loop(0, together, STREAMED_SUMS * lanes):
            Queue(queue).advance(2 * STREAMED_SUMS * depth)
            sum_vectors(a, b, row, c, STREAMED_SUMS)
        for c in loop(together, whole, lanes):
            sum_vectors(a, b, row, c, 1)
        with when(whole < columns):
            sum_vectors(a, b, row, whole, 1, columns - whole)


@functools.cache
def address(routine: Routine[...], dtype: torch.dtype, target: Target, **constants: bool) -> int:
    words, tables = view_type(torch.int64, 1, target), view_type(torch.int64, 2, target)
    types: tuple[ArgumentType, ...] = *[view_type(dtype, 1, target)] * 3, tables, words, words, dtype, torch.bool
    return compiler.link(routine.compile(types, target, **constants))
