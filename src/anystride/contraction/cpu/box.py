"""The contraction kernel's box, and each tensor's part of it."""

import enum
from collections.abc import Iterator
from dataclasses import dataclass, replace

import torch

from anystride.jit import (
    Flag,
    Int,
    MaybeDirect,
    Table,
    Tile,
    Value,
    Var,
    View,
    lift,
    local,
    loop,
    maximum,
    minimum,
    when,
    where,
)
from anystride.jit.boxes import MOST_AXES, BoxWord, Route, extend, find_route
from anystride.jit.fetching import Queue
from anystride.jit.routine import call_at
from anystride.jit.scratch import padded_row
from anystride.jit.views import CACHE_LINE

AxisWord = enum.IntEnum("AxisWord", "SIZE BLOCK PROGRAMS LEFT RIGHT RESULT", start=0)
"""A row of the table of axes, with strides in bytes. The result's come first, and then the summed ones."""
STRIDES = AxisWord.LEFT, AxisWord.RIGHT, AxisWord.RESULT


@dataclass(frozen=True, eq=False)
class Axes:
    table: Table
    count: Int
    free: Int
    """How many of them are the result's."""


@dataclass(frozen=True, eq=False)
class Group:
    """Some rows of the table of axes, innermost first."""

    axes: Table
    count: Int

    def __iter__(self) -> Iterator[Value]:
        return (self.axes.get(n, 0) for n in loop(0, self.count))


@dataclass(frozen=True, eq=False)
class Tensor:
    """A tensor, and its part of the box."""

    memory: MaybeDirect
    mover: Int
    """The address of its loader or storer, or 0 if it is used in place."""
    itemsize: Int
    parts: Int
    """2 if it is complex. The item is then one part."""
    conjugated: Flag
    tile: Tile
    """A row for each part."""
    layout: Group
    """The tile's axes. Each row also has an axis's place in the order of `stored`."""
    columns: Int
    """How many of them form one row of the tile, which is padded."""
    stored: Group
    """The same axes, in the order of the tensor's memory."""
    route: Tile
    lines: Tile
    most_lines: Int
    """That are prefetched."""
    cycles: Int
    """That moving a tile takes, roughly."""


def words_of(tile: View) -> View:
    """A tile's rows, as 64-bit words."""
    return replace(tile.part(0), dtype=torch.int64, strides=(tile.strides[1], 8))


class Box:
    """A box's extent along each axis, and its offset in each tensor."""

    def __init__(self, axes: Axes) -> None:
        self.table, self._axes, self.counts = axes.table, axes, local(torch.int64, MOST_AXES)
        self.offsets = {word: Var(0) for word in STRIDES}
        self.edges = Var(0)
        """A bit for each axis along which it is cut short."""

    def move_to(self, tile: Value, step: Value) -> None:
        rest = Var(tile)
        for total in (*self.offsets.values(), self.edges):
            total.value = 0
        for axis in loop(0, self._axes.count):
            size, block, programs, *strides = map(self.table.part(axis).get, AxisWord)
            number = where(axis == self._axes.free, step, rest.value)
            first, rest.value = number % programs * block, number // programs
            self.counts.set(axis, minimum(block, size - first))
            self.edges.value |= (size - first < block).to(torch.int64) << axis
            for total, stride in zip(self.offsets.values(), strides, strict=True):
                total.value += first * stride


