"""The tile loader and storer. An operand's strides, stored type and edges end here.

Both move a block of planes × rows × columns between an operand and scratch, whose columns are dense and whose rows
are padded to whole vectors. The route is picked at run time, so a new layout compiles nothing:

=========================  ===============================================
The operand is dense along Route
=========================  ===============================================
columns                    vectors
rows or planes             squares of vectors, transposed in registers
nothing                    elements; one for a whole row if its stride is 0
=========================  ===============================================

An axis that is shorter than a vector, such as four heads, is taken in smaller squares, side by side in the registers.
The loader also takes the first two routes over every other element, which is how a part of a complex tensor lies.
"""

import functools
from collections.abc import Iterator
from dataclasses import dataclass, replace

import torch

from anystride.jit import compiler
from anystride.jit.control import cases, loop, when
from anystride.jit.conversion import decode, encode, raw_type
from anystride.jit.function import current
from anystride.jit.lanes import concatenate, transpose
from anystride.jit.microkernel import Microkernel
from anystride.jit.routine import ArgumentType, Routine, view_type
from anystride.jit.target import Target
from anystride.jit.values import Index, Value, first_lanes, join, lift, maximum, minimum, shuffle, where
from anystride.jit.views import CACHE_LINE, View, fence, local

_AHEAD = 16  # rows or lines by which prefetching leads loading
_ROWS_TOGETHER = 16  # on the element route, so that a cache line is used up whichever way it runs


@dataclass(frozen=True)
class _Codec:
    """Reads and writes an operand's elements as vectors of the type computed in."""

    stored: torch.dtype
    dtype: torch.dtype
    lanes: int
    negated: bool = False
    step: int = 1
    """Elements from one lane to the next: 1, or 2 for reading."""
    streams: bool = False
    """Whether whole cache lines are written past the caches."""

    def decode(self, raw: Value) -> Value:
        value = decode(raw, self.stored, self.dtype)
        return -value if self.negated else value

    def read(self, place: View, count: Index | None = None) -> Value:
        return self.decode(self.read_raw(place, self.lanes, count))

    def read_raw(self, place: View, lanes: int, count: Index | None = None) -> Value:
        place = place.dense()
        if self.step == 1:
            return place.read(lanes, count)
        # The second vector overlaps the first by a lane, so that it ends on the last element and not in the gap after.
        counts = (None, None) if count is None else (2 * count - 1, 2 * count - lanes)
        low, high = place.read(lanes, counts[0]), self.along(place, 1).at(lanes - 1).read(lanes, counts[1])
        return shuffle(low, high, [*range(0, lanes, 2), *range(lanes + 1, 2 * lanes, 2)])

    def along(self, place: View, step: int | None = None) -> View:
        """The last axis alone, with its stride known."""
        return replace(place, strides=((step or self.step) * place.dtype.itemsize,))

    def write(self, place: View, value: Value, add: Value, count: Index | None = None) -> None:
        place = place.dense()
        with cases() as case:
            with case(add):
                wider = torch.promote_types(self.stored, self.dtype)
                total = value.to(wider) + decode(place.read(value.lanes, count), self.stored, wider)
                place.write(encode(total, self.stored), count)
            with case():
                place.write(encode(value, self.stored), count)


