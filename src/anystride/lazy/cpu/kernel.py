"""The code generator: a kernel for one schedule."""

import functools
import math
from collections.abc import Collection, Hashable, Iterator, Sequence
from dataclasses import dataclass, replace

import torch

from anystride.expr.cpu import DEPTH, NARROW, Point, entries
from anystride.expr.graph import Node
from anystride.jit import (
    Coordinate,
    Index,
    Inputs,
    Int,
    Kernel,
    MaybeDirect,
    MaybeOutput,
    Number,
    Operand,
    Output,
    Table,
    Tile,
    Value,
    Var,
    View,
    any_lane,
    carry,
    cases,
    constant,
    exp_nonpositive,
    fill,
    finite_max,
    gemm,
    lift,
    local,
    loop,
    maximum,
    minimum,
    repeat,
    softmax_step,
    unravel,
    when,
    where,
)
from anystride.jit.elementary import FORMATS
from anystride.jit.microkernel import TILE_ROWS
from anystride.jit.summation import RUN
from anystride.lazy.cpu.screen import Screen
from anystride.lazy.cpu.tiles import COUNTS, CURSOR, LEFT, OTHER, RUNNING, SUMS, TOTAL, VALUES, Tiles
from anystride.lazy.cpu.topk import MOST_INSERTED, buffer_top_k, empty_key, flush_top_k, insert_top_k, recoded
from anystride.lazy.plan import Schedule, Varies
from anystride.lazy.problem import SELECTING

RECENT_KERNELS = 256
"""So many stay loaded even if no trace refers to them. A reduction with ranges leaves no trace."""


@dataclass(frozen=True, eq=False)
class Arguments:
    leaves: Inputs
    result: Output
    row_max: MaybeOutput
    indices: MaybeDirect
    block: MaybeDirect
    """For a sparse task: its first lane, its end, and the first and the last but one of its ranges."""
    ranges: MaybeDirect
    memory: Tile
    first_row: Coordinate
    rows: Coordinate
    first_lane: Coordinate
    lanes: Coordinate
    inner: Int
    outer_axes: Table
    """For each reduced axis but the inner one: its size, and its stride in each leaf."""
    outer_rank: Int
    outer_points: Int
    step: Coordinate
    steps: Int
    terms_per_step: Int


@functools.lru_cache(maxsize=RECENT_KERNELS)
def kernel_for(
    schedule: Schedule, dtype: torch.dtype, lanes: int, vectors: int, has_rows: bool, paired: bool
) -> tuple[Kernel, Tiles]:
    kernel = Kernel(reduce_formula, schedule=schedule, vectors=vectors, has_rows=has_rows, paired=paired)
    return kernel, Tiles(schedule, dtype.itemsize, lanes, vectors, has_rows, paired)


def reduce_formula(x: Arguments, *, schedule: Schedule, vectors: int, has_rows: bool, paired: bool) -> None:
    """A task owns a block of the results, and works through the whole reduction for it, in order.

    For each point of the outer reduced axes, it computes what varies only across the lanes. For each block of the
    inner axis, it computes what varies only along that. Then it takes the pairs a panel at a time, summing the
    block in registers before it adds that to its results. A step takes whole blocks, and leaves all in scratch for the
    next, so the number of steps changes no bit.
    """
    _, tiles = kernel_for(schedule, x.memory.dtype, x.memory.lanes, vectors, has_rows, paired)
    _Reduction(x, schedule, tiles).run()


