"""GEMM on tiles, and its register microkernel: the one matrix product of the CPU back end."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from typing import Any, NamedTuple

from anystride.jit.control import Var, loop, when
from anystride.jit.fetching import Queue
from anystride.jit.function import current
from anystride.jit.microkernel import NEAR, TILE_ROWS, Microkernel, block_tile
from anystride.jit.prefetch import Lines, Prefetcher
from anystride.jit.routine import Routine
from anystride.jit.streams import Streams
from anystride.jit.values import (
    Index,
    Number,
    Value,
    add_pair_products,
    clamp,
    constant,
    lift,
    maximum,
    minimum,
    pinned,
    where,
)
from anystride.jit.views import CACHE_LINE, View

DEPTH = 256
"""Terms that are summed in registers before they are added to `out`. A longer chain would lose digits."""
_BURST = 4  # lines that `gemm` asks for at once
_SEGMENT = 32  # rounds between two bursts of prefetches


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
        _gemm(out, *block, lift(add) | (front > 0), lines.memory, where(front > 0, 0, lines.runs), lift(lines.length))


def gemm_indirect(
    out: View,
    left: View,
    row_offsets: View,
    depth_offsets: View,
    right: View,
    rows: Value,
    columns: Value,
    depth: Value,
    factor: Value,
    add: Value,
    queue: Queue,
) -> None:
    """`gemm_block` for a left factor whose element (i, k) lies row_offsets[i] + depth_offsets[k] bytes on.

    Its rows and its depth may then be any number of axes in any order, and it is never packed. With `add`, the
    product is multiplied by the factor.
    """
    shapes, vectors = Microkernel.of(current().target).block_tiles, (columns + out.lanes - 1) // out.lanes
    for front in loop(0, depth, DEPTH):
        count = minimum(depth - front, DEPTH)
        for height, top, bottom in _row_runs(rows, list(shapes), _tallest(shapes, vectors)):
            for row in loop(top, bottom, height):
                band = _Tables(row_offsets.at(row), depth_offsets.at(front))
                for width, first, last in _column_runs(vectors, shapes[height]):
                    for column in loop(first * out.lanes, last * out.lanes, width * out.lanes):
                        tile = _RegisterTile(left, right.at(front, column), height, width, rows - row, tables=band)
                        for done in loop(0, count, _SEGMENT):
                            terms = minimum(count - done, _SEGMENT)
                            queue.advance(terms * (height * width // 2))
                            tile.add_products(terms)
                        tile.store(out.at(row, column), add | (front > 0), factor)


class _Tables(NamedTuple):
    rows: View
    depth: View


def _tallest(shapes: Mapping[int, Sequence[int]], vectors: Value) -> Value:
    """A shorter tile that spans the columns is quicker than a tall one and a single vector beside it."""
    (tall, (width, *_)), (short, widths), *_ = shapes.items()
    return where(vectors == width + 1, short if width + 1 in widths else tall, tall)


def _row_runs(rows: Value, heights: Sequence[int], tallest: Value | None = None) -> Iterator[tuple[int, Value, Value]]:
    """Each height of a register tile, with the first and the end of the rows that such tiles cover.

    A tile that lacks one row is quicker than two shorter tiles. It takes its last row twice.
    """
    top = lift(0)
    for height in heights:
        spare = int(height - 1 not in (0, *heights))
        bottom = top + maximum(rows + spare - top, 0) // height * height
        bottom = bottom if tallest is None else where(height > tallest, top, bottom)
        yield height, top, bottom
        top = bottom


def _column_runs(vectors: Value, widths: Sequence[int]) -> Iterator[tuple[int, Value, Value]]:
    """The same for widths. Two middling tiles are quicker than a wide one and a single vector."""
    first = lift(0)
    for width in widths:
        last = vectors - (vectors - first) % width
        if width > 2 and width - 1 in widths:
            last = where((vectors - last == 1) & (last > first), last - width, last)
        yield width, first, last
        first = last


@Routine
def _gemm(
    out: View, left: View, right: View, rows: Value, columns: Value, depth: Value, add: Value, *lines: Any
) -> None:
    shapes, vectors = Microkernel.of(current().target).tiles, (columns + out.lanes - 1) // out.lanes
    upcoming, tiles = Lines(*lines), rows // TILE_ROWS * maximum(vectors // shapes[TILE_ROWS][0], 1)
    # A core can wait for only a few lines at once, so a tile's share is asked for in several bursts.
    bursts = clamp(lift(upcoming.runs) * upcoming.length // maximum(tiles * _BURST, 1), 1, maximum(depth >> 3, 1))
    segment, prefetcher = (depth + 2 * bursts - 1) // (2 * bursts) * 2, Prefetcher(upcoming, tiles * bursts)
    for height, top, bottom in _row_runs(rows, list(shapes)):
        for width, first, last in _column_runs(vectors, shapes[height]):
            for column in loop(first * out.lanes, last * out.lanes, width * out.lanes):
                for row in loop(top, bottom, height):
                    tile = _RegisterTile(left.at(row), right.at(0, column), height, width, rows - row)
                    if height == TILE_ROWS:
                        for done in loop(0, depth, segment):
                            prefetcher.advance()
                            tile.add_products(minimum(depth - done, segment))
                    else:
                        tile.add_products(depth)
                    tile.store(out.at(row, column), add)


@Routine
def gemm_block(
    out: View,
    left: View,
    right: View,
    rows: Value,
    columns: Value,
    depth: Value,
    add: Value,
    table: View,
    *,
    paired: bool,
) -> None:
    """`gemm` for blocks that fill the second-level cache. If `paired`, both factors have two terms in a word.

    A few rows of `left` stay in the first-level cache while all of `right` passes by them. On a target that `masks`,
    the rows of `out` need no padding. The `table` is that of some `Streams`.
    """
    kernel, vectors = Microkernel.of(current().target), (columns + out.lanes - 1) // out.lanes
    depth = depth + 1 >> 1 if paired else depth
    # While a band of rows passes the columns, the next band is fetched, a line of each row after every so many rounds.
    # Rows that follow each other closely are fetched by the processor itself.
    line, streams = CACHE_LINE // left.dtype.itemsize, Streams(table)
    to_fetch = where(lift(left.strides[0]) > NEAR, depth + line, 0)
    period = where(to_fetch > 0, line * maximum(columns // block_tile(current().target, out.dtype)[1], 1), DEPTH)
    for height, top, bottom in _row_runs(rows, list(kernel.block_tiles)):
        for row in loop(top, bottom, height):
            fetched = Var(0)
            for width, first, last in _column_runs(vectors, kernel.block_tiles[height]):
                for column in loop(first * out.lanes, last * out.lanes, width * out.lanes):
                    edges = rows - row, (columns - column if kernel.masks else None)
                    for front in loop(0, depth, DEPTH):
                        tile = _RegisterTile(
                            left.at(row, front), right.at(front, column), height, width, *edges, paired
                        )
                        count = minimum(depth - front, DEPTH)
                        with when(count > _SEGMENT):
                            tile.prefetch(out.at(row, column))
                        segment = where(streams.active, minimum(period, _SEGMENT), period)
                        for done in loop(0, count, segment):
                            if height >= TILE_ROWS:
                                with when(fetched.value < to_fetch):
                                    for below in range(height, 2 * height):
                                        left.prefetch(row + below, fetched.value)
                                    fetched.value += line
                            streams.advance()
                            tile.add_products(minimum(count - done, segment))
                        tile.store(out.at(row, column), add | (front > 0))


class _RegisterTile:
    """The microkernel: sums of `height` rows by `width` vectors, which walk along K."""

    def __init__(
        self,
        left: View,
        right: View,
        height: int,
        width: int,
        rows: Value,
        columns: Value | None = None,
        paired: bool = False,
        tables: _Tables | None = None,
    ) -> None:
        """So many `rows` and `columns` remain. Given those, it touches no result beyond them, and a tile that is one
        vector wide reads nothing of `right` beyond them."""
        self._columns, self._paired = range(0, width * right.lanes, right.lanes), paired
        self._sums = {(i, c): Var(constant(0, right.dtype, right.lanes)) for i in range(height) for c in self._columns}
        self._places: list[Index] = [*range(height - 1), minimum(height, rows) - 1]
        last = self._columns[-1]
        self._counts = {c: None if columns is None or c < last else columns - last for c in self._columns}
        # Everything is pinned. Left to itself, LLVM keeps a pointer for each row of each round, and spills them.
        self._rows = [(left.moved(tables.rows.get(i)) if tables else left.part(i)).pinned() for i in self._places]
        self._right, self._offsets = right, tables and tables.depth
        self._along_rows, self._panel = Var(0), Var(right.address)

    def add_products(self, terms: Value) -> None:
        """The tiles that do the work take two rounds at a time."""
        if len(self._rows) < TILE_ROWS:
            for _ in loop(0, terms):
                self._round()
            return
        for _ in loop(0, terms >> 1):
            self._round()
            self._round()
        with when(terms & 1 == 1):
            self._round()

    def _round(self) -> None:
        panel = replace(self._right.elsewhere(self._panel.value), bounds=self._right.bounds)
        readable, distance = self._counts[0] if len(self._columns) == 1 else None, self._along_rows.value
        offset = self._offsets.moved(distance).get(0) if self._offsets else distance
        vectors = {c: panel.at(0, c).read(panel.lanes, readable) for c in self._columns}
        for i, row in enumerate(self._rows):
            factor = row.moved(offset).broadcast(0)
            for c, vector in vectors.items():
                total = self._sums[i, c]
                total.value = (
                    add_pair_products(total.value, factor, vector) if self._paired else total.value + factor * vector
                )
        self._along_rows.value = pinned(distance + (self._offsets or self._rows[0]).strides[0])
        self._panel.value = pinned(self._panel.value + panel.strides[0])

    def prefetch(self, out: View) -> None:
        for i, c in self._sums:
            out.prefetch(i, c, near=True)

    def store(self, out: View, add: Value, factor: Value | None = None) -> None:
        with when(add):
            for (i, c), total in self._sums.items():
                before = out.at(self._places[i], c).read(out.lanes, self._counts[c])
                total.value = before + (total.value if factor is None else total.value * factor)
        for (i, c), total in self._sums.items():
            out.at(self._places[i], c).write(total.value, self._counts[c])
