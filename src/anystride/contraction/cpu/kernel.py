"""The contraction kernel."""

import enum
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Any

import torch

from anystride.contraction.cpu.plan import STREAMED_SUMS
from anystride.jit import (
    Coordinate,
    Flag,
    Float,
    Index,
    Int,
    Kernel,
    MaybeInput,
    MaybeOutput,
    Routine,
    Table,
    Tile,
    Value,
    Var,
    View,
    carry,
    cases,
    constant,
    fill,
    gemm,
    lift,
    local,
    loop,
    minimum,
    rescale,
    sum_lanes,
    unravel,
    when,
    where,
)
from anystride.jit.parameters import MAX_AXES

_STRIP = 96  # rows of the left tile that stay in the second-level cache while the right tile passes

AxisWord = enum.IntEnum("AxisWord", "SIZE BLOCK PROGRAMS FIRST SECOND RESULT FIRST_TILE SECOND_TILE", start=0)
"""A row of the table of axes. FIRST to RESULT are the bytes from one block to the next; the last two number each
operand's tiles. The axes of the result come first, then the summed ones, each fastest first."""
_MOVING = list(AxisWord)[AxisWord.FIRST :]
LOOP_WORDS = 5
"""A row of a nest: a row of the table of axes or -1, a factor, and three strides. Outer loops come first."""


@dataclass(frozen=True, eq=False)
class Axes:
    table: Table
    count: Int
    free: Int
    """How many of them are the result's."""


@dataclass(frozen=True, eq=False)
class Loops:
    loops: Table
    outer: Int


@dataclass(frozen=True, eq=False)
class Source:
    """A tensor's two parts, either of which may be absent; its tile's place in scratch; and the nest that moves it."""

    real: MaybeInput
    imaginary: MaybeInput
    in_place: Flag
    offset: Int
    size: Int
    nest: Loops


@dataclass(frozen=True, eq=False)
class Target(Source):
    real: MaybeOutput
    imaginary: MaybeOutput


@dataclass(frozen=True, eq=False)
class Share:
    """A program's tiles of the result, and its steps of their sums."""

    first_tile: Coordinate
    tiles: Coordinate
    first_step: Coordinate
    steps_per_split: Int
    steps: Int
    steps_per_carry: Int


@dataclass(frozen=True, eq=False)
class Mode:
    is_product: Flag
    is_copy: Flag
    is_complex: Flag
    starts_from_zero: Flag


@dataclass(frozen=True, eq=False)
class Factor:
    real: Float
    imaginary: Float


@Kernel
def contract(
    first: Source,
    second: Source,
    result: Target,
    old: Source,
    axes: Axes,
    arithmetic: Loops,
    share: Share,
    mode: Mode,
    alpha: Factor,
    beta: Factor,
    memory: Tile,
    total: Tile,
) -> None:
    """result = beta · result + alpha · Σ first · second, tile by tile.

    A program owns a few consecutive tiles of the result, or of one split's partial result. It sums each in scratch over
    its split's steps, and stores it once. An operand's tile is packed again only when it changes. Complex numbers
    are packed as two real planes, so one real kernel serves every mix of real and complex.
    """
    box, packed = _Box(axes), [Var(-1), Var(-1)]
    words = AxisWord.FIRST, AxisWord.SECOND, AxisWord.RESULT, AxisWord.RESULT
    sources = zip((first, second, result, old), words, strict=True)
    a, b, c, before = (_Tensor(x, word, memory.part(0), mode.is_complex, box) for x, word in sources)
    nest, start = _Nest(arithmetic, box), share.first_step
    stop = minimum(start + share.steps_per_split, share.steps)

    with when(~second.real.present & ~mode.is_copy):
        fill(b.tile(0), 1, 1, constant(1, memory.dtype))
    for tile in loop(share.first_tile, share.first_tile + share.tiles):
        c.clear(mode.starts_from_zero)
        for step in loop(start, stop):
            place, last = box.move_to(tile, step), step + 1 == stop
            for operand, number, word in zip((a, b), packed, _MOVING[3:], strict=True):
                with when(number.value != place[word]):
                    operand.clear(mode.is_product & (box.depth.value != nest.sizes()[1]))
                    operand.load(place[operand.word])
                    number.value = place[word]
            with cases() as case:
                with case(mode.is_product):
                    _gemm_tiles(nest, (a, b, c), step != start)
                with case(~mode.is_copy):
                    _stream_tiles(nest, (a, b, c), place, alpha.real)
            carry(c.tile(0), total.part(0), 1, c.elements * c.planes, step + 1 - start, last, share.steps_per_carry)
            with when(last & ~c.in_place):
                _finish(c, before, place[c.word], alpha, beta)


