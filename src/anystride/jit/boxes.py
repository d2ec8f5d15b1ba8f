"""Moving a box with any number of axes between a tensor and scratch, in vectors however short its axes are.

`find_route` gathers the axes into groups, and each group is then walked as one axis, through a table of offsets::

    runs       The axes that are dense alike on both sides. A run is moved in vectors, the last overlapping.
    squares    Otherwise, some axes are dense in the tensor and others in the tile. They are the two sides of
               squares that are transposed in registers. Twenty axes of size 2 do as well as two long ones.
    points     The next few axes, in the tensor's order. Ordinary loops walk the rest.

Shorter runs and sides get narrower vectors, down to single elements. Nothing outside the box is touched.
"""

import enum
import functools
from collections.abc import Iterator
from dataclasses import dataclass, replace

import torch

from anystride.jit import compiler
from anystride.jit.control import Var, cases, loop, repeat, when
from anystride.jit.conversion import decode, encode, raw_type
from anystride.jit.fetching import Queue
from anystride.jit.lanes import transpose
from anystride.jit.routine import Routine, ViewType
from anystride.jit.target import Target
from anystride.jit.values import Index, Value, lift, minimum, where
from anystride.jit.views import CACHE_LINE, View, fence, local

MOST_AXES = 65
POINTS = 256
"""Entries in the table of points, and up to which short axes are gathered into a square's side."""
SQUARE_BYTES = 16
"""Of a row of the smallest square."""
_PIECE = 8  # vectors of a run, between two turns of the queue

Access = enum.IntEnum("Access", "LOAD STORE STREAM")
"""The last stores runs of whole cache lines past the caches."""
BoxWord = enum.IntEnum("BoxWord", "COUNT STORED TILE", start=0)
"""A row of a box, whose axes come innermost in the tensor first: an extent, and its strides in bytes."""
_Word = enum.IntEnum("_Word", "RANK RUN ALONG ACROSS POINTS ALL_POINTS STRIDES STORED_STEP TILE_STEP SIDE END", start=0)


def route_words(side: int) -> int:
    """For a box with no axis longer than `side`, which is at least `POINTS`."""
    return _Word.END + MOST_AXES * len(BoxWord) + 2 * POINTS + 2 * side


@dataclass(frozen=True)
class Route:
    """A box, and how it is moved."""

    words: View

    @property
    def box(self) -> View:
        return replace(self.words.at(_Word.END), strides=(8 * len(BoxWord), 8))

    @property
    def points(self) -> View:
        """Their offsets in the tensor, and in the tile."""
        return replace(self.box.at(MOST_AXES), strides=(8 * POINTS, 8))

    @property
    def sides(self) -> View:
        """The offsets in the tile along the tensor's dense side, and those in the tensor across it."""
        return replace(self.points.at(2), strides=(8 * self.words.get(_Word.SIDE), 8))

    def chunks(self) -> Iterator[tuple[Value, Value, Value]]:
        """Loop over all that the tables leave, giving the offsets in the tensor and the tile, and a count of points."""
        rank, most, points = map(self.words.get, (_Word.RANK, _Word.POINTS, _Word.ALL_POINTS))
        offsets, index, axis = [Var(0), Var(0)], local(torch.int64, MOST_AXES), Var(0)
        for n in loop(0, rank):
            index.set(n, 0)
        with repeat(lambda: axis.value <= rank):
            stored, tile = (Var(offset.value) for offset in offsets)
            for done in loop(0, points, most):
                yield stored.value, tile.value, minimum(most, points - done)
                stored.value += self.words.get(_Word.STORED_STEP)
                tile.value += self.words.get(_Word.TILE_STEP)
            axis.value, wraps = 0, Var(True)
            with repeat(lambda: wraps.value & (axis.value < rank)):
                count, *strides = map(self.box.part(axis.value).get, BoxWord)
                wraps.value = index.get(axis.value) + 1 == count
                step = where(wraps.value, 1 - count, 1)
                index.set(axis.value, index.get(axis.value) + step)
                for offset, stride in zip(offsets, strides, strict=True):
                    offset.value += step * stride
                axis.value += 1
            axis.value += wraps.value.to(torch.int64)


@Routine
def extend(offsets: View, length: Value, count: Value, stride: Value) -> None:
    """Give a table of so many offsets a further axis, which is its slowest."""
    for n in loop(length, length * count):
        offsets.set(n, offsets.get(n - length) + stride)