class _Block:
    """A block on its way between an operand and scratch, ordered so that the operand is walked as it lies."""

    def __init__(self, operand: View, scratch: View, planes: Value, rows: Value, columns: Value) -> None:
        # Planes and rows change roles if the planes lie closer in memory.
        plane_stride, row_stride = map(lift, operand.strides[:2])
        swap = (planes > 1) & ((rows == 1) | (plane_stride > 0) & (plane_stride < row_stride))

        def ordered(view: View) -> View:
            outer, inner, last = view.strides
            return replace(view, strides=(where(swap, inner, outer), where(swap, outer, inner), last))

        self._operand, self._scratch = ordered(operand), ordered(scratch)
        self._planes, self.rows, self.columns = where(swap, rows, planes), where(swap, planes, rows), columns
        self._plane_stride, row_stride, self._column_stride = map(lift, self._operand.strides)
        self._planes_first = (self._planes > 1) & (self._plane_stride < self._column_stride)
        self._row_stride = row_stride
        self.repeated_columns = self._column_stride == 0

    def by_columns(self, step: int = 1) -> Value:
        """Whether the columns lie so many elements apart."""
        return (self._column_stride == step * self._operand.dtype.itemsize) | (self.columns == 1)

    def by_rows(self, side: int, step: int = 1) -> Value:
        """Whether the rows do, and fill a square of this side."""
        return (self._row_stride == step * self._operand.dtype.itemsize) & (self.rows >= side)

    def further(self, lines: View) -> View:
        """The lines that `strips` will come to a little after these."""
        nearer = where(self._planes_first, self._plane_stride, self._column_stride)
        return lines.moved(nearer * _AHEAD)

    def matrices(self) -> Iterator[tuple[View, View]]:
        for plane in loop(0, self._planes):
            yield self._operand.part(plane), self._scratch.part(plane)

    def strips(self) -> Iterator[tuple[View, View, Value]]:
        """The matrices in strips one vector wide, and the columns left from each strip's start."""
        lanes = self._scratch.lanes
        together = where(self._planes_first, lanes, self.columns)
        for left in loop(0, self.columns, together):
            for operand, scratch in self.matrices():
                for c in loop(left, left + together, lanes):
                    yield operand.at(0, c), scratch.at(0, c), self.columns - c


