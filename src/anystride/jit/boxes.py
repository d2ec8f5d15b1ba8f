"""Moving a box with any number of axes between a tensor and scratch, in vectors however short its axes are.

`find_route` gathers the axes into groups, and each group is then walked as one axis, through a table of offsets::

    runs       The axes that are dense alike on both sides. A run is moved in vectors, the last overlapping.
    strands    Two or three in the tensor's innermost axis, such as a complex number's parts, inside such a run.
               They are parted in registers.
    squares    Otherwise, some axes are dense in the tensor and others in the tile. They are the two sides of
               squares that are transposed in registers. Twenty axes of size 2 do as well as two long ones.
    points     The next few axes, in the tensor's order. Ordinary loops walk the rest.

Shorter runs and sides get narrower vectors, down to single elements. Nothing outside the box is touched.
"""

import enum
import functools
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, replace

import torch

from anystride.jit import compiler
from anystride.jit.control import Var, cases, loop, repeat, when
from anystride.jit.conversion import decode, encode, raw_type
from anystride.jit.fetching import Queue
from anystride.jit.lanes import interleave, transpose
from anystride.jit.routine import Routine, view_type
from anystride.jit.target import Target
from anystride.jit.values import Index, Value, lanes_of, lift, minimum, shuffle, where
from anystride.jit.views import CACHE_LINE, View, fence, local

MOST_AXES = 65
POINTS = 256
"""Entries in the table of points, and up to which short axes are gathered into a square's side."""
STRANDS = 2, 3
SQUARE_BYTES = 16
"""Of a row of the smallest square."""
_PIECE = 8  # vectors of a run, between two turns of the queue

Access = enum.IntEnum("Access", "LOAD STORE STREAM")
"""The last stores runs of whole cache lines past the caches."""
BoxWord = enum.IntEnum("BoxWord", "COUNT STORED TILE", start=0)
"""A row of a box, whose axes come innermost in the tensor first: an extent, and its strides in bytes."""
_Word = enum.IntEnum(
    "_Word",
    "RANK POINTS ALL_POINTS STRIDES STORED_STEP TILE_STEP RUN STRANDS STRAND_STEP ALONG ACROSS SIDE END",
    start=0,
)
"""STRIDES has the bits of all the tensor's strides outside a run. The steps lead to the next table of points. ACROSS
is the length that is dense in the tile, of a square's side or of a strand."""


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
    """Axes that follow on from each other, on one side or both. One that joins leaves the box, as an axis of size 1."""

    def __init__(self, box: View, rank: Value, units: Mapping[BoxWord, Index], limit: Index = 2**62) -> None:
        self._box, self._rank, self._units, self._limit = box, rank, units, limit
        self.length, self.open, self.last = Var(1), Var(True), Var(0)

    def grow(self, table: View | None = None) -> None:
        """By the next axis, if there is one. The table gets its offsets on the other side."""
        found = Var(-1)
        for n in loop(0, self._rank):
            count = self._box.get(n, BoxWord.COUNT)
            fits = (count > 1) & (count * self.length.value <= self._limit)
            for word, unit in self._units.items():
                fits &= self._box.get(n, word) == unit * self.length.value
            found.value = where(fits, n, found.value)
        self.open.value = found.value >= 0
        with when(self.open.value):
            axis, self.last.value = self._box.part(found.value), found.value
            if table:
                other = BoxWord.STORED if BoxWord.TILE in self._units else BoxWord.TILE
                extend(table, self.length.value, axis.get(BoxWord.COUNT), axis.get(other))
            self.length.value *= axis.get(BoxWord.COUNT)
            axis.set(BoxWord.COUNT, 1)

    def grow_fully(self) -> Value:
        with repeat(lambda: self.open.value):
            self.grow()
        return self.length.value


