"""Binds a plan to its kernel, keeps it by layout, and runs it."""

import functools
import math
from collections.abc import Sequence
from typing import Any

import numpy
import torch
from torch import Tensor

from anystride.core.division import ceil_div, piece_size, pieces_to_fill
from anystride.core.layouts import Shape, layouts_from, moving_strides, signature
from anystride.core.operands import check_storage, reaches_of
from anystride.jit.launch import Argument, Counter, Grid, Launch, Placement, slice_work
from anystride.jit.scratch import Scratch
from anystride.jit.target import Target, selected
from anystride.lazy.cpu.kernel import kernel_for
from anystride.lazy.parts import reduce_in_parts
from anystride.lazy.plan import MOST_LANES, Varies, plan_reduction
from anystride.lazy.problem import Partial, Settings
from anystride.lazy.ranges import Blocks

_THREAD_WORK = 40_000  # vector instructions that repay waking a thread
_FEW, _LONG = 16, 256  # results for each thread, and terms for each result, between which a reduced axis is divided
_PARTIAL_ELEMENTS = 1 << 18  # for each thread


def reduce(leaves: Sequence[Tensor], results: Partial, blocks: Blocks | None, settings: Settings) -> None:
    """Fill the results of a space that isn't empty. With blocks, they hold an empty reduction's already."""
    tensors = (*leaves, *results)
    if blocks is not None:
        if len(blocks.kept):
            _Stage(signature(tensors), settings, torch.get_num_threads(), selected(), blocks).run(tensors)
    elif division := _division(settings, results[0].numel()):
        reduce_in_parts(_whole, leaves, results, settings, *division)
    else:
        _whole(tensors, settings)


def _division(settings: Settings, elements: int) -> tuple[int, int] | None:
    """If the results are too few for the lanes or the threads: a reduced axis, and into how many parts to cut it."""
    threads, sizes = torch.get_num_threads(), settings.sizes
    kept = [size for n, size in enumerate(sizes) if n not in settings.reduced]
    terms = math.prod(sizes) // math.prod(kept)
    if terms < _LONG or (max(kept, default=1) >= _FEW and math.prod(kept) >= _FEW * threads):
        return None
    axis = max(settings.reduced, key=sizes.__getitem__)
    parts = min(
        sizes[axis],
        MOST_LANES * threads,
        max(terms // (_LONG * settings.keep), _FEW),
        _PARTIAL_ELEMENTS * threads // elements,
    )
    return (axis, parts) if parts > max(kept, default=1) else None


def _whole(tensors: Sequence[Tensor], settings: Settings) -> None:
    _dense_stage(signature(tensors), settings, torch.get_num_threads(), selected()).run(tensors)


@functools.lru_cache(maxsize=256)
def _dense_stage(described: Any, settings: Settings, threads: int, target: Target) -> "_Stage":
    return _Stage(described, settings, threads, target, None)


class _Stage:
    """One launch. Its tasks are the outer kept axes, the blocks of rows, and the blocks of the lanes' axis."""

    def __init__(self, described: Any, settings: Settings, threads: int, target: Target, blocks: Blocks | None) -> None:
        names = [*(f"variable {n}" for n in range(len(described) - 2)), "result", "other"]
        named = layouts_from(names, described)
        layouts, sizes, lanes = list(named.values()), settings.sizes, target.lanes(settings.wide)
        self._reaches, last = reaches_of(names, named), len(sizes) - 1
        fixed = None if blocks is None else (last - 1, last) if last in settings.reduced else (last, last - 1)
        strides = [moving_strides(x)[:-1] for x in layouts[:-2]]
        plan = plan_reduction(
            settings.formula, settings.kind, settings.keep, sizes, settings.reduced, strides, lanes, fixed
        )
        across, inner, rows = (1 if axis is None else sizes[axis] for axis in (plan.lanes, plan.inner, plan.rows))
        typical = across if blocks is None else numpy.diff(blocks.kept[:, :2]).mean()
        kernel, tiles = kernel_for(plan.schedule, settings.wide, lanes, 4 if typical > 2 * lanes else 1, rows > 1)

        others = [n for n in range(len(sizes)) if n not in (plan.lanes, plan.inner, plan.rows)]
        kept, summed = ([n for n in others if (n in settings.reduced) == side] for side in (False, True))
        threads = max(1, min(threads, int(plan.work // _THREAD_WORK)))
        outer = (*(sizes[n] for n in kept), ceil_div(rows, tiles.rows))
        for_interrupts = math.ceil(plan.work * lanes / math.prod(outer) / slice_work(settings.wide, target))
        pieces = pieces_to_fill(
            math.prod(outer), threads, max(ceil_div(across, tiles.block), min(for_interrupts, across))
        )
        per_cell = piece_size(across, pieces, tiles.panel)
        self._tables = [] if blocks is None else [torch.from_numpy(x) for x in (blocks.cut(per_cell), blocks.ranges)]
        tasks = (*outer, ceil_div(across, per_cell) if blocks is None else len(self._tables[0]))

        def counter(by_rows: int, by_lanes: int, moving: Shape | None = None) -> Counter:
            return Counter(0, (*(moving[n] if moving else 0 for n in kept), by_rows, by_lanes))

        def place(position: int, *axes: int | None, **options: bool) -> Placement:
            x, moving = layouts[position], moving_strides(layouts[position])
            row, column = (0 if axis is None else moving[axis] for axis in axes)
            return Placement(
                position, x.dtype, x.extent, counter(0, 0, moving), (moving[-1], row, column), x.negated, **options
            )

        block_axes = {
            Varies.NOWHERE: (None, None),
            Varies.LANES: (None, plan.lanes),
            Varies.INNER: (None, plan.inner),
            Varies.ROWS_AND_INNER: (plan.rows, plan.inner),
            Varies.PAIRS: (plan.inner, plan.lanes),
        }
        count, kind = len(layouts), settings.kind
        second = {"written": True} if kind == "softmax" else {"moved": False}
        steps = [[sizes[n], *(strides[x][n] * layouts[x].dtype.itemsize for x in plan.leaves)] for n in summed]
        arguments: dict[str, Argument] = {
            **{f"x{n}": place(x, *block_axes[plan.schedule.leaves[n]]) for n, x in enumerate(plan.leaves)},
            "result": place(count - 2, plan.rows, plan.lanes, written=True),
            "other": None if kind == "sum" else place(count - 1, None, plan.lanes, **second),
            "block": None,
            "ranges": None,
            "tiles": Scratch(1, 1, tiles.size // settings.wide.itemsize),
            "first_row": counter(tiles.rows, 0),
            "first_lane": counter(0, per_cell),
            "rows": rows,
            "lanes": across,
            "lanes_per_cell": per_cell,
            "inner": inner,
            "outer_axes": tuple([word for row in steps for word in row]),
            "outer_rank": len(summed),
            "outer_points": math.prod(sizes[n] for n in summed),
        }
        for n, (name, table) in enumerate(zip(("block", "ranges"), self._tables, strict=False)):
            offset = counter(0, 4 * (name == "block"))
            arguments[name] = Placement(count + n, torch.int64, table.numel(), offset, (0, 2, 1), moved=False)
        grid = Grid(tasks, (), min(threads, math.prod(tasks)), int(plan.work * lanes / math.prod(tasks)) + 1)
        self._launch = Launch(kernel, settings.wide, target, grid, arguments)

    def run(self, tensors: Sequence[Tensor]) -> None:
        check_storage(tensors, self._reaches)
        self._launch(*tensors, *self._tables)