class _Box:
    """The current tile's extent along each axis."""

    def __init__(self, axes: Axes) -> None:
        self._axes, self._free, self._all = axes.table, axes.free, axes.count
        self._counts = local(torch.int64, MAX_AXES + 1)
        self._counts.set(0, 1)
        self.depth = Var(1)
        """The product of the extents along the summed axes."""

    def count(self, axis: Value) -> Value:
        return self._counts.get(axis + 1)

    def move_to(self, tile: Value, step: Value) -> dict[Any, Value]:
        """Take the extents of this tile and step, and give its offsets and numbers."""
        totals, rest = {word: Var(0) for word in _MOVING}, Var(tile)
        self.depth.value = 1
        for axis in loop(0, self._all):
            row = self._axes.part(axis)
            number = where(axis == self._free, step, rest.value)
            index, rest.value = number % row.get(AxisWord.PROGRAMS), number // row.get(AxisWord.PROGRAMS)
            count = minimum(row.get(AxisWord.BLOCK), row.get(AxisWord.SIZE) - index * row.get(AxisWord.BLOCK))
            self._counts.set(axis + 1, count)
            self.depth.value *= where(axis >= self._free, count, 1)
            for word, total in totals.items():
                total.value += index * row.get(word)
        return {word: total.value for word, total in totals.items()}


class _Nest:
    """Loops over the box. The last three are left to a routine, and `walk` runs the others."""

    def __init__(self, nest: Loops, box: _Box) -> None:
        self._loops, self._outer, self._box = nest.loops, nest.outer, box

    def _count(self, level: Value) -> Value:
        return self._box.count(self._loops.get(level, 0)) * self._loops.get(level, 1)

    def sizes(self) -> list[Value]:
        return [self._count(self._outer + level) for level in range(3)]

    def strides(self, walked: int) -> list[Value]:
        return [self._loops.get(self._outer + level, 2 + walked) for level in range(3)]

    def walk(self) -> Iterator[list[Value]]:
        """Loop over the outer levels, giving the three offsets."""
        rounds = Var(1)
        for level in loop(0, self._outer):
            rounds.value *= self._count(level)
        for number in loop(0, rounds.value):
            offsets, innermost = [Var(0) for _ in range(3)], self._outer - 1
            for inner, index in unravel(number, self._outer, lambda n: self._count(self._outer - 1 - n)):
                for walked, offset in enumerate(offsets):
                    offset.value += index * self._loops.get(innermost - inner, 2 + walked)
            yield [offset.value for offset in offsets]


class _Tensor:
    """A tensor and its tile."""

    def __init__(self, x: Source, word: AxisWord, memory: View, is_complex: Value, box: _Box) -> None:
        self.word, self.parts, self.in_place = word, (x.real, x.imaginary), x.in_place
        self._memory, self._bytes, self._nest = memory.moved(x.offset), x.size, _Nest(x.nest, box)
        self.elements, self.planes = x.size // memory.dtype.itemsize, is_complex.to(torch.int64) + 1

    def tile(self, part: Index) -> View:
        return self._memory.moved(part * self._bytes)

    def clear(self, condition: Value) -> None:
        with when(condition):
            fill(self.tile(0), 1, self.elements * self.planes, constant(0, self._memory.dtype))

    def load(self, offset: Value) -> None:
        with when(~self.in_place):
            for operand, tiles in self._blocks(offset):
                operand.load(tiles, *self._nest.sizes())

    def store(self, offset: Value) -> None:
        for operand, tiles in self._blocks(offset):
            operand.store(tiles, *self._nest.sizes())

    def _blocks(self, offset: Value) -> Iterator[tuple[Any, View]]:
        planes, rows, _ = self._nest.strides(1)
        for stored, packed, _ in self._nest.walk():
            for part, operand in enumerate(self.parts):
                with when(operand.present):
                    tiles = self.tile(part).moved(packed)
                    yield operand.moved(offset + stored), replace(tiles, strides=(planes, rows, tiles.strides[-1]))


def _terms(first: _Tensor, second: _Tensor) -> Iterator[tuple[Value, Value, Value, Value]]:
    """The real products that make up a complex one: each operand's part, the result's, and whether it is negative."""
    for a in loop(0, first.parts[1].present.to(torch.int64) + 1):
        for b in loop(0, second.parts[1].present.to(torch.int64) + 1):
            yield a, b, a ^ b, (a & b) != 0


