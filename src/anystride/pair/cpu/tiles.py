"""The walk over a program's tiles of positions."""

from collections.abc import Iterator
from dataclasses import dataclass, replace

import torch

from anystride.jit import (
    Coordinate,
    Index,
    Int,
    Lines,
    Operand,
    Table,
    Value,
    Var,
    View,
    lift,
    local,
    loop,
    minimum,
    unravel,
    when,
    where,
)
from anystride.pair.problem import MOVING

_SIZE, _BLOCK, _PROGRAMS, _STEPS = range(4)
"""A row of the table of axes. From `_STEPS` on are the bytes from one block to the next in each moving tensor."""


@dataclass(eq=False, repr=False)
class Walk:
    axes: Table
    rank: Int
    first_tile: Coordinate
    tiles: Coordinate


class Positions:
    """Planes × rows of positions. In scratch they are all the rows of one matrix."""

    def __init__(self, walk: Walk, operands: dict[str, Operand], number: Value) -> None:
        extents, offsets = local(torch.int64, 3), {name: Var(0) for name in operands}
        for axis, index in unravel(number, walk.rank, lambda axis: walk.axes.get(axis, _PROGRAMS)):
            row = walk.axes.part(axis)
            extents.set(minimum(axis, 2), minimum(row.get(_BLOCK), row.get(_SIZE) - index * row.get(_BLOCK)))
            for name, offset in offsets.items():
                offset.value += index * row.get(_STEPS + MOVING.index(name))
        self._operands = {name: operand.moved(offsets[name].value) for name, operand in operands.items()}
        self._rows, self._planes = extents.get(0), extents.get(1)
        self.count = self._rows * self._planes

    def load(self, name: str, matrix: View, first: Index, features: Index) -> None:
        self._operands[name].at(0, 0, first).load(self._by_planes(matrix), self._planes, self._rows, features)

    def read(self, name: str, matrix: View, features: Value) -> View:
        """All features of a prefetched tensor: where they lie if that will do, and otherwise loaded into `matrix`."""
        operand = self._operands[name]
        in_place = (self._planes == 1) & operand.needs_no_loading(matrix.dtype, features)
        with when(~in_place):
            operand.load(self._by_planes(matrix), self._planes, self._rows, features, prefetched=True)
        return matrix.unless(in_place, operand.as_view(matrix.dtype).part(0))

    def store(self, name: str, matrix: View, first: Index, features: Index) -> None:
        self._operands[name].at(0, 0, first).store(self._by_planes(matrix), self._planes, self._rows, features)

    def lines(self, name: str, first: Index, features: Value) -> Lines:
        """The cache lines of some features, in the first plane."""
        operand = self._operands[name]
        rows = where(operand.present, self._rows, 0)
        return Lines.of(operand.at(0, 0, first), lift(0), lift(1), rows, features)

    def _by_planes(self, matrix: View) -> View:
        return replace(matrix, strides=(self._rows * matrix.strides[0], *matrix.strides))


def tiles(walk: Walk, *moving: Operand) -> Iterator[tuple[Positions, Positions]]:
    """Each of the program's tiles, and the one after it. The operands are the first of the MOVING tensors."""
    operands = dict(zip(MOVING, moving, strict=False))
    for number in loop(walk.first_tile, walk.first_tile + walk.tiles):
        yield Positions(walk, operands, number), Positions(walk, operands, number + 1)
