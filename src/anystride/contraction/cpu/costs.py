"""A rough count of the cycles that a tiling takes on one thread. It is good only for comparing tilings."""

import math
from dataclasses import dataclass

from anystride.contraction.axes import RESULT
from anystride.contraction.cpu.tiling import Route, Tiling
from anystride.core.division import ceil_div
from anystride.jit.boxes import SQUARE_BYTES
from anystride.jit.microkernel import TILE_ROWS
from anystride.jit.views import CACHE_LINE

_BOX = 500  # to find a box, and call its routines
_REGISTER_TILE = 30  # to begin one, and store it
_NEAR_BYTES = 8 << 20  # of a tensor that the last cache holds
_LINE = 2, 6, 11  # to fetch one from the second-level cache, from the last, and from memory
_RUN = 0, 10, 50  # to begin a run of lines there
_HIDDEN = 0.6  # of the shorter of fetching and working, behind the longer


@dataclass(frozen=True)
class Machine:
    lanes: int
    itemsize: int
    """Of the real dtype computed in."""
    threads: int
    cache_bytes: int = 512 << 10
    """Of the second-level cache."""


def cycles(tiling: Tiling, machine: Machine) -> float:
    boxes = tiling.tiles * tiling.steps
    filled = math.prod([axis.size for axis in tiling.axes]) / math.prod(tiling.blocks)  # Edges cost less.
    working, fetching = boxes * _BOX + filled * computing(tiling, machine), 0.0
    for tensor in range(3):
        if tiling.roles.tensors[tensor].itemsize:
            visits = _visits(tiling, tensor) * filled / boxes
            working += visits * moving(tiling, tensor, machine)
            fetching += visits * _fetching(tiling, tensor, machine)
    return working + fetching - _HIDDEN * min(working, fetching)


def _visits(tiling: Tiling, tensor: int) -> int:
    """How often a tensor's part of the box changes."""
    if tensor == RESULT:
        return tiling.tiles
    axes, order, boxes = tiling.axes, tiling.roles.order, tiling.tiles * tiling.steps
    for n in sorted(order, key=lambda n: not axes[n].summed):
        if axes[n].strides[tensor] and tiling.programs[n] > 1:
            break
        boxes //= tiling.programs[n]
    return boxes


def computing(tiling: Tiling, machine: Machine) -> float:
    """Of one box."""
    roles = tiling.roles
    if roles.route is Route.COPY:
        return 0
    outer, rows, depth, columns = map(tiling.points, (roles.outer, roles.rows, roles.depth, roles.columns))
    vectors, terms = ceil_div(columns, machine.lanes), math.prod([1 + x.is_complex for x in roles.tensors[:RESULT]])
    if roles.route is Route.PRODUCT:
        bands = ceil_div(rows, TILE_ROWS)
        # A round of a register tile takes at least a multiply-add's latency.
        rounds = max((rows + rows % 2) * (vectors + vectors % 2 / 3) / 2, 4 * bands * ceil_div(vectors, 4))
        return terms * outer * (depth * rounds + bands * (ceil_div(vectors, 2) * _REGISTER_TILE + 10) + 20)
    if roles.axes[roles.columns[0]].summed:
        return terms * outer * (depth * (vectors + 6) + 15)
    return terms * outer * ((depth + 1.5) * vectors + 3 * depth * (vectors % 4) + 15)


def moving(tiling: Tiling, tensor: int, machine: Machine) -> float:
    """Of loading or storing one tile, by the route that `find_route` will take."""
    if tiling.in_place(tensor, machine.lanes):
        return 0
    (row, others), blocks, parts = (
        tiling.roles.tiles[tensor],
        tiling.blocks,
        1 + tiling.roles.tensors[tensor].is_complex,
    )
    dense, packed = ([n for n in axes if blocks[n] > 1] for axes in (tiling.dense(tensor), row or others))
    elements, run, sides = tiling.points((*row, *others)) * parts, 1, [parts, 1]
    while parts == 1 and dense and packed and dense[0] == packed[0]:
        run *= blocks[dense.pop(0)]
        del packed[0]
    chains, taken = [dense, packed], set()
    while run == 1 and (dense or packed):
        side = 0 if dense and (not packed or sides[0] <= sides[1]) else 1
        if (axis := chains[side].pop(0)) in taken:
            chains[side].clear()
        else:
            taken.add(axis)
            sides[side] *= blocks[axis]
    width = min(machine.lanes, 1 << (max(run, min(sides)).bit_length() - 1))
    if min(sides) * machine.itemsize >= SQUARE_BYTES:
        along, across = (ceil_div(side, width) for side in sides)
        return elements * across * (along * (2.5 * width + 4) + width + 4) / math.prod(sides)
    return elements * (1.5 if run == 1 else (1.5 * ceil_div(run, width) + (6 if run > 2 * width else 0.5)) / run)


def runs(tiling: Tiling, tensor: int) -> tuple[int, int]:
    """How many runs of memory a tensor's part of a box is, and the bytes of each."""
    count, span = 1, tiling.roles.tensors[tensor].itemsize
    for n in tiling.roles.stored[tensor]:
        stride = tiling.axes[n].strides[tensor]
        if count == 1 and stride <= max(span, CACHE_LINE):
            span += stride * (tiling.blocks[n] - 1)
        else:
            count *= tiling.blocks[n]
    return count, span


def distance(tiling: Tiling, tensor: int, machine: Machine) -> int:
    """Where a tensor is likely to be: 0 for the second-level cache, 1 for the last, and 2 for memory."""
    size = tiling.roles.elements[tensor] * tiling.roles.tensors[tensor].itemsize
    return (size > machine.cache_bytes // 2) + (size > _NEAR_BYTES)


def _fetching(tiling: Tiling, tensor: int, machine: Machine) -> float:
    (count, span), level = runs(tiling, tensor), distance(tiling, tensor, machine)
    return count * ((span / CACHE_LINE + 0.75) * _LINE[level] * (1.5 if tensor == RESULT else 1) + _RUN[level])
