"""From sizes and strides to a route and a tile. All here is pure, and ragged products use it too.

Each axis joins one of four groups, and a kernel walks a group as if it were one axis. So nothing is ever permuted in
memory, and axes of size 2 still fill a tile.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

from anystride.contraction.axes import FIRST, RESULT, SECOND, Axis
from anystride.core.axes import extent
from anystride.core.division import ceil_div
from anystride.gpu.machine import Machine, Types
from anystride.gpu.tiling import SMALLEST, Tiling, side

_LEAST_USE = 1 / 12  # of the smallest product's tile, below which most of its work would be on padding
_VECTOR = 8  # elements of a half type that a thread moves at once
_LONG_SPLIT = 2048  # of the depth, which repays a large tile of partial results
_STREAMED = 2048  # elements of a tile outside the product


class Groups(NamedTuple):
    """Something for each group: its axes, their sizes, or a tensor's strides."""

    batch: Any
    rows: Any
    columns: Any
    depth: Any


class Crossing(NamedTuple):
    """A group in which two tensors are contiguous along different axes. A tile then has a piece of each axis."""

    group: str = ""
    near: int = 1
    """The length of the piece along which the tile runs."""
    far: int = 1
    """And of the other. The tensor that is contiguous there is moved in its own order, and turned in registers: the
    first factor in the depth, and otherwise the result."""


class Mode(NamedTuple):
    """The kernel's constants."""

    types: Types
    tile: Tiling
    route: str
    alpha: str = ""
    """"real", "complex", or "" for 1."""
    beta: str = ""
    """Likewise, with "" for 0."""
    kept: Crossing = Crossing()
    summed: Crossing = Crossing()


@dataclass(frozen=True)
class Schedule:
    route: str
    """"product" multiplies tiles on the matrix unit. The others multiply element by element: "sum" in tiles of rows
    and depth, and "map" in tiles of rows and columns, for one entry of the depth at a time."""
    groups: Groups
    """Of positions among the axes."""
    tiling: Tiling


def plan_contraction(axes: Sequence[Axis], types: Types, complex_: bool, machine: Machine, copies: int = 1) -> Schedule:
    """For so many `copies` of the same problem in one launch."""

    def size(group: Sequence[int]) -> int:
        return extent(axes[n] for n in group)

    def ordered(group: Sequence[int], *tensors: int) -> list[int]:
        """Innermost first, in the largest of these tensors."""
        tensor = max(tensors, key=lambda tensor: extent(x for x in axes if x.strides[tensor]))
        return sorted(group, key=lambda n: axes[n].strides[tensor] or math.inf)

    kept, depth = ([n for n, axis in enumerate(axes) if axis.summed == summed] for summed in (False, True))
    rows, columns = ([n for n in kept if axes[n].only_in(operand)] for operand in (FIRST, SECOND))
    depth = ordered(depth, FIRST, SECOND)
    if rows and columns and math.prod(min(size(x) / SMALLEST, 1) for x in (rows, columns, depth)) >= _LEAST_USE:
        batch = [n for n in kept if n not in rows + columns]
        groups = Groups(batch, ordered(rows, FIRST, RESULT), ordered(columns, SECOND, RESULT), depth)
        return Schedule(
            "product", groups, _product_tiling(Groups(*map(size, groups)), types, complex_, machine, copies)
        )

    most = _STREAMED // (1 + complex_) // (types.accumulator.primitive_bitwidth // 32)
    if size(depth) >= 32:
        if ordered(range(len(axes)), FIRST, SECOND)[0] in depth:
            along = side(size(depth), most // 4, 1)
            across = side(size(kept), most // along, 1)
        else:
            across = side(size(kept), 64, 1)
            along = side(size(depth), most // across, 1)
        return Schedule("sum", Groups([], ordered(kept, FIRST, SECOND), [], depth), Tiling(across, 1, along, stages=1))

    # The columns run along the result's memory, and the rows along an operand's.
    columns = []
    for n in ordered(kept, RESULT):
        columns += [n] * (size(columns) < 32)
    rows = ordered([n for n in kept if n not in columns], FIRST, SECOND)
    width = side(size(columns), most // side(size(rows), 32, 1), 1)
    return Schedule(
        "map", Groups([], rows, columns, depth), Tiling(side(size(rows), most // width, 1), width, 1, stages=1)
    )


def _product_tiling(sizes: Groups, types: Types, complex_: bool, machine: Machine, copies: int) -> Tiling:
    most = 128 if types.tensor_cores and not complex_ else 32 if complex_ and not types.tensor_cores else 64
    rows, columns = side(sizes.rows, most), side(sizes.columns, most)
    splits = max(1, sizes.depth // _LONG_SPLIT)
    if copies * splits * tiles_of(sizes, Tiling(rows, columns, 1)) < machine.processors:
        rows, columns = min(rows, 64), min(columns, 64)
    depth = side(sizes.depth, 128 // types.factor_bytes if types.tensor_cores else SMALLEST)
    tiling = Tiling(rows, columns, depth, 8 if rows * columns > 64 * 128 else 4, 3)
    each = types.factor_bytes * (1 + complex_)
    return tiling.within(machine.shared_bytes, lambda x: (x.rows + x.columns) * x.depth * x.stages * each)


def crossed(name: str, group: Sequence[Axis], length: int) -> tuple[Crossing, Sequence[Axis]]:
    """A product's group, with its two axes first if it has a crossing that fits a tile's side of this length."""
    held, turned = {"rows": (FIRST, RESULT), "columns": (SECOND, RESULT), "depth": (SECOND, FIRST)}[name]
    near, far = (next((x for x in group if x.strides[tensor] == 1), None) for tensor in (held, turned))
    if near is None or far is None or near is far or length < _VECTOR**2 or near.size % _VECTOR or far.size % _VECTOR:
        return Crossing(), group
    crossing = Crossing(name, _VECTOR, _VECTOR * (1 + (length > _VECTOR**2 and far.size % (2 * _VECTOR) == 0)))
    return crossing, [near, far, *[x for x in group if x is not near and x is not far]]


def tiles_of(sizes: Groups, tiling: Tiling) -> Any:
    """From each group's extent, which may be an array."""
    return sizes.batch * ceil_div(sizes.rows, tiling.rows) * ceil_div(sizes.columns, tiling.columns)
