"""From sizes and strides to a route and a box. All here is pure.

Blocks are chosen by a rough model of cost, which asks for long runs of memory in every large tensor at once.
"""

import math
from collections.abc import Iterator, Sequence
from dataclasses import replace

from anystride.contraction.axes import FIRST, RESULT, SECOND, Axis
from anystride.contraction.cpu.costs import Machine, box_bytes, cycles
from anystride.contraction.cpu.tiling import Roles, Route, Stored, Tiling, by_stride, exchanged
from anystride.core.axes import extent
from anystride.core.division import ceil_div, occupancy, pieces_to_fill
from anystride.core.layouts import Shape

PARTIAL_BYTES = 8_000_000  # for each thread
_THREAD_CYCLES, _SPLIT_CYCLES = 15_000, 200_000  # that repay waking a thread, and combining its partial sums
_MOST_BYTES = 2_000_000  # of a box
_TASK_CYCLES = 1e9  # Ctrl-C is answered only between tasks
_MOST_POINTS = 4096  # of a group of axes that has a table, and of one axis
_LONGEST_CHAIN = 256  # additions to one number within a box, since the kernel carries its sums only between boxes
_HOPELESS = 1.1  # times the best box's cycles, past which no smaller one is tried
_CLOSE = 1.15  # times the cycles of the best roles, within which the next best are tried too


def plan_tiling(axes: Sequence[Axis], tensors: Sequence[Stored], machine: Machine) -> Tiling:
    """`axes` are merged ones, at least one, with strides in bytes."""
    wholes = [Tiling(x, x.axes, tuple([axis.size for axis in axes])) for x in _candidates(tuple(axes), tuple(tensors))]
    ranked = sorted([(cycles(tiling, machine, spills=False), n) for n, tiling in enumerate(wholes)])
    least, whole = ranked[0][0], wholes[ranked[0][1]]
    machine = replace(machine, threads=max(1, min(machine.threads, int(least // _THREAD_CYCLES))))
    if machine.threads == 1 and _fits(whole, machine) and box_bytes(whole, machine) <= machine.cache_bytes // 2:
        return whole
    boxes = [_shrunk(wholes[n], machine) for count, n in ranked[:2] if count <= _CLOSE * least]
    tiling = min(boxes, key=lambda tiling: _duration(tiling, machine))
    return replace(tiling, threads=machine.threads, num_splits=_num_splits(tiling, machine, cycles(tiling, machine)))


def _candidates(axes: tuple[Axis, ...], tensors: tuple[Stored, ...]) -> Iterator[Roles]:
    everything = range(len(axes))
    if not tensors[SECOND].itemsize and not any(axis.summed for axis in axes):
        yield from (Roles(Route.COPY, axes, tensors, False, columns) for columns in _lane_groups(axes))
        return
    views = [(axes, tensors, False), (exchanged(axes), (tensors[SECOND], tensors[FIRST], tensors[RESULT]), True)]
    for columns in _lane_groups(axes):
        varies = [any(axes[n].strides[operand] for n in columns) for operand in (FIRST, SECOND)]
        yield Roles(Route.STREAMING, *views[varies == [False, True]], columns)
    if any(axis.summed for axis in axes) and all(any(axis.only_in(n) for axis in axes) for n in (FIRST, SECOND)):
        for view in views:
            own = [n for n in everything if view[0][n].only_in(SECOND)]
            for columns in dict.fromkeys(by_stride(view[0], tensor, own) for tensor in (RESULT, SECOND)):
                yield Roles(Route.PRODUCT, *view, columns)


def _lane_groups(axes: tuple[Axis, ...]) -> list[Shape]:
    """Axes that might lie across the lanes together: a tensor's innermost ones, or all that the same tensors hold."""
    kinds = [tuple(map(bool, axis.strides)) for axis in axes]
    groups = [(n,) for n in range(len(axes)) if not any(kinds[n])]
    for tensor in range(3):
        order = by_stride(axes, tensor, range(len(axes)), varying=True)
        for kind in dict.fromkeys(kinds[n] for n in order):
            groups.append(tuple([n for n in order if kinds[n] == kind]))
        for same in (lambda n: axes[n].summed, kinds.__getitem__) if order else ():
            groups.append(order[: next((i for i, n in enumerate(order) if same(n) != same(order[0])), len(order))])
    return list(dict.fromkeys(groups))


def _shrunk(tiling: Tiling, machine: Machine) -> Tiling:
    """Halve whichever block loses least for the memory that it frees, and give the best box on the way down."""
    best, least = tiling, math.inf
    count, size = cycles(tiling, machine, spills=False), _size(tiling, machine)
    while True:
        if _fits(tiling, machine):
            duration = _duration(tiling, machine)
            if duration > _HOPELESS * least:
                return best
            if duration < least:
                best, least = tiling, duration
        choices = []
        for axis, block in enumerate(tiling.blocks):
            smaller = tiling.halved(axis, machine.lanes) if block > 1 else tiling
            if (new_size := _size(smaller, machine)) < size:
                new_count = cycles(smaller, machine, spills=False)
                choices.append(((new_count - count) / math.log(size / new_size), axis, smaller, new_count, new_size))
        if not choices:
            return best
        _, _, tiling, count, size = min(choices)


def _size(tiling: Tiling, machine: Machine) -> float:
    """A box's bytes, times the factors by which it exceeds its other limits."""
    return math.prod([max(x, 1) for x in _excesses(tiling, machine)]) * box_bytes(tiling, machine)


def _excesses(tiling: Tiling, machine: Machine) -> list[float]:
    roles = tiling.roles
    tabled = *map(tiling.points, (roles.outer, roles.rows, roles.depth)), *[tiling.blocks[n] for n in roles.columns]
    return [*[x / _MOST_POINTS for x in tabled], tiling.additions(machine.lanes) / _LONGEST_CHAIN]


def _fits(tiling: Tiling, machine: Machine) -> bool:
    return box_bytes(tiling, machine) <= _MOST_BYTES and max(_excesses(tiling, machine)) <= 1


def _num_splits(tiling: Tiling, machine: Machine, count: float) -> int:
    result_bytes = (
        tiling.roles.elements[RESULT] * machine.itemsize * 2 ** any(x.is_complex for x in tiling.roles.tensors)
    )
    affordable = min(PARTIAL_BYTES * machine.threads // result_bytes, count // (_SPLIT_CYCLES + result_bytes))
    for_interrupts = math.ceil(count / tiling.tiles / _TASK_CYCLES)
    num_splits = max(
        1, min(pieces_to_fill(tiling.tiles, machine.threads, for_interrupts), tiling.steps, int(affordable))
    )
    return ceil_div(tiling.steps, ceil_div(tiling.steps, num_splits))  # none is left empty


def _duration(tiling: Tiling, machine: Machine) -> float:
    count = cycles(tiling, machine)
    if tiling.tiles >= 8 * machine.threads:
        return count
    tasks = tiling.tiles * _num_splits(tiling, machine, count)
    return count / (1 if tasks >= 8 * machine.threads else occupancy(tasks, machine.threads))