def _gemm_tiles(nest: _Nest, tensors: Sequence[_Tensor], add: Value) -> None:
    rows, depth, columns = nest.sizes()
    (left_row, left_depth, _), (_, right_depth, _), (out_row, _, _) = map(nest.strides, range(3))
    for a, b, c, negative in _terms(*tensors[:2]):
        _negate(tensors[0], negative)
        for offsets in nest.walk():
            left, right, out = (t.tile(n).moved(x) for t, n, x in zip(tensors, (a, b, c), offsets, strict=True))
            left = replace(left, strides=(left_row, left_depth))
            right = replace(right, strides=(right_depth, right.strides[-1]))
            out = replace(out, strides=(out_row, out.strides[-1]))
            for top in loop(0, rows, _STRIP):
                height = minimum(_STRIP, rows - top)
                gemm(out.at(top), left.at(top), right, height, columns, depth, add=add | ((a | b) != 0))
        _negate(tensors[0], negative)


def _negate(tensor: _Tensor, condition: Value) -> None:
    with when(condition):
        rescale(tensor.tile(1), lift(1), tensor.elements, constant(-1, tensor.tile(1).dtype))


def _stream_tiles(nest: _Nest, tensors: Sequence[_Tensor], place: dict[Any, Value], alpha: Value) -> None:
    for *parts, negative in _terms(*tensors[:2]):
        for offsets in nest.walk():
            views = []
            for walked, (tensor, part, offset) in enumerate(zip(tensors, parts, offsets, strict=True)):
                stored = tensor.parts[0].moved(place[tensor.word]).as_view(alpha.dtype).part(0)
                view = tensor.tile(part).unless(tensor.in_place, stored).moved(offset)
                views.append(replace(view, strides=tuple(nest.strides(walked))))
            (a, b, out), (planes, rows, columns) = views, nest.sizes()
            final = tensors[2].in_place
            factor = where(final, alpha, where(negative, constant(-1, alpha.dtype), 1))
            _stream(a, b, out, planes, rows, columns, factor, final)


@Routine
def _stream(
    a: View, b: View, out: View, planes: Value, rows: Value, columns: Value, factor: Value, overwrite: Value
) -> None:
    """out += factor · a · b, or = if `overwrite`.

    A last stride is that of an element, or 0: for a repeated vector, or for `out` to take the sum of the row.
    """
    lanes = out.lanes
    whole, summed = columns & -lanes, lift(out.strides[-1]) == 0
    for plane in loop(0, planes):
        for r in loop(0, rows):
            x, y, total = (view.part(plane).part(r) for view in (a, b, out))

            def product(c: Index, count: Index | None = None, x: View = x, y: View = y) -> Value:
                return x.at(c).dense().read(lanes, count) * y.at(c).dense().read(lanes, count)

            with cases() as case:
                with case(summed):
                    sums = [Var(constant(0, out.dtype, lanes)) for _ in range(STREAMED_SUMS)]
                    together = columns & -(STREAMED_SUMS * lanes)
                    for c in loop(0, together, STREAMED_SUMS * lanes):
                        for n, partial in enumerate(sums):
                            partial.value += product(c + n * lanes)
                    for c in loop(together, columns, lanes):
                        sums[0].value += product(c, columns - c)
                    pairs = (sums[0].value + sums[1].value) + (sums[2].value + sums[3].value)
                    total.set(0, total.get(0) + factor * sum_lanes(pairs))
                with case(overwrite):
                    for c in loop(0, whole, lanes):
                        total.dense()[c] = factor * product(c)
                    with when(whole < columns):
                        total.dense().at(whole).write(factor * product(whole, columns - whole), columns - whole)
                with case():
                    for c in loop(0, whole, lanes):
                        total.dense()[c] += factor * product(c)
                    with when(whole < columns):
                        total.dense()[whole] += factor * product(whole, columns - whole)


def _finish(result: _Tensor, old: _Tensor, offset: Value, alpha: Factor, beta: Factor) -> None:
    """Apply alpha and beta to the result's tile, and store it."""
    complex_ = result.planes == 2
    with when((alpha.real != 1) | (alpha.imaginary != 0)):
        _scale(result.tile(0), result.tile(1), result.elements, complex_, alpha.real, alpha.imaginary)
    with when(old.parts[0].present):
        old.load(offset)
        _scale(old.tile(0), old.tile(1), old.elements, complex_, beta.real, beta.imaginary)
        sums, olds = result.tile(0), old.tile(0)
        for c in loop(0, result.planes * result.elements, sums.lanes):
            sums[0, c] += olds[0, c]
    result.store(offset)


@Routine
def _scale(real: View, imaginary: View, count: Value, complex_: Value, x: Value, y: Value) -> None:
    """Multiply a tile by x + iy."""
    for c in loop(0, count, real.lanes):
        with cases() as case:
            with case(~complex_):
                real[0, c] *= x
            with case(y == 0):
                real[0, c], imaginary[0, c] = real[0, c] * x, imaginary[0, c] * x
            with case():
                real[0, c], imaginary[0, c] = real[0, c] * x - imaginary[0, c] * y, real[0, c] * y + imaginary[0, c] * x
