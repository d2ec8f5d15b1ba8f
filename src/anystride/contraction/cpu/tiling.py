"""How a contraction is cut into boxes, and how each tensor's part of a box lies in scratch. All here is pure.

A box is a block of each axis. An operand's part is permuted as it is loaded, and the result's as it is stored, so
nothing is ever transposed in memory.
"""

import enum
import math
from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from itertools import takewhile

from anystride.contraction.axes import FIRST, RESULT, SECOND, Axis
from anystride.contraction.cpu.arithmetic import STREAMED_SUMS
from anystride.core.axes import extent
from anystride.core.division import ceil_div, piece_size
from anystride.core.layouts import Shape
from anystride.core.symbolic import sym_min
from anystride.jit.gemm import DEPTH

_PACKING_VECTORS, _LONG_DEPTH = 12, 64  # So many columns repay packing a left factor that lies in shorter runs.
_INTERLEAVED_BYTES = 32  # of a batch that lies innermost, from which the left factor is always packed


class Route(enum.Enum):
    PRODUCT = "tile product"
    """The GEMM microkernel. The first operand gives the rows, and is read where it lies."""
    STREAMING = "streaming"
    """For thin shapes. Vectors are multiplied lane by lane, and read in place where they are dense."""
    COPY = "permutation"
    """One operand and no sum: a tile is loaded and stored."""


@dataclass(frozen=True)
class Stored:
    """How a tensor's elements lie in memory."""

    itemsize: int
    """0 for an absent second operand."""
    is_complex: bool = False
    native: bool = True
    """Whether the arithmetic could use them as they are."""
    alignments: Shape = ()
    """For each axis, a large power of two that divides its stride, or else 1. Such strides crowd the caches' sets."""


@dataclass(frozen=True)
class Roles:
    """What each axis is to the arithmetic. They are referred to by their positions in `axes`, innermost first."""

    route: Route
    axes: tuple[Axis, ...]
    tensors: tuple[Stored, ...]
    swapped: bool
    """Whether the operands have changed places."""
    columns: Shape
    """Together these lie across the vector lanes."""

    @cached_property
    def elements(self) -> list[int]:
        return [extent(axis for axis in self.axes if axis.strides[tensor]) for tensor in range(3)]

    @cached_property
    def stored(self) -> list[Shape]:
        """The axes along which each tensor varies."""
        return [by_stride(self.axes, tensor, range(len(self.axes)), varying=True) for tensor in range(3)]

    @cached_property
    def depth(self) -> Shape:
        summed = [n for n, axis in enumerate(self.axes) if axis.summed and n not in self.columns]
        return by_stride(self.axes, FIRST, summed)

    @cached_property
    def rows(self) -> Shape:
        return tuple([n for n in self.stored[FIRST] if self.route is Route.PRODUCT and self.axes[n].only_in(FIRST)])

    @cached_property
    def outer(self) -> Shape:
        largest = max(range(3), key=self.elements.__getitem__)
        rest = set(range(len(self.axes))) - {*self.columns, *self.depth, *self.rows}
        return by_stride(self.axes, largest, sorted(rest))

    @cached_property
    def is_interleaved(self) -> bool:
        """Whether the first operand's matrices share their cache lines, so that each would use little of any."""
        batch = [*takewhile(self.outer.__contains__, self.stored[FIRST])]
        return extent(self.axes[n] for n in batch) * self.tensors[FIRST].itemsize >= _INTERLEAVED_BYTES

    @cached_property
    def order(self) -> Shape:
        """The result's axes and then the summed ones, each closest in memory first."""

        def distance(n: int) -> float:
            return sum(x * math.log2(stride + 1) for x, stride in zip(self.elements, self.axes[n].strides, strict=True))

        return tuple(sorted(range(len(self.axes)), key=lambda n: (self.axes[n].summed, distance(n))))

    @cached_property
    def fastest_first(self) -> Shape:
        """A tile of the result takes all its steps before the next begins."""
        return tuple(sorted(self.order, key=lambda n: not self.axes[n].summed))

    @cached_property
    def tiles(self) -> list[tuple[Shape, Shape]]:
        """For each tensor, the axes of a row of its tile and the other ones. Loading repeats what does not vary."""

        def others(tensor: int, row: Shape) -> tuple[Shape, Shape]:
            return row, tuple([n for n in self.stored[tensor] if n not in row])

        if self.route is Route.COPY:
            return [others(RESULT, self.columns), ((), ()), others(RESULT, self.columns)]
        if self.route is Route.PRODUCT:
            batch = tuple([n for n in self.outer if self.axes[n].strides[SECOND]])
            return [
                others(FIRST, self.depth),
                (self.columns, (*self.depth, *batch)),
                (self.columns, (*self.rows, *self.outer)),
            ]
        varies = [tensor == FIRST or any(self.axes[n].strides[tensor] for n in self.columns) for tensor in range(3)]
        return [others(tensor, self.columns if varies[tensor] else ()) for tensor in range(3)]


