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
"""

import functools
from collections.abc import Iterator
from dataclasses import dataclass, replace

import torch

from anystride.jit import compiler
from anystride.jit.control import cases, loop, when
from anystride.jit.conversion import decode, encode, raw_type
from anystride.jit.lanes import transpose
from anystride.jit.routine import Routine, ViewType
from anystride.jit.target import Target
from anystride.jit.values import Index, Value, first_lanes, join, lift, minimum, where
from anystride.jit.views import View, local

_ROWS_TOGETHER = 16  # on the element route, so that a cache line is used up whichever way it runs


@dataclass(frozen=True)
class _Codec:
    """Reads and writes an operand's elements as vectors of the type computed in."""

    stored: torch.dtype
    dtype: torch.dtype
    lanes: int
    negated: bool = False

    def decode(self, raw: Value) -> Value:
        value = decode(raw, self.stored, self.dtype)
        return -value if self.negated else value

    def read(self, place: View, count: Index | None = None) -> Value:
        return self.decode(place.dense().read(self.lanes, count))

    def write(self, place: View, value: Value, add: Value, count: Index | None = None) -> None:
        place = place.dense()
        with cases() as case:
            with case(add):
                total = value + self.decode(place.read(value.lanes, count))
                place.write(encode(total, self.stored), count)
            with case():
                place.write(encode(value, self.stored), count)


def _planes(operand: View, scratch: View, planes: Value, rows: Value) -> Iterator[tuple[View, View, Value]]:
    """Loop over the block's matrices, letting planes and rows change roles if the planes lie closer in memory."""
    plane_stride, row_stride = map(lift, operand.strides[:2])
    swap = (planes > 1) & ((rows == 1) | (plane_stride > 0) & (plane_stride < row_stride))

    def ordered(view: View) -> View:
        outer, inner, last = view.strides
        return replace(view, strides=(where(swap, inner, outer), where(swap, outer, inner), last))

    operand, scratch, height = ordered(operand), ordered(scratch), where(swap, planes, rows)
    for plane in loop(0, where(swap, rows, planes)):
        yield operand.part(plane), scratch.part(plane), height


def _dense_along(operand: View, axis: int, size: Value) -> Value:
    return (lift(operand.strides[axis]) == operand.dtype.itemsize) | (size == 1)


@Routine
def _load(
    block: View, tiles: View, planes: Value, rows: Value, columns: Value, *, stored: torch.dtype, negated: bool
) -> None:
    """tiles[:planes, :rows, :columns] = block, with zeros up to the end of each row's last vector."""
    codec = _Codec(stored, tiles.dtype, tiles.lanes, negated)
    for source, tile, height in _planes(block, tiles, planes, rows):
        with cases() as case:
            with case(_dense_along(source, 1, columns)):
                _load_vectors(codec, source, tile, height, columns)
            with case(lift(source.strides[1]) == 0):
                _load_broadcast(codec, source, tile, height, columns)
            with case(lift(source.strides[0]) == source.dtype.itemsize):
                _load_squares(codec, source, tile, height, columns)
            with case():
                _load_elements(codec, source, tile, height, columns)


def _load_vectors(codec: _Codec, source: View, tile: View, rows: Value, columns: Value) -> None:
    source, whole = source.dense(), columns - columns % codec.lanes
    for r in loop(0, rows):
        for c in loop(0, whole, codec.lanes):
            tile[r, c] = codec.read(source.at(r, c))
        with when(whole < columns):
            tile[r, whole] = codec.read(source.at(r, whole), columns - whole)


def _load_broadcast(codec: _Codec, source: View, tile: View, rows: Value, columns: Value) -> None:
    for r in loop(0, rows):
        repeated = codec.decode(source.get(r).splat(codec.lanes))
        for c in loop(0, columns, codec.lanes):
            tile[r, c] = where(first_lanes(columns - c, codec.lanes), repeated, 0)


def _load_squares(codec: _Codec, source: View, tile: View, rows: Value, columns: Value) -> None:
    lanes, lines = codec.lanes, source.T.dense()
    edge = local(codec.dtype, lanes, lanes)
    for c in loop(0, columns, lanes):
        for r in loop(0, rows, lanes):
            square, target = lines.at(c, r), tile.at(r, c)
            with cases() as case:
                with case((r + lanes <= rows) & (c + lanes <= columns)):
                    for i, vector in enumerate(transpose([codec.read(square.at(j)) for j in range(lanes)])):
                        target[i, 0] = vector
                with case():
                    height, width = minimum(lanes, rows - r), minimum(lanes, columns - c)
                    for j in loop(0, width):
                        edge[j, 0] = codec.read(square.at(j), height)
                    for j in loop(width, lanes):
                        edge[j, 0] = 0
                    _transpose_in_place(edge)
                    for row in loop(0, height):
                        target[row, 0] = edge[row, 0]