class _Reduction:
    def __init__(self, x: Arguments, schedule: Schedule, tiles: Tiles) -> None:
        self._x, self._schedule, self._tiles, self._memory, self._dtype = x, schedule, tiles, x.memory, x.memory.dtype
        self._lanes, self._panel = self._memory.lanes, tiles.panel
        self._in_panel = set(tiles.tiled)
        """The nodes that have been computed for a whole panel."""
        self._leaves = list(map(x.leaves, range(len(schedule.leaves))))
        self._first_row, self._rows, block = x.first_row, x.rows, x.block
        # A dense task takes the one range of the whole inner axis. A sparse one finds its place in a table.
        words = [Var(x.first_lane), Var(x.first_lane + x.lanes), Var(0), Var(1)]
        with when(block.present):
            for n, word in enumerate(words):
                word.value = block.as_view(torch.int64).get(0, 0, n)
        self._first, stop, *self._ranges = (word.value for word in words)
        self._count = stop - self._first
        self._blocks = Var(0)
        """Of the inner axis, that have been added to the sums."""
        self._screen = Screen(tiles, self._tile, schedule.keep) if tiles.screened else None

    def run(self) -> None:
        x, cursor = self._x, replace(self._tile(CURSOR), strides=(8,), dtype=torch.int64)
        point, number, offset = Var(0), Var(self._ranges[0]), Var(0)
        kept, is_last, terms = (point, number, offset, self._blocks), x.step == x.steps - 1, Var(0)
        with when(x.step == 0):
            self._clear()
        with when(x.step > 0):
            for n, word in enumerate(kept):
                word.value = cursor.get(n)
        with repeat(lambda: (point.value < x.outer_points) & (is_last | (terms.value < x.terms_per_step))):
            leaves = self._leaves_at(point.value)
            with when((number.value == self._ranges[0]) & (offset.value == 0)):
                self._stage(Varies.NOWHERE, leaves, (0, 0), (1, 1))
                self._stage(Varies.LANES, leaves, (0, self._first), (1, self._count))
                if self._screen:
                    self._screen.summarise(Varies.LANES, self._count)
            first, stop = self._range(number.value)
            start = first + offset.value
            count = minimum(self._tiles.inner, stop - start)
            with when(count > 0):
                self._take_block(leaves, start, count)
            terms.value += count
            offset.value += count
            with when(start + count == stop):
                offset.value, number.value = 0, number.value + 1
            with when(number.value >= self._ranges[1]):
                number.value, point.value = self._ranges[0], point.value + 1
        for n, word in enumerate(kept):
            cursor.set(n, word.value)
        with when(is_last):
            self._carry(self._blocks.value + 1, last=True)
            self._store(self._tiles.width * self._schedule.keep)

    def _clear(self) -> None:
        kind, tiles, dtype = self._schedule.kind, self._tiles, self._dtype
        planes = tiles.width * self._schedule.keep
        self._fill(SUMS, planes * tiles.rows, empty_key(dtype) if kind in SELECTING else 0)
        if kind in SELECTING:
            self._fill(OTHER, 2 * planes, constant(-1, FORMATS[dtype].integer).bits_as(dtype))
            self._fill(COUNTS, tiles.width, 0)
        elif kind == "softmax":
            self._fill(OTHER, 2 * planes, -math.inf)

    def _take_block(self, leaves: Sequence[Operand], start: Value, count: Value) -> None:
        self._stage(Varies.INNER, leaves, (0, start), (1, count))
        self._stage(Varies.ROWS_AND_INNER, leaves, (self._first_row, start), (self._rows, count))
        self._stage(Varies.PAIRS, leaves, (start, self._first), (count, self._count))
        left = self._left_factor(count) if self._schedule.kind == "product" else None
        if self._screen:
            self._screen.begin_block(self._blocks.value * self._tiles.inner, count)
        for column in loop(0, self._count, self._panel):
            self._take_panel(column, start, count, left)
        self._blocks.value += 1
        self._carry(self._blocks.value, last=False)

    # Memory

    def _tile(self, key: Hashable) -> View:
        offset, plane, row = self._tiles.places[key]
        return replace(self._memory.moved(offset), strides=(plane, row, self._dtype.itemsize))

    def _spilled(self, node: Node) -> View:
        return self._tile(("spilled", node))

    def _matrix(self, key: Hashable) -> View:
        """All the rows of all the planes, for a routine that takes any stride between them."""
        return self._tile(key).part(0).with_any_strides()

    def _fill(self, key: Hashable, rows: int, number: Number) -> None:
        fill(self._matrix(key), rows, (self._count + self._panel - 1) & -self._panel, lift(number, self._dtype))

    def _carry(self, count: Value, last: bool) -> None:
        if self._schedule.kind not in SELECTING:
            rows = self._tiles.width * self._tiles.rows
            carry(self._matrix(SUMS), self._matrix(TOTAL), rows, self._count, count, last)

    def _store(self, planes: int) -> None:
        sums, others = self._tile(SUMS), self._tile(OTHER)
        outputs = self._x.result, self._x.indices if self._schedule.kind in SELECTING else self._x.row_max
        result, other = (output.at(0, self._first_row, self._first) for output in outputs)
        if self._schedule.keep > MOST_INSERTED:
            for entry in loop(0, self._tiles.width):
                flush_top_k(*self._lists(entry, 0), self._count, lift(self._schedule.keep))
        if self._schedule.kind in SELECTING:
            for plane in loop(0, planes):
                for c in loop(0, self._count):
                    index = others.get(plane, 0, c).bits_as(FORMATS[self._dtype].integer)
                    other.as_view(torch.int64).set((plane, 0, c), where(index < 0, -1, index.to(torch.int64)))
                    sums.set((plane, 0, c), where(index < 0, math.inf, recoded(sums.get(plane, 0, c))))
        elif self._schedule.kind == "softmax":
            for plane in loop(0, self._tiles.roots[0].width):
                for c in loop(0, self._count, self._lanes):
                    others[plane, 0, c] = finite_max(others[plane, 0, c])
            other.store(others.with_any_strides(), self._tiles.roots[0].width, 1, self._count)
        result.store(sums.with_any_strides(), planes, self._rows, self._count)

    # Places

    def _leaves_at(self, number: Value) -> list[Operand]:
        """The leaves at one point of the reduced axes but the inner one."""
        axes, offsets = self._x.outer_axes, [Var(0) for _ in self._leaves]
        for axis, index in unravel(number, self._x.outer_rank, axes.get):
            for n, offset in enumerate(offsets):
                offset.value += index * axes.get(axis, 1 + n)
        return [leaf.moved(offset.value) for leaf, offset in zip(self._leaves, offsets, strict=True)]

    def _range(self, number: Value) -> tuple[Value, Value]:
        """The start and the end of a range of the inner axis. A task that has none is given an empty one."""
        ranges = self._x.ranges
        first, stop = Var(0), Var(where(ranges.present, 0, self._x.inner))
        with when(ranges.present & (number < self._ranges[1])):
            first.value, stop.value = (ranges.as_view(torch.int64).get(0, number, n) for n in range(2))
        return first.value, stop.value

    # Stages

    def _stage(
        self, varies: Varies, leaves: Sequence[Operand], corner: tuple[Index, Index], shape: tuple[Index, Index]
    ) -> None:
        """Load the leaves that vary just so, and compute the nodes that do and that later stages need."""
        nodes = [x for x in self._tiles.stored if self._tiles.varies[x] == varies]
        for node in nodes:
            if node.op == "leaf":
                leaves[node.detail].at(0, *corner).load(self._tile(node).with_any_strides(), node.width, *shape)
        if computed := [node for node in nodes if node.op != "leaf"]:
            self._sweep({node: node for node in computed}, set(self._tiles.stored) - set(computed), varies, shape)

    def _sweep(
        self, targets: dict[Hashable, Node], known: Collection[Node], varies: Varies, shape: tuple[Index, Index]
    ) -> None:
        for row in loop(0, shape[0]):
            for column in loop(0, shape[1], self._lanes):

                def read(node: Node, entry: Index, row: Value = row, column: Value = column) -> Value:
                    own, tile = self._tiles.varies[node], self._tile(node)
                    return tile[entry, row if own == varies else 0, column] if own else tile.broadcast(entry)

                point = Point(list(targets.values()), known, read, self._spilled, self._dtype, self._lanes)
                for key, node in targets.items():
                    for entry in entries(node.width):
                        self._tile(key)[entry, row, column] = point.at(node, entry)

    def _left_factor(self, count: Value) -> View:
        """A matrix with a row for each entry of its width and each of the task's rows."""
        left = self._tiles.roots[1]
        shape = Varies.ROWS_AND_INNER if self._tiles.rows > 1 else Varies.INNER
        if left in self._tiles.stored and self._tiles.varies[left] == shape:
            return self._matrix(left)
        self._sweep({LEFT: left}, set(self._tiles.stored), Varies.ROWS_AND_INNER, (self._rows, count))
        return self._matrix(LEFT)

    # Pairs

    def _point(self, roots: Sequence[Node], row: Index, column: Value, within: Index = 0, lanes: int = 0) -> Point:
        """At one entry of the inner axis, over a panel or a part of one."""
        lanes = lanes or self._panel

        def read(node: Node, entry: Index) -> Value:
            varies, tile = self._tiles.varies[node], self._tile(node)
            if node in self._in_panel:
                return tile.at(0, row, within).read(lanes)
            if Varies.LANES in varies:
                return tile.at(entry, row if varies == Varies.PAIRS else 0, column + within).read(lanes)
            return tile.get(entry, 0, row if varies else 0).splat(lanes)

        return Point(roots, {*self._tiles.stored, *self._in_panel}, read, self._spilled, self._dtype, lanes)

    def _take_panel(self, column: Value, start: Value, count: Value, left: View | None) -> None:
        kind, (f, *_), tiles = self._schedule.kind, self._tiles.roots, self._tiles
        for node in tiles.tiled:
            with cases() as case:
                if self._screen:
                    with case(self._screen.is_on.value):
                        self._sum_candidates(self._screen, node, column, count)
                with case():
                    self._tile_sum(node, column, count)
        if tiles.early:
            for row in loop(0, count):
                point = self._point(tiles.early, row, column)
                for node in tiles.early:
                    self._tile(node).at(0, row).write(point.at(node, 0))
            self._in_panel.update(tiles.early)
        if kind == "sum":
            sums = self._running(tiles.width)
            for row in loop(0, count):
                point = self._point([f], row, column)
                for entry in entries(f.width):
                    sums[entry] = point.added_to(sums[entry], f, entry)
            sums.add_to(self._tile(SUMS).at(0, 0, column))
        elif kind == "softmax":
            self._softmax(column, count)
        elif left is not None:
            for row, entry, value in self._values(column, count):
                self._tile(VALUES).at(entry, row).write(value)
            rows, columns = (tiles.width - 1) * tiles.rows + self._rows, minimum(self._panel, self._count - column)
            gemm(self._matrix(SUMS).at(0, column), left, self._matrix(VALUES), rows, columns, count, add=True)
        else:
            self._top_k(column, start, count)

    def _values(self, column: Value, count: Value) -> Iterator[tuple[Value, Index, Value]]:
        """The first formula, over a panel."""
        f = self._tiles.roots[0]
        for row in loop(0, count):
            point = self._point([f], row, column)
            for entry in entries(f.width):
                yield row, entry, point.at(f, entry)

    def _running(self, width: int) -> "_Running":
        return _Running(self._tile(RUNNING), width, self._panel)

    def _softmax(self, column: Value, count: Value) -> None:
        """One step of an online softmax: find the block's maxima, rescale what came before, and add the block."""
        (f, weights), values, panel = self._tiles.roots, self._tile(VALUES), self._panel
        maxima, shifts = (self._tile(OTHER).at(0, row, column) for row in range(2))
        highest = self._running(f.width)
        for entry in entries(f.width):
            shifts.at(entry).write(maxima.at(entry).read(panel))
            highest[entry] = maxima.at(entry).read(panel)
        for row, entry, value in self._values(column, count):
            values.at(entry, row).write(value)
            highest[entry] = maximum(value, highest[entry])
        for entry in entries(f.width):
            with when(any_lane(highest[entry] == math.inf)):
                hides_nan = (highest[entry] == math.inf) & self._has_met_nan(entry, column, count)
                highest[entry] = where(hides_nan, math.nan, highest[entry])
        for entry in entries(self._tiles.width):
            own = entry if f.width > 1 else 0
            _, decay = softmax_step(shifts.at(own).read(panel), highest[own])
            recent, carried = (self._tile(key).at(entry, 0, column) for key in (SUMS, TOTAL))
            recent.write(recent.read(panel) * decay)
            with when(self._blocks.value >= RUN):
                carried.write(carried.read(panel) * decay)
        for entry in entries(f.width):
            maxima.at(entry).write(highest[entry])
            shifts.at(entry).write(finite_max(highest[entry]))

        sums = self._running(self._tiles.width)
        for row in loop(0, count):

            def weight(entry: Index, row: Value = row) -> Value:
                return exp_nonpositive(values.at(entry, row).read(panel) - shifts.at(entry).read(panel))

            point, shared = self._point([weights], row, column), weight(0) if f.width == 1 else None
            for entry in entries(self._tiles.width):
                sums[entry] += (weight(entry) if shared is None else shared) * point.at(weights, entry)
        sums.add_to(self._tile(SUMS).at(0, 0, column))

    def _has_met_nan(self, entry: Index, column: Value, count: Value) -> Value:
        """In this block, or in the sums before it. Beside a row_max of +inf those are NaN in any case."""
        keys = SUMS, TOTAL, OTHER
        recent, carried, row_max = (self._tile(key).at(entry, 0, column).read(self._panel) for key in keys)
        total = recent + where(self._blocks.value >= RUN, carried, 0)
        found = Var((total != total) & (row_max < math.inf))
        for row in loop(0, count):
            value = self._tile(VALUES).at(entry, row).read(self._panel)
            found.value |= value != value
        return found.value

    def _top_k(self, column: Value, start: Value, count: Value) -> None:
        """After the first few rows, hardly any has a value below the K-th. The others are overwritten at once."""
        (f,), width, keep = self._tiles.roots, self._tiles.width, self._schedule.keep
        worst, numbers, listed = self._running(width), local(torch.int64, self._tiles.inner), Var(0)
        for entry in entries(width):
            worst[entry] = recoded(self._tile(SUMS).at((keep - 1) * width + entry, 0, column).read(self._panel))
        for row in loop(0, count):
            point, wanted = self._point([f], row, column), Var(lift(False))
            for entry in entries(width):
                value = point.at(f, entry)
                self._tile(VALUES).at(entry, listed.value).write(value)
                wanted.value |= any_lane(~(value >= worst[entry]))
            numbers.set(listed.value, start + row)
            listed.value += wanted.value.to(torch.int64)

        columns, first = minimum(self._panel, self._count - column), self._schedule.kind == "min"
        for entry in loop(0, width):
            values, sizes = self._tile(VALUES).part(entry).with_any_strides(), (listed.value, columns, lift(keep))
            lists = self._lists(entry, column)
            if keep > MOST_INSERTED:
                buffer_top_k(values, numbers, *lists, *sizes, nan_first=first)
            else:
                insert_top_k(values, numbers, lists[0], lists[1], *sizes, nan_first=first)

    def _lists(self, entry: Value, column: Index) -> tuple[View, View, View, View]:
        """For one entry of the width, the keys, indices and ranks of a top-k, and the counts of its buffers."""

        def places(key: Hashable, row: int) -> View:
            x = self._tile(key).at(entry, row, column)
            return replace(x, strides=(lift(x.strides[0] * self._tiles.width), x.strides[2]))

        return places(SUMS, 0), places(OTHER, 0), places(OTHER, 1), self._tile(COUNTS).part(entry).part(0).at(column)

    def _tile_sum(self, node: Node, column: Value, count: Value) -> None:
        """A wide sum over a panel. A dot product is a GEMM, and any other is tiled like it."""
        (terms,), varies = node.arguments, self._tiles.varies
        factors = {varies[x]: x for x in terms.arguments if x.width == terms.width and x in self._tiles.stored}
        if terms.op == "mul" and factors.keys() == {Varies.INNER, Varies.LANES}:
            left, right = self._matrix(factors[Varies.INNER]).T, self._matrix(factors[Varies.LANES]).at(0, column)
            for front in loop(0, terms.width, DEPTH):
                sizes = count, minimum(self._panel, self._count - column), minimum(DEPTH, terms.width - front)
                gemm(self._matrix(node), left.at(0, front), right.at(front), *sizes, add=front > 0)
            return
        lanes = min(self._panel, 2 * self._lanes)
        for within in loop(0, minimum(self._panel, self._count - column), lanes):
            for front in loop(0, terms.width, DEPTH):
                for top in loop(0, count, TILE_ROWS):
                    self._sum_rows(node, [top + n for n in range(TILE_ROWS)], front, column, within, lanes)

    def _sum_candidates(self, screen: Screen, node: Node, column: Value, count: Value) -> None:
        for within, listed, found in screen.candidates(column, minimum(self._panel, self._count - column), count):
            for front in loop(0, node.arguments[0].width, DEPTH):
                for top in loop(0, found, TILE_ROWS):
                    rows = [listed.get(minimum(top + n, found - 1)) for n in range(TILE_ROWS)]
                    self._sum_rows(node, rows, front, column, within, self._lanes)

    def _sum_rows(self, node: Node, rows: list[Value], front: Value, column: Value, within: Value, lanes: int) -> None:
        """One register tile of a wide sum, over one block of its entries. A row may be given twice."""
        (terms,), points = node.arguments, [self._point([], row, column, within, lanes) for row in rows]
        sums = [Var(constant(0, self._dtype, lanes)) for _ in rows]
        for entry in loop(front, minimum(front + DEPTH, terms.width)):
            for point, total in zip(points, sums, strict=True):
                total.value = point.added_to(total.value, terms, entry)
        places = [self._tile(node).at(0, row, within) for row in rows]
        for place, total in zip(places, sums, strict=True):
            total.value = where(front > 0, place.read(lanes) + total.value, total.value)
        for place, total in zip(places, sums, strict=True):
            place.write(total.value)


class _Running:
    """A number for each entry of a width, over a panel: in registers if narrow, and else in a tile. It starts at 0."""

    def __init__(self, memory: View, width: int, lanes: int) -> None:
        self._memory, self._width, self._lanes = memory, width, lanes
        self._registers = [Var(constant(0, memory.dtype, lanes)) for _ in range(width if width <= NARROW else 0)]
        for entry in entries(width):
            self[entry] = constant(0, memory.dtype, lanes)

    def __getitem__(self, entry: Index) -> Value:
        if self._registers and isinstance(entry, int):
            return self._registers[entry].value
        return self._memory.at(entry).read(self._lanes)

    def __setitem__(self, entry: Index, value: Value) -> None:
        if self._registers and isinstance(entry, int):
            self._registers[entry].value = value
        else:
            self._memory.at(entry).write(value)

    def add_to(self, totals: View) -> None:
        for entry in entries(self._width):
            totals.at(entry).write(totals.at(entry).read(self._lanes) + self[entry])
