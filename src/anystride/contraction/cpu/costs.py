"""A rough count of the cycles that a tiling takes on one thread. It is good only for comparing tilings."""

import math
from dataclasses import dataclass

from anystride.contraction.axes import FIRST, RESULT
from anystride.contraction.cpu.tiling import Route, Tiling
from anystride.core.division import ceil_div
from anystride.jit.boxes import SQUARE_BYTES
from anystride.jit.microkernel import TILE_ROWS
from anystride.jit.views import CACHE_LINE

_NEAR_BYTES = 8 << 20  # of a tensor that the last cache holds
P = dict(box=500, tile=30, band=10, matrix=20, odd=0.33, term=1.0, store=1.5, row=15, tail=3, srow=6, sq=2.5, sq0=4, strip=8,
  el=1.5, mv=1.5, run0=0.5, long=6, l0=2, l1=6, l2=11, r0=1, r1=10, r2=50, res=1.5, hidden=0.6, spill=5, room=0.7, strided=1, panel=0.1, fma=0.5, table=1, reuse=2)


@dataclass(frozen=True)
class Machine:
    lanes: int
    itemsize: int
    """Of the real dtype computed in."""
    threads: int
    cache_bytes: int = 512 << 10
    """Of the second-level cache."""


def cycles(tiling: Tiling, machine: Machine, spills: bool = True) -> float:
    """Without `spills`, as if the second-level cache held any box."""
    boxes = tiling.tiles * tiling.steps
    filled = math.prod([axis.size for axis in tiling.axes]) / math.prod(tiling.blocks)  # Edges cost less.
    working, fetching, lines, held = boxes * P["box"] + filled * computing(tiling, machine), 0.0, 0.0, 0.0
    for tensor in range(3):
        if tiling.roles.tensors[tensor].itemsize:
            visits, move = _visits(tiling, tensor) * filled / boxes, moving(tiling, tensor, machine)
            (count, span), level = runs(tiling, tensor), distance(tiling, tensor, machine)
            own = count * (span / CACHE_LINE + 0.75)
            working += visits * move
            fetching += visits * (own * P[f"l{level}"] * (P["res"] if tensor == RESULT else 1) + count * P[f"r{level}"])
            lines += own * (visits * (1 + 2 * bool(move)) + (filled if tensor == RESULT else 0))
            held += own * CACHE_LINE * (1 + bool(move))
    if spills:
        working += P["spill"] * lines * max(0, 1 - P["room"] * machine.cache_bytes / held)
    return working + fetching - P["hidden"] * min(working, fetching)


def box_bytes(tiling: Tiling, machine: Machine) -> int:
    """Of its three tiles, or at least that."""
    total = 0
    for x, (row, others) in zip(tiling.roles.tensors, tiling.roles.tiles, strict=True):
        total += (tiling.points(row) + (machine.lanes if row else 0)) * tiling.points(others) * (1 + x.is_complex)
    return total * machine.itemsize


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
        rounds = max((rows + rows % 2) * (vectors + vectors % 2 * P["odd"]) * P["fma"], 4 * bands * ceil_div(vectors, 4))
        if tiling.in_place(FIRST, machine.lanes) and not tiling.dense_depth(machine.lanes):
            rounds += bands * ceil_div(vectors, 2) * P["strided"]
        if min(depth, 256) * vectors * machine.lanes * machine.itemsize > 24000:
            rounds += bands * vectors * P["panel"]
        tiles = bands * (ceil_div(vectors, 2) * P["tile"] + P["band"])
        return terms * outer * (depth * rounds + tiles + P["matrix"])
    if roles.axes[roles.columns[0]].summed:
        return terms * outer * (depth * (vectors * P["term"] + P["srow"]) + P["row"])
    return terms * outer * ((depth * P["term"] + P["store"]) * vectors + P["tail"] * depth * (vectors % 4) + P["row"])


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
        return elements * across * (along * (P["sq"] * width + P["sq0"]) + P["strip"]) / math.prod(sides)
    return elements * (P["el"] if run == 1 else (P["mv"] * ceil_div(run, width) + (P["long"] if run > 2 * width else P["run0"])) / run)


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
