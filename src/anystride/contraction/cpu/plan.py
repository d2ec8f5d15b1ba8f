"""From sizes and strides to a route and a box. All here is pure.

Blocks are chosen by a rough model of cost, which asks for long runs of memory in every large tensor at once.
"""

import functools
import math
from collections.abc import Iterator, Sequence
from dataclasses import replace

from anystride.contraction.axes import FIRST, RESULT, SECOND, Axis
from anystride.contraction.cpu.costs import Machine, box_bytes, cycles
from anystride.contraction.cpu.tiling import Roles, Route, Stored, Tiling, by_stride, exchanged
from anystride.core.division import ceil_div, occupancy, pieces_to_fill
from anystride.core.layouts import Shape

PARTIAL_BYTES = 8_000_000  # for each thread
_THREAD_CYCLES, _SPLIT_CYCLES = 15_000, 200_000  # that repay waking a thread, and combining its partial sums
_MOST_BYTES = 2_000_000  # of a box
_TASK_CYCLES = 1e9  # Ctrl-C is answered only between tasks
_MOST_POINTS = 4096  # of a group of axes that has a table, and of one axis
_LONGEST_CHAIN = 256  # additions to one number within a box, since the kernel carries its sums only between boxes
_WORTHWHILE = 0.997  # of a box's cycles, under which another is better
_EXCHANGES = 2  # blocks that may shrink so that another can grow
_CLOSE = 1.15  # times the cycles of the best roles, within which the next best are tried too


def plan_tiling(axes: Sequence[Axis], tensors: Sequence[Stored], machine: Machine) -> Tiling:
    """`axes` are merged ones, at least one, with strides in bytes."""
    wholes = [Tiling(x, x.axes, tuple([axis.size for axis in axes])) for x in _candidates(tuple(axes), tuple(tensors))]
    ranked = sorted([(cycles(tiling, machine, spills=False), n) for n, tiling in enumerate(wholes)])
    least, whole = ranked[0][0], wholes[ranked[0][1]]
    machine = replace(machine, threads=max(1, min(machine.threads, int(least // _THREAD_CYCLES))))
    if machine.threads == 1 and _fits(whole, machine) and box_bytes(whole, machine) <= machine.cache_bytes // 2:
        return whole
    boxes = [_best_box(wholes[n].roles, machine) for count, n in ranked[:2] if count <= _CLOSE * least]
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
    groups: list[Shape] = [(n,) for n in range(len(axes)) if not any(kinds[n])]
    for tensor in range(3):
        order = by_stride(axes, tensor, range(len(axes)), varying=True)
        for kind in dict.fromkeys(kinds[n] for n in order):
            groups.append(tuple([n for n in order if kinds[n] == kind]))
        for same in (lambda n: axes[n].summed, kinds.__getitem__) if order else ():
            groups.append(order[: next((i for i, n in enumerate(order) if same(n) != same(order[0])), len(order))])
    return list(dict.fromkeys(groups))


def _best_box(roles: Roles, machine: Machine) -> Tiling:
    """From short runs along the lanes and in each tensor, take whichever step gains most for its memory."""
    tiling, lanes = Tiling(roles, roles.axes, (1,) * len(roles.axes)), machine.lanes
    for group, least in ((roles.columns, 2 * lanes), (roles.depth, 4 * lanes), *[(x, lanes) for x in roles.stored]):
        for n, axis in enumerate(group):
            while tiling.points(group[: n + 1]) < least and tiling.programs[axis] > 1:
                if not _fits(larger := tiling.scaled(axis, 2, lanes), machine):
                    break
                tiling = larger

    @functools.cache
    def measured(blocks: Shape) -> tuple[float, int]:
        x = Tiling(roles, roles.axes, blocks)
        return _duration(x, machine) if _fits(x, machine) else math.inf, box_bytes(x, machine)

    def best_of(steps: list[Tiling]) -> Tiling | None:
        duration, size = measured(tiling.blocks)
        better = [(x, *measured(x.blocks)) for x in steps if measured(x.blocks)[0] < _WORTHWHILE * duration]
        return max(better, key=lambda x: (duration - x[1]) / max(x[2] - size, 1))[0] if better else None

    while True:
        growing = [axis for axis, count in enumerate(tiling.programs) if count > 1]
        if not (step := best_of([tiling.scaled(axis, 2, lanes) for axis in growing])):
            smaller = [tiling.scaled(axis, 0.5, lanes) for axis, block in enumerate(tiling.blocks) if block > 1]
            smaller = sorted(smaller, key=lambda x: measured(x.blocks))[:_EXCHANGES]
            if not (step := best_of([*smaller, *[x.scaled(axis, 2, lanes) for x in smaller for axis in growing]])):
                return tiling
        tiling = step


def _fits(tiling: Tiling, machine: Machine) -> bool:
    roles = tiling.roles
    return (
        max(*map(tiling.points, (roles.outer, roles.rows, roles.depth)), max(tiling.blocks) // 4) <= _MOST_POINTS
        and tiling.additions(machine.lanes) <= _LONGEST_CHAIN
        and box_bytes(tiling, machine) <= _MOST_BYTES
    )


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
