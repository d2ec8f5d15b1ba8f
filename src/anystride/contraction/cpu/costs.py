"""A rough count of the cycles that a tiling takes on one thread. It is good only for comparing tilings.

The constants were fitted by least squares to the times of some thousands of random contractions and boxes, on Zen 3.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from itertools import takewhile

from anystride.contraction.axes import FIRST, RESULT
from anystride.contraction.cpu.tiling import Route, Tiling
from anystride.core.division import ceil_div
from anystride.jit.boxes import SQUARE_BYTES, STRANDS
from anystride.jit.gemm import DEPTH
from anystride.jit.microkernel import TILE_ROWS
from anystride.jit.parameters import STREAMED_BYTES
from anystride.jit.views import CACHE_LINE

_BOX, _LAYOUT, _ENTRY = 100, 150, 3  # for each box; and where its extents change, with each entry of a table
_MULTIPLY_ADD, _LATENCY, _REGISTER_TILE = 0.6, 5.5, 22  # for a vector; the least for a round; to begin and store one
_STRIDED, _CROWDED, _FAR_PANEL = 0.26, 2, 0.13  # more in a round, where the left or the right factor is not at hand
_TERM, _ROW = 1.6, 6  # streaming a vector, and beginning a row
_SQUARE_ROW, _STRAND, _VECTOR, _ELEMENT, _SHORT_RUN, _LONG_RUN = 3.4, 1.8, 1.7, 2.2, 3.7, 8  # moving, or beginning one
_LINE = 1.5, 4.7, 11  # fetching one from the second-level cache, from the last, and from memory
_WRITTEN, _STREAMED, _FORESEEN = 1.6, 1.1, 0.85  # times as long for such lines
_REFETCHED, _FIRST_SPILL, _SECOND_SPILL = 2.2, 0.27, 0.25  # more for a line that has fallen out of a cache
_HIDDEN = 0.27  # of the shorter of fetching and working, behind the longer
_ROOM = 0.3  # of the second-level cache, which also holds the next box
_FIRST_CACHE_BYTES, _LAST_CACHE_BYTES, _PAGE_BYTES = 32 << 10, 8 << 20, 4096
_FORESEEN_RUNS, _FORESEEN_BYTES = 8, 4096  # that the processor's own prefetcher follows, and of each


@dataclass(frozen=True)
class Machine:
    lanes: int
    itemsize: int
    """Of the real dtype computed in."""
    threads: int
    cache_bytes: int = 512 << 10
    """Of the second-level cache."""


def cycles(tiling: Tiling, machine: Machine, spills: bool = True) -> float:
    """Without `spills`, as if the caches held any box."""
    roles, boxes = tiling.roles, tiling.tiles * tiling.steps
    cut = [n for n in roles.fastest_first if tiling.programs[n] > 1]
    entries = tiling.points(roles.rows) + 2 * tiling.points(roles.depth) + 3 * tiling.points(roles.outer)
    layouts = 2 * boxes / tiling.programs[cut[0]] if cut else 1
    working = boxes * (_BOX + computing(tiling, machine)) + layouts * (_LAYOUT + _ENTRY * entries)
    fetching, touched, held, room = 0.0, 0.0, 0.0, _ROOM * machine.cache_bytes if spills else math.inf
    for tensor in filter(lambda n: roles.tensors[n].itemsize, range(3)):
        own, level = roles.stored[tensor], distance(tiling, tensor, machine)
        filled = tiling.average(own) / tiling.points(own)
        kept = math.prod([tiling.programs[n] for n in takewhile(set(cut).difference(own).__contains__, cut)])
        visits, move, (count, span) = boxes / kept * filled, moving(tiling, tensor, machine), runs(tiling, tensor)
        lines, line = count * (span / CACHE_LINE + 0.75), _LINE[level]
        if tensor == RESULT:
            line *= _STREAMED if streams(tiling, machine) else _WRITTEN
        fetching += visits * lines * line * (_FORESEEN if is_foreseen(tiling, tensor, machine) else 1)
        lost = _spilled(lines * CACHE_LINE * _crowding(tiling, tensor, own, span), room) if level else 0
        working += visits * (move + lines * lost * _REFETCHED)
        touched += lines * (visits * (3 if move else 1) + (boxes * filled if tensor == RESULT else 0))
        held += lines * CACHE_LINE * (2 if move else 1)
    far = _spilled(held, room)
    working += touched * (_FIRST_SPILL * _spilled(held, _FIRST_CACHE_BYTES) * spills + _SECOND_SPILL * far)
    return working + fetching - _HIDDEN * (1 - 0.7 * far) * min(working, fetching)


def _spilled(size: float, room: float) -> float:
    """The share that does not fit."""
    return max(0, 1 - room / size)


def _crowding(tiling: Tiling, tensor: int, axes: Sequence[int], span: int) -> float:
    """How many times its size a box takes up in a cache, where its runs of `span` bytes fall into the same sets.

    Only a result is likely to lie in huge pages.
    """
    alignments = tiling.roles.tensors[tensor].alignments
    apart = [
        alignments[n] for n in axes if alignments and tiling.blocks[n] > 1 and tiling.axes[n].strides[tensor] > span
    ]
    return max(1, min(min(apart, default=1), math.inf if tensor == RESULT else _PAGE_BYTES) / max(span, CACHE_LINE))


def box_bytes(tiling: Tiling, machine: Machine) -> int:
    """About those of its three tiles."""
    total = 0
    for x, (row, others) in zip(tiling.roles.tensors, tiling.roles.tiles, strict=True):
        total += (tiling.points(row) + (machine.lanes if row else 0)) * tiling.points(others) * (1 + x.is_complex)
    return total * machine.itemsize


def computing(tiling: Tiling, machine: Machine) -> float:
    """Of an average box."""
    roles = tiling.roles
    if roles.route is Route.COPY:
        return 0
    rows, columns, depth = tiling.points(roles.rows), tiling.points(roles.columns), tiling.average(roles.depth)
    vectors = ceil_div(columns, machine.lanes)
    if roles.route is Route.PRODUCT:
        each = _product(tiling, machine, rows, vectors, depth)
    elif roles.axes[roles.columns[0]].summed:
        each = depth * (vectors * _TERM + _ROW) + _ROW
    else:
        each = depth * (vectors + vectors % 4) * _TERM + _ROW
    filled = tiling.average((*roles.rows, *roles.columns)) / (rows * columns)  # An edge saves most of what it lacks.
    terms = math.prod([1 + x.is_complex for x in roles.tensors[:RESULT]])
    return each * terms * tiling.average(roles.outer) * (0.8 * filled + 0.2)


def _product(tiling: Tiling, machine: Machine, rows: int, vectors: int, depth: float) -> float:
    bands, across = ceil_div(rows, TILE_ROWS), ceil_div(vectors, 2)
    rounds = max((rows + rows % 2) * vectors * _MULTIPLY_ADD, _LATENCY * bands * ceil_div(vectors, 4))
    if vectors % 2 and vectors > 3:  # The last is a tile of its own.
        rounds += bands * _MULTIPLY_ADD
    if tiling.in_place(FIRST, machine.lanes) and tiling.dense_depth < 2 * machine.lanes:
        innermost = tiling.dense(FIRST)[:1]
        rounds += _STRIDED * across * (bands if innermost and innermost[0] not in tiling.roles.outer else bands + rows)
        walked = min(depth, DEPTH) * CACHE_LINE * _crowding(tiling, FIRST, tiling.roles.depth, CACHE_LINE)
        rounds += _CROWDED * across * bands * _spilled(walked, _FIRST_CACHE_BYTES)
    if min(depth, DEPTH) * vectors * machine.lanes * machine.itemsize > 0.75 * _FIRST_CACHE_BYTES:
        rounds += _FAR_PANEL * bands * vectors
    return depth * rounds + (bands * across + 1) * _REGISTER_TILE


def moving(tiling: Tiling, tensor: int, machine: Machine) -> float:
    """Of loading or storing one tile, by the route that `find_route` will take."""
    if tiling.in_place(tensor, machine.lanes):
        return 0
    (row, others), lanes, parts = tiling.roles.tiles[tensor], machine.lanes, 1 + tiling.roles.tensors[tensor].is_complex
    dense, packed = ([n for n in axes if tiling.blocks[n] > 1] for axes in (tiling.dense(tensor), row or others))
    elements = tiling.points((*row, *others)) * parts
    if parts == 1 and (run := _common(tiling, dense, packed)) > 1:
        width = min(lanes, 1 << run.bit_length() - 1)
        return elements * (_VECTOR * ceil_div(run, width) + (_LONG_RUN if run > 2 * width else _SHORT_RUN)) / run
    has_strands = parts in STRANDS or (dense and tiling.blocks[dense[0]] in STRANDS)
    if has_strands and (run := _common(tiling, dense[parts == 1 :], packed)) >= lanes:
        return elements * (_STRAND * ceil_div(run, lanes) + _SHORT_RUN) / run

    chains, sides, taken = [dense, packed], [parts, 1], set()
    while dense or packed:
        side = 0 if dense and (not packed or sides[0] <= sides[1]) else 1
        if (axis := chains[side].pop(0)) in taken:
            chains[side].clear()
        else:
            taken.add(axis)
            sides[side] *= tiling.blocks[axis]
    if min(sides) * machine.itemsize < SQUARE_BYTES:
        return elements * _ELEMENT
    width = min(lanes, 1 << min(sides).bit_length() - 1)
    return elements * _SQUARE_ROW * width * math.prod([ceil_div(side, width) / side for side in sides])


def _common(tiling: Tiling, first: Sequence[int], second: Sequence[int]) -> int:
    """The points along the axes with which both begin."""
    return tiling.points([a for a, _ in takewhile(lambda pair: pair[0] == pair[1], zip(first, second, strict=False))])


def runs(tiling: Tiling, tensor: int) -> tuple[int, int]:
    """How many runs of memory a tensor's part of a box is, and the bytes of each."""
    count, span = 1, tiling.roles.tensors[tensor].itemsize
    for n in tiling.roles.stored[tensor]:
        stride = tiling.axes[n].strides[tensor]
        if count == 1 and (stride <= span or stride <= CACHE_LINE):
            span += stride * (tiling.blocks[n] - 1)
        else:
            count *= tiling.blocks[n]
    return count, span


