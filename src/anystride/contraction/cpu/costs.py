"""A rough count of the cycles that a tiling takes on one thread. It is good only for comparing tilings."""

import math
from dataclasses import dataclass
from itertools import takewhile

from anystride.contraction.axes import FIRST, RESULT
from anystride.contraction.cpu.tiling import Route, Tiling
from anystride.core.division import ceil_div
from anystride.jit.boxes import SQUARE_BYTES
from anystride.jit.microkernel import TILE_ROWS
from anystride.jit.parameters import STREAMED_BYTES
from anystride.jit.views import CACHE_LINE

_NEAR_BYTES = 8 << 20  # of a tensor that the last cache holds
_STREAMS, _LONG_RUN = 8, 4096  # that the processor's own prefetcher follows, and the bytes of each
P = dict(nt=0.388, evident=0.718, box=100, tile=19, band=2.86, matrix=16.7, odd=0.174, term=1.48, store=0.121, row=5.28, tail=1.66, srow=5.19, sq=2.87, sq0=0.101, strip=1.08, el=2, mv=1.77, run0=3.02, long=6.92, l0=1.46, l1=5.61, l2=10.6, r0=0.631, r1=1.38, r2=0.76, res=1.27, hidden=0.336, spill=0.783, room=0.478, strided=0.301, panel=0.168, fma=0.543, table=2.04, layout=353, spill1=0.349, room1=1.11, scattered=0.267, latency=4.53)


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
    working, fetching, lines, held = boxes * (P["box"] + computing(tiling, machine)), 0.0, 0.0, 0.0
    for tensor in range(3):
        if tiling.roles.tensors[tensor].itemsize:
            filled = tiling.average(tiling.roles.stored[tensor]) / tiling.points(tiling.roles.stored[tensor])
            visits, move = _visits(tiling, tensor) * filled, moving(tiling, tensor, machine)
            (count, span), level = runs(tiling, tensor), distance(tiling, tensor, machine)
            own = count * (span / CACHE_LINE + 0.75)
            working += visits * move
            fetching += visits * (own * P[f"l{level}"] * ((P["nt"] if streams(tiling, machine) else P["res"]) if tensor == RESULT else 1) * (1 if is_fetched(tiling, tensor, machine) or not level else P["evident"]) + count * P[f"r{level}"])
            lines += own * (visits * (1 + 2 * bool(move)) + (boxes * filled if tensor == RESULT else 0))
            held += own * CACHE_LINE * (1 + bool(move))
    roles = tiling.roles
    cut = [tiling.programs[n] for n in sorted(roles.order, key=lambda n: not roles.axes[n].summed) if tiling.programs[n] > 1]
    tables = tiling.points(roles.rows) + 2 * tiling.points(roles.depth) + 3 * tiling.points(roles.outer)
    working += (2 * boxes / cut[0] if cut else 1) * (P["table"] * tables + P["layout"])
    if spills:
        working += P["spill1"] * lines * max(0, 1 - P["room1"] * 32768 / held)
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
    outer, depth = map(tiling.average, (roles.outer, roles.depth))
    rows, columns = map(tiling.points, (roles.rows, roles.columns))
    outer *= (0.8 * tiling.average((*roles.rows, *roles.columns)) / (rows * columns) + 0.2)
    vectors, terms = ceil_div(columns, machine.lanes), math.prod([1 + x.is_complex for x in roles.tensors[:RESULT]])
    if roles.route is Route.PRODUCT:
        bands = ceil_div(rows, TILE_ROWS)
        # A round of a register tile takes at least a multiply-add's latency.
        rounds = max((rows + rows % 2) * (vectors + vectors % 2 * (vectors != 3) * P["odd"]) * P["fma"], P["latency"] * bands * ceil_div(vectors, 4))
        if tiling.in_place(FIRST, machine.lanes) and not tiling.dense_depth(machine.lanes):
            rounds += bands * ceil_div(vectors, 2) * P["strided"]
            if not (dense := tiling.dense(FIRST)) or dense[0] in roles.outer:
                rounds += rows * ceil_div(vectors, 2) * P["scattered"]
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


def is_fetched(tiling: Tiling, tensor: int, machine: Machine) -> bool:
    """Whether the kernel prefetches a tensor. A few long runs are left to the processor, if no product could hide them."""
    count, span = runs(tiling, tensor)
    evident = tiling.roles.route is not Route.PRODUCT and count <= _STREAMS and span >= _LONG_RUN
    return distance(tiling, tensor, machine) > 0 and not evident


def streams(tiling: Tiling, machine: Machine) -> bool:
    """Whether the result is large, and stored in runs of whole cache lines."""
    roles, dense = tiling.roles, tiling.dense(RESULT)
    x = roles.tensors[RESULT]
    if roles.elements[RESULT] * x.itemsize < STREAMED_BYTES or x.is_complex or tiling.in_place(RESULT, machine.lanes):
        return False
    run = [a for a, b in takewhile(lambda pair: pair[0] == pair[1], zip(dense, roles.tiles[RESULT][0], strict=False))]
    return bool(run) and tiling.points(run) * x.itemsize % CACHE_LINE == 0


def distance(tiling: Tiling, tensor: int, machine: Machine) -> int:
    """Where a tensor is likely to be: 0 for the second-level cache, 1 for the last, and 2 for memory."""
    size = tiling.roles.elements[tensor] * tiling.roles.tensors[tensor].itemsize
    return (size > machine.cache_bytes // 2) + (size > _NEAR_BYTES)
