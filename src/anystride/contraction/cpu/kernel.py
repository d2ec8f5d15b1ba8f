"""The contraction kernel."""

import enum
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace

import torch

from anystride.contraction.cpu.arithmetic import Count, Offsets
from anystride.jit import (
    Coordinate,
    Flag,
    Float,
    Index,
    Int,
    Kernel,
    MaybeDirect,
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
    lift,
    local,
    loop,
    maximum,
    minimum,
    rescale,
    when,
    where,
)
from anystride.jit.boxes import MOST_AXES, BoxWord, Route, extend, find_route
from anystride.jit.fetching import Queue
from anystride.jit.routine import call_at
from anystride.jit.views import CACHE_LINE

AxisWord = enum.IntEnum("AxisWord", "SIZE BLOCK PROGRAMS LEFT RIGHT RESULT", start=0)
"""A row of the table of axes, with strides in bytes. The result's come first, then the summed ones, each fastest first."""
_STRIDES = AxisWord.LEFT, AxisWord.RIGHT, AxisWord.RESULT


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


@dataclass(frozen=True, eq=False)
class Arithmetic:
    routine: Int
    """Its address, or 0 for a permutation."""
    outer: Group
    rows: Group
    depth: Group
    columns: Group
    offsets: Tile
    cycles: Int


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
class Update:
    """The factors' parts, and the result's old values."""

    alpha_real: Float
    alpha_imaginary: Float
    beta_real: Float
    beta_imaginary: Float
    is_complex: Flag
    loader: Int
    """Its address, or 0 if beta is."""
    old: Tile


@Kernel
def contract(
    left: Tensor,
    right: Tensor,
    result: Tensor,
    axes: Axes,
    arithmetic: Arithmetic,
    share: Share,
    update: Update,
    side: Int,
    lines: Tile,
    total: Tile,
) -> None:
    """result = beta · result + alpha · Σ left · right, box by box.

    A program owns a few consecutive tiles of the result, or of one split's partial result. It sums each in scratch over
    its split's steps, and stores it once. An operand's tile is loaded again only when it changes, and the next box is
    fetched while this one is worked. Complex numbers are two real planes, so one kernel serves every mix of the two.
    """
    box, following, queue = _Box(axes), _Box(axes), Queue(_words(lines).part(0))
    tensors = [_Part(x, word, box, side) for x, word in zip((left, right, result), _STRIDES, strict=True)]
    (*operands, sums), counts, edges = tensors, local(torch.int64, len(Count)), Var(-1)
    start, stop = share.first_step, minimum(share.first_step + share.steps_per_split, share.steps)
    last_tile, copies = share.first_tile + share.tiles - 1, arithmetic.routine == 0
    for tensor in tensors:
        tensor.find_lines((share.tiles > 1) | (stop - start > 1))
    with when(~right.memory.present & ~copies):
        right.tile.set((0, 0, 0), 1)

    for tile in loop(share.first_tile, last_tile + 1):
        for step in loop(start, stop):
            last = step + 1 == stop
            box.move_to(tile, step)
            with when(box.edges.value != edges.value):
                for tensor in tensors:
                    tensor.lay_out()
                _tabulate(arithmetic, tensors, box, counts)
                edges.value = box.edges.value

            queue.clear()
            with when(~last | (tile < last_tile)):
                following.move_to(tile + last.to(torch.int64), next_step := where(last, start, step + 1))
                cycles = arithmetic.cycles + where(last, result.cycles, 0)
                for x in operands:
                    x.fetch(queue, following, following.offsets[x.word].value != box.offsets[x.word].value)
                    cycles += where(x.is_stale, x.given.cycles, 0)
                sums.fetch(queue, following, next_step + 1 == stop)
                queue.spread_over(cycles)

            for x in operands:
                x.load(queue, x.given.tile.unless(copies, result.tile))
            with cases() as case:
                with case(copies):
                    operands[0].loaded.value = False  # Its tile is the result's, and is about to change.
                    with when(left.conjugated):
                        rescale(result.tile.part(0).at(1), lift(1), sums.elements, constant(-1, total.dtype))
                    with when(update.is_complex & (left.parts == 1)):
                        fill(result.tile.part(0).at(1), 1, sums.elements, constant(0, total.dtype))
                with case():
                    _compute(arithmetic, tensors, counts, queue, update.is_complex, step == start)
            planes = update.is_complex.to(torch.int64) + 1
            carry(
                result.tile.part(0), total.part(0), planes, sums.elements, step + 1 - start, last, share.steps_per_carry
            )
            with when(last & (result.mover != 0)):
                _finish(sums, update, queue)