def is_foreseen(tiling: Tiling, tensor: int, machine: Machine) -> bool:
    """Whether a tensor is best left to the processor's prefetcher: it is streamed in place, in a few long runs."""
    if tiling.roles.route is not Route.STREAMING or not tiling.in_place(tensor, machine.lanes):
        return False
    count, span = runs(tiling, tensor)
    return count <= _FORESEEN_RUNS and span >= _FORESEEN_BYTES


def streams(tiling: Tiling, machine: Machine) -> bool:
    """Whether the result is large, and stored in runs of whole cache lines."""
    roles, x = tiling.roles, tiling.roles.tensors[RESULT]
    if roles.elements[RESULT] * x.itemsize < STREAMED_BYTES or x.is_complex or tiling.in_place(RESULT, machine.lanes):
        return False
    return _common(tiling, tiling.dense(RESULT), roles.tiles[RESULT][0]) * x.itemsize % CACHE_LINE == 0


def distance(tiling: Tiling, tensor: int, machine: Machine) -> int:
    """Where a tensor is likely to be: 0 for the second-level cache, 1 for the last, and 2 for memory."""
    size = tiling.roles.elements[tensor] * tiling.roles.tensors[tensor].itemsize
    return (size > machine.cache_bytes // 2) + (size > _LAST_CACHE_BYTES)