def by_stride(axes: Sequence[Axis], tensor: int, chosen: Sequence[int], varying: bool = False) -> Shape:
    """Innermost in a tensor's memory first. Those along which it does not vary come last, or are left out."""
    kept = [n for n in chosen if axes[n].strides[tensor] or not varying]
    return tuple(sorted(kept, key=lambda n: axes[n].strides[tensor] or math.inf))


def exchanged(axes: Sequence[Axis]) -> tuple[Axis, ...]:
    return tuple([Axis(x.size, (x.strides[SECOND], x.strides[FIRST], x.strides[RESULT])) for x in axes])


@dataclass(frozen=True)
class Tiling:
    roles: Roles
    axes: tuple[Axis, ...]
    """Those of the roles, or the ones of a call that they stand for."""
    blocks: Shape
    threads: int = 1
    num_splits: int = 1
    """Among how many partial results the sum is divided."""

    @cached_property
    def programs(self) -> list[int]:
        return [ceil_div(axis.size, block) for axis, block in zip(self.axes, self.blocks, strict=True)]

    @cached_property
    def steps(self) -> int:
        """How many boxes are summed into each of the result's tiles."""
        return math.prod([count for x, count in zip(self.roles.axes, self.programs, strict=True) if x.summed])

    @cached_property
    def tiles(self) -> int:
        """How many the result has."""
        return math.prod([count for x, count in zip(self.roles.axes, self.programs, strict=True) if not x.summed])

    def points(self, axes: Sequence[int]) -> int:
        """How many a box has along these axes."""
        return math.prod([self.blocks[n] for n in axes])

    def average(self, axes: Sequence[int]) -> float:
        """The same for all boxes, some of which the edges cut short."""
        return math.prod([self.axes[n].size / self.programs[n] for n in axes])

    def scaled(self, axis: int, factor: float, lanes: int) -> "Tiling":
        """With a block about so many times as long. Blocks are even, and whole vectors if they are long."""
        size, block = self.axes[axis].size, min(math.ceil(self.blocks[axis] * factor), self.axes[axis].size)
        if block > lanes:
            block = piece_size(size, ceil_div(size, block), lanes if block >= 2 * lanes else 1)
        return Tiling(self.roles, self.axes, (*self.blocks[:axis], block, *self.blocks[axis + 1 :]))

    def fitted(self, axes: Sequence[Axis], lanes: int) -> "Tiling":
        """For axes that are no longer than its own: as many blocks or fewer, of even sizes that are no larger."""
        rows = zip(axes, self.blocks, self.programs, strict=True)
        blocks = [
            axis.size if programs == 1 else sym_min(block, piece_size(axis.size, programs, math.gcd(block, lanes)))
            for axis, block, programs in rows
        ]
        return replace(self, axes=tuple(axes), blocks=tuple(blocks))

    def additions(self, lanes: int) -> int:
        """How many one box makes to a number, one after another."""
        roles = self.roles
        if roles.route is Route.PRODUCT:
            return ceil_div(self.points(roles.depth), DEPTH)
        summed = roles.axes[roles.columns[0]].summed
        return self.points(roles.depth) * (ceil_div(self.points(roles.columns), STREAMED_SUMS * lanes) if summed else 1)

    def dense(self, tensor: int) -> Shape:
        """The innermost axes of a tensor, as far as they are one run of its memory in a box."""
        run, found = self.roles.tensors[tensor].itemsize, []
        for n in self.roles.stored[tensor]:
            if self.axes[n].strides[tensor] != run:
                break
            found.append(n)
            run *= self.blocks[n]
        return tuple(found)

    @property
    def dense_depth(self) -> int:
        """The terms that lie side by side in the first operand."""
        return self.points([*takewhile(self.roles.depth.__contains__, self.dense(FIRST))])

    def in_place(self, tensor: int, lanes: int) -> bool:
        """Whether the arithmetic can do without a tile of this tensor."""
        roles, x = self.roles, self.roles.tensors[tensor]
        row = [n for n in roles.tiles[tensor][0] if self.blocks[n] > 1]
        if not x.native or roles.route is Route.COPY or (tensor == RESULT and self.steps > 1):
            return False
        if roles.route is Route.PRODUCT:
            wide = self.points(roles.columns) >= _PACKING_VECTORS * lanes
            is_dense = self.dense_depth >= min(self.points(roles.depth), _LONG_DEPTH)
            return tensor == FIRST and (not wide or is_dense) and not roles.is_interleaved
        if tensor == RESULT and row and self.points(row) % lanes and self.points(row) < 8 * lanes:
            return False  # Many processors are slow to store part of a vector.
        return not roles.tiles[tensor][0] or (not x.is_complex and tuple(row) == self.dense(tensor)[: len(row)])