@Routine
def load(
    operand: View,
    tiles: View,
    planes: Value,
    rows: Value,
    columns: Value,
    cold: Value,
    *,
    stored: torch.dtype,
    negated: bool,
) -> None:
    """tiles[:planes, :rows, :columns] = operand, with zeros up to the end of each row's last vector.

    `cold` says that the block has not been prefetched.
    """
    codec, block = _Codec(stored, tiles.dtype, tiles.lanes, negated), _Block(operand, tiles, planes, rows, columns)
    with cases() as case:
        with case(block.by_columns()):
            _load_vectors(codec, block, cold)
        with case(block.repeated_columns):
            _load_broadcast(codec, block)
        for side in _sides(tiles.lanes):
            with case(block.by_rows(side)):
                _load_squares(codec, block, cold, side)
        if stored in (torch.float32, torch.float64):
            with case(block.by_columns(2)):
                _load_vectors(replace(codec, step=2), block, cold)
            with case(block.by_rows(side := max(tiles.lanes // 2, 2), 2)):
                _load_squares(replace(codec, step=2), block, cold, side)
        with case():
            _load_elements(codec, block)


def _sides(lanes: int) -> list[int]:
    return [side for side in (lanes, lanes // 2, lanes // 4) if side > 1]


def _masks() -> bool:
    """Without this, a row's last elements are better moved in a whole vector that overlaps the one before."""
    return Microkernel.of(current().target).masks


def _overlapping(start: Value, length: Value, lanes: int) -> Value:
    """A piece's start, moved back if that lets it fill a vector."""
    return minimum(start, maximum(length - lanes, 0))


def _load_vectors(codec: _Codec, block: _Block, cold: Value) -> None:
    whole, lead = block.columns - block.columns % codec.lanes, where(cold, _AHEAD, 0)
    for source, tile in block.matrices():
        for r in loop(0, block.rows):
            for c in loop(0, whole, codec.lanes):
                codec.along(source.at(r + lead)).prefetch(c)
                tile[r, c] = codec.read(codec.along(source.at(r)).at(c))
            with when(whole < block.columns):
                codec.along(source.at(r + lead)).prefetch(block.columns - 1)
                with cases() as case:
                    if codec.stored.itemsize < 4 and not _masks():
                        with case(whole > 0):
                            tile[r, whole] = 0
                            tile[r, block.columns - codec.lanes] = codec.read(source.at(r, block.columns - codec.lanes))
                    with case():
                        tile[r, whole] = codec.read(source.at(r, whole), block.columns - whole)


def _load_broadcast(codec: _Codec, block: _Block) -> None:
    for source, tile in block.matrices():
        for r in loop(0, where(block.columns > 0, block.rows, 0)):
            repeated = codec.decode(source.get(r).splat(codec.lanes))
            for c in loop(0, block.columns, codec.lanes):
                tile[r, c] = where(first_lanes(block.columns - c, codec.lanes), repeated, 0)


def _load_squares(codec: _Codec, block: _Block, cold: Value, side: int) -> None:
    """A last strip that is not a whole vector wide is first copied to where zeros follow it."""
    lanes, span = codec.lanes, codec.step * side
    edge = local(raw_type(codec.stored), lanes, span)
    for source, tile, columns in block.strips():
        for top in loop(0, block.rows, side):
            r = _overlapping(top, block.rows, side)
            lines = source.at(r).T.dense()
            with when(columns < lanes):
                for line in loop(0, lanes):
                    run = lines.at(minimum(line, columns - 1)).read(span, None if codec.step == 1 else span - 1)
                    edge.at(line).write(where(line < columns, run, 0))
            with when(cold):
                for j in range(lanes):
                    block.further(lines).prefetch(j)
            lines = lines.unless(columns < lanes, edge)
            runs = [codec.read_raw(lines.at(j), side) for j in range(lanes)]
            for i, vector in enumerate(transpose([codec.decode(concatenate(runs[j::side])) for j in range(side)])):
                tile[r + i, 0] = vector


def _load_elements(codec: _Codec, block: _Block) -> None:
    for source, tile in block.matrices():
        for top in loop(0, block.rows, _ROWS_TOGETHER):
            for c in loop(0, block.columns, codec.lanes):
                inside = first_lanes(block.columns - c, codec.lanes)
                picks = [minimum(c + lane, block.columns - 1) for lane in range(codec.lanes)]
                for r in loop(top, minimum(top + _ROWS_TOGETHER, block.rows)):
                    tile[r, c] = where(inside, codec.decode(join([source.get(r, pick) for pick in picks])), 0)


@Routine
def _store(
    operand: View,
    tiles: View,
    planes: Value,
    rows: Value,
    columns: Value,
    add: Value,
    *,
    stored: torch.dtype,
    streams: bool,
) -> None:
    """operand = tiles[:planes, :rows, :columns], or += if `add`. Adding along a stride of 0 sums over that axis.

    A float64 operand is added to in float64, so it can hold a long sum of float32 tiles.
    """
    codec = _Codec(stored, tiles.dtype, tiles.lanes, streams=streams)
    block = _Block(operand, tiles, planes, rows, columns)
    with cases() as case:
        with case(block.by_columns()):
            _store_vectors(codec, block, add)
        for side in _sides(tiles.lanes):
            with case(block.by_rows(side)):
                _store_squares(codec, block, add, side)
        with case():
            _store_elements(codec, block, add)
    if streams:
        fence()


def _fills_lines(place: View, count: Value, stride: Index = 0) -> Value:
    """Whether runs of so many elements are whole cache lines. Streaming part of one is slower than caching it."""
    return (place.address | count * place.dtype.itemsize | stride) & (CACHE_LINE - 1) == 0


def _store_vectors(codec: _Codec, block: _Block, add: Value) -> None:
    whole = block.columns - block.columns % codec.lanes
    for target, tile in block.matrices():
        for r in loop(0, block.rows):
            with cases() as case:
                if codec.streams:
                    with case(_fills_lines(target.at(r), block.columns)):
                        for c in loop(0, whole, codec.lanes):
                            target.dense().at(r, c).stream(encode(tile[r, c], codec.stored))
                with case():
                    doubled = where(add, 0, block.columns & -2 * codec.lanes)  # Half types then fill a register.
                    for c in loop(0, doubled, 2 * codec.lanes):
                        target.dense().at(r, c).write(encode(tile.at(r, c).read(2 * codec.lanes), codec.stored))
                    for c in loop(doubled, whole, codec.lanes):
                        codec.write(target.dense().at(r, c), tile[r, c], add)
            with when(whole < block.columns):
                _store_edge(codec, target.dense().part(r), tile.part(r), block.columns, add)


def _store_edge(codec: _Codec, row: View, tile: View, columns: Value, add: Value) -> None:
    """What follows a row's whole vectors."""
    whole = columns & -codec.lanes
    if _masks():
        return codec.write(row.at(whole), tile[whole], add, columns - whole)
    with cases() as case:
        with case(~add & (whole > 0)):
            row.at(columns - codec.lanes).write(encode(tile[columns - codec.lanes], codec.stored))
        with case():
            for lanes in [codec.lanes >> n for n in range(1, codec.lanes.bit_length())]:
                with when(columns & lanes != 0):
                    start = columns & -2 * lanes
                    codec.write(row.at(start), tile.at(start).read(lanes), add)


def _store_squares(codec: _Codec, block: _Block, add: Value, side: int) -> None:
    lanes = codec.lanes
    per_line = max(lanes, CACHE_LINE // codec.stored.itemsize)
    squares = local(codec.dtype, side, per_line)

    def turn(tile: View, top: Value, place: Index) -> None:
        for j, vector in enumerate(transpose([tile[minimum(top + i, block.rows - 1), 0] for i in range(side)])):
            squares[j, place] = vector

    def turned(line: Value) -> Value:
        return squares.at(line & (side - 1), line & -side).read(side)

    for target, tile, columns in block.strips():
        lines, width = target.T.dense(), minimum(lanes, columns)
        streamed = lift(0)
        if codec.streams and side == lanes:  # A cache line is written in one go, or it would leave in pieces.
            streamed = where(_fills_lines(target, block.rows, lines.strides[0]), block.rows, 0)
            for r in loop(0, streamed, per_line):
                for place in loop(0, per_line, lanes):
                    turn(tile, r + place, place)
                for line in loop(0, width):
                    for start in range(0, per_line, lanes):
                        lines.at(line, r + start).stream(encode(squares[line, start], codec.stored))
        for top in loop(streamed, block.rows, side):
            r = where(add, top, _overlapping(top, block.rows, side))
            turn(tile, r, 0)
            with cases() as case:
                with case(r + side <= block.rows):
                    for line in loop(0, width):
                        codec.write(lines.at(line, r), turned(line), add)
                with case():
                    for line in loop(0, width):
                        codec.write(lines.at(line, r), turned(line), add, block.rows - r)


def _store_elements(codec: _Codec, block: _Block, add: Value) -> None:
    for target, tile in block.matrices():
        for top in loop(0, block.rows, _ROWS_TOGETHER):
            for left in loop(0, block.columns, codec.lanes):
                for r in loop(top, minimum(top + _ROWS_TOGETHER, block.rows)):
                    for c in loop(left, minimum(left + codec.lanes, block.columns)):
                        codec.write(target.at(r, c), tile.get(r, c), add)


def block_types(stored: torch.dtype, dtype: torch.dtype, target: Target) -> tuple[ArgumentType, ...]:
    block, tiles = view_type(raw_type(stored), 3, target, dense=False), view_type(dtype, 3, target)
    return block, tiles, torch.int64, torch.int64, torch.int64, torch.bool


def compile_loader(stored: torch.dtype, negated: bool, dtype: torch.dtype, target: Target) -> str:
    return load.compile(block_types(stored, dtype, target), target, stored=stored, negated=negated)


def compile_storer(stored: torch.dtype, dtype: torch.dtype, target: Target, streams: bool = False) -> str:
    return _store.compile(block_types(stored, dtype, target), target, stored=stored, streams=streams)


@functools.cache
def loader(stored: torch.dtype, negated: bool, dtype: torch.dtype, target: Target) -> int:
    """The address of the routine that loads operands of this kind into scratch of type `dtype`."""
    return compiler.link(compile_loader(stored, negated, dtype, target))


@functools.cache
def storer(stored: torch.dtype, dtype: torch.dtype, target: Target, streams: bool) -> int:
    """The address of the routine that stores scratch of type `dtype` into results of this type.

    One that `streams` never adds.
    """
    return compiler.link(compile_storer(stored, dtype, target, streams))
