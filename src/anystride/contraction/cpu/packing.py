"""Where a tiling's tiles lie in scratch, and the nests of loops that move and combine them. All here is pure."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import NamedTuple

from anystride.contraction.axes import FIRST, RESULT, SECOND
from anystride.contraction.cpu.plan import Route, Tiling
from anystride.core.division import ceil_div
from anystride.core.symbolic import sym_min
from anystride.jit.views import CACHE_LINE

NO_AXIS = -1


class Loop(NamedTuple):
    """One level of a nest. It counts to `factor` times the current tile's extent along `axis`."""

    axis: int
    factor: int
    strides: tuple[int, ...]
    """In bytes, for each thing that the nest walks."""


@dataclass(frozen=True)
class Tile:
    """A tensor's part of the box, in scratch."""

    strides: dict[int, int]
    """In bytes, by axis, innermost first."""
    column: int
    """The dense axis, which is padded to whole vectors. If NO_AXIS, a vector repeats one element."""
    size: int


class Packing:
    """Each nest ends in three loops, planes × rows × columns, that one call covers.

    The order of the axes is chosen for the typical problem, the `model`. Only the sizes are this call's.
    """

    def __init__(self, model: Tiling, tiling: Tiling, lanes: int, itemsize: int, in_place: Sequence[bool]) -> None:
        self._model, self._tiling, self._lanes, self._itemsize, self._in_place = (
            model,
            tiling,
            lanes,
            itemsize,
            in_place,
        )
        self._active = [n for n, block in enumerate(model.blocks) if block > 1 or n == model.column]
        self.tiles, self.arithmetic = self._for_product() if model.route is Route.PRODUCT else self._for_streaming()

    def transfer(self, tensor: int) -> list[Loop]:
        """The nest that walks a tensor and its tile. The tensor's shortest strides are innermost."""
        tile, axes = self.tiles[tensor], self._tiling.axes
        loops = self._joined([Loop(n, 1, (axes[n].strides[tensor], x)) for n, x in reversed(tile.strides.items())])
        column = (
            loops.pop() if tile.column != NO_AXIS else Loop(NO_AXIS, 1 if tensor == RESULT else self._lanes, (0, 0))
        )
        loops.sort(key=lambda loop: loop.strides[0] or math.inf, reverse=True)
        return _ending_in_three([*loops, column])

    def _by_stride(self, tensor: int, axes: Sequence[int]) -> list[int]:
        """Outermost in the tensor's memory first."""
        return sorted(axes, key=lambda n: self._model.axes[n].strides[tensor] or math.inf, reverse=True)

    def _best_column(self, tensor: int, axes: Sequence[int]) -> int:
        """The tensor's innermost axis among those that fill most of their vectors, or else the longest."""
        blocks = self._model.blocks
        filling = [n for n in axes if blocks[n] >= 0.7 * self._padded(blocks[n])]
        return self._by_stride(tensor, filling)[-1] if filling else max(axes, key=blocks.__getitem__, default=NO_AXIS)

    def _padded(self, count: int) -> int:
        return ceil_div(count, self._lanes) * self._lanes

    def _tile(self, groups: Sequence[Sequence[int]], extents: Mapping[int, int]) -> Tile:
        """Lay out groups of axes, outermost first. A group is dense, so that it can be walked as one axis."""
        strides, step = {}, self._itemsize
        for number, group in enumerate(reversed(groups)):
            for axis in reversed(group):
                strides[axis] = step
                step *= extents[axis]
            if number == 0:  # Rows of an odd number of cache lines spread over all sets.
                step = self._padded(step // self._itemsize) * self._itemsize
                step += CACHE_LINE * (1 - sym_min(step % (2 * CACHE_LINE), 1))
        return Tile(strides, groups[-1][-1] if groups[-1] else NO_AXIS, ceil_div(step, CACHE_LINE) * CACHE_LINE)

    def _for_product(self) -> tuple[list[Tile], list[Loop]]:
        model, axes = self._model, self._model.axes
        rows, columns = ([n for n in self._active if axes[n].only_in(operand)] for operand in (FIRST, SECOND))
        depth = [n for n in self._active if axes[n].summed]
        batch = [n for n in self._active if n not in (*rows, *columns, *depth)]
        rows, depth = self._by_stride(FIRST, rows), self._by_stride(FIRST, depth)
        columns = _last(self._by_stride(RESULT, columns), model.column)

        # The left tile is read one element at a time, so it may be dense along rows or depth, whichever packs faster.
        dense = self._best_column(FIRST, rows + depth)
        rows, depth = _last(rows, dense), _last(depth, dense)
        extents = dict(enumerate(self._tiling.blocks))
        for group in (rows, depth, columns):
            if len(group) > 1 and group[-1] in (dense, model.column):
                extents[group[-1]] = self._padded(extents[group[-1]])

        def shared(operand: int) -> list[int]:
            return [n for n in batch if axes[n].strides[operand]]

        tiles = [
            self._tile([shared(FIRST), *((depth, rows) if dense in rows else (rows, depth))], extents),
            self._tile([shared(SECOND), depth, columns], extents),
            self._tile([batch, rows, columns], extents),
        ]

        def as_one(group: Sequence[int]) -> Loop:
            if not group:
                return Loop(NO_AXIS, 1, (0, 0, 0))
            strides = tuple(tile.strides.get(group[-1], 0) for tile in tiles)
            return Loop(group[0], math.prod(extents[n] for n in group[1:]), strides)

        return tiles, list(map(as_one, (*([n] for n in batch), rows, depth, columns)))

    def _for_streaming(self) -> tuple[list[Tile], list[Loop]]:
        model = self._model

        def tile_of(tensor: int) -> Tile:
            held = [n for n in model.held_by(tensor) if n in self._active]
            column = [model.column] if model.column in held else []
            if tensor == RESULT and held and not column:
                column = [self._best_column(RESULT, held)]
            others = self._by_stride(tensor, [n for n in held if n not in column])
            return self._tile([others, column], dict(enumerate(self._tiling.blocks)))

        if model.route is Route.COPY:
            return [tile_of(RESULT)] * 3, _ending_in_three([Loop(NO_AXIS, 0, (0, 0, 0))])
        tiles = list(map(tile_of, range(3)))

        def strides_along(n: int) -> tuple[int, ...]:
            stored = self._tiling.axes[n].strides
            return tuple(stored[t] if self._in_place[t] else tiles[t].strides.get(n, 0) for t in range(3))

        others = sorted((n for n in self._active if n != model.column), key=model.blocks.__getitem__)
        return tiles, _ending_in_three([Loop(n, 1, strides_along(n)) for n in (*others, model.column)])

    def _joined(self, loops: Sequence[Loop]) -> list[Loop]:
        """Join each loop to the next, where that is never cut short and the two step alike in tensor and tile."""
        joined: list[Loop] = []
        for loop in reversed(loops):
            if joined:
                inner = joined[-1]
                count, whole = inner.factor * self._tiling.blocks[inner.axis], self._model.programs[inner.axis] == 1
                if whole and loop.strides == tuple(count * stride for stride in inner.strides):
                    joined[-1] = Loop(loop.axis, count, inner.strides)
                    continue
            joined.append(loop)
        return joined[::-1]


def _last(axes: list[int], chosen: int) -> list[int]:
    return sorted(axes, key=lambda axis: axis == chosen)


def _ending_in_three(loops: list[Loop]) -> list[Loop]:
    return [Loop(NO_AXIS, 1, (0,) * len(loops[0].strides))] * (3 - len(loops)) + loops