def _load_elements(codec: _Codec, source: View, tile: View, rows: Value, columns: Value) -> None:
    for top in loop(0, rows, _ROWS_TOGETHER):
        for c in loop(0, columns, codec.lanes):
            inside = first_lanes(columns - c, codec.lanes)
            picks = [minimum(c + lane, columns - 1) for lane in range(codec.lanes)]
            for r in loop(top, minimum(top + _ROWS_TOGETHER, rows)):
                tile[r, c] = where(inside, codec.decode(join([source.get(r, pick) for pick in picks])), 0)


@Routine
def _store(
    block: View, tiles: View, planes: Value, rows: Value, columns: Value, add: Value, *, stored: torch.dtype
) -> None:
    """block = tiles[:planes, :rows, :columns], or += if `add`. Adding along a stride of 0 sums over that axis."""
    codec = _Codec(stored, tiles.dtype, tiles.lanes)
    for target, tile, height in _planes(block, tiles, planes, rows):
        with cases() as case:
            with case(_dense_along(target, 1, columns)):
                _store_vectors(codec, target, tile, height, columns, add)
            with case(lift(target.strides[0]) == target.dtype.itemsize):
                _store_squares(codec, target, tile, height, columns, add)
            with case():
                _store_elements(codec, target, tile, height, columns, add)


def _store_vectors(codec: _Codec, target: View, tile: View, rows: Value, columns: Value, add: Value) -> None:
    target, whole = target.dense(), columns - columns % codec.lanes
    for r in loop(0, rows):
        for c in loop(0, whole, codec.lanes):
            codec.write(target.at(r, c), tile[r, c], add)
        with when(whole < columns):
            codec.write(target.at(r, whole), tile[r, whole], add, columns - whole)


def _store_squares(codec: _Codec, target: View, tile: View, rows: Value, columns: Value, add: Value) -> None:
    lanes, lines = codec.lanes, target.T.dense()
    square = local(codec.dtype, lanes, lanes)
    for c in loop(0, columns, lanes):
        for r in loop(0, rows, lanes):
            for j, vector in enumerate(transpose([tile[minimum(r + i, rows - 1), c] for i in range(lanes)])):
                square[j, 0] = vector
            width = minimum(lanes, columns - c)
            with cases() as case:
                with case(r + lanes <= rows):
                    for line in loop(0, width):
                        codec.write(lines.at(c + line, r), square[line, 0], add)
                with case():
                    for line in loop(0, width):
                        codec.write(lines.at(c + line, r), square[line, 0], add, rows - r)


def _store_elements(codec: _Codec, target: View, tile: View, rows: Value, columns: Value, add: Value) -> None:
    for top in loop(0, rows, _ROWS_TOGETHER):
        for left in loop(0, columns, codec.lanes):
            for r in loop(top, minimum(top + _ROWS_TOGETHER, rows)):
                for c in loop(left, minimum(left + codec.lanes, columns)):
                    codec.write(target.at(r, c), tile.get(r, c), add)


def _transpose_in_place(square: View) -> None:
    for i, vector in enumerate(transpose([square[j, 0] for j in range(square.lanes)])):
        square[i, 0] = vector


def _block_types(stored: torch.dtype, dtype: torch.dtype) -> tuple[ViewType | torch.dtype, ...]:
    block, tiles = ViewType(raw_type(stored), (None, None, None)), ViewType(dtype, (None, None, dtype.itemsize))
    return block, tiles, torch.int64, torch.int64, torch.int64


def compile_loader(stored: torch.dtype, negated: bool, dtype: torch.dtype, target: Target) -> str:
    return _load.compile(_block_types(stored, dtype), target, stored=stored, negated=negated)


def compile_storer(stored: torch.dtype, dtype: torch.dtype, target: Target) -> str:
    return _store.compile((*_block_types(stored, dtype), torch.bool), target, stored=stored)


@functools.cache
def loader(stored: torch.dtype, negated: bool, dtype: torch.dtype, target: Target) -> int:
    """The address of the routine that loads operands of this kind into scratch of type `dtype`."""
    return compiler.link(compile_loader(stored, negated, dtype, target))


@functools.cache
def storer(stored: torch.dtype, dtype: torch.dtype, target: Target) -> int:
    """The address of the routine that stores scratch of type `dtype` into results of this type."""
    return compiler.link(compile_storer(stored, dtype, target))
