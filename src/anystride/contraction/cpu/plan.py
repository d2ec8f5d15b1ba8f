"""From sizes and strides to a route and a box. All here is pure.

Blocks are grown by a rough model of cost, which asks for long runs of memory in every large tensor at once.
"""

import math
from collections.abc import Iterator, Sequence
from dataclasses import replace

from anystride.contraction.axes import FIRST, RESULT, SECOND, Axis
from anystride.contraction.cpu.costs import Machine, cycles
from anystride.contraction.cpu.tiling import Roles, Route, Stored, Tiling, by_stride, exchanged
from anystride.core.axes import extent
from anystride.core.division import ceil_div, occupancy, pieces_to_fill
from anystride.core.layouts import Shape

PARTIAL_BYTES = 8_000_000  # for each thread
_THREAD_CYCLES, _SPLIT_CYCLES = 15_000, 200_000  # that repay waking a thread, and combining its partial sums
_SHALLOW, _DEEP = 0.4, 2.0  # of the second-level cache, for a box's tiles
_TASK_CYCLES = 1e9  # Ctrl-C is answered only between tasks
_MOST_POINTS = 4096  # of a group of axes that has a table, and of one axis
_LONGEST_CHAIN = 256  # additions to one number within a box, since the kernel carries its sums only between boxes
_SEED_VECTORS = 2
_CLOSE = 1.15  # times the cycles of the best roles, within which the next best are tried too


def plan_tiling(axes: Sequence[Axis], tensors: Sequence[Stored], machine: Machine) -> Tiling:
    """`axes` are merged ones, at least one, with strides in bytes."""
    wholes = [Tiling(x, x.axes, tuple([axis.size for axis in axes])) for x in _candidates(tuple(axes), tuple(tensors))]
    ranked = sorted([(cycles(tiling, machine), n) for n, tiling in enumerate(wholes)])
    least, whole = ranked[0][0], wholes[ranked[0][1]]
    machine = replace(machine, threads=max(1, min(machine.threads, int(least // _THREAD_CYCLES))))
    if machine.threads == 1 and _fits(whole, machine):
        return whole
    grown = [_grown(wholes[n].roles, machine) for count, n in ranked[:2] if count <= _CLOSE * least]
    tiling = min(grown, key=lambda tiling: _duration(tiling, machine))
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


def _grown(roles: Roles, machine: Machine) -> Tiling:
    """From a few vectors along the lanes and in each tensor, double whichever block gains most for its memory."""
    tiling = Tiling(roles, roles.axes, (1,) * len(roles.axes))
    for group in (roles.columns, *roles.stored):
        for n in group:
            while tiling.points(group[: group.index(n) + 1]) < _SEED_VECTORS * machine.lanes and (
                larger := _doubled(tiling, n, machine)
            ):
                tiling = larger
    while True:
        duration, size, gains = _duration(tiling, machine), _box_bytes(tiling, machine), []
        for larger in filter(None, [_doubled(tiling, n, machine) for n in range(len(roles.axes))]):
            gains.append(((duration - _duration(larger, machine)) / (_box_bytes(larger, machine) - size + 1), larger))
        gain, larger = max(gains, key=lambda entry: entry[0], default=(0, tiling))
        if gain <= 0:
            return tiling.fitted(roles.axes, machine.lanes)
        tiling = larger


def _doubled(tiling: Tiling, axis: int, machine: Machine) -> Tiling | None:
    size, block = tiling.axes[axis].size, tiling.blocks[axis]
    blocks = *tiling.blocks[:axis], min(2 * block, size), *tiling.blocks[axis + 1 :]
    return larger if block < size and _fits(larger := Tiling(tiling.roles, tiling.axes, blocks), machine) else None


def _fits(tiling: Tiling, machine: Machine) -> bool:
    """Larger boxes give longer runs of memory and fewer repeats, until they fall out of the caches."""
    roles = tiling.roles
    deep = (
        roles.route is Route.PRODUCT
        and min(extent(roles.axes[n] for n in x) for x in (roles.rows, roles.columns, roles.depth)) >= 64
    )
    return (
        _box_bytes(tiling, machine) <= (_DEEP if deep else _SHALLOW) * machine.cache_bytes
        and max(*map(tiling.points, (roles.outer, roles.rows, roles.depth)), *tiling.blocks) <= _MOST_POINTS
        and tiling.additions(machine.lanes) <= _LONGEST_CHAIN
    )


def _box_bytes(tiling: Tiling, machine: Machine) -> int:
    total = 0
    for x, (row, others) in zip(tiling.roles.tensors, tiling.roles.tiles, strict=True):
        padded = (
            ceil_div(tiling.points(row), 2 * machine.lanes) * 2 * machine.lanes
            if row == tiling.roles.columns
            else tiling.points(row)
        )
        total += padded * tiling.points(others) * (1 + x.is_complex)
    return total * machine.itemsize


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