class _Group:
    """Axes that are dense on one side. One that joins leaves the box, as an axis of size 1."""

    def __init__(self, box: View, rank: Value) -> None:
        self._box, self._rank, self.length, self.open = box, rank, Var(1), Var(True)

    def grow(self, units: dict[BoxWord, Value], limit: Index, table: View | None = None) -> None:
        """By the axis that follows on, if there is one. The table is of the other side."""
        found = Var(-1)
        for n in loop(0, self._rank):
            fits = (self._box.get(n, BoxWord.COUNT) > 1) & (
                self._box.get(n, BoxWord.COUNT) * self.length.value <= limit
            )
            for word, unit in units.items():
                fits &= self._box.get(n, word) == unit * self.length.value
            found.value = where(fits, n, found.value)
        self.open.value = found.value >= 0
        with when(self.open.value):
            axis = self._box.part(found.value)
            if table:
                other = BoxWord.STORED if BoxWord.TILE in units else BoxWord.TILE
                extend(table, self.length.value, axis.get(BoxWord.COUNT), axis.get(other))
            self.length.value *= axis.get(BoxWord.COUNT)
            axis.set(BoxWord.COUNT, 1)


@Routine
def find_route(words: View, rank: Value, stored_size: Value, tile_size: Value, side: Value) -> None:
    """For the first `rank` axes of the route's box, which it uses up. The sizes are those of an element."""
    words.set(_Word.SIDE, side)
    route, units = Route(words), {BoxWord.STORED: stored_size, BoxWord.TILE: tile_size}
    box, sides, points = route.box, route.sides, route.points
    for table in (sides, points):
        for n in range(2):
            table.set((n, 0), 0)
    run, along, across = (_Group(box, rank) for _ in range(3))
    with repeat(lambda: run.open.value):
        run.grow(units, 2**62)

    saved = local(torch.int64, MOST_AXES)
    for n in loop(0, rank):
        saved.set(n, box.get(n, BoxWord.COUNT))
    with repeat(lambda: (run.length.value == 1) & (along.open.value | across.open.value)), cases() as case:
        with case(along.open.value & (~across.open.value | (along.length.value <= across.length.value))):
            along.grow({BoxWord.STORED: stored_size}, side, sides.part(0))
        with case():
            across.grow({BoxWord.TILE: tile_size}, side, sides.part(1))
    squares = minimum(along.length.value, across.length.value) * tile_size >= SQUARE_BYTES
    for n in loop(0, where(squares, 0, rank)):
        box.set((n, BoxWord.COUNT), saved.get(n))

    tabled, covered, left, bits = Var(1), Var(1), Var(0), Var(0)
    for n in loop(0, rank):
        count, *strides = map(box.part(n).get, BoxWord)
        bits.value |= where(count > 1, strides[0], 0)
        with when(count > 1), cases() as case:
            with case((tabled.value == covered.value) & (2 * tabled.value <= POINTS)):
                taken = minimum(count, lift(POINTS) // tabled.value)
                for table, (word, stride) in enumerate(zip((_Word.STORED_STEP, _Word.TILE_STEP), strides, strict=True)):
                    extend(points.part(table), tabled.value, taken, stride)
                    words.set(word, taken * stride)
                tabled.value, covered.value = tabled.value * taken, covered.value * count
            with case():
                for word, number in zip(BoxWord, (count, *strides), strict=True):
                    box.set((left.value, word), number)
                left.value += 1
    found = left.value, run.length.value, where(squares, along.length.value, 0), across.length.value
    for word, number in zip(_Word, (*found, tabled.value, covered.value, bits.value), strict=False):
        words.set(word, number)


@dataclass(frozen=True)
class _Mover:
    tensor: View
    tile: View
    route: Route
    queue: Queue
    stored: torch.dtype
    stores: bool

    def move(self, stored: list[View], tile: list[View], lanes: int) -> None:
        """One vector as it is, or the transpose of a square of them."""
        if self.stores:
            vectors, targets = [place.read(lanes) for place in tile], stored
        else:
            vectors, targets = [decode(place.read(lanes), self.stored, self.tile.dtype) for place in stored], tile
        for place, vector in zip(targets, transpose(vectors) if len(vectors) > 1 else vectors, strict=True):
            place.write(encode(vector, self.stored) if self.stores else vector)

    def points(self, cycles: int = 0) -> Iterator[tuple[View, View]]:
        """Given the `cycles` that one takes, it also turns the queue."""
        table = self.route.points
        for stored, tile, count in self.route.chunks():
            tensor, scratch = self.tensor.moved(stored).pinned(), self.tile.moved(tile).pinned()
            for start in loop(0, count, 4 * _PIECE):
                if cycles:
                    self.queue.advance(cycles * minimum(count - start, 4 * _PIECE))
                for n in loop(start, minimum(count, start + 4 * _PIECE)):
                    yield tensor.moved(table.get(0, n)), scratch.moved(table.get(1, n))

    def short_runs(self, length: Value, lanes: int) -> None:
        """Of one vector or two."""
        for stored, tile in self.points(2):
            for start in (0, length - lanes)[:lanes]:
                self.move([stored.at(start)], [tile.at(start)], lanes)

    def long_runs(self, length: Value, lanes: int) -> None:
        for stored, tile in self.points():
            whole = length - lanes & -2 * lanes
            for piece in loop(0, whole, 2 * _PIECE * lanes):
                stop = minimum(whole, piece + 2 * _PIECE * lanes)
                self.queue.advance(2 * (stop - piece) // lanes)
                for start in loop(piece, stop, 2 * lanes):
                    for n in (0, lanes):
                        self.move([stored.at(start + n)], [tile.at(start + n)], lanes)
            for start in (whole, minimum(whole + lanes, length - lanes), length - lanes):
                self.move([stored.at(start)], [tile.at(start)], lanes)

    def stream_runs(self, length: Value, lanes: int) -> None:
        """Of whole cache lines, past the caches."""
        for stored, tile in self.points():
            for piece in loop(0, length, 2 * _PIECE * lanes):
                stop = minimum(length, piece + 2 * _PIECE * lanes)
                self.queue.advance(2 * (stop - piece) // lanes)
                for start in loop(piece, stop, lanes):
                    stored.at(start).stream(encode(tile[start], self.stored))
        fence()

    def squares(self, along: Value, across: Value, lanes: int) -> None:
        in_tile, in_tensor = map(self.route.sides.part, range(2))
        for stored, tile in self.points():
            for line in loop(0, across, lanes):
                y = minimum(line, across - lanes)
                lines, column = [stored.moved(in_tensor.get(y + n)).pinned() for n in range(lanes)], tile.at(y).pinned()
                for start in loop(0, along, lanes):
                    x = minimum(start, along - lanes)
                    self.queue.advance(3 * lanes)
                    self.move(
                        [row.at(x) for row in lines], [column.moved(in_tile.get(x + n)) for n in range(lanes)], lanes
                    )


@Routine
def _move_box(tensor: View, tile: View, words: View, queue: View, *, stored: torch.dtype, access: Access) -> None:
    mover = _Mover(tensor, tile, Route(words), Queue(queue), stored, access != Access.LOAD)
    run, along, across = map(words.get, (_Word.RUN, _Word.ALONG, _Word.ACROSS))
    widths = [tile.lanes >> n for n in range(tile.lanes.bit_length())]
    with cases() as case:
        if access == Access.STREAM:
            with case((tensor.address | run * stored.itemsize | words.get(_Word.STRIDES)) & CACHE_LINE - 1 == 0):
                mover.stream_runs(run, tile.lanes)
        for lanes in widths:
            if lanes * tile.dtype.itemsize >= SQUARE_BYTES:
                with case(minimum(along, across) >= lanes):
                    mover.squares(along, across, lanes)
        with case(run > 2 * tile.lanes):
            mover.long_runs(run, tile.lanes)
        for lanes in widths:
            with case(run >= lanes):
                mover.short_runs(run, lanes)


def flat(dtype: torch.dtype, target: Target) -> ViewType:
    return ViewType(dtype, (dtype.itemsize,), target.checked)


@functools.cache
def mover(stored: torch.dtype, access: Access, dtype: torch.dtype, target: Target) -> int:
    """The address of a routine of the tensor, the tile, the route's words and the queue's."""
    types = [flat(x, target) for x in (raw_type(stored), dtype, torch.int64, torch.int64)]
    return compiler.link(_move_box.compile(tuple(types), target, stored=stored, access=access))