class Part:
    """A tensor's part of the box: where it lies, and how it gets there."""

    def __init__(self, x: Tensor, word: AxisWord, box: Box, side: Value) -> None:
        self.given, self.word, self._box, self._side, self._route = x, word, box, side, words_of(x.route).part(0)
        self.strides = local(torch.int64, MOST_AXES)
        """In bytes, for each axis: the tile's, or the tensor's if that is used in place."""
        self.row_step, self._bytes, self._lines = Var(0), Var(0), Var(0)
        self._edges, self._loaded, self._holds = Var(-1), Var(False), Var(0)
        self._own = Var(0)
        for axis in x.layout:
            self._own.value |= lift(1) << axis
        for axis in loop(0, MOST_AXES):
            self.strides.set(axis, 0)

    @property
    def elements(self) -> Value:
        return self._bytes.value // self.given.tile.dtype.itemsize

    @property
    def is_stale(self) -> Value:
        return (self.given.mover != 0) & (~self._loaded.value | (self._holds.value != self.offset))

    @property
    def offset(self) -> Value:
        return self._box.offsets[self.word].value

    @property
    def _memory(self) -> View:
        tile = self.given.tile
        return replace(self.given.memory.moved(self.offset).as_view(tile.dtype), strides=tile.strides[-1:])

    def view(self, part: Value) -> View:
        in_place = self.given.memory.present & (self.given.mover == 0)
        return self.given.tile.part(0).part(part).unless(in_place, self._memory.moved(part * self.given.itemsize))

    def lay_out(self) -> None:
        """The tile is dense in the box's present extents, but for its rows' padding."""
        x, box, route, size = self.given, self._box, Route(self._route), self.given.tile.dtype.itemsize
        with when(box.edges.value & self._own.value != self._edges.value):
            self._edges.value, self._loaded.value, step = box.edges.value & self._own.value, False, Var(size)
            self.row_step.value, row = size, Var(size)
            for word, number in zip(BoxWord, (x.parts, x.itemsize, x.tile.strides[1]), strict=True):
                route.box.set((0, word), number)
            for n in loop(0, x.layout.count):
                axis, place = x.layout.axes.get(n, 0), x.layout.axes.get(n, 1)
                count, stored = box.counts.get(axis), box.table.get(axis, self.word)
                self.strides.set(axis, where(x.mover == 0, stored, step.value))
                for word, number in zip(BoxWord, (count, stored, step.value), strict=True):
                    route.box.set((1 + place, word), number)
                step.value *= count
                with when(n + 1 == x.columns):
                    row.value = step.value
                    self.row_step.value = step.value = padded_row(step.value)
            self._bytes.value = step.value
            with when(x.mover != 0):
                find_route(self._route, x.layout.count + 1, x.itemsize, self._side, dtype=x.tile.dtype)
            if self.word == AxisWord.RIGHT:
                self._clear_padding(row.value)

    def _clear_padding(self, row_bytes: Value) -> None:
        """The microkernel multiplies it too, and subnormal numbers are slow."""
        x = self.given
        last = (row_bytes - 1) // x.tile.dtype.itemsize & -x.tile.lanes
        for part in loop(0, where((x.mover != 0) & (x.columns > 0), x.parts, 0)):
            for start in loop(0, self._bytes.value, self.row_step.value):
                x.tile.moved(start)[0, part, last] = 0

    def find_lines(self, wanted: Value) -> None:
        """The offsets of a whole box's cache lines, or of as many as there is room for."""
        x, table = self.given, words_of(self.given.lines).part(0)
        with when(wanted & (x.most_lines > 0)):
            span, joined, lines = Var(x.itemsize * x.parts), Var(0), self._lines
            for n, count, stride in self._stored_axes(lift(0)):
                with when((joined.value == n) & (stride >= 0) & (stride <= maximum(span.value, CACHE_LINE))):
                    span.value, joined.value = span.value + stride * (count - 1), n + 1
            lines.value = minimum((span.value + CACHE_LINE - 2) // CACHE_LINE + 1, x.most_lines)
            table.set(0, 0)
            extend(table, lift(1), lines.value, lift(CACHE_LINE))
            table.set(lines.value - 1, span.value - 1)  # which is a further line only if the run is not aligned
            for _, count, stride in self._stored_axes(joined.value):
                taken = where(stride == 0, 1, minimum(count, x.most_lines // lines.value))
                extend(table, lines.value, taken, stride)
                lines.value *= taken

    def _stored_axes(self, start: Value) -> Iterator[tuple[Value, Value, Value]]:
        """Each one's place in the tensor's order, its block and its stride."""
        for n in loop(start, self.given.stored.count):
            axis = self._box.table.part(self.given.stored.axes.get(n, 0))
            yield n, axis.get(AxisWord.BLOCK), axis.get(self.word)

    def fetch(self, queue: Queue, box: Box, wanted: Value) -> None:
        address = self.given.memory.address + box.offsets[self.word].value
        queue.add(address, words_of(self.given.lines).part(0), where(wanted, self._lines.value, 0))

    def load(self, queue: Queue) -> None:
        with when(self.is_stale):
            self.move(self.given.mover, queue, self.given.tile)
            self._loaded.value, self._holds.value = True, self.offset

    def move(self, mover: Value, queue: Queue, tile: View) -> None:
        call_at(mover, self._memory, tile.part(0).part(0), self._route, queue.words)