@Routine
def find_route(words: View, rank: Value, stored_size: Value, side: Value, *, dtype: torch.dtype) -> None:
    """For the first `rank` axes of the route's box, which it uses up. The tile holds the `dtype`."""
    words.set(_Word.SIDE, side)
    route, counts = Route(words), local(torch.int64, MOST_AXES)
    box, stored, tile = route.box, {BoxWord.STORED: stored_size}, {BoxWord.TILE: dtype.itemsize}
    for n in loop(0, rank):
        counts.set(n, box.get(n, BoxWord.COUNT))
    for word in (_Word.STRANDS, _Word.ALONG):
        words.set(word, 0)

    def keep_if(condition: Value, word: _Word, number: Value) -> None:
        words.set(word, where(condition, number, 0))
        for n in loop(0, where(condition, 0, rank)):
            box.set((n, BoxWord.COUNT), counts.get(n))

    words.set(_Word.RUN, run := _Group(box, rank, stored | tile).grow_fully())
    with when(run == 1):
        strands = _Group(box, rank, stored, max(STRANDS))
        strands.grow()
        length = _Group(box, rank, {BoxWord.STORED: stored_size * strands.length.value} | tile).grow_fully()
        words.set(_Word.ACROSS, length)
        words.set(_Word.STRAND_STEP, box.get(strands.last.value, BoxWord.TILE))
        keep_if(strands.open.value & (length >= lanes_of(dtype)), _Word.STRANDS, strands.length.value)
    with when((run == 1) & (words.get(_Word.STRANDS) == 0)):
        along, across = (_Group(box, rank, units, side) for units in (stored, tile))
        for table in range(2):
            route.sides.set((table, 0), 0)
        with repeat(lambda: along.open.value | across.open.value), cases() as case:
            with case(along.open.value & (~across.open.value | (along.length.value <= across.length.value))):
                along.grow(route.sides.part(0))
            with case():
                across.grow(route.sides.part(1))
        words.set(_Word.ACROSS, across.length.value)
        shorter = minimum(along.length.value, across.length.value)
        keep_if(shorter * dtype.itemsize >= SQUARE_BYTES, _Word.ALONG, along.length.value)
    _tabulate_points(route, rank)


def _tabulate_points(route: Route, rank: Value) -> None:
    """The last axis in the table may be there only in part. Those that are not there at all move to the box's front."""
    tabled, covered, left, bits = Var(1), Var(1), Var(0), Var(0)
    for table in range(2):
        route.points.set((table, 0), 0)
    for n in loop(0, rank):
        count, *strides = map(route.box.part(n).get, BoxWord)
        bits.value |= where(count > 1, strides[0], 0)
        with when(count > 1), cases() as case:
            with case((tabled.value == covered.value) & (2 * tabled.value <= POINTS)):
                taken = minimum(count, lift(POINTS) // tabled.value)
                for table, word in enumerate((_Word.STORED_STEP, _Word.TILE_STEP)):
                    extend(route.points.part(table), tabled.value, taken, strides[table])
                    route.words.set(word, taken * strides[table])
                tabled.value, covered.value = tabled.value * taken, covered.value * count
            with case():
                for column, number in zip(BoxWord, (count, *strides), strict=True):
                    route.box.set((left.value, column), number)
                left.value += 1
    for word, found in {_Word.RANK: left, _Word.POINTS: tabled, _Word.ALL_POINTS: covered, _Word.STRIDES: bits}.items():
        route.words.set(word, found.value)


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
            for start in (0, length - lanes) if lanes > 1 else (0,):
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

    def strands(self, count: int, length: Value, step: Value) -> None:
        lanes, dtype = self.tile.lanes, self.tile.dtype
        for stored, tile in self.points():
            rows = [tile.moved(n * step).pinned() for n in range(count)]
            for piece in loop(0, length, _PIECE * lanes):
                self.queue.advance(2 * count * _PIECE)
                for start in loop(piece, minimum(length, piece + _PIECE * lanes), lanes):
                    x = minimum(start, length - lanes)
                    if self.stores:
                        stored.at(count * x).write(encode(interleave([row[x] for row in rows]), self.stored))
                    else:
                        woven = decode(stored.at(count * x).read(count * lanes), self.stored, dtype)
                        for n, row in enumerate(rows):
                            row[x] = shuffle(woven, woven, range(n, count * lanes, count))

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
        for count in STRANDS:
            with case(words.get(_Word.STRANDS) == count):
                mover.strands(count, across, words.get(_Word.STRAND_STEP))
        for lanes in widths:
            if lanes * tile.dtype.itemsize >= SQUARE_BYTES:
                with case(minimum(along, across) >= lanes):
                    mover.squares(along, across, lanes)
        with case(run > 2 * tile.lanes):
            mover.long_runs(run, tile.lanes)
        for lanes in widths:
            with case(run >= lanes):
                mover.short_runs(run, lanes)


@functools.cache
def mover(stored: torch.dtype, access: Access, dtype: torch.dtype, target: Target) -> int:
    """The address of a routine of the tensor, the tile, the route's words and the queue's."""
    types = [view_type(x, 1, target) for x in (raw_type(stored), dtype, torch.int64, torch.int64)]
    return compiler.link(_move_box.compile(tuple(types), target, stored=stored, access=access))