def _words(tile: View) -> View:
    """A tile's rows, as 64-bit words."""
    return replace(tile.part(0), dtype=torch.int64, strides=(tile.strides[1], 8))


class _Box:
    """A box's extent along each axis, and its offset in each tensor."""

    def __init__(self, axes: Axes) -> None:
        self.table, self._axes, self.counts = axes.table, axes, local(torch.int64, MOST_AXES)
        self.offsets = {word: Var(0) for word in _STRIDES}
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


class _Part:
    """A tensor's part of the box: where it lies, and how it gets there."""

    def __init__(self, x: Tensor, word: AxisWord, box: _Box, side: Value) -> None:
        self.given, self.word, self._box, self._side, self._route = x, word, box, side, _words(x.route).part(0)
        self.strides = local(torch.int64, MOST_AXES)
        """In bytes, for each axis: the tile's, or the tensor's if that is used in place."""
        self.row_step, self._bytes, self._lines = Var(0), Var(0), Var(0)
        self._edges, self.loaded, self._holds = Var(-1), Var(False), Var(0)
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
        return (self.given.mover != 0) & (~self.loaded.value | (self._holds.value != self._offset))

    @property
    def _offset(self) -> Value:
        return self._box.offsets[self.word].value

    @property
    def _memory(self) -> View:
        return replace(self.given.memory.moved(self._offset).as_view(self.given.tile.dtype), strides=self._flat)

    @property
    def _flat(self) -> tuple[Index, ...]:
        return self.given.tile.strides[-1:]

    def view(self, part: Value) -> View:
        in_place = self.given.memory.present & (self.given.mover == 0)
        return self.given.tile.part(0).part(part).unless(in_place, self._memory.moved(part * self.given.itemsize))

    def lay_out(self) -> None:
        """The tile is dense in the box's present extents, but for its rows' padding."""
        x, box, route, size = self.given, self._box, Route(self._route), self.given.tile.dtype.itemsize
        with when(box.edges.value & self._own.value != self._edges.value):
            self._edges.value, self.loaded.value, step = box.edges.value & self._own.value, False, Var(size)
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
                find_route(self._route, x.layout.count + 1, x.itemsize, lift(size), self._side)
            if (
                self.word == AxisWord.RIGHT
            ):  # The microkernel multiplies the padding too, and subnormal numbers are slow.
                last = (row.value - 1) // size & -x.tile.lanes
                for part in loop(0, where((x.mover != 0) & (x.columns > 0), x.parts, 0)):
                    for start in loop(0, step.value, self.row_step.value):
                        x.tile.moved(start)[0, part, last] = 0

    def find_lines(self, wanted: Value) -> None:
        """The offsets of a whole box's cache lines, or of as many as there is room for."""
        x, table = self.given, _words(self.given.lines).part(0)
        with when(wanted & (x.most_lines > 0)):
            span, lines = Var(x.itemsize * x.parts), Var(0)
            table.set(0, 0)
            for n in loop(0, x.stored.count + 1):
                within = n < x.stored.count
                axis = x.stored.axes.get(minimum(n, x.stored.count - 1), 0)
                count, stride = (
                    where(within, self._box.table.get(axis, AxisWord.BLOCK), 1),
                    self._box.table.get(axis, self.word),
                )
                joins = within & (lines.value == 0) & (stride >= 0) & (stride <= maximum(span.value, CACHE_LINE))
                span.value += where(joins, stride * (count - 1), 0)
                with when(~joins & (lines.value == 0)):
                    lines.value = minimum((span.value + CACHE_LINE - 2) // CACHE_LINE + 1, x.most_lines)
                    extend(table, lift(1), lines.value, lift(CACHE_LINE))
                    table.set(lines.value - 1, span.value - 1)
                with when(~joins & (stride != 0)):
                    count = minimum(count, x.most_lines // lines.value)
                    extend(table, lines.value, count, stride)
                    lines.value *= count
            self._lines.value = lines.value

    def fetch(self, queue: Queue, box: _Box, wanted: Value) -> None:
        address = self.given.memory.address + box.offsets[self.word].value
        queue.add(address, _words(self.given.lines).part(0), where(wanted, self._lines.value, 0))

    def load(self, queue: Queue, tile: View) -> None:
        with when(self.is_stale):
            self.move(self.given.mover, queue, tile)
            self.loaded.value, self._holds.value = True, self._offset

    def move(self, mover: Value, queue: Queue, tile: View) -> None:
        call_at(mover, self._memory, tile.part(0).part(0), self._route, queue.words)


def padded_row(size: Index) -> Index:
    """Rows of an odd number of cache lines spread over all sets."""
    return ((size + (CACHE_LINE - 1)) // (2 * CACHE_LINE) * 2 + 1) * CACHE_LINE


def _tabulate(arithmetic: Arithmetic, tensors: Sequence[_Part], box: _Box, counts: View) -> None:
    left, right, result = tensors
    for count, group, tables in (
        (
            Count.OUTER,
            arithmetic.outer,
            {Offsets.OUTER_LEFT: left, Offsets.OUTER_RIGHT: right, Offsets.OUTER_OUT: result},
        ),
        (Count.ROWS, arithmetic.rows, {Offsets.ROWS: left}),
        (Count.DEPTH, arithmetic.depth, {Offsets.DEPTH_LEFT: left, Offsets.DEPTH_RIGHT: right}),
        (Count.COLUMNS, arithmetic.columns, {}),
    ):
        offsets, length = _words(arithmetic.offsets), Var(1)
        for table in tables:
            offsets.set((table, 0), 0)
        for axis in group:
            for table, tensor in tables.items():
                extend(offsets.part(table), length.value, box.counts.get(axis), tensor.strides.get(axis))
            length.value *= box.counts.get(axis)
        counts.set(count, length.value)
    counts.set(Count.RIGHT_STEP, right.row_step.value)
    counts.set(Count.OUT_STEP, result.row_step.value)


def _compute(
    arithmetic: Arithmetic, tensors: Sequence[_Part], counts: View, queue: Queue, is_complex: Value, first: Value
) -> None:
    """A complex product is up to four real ones."""
    left, right, result = tensors
    dtype = result.given.tile.dtype
    with when(first & is_complex):
        fill(result.given.tile.part(0), 2, result.elements, constant(0, dtype))
    for a in loop(0, left.given.parts):
        for b in loop(0, right.given.parts):
            negative = (a & b != 0) ^ (left.given.conjugated & (a != 0)) ^ (right.given.conjugated & (b != 0))
            views, sign = (left.view(a), right.view(b), result.view(a ^ b)), where(negative, constant(-1, dtype), 1)
            call_at(
                arithmetic.routine, *views, _words(arithmetic.offsets), counts, queue.words, sign, is_complex | ~first
            )


def _finish(result: _Part, update: Update, queue: Queue) -> None:
    """Apply alpha and beta to the result's tile, and store it."""
    sums, old, count = result.given.tile, update.old, result.elements
    with when((update.alpha_real != 1) | (update.alpha_imaginary != 0)):
        _scale(sums.part(0), count, update.is_complex, update.alpha_real, update.alpha_imaginary)
    with when(update.loader != 0):
        result.move(update.loader, queue, old)
        _scale(old.part(0), count, result.given.parts == 2, update.beta_real, update.beta_imaginary)
        for part in loop(0, result.given.parts):
            for c in loop(0, count, sums.lanes):
                sums[0, part, c] += old[0, part, c]
    result.move(result.given.mover, queue, sums)


@Routine
def _scale(tile: View, count: Value, complex_: Value, x: Value, y: Value) -> None:
    """Multiply a tile by x + iy."""
    real, imaginary = tile.part(0), tile.part(1)
    for c in loop(0, count, real.lanes):
        with cases() as case:
            with case(~complex_):
                real[c] *= x
            with case(y == 0):
                real[c], imaginary[c] = real[c] * x, imaginary[c] * x
            with case():
                real[c], imaginary[c] = real[c] * x - imaginary[c] * y, real[c] * y + imaginary[c] * x
